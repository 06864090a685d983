"""The one kernel that reads the user's array. All others see its small, tidy output."""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel

#: Lets loops vectorise, while NaN and infinity keep their meaning.
FAST_MATH = {"reassoc", "contract", "nsz"}
#: Standardised cells are clipped here, so that sums of their products cannot overflow.
LARGEST = 1e30
#: Cells that are stored by columns, as a DataFrame's are, are gathered this many rows at a time.
_TILE = 128


@kernel(fastmath=FAST_MATH, error_model="numpy")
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
    n_columns = numbers.shape[1]
    if numbers.strides[0] < numbers.strides[1]:
        for start in range(0, len(rows), _TILE):
            stop = np.uintp(min(start + _TILE, len(rows)))
            for j in range(n_columns):
                column, shift, stretch = numbers[:, j], origin[j], factor[j]
                for t in range(np.uintp(start), stop):
                    z[t, np.uintp(j + 1)] = (column[np.uintp(rows[t])] - shift) * stretch
            for t in range(np.uintp(start), stop):
                total = 0.0
                for j in range(n_columns):
                    total += (z[t, np.uintp(j + 1)] - middle[j]) ** 2
                z[t, 0], leverage[t] = 1.0, total
    else:
        for t in range(len(rows)):
            i, total = np.uintp(rows[t]), 0.0
            for j in range(n_columns):
                value = (numbers[i, j] - origin[j]) * factor[j]
                z[t, np.uintp(j + 1)] = value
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


@kernel(error_model="numpy")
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
    for t in range(len(rows)):
        i = np.uintp(rows[t])
        weight = all_weights[i] if len(all_weights) else 1.0
        complete = leverage[t] >= 0 and weight < np.inf
        for c in range(all_codes.shape[1]):
            complete &= all_codes[i, c] >= 0
            codes[t, c] = max(all_codes[i, c], 0)
        for c in range(all_targets.shape[1]):
            value = 0.0
            if abs(all_targets[i, c]) < np.inf:
                value = (all_targets[i, c] - target_origin[c]) * target_factor[c]
            else:
                complete = False
            targets[t, c] = min(max(value, -LARGEST), LARGEST)
        weights[t] = weight if complete else 0.0
        if not complete:
            leverage[t] = np.nan
