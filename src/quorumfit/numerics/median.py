"""The geometric median, by Newton's method with conjugate gradients.

With uᵢ the unit vectors towards the points and cᵢ = weight / distance, the objective's Hessian is
Σcᵢ·I − Σcᵢuᵢuᵢᵀ. The second term's eigenvalues add up to Σcᵢ, so at most one direction is badly
conditioned, and a few passes over the points solve for a step whatever their shape.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from quorumfit.contracts import Floats
from quorumfit.numerics import median_kernels as kernels

_EPS = float(np.finfo(np.float64).eps)
# The weights add up to one, so rounding alone leaves a pull of about this size.
_BALANCED = 1e-14
_MAX_STEPS = 200
_MAX_CONJUGATE_STEPS = 20
# Up to this many points, their Gram matrix costs less than the passes that it saves.
_FEW_POINTS = 400


def geometric_median(points: ArrayLike, weights: ArrayLike | None = None) -> Floats:
    """Return the point whose weighted sum of Euclidean distances to `points` is least.

    Parameters
    ----------
    points : array-like of shape (k, d) or (k,)
        One point a row. A flat array is k points on a line.
    weights : array-like of shape (k,), optional
        Not negative. A point of weight zero is ignored.

    Returns
    -------
    ndarray of shape (d,)
        A median that is one of the points is returned exactly. Where a whole segment is optimal,
        as between two points, the answer is its middle, as in `numpy.median`.
    """
    rows, shares = _validate(points, weights)
    # The row of median size is as near the answer as the answer is to zero, however wild the rest.
    start = _middle_rows(_sizes(rows), shares)[1]
    return _solve(rows, shares, rows[start])


def _validate(points: ArrayLike, weights: ArrayLike | None) -> tuple[Floats, Floats]:
    rows = np.asarray(points, dtype=np.float64)
    if rows.ndim not in (1, 2) or rows.size == 0:
        raise ValueError(f"points has shape {rows.shape}. Pass a non-empty (k, d) array.")
    rows = np.require(rows.reshape(len(rows), -1), requirements=["C", "A", "W"])
    if weights is None:
        return rows, np.full(len(rows), 1 / len(rows))
    shares = np.asarray(weights, dtype=np.float64)
    if shares.shape != (len(rows),):
        raise ValueError(
            f"weights has shape {shares.shape}. Pass one for each of {len(rows)} points."
        )
    if not (np.isfinite(shares).all() and shares.min() >= 0 and shares.max() > 0):
        raise ValueError("weights must be finite, not negative, and not all zero.")
    shares = shares / shares.max()
    return rows, shares / shares.sum()


def _sizes(points: Floats) -> Floats:
    """Return each row's mean absolute value, which unlike its length cannot overflow."""
    sizes = kernels.mean_magnitudes(points)
    for row in np.flatnonzero(~np.isfinite(sizes)):
        for column in np.flatnonzero(~np.isfinite(points[row])):
            value = "NaN" if np.isnan(points[row, column]) else "infinity"
            raise ValueError(
                f"Point {row} has {value} in coordinate {column}. Drop that point or mend it."
            )
    return sizes


def _middle_rows(values: Floats, weights: Floats) -> tuple[int, int]:
    """Return the positions of the lower and the upper weighted median."""
    if weights.min() == weights.max():
        lower, upper = (len(values) - 1) // 2, len(values) // 2
        order = np.argpartition(values, upper)
        below = order[: lower + 1] if lower < upper else order[upper : upper + 1]
        return int(below[values[below].argmax()]), int(order[upper])
    order = np.argsort(values)
    reached = np.cumsum(weights[order])
    slack = 4 * _EPS * np.sqrt(len(values))
    first, last = np.searchsorted(reached, [reached[-1] / 2 - slack, reached[-1] / 2 + slack])
    return int(order[first]), int(order[last])


@dataclass(frozen=True)
class _Probe:
    """The objective's local shape at one position."""

    position: Floats  # relative to the cloud's origin
    distances: Floats
    pull: Floats  # minus the gradient, from the points that lie elsewhere
    hold: float  # the weight of the points that lie right here
    stiffness: float  # Σ weight / distance
    gain: float  # how far the objective fell on the way here

    @property
    def is_optimal(self) -> bool:
        return _length(self.pull) <= self.hold + _BALANCED

    def weiszfeld_step(self) -> Floats:
        """Return a step that always descends, from a data point too (Vardi and Zhang, 2000)."""
        return self.pull * ((1 - self.hold / _length(self.pull)) / self.stiffness)


@dataclass(frozen=True)
class _Cloud:
    """Weighted points seen from an origin among them, so that a large offset costs no digits."""

    points: Floats
    weights: Floats
    origin: Floats

    def probe(self, position: Floats, previous: _Probe | None = None) -> _Probe:
        step = position if previous is None else position - previous.position
        before = self.weights if previous is None else previous.distances
        distances, pull = np.empty(len(self.points)), np.zeros(len(position))
        sums = kernels.add_pulls(
            self.points, self.weights, self.origin, position, step, before, distances, pull
        )
        return _Probe(position, distances, pull, *sums)

    def newton_step(self, at: _Probe, reach: float) -> Floats:
        """Solve Hessian @ step = pull, stopping at length `reach` where the objective is flat."""
        step, residual, direction = np.zeros_like(at.pull), at.pull, at.pull
        squares = float(residual @ residual)
        enough = max(min(squares, 0.01) * squares, _BALANCED**2)
        for _ in range(_MAX_CONJUGATE_STEPS):
            bent = at.stiffness * direction
            kernels.subtract_radial_parts(
                self.points, self.weights, self.origin, at.position, direction, at.distances, bent
            )
            least_curvature = squares * _length(direction) / reach
            curvature = float(direction @ bent)
            size = squares / max(curvature, least_curvature)
            step += size * direction
            residual = residual - size * bent
            previous, squares = squares, float(residual @ residual)
            if squares <= enough or curvature <= least_curvature:
                break
            direction = residual + (squares / previous) * direction
        return step

    def search(self, at: _Probe, step: Floats) -> tuple[_Probe, bool]:
        """Shorten a step until it descends. Also say whether it was good as it stood."""
        shortest = _EPS * max(_length(at.position), 1 / at.stiffness)
        whole = True
        while _length(step) > shortest:
            trial = self.probe(at.position + step, at)
            if trial.gain > 0.1 * (at.pull @ step):
                return trial, whole
            step, whole = step / 3, False
        return at, False


def _solve(points: Floats, weights: Floats, origin: Floats) -> Floats:
    if not weights.all():
        points, weights = points[weights > 0], weights[weights > 0]
    cloud = _Cloud(points, weights, origin)
    is_wide = 2 < len(points) <= min(_FEW_POINTS, len(origin) / 50)
    if is_wide and (median := _solve_in_span(cloud)) is not None:
        return median
    at = cloud.probe(np.zeros_like(origin))
    if (radius := _safe_radius(at.distances, weights)) is None:
        return _solve_rescaled(points, weights, origin)
    if (along := _places_on_line(cloud, at.distances)) is not None:
        return _midpoint(*points[list(_middle_rows(along, weights))])
    return _descend(cloud, at, radius)


def _safe_radius(distances: Floats, weights: Floats) -> float | None:
    """Return the middle distance, unless the kernels' arithmetic could overflow or underflow."""
    radius = distances[_middle_rows(distances, weights)[1]]
    return radius if radius > 1e20 / kernels.HUGE and distances.max() < kernels.HUGE else None


def _solve_in_span(cloud: _Cloud) -> Floats | None:
    """Solve in the few dimensions that the points span, unless squaring has cost digits."""
    gram = kernels.lower_gram(cloud.points, cloud.origin)
    lengths = np.sqrt(gram.diagonal())
    if _safe_radius(lengths, cloud.weights) is None:
        return None
    units = np.maximum(lengths, 1 / kernels.HUGE)  # cosines, or one far point would swamp the rest
    values, vectors = np.linalg.eigh(gram / np.outer(units, units))
    if values[-2] < 1e-4 * values[-1]:  # nearly a line
        return None
    places = np.ascontiguousarray(lengths[:, None] * vectors * np.sqrt(values.clip(0)))
    median = _solve(places, cloud.weights, np.zeros(len(places)))
    distances = np.linalg.norm(places - median, axis=1)
    if distances.min() <= 0.01 * _length(median):
        return None
    springs = cloud.weights / distances
    return (springs / springs.sum()) @ cloud.points


def _descend(cloud: _Cloud, at: _Probe, radius: float) -> Floats:
    for _ in range(_MAX_STEPS):
        if at.is_optimal:
            break
        if at.hold:
            at = cloud.probe(at.position + at.weiszfeld_step(), at)
            continue
        step = cloud.newton_step(at, reach=radius)
        if _length(step) < 1e-7 * at.distances.min():  # the next error would be its square
            return cloud.origin + (at.position + step)
        after, whole = cloud.search(at, step)
        if not whole:
            # The objective has a kink at each point, where Newton's method can stall.
            corner = cloud.probe(cloud.points[after.distances.argmin()] - cloud.origin, after)
            if not corner.is_optimal:
                corner = cloud.probe(corner.position + corner.weiszfeld_step(), after)
            if corner.gain > 0 or corner.is_optimal:
                after = corner
        if after is at:
            break
        at = after
    return cloud.points[at.distances.argmin()].copy() if at.hold else cloud.origin + at.position


def _solve_rescaled(points: Floats, weights: Floats, origin: Floats) -> Floats:
    """Solve in units where the middle distance is about one, for extreme magnitudes."""
    halving = 2.0 if np.abs(points).max() > 1e307 else 1.0  # or a difference could overflow
    offsets = points / halving - origin / halving
    sizes = np.abs(offsets).max(axis=1)
    unit = sizes[_middle_rows(sizes, weights)[1]]
    if unit == 0:
        return origin.copy()
    # Only its direction matters of a point so far away, so it may be brought closer.
    scaled = offsets / np.maximum(unit, sizes / np.sqrt(kernels.HUGE))[:, None]
    median = _solve(scaled, weights, np.zeros_like(origin))
    for row in np.flatnonzero((scaled == median).all(axis=1)):
        return points[row].copy()
    return (origin / halving + unit * median) * halving


def _places_on_line(cloud: _Cloud, distances: Floats) -> Floats | None:
    """Return the points' signed distances along a line through the origin, if one holds all."""
    farthest = distances.argmax()
    direction = (cloud.points[farthest] - cloud.origin) / distances[farthest]
    for rows in (slice(3), slice(None)):  # three rows nearly always settle it
        along = (cloud.points[rows] - cloud.origin) @ direction
        if (np.abs(along) < distances[rows] * (1 - _BALANCED)).any():
            return None
    return along


def _midpoint(a: Floats, b: Floats) -> Floats:
    return np.where(a == b, a, a / 2 + b / 2)


def _length(vector: Floats) -> float:
    return float(vector @ vector) ** 0.5
