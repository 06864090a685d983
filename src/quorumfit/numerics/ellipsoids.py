"""The inner loop of a shard's high-breakdown centre and scatter."""

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.numerics.cholesky import ALIAS_TOLERANCE, factor
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.scales import select
from quorumfit.numerics.standardize import FAST_MATH

_CORE_STEPS = 2
_MAX_STEPS = 8
#: The standard normal quantile within which points are readmitted: 99%.
_READMIT = 2.326
#: Keeps rounding from separating rows that tie at a threshold.
TIES = 1 + 1e-7


@kernel()
def concentrate(
    points: Floats, ridge: Floats, n_core: int, core_quantile: float, keep: Flags
) -> None:
    """From the points to `keep`, close in on a core of `n_core`, then readmit what fits it.

    The first steps are the concentration steps of Rousseeuw and Van Driessen (1999).
    `core_quantile` is the core's share, as a standard normal quantile.
    """
    n_points = len(points)
    images, distances, work = np.empty(points.shape), np.empty(n_points), np.empty(n_points)
    for step in range(_MAX_STEPS - 1):
        count, total = whiten(points, ridge, keep, images, distances), 0.0
        for i in range(n_points):
            work[i] = distances[i]
            total += distances[i] if keep[i] else 0.0
        # Their mean is the number of dimensions in which the kept points really vary.
        dof, edge = max(total / count, 1.0), select(work, n_core - 1)
        if step >= _CORE_STEPS:
            spare = max(count - dof - 1, 1.0)
            limit = dof * (count + 1) / spare * _cubed(1 / dof + 1 / spare, _READMIT)
            if step == _CORE_STEPS:
                limit *= max(edge / (dof * _cubed(1 / dof, core_quantile)), 1.0)
            edge = max(edge, limit)
        n_changed = 0
        for i in range(n_points):
            n_changed += keep[i] != (distances[i] <= edge * TIES)
            keep[i] = distances[i] <= edge * TIES
        if step > _CORE_STEPS and 100 * n_changed < count:
            break


@kernel()
def _cubed(inverse_dof: float, quantile: float) -> float:
    """Return a quantile of chi-square over its mean, as Wilson and Hilferty approximate it."""
    variance = 2 / 9 * inverse_dof
    root = 1 - variance + quantile * variance**0.5
    return root * root * root


@kernel(fastmath=FAST_MATH)
def whiten(points: Floats, ridge: Floats, keep: Flags, images: Floats, lengths: Floats) -> int:
    """Fit a mean and a regular covariance to the kept points, and return their number.

    `images` become all points whitened by that fit, and `lengths` their squared lengths.
    """
    n_points, size = points.shape
    center, zeros, order = np.empty(size), np.empty(size), np.empty(size, np.intp)
    scatter, root, whitener = np.empty((size, size)), np.empty((size, size)), np.empty((size, size))
    offsets = np.empty((n_points, size))
    count = position = 0
    for a in range(size):
        center[a], zeros[a], order[a] = 0.0, 0.0, a
    for i in range(n_points):
        if keep[i]:
            count += 1
            for a in range(size):
                center[a] += points[i, a]
    for a in range(size):
        center[a] /= count
    for i in range(n_points):
        for a in range(size):
            offsets[i, a] = images[position, a] = points[i, a] - center[a]
        position += keep[i]
    np.dot(images[:count].T, images[:count], scatter)
    for a in range(size):
        for b in range(size):
            scatter[a, b] /= count
            whitener[a, b] = a == b
        scatter[a, a] += ridge[a] + 100 * ALIAS_TOLERANCE * scatter[a, a]
    factor(scatter, zeros, zeros, order, root)
    for a in range(size):
        inverse = 1 / root[a, a] if root[a, a] > 0 else 0.0
        for c in range(a + 1):
            whitener[a, c] *= inverse
        for b in range(np.uintp(a + 1), np.uintp(size)):
            share = root[a, b]
            for c in range(a + 1):
                whitener[b, c] -= share * whitener[a, c]
    np.dot(offsets, whitener.T, images)
    for i in range(n_points):
        length = 0.0
        for a in range(size):
            length += images[i, a] * images[i, a]
        lengths[i] = length
    return count
