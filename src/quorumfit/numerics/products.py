"""Products with a design matrix of numbers and level codes, without ever forming its dummies.

The terms are the columns of z, then the levels of each category, which start at `starts`.
"""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Floats, Ints
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH
from quorumfit.numerics.tiles import TILE, add_tile, aligned_zeros, padded

#: A panel of so many rows stays in the nearest cache.
_PANEL_ROWS = 64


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
    size, filled = padded(width), 0
    panel, sums = aligned_zeros(min(n_rows, _PANEL_ROWS), size), aligned_zeros(size, size)
    for i in range(n_rows):
        weight = weights[i]
        if sign * weight > 0:
            root = np.sqrt(sign * weight)
            for j in range(width):
                panel[np.uintp(filled), j] = root * z[i, j]
            filled += 1
            for c in range(len(starts)):
                level = np.uintp(starts[c] + codes[i, c])
                for j in range(width):
                    gram[level, j] += weight * z[i, j]
                for d in range(c + 1):
                    gram[level, np.uintp(starts[d] + codes[i, d])] += weight
        if filled == _PANEL_ROWS or i == n_rows - 1:
            for a in range(0, size, TILE):
                for b in range(0, a + 1, TILE):
                    add_tile(panel.T, panel, sums, a, b, filled)
            filled = 0
    for a in range(width):
        for b in range(a + 1):
            gram[a, b] += sign * sums[a, b]


@kernel(fastmath=FAST_MATH)
def mixed_squares(
    z: Floats, rows: NDArray[np.intp], maps: Floats, mix: Floats, n_squared: int
) -> Floats:
    """Return mix @ images, where the first `n_squared` of the images maps @ z[rows].T are squared.

    These are squared distances if the maps whiten. The zeros that end a map are skipped, so a
    triangle costs half as much as a square.
    """
    (n_maps, width), size = maps.shape, padded(len(maps))
    right, depths = aligned_zeros(width, size), np.zeros(size // TILE, np.intp)
    for j in range(width):
        for a in range(n_maps):
            right[j, a] = maps[a, j]
            if maps[a, j] != 0:
                depths[a // TILE] = j + 1
    side = np.intp(TILE)  # For a literal, Numba would compile the callee again.
    panel, images = aligned_zeros(side, width), aligned_zeros(side, size)
    out = np.empty((len(mix), len(rows)))
    for start in range(0, len(rows), TILE):
        count = min(TILE, len(rows) - start)
        source, first = z, rows[start]
        if count < TILE or rows[start + count - 1] - first >= TILE:  # The rows are ascending.
            source, first = panel, 0
            for t in range(count):
                i = np.uintp(rows[start + t])
                for j in range(width):
                    panel[t, j] = z[i, j]
        for t in range(TILE):
            for a in range(size):
                images[t, a] = 0.0
        for a in range(len(depths)):
            add_tile(source[first:], right, images, 0, a * TILE, depths[a])
        for d in range(len(mix)):
            for t in range(count):
                total = 0.0
                for a in range(np.uintp(n_squared)):
                    total += mix[d, a] * images[t, a] ** 2
                for a in range(np.uintp(n_squared), np.uintp(n_maps)):
                    total += mix[d, a] * images[t, a]
                out[d, start + t] = total
    return out


def lengths(z: Floats, rows: Ints, maps: Floats) -> Floats:
    """Return the length of maps @ row, for some ascending rows of z."""
    return np.sqrt(mixed_squares(z, rows, maps, np.ones((1, len(maps))), len(maps))[0])
