"""The one kernel that reads the user's array. All others see its small, tidy output."""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.tiles import TILE, copy_tile, prefetch

#: Lets loops vectorise, while NaN and infinity keep their meaning.
FAST_MATH = {"reassoc", "contract", "nsz"}
#: Standardised cells are clipped here, so that sums of their products cannot overflow.
LARGEST = 1e30
#: Cells that are stored by columns, as a DataFrame's are, are gathered this many rows at a time.
_BATCH = 128
#: Scattered rows are asked for this far ahead. Past so many cells, the processor does that itself.
_AHEAD, _MOST_FETCHED = np.uintp(24), 64
_LINE = 8  # cells in a line of the cache


@kernel(fastmath=FAST_MATH)
def standardize(
    numbers: NDArray[np.floating],
    rows: NDArray[np.intp],
    origin: Floats,
    factor: Floats,
    middle: Floats,
    z: Floats,
    leverage: Floats,
) -> None:
    """Fill z with [1, (x - origin) * factor], and leverage with the squared distance to `middle`.

    A row with a NaN or infinite cell becomes all zeros, with a leverage of NaN.
    """
    n_columns, one = numbers.shape[1], np.uintp(1)
    is_by_columns = numbers.strides[0] == numbers.itemsize and n_columns >= TILE
    a_line = 1 if numbers.strides[0] < numbers.strides[1] else _LINE  # cells of one row
    for start in range(0, len(rows), _BATCH):
        stop, is_run = min(start + _BATCH, len(rows)), True
        for t in range(np.uintp(start + 1), np.uintp(stop)):
            is_run &= rows[t] == rows[t - one] + 1
        is_copied = is_by_columns and is_run and stop - start >= TILE
        for j in range(0, n_columns * is_copied, TILE):
            for k in range(start, stop, TILE):  # The last tile of each way overlaps its neighbour.
                row, column = min(k, stop - TILE), min(j, n_columns - TILE)
                copy_tile(numbers, rows[row], column, z, row, column + 1)
        for t in range(np.uintp(start), np.uintp(stop)):
            if not is_run and t + _AHEAD < len(rows):
                for j in range(min(n_columns, _MOST_FETCHED) - 1, -a_line, -a_line):
                    prefetch(numbers, rows[t + _AHEAD], max(j, 0))
            i, total = np.uintp(rows[t]), 0.0
            for j in range(np.uintp(n_columns)):
                cell = z[t, j + one] if is_copied else numbers[i, j]
                z[t, j + one] = value = (cell - origin[j]) * factor[j]
                total += (value - middle[j]) ** 2
            z[t, 0], leverage[t] = 1.0, total
    for t in range(len(rows)):
        if not leverage[t] < LARGEST * LARGEST:
            leverage[t] = LARGEST * LARGEST
            for j in range(n_columns):
                z[t, j + 1] = min(max(z[t, j + 1], -LARGEST), LARGEST)
                if not abs(numbers[rows[t], j]) < np.inf:
                    leverage[t] = np.nan
            if np.isnan(leverage[t]):
                for j in range(n_columns + 1):
                    z[t, j] = 0.0


@kernel()
def gather_sides(
    rows: NDArray[np.intp],
    all_codes: NDArray[np.int32],
    all_targets: Floats,
    all_weights: Floats,
    target_origin: Floats,
    target_factor: Floats,
    codes: NDArray[np.int32],
    targets: Floats,
    weights: Floats,
    leverage: Floats,
) -> None:
    """Gather the cells that go with `standardize`'s rows. An empty `all_weights` means ones.

    An incomplete row gets harmless cells, a weight of 0 and a leverage of NaN.
    """
    for c in range(all_codes.shape[1]):
        for t in range(len(rows)):
            code = all_codes[np.uintp(rows[t]), c]
            codes[t, c] = max(code, 0)
            if code < 0:
                leverage[t] = np.nan
    for c in range(all_targets.shape[1]):
        origin, factor = target_origin[c], target_factor[c]
        for t in range(len(rows)):
            cell = all_targets[np.uintp(rows[t]), c]
            targets[t, c] = min(max((cell - origin) * factor, -LARGEST), LARGEST)
            if not abs(cell) < np.inf:
                targets[t, c], leverage[t] = 0.0, np.nan
    for t in range(len(rows)):
        weight = all_weights[np.uintp(rows[t])] if len(all_weights) else 1.0
        is_complete = leverage[t] >= 0 and weight < np.inf
        weights[t], leverage[t] = (weight, leverage[t]) if is_complete else (0.0, np.nan)


@kernel(fastmath=FAST_MATH)
def center_columns(z: Floats, kept: Floats, middle: Floats, out: Floats, leverage: Floats) -> None:
    """Copy z, with the `middle` in the columns where `kept` is 0, and measure its leverage anew."""
    for i in range(len(z)):
        total = 0.0
        for j in range(len(middle)):
            out[i, j] = value = z[i, j] if kept[j] else middle[j]
            total += (value - middle[j]) ** 2
        leverage[i] = total if leverage[i] >= 0 else np.nan
