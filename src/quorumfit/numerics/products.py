"""Products with a design matrix of numbers and level codes, without ever forming its dummies.

The terms are the columns of z, then the levels of each category, which start at `starts`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH

_PANEL_ROWS = 256


@kernel(fastmath=FAST_MATH)
def multiply(
    z: Floats, codes: NDArray[np.int32], starts: NDArray[np.intp], theta: Floats, out: Floats
) -> None:
    """Set out to design @ theta."""
    if len(z):
        np.dot(z, theta[: z.shape[1]], out)
    for c in range(len(starts)):
        for i in range(len(z)):
            out[i] += theta[np.uintp(starts[c] + codes[i, c])]


@kernel(fastmath=FAST_MATH)
def add_transposed(
    z: Floats, codes: NDArray[np.int32], starts: NDArray[np.intp], values: Floats, out: Floats
) -> None:
    """Add designᵀ @ values to out."""
    if len(z):
        sums = np.empty(z.shape[1])
        np.dot(z.T, values, sums)
        for j in range(len(sums)):
            out[j] += sums[j]
    for c in range(len(starts)):
        for i in range(len(z)):
            out[np.uintp(starts[c] + codes[i, c])] += values[i]


@kernel(fastmath=FAST_MATH)
def add_gram(
    z: Floats,
    codes: NDArray[np.int32],
    starts: NDArray[np.intp],
    weights: Floats,
    sign: float,
    gram: Floats,
) -> None:
    """Add designᵀ diag(weights) design to gram's lower triangle, over the weights of one sign."""
    n_rows, width = z.shape
    padded = -(-width // 4) * 4
    # The spare columns keep the panel's rows from falling on the same lines of the cache.
    panel, sums = np.zeros((padded, min(n_rows, _PANEL_ROWS) + 8)), np.zeros((padded, padded))
    filled: Any = np.intp(0)  # From a literal 0, Numba would compile the callee twice.
    for i in range(n_rows):
        weight = weights[i]
        if sign * weight > 0:
            root = np.sqrt(sign * weight)
            for j in range(width):
                panel[j, np.uintp(filled)] = root * z[i, j]
            filled += 1
            for c in range(len(starts)):
                level = np.uintp(starts[c] + codes[i, c])
                for j in range(width):
                    gram[level, j] += weight * z[i, j]
                for d in range(c + 1):
                    gram[level, np.uintp(starts[d] + codes[i, d])] += weight
        if filled == _PANEL_ROWS or i == n_rows - 1:
            _add_products(panel, filled, sums)
            filled = 0
    for a in range(width):
        for b in range(a + 1):
            gram[a, b] += sign * sums[a, b]


@kernel(fastmath=FAST_MATH)
def _add_products(panel: Floats, length: int, sums: Floats) -> None:
    """Add the products of the panel's rows to sums, in the 4 × 4 tiles of its lower triangle.

    A tile's sums stay in registers. For the narrow matrices of regression this is twice as fast
    as BLAS's `syrk`, and no slower at 300 columns.
    """
    for a in range(0, len(panel), 4):
        for b in range(0, a + 1, 4):
            s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = 0.0
            s20 = s21 = s22 = s23 = s30 = s31 = s32 = s33 = 0.0
            for i in range(length):
                a0, a1, a2, a3 = panel[a, i], panel[a + 1, i], panel[a + 2, i], panel[a + 3, i]
                b0, b1, b2, b3 = panel[b, i], panel[b + 1, i], panel[b + 2, i], panel[b + 3, i]
                s00, s01, s02, s03 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2, s03 + a0 * b3
                s10, s11, s12, s13 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2, s13 + a1 * b3
                s20, s21, s22, s23 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2, s23 + a2 * b3
                s30, s31, s32, s33 = s30 + a3 * b0, s31 + a3 * b1, s32 + a3 * b2, s33 + a3 * b3
            tile = (s00, s01, s02, s03, s10, s11, s12, s13, s20, s21, s22, s23, s30, s31, s32, s33)
            for t in range(16):
                sums[a + t // 4, b + t % 4] += tile[t]
