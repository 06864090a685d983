"""Reweighting: fit the rows that pass the gate, then move the gate to the new fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.cloud.fit import CloudFit
from quorumfit.models.cloud.gate import (
    FLAG,
    KEEP,
    MOST_TAIL,
    RIM,
    Calibration,
    consistency,
    watched,
)
from quorumfit.models.cloud.metric import ORTHOGONAL, SCORE, Metric
from quorumfit.models.cloud.shapes import Cloud
from quorumfit.models.cloud.space import Space
from quorumfit.models.cloud.sums import Summarize, Sums
from quorumfit.models.sampling import Sampler
from quorumfit.numerics.axes import axes_of_matrix, axes_of_product, completed

#: Past this many rows, further passes would chase digits that no use of the fit needs.
_MOST_ROWS = 2e6
#: A step leaves about this many times the tail's share of the error that it started with.
_ECHO = 20


@dataclass(frozen=True)
class Leads:
    """Directions beyond the components that the proposals found in `n_rows` rows."""

    axes: Floats | None = None  # of the kept rows: where subspace iteration starts
    suspects: Floats | None = None  # of all rows, times their deviations: where to watch
    n_rows: int = 1


class Refinement:
    """An estimate on its way to being the fit of exactly the rows that it accepts."""

    def __init__(
        self,
        space: Space,
        metric: Metric,
        calibration: Calibration,
        leads: Leads,
    ) -> None:
        self.space = space
        self.cloud: Cloud | None = None  # set by the first step
        self.leads, self.probe = leads, None
        if space.wide:
            self.probe = completed(metric.axes, space.n_axes, space.seed, leads.axes)
        self._move(metric, calibration)

    def question(self, sampler: Sampler, whole: bool) -> Summarize:
        return Summarize(sampler, self.space.frame, self.gate, self.probe, whole)

    def finish(self, weight: float, centers: Mapping[int, Floats]) -> CloudFit:
        """Freeze the estimate. See `CloudFit.of` for the arguments."""
        assert self.cloud is not None
        return CloudFit.of(self.space, self.cloud, self.calibration, self.gate, weight, centers)

    def widen(self, factor: float) -> None:
        """Let more rows through, and leave the estimate as it is."""
        self._move(self.metric, replace(self.calibration, slack=self.calibration.slack * factor))

    def step(self, sums: Sums, n_rows: float, whole: bool) -> float:
        """Adopt the fit of these sums. Return the squared error left, in sampling variances."""
        before, tail = self.space, max(self.calibration.tail, self.calibration.flag_tail)
        cloud, change = self._solve(sums, n_rows)
        if whole:
            self.space = before.without_lone_values(cloud, n_rows)
        if self.probe is not None:
            self.probe = cloud.axes
        # Outliers that crowd the border would drag it outwards step by step, so it draws back.
        crowding = min(2 * float(sums.shares[FLAG] - sums.shares[RIM]), MOST_TAIL)
        calibration = Calibration(n_rows, crowding, sums.dispersions, self.calibration.slack)
        self.cloud = cloud
        self._move(self.space.metric(cloud), calibration)
        new_tail = max(crowding, calibration.flag_tail)
        # A lone value has just lost its excuse, so the rows must be sifted once more.
        if (cloud.spreads * (before.steps != self.space.steps)).any():
            return np.inf
        echo = 0.5 if whole and self.space.wide else min(_ECHO * max(tail * whole, new_tail), 0.5)
        unsettled = abs(np.log(new_tail / tail)) > np.log(4)
        return change * min(n_rows, _MOST_ROWS) * (echo / (1 - echo)) ** 2 + 0.03 * unsettled

    def _move(self, metric: Metric, calibration: Calibration) -> None:
        self.metric, self.calibration = metric, calibration
        suspects = self.leads.suspects
        if suspects is not None:
            suspects = watched(metric, suspects, self.leads.n_rows)
        self.gate = calibration.gate(metric, self.space.max_outliers, suspects)

    def _solve(self, sums: Sums, n_rows: float) -> tuple[Cloud, float]:
        """Return the kept rows' cloud, consistent at the normal, and its mean squared change."""
        metric, limits, count = self.metric, self.gate.limits[KEEP], self.space.n_components
        unbiased = n_rows / max(n_rows - 1, 1)
        spreads, scatter = sums.spreads, sums.scatter * sums.spreads.any()
        if self.probe is None:
            variances, axes = axes_of_matrix(scatter, self.space.n_axes)
            product = scatter @ metric.axes
        else:
            variances, axes = axes_of_product(self.probe, scatter)
            product = scatter[:, :count]
        along = off = unbiased * consistency(metric.dof, limits[SCORE])
        if metric.residual > 0:
            limit = float(limits[ORTHOGONAL]) / metric.residual * metric.residual_dof
            off = unbiased * consistency(metric.residual_dof, limit)
        explained = np.minimum(axes[:, :count] ** 2 @ variances[:count], spreads)
        factors = np.where(np.arange(len(variances)) < count, along, min(off, along))
        spreads = along * explained + off * (spreads - explained)
        cloud = Cloud(sums.mean, axes, variances * factors, spreads)
        return cloud, self._change(cloud, product * along)

    def _change(self, cloud: Cloud, product: Floats) -> float:
        """Compare the new moments with the old, in the old metric, per free parameter."""
        metric, old = self.metric, self.cloud
        if old is None:
            expected, center = metric.axes * metric.variances, metric.center
        else:
            expected, center = old.product(metric.axes), old.center
        moved = np.vstack([cloud.center - center, ((product - expected) / metric.variances**0.5).T])
        along = moved @ metric.axes
        squares = np.square(along / np.sqrt(metric.variances))
        count = len(metric.variances)
        change = (squares[0].sum() + squares[1:].sum() / 2) / (count * (count + 3) / 2)
        if not metric.n_left:
            return float(change)
        off = np.square((moved - along @ metric.axes.T) / np.sqrt(metric.noise)).sum()
        residual = cloud.spreads.sum() - cloud.variances[:count].sum()
        growth = (residual - metric.residual) / (metric.noise * metric.n_left)
        return float(change + off / ((count + 1) * metric.n_left) + min(abs(growth), 1e6) ** 2) / 2
