"""From a start to the fit of the rows that are not errors.

First the samples settle the *core*: the reweighted fit within the classical cutoffs. If it is
normal, those cutoffs stay. If not, each goes to where its tail collapses. Then all rows within the
cutoffs are summed, by EM if some have gaps.
"""

from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Floats, TooFewRows
from quorumfit.models.robust.cut import normal_cutoff
from quorumfit.models.sampling import Sampler, sample_weights
from quorumfit.models.scatter import cutoffs
from quorumfit.models.scatter.cutoffs import CORE_TAIL, OPEN, Core, Tail
from quorumfit.models.scatter.estimate import WIDE, Estimate
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.gate import Gate
from quorumfit.models.scatter.metric import ORTHOGONAL, SCORE, NormalLaw, metric_of
from quorumfit.models.scatter.problem import Problem
from quorumfit.models.scatter.sums import Summarize, Sums, centered
from quorumfit.numerics.axes import axes_of_matrix, axes_of_product

#: The core has settled when its variances change by under 7%. That of skewed rows creeps towards
#: their mode, and is none the better for it, so its steps are few. EM needs more.
_SETTLED, _CORE_STEPS, _CORE_STEPS_WITH_GAPS = 0.005, 3, 12
#: A core that is not normal holds this share of the honest rows. With half of them it finds false
#: gaps in twice as many of the benchmarks' real rows, and ranks their anomalies worse.
_BODY = 0.85
#: A step leaves about this many times the trimmed share of the error that it started with.
_ECHO = 20
#: The error that may be left, in sampling variances, of at most so many rows.
_NEGLIGIBLE, _MOST_ROWS = 0.05, 2e6
#: Cells are counted if this share of the rows have a far one, in at most so many columns.
_FAR_ROWS, _MOST_COLUMNS = 0.005, 2_000
#: Fewer rows than these, and five a dimension, lie unlike any others around their own fit.
_FEW_ROWS = 60
_MOST_WIDENINGS, _EM_PASSES = 12, 5


class Start(NamedTuple):
    """What the proposals and the vote found, in `n_rows` rows."""

    estimate: Estimate
    clusters: Floats  # the offsets of those to watch, as columns
    n_rows: float
    far: Floats  # as in a proposal


class Refinement:
    """Has a new `question` for the shards until `advance` says that the fit has settled."""

    question: Summarize
    _law: NormalLaw

    def __init__(self, problem: Problem, sampler: Sampler, start: Start) -> None:
        self._problem, self._sampler, self._clusters = problem, sampler, start.clusters
        self._max_outliers = problem.settings.max_outliers
        self._n_rows = self._n_all = self._weight = start.n_rows
        may_fill = self._max_outliers > 0 and problem.n_columns <= _MOST_COLUMNS
        self.fills_far_cells = may_fill and cutoffs.are_scattered(start.far, start.n_rows)
        self._cells = problem.far_cells if self.fills_far_cells else None
        self._cell_ends: Floats | None = None
        self._cell_trim = None
        if self.fills_far_cells:
            self._cell_trim = np.inf if problem.n_columns > WIDE else normal_cutoff(start.n_rows)
        self._wants_cells = self.fills_far_cells or (
            start.far[-1] > _FAR_ROWS and not problem.is_wide
        )
        self._n_steps = self._n_passes = self._n_widenings = 0
        self._is_normal, self._slack = True, 1.0
        self._ends = np.zeros(1)  # of the distances, where they lie past the classical cutoffs
        self._adopt(start.estimate)
        self._powers = self._most_powers = np.sqrt(self._law.dofs / 4).clip(1)
        self._tail, self._step = min(CORE_TAIL, self._max_outliers), self._settle_core
        if self._max_outliers == 0:
            self._sum_all()
        else:
            self._ask(on_samples=True)

    def advance(self, parts: list[Sums], weights: Floats) -> bool:
        """Take a step on the sums of the shards that agree. Say whether there is a new question."""
        counts = weights / self._problem.row_weight
        self._weight, self._n_all = float(weights @ [one.kept for one in parts]), counts.sum()
        n_sampled = counts.clip(max=self._sampler.size)
        is_whole = self.question.powers is None
        n_rows = self._n_all if is_whole else sample_weights(counts, n_sampled) @ n_sampled
        return self._step(Sums.pooled(parts, weights), float(n_rows))

    def widen(self) -> bool:
        """Let more rows through, unless that has been done too often."""
        self._n_widenings += 1
        self._slack *= 1.15**self._n_widenings
        return self._sum_all() and self._n_widenings <= _MOST_WIDENINGS

    def fit(self) -> ScatterFit:
        gate = self._gate(cutoffs.flag_tail(self._n_rows, self._max_outliers))
        reach = np.append(self._reach[: self._law.n_parts], 0.0)[:2]
        return ScatterFit.of(self._problem, gate, self._n_rows, self._weight, reach)

    def _settle_core(self, sums: Sums, n_rows: float) -> bool:
        settings, gate, keep = self._problem.settings, self.question.gate, 1 - self._max_outliers
        tails = self._tails(sums.tails, n_rows)
        # Few rows cannot show the shape of a tail, so there the burden of proof turns round.
        presumes_normal = settings.always_trim or n_rows < 5 * self._law.dofs[SCORE] + _FEW_ROWS
        if self._wants_cells and self._limit_cells(sums, n_rows) and not presumes_normal:
            self._widen_cells()
            return self._ask(on_samples=True)
        floors = np.array([tail.quantile(keep) for tail in tails])
        held = [t.shares_below(cutoff) for t, cutoff in zip(tails, gate.cutoffs, strict=True)]
        if (min(held) < 0.98 * keep or not sums.kept) and self._n_widenings < _MOST_WIDENINGS:
            self._n_widenings += 1  # A minority must not draw the fit to itself.
            self._ends = np.maximum(1.2 * floors, gate.cutoffs * (1 if sums.kept else 1e12))
            return self._ask(on_samples=True)
        self._n_steps += 1
        estimate, change = self._solve(sums, n_rows)
        most_steps = _CORE_STEPS_WITH_GAPS if sums.filled.max() > CORE_TAIL else _CORE_STEPS
        has_settled = change * settings.n_components < _SETTLED or self._n_steps >= most_steps
        core = self._core(sums, n_rows, estimate)
        is_normal = presumes_normal or core.is_normal()
        self._tail = cutoffs.flag_tail(self._n_all, self._max_outliers)
        if is_normal and has_settled:
            return self._keep_classical_cutoffs(sums, estimate, core, floors, held[SCORE])
        if not is_normal:
            ends = np.array([tail.end(keep) for tail in tails])
            if self._cells is not self._cell_ends and self._n_steps > self.fills_far_cells:
                self._widen_cells()  # The tails must then be counted again.
            elif has_settled and self._n_steps > 1:
                self._estimate, self._ends, self._is_normal = estimate, ends, False
                return self._sum_all()  # The metric stays that of the core.
            pairs = zip(tails, ends, strict=True)
            floors = floors.clip([t.quantile(_BODY * t.shares_below(end)) for t, end in pairs])
        self._adopt(estimate, floors / self._mean_distances(sums))
        self._tail = min(CORE_TAIL, self._max_outliers)
        powers = [cutoffs.power_for(tail.quantile(0.15), tail.quantile(0.5)) for tail in tails]
        self._powers = np.minimum(powers, self._most_powers)
        return self._ask(on_samples=True)

    def _limit_cells(self, sums: Sums, n_rows: float) -> bool:
        """Find where the columns' tails end. Say whether honest ones were taken for wrong cells."""
        problem, self._wants_cells = self._problem, False
        are_suspect = self.fills_far_cells & (problem.ties == 0)
        ends, are_tails = cutoffs.cell_cutoffs(
            sums.cells * n_rows, n_rows, self._max_outliers, are_suspect
        )
        self._cell_ends = problem.far_cells * ends
        return are_tails and self.fills_far_cells

    def _widen_cells(self) -> None:
        """Give up the classical limits of the cells, and of their residuals."""
        self._cells, self._cell_trim = self._cell_ends, self._cell_trim and np.inf

    def _keep_classical_cutoffs(
        self, sums: Sums, estimate: Estimate, core: Core, floors: Floats, held: Floats
    ) -> bool:
        crowded_tail, reach = core.tail_to_trim(), floors / self._mean_distances(sums)
        if self._law.n_parts == 1 and not crowded_tail and held < sums.kept + CORE_TAIL:
            self._clusters, reach = self._clusters[:, :0], reach[:1]  # The one distance sees them.
        self._adopt(estimate, reach)
        self._tail = min(max(crowded_tail, self._tail), self._max_outliers)
        self._cells = self._cells if self.fills_far_cells else None
        return self._sum_all()

    def _core(self, sums: Sums, n_rows: float, estimate: Estimate) -> Core:
        law, mean, skew = self._law, estimate.center, sums.skew / sums.kept
        # The distances were measured from the last centre, and not from this mean.
        skew = skew[1:] - skew[0] * mean - 2 * (mean - self._estimate.center)
        squared_skew, lean = (float(law.shares @ self._metric.lengths(one)) for one in (skew, mean))
        tails = self._tails(sums.tails[-2:] if law.n_parts > 1 else sums.tails[:1], n_rows)
        peak = np.abs(skew / np.sqrt(estimate.variances + self._problem.floor(estimate))).max()
        return Core(tails, law, sums.kept, self._n_rows, squared_skew, lean, float(peak))

    def _sum_all(self) -> bool:
        self._step, self._n_passes, self._last_change = self._fit_all, 0, np.inf
        return self._ask(on_samples=False)

    def _fit_all(self, sums: Sums, n_rows: float) -> bool:
        problem, is_normal = self._problem, self._is_normal
        self._estimate, change = self._solve(sums, n_rows)
        self._reach = (not is_normal) * self.question.gate.cutoffs / self._mean_distances(sums)
        self._n_passes += 1
        echo = max(min(_ECHO * self._tail, 0.5) * is_normal, 0.5 * problem.is_wide)
        if filled := sums.filled.max() / sums.kept:
            # EM leaves the missing share of the information, which its steps show best.
            rate = max(filled, change / self._last_change) ** 0.5
            echo, self._last_change = min(max(echo, rate), 0.95), change + 1e-300
        # The bar falls with each step, since rows at a cutoff can go in and out for ever.
        lateness = max(self._n_passes / (_EM_PASSES if filled else 1), 1)
        left = change * min(n_rows, _MOST_ROWS) * (echo / (1 - echo) / lateness) ** 2
        self._problem = problem.without_lone_values(self._estimate, n_rows)
        # If a lone value has just lost its excuse, the rows must be judged once more.
        has_lone_value = self._estimate.variances[problem.ties != self._problem.ties].any()
        if is_normal:
            self._adopt(self._estimate)
        if left > _NEGLIGIBLE or (is_normal and has_lone_value):
            return self._ask(on_samples=False)
        if is_normal or not problem.is_partial:
            return False
        # The distances of a PCA are those from its components, so they need cutoffs of their own.
        self._adopt(self._estimate)
        self._step = self._cut_again
        return self._ask(on_samples=True)

    def _cut_again(self, sums: Sums, n_rows: float) -> bool:
        tails = self._tails(sums.tails, n_rows)
        self._ends = np.array([tail.end(1 - self._max_outliers) for tail in tails])
        self._reach = self._ends / self._law.units
        return False

    def _adopt(self, estimate: Estimate, reach: Floats | None = None) -> None:
        """Measure by this estimate. No cutoff may be below `reach` times its distance's mean."""
        self._estimate, self._n_behind_metric = estimate, self._n_rows
        self._metric, self._law = metric_of(self._problem, estimate, self._clusters)
        self._ends = self._ends if reach is None else reach * self._law.means

    def _gate(self, tail: float) -> Gate:
        limits = np.maximum(cutoffs.classical(self._law, self._n_behind_metric, tail), self._ends)
        cells = None if self._cells is None else self._cells * self._slack
        return Gate(self._estimate, self._metric, np.minimum(limits * self._slack, OPEN), cells)

    def _ask(self, on_samples: bool) -> bool:
        self.question = Summarize(
            sampler=self._sampler,
            frame=self._problem.frame,
            gate=self._gate(self._tail),
            law=self._law,
            probe=self._estimate.axes if self._problem.is_wide else None,
            cell_trim=self._cell_trim,
            powers=self._powers if on_samples else None,
            cell_units=self._problem.far_cells if on_samples and self._wants_cells else None,
        )
        return True

    def _tails(self, shares: Floats, n_rows: float) -> list[Tail]:
        parts = zip(shares * n_rows + 1e-12, self._law.units, self._powers, strict=False)
        return [Tail(*part) for part in parts]

    def _mean_distances(self, sums: Sums) -> Floats:
        means = sums.distances[0] / sums.kept * self.question.gate.cutoffs
        return np.maximum(means, 1e-3 * self._law.units)

    def _solve(self, sums: Sums, n_rows: float) -> tuple[Estimate, float]:
        """Return the kept rows' estimate, consistent at the normal, and its mean squared change."""
        if not sums.kept > 0:
            raise TooFewRows(
                "No row can be fitted: each has a cell that is absurdly far from the rest of its "
                "column. Look for a code that stands for a missing value, and make it NaN."
            )
        self._n_rows = n_rows = max(n_rows * sums.kept, 1.0)
        count, probe = self._problem.settings.n_components, self.question.probe
        mean, scatter, variances = centered(sums.moments, sums.squares)
        factors = self._law.consistency(self.question.gate.cutoffs) ** self._is_normal
        factor = factors[SCORE] * n_rows / max(n_rows - 1, 1)
        # What EM filled in was never cut or biased, and would grow by the factor in every step.
        shrinkage = 1 - sums.filled / sums.kept * (1 - 1 / factor)
        variances *= shrinkage
        if probe is None:
            scatter *= np.sqrt(np.outer(shrinkage, shrinkage))
            eigenvalues, axes = axes_of_matrix(scatter, self._problem.n_axes)
        else:
            eigenvalues, axes = axes_of_product(probe, scatter)
        if self._problem.is_partial:  # The remainder has a cutoff of its own to undo.
            ratio = factors[ORTHOGONAL] / factors[SCORE]
            explained = np.minimum(axes[:, :count] ** 2 @ eigenvalues[:count], variances)
            eigenvalues[count:] = np.minimum(ratio * eigenvalues[count:], eigenvalues[count - 1])
            variances = explained + ratio * (variances - explained)
        estimate = Estimate(mean, axes, eigenvalues, variances).times(factor * variances.any())
        return estimate, self._change(estimate)

    def _change(self, new: Estimate) -> float:
        """Compare an estimate with the last, in the metric's deviations, per free parameter."""
        old, count = self._estimate, self._problem.settings.n_components
        axes, factors = self._metric.maps[:count, 1:].T, self._metric.mix[SCORE, :count] ** 0.5
        moved = (new.product(axes) - old.product(axes)) * factors
        moved = np.vstack([new.center - old.center, moved.T])
        along = moved @ axes
        change = np.square(along * factors).sum() / (count * (count + 1))
        if not self._problem.is_partial:
            return float(change)
        off = np.square(moved - along @ axes.T).sum() / self._law.units[ORTHOGONAL] / (count + 1)
        return float(change + off) / 2
