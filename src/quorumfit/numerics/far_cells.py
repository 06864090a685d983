"""Finds the rows that have far cells, and the parts of them that lie far out."""

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints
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


@kernel(fastmath=FAST_MATH)
def outward_parts(
    z: Floats,
    rows: Ints,
    by_cell: Flags,
    middle: Floats,
    limits: Floats,
    mean: Floats,
    spans: Floats,
) -> Floats:
    """Return the part of some rows that lies far out.

    It is the offsets of the cells past their limits, for the rows that are far `by_cell`. For the
    others it is the offset from the `mean`, in the columns where `spans` is one.
    """
    parts = np.empty((len(rows), len(middle)))
    for t in range(len(rows)):
        i = np.uintp(rows[t])
        if by_cell[t]:
            for j in range(len(middle)):
                offset = z[i, j] - middle[j]
                parts[t, j] = offset * (abs(offset) > limits[j])
        else:
            for j in range(len(middle)):
                parts[t, j] = (z[i, j] - mean[j]) * spans[j]
    return parts


@kernel()
def sum_by_group(values: Floats, weights: Floats, groups: Ints, n_groups: int) -> Floats:
    """Return the weighted sums of each row of `values`, with a column for each group."""
    sums = np.zeros((len(values), n_groups))
    for i in range(len(groups)):
        for at in range(len(values)):
            sums[at, groups[i]] += weights[i] * values[at, i]
    return sums
