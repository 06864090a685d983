"""Reweighting: fit the rows that pass the gate, then move the gate to the new fit."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.cloud.fit import CloudFit
from quorumfit.models.cloud.gate import FLAG, KEEP, MOST_TAIL, Calibration, consistency
from quorumfit.models.cloud.metric import ORTHOGONAL, SCORE, Metric
from quorumfit.models.cloud.shapes import Cloud
from quorumfit.models.cloud.space import Space
from quorumfit.models.cloud.sums import Summarize, Sums
from quorumfit.models.cloud.suspects import Leads
from quorumfit.models.sampling import Sampler
from quorumfit.numerics.axes import axes_of_matrix, axes_of_product, completed
from quorumfit.numerics.ellipsoids import READMITTED_TAIL

#: Past this many rows, further passes would chase digits that no use of the fit needs.
_MOST_ROWS = 2e6
#: A step leaves about this many times the tail's share of the error that it started with.
_ECHO = 20
#: The fit draws back in full when the rim's rows, if kept, would add this much to a variance.
_DRAG = 0.35
#: The mean of a skewed cloud's tail is this far from the centre, in squared deviations.
_LEAST_LEAN = 0.5


class Refinement:
    """An estimate on its way to being the fit of exactly the rows that it accepts."""

    def __init__(
        self,
        space: Space,
        metric: Metric,
        calibration: Calibration,
        leads: Leads,
        cloud: Cloud | None = None,
    ) -> None:
        self.space = space
        self.cloud = cloud  # behind the metric: a vote's winner has none until the first step
        self.leads, self.probe = leads, None
        self._has_long_tail = False
        self._counts: dict[bool, list[int]] = {False: [], True: []}  # kept, on samples and whole
        if space.wide:
            self.probe = completed(metric.axes, space.n_axes, space.seed, leads.cloud.axes)
        self._move(metric, calibration)

    @classmethod
    def of_leads(cls, space: Space, leads: Leads) -> "Refinement":
        """Go on from the leads' own cloud, with the cutoff that chose its rows."""
        calibration = Calibration(leads.n_rows, READMITTED_TAIL)
        return cls(space, space.metric(leads.cloud), calibration, leads, leads.cloud)

    def question(self, sampler: Sampler, whole: bool) -> Summarize:
        return Summarize(sampler, self.space.frame, self.gate, self.probe, whole)

    def finish(self, weight: float, centers: Mapping[int, Floats]) -> CloudFit:
        """Freeze the estimate. See `CloudFit.of` for the arguments."""
        assert self.cloud is not None
        return CloudFit.of(self.space, self.cloud, self.calibration, self.gate, weight, centers)

    def widen(self, factor: float) -> None:
        """Let more rows through, and leave the estimate as it is."""
        self._move(self.metric, replace(self.calibration, slack=self.calibration.slack * factor))

    def step(self, sums: Sums, n_rows: float, whole: bool) -> bool:
        """Adopt the fit of these sums, of samples or of `whole` shards. Say if it has settled."""
        had_long_tail = self._has_long_tail
        left, counts = self._adopt(sums, n_rows, whole), self._counts[whole]
        if self._has_long_tail != had_long_tail:  # The fit sets out anew, outwards.
            counts.clear()
            return False
        is_cycling = counts.count(sums.count) >= 2 and sums.count > counts[-1]
        counts.append(sums.count)
        # The bar falls with each step, since rows at the cutoff can go in and out for ever.
        n_steps = len(counts) + bool(whole and self._counts[False])
        return is_cycling or left <= (0.01 if whole else 0.2) * n_steps**2

    def _adopt(self, sums: Sums, n_rows: float, whole: bool) -> float:
        """Move to the new fit, and return the squared error left, in sampling variances."""
        before, tail = self.space, self.calibration.keep_tail
        cloud, change = self._solve(sums, n_rows)
        if whole:
            self.space = before.without_lone_values(cloud, n_rows)
        if self.probe is not None:
            self.probe = cloud.axes
        crowd, next_tail = self._border(sums)
        calibration = Calibration(n_rows, next_tail, sums.dispersions, self.calibration.slack)
        self.cloud = cloud
        self._move(self.space.metric(cloud), calibration)
        # A lone value has just lost its excuse, so the rows must be sifted once more.
        if self.space is not before and cloud.spreads[before.steps != self.space.steps].any():
            return math.inf
        echo = min(_ECHO * max(tail * whole, calibration.keep_tail, crowd / 2), 0.5)
        echo = 0.5 if whole and self.space.wide else echo
        unsettled = not tail / 4 <= calibration.keep_tail <= tail * 4
        return change * min(n_rows, _MOST_ROWS) * (echo / (1 - echo)) ** 2 + 0.03 * unsettled

    def _border(self, sums: Sums) -> tuple[float, float]:
        """Return the share of rows that crowd the border, and the Gaussian tail to leave out.

        Outliers that crowd the border would drag it outwards step by step, so it draws back. That
        would only shrink a skewed cloud, whose long tail lies to one side and thins out steadily:
        the rows of a bunch end at once, and those of a wider cloud go on or lie all around.
        """
        inner, near, rest, outer = sums.shells
        rim = near + rest
        chance = 2 * ((inner + rim + outer) / sums.count) ** 0.5
        inner -= self.calibration.keep_tail
        thins_out = 0.7 * rim < inner < 3 * rim and 0.15 * rim < outer < 1.2 * inner - chance
        is_cut_to_a_minority = sums.kept < 0.5 < sums.kept * (1 + inner + rim)
        self._has_long_tail |= is_cut_to_a_minority or (thins_out and self._is_skewed(sums))
        crowd = min(rim, 5 * near)  # A bunch at the far side of the rim is no threat.
        drag = crowd * (self.gate.limits.item(FLAG, SCORE) - self.metric.dof)
        return crowd, 0.0 if self._has_long_tail else MOST_TAIL * min(drag / _DRAG, 1) ** 3

    def _is_skewed(self, sums: Sums) -> bool:
        """Say whether the rows outside the border lie to one side of the centre."""
        metric, share = self.metric, sums.shares[KEEP] - sums.shares[-1]
        # By chance alone, their mean's squared distance is a typical row's over their number.
        chance = (metric.dof + metric.n_left + 20) / (sums.count * share / sums.kept)
        return metric.distance(sums.fringe[1:] / share) > _LEAST_LEAN + 4 * chance

    def _move(self, metric: Metric, calibration: Calibration) -> None:
        self.metric, self.calibration = metric, calibration
        gate = calibration.gate(metric, self.space.max_outliers)
        cloud = self.cloud or self.leads.cloud
        self.gate = self.leads.watch(gate, metric, cloud, calibration.slack)

    def _solve(self, sums: Sums, n_rows: float) -> tuple[Cloud, float]:
        """Return the kept rows' cloud, consistent at the normal, and its mean squared change."""
        metric, limits, count = self.metric, self.gate.limits[KEEP], self.space.n_components
        mean, scatter, spreads = sums.centered()
        unbiased = n_rows / max(n_rows - 1, 1) if np.count_nonzero(spreads) else 0.0
        along = unbiased * consistency(metric.dof, limits[SCORE])
        scatter *= along
        spreads *= along
        if self.probe is None:
            variances, axes = axes_of_matrix(scatter, self.space.n_axes)
            product = scatter @ metric.axes
        else:
            variances, axes = axes_of_product(self.probe, scatter)
            product = scatter[:, :count]
        if metric.residual > 0 and along > 0:  # The remainder has a cutoff of its own to undo.
            limit = float(limits[ORTHOGONAL]) / metric.residual * metric.residual_dof
            ratio = unbiased * consistency(metric.residual_dof, limit) / along
            explained = np.minimum(axes[:, :count] ** 2 @ variances[:count], spreads)
            spreads = explained + ratio * (spreads - explained)
            variances[count:] = np.minimum(ratio * variances[count:], variances[count - 1])
        cloud = Cloud(mean, axes, variances, spreads)
        return cloud, self._change(cloud, product)

    def _change(self, cloud: Cloud, product: Floats) -> float:
        """Compare the new moments with the old, in the old metric, per free parameter."""
        metric, old, count = self.metric, self.cloud, self.space.n_components
        expected = metric.axes * metric.variances if old is None else old.product(metric.axes)
        deviations = np.sqrt(metric.variances)
        shift = cloud.center - metric.center
        moved = np.concatenate([shift[None], ((product - expected) / deviations).T])
        along = moved @ metric.axes
        white = along / deviations
        # Each pair of components is there twice.
        change = (white[0] @ white[0] + np.vdot(white, white)) / (count * (count + 3))
        if not metric.n_left:
            return float(change)
        off = (moved - along @ metric.axes.T) / metric.noise**0.5
        growth = (cloud.remainder(count) - metric.residual) / (metric.noise * metric.n_left)
        change += np.vdot(off, off) / ((count + 1) * metric.n_left)
        return float(change + min(abs(growth), 1e6) ** 2) / 2
