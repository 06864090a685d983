"""Finds the rows with far cells or a large distance, and the parts of them that lie far out."""

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.products import mixed_squares
from quorumfit.numerics.standardize import FAST_MATH

NEAR, IN_A_TAIL = -1, -2
#: A cell with this share of a far row's square answers for it alone. Or the row's honest cells,
#: which its target follows, would vouch for a wrong one of small effect.
_MOST = 0.8


@kernel(fastmath=FAST_MATH)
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


@kernel()
def find_distant(
    z: Floats,
    leverage: Floats,
    safe: float,
    maps: Floats,
    mix: Floats,
    group: int,
    groups: Ints,
    excess: Floats,
) -> None:
    """Put the rows that have no group, and whose `mixed_squares` pass one, in this `group`.

    Only those with more than the `safe` leverage are measured.
    """
    rows, count = np.empty(len(z), np.intp), 0
    for i in range(len(z)):
        rows[count] = i
        count += (leverage[i] > safe) & (groups[i] < 0)
    lengths = mixed_squares(z, rows[:count], maps, mix, len(maps))[0]
    for t in range(count):
        excess[rows[t]] = np.sqrt(lengths[t])
        if lengths[t] > 1:
            groups[rows[t]] = group


@kernel()
def far_and_tail_rows(groups: Ints) -> tuple[Ints, Ints]:
    """Return the rows that have a group, and those that are `IN_A_TAIL`."""
    far, in_tails = np.empty(len(groups), np.intp), np.empty(len(groups), np.intp)
    n_far = n_in_tails = 0
    for i in range(len(groups)):
        far[n_far] = in_tails[n_in_tails] = i
        n_far += groups[i] >= 0
        n_in_tails += groups[i] == IN_A_TAIL
    return far[:n_far], in_tails[:n_in_tails]


@kernel(fastmath=FAST_MATH)
def outward_parts(
    z: Floats,
    rows: Ints,
    groups: Ints,
    middle: Floats,
    limits: Floats,
    tails: Floats,
    mean: Floats,
    spans: Floats,
) -> Floats:
    """Return the part of some rows that lies far out.

    In a column's group, it is the offsets of the cells past their limits. In a tail, or if one cell
    makes up most of a row's distance, it is those past the `tails`. Else it is the offset from the
    `mean`, in the columns where `spans` is one.
    """
    parts, n_columns = np.empty((len(rows), len(middle))), len(middle) - 1
    for t in range(len(rows)):
        i = np.uintp(rows[t])
        if groups[i] >= n_columns:
            n_in_tails, in_tails, total = 0, 0.0, 0.0
            for j in range(len(middle)):
                parts[t, j] = part = (z[i, j] - mean[j]) * spans[j]
                is_in_tail = abs(z[i, j] - middle[j]) > tails[j]
                n_in_tails += is_in_tail
                in_tails, total = in_tails + is_in_tail * part**2, total + part**2
            if n_in_tails != 1 or in_tails < _MOST * total:
                continue
        has_wild_cell = 0 <= groups[i] < n_columns
        for j in range(len(middle)):
            offset = z[i, j] - middle[j]
            parts[t, j] = offset * (abs(offset) > (limits[j] if has_wild_cell else tails[j]))
    return parts
