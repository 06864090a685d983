"""One shard's high-breakdown fit: which of its sampled rows form the majority's cloud."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special.cython_special import ndtri

from quorumfit.contracts import Flags, Floats
from quorumfit.models.cloud.gate import CLIPPED
from quorumfit.models.cloud.metric import champion
from quorumfit.models.cloud.space import FLAT, Space
from quorumfit.models.frame import Chunk
from quorumfit.numerics.axes import axes_of_rows
from quorumfit.numerics.ellipsoids import TIES, attract, whiten
from quorumfit.numerics.pursuit import densest, pursue
from quorumfit.numerics.quantiles import middle

#: A row this many times as far out as the majority, in squared distance, starts no fit.
_GROSS = 400
#: The steps of `pursue` that lead to the most skewed direction, the main axis and a hidden bunch.
_TO_SKEW, _TO_AXIS, _TO_BUNCH = 1, 5, 8
#: With fewer rows a dimension than this, chance alone makes bunches.
_ROWS_TO_PEEL = 8
_MOST_PEELS = 3


def majority(sample: Chunk, space: Space, pooled: bool) -> tuple[Flags, float]:
    """Return the rows to keep and the factor by which their covariance must grow to hold the core.

    Rows too few for an ellipsoid are nearly all kept. If the fit will be `pooled` with others,
    only their core is, and the vote sets the size.
    """
    rows, radii = sample.z[:, 1:], sample.leverage
    n_rows = len(rows)
    n_core = max(math.ceil((1 - space.max_outliers) * n_rows - 1e-9), n_rows // 2 + 1)
    edge = float(np.sort(radii)[n_core - 1])
    if edge == 0 or n_core == n_rows:
        return radii <= max(min(edge, CLIPPED / 2), radii.min()), 1.0
    ridge = space.steps + space.rounding + FLAT**2 * edge
    if not space.partial:
        return _ellipsoid(np.ascontiguousarray(rows), ridge, n_core, pooled)
    # Outliers that can bend the components show among the leading axes of all the rows, so a
    # full covariance of those few scores, and of what they leave, tells them apart.
    count = space.n_components + min(space.n_components, 8) + 2
    count = min(count, space.n_columns, max(n_rows // 6, 1))
    clipped = rows * np.sqrt(edge / n_rows / np.maximum(radii, edge))[:, None]
    _, axes = axes_of_rows(clipped, count, space.seed)
    points, along = rows @ axes, ridge @ axes**2
    if count < space.n_columns:
        # Not by Pythagoras: where nothing is left, the root of its rounding would pass for data.
        rest = points @ axes.T
        rest -= rows
        points = np.concatenate([points, np.sqrt(np.vecdot(rest, rest))[:, None]], axis=1)
        blur = abs((ridge * (1 - np.vecdot(axes, axes))).max()) + FLAT * edge
        along = np.concatenate([along, [blur]])
    return _ellipsoid(points, along, n_core, pooled)


def _ellipsoid(points: Floats, ridge: Floats, n_core: int, pooled: bool) -> tuple[Flags, float]:
    """Return the points that fit the best ellipsoid, or a ball if they are too few for one."""
    n_points, size = points.shape
    radii = _ball(points, n_core)
    ordered = np.sort(radii)
    if pooled and n_points < 5 * size:
        return radii <= ordered[n_core - 1] * TIES, 1.0
    plausible = radii <= _GROSS * (ordered[n_core - 1] + ridge.max())
    n_plausible = int(np.count_nonzero(plausible))
    if n_plausible <= size + 2:  # Any so few points fit an ellipsoid equally well.
        return plausible, 1.0
    n_core = min(max(n_core, (n_points + size + 1) // 2), n_plausible)
    best = _Search(points, ridge, n_core).run(radii <= ordered[n_core - 1] * TIES, plausible)
    return best.kept, 1.0 if pooled else best.stretch


def _ball(points: Floats, n_core: int) -> Floats:
    """Return the squared distances from the centre of the tightest ball near the median."""
    offsets = points - middle(np.sort(points.T).T)
    radii = np.vecdot(offsets, offsets)
    inside = radii <= np.sort(radii)[n_core - 1] * TIES
    offsets -= inside @ offsets / np.count_nonzero(inside)
    return np.vecdot(offsets, offsets)


class _Fit(NamedTuple):
    """Where `attract` led one start."""

    kept: Flags
    center: Floats
    scatter: Floats
    whitener: Floats
    stretch: float


class _Search:
    """Fits from one start, and then from every other that tells against the best fit so far."""

    def __init__(self, points: Floats, ridge: Floats, n_core: int) -> None:
        self._n_points, self._size = points.shape
        self._problem = points, ridge, np.arange(self._size)
        self._n_core = n_core

    def run(self, ball: Flags, plausible: Flags) -> _Fit:
        """Return the fit that wins its duels."""
        best = self._attracted(ball)
        # Many outliers lie to one side or, if they hide from every column, skew the whitened rows.
        offsets, images = self._whitened(plausible)
        rivals = [
            self._rival(best, plausible, offsets, _TO_AXIS, is_white=False),
            self._rival(best, plausible, images, _TO_SKEW, is_white=True),
        ]
        best = _winner(best, rivals)
        # A small, tight bunch shows only once the scattered outliers are gone.
        for _ in range(_MOST_PEELS if self._n_points >= _ROWS_TO_PEEL * self._size else 0):
            _, images = self._whitened(best.kept)
            rival = self._rival(best, best.kept, images, _TO_BUNCH, is_white=True)
            best = _winner(best, [rival])
            if best is not rival:
                break
        return best

    def _rival(
        self, best: _Fit, pool: Flags, offsets: Floats, n_steps: int, is_white: bool
    ) -> _Fit | None:
        """Fit from the pool's densest core along a direction, unless `best` explains that core."""
        values, core = np.empty(self._n_points), np.empty(self._n_points, dtype=bool)
        pursue(offsets, pool, n_steps, is_white, values)
        ordered, n_kept = np.sort(values[pool]), int(np.count_nonzero(best.kept))
        n_held, squares = densest(values, ordered, self._n_core, pool, best.kept, core)
        # This is near one if the kept points are normal along the direction.
        excess = squares / n_kept * ndtri((1 + n_held / (n_kept + 1)) / 2) ** 2
        chance = 1 + 5 / self._n_points**0.5 + self._size / self._n_points
        if n_held > 2 / 3 * self._n_core and 1 / chance < excess < chance:
            return None
        return self._attracted(core)

    def _attracted(self, start: Flags) -> _Fit:
        size, quantile = self._size, ndtri(self._n_core / (self._n_points + 1))
        center, matrices, stretch = np.empty((1, size)), np.empty((2, size, size)), np.empty(1)
        fit = start[None], center, matrices[:1], matrices[1:], stretch
        attract(*self._problem, self._n_core, quantile, *fit)
        return _Fit(start, center[0], matrices[0], matrices[1], stretch[0])

    def _whitened(self, pool: Flags) -> tuple[Floats, Floats]:
        """Return all points less the pool's mean, and the same in the pool's own metric."""
        shape, square = (self._n_points, self._size), (self._size, self._size)
        fit = np.empty(self._size), np.empty(square), np.empty(square)
        offsets, images = np.empty(shape), np.empty(shape)
        whiten(*self._problem, pool, *fit, offsets, images)
        return offsets, images


def _winner(best: _Fit, rivals: list[_Fit | None]) -> _Fit:
    fits = [best, *(one for one in rivals if one and np.count_nonzero(one.kept != best.kept))]
    if len(fits) == 1:
        return best
    return fits[champion(np.array([[_reach(one, judge) for judge in fits] for one in fits]))]


def _reach(fit: _Fit, judge: _Fit) -> float:
    """Return the mean squared distance, in the judge's metric, of points spread as `fit` says."""
    if fit is judge:
        return len(fit.center)
    offset = judge.whitener @ (fit.center - judge.center)
    trace = np.vdot(judge.whitener @ fit.scatter, judge.whitener)
    return (fit.stretch * trace + offset @ offset) / judge.stretch
