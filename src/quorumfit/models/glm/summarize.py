"""The pass over a shard's rows that serves each refinement, and the closing audit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints, Shard
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.admission import EvidenceSum
from quorumfit.models.glm.estimate import Estimate, Judged
from quorumfit.models.glm.family import Likelihood
from quorumfit.models.glm.matrices import MatrixSum, score_of
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.sites.levels import Leveled, leveled_chunks, penalized
from quorumfit.models.glm.sites.sums import SiteAdder
from quorumfit.models.glm.sums import N_FITTED, Counts, Summary, Sums
from quorumfit.models.glm.weighting import ResidualWeighting
from quorumfit.models.robust.leverage import MOST_EXCESS, FarRows, Limits
from quorumfit.models.robust.quadratics import RESIDUAL_WEIGHT
from quorumfit.models.runs import Runs
from quorumfit.models.screens import (
    require,
    require_gram,
    require_tally,
    require_weight,
)
from quorumfit.models.tally import Tallier
from quorumfit.numerics.quantiles import sketch
from quorumfit.numerics.residual_sums import add_weighted_sums

_MOST_SORTED = 5_000
#: Most rows of a level lie within this many scales, unless it has over twice the usual noise.
_CLOSE = 1.5
#: The numbers of `Sums` that `add_weighted_sums` gives, and the others.
_WEIGHTED = "loss", "weight", "n_counted", "squares", "variances", "fourth_powers"
_OTHERS = "slope", "pearson", "n_doubted", "doubted_loss", "n_in_tails"


@dataclass(frozen=True)
class Summarize:
    """Asks each shard for its `Sums` at some estimates."""

    problem: Problem
    estimates: tuple[Estimate, ...]
    limits: Limits
    basis: Floats | None = None  # in which the numbers' score and information are summed
    on_sample: bool = False
    with_information: bool = True  # It is most of the cost.
    entering: Flags | None = None  # the groups just admitted, whose rows need not fit yet
    is_audit: bool = False
    with_mask: bool = False
    rejected: tuple[Ints, ...] = ()  # for each estimate, the sites that bundles are to leave out

    @property
    def is_poll(self) -> bool:
        return self.on_sample

    def __call__(self, shard: Shard) -> Summary:
        problem, tallier = self.problem, Tallier(self.with_mask)
        adders = [_Adder(self, at) for at in range(len(self.estimates))]
        n_rows, weight, n_seen = 0, 0.0, 0
        for leveled in leveled_chunks(problem, shard, self.estimates, self.limits, self.on_sample):
            chunk, flags = leveled.chunk, np.zeros(len(leveled.chunk.z), dtype=bool)
            n_rows += int(np.count_nonzero(chunk.weights))
            weight, n_seen = weight + float(chunk.weights.sum()), n_seen + len(chunk.z)
            for estimate, adder in zip(self.estimates, adders, strict=True):
                judged = adder.add(leveled)
                if self.is_audit and problem.settings.max_outliers:
                    flags |= estimate.outlier_scores(judged) > estimate.weighting.cutoff
                elif self.is_audit and estimate.is_numeric:
                    flags |= np.isinf(judged.rows.residuals)  # The family cannot have these.
            if self.is_audit:
                tallier.add(chunk, flags)
        tally, sums = tallier.tally() if self.is_audit else None, [one.total() for one in adders]
        return Summary(tuple(sums), n_rows, weight, n_seen, tally)

    def screen(self, answer: Summary, n_rows: int | None) -> None:
        problem = self.problem
        require_weight(
            answer.weight * problem.row_weight, answer.n_rows, n_rows, problem.sampler.layout
        )
        require(answer.n_rows <= answer.n_seen, "it counts too many rows")
        for estimate, sums in zip(self.estimates, answer.sums, strict=True):
            self._screen_sums(estimate, sums, answer.weight * (1 + 1e-9))
        if self.is_audit:
            assert answer.tally is not None
            require_tally(answer.tally, n_rows, self.with_mask)

    def _screen_sums(self, estimate: Estimate, sums: Sums, weight: float) -> None:
        sums.screen(estimate, len(self.problem.design), weight)
        wanted = self.with_information, self.is_audit, self.is_audit and estimate.is_trimmed
        for is_wanted, matrix in zip(
            wanted, (sums.information, sums.meat, sums.excess), strict=True
        ):
            require((matrix is not None) == is_wanted, "it is incomplete")
            if matrix is not None:
                require_gram(matrix, len(estimate.parameters), "information")
        if sums.sites is not None:
            sums.sites.screen(self.problem, estimate, weight, self.is_audit)
        if sums.evidence is not None:
            sums.evidence.screen(self.limits.n_groups, len(sums.totals) * (not estimate.is_numeric))


class _Adder:
    """Builds the `Sums` of one estimate, chunk by chunk."""

    def __init__(self, question: Summarize, at: int) -> None:
        self._question, self._at = question, at
        self._estimate = estimate = question.estimates[at]
        self._design = design = question.problem.design
        family, is_audit = self._estimate.family, question.is_audit
        has_excess = is_audit and self._estimate.is_trimmed
        wanted = {"information": question.with_information, "meat": is_audit, "excess": has_excess}
        self._matrices = {
            name: MatrixSum(design, family) if w else None for name, w in wanted.items()
        }
        self._sites = SiteAdder(question.problem, estimate, not question.on_sample, is_audit)
        self._score = np.zeros(len(self._estimate.parameters))
        self._scalars: Any = dict.fromkeys(_OTHERS, 0.0)
        self._weighted = np.zeros(len(_WEIGHTED))
        self._totals = family.statistics(
            np.empty((0, question.problem.sampler.layout.n_targets))
        ).sum(axis=1)
        self._table = np.zeros(self._estimate.weighting.table_shape)
        self._terms, self._fitted = np.zeros((4, len(design))), [np.empty(0)]
        self._calibration = np.zeros((3, 3))
        self._evidence = EvidenceSum(estimate, question.limits.n_groups, question.entering)

    def add(self, leveled: Leveled) -> Judged:
        question = self._question
        family = self._estimate.family
        weighting = self._estimate.weighting
        chunk, far, runs = leveled[:3]
        rows, levels = leveled.rows[self._at], leveled.levels[self._at]
        judged = self._estimate.judge(rows, chunk, far, question.limits.is_normal)
        if runs and levels and self._estimate.is_numeric:
            judged = judged._replace(allowed=judged.allowed * runs.spread(levels.stretch()))
        rebased = chunk if question.basis is None else replace(chunk, z=chunk.z @ question.basis)
        shares, credited = self._credited(chunk, runs)
        eligible, robust = chunk.weights, weighting.weights(rows, judged.allowed)
        if len(judged.left_out):
            eligible = eligible.copy()
            eligible[judged.left_out] = 0
        if len(far.rows) and not self._question.on_sample:
            entering = self._evidence.add(credited, far, judged)
            eligible[entering], robust[entering] = chunk.weights[entering], 1
        likelihood = rows.likelihood
        if runs:
            likelihood = penalized(likelihood, rows, levels, runs) if levels else likelihood
            self._sites.add(
                chunk, rebased, runs, judged, likelihood, eligible * robust, shares, levels
            )
            if credited is not chunk:
                chunk, eligible = credited, eligible * runs.spread(shares)
        weights = eligible * robust
        self._score += score_of(self._design, rebased, family, likelihood.scores * weights)
        if question.is_audit or not self._estimate.is_numeric:
            self._totals += rows.statistics(chunk.offsets) @ weights
        scores, slopes = likelihood.scores[: family.n_predictors], weighting.slopes(robust)
        add_weighted_sums(eligible, robust, likelihood.loss, scores, judged.scales, self._weighted)
        if slopes is not None:
            self._scalars["slope"] += float(eligible @ slopes)
        counted = eligible * (robust > 0)
        if len(far.tail_rows):
            self._add_tails(chunk, far, judged, likelihood.loss, robust, counted)
        self._add_matrices(rebased, levels and runs, likelihood, eligible, robust, slopes)
        if runs and levels and levels.n_fitted.min() < 2:  # A level fits its only row exactly.
            eligible = eligible * (runs.spread(levels.n_fitted > 1) | (robust == 0))
        weighting.tabulate(rows, judged.allowed, eligible, self._table)
        if isinstance(weighting, ResidualWeighting):
            self._scalars["pearson"] += float((weights * rows.pearson) @ rows.pearson)
            self._calibration += weighting.calibration(rows, judged.allowed, weights)
            stride = 1 if len(weights) <= _MOST_SORTED else len(weights) // 500
            self._fitted.append(rows.eta[0, ::stride][counted[::stride] > 0])
        if len(self._design.indicators):
            self._add_terms(chunk, far, judged, counted)
        return judged

    def _add_tails(
        self,
        chunk: Chunk,
        far: FarRows,
        judged: Judged,
        losses: Floats,
        robust: Floats,
        counted: Floats,
    ) -> None:
        doubted, excess = judged.left_out[judged.n_unproven :], judged.excess[judged.n_unproven :]
        weights = chunk.weights[doubted] * robust[doubted]
        self._scalars["n_doubted"] += float(weights.sum())
        self._scalars["doubted_loss"] += float(weights @ (losses[doubted] / excess))
        self._scalars["n_in_tails"] += float(counted[far.tail_rows].sum())

    def _credited(self, chunk: Chunk, runs: Runs | None) -> tuple[Floats, Chunk]:
        """Return what each site counts for, and the chunk with its weights multiplied by that."""
        rejected = self._question.rejected
        if runs is None or chunk.sites is None or not len(rejected[self._at]):
            return np.ones(len(runs or ())), chunk
        shares = np.where(np.isin(chunk.sites[runs.starts], rejected[self._at]), RESIDUAL_WEIGHT, 1)
        return shares, replace(chunk, weights=chunk.weights * runs.spread(shares))

    def _add_terms(self, chunk: Chunk, far: FarRows, judged: Judged, counted: Floats) -> None:
        """Count how each level's rows fare, so that none is lost whole."""
        weighting, rows = self._estimate.weighting, judged.rows
        others, wild = chunk.weights - counted, np.zeros(len(counted))
        at = far.rows[far.excess >= MOST_EXCESS]
        wild[at], others[at] = others[at], 0
        close = counted
        if self._question.problem.settings.is_numeric:
            close = counted * (weighting.outlyingness(rows, judged.allowed) < _CLOSE)
        parts = np.array([close, counted - close, others, wild])
        for sums, part in zip(self._terms, parts, strict=True):
            sums += self._design.rmatvec(chunk, part) if part.any() else 0
        if len(tied := self._design.indicators[self._design.indicators < self._design.width]):
            offsets = chunk.z[:, tied] - self._design.middle[tied]
            self._terms[:3, tied] -= parts[:3] @ (offsets * (np.abs(offsets) > 1.5))

    def _add_matrices(
        self,
        chunk: Chunk,
        runs: Any,
        likelihood: Likelihood,
        eligible: Floats,
        robust: Floats,
        slopes: Floats | None,
    ) -> None:
        """Given `runs`, also keep what is needed to eliminate their levels."""
        scores = likelihood.scores
        parts = {"information": (self._estimate.weighting.curvature(likelihood), robust)}
        if self._matrices["meat"]:
            # Copies of a row vary one by one, and a row that stands for many varies as one.
            n_at_once = 1 if self._question.problem.settings.has_copies else chunk.weights
            parts["meat"] = lambda a, b: scores[a] * scores[b], robust**2 * n_at_once
        if self._matrices["excess"] and slopes is not None:
            parts["excess"] = likelihood.curvature, (robust - slopes).clip(0)
        for name, (entry, weights) in parts.items():
            if matrix := self._matrices[name]:
                matrix.add(chunk, entry, eligible * weights)
            if runs:
                self._sites.add_matrix(name, chunk, runs, entry, eligible * weights)

    def total(self) -> Sums:
        matrices: Any = {name: one.total() if one else None for name, one in self._matrices.items()}
        score, self._scalars["n_levels"], sites = self._sites.total(self._score, matrices)
        self._scalars.update(zip(_WEIGHTED, self._weighted.tolist(), strict=True))
        if not self._estimate.is_trimmed:
            self._scalars["slope"] = self._scalars["weight"]
        fitted = sketch(np.sort(np.concatenate(self._fitted)), N_FITTED)
        return Sums(
            score=score,
            totals=self._totals,
            table=Counts.of(self._table),
            fitted=fitted,
            terms=self._terms,
            calibration=self._calibration,
            evidence=self._evidence.total,
            sites=sites,
            **matrices,
            **self._scalars,
        )
