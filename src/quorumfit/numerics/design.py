"""Products with a design matrix of numbers and level codes, without ever forming its dummies.

The terms are the columns of z, then the levels of each category, which start at `starts`.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from quorumfit.contracts import Floats
from quorumfit.numerics.standardize import FAST_MATH
from quorumfit.numerics.syrk import add_outer_products

_PANEL_ROWS = 256


@njit(cache=True, nogil=True, fastmath=FAST_MATH)
def multiply(
    z: Floats, codes: NDArray[np.int32], starts: NDArray[np.intp], theta: Floats, out: Floats
) -> None:
    """Set out to design @ theta."""
    for i in range(len(z)):
        total = 0.0
        for j in range(z.shape[1]):
            total += z[i, j] * theta[j]
        for c in range(len(starts)):
            total += theta[np.uintp(starts[c] + codes[i, c])]
        out[i] = total


@njit(cache=True, nogil=True, fastmath=FAST_MATH)
def add_transposed(
    z: Floats, codes: NDArray[np.int32], starts: NDArray[np.intp], values: Floats, out: Floats
) -> None:
    """Add designᵀ @ values to out."""
    for i in range(len(z)):
        value = values[i]
        for j in range(z.shape[1]):
            out[j] += value * z[i, j]
        for c in range(len(starts)):
            out[np.uintp(starts[c] + codes[i, c])] += value


@njit(cache=True, nogil=True, fastmath=FAST_MATH)
def add_gram(
    z: Floats, codes: NDArray[np.int32], starts: NDArray[np.intp], weights: Floats, gram: Floats
) -> None:
    """Add designᵀ diag(weights) design to gram's lower triangle, over rows of positive weight."""
    n_rows, width = z.shape
    panel = np.empty((_PANEL_ROWS, width))
    filled = 0
    for i in range(n_rows):
        weight = weights[i]
        if weight > 0:
            root = np.sqrt(weight)
            for j in range(width):
                panel[filled, j] = root * z[i, j]
            filled += 1
            for c in range(len(starts)):
                level = np.uintp(starts[c] + codes[i, c])
                for j in range(width):
                    gram[level, j] += weight * z[i, j]
                for d in range(c + 1):
                    gram[level, np.uintp(starts[d] + codes[i, d])] += weight
        if filled == _PANEL_ROWS or (filled and i == n_rows - 1):
            add_outer_products(panel, filled, gram)
            filled = 0
