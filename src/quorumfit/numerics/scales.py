"""Kernels that measure how closely a fit holds the majority of the rows."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.quantiles import NORMAL_MAD
from quorumfit.numerics.standardize import FAST_MATH

#: Residuals within this many scales set the scale.
INLIER_WINDOW = 3.5
# About two, but no ratio of small whole numbers, so that rounding cannot flip whole-number data.
_NEAR_MISS = 2.0137


@kernel()
def select(values: Floats, rank: int) -> float:
    """Return the value of this rank, counted from zero. Reorders `values`."""
    low, high = 0, len(values)
    while True:
        pivot = values[(low + high) // 2]
        # Both sweeps are free of branches, which random residuals would mispredict.
        below = low
        for i in range(low, high):
            value = values[i]
            values[i] = values[below]
            values[below] = value
            below += value < pivot
        if rank < below:
            high = below
            continue
        equal = below
        for i in range(below, high):
            value = values[i]
            values[i] = values[equal]
            values[equal] = value
            equal += not value > pivot
        if rank < equal:
            return pivot
        low = equal


@kernel(fastmath=FAST_MATH)
def biweight_radius(sizes: Floats, weights: Floats, lost: float, start: float) -> float:
    """Return the c at which Σ weight·ρ(size / c) = lost, for the biweight ρ that rises to one.

    This is the S-estimator's scale, times its tuning constant. `start` is a rough c.
    """
    radius = start
    for _ in range(40):
        inverse, loss, slope = 1 / radius, 0.0, 1e-300
        for i in range(len(sizes)):
            t = min(sizes[i] * inverse, 1.0) ** 2
            loss += weights[i] * (1 - (1 - t) ** 3)
            slope += weights[i] * 6 * t * (1 - t) ** 2
        step = min(max((loss - lost) / slope, -0.4), 0.6)
        radius *= 1 + step
        if abs(step) < 1e-5:  # Newton's next error is the square of this.
            break
    return radius


@kernel()
def net_radius(ordered: Floats, weights: Floats, needed: float) -> float:
    """Return the least residual size within which lies a weight of `needed`, net of chance.

    Rows that have nothing to do with a fit land just outside a band as often as inside it, so
    the weight between c and 2c is taken off the weight within c. `ordered` is ascending.
    """
    inside = outer = 0.0
    reached = 0
    for i in range(len(ordered)):
        inside += weights[i]
        while reached < len(ordered) and ordered[reached] <= _NEAR_MISS * ordered[i]:
            outer += weights[reached]
            reached += 1
        if inside - (outer - inside) / (_NEAR_MISS - 1) >= needed * (1 - 1e-12):
            return ordered[i]
    return ordered[-1]


@kernel()
def interpolate(x: float, xs: Floats, ys: Floats) -> float:
    """Evaluate the piecewise linear function through (xs, ys), which is level beyond its ends."""
    low, high = 0, len(xs) - 1
    if x >= xs[high]:
        return ys[high]
    if x <= xs[low]:
        return ys[low]
    while high - low > 1:
        between = (low + high) // 2
        if xs[between] <= x:
            low = between
        else:
            high = between
    return ys[low] + (ys[high] - ys[low]) * (x - xs[low]) / (xs[high] - xs[low])


@kernel()
def chance_density(sizes: Floats, below: Floats, scale: float) -> float:
    """Return the weight per scale of the rows that land near a fit by chance.

    `below` is the weight of the residuals below each of `sizes`. Such rows are spread flat, while
    a cluster of outliers is not, so this is the least density in three bands past the inliers.
    """
    least, previous = np.inf, interpolate(INLIER_WINDOW * scale, sizes, below)
    for band in range(1, 4):
        reached = interpolate((INLIER_WINDOW + 2 * band) * scale, sizes, below)
        least, previous = min(least, (reached - previous) / 2), reached
    return least


@kernel()
def inlier_scale(sizes: Floats, below: Floats, start: float) -> float:
    """Return the normal scale of the residuals near zero, which outliers do not inflate.

    It is the median size within a few scales, net of the rows that are there by chance.
    """
    scale = start
    for _ in range(30):
        inside = interpolate(INLIER_WINDOW * scale, sizes, below)
        chance = min(chance_density(sizes, below, scale), inside / (2 * INLIER_WINDOW))
        half = (inside - chance * INLIER_WINDOW) / 2 + chance * NORMAL_MAD
        previous, scale = scale, interpolate(half, below, sizes) / NORMAL_MAD
        if abs(scale - previous) <= 1e-10 * previous:
            break
    return scale
