"""How rows are weighted and scored around an estimate: by their residuals, or by their labels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.design import Design
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.family import Likelihood
from quorumfit.models.glm.multinomial import Multinomial
from quorumfit.models.glm.problem import NO_TIES, Ties
from quorumfit.models.glm.rows import Rows
from quorumfit.models.robust.cut import within
from quorumfit.models.robust.residuals import Residuals, VarianceFunction
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.histograms import N_BINS, count_residuals
from quorumfit.numerics.residual_sums import calibration_sums, raise_to_rounding

#: A row in a long tail is doubted if it misses by so many scales, and by so many times what it
#: would without its far cells. Less loses honest rows of the benchmarks' real tables.
_WIDE_MISS, _WORSE_FOR_ITS_CELLS = 6.0, 3.0
#: A far row proves itself if it misses by this many times less than its far cells move its fit.
#: With 3 or less, rows that are scattered far out at random pass often enough to bend the fit.
_CLOSER_FOR_ITS_CELLS = 6.0
#: However noisy counts are, a group of rows whose mean is off by a factor of ten has missed.
_WIDEST_LOG_SCALE = np.log(10) / _WIDE_MISS
#: A label is absurd if it is this many times less likely than the least noise would make it.
_ABSURD = np.exp(1.5)
#: Rows just outside a window of this many scales stand for as many that are inside by chance.
_WINDOW = 2.2
#: Log odds x fall in bins of x / (|x| + 4), which are a tenth wide near zero and cover any x.
N_LOGITS, _KNEE = 80, 4.0
_PLACES = (np.arange(N_LOGITS) + 0.5) * 2 / N_LOGITS - 1
LOGITS = _KNEE * _PLACES / (1 - np.abs(_PLACES))


@dataclass(frozen=True)
class ResidualWeighting:
    """Counts a row in full up to a cutoff or, given a tuning constant, by Tukey's biweight."""

    variance: VarianceFunction
    cutoff: float
    tuning: float = np.inf
    resolution: float = 0.0  # the rounding error of a residual at the centre
    strata: Floats | None = None  # the fitted values by which residuals are counted
    ties: Ties = NO_TIES
    log_ratios: Floats | None = None  # of the noise, by term, where some levels have far more
    has_collapsed: bool = False  # the cutoff lies in a gap
    judges_long_tails = True

    def level_ratios(self, design: Design, chunk: Chunk) -> Floats | None:
        if self.log_ratios is None:
            return None
        logs = design.matvec(chunk, self.log_ratios[None])[0]
        return np.exp(logs.clip(0, np.abs(self.log_ratios[1:]).max()))

    def scales(self, rows: Rows) -> Floats:
        fitted = rows.eta[0]
        if self.variance.is_constant:
            scales = self.variance(fitted)
        else:
            # A wrong cell can make a fitted value large, and must not be excused by that.
            most = np.maximum(rows.family.linearized(rows.y), self.variance.fitted[-1])
            scales = self.variance(np.minimum(fitted, most))
        if rows.ratios is not None:
            scales *= rows.ratios
        raise_to_rounding(scales, rows.leverage, self.resolution)
        return scales

    def outlyingness(self, rows: Rows, scales: Floats) -> Floats:
        return np.abs(rows.residuals) / scales

    def weights(self, rows: Rows, scales: Floats) -> Floats:
        sizes = self.outlyingness(rows, scales)
        if self.tuning == np.inf:
            return (sizes < self.cutoff).astype(np.float64)
        return biweight(sizes / self.tuning)

    @property
    def tolerance(self) -> float:
        """How far a group of rows may miss, in scales, and still be no error."""
        return min(self.cutoff, _WIDE_MISS)

    def curvature(self, likelihood: Likelihood) -> Callable[[int, int], Floats]:
        return likelihood.observed or likelihood.curvature

    def predictor_scales(self, rows: Rows, scales: Floats) -> Floats:
        """Restate scales of the residuals as changes of the predictor."""
        own = scales / np.sqrt(rows.likelihood.curvature(0, 0))
        return own if rows.family.is_quadratic else np.minimum(own, _WIDEST_LOG_SCALE)

    def n_fitting(self, bins: Ints, counts: Floats) -> float:
        """Count a histogram's rows that fit: for the biweight, net of those that do by chance."""
        return float(counts @ self._fitting.take(bins % N_BINS))

    @cached_property
    def _fitting(self) -> Floats:
        if self.tuning == np.inf:
            return within(self.cutoff)
        return 2 * within(_WINDOW) - within(2 * _WINDOW)

    def proves(self, far: Rows, near: Rows) -> Flags:
        """Flag the rows that would be outliers if they lay near, and fit far better as they are."""
        scales = self.scales(near)
        with np.errstate(invalid="ignore"):
            gain = np.abs(near.residuals - far.residuals)
        is_close = gain > _CLOSER_FOR_ITS_CELLS * np.abs(far.residuals)
        return is_close & (self.outlyingness(near, scales) > self.cutoff)

    def doubts(self, far: Rows, near: Rows, margins: Floats) -> Floats:
        """Return a value above one for the rows that miss widely, and only for lying far out."""
        scales = self.scales(near)
        # A target at an atom follows no cell, so only a miss past the cutoff speaks against one.
        wide = np.full(len(scales), _WIDE_MISS)
        if len(self.ties.atoms):
            wide[np.isin(far.y[:, 0], self.ties.atoms)] = max(self.cutoff, _WIDE_MISS)
        without = _WORSE_FOR_ITS_CELLS * self.outlyingness(near, scales)
        # A target that the family cannot have is left out anyway.
        with np.errstate(invalid="ignore"):
            return self.outlyingness(far, scales) / np.maximum(wide + margins / scales, without)

    def slopes(self, weights: Floats) -> Floats | None:
        """Return ψ′ of the rows that have these `weights`, if it is not the weights themselves."""
        return None if self.tuning == np.inf else 5 * weights - 4 * np.sqrt(weights)

    @property
    def table_shape(self) -> tuple[int, ...]:
        assert self.strata is not None
        return 1 + bool(len(self.ties.atoms)), len(self.strata), 2, N_BINS

    def tabulate(self, rows: Rows, scales: Floats, weights: Floats, table: Floats) -> None:
        """Add the residuals to a histogram. Those of atoms have a second one."""
        assert self.strata is not None
        residuals, edges = rows.residuals, _between(self.strata)
        if self.ties.step:  # It is in the target's units.
            residuals, scales = residuals * (deviations := rows.deviations()), scales * deviations
        parts = [weights]
        if len(table) > 1:
            at_atom = weights * np.isin(rows.y[:, 0], self.ties.atoms)
            parts = [weights - at_atom, at_atom]
        for part, counts in zip(parts, table, strict=True):
            count_residuals(residuals, scales, part, rows.eta[0], edges, self.ties.step, counts)

    def calibration(self, rows: Rows, scales: Floats, weights: Floats) -> Floats:
        """Return the sums of squares and products of 1, the fitted value and the residual.

        All are in scales, so that a shard's few largest rows do not speak for it.
        """
        curvatures = rows.likelihood.curvature(0, 0)
        return calibration_sums(curvatures, rows.eta[0], rows.pearson, weights, scales)

    def residuals(self, table: Floats) -> Residuals:
        assert self.strata is not None
        return Residuals(table, self.strata, self.variance(self.strata))


def biweight(sizes: Floats) -> Floats:
    """Return Tukey's weights of sizes that are in units of the tuning constant."""
    return np.square(1 - np.square(np.minimum(sizes, 1)))


def _between(values: Floats) -> Floats:
    return values[:-1] / 2 + values[1:] / 2


@dataclass(frozen=True)
class LabelWeighting:
    """Counts every label. A row's score is the chance that its label is wrong."""

    class_weights: Floats
    least_noise: float  # labels are scored as if this share were of each class at random
    cutoff: float = 0.5
    tolerance: float = 4.0  # in the log odds
    #: An effect that levels off in a long tail gives the same labels there as wrong cells do.
    judges_long_tails = False

    def level_ratios(self, design: Design, chunk: Chunk) -> None:
        return None

    def scales(self, rows: Rows) -> Floats:
        return np.ones(len(rows.y))

    def outlyingness(self, rows: Rows, scales: Floats) -> Floats:
        family: Multinomial = rows.family
        labels = rows.y[:, 0].astype(np.intp)
        p = family.chances_of(labels, rows.eta)
        noise = np.full(family.n_classes, self.least_noise)
        noise = np.maximum(noise, rows.extras) if len(rows.extras) else noise
        own = noise.take(labels)
        return own * (1 - p) / (max(1 - noise.sum(), 0) * p + own)

    def weights(self, rows: Rows, scales: Floats) -> Floats:
        if (self.class_weights == 1).all():
            return scales
        return self.class_weights[rows.y[:, 0].astype(np.intp)]

    def curvature(self, likelihood: Likelihood) -> Callable[[int, int], Floats]:
        """Give an absurd label the curvature of a secant. Its own is nil, and Newton would leap."""
        is_absurd = likelihood.loss > self._absurd
        if not is_absurd.any():
            return likelihood.curvature
        scores, secant = likelihood.scores, is_absurd / np.maximum(likelihood.loss, 1)
        return lambda a, b: likelihood.curvature(a, b) + secant * scores[a] * scores[b]

    def proves(self, far: Rows, near: Rows) -> Flags:
        """One label proves nothing."""
        return np.zeros(len(far.y), dtype=bool)

    def doubts(self, far: Rows, near: Rows, margins: Floats) -> Floats:
        """Return a value above one for the labels that are absurd, and only for lying far out."""
        is_far = (far.eta != near.eta).any(axis=0)
        return far.likelihood.loss * is_far / (self._absurd + margins)

    @property
    def _absurd(self) -> float:
        """The loss of an absurd label."""
        return float(np.log(_ABSURD / self.least_noise))

    def predictor_scales(self, rows: Rows, scales: Floats) -> Floats:
        return scales

    def slopes(self, weights: Floats) -> None:
        return None

    @property
    def table_shape(self) -> tuple[int, ...]:
        n_classes = len(self.class_weights)
        return n_classes if n_classes > 2 else 1, N_LOGITS, 2

    def tabulate(self, rows: Rows, scales: Floats, weights: Floats, table: Floats) -> None:
        """Count, by the log odds of each class, the rows without its label and those with it."""
        logits, first = rows.eta, 1
        if len(table) > 1:
            p = rows.family.probabilities(rows.eta)
            logits, first = np.log(p / (1 - p + 1e-30)), 0
        for label, (counts, own) in enumerate(zip(table, logits, strict=True), start=first):
            _count_labels(own, rows.y[:, 0] == label, weights, counts)


@kernel()
def _count_labels(logits: Floats, is_label: Flags, weights: Floats, counts: Floats) -> None:
    for i in range(len(logits)):
        place = (logits[i] / (abs(logits[i]) + _KNEE) + 1) * (N_LOGITS / 2 - 1e-9)
        counts[np.uintp(place if place > 0 else 0.0), np.uintp(is_label[i])] += weights[i]


Weighting = ResidualWeighting | LabelWeighting
