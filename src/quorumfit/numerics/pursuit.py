"""Kernels that look for outliers along one direction at a time."""

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.ellipsoids import TIES
from quorumfit.numerics.standardize import FAST_MATH


@kernel(fastmath=FAST_MATH, error_model="numpy")
def pursue(offsets: Floats, pool: Flags, n_steps: int, is_white: bool, values: Floats) -> None:
    """Project centred points on the direction in which the pool is most skewed, or beyond it.

    Each further step is one of power iteration: towards the main axis or, for whitened points,
    towards an extreme of kurtosis (Hyvärinen and Oja 1997).
    """
    n_points, size = offsets.shape
    direction = np.empty(size)
    for step in range(n_steps):
        for a in range(size):
            direction[a] = 0.0
        for i in range(n_points):
            pull = 0.0
            if step == 0:
                for a in range(size):
                    pull += offsets[i, a] * offsets[i, a]
            else:
                pull = values[i] * (values[i] * values[i] - 3) if is_white else values[i]
            if pool[i]:
                for a in range(size):
                    direction[a] += pull * offsets[i, a]
        square = 1e-300
        for a in range(size):
            square += direction[a] * direction[a]
        for i in range(n_points):
            value = 0.0
            for a in range(size):
                value += offsets[i, a] * direction[a]
            values[i] = value * square**-0.5


@kernel(error_model="numpy")
def densest(
    values: Floats, ordered: Floats, count: int, pool: Flags, kept: Flags, inside: Flags
) -> tuple[int, float]:
    """Mark the shortest interval that holds `count` of the pool's values, which are `ordered`.

    Return how many `kept` points it holds, and the sum of all their squared distances from its
    middle, in half widths.
    """
    low, high = ordered[0], ordered[count - 1]
    for i in range(len(ordered) - count + 1):
        if (ordered[i + count - 1] - ordered[i]) * TIES < high - low:
            low, high = ordered[i], ordered[i + count - 1]
    middle = (low + high) / 2
    reach = max(high - middle, middle - low) * TIES
    n_held, total = 0, 0.0
    for i in range(len(values)):
        gap = values[i] - middle
        inside[i] = pool[i] & (abs(gap) <= reach)
        n_held += inside[i] & kept[i]
        total += gap * gap * kept[i]
    return n_held, total / (reach * reach)
