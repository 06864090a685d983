"""The kernel that keeps the rows whose distances are all within their limits."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import LARGEST


@kernel(error_model="numpy")
def sift(
    z: Floats,
    weights: Floats,
    leverage: Floats,
    distances: Floats,
    limits: Floats,
    kept: Floats,
    kept_weights: Floats,
    beyond: Floats,
    fringe: Floats,
) -> int:
    """Copy the rows within `limits[0]` to `kept`, times their weights' roots, and count them.

    `distances` has three rows, and each row of `limits` a limit for each, no lower than the row
    before. `beyond` gains the weight past each row of limits; a clipped row is past them all.
    `fringe` gains the weighted rows that are past some but not all. `kept_weights` is `weights`,
    but zero where a row is not kept.
    """
    count = 0
    for i in range(len(z)):
        weight, level = weights[i], 0
        while level < len(limits) and (
            (distances[0, i] > limits[level, 0])
            | (distances[1, i] > limits[level, 1])
            | (distances[2, i] > limits[level, 2])
            | (leverage[i] >= LARGEST * LARGEST)
        ):
            beyond[level] += weight
            level += 1
        kept_weights[i] = weight if level == 0 else 0.0
        if kept_weights[i] > 0:
            root = np.sqrt(weight)
            for a in range(z.shape[1]):
                kept[count, a] = z[i, a] * root
            count += 1
        elif level < len(limits):
            for a in range(z.shape[1]):
                fringe[a] += z[i, a] * weight
    return count
