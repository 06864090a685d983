"""Finds each row's wildest cell."""

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH

NEAR, IN_A_TAIL = -1, -2


@kernel(fastmath=FAST_MATH, error_model="numpy")
def find_far_cells(
    z: Floats,
    leverage: Floats,
    middle: Floats,
    limits: Floats,
    tail: float,
    columns: Ints,
    excess: Floats,
) -> None:
    """Set each row's column that is farthest past its limit, and by what ratio.

    A row without one is `IN_A_TAIL` if it has a cell past `tail`, and else `NEAR`.
    """
    least = tail
    for limit in limits:
        least = min(least, limit)
    for i in range(len(z)):
        columns[i], excess[i] = NEAR, 1.0
        if leverage[i] > least * least:
            n_far = 0  # A count vectorises, where a maximum would not.
            for j in range(len(middle)):
                n_far += abs(z[i, j] - middle[j]) > least
            for j in range(len(limits) if n_far else 0):
                offset = abs(z[i, j + 1] - middle[j + 1])
                if offset > excess[i] * limits[j]:
                    columns[i], excess[i] = j, offset / limits[j]
                elif offset > tail and columns[i] == NEAR:
                    columns[i] = IN_A_TAIL
