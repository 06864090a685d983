"""Finds each row's wildest cell."""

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

    A row without one is `IN_A_TAIL` if it has a cell past `tail`, and else `NEAR`. Columns
    are numbered without z's leading ones, whose limit is infinite.
    """
    least = tail
    for limit in limits:
        least = min(least, limit)
    for i in range(len(z)):
        columns[i], excess[i] = NEAR, 1.0
        if leverage[i] > least * least:
            n_past = n_in_tails = 0  # Counts vectorise, where a maximum would not.
            for j in range(len(middle)):
                offset = abs(z[i, j] - middle[j])
                n_past += offset > limits[j]
                n_in_tails += offset > tail
            columns[i] = IN_A_TAIL if n_in_tails else NEAR
            for j in range(len(middle) if n_past else 0):
                offset = abs(z[i, j] - middle[j])
                if offset > excess[i] * limits[j]:
                    columns[i], excess[i] = j - 1, offset / limits[j]
