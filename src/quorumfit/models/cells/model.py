"""The coordinator's side of a fit of cells.

The survey gives the margins and the faulty columns, and the next round each column's limits. From
winsorised moments the *core* is then fitted as in cellMCD (Raymaekers and Rousseeuw 2024): set
aside the cells with large residuals, and take an EM step without them. The histograms of its
residuals give the cutoffs. Last, plain EM on all cells that are not wrong gives the law of fills.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Floats, Layout, Outcome, Question, TooFewRows
from quorumfit.models.cells.cutoffs import (
    column_limits,
    limit_before,
    residual_cutoffs,
    residual_trim,
)
from quorumfit.models.cells.faults import find_faults
from quorumfit.models.cells.fit import CellFit, Detector, Filler, Normal
from quorumfit.models.cells.questions import (
    Audit,
    CellCounts,
    CellSampler,
    CoreStep,
    Extent,
    Moments,
    PlainStep,
    Start,
    Tails,
)
from quorumfit.models.cells.survey import Sketch, Survey, agreed_margins
from quorumfit.models.robust.cut import normal_cutoff
from quorumfit.models.sampling import capped, sample_weights

#: All rounds but the audit read about this many rows. With 20 columns, a fill's squared error is
#: then within 0.1% of what all rows would give.
_SAMPLED_ROWS, _FEWEST_SAMPLED = 20_000, 200
#: Added to the core's correlations, so that a relation is exact only to 1% of a deviation.
_CORE_RIDGE = 1e-4
_PLAIN_RIDGE = 1e-9
#: Each fit has settled once no column's residual variance moves by this share in a step.
_CORE_TOLERANCE, _PLAIN_TOLERANCE = 0.05, 0.02
#: Cells near their trims can go and return for ever, which changes nothing that matters.
_MOST_STEPS = 12


class CellModel:
    """The steps that the driver takes."""

    def __init__(self, layout: Layout, n_shards: int, seed: int) -> None:
        size = max(-(-_SAMPLED_ROWS // n_shards), _FEWEST_SAMPLED)
        self._survey = Survey(layout.n_numbers, n_shards, size, seed)
        self._precision = layout.precision
        self._law: Normal | None = None  # the plain one, once the core has settled
        self._n_steps = 0

    def survey(self) -> Question[Sketch]:
        return self._survey

    def propose(self, surveys: Answers[Sketch]) -> Question[Tails]:
        sketches, sizes = surveys.values, _credited(surveys)
        weights = np.array([one.n_observed / max(one.n_sampled, 1) for one in sketches])
        if not weights.any():
            raise TooFewRows("No cell holds a finite number. Check the export that made the table.")
        self._faults = find_faults(sketches, surveys.shards, capped(sizes))
        places = [surveys.shards.index(fault.shard) for fault in self._faults]
        self._faulty = tuple(
            (fault.column, sketches[at].quantiles[fault.column])
            for fault, at in zip(self._faults, places, strict=True)
        )
        weights[places, [fault.column for fault in self._faults]] = 0
        weights *= sizes[:, None]
        self._observed = weights.sum(axis=0) / sizes.sum()
        agreed = agreed_margins(sketches, weights, self._precision)
        self._margins, self._decimals, self._is_discrete, self._levels = agreed
        # The largest shard should give its due share. Another size costs files another reading.
        due, size = int(_SAMPLED_ROWS * sizes.max() / sizes.sum()), self._survey.size
        self._sampler = CellSampler(self._survey, due if due > 2 * size else size, self._faulty)
        codes = {(fault.column, fault.value) for fault in self._faults if fault.cause == "code"}
        return Extent(self._sampler, self._margins, tuple(sorted(codes)))

    def nominate(self, extents: Answers[Tails]) -> Question[Moments]:
        counts, n_rows = _pooled(extents, extents.values, "counts")
        limits = np.array(list(map(column_limits, counts, n_rows * self._observed)))
        for j, quantiles in self._faulty:
            z = (quantiles - self._margins.center[j]) / self._margins.scale[j]
            for side, sign in enumerate((-1, 1)):
                limits[j, side] = limit_before(counts[j, side], limits[j, side], sign * z)
        self._margins = self._margins.limited(np.ascontiguousarray(limits.T))
        return Start(self._sampler, self._margins)

    def elect(self, starts: Answers[Moments]) -> Question[Any]:
        gram, n_rows = _pooled(starts, starts.values, "gram")
        # Beside an atom, all other values may seem far until their own residuals have been seen.
        has_atoms = np.isfinite(self._margins.atoms).any(axis=1)
        trims = np.where(has_atoms | self._is_discrete, np.inf, normal_cutoff(n_rows))
        self._detector = Detector(self._margins, _core(gram), trims, np.array([trims, trims]))
        return CoreStep(self._sampler, self._detector)

    def refine(self, steps: Answers[Any]) -> Question[Any] | None:
        self._n_steps += 1
        moments, others = zip(*steps.values, strict=True)
        gram = _pooled(steps, moments, "gram")[0]
        if self._law is None:
            return self._refine_core(gram, _pooled(steps, others, "counts")[0])
        previous, self._law = self._law, _plain(gram)
        ends = np.array(others)
        self._bounds = np.array([np.fmin.reduce(ends[:, 0]), np.fmax.reduce(ends[:, 1])])
        if self._has_settled(previous, self._law, _PLAIN_TOLERANCE):
            return None
        return PlainStep(self._sampler, self._detector, self._law)

    def _refine_core(self, gram: Floats, counts: Floats) -> Question[Any]:
        detector, core = self._detector, _core(gram)
        counts[self._is_discrete] = 0
        trims = np.array(list(map(residual_trim, counts)))
        if self._n_steps == 1 or not self._has_settled(detector.core, core, _CORE_TOLERANCE):
            self._detector = replace(detector, core=core, trims=trims)
            return CoreStep(self._sampler, self._detector)
        # The histograms are those of the core that was asked about, so that one stays.
        cutoffs = np.maximum(np.transpose(list(map(residual_cutoffs, counts))), detector.trims)
        self._detector = replace(detector, cutoffs=cutoffs)
        self._law, self._n_steps = _plain(gram), 0
        return PlainStep(self._sampler, self._detector, self._law)

    def _has_settled(self, old: Normal, new: Normal, tolerance: float) -> bool:
        moves = np.log(new.precision.diagonal() / old.precision.diagonal())[self._observed > 0]
        return self._n_steps >= _MOST_STEPS or bool(np.abs(moves).max() < tolerance)

    def audit(self, with_mask: bool) -> Question[CellCounts]:
        return Audit(self._detector, with_mask)

    def conclude(self, audits: Answers[CellCounts]) -> Outcome[CellFit]:
        assert self._law is not None
        counts = np.zeros((2, self._survey.n_shards, self._survey.n_columns), np.int64)
        for shard, one in zip(audits.shards, audits.values, strict=True):
            counts[:, shard] = one.n_flagged, one.n_missing
        low, high = self._bounds[:, :, None]
        levels = np.where((low <= self._levels) & (self._levels <= high), self._levels, np.nan)
        filler = Filler(self._law, self._bounds, self._decimals, levels)
        fit = CellFit(self._detector, filler, counts[0], counts[1], tuple(self._faults))
        tallies = {at: one.tally for at, one in zip(audits.shards, audits.values, strict=True)}
        return Outcome(fit, tallies)


def _credited(answers: Answers[Any]) -> Floats:
    return answers.n_rows if answers.verified else capped(answers.n_rows)


def _pooled(answers: Answers[Any], parts: Sequence[Any], name: str) -> tuple[Any, float]:
    """Add up the samples' sums as those of one sample, and return its effective size too."""
    n_sampled = np.array([part.n_rows for part in parts], np.float64)
    weights = sample_weights(_credited(answers), n_sampled)
    pairs = zip(weights, parts, strict=True)
    return sum(weight * getattr(part, name) for weight, part in pairs), float(weights @ n_sampled)


def _core(gram: Floats) -> Normal:
    """With few rows a column, trimming would let the core hug some of them, so it is shrunk."""
    return _normal(gram, _CORE_RIDGE + (len(gram) / gram[0, 0]) ** 2)


def _plain(gram: Floats) -> Normal:
    return _normal(gram, _PLAIN_RIDGE + (len(gram) / gram[0, 0]) ** 2)


def _normal(gram: Floats, ridge: float) -> Normal:
    """Take the M step, with `ridge` added to the correlations."""
    moments = gram / gram[0, 0]
    mean = moments[0, 1:].copy()
    covariance = moments[1:, 1:] - np.outer(mean, mean)
    variances = covariance.diagonal()
    varies = variances > 1e-12 * moments.diagonal()[1:]
    deviations = np.sqrt(np.where(varies, variances, 1.0))
    units = np.outer(deviations, deviations)
    correlations = covariance / units * np.outer(varies, varies)
    np.fill_diagonal(correlations, 1 + ridge)
    precision = np.linalg.inv(correlations) * (1 + ridge) / units
    return Normal(mean, (precision + precision.T) / 2)
