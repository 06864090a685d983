"""Kernels over rows that are ordered by site. Site s has the rows from edges[s] to edges[s + 1]."""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Flags, Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.products import add_gram, add_transposed
from quorumfit.numerics.scales import select
from quorumfit.numerics.standardize import FAST_MATH

#: Of so many rows, some are good ones even if only a third of all are.
_MOST_TRIALS = 32
#: With a fifth of the rows wrong, the median of so many is wrong once in two thousand times.
_FOR_A_MEDIAN = 21


@kernel()
def find_medians(
    values: Floats, usable: Flags, edges: NDArray[np.intp], rows: NDArray[np.intp]
) -> None:
    """Set `rows` to each site's usable row of median value: of two, the one nearer to zero."""
    work = np.empty(len(values))
    for s in range(len(rows)):
        count, rows[s] = 0, edges[s]
        for i in range(edges[s], edges[s + 1]):
            work[count] = values[i]
            count += usable[i]
        if count:
            median = select(work[:count], count // 2)
            if count % 2 == 0 and median > 0:
                lower = _largest(work[: count // 2])
                median = lower if abs(lower) < median else median
            while not (usable[rows[s]] and values[rows[s]] == median):
                rows[s] += 1


@kernel()
def find_modes(
    values: Floats, usable: Flags, edges: NDArray[np.intp], radii: Floats, rows: NDArray[np.intp]
) -> None:
    """Where a site's row has no majority within its radius, move it to the one that has most."""
    for s in range(len(rows)):
        most = count = 0
        for i in range(edges[s], edges[s + 1]):
            most += usable[i] and abs(values[i] - values[rows[s]]) < radii[s]
            count += usable[i]
        if 2 * most > count:
            continue
        for j in range(edges[s], edges[s + 1], 1 + count // _MOST_TRIALS):
            near = 0
            for i in range(edges[s], edges[s + 1] if usable[j] else 0):
                near += usable[i] and abs(values[i] - values[j]) < radii[s]
            is_central = abs(values[j]) < abs(values[rows[s]]) - radii[s]
            if near > most or (near == most and usable[j] and is_central):
                most, rows[s] = near, j


@kernel()
def find_origins(z: Floats, weights: Floats, edges: NDArray[np.intp], origins: Floats) -> None:
    """Set each site's row of `origins` to the medians of z's numbers, over some rows that count."""
    work, rows = np.empty(len(z)), np.empty(len(z), np.intp)
    for s in range(len(origins)):
        count = 0
        for i in range(edges[s], edges[s + 1]):
            rows[count] = i
            count += weights[i] > 0
        size = min(count, _FOR_A_MEDIAN + count // 16)
        for t in range(size):
            rows[t] = rows[t * count // size]
        for j in range(1, z.shape[1] if size else 0):
            for t in range(size):
                work[t] = z[rows[t], j]
            origins[s, j] = select(work[:size], size // 2)
            if size % 2 == 0:
                origins[s, j] = (origins[s, j] + _largest(work[: size // 2])) / 2


@kernel(fastmath=FAST_MATH)
def subtract_origins(z: Floats, origins: Floats, edges: NDArray[np.intp], leverage: Floats) -> None:
    """Measure each complete row from its site's origin, and its leverage likewise."""
    for s in range(len(origins)):
        for i in range(edges[s], edges[s + 1]):
            if leverage[i] >= 0:
                total = 0.0
                for j in range(z.shape[1]):
                    z[i, j] -= origins[s, j]
                    total += z[i, j] ** 2
                leverage[i] = max(total - 1, 0.0)


@kernel()
def _largest(values: Floats) -> float:
    """`select` puts the smaller values first, so the largest of those is the next below."""
    largest = values[0]
    for value in values:
        largest = max(largest, value)
    return largest


@kernel()
def add_transposed_by_site(
    z: Floats,
    codes: NDArray[np.int32],
    starts: NDArray[np.intp],
    values: Floats,
    edges: NDArray[np.intp],
    sums: Floats,
) -> None:
    """Like `add_transposed`, with a row of `sums` for each site."""
    for s in range(len(sums)):
        a, b = edges[s], edges[s + 1]
        add_transposed(z[a:b], codes[a:b], starts, values[a:b], sums[s])


@kernel()
def add_gram_by_site(z: Floats, weights: Floats, edges: NDArray[np.intp], grams: Floats) -> None:
    """Set each site's matrix in `grams`, which are zeros, to zᵀ diag(weights) z."""
    codes, starts, sign = np.empty((len(z), 0), np.int32), np.empty(0, np.intp), np.float64(1)
    for s in range(len(grams)):
        a, b = edges[s], edges[s + 1]
        add_gram(z[a:b], codes[a:b], starts, weights[a:b], sign, grams[s])
        for i in range(z.shape[1]):
            for j in range(i):
                grams[s, j, i] = grams[s, i, j]
