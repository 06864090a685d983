"""The geometric median's passes over the points."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel

#: Lengths between the reciprocal of this and itself can be cubed without overflow.
HUGE = 1e80
# Columns that stay in cache together. Rows a power of two apart would evict one another.
_TILE = 264

# Sums may be reordered, so that they vectorise; NaN and infinity keep their meaning.
_kernel = kernel(fastmath={"reassoc", "contract"})


@kernel()
def _offset(value: float, origin: float, position: float) -> float:
    """Subtract in this order, which the kernels' own arithmetic would be free to change."""
    return (value - origin) - position


@_kernel
def mean_magnitudes(points: Floats) -> Floats:
    k, d = points.shape
    sizes = np.empty(k)
    for i in range(k):
        total = 0.0
        for j in range(d):
            total += abs(points[i, j]) * (1 / d)
        sizes[i] = total
    return sizes


@_kernel
def add_pulls(
    points: Floats,
    weights: Floats,
    origin: Floats,
    position: Floats,
    step: Floats,
    before: Floats,
    distances: Floats,
    pull: Floats,
) -> tuple[float, float, float]:
    """Fill `distances` and `pull`; return a probe's hold, stiffness and gain."""
    k, d = points.shape
    hold = stiffness = gain = step_squares = 0.0
    for j in range(d):
        step_squares += step[j] * step[j]
    for i in range(k):
        squares = along = 0.0
        for j in range(d):
            offset = _offset(points[i, j], origin[j], position[j])
            squares += offset * offset
            along += offset * step[j]
        distance = distances[i] = np.sqrt(squares)
        # A difference of squares, since one far point would swamp a difference of distances.
        gain += weights[i] * (2 * along + step_squares) / (before[i] + distance)
        if distance < 1 / HUGE:
            hold += weights[i]
            continue
        spring = weights[i] / distance
        stiffness += spring
        for j in range(d):
            pull[j] += spring * _offset(points[i, j], origin[j], position[j])
    return hold, stiffness, gain


@_kernel
def subtract_radial_parts(
    points: Floats,
    weights: Floats,
    origin: Floats,
    position: Floats,
    direction: Floats,
    distances: Floats,
    out: Floats,
) -> None:
    """Subtract Σcᵢuᵢuᵢᵀ @ direction from `out`."""
    k, d = points.shape
    for i in range(k):
        along = 0.0
        for j in range(d):
            along += _offset(points[i, j], origin[j], position[j]) * direction[j]
        along *= weights[i] / distances[i] ** 3
        for j in range(d):
            out[j] -= along * _offset(points[i, j], origin[j], position[j])


@_kernel
def lower_gram(points: Floats, origin: Floats) -> Floats:
    """Return the inner products of the rows of `points - origin`, in the lower triangle.

    For few long rows this takes half the time of centring tiles and handing them to BLAS.
    """
    k, d = points.shape
    padded = (k + 3) // 4 * 4
    tile, gram = np.zeros((padded, _TILE)), np.zeros((padded, padded))
    for start in range(0, d, _TILE):
        centre = origin[start : start + _TILE]
        for i in range(k):
            row = points[i, start : start + _TILE]
            for j in range(len(centre)):
                tile[i, j] = row[j] - centre[j]
        for a in range(0, padded, 4):
            for b in range(0, a + 4, 2):
                _add_products(tile, len(centre), a, b, gram)
    return gram[:k, :k]


@_kernel
def _add_products(tile: Floats, width: int, a: int, b: int, gram: Floats) -> None:
    """Multiply four rows by two at once, so that each load serves several sums."""
    s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = 0.0
    for j in range(width):
        x0, x1, x2, x3 = tile[a, j], tile[a + 1, j], tile[a + 2, j], tile[a + 3, j]
        y, z = tile[b, j], tile[b + 1, j]
        s0, s1, s2, s3 = s0 + x0 * y, s1 + x1 * y, s2 + x2 * y, s3 + x3 * y
        t0, t1, t2, t3 = t0 + x0 * z, t1 + x1 * z, t2 + x2 * z, t3 + x3 * z
    for i, (s, t) in enumerate(((s0, t0), (s1, t1), (s2, t2), (s3, t3))):
        gram[a + i, b] += s
        gram[a + i, b + 1] += t
