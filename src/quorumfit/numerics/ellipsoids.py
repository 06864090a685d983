"""The inner loop of a shard's high-breakdown centre and scatter."""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Flags, Floats
from quorumfit.numerics.cholesky import ALIAS_TOLERANCE, factor
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.scales import select
from quorumfit.numerics.standardize import FAST_MATH

_CORE_STEPS = 2
_MAX_STEPS = 8
#: The share of Gaussian rows that are not readmitted, and its standard normal quantile.
READMITTED_TAIL, _READMIT = 0.01, 2.326
#: Keeps rounding from separating rows that tie at a threshold.
TIES = 1 + 1e-7


@kernel(error_model="numpy")
def attract(
    points: Floats,
    ridge: Floats,
    order: NDArray[np.intp],
    n_core: int,
    core_quantile: float,
    kept: Flags,
    centers: Floats,
    scatters: Floats,
    whiteners: Floats,
    stretches: Floats,
) -> None:
    """From each row of `kept`, close in on a core of `n_core` points, then readmit what fits it.

    The first steps are the concentration steps of Rousseeuw and Van Driessen (1999). `kept` ends
    as the points behind each fit, and `stretches` as the factor by which its scatter must grow
    to hold the core. `core_quantile` is the core's share, as a standard normal quantile.
    """
    n_points, size = points.shape
    offsets, images = np.empty((n_points, size)), np.empty((n_points, size))
    distances, work = np.empty(n_points), np.empty(n_points)
    for start in range(len(kept)):
        keep, scatter, whitener = kept[start], scatters[start], whiteners[start]
        for step in range(_MAX_STEPS):
            count = whiten(
                points, ridge, order, keep, centers[start], scatter, whitener, offsets, images
            )
            # Their mean is the number of dimensions in which the kept points really vary.
            dof = max(_lengths(images, keep, distances, work) / count, 1.0)
            edge = select(work, n_core - 1)
            stretches[start] = max(edge / (dof * _cubed(1 / dof, core_quantile)), 1.0)
            if step >= _CORE_STEPS:
                spare = max(count - dof - 1, 1.0)
                limit = dof * (count + 1) / spare * _cubed(1 / dof + 1 / spare, _READMIT)
                edge = max(edge, limit * stretches[start] if step == _CORE_STEPS else limit)
            n_changed = 0
            for i in range(n_points):
                n_changed += keep[i] != (distances[i] <= edge * TIES)
            if step == _MAX_STEPS - 1 or (step > _CORE_STEPS and 100 * n_changed < count):
                break
            for i in range(n_points):
                keep[i] = distances[i] <= edge * TIES


@kernel(error_model="numpy")
def _cubed(inverse_dof: float, quantile: float) -> float:
    """Return a quantile of chi-square over its mean, as Wilson and Hilferty approximate it."""
    variance = 2 / 9 * inverse_dof
    root = 1 - variance + quantile * variance**0.5
    return root * root * root


@kernel(fastmath=FAST_MATH, error_model="numpy")
def whiten(
    points: Floats,
    ridge: Floats,
    order: NDArray[np.intp],
    keep: Flags,
    center: Floats,
    scatter: Floats,
    whitener: Floats,
    offsets: Floats,
    images: Floats,
) -> int:
    """Fit a mean and a regular covariance to the kept points, and return their number.

    `whitener` is the inverse of the covariance's lower Cholesky factor. `offsets` are all points
    less the mean, and `images` the offsets whitened.
    """
    n_points, size = points.shape
    root, zeros = np.empty((size, size)), np.empty(size)
    count = position = 0
    for a in range(size):
        center[a] = zeros[a] = 0.0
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
        source = whitener[a, : a + 1]
        for c in range(a + 1):
            source[c] *= inverse
        for b in range(a + 1, size):
            share, target = root[a, b], whitener[b]
            for c in range(a + 1):
                target[c] -= share * source[c]
    np.dot(offsets, whitener.T, images)
    return count


@kernel(fastmath=FAST_MATH, error_model="numpy")
def _lengths(images: Floats, keep: Flags, lengths: Floats, copy: Floats) -> float:
    """Write each image's squared length twice, and return the sum of those kept."""
    total = 0.0
    for i in range(len(images)):
        length = 0.0
        for a in range(images.shape[1]):
            length += images[i, a] * images[i, a]
        lengths[i] = copy[i] = length
        total += length if keep[i] else 0.0
    return total
