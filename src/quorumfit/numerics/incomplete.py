"""The E step for rows with unusable cells, under a normal law with mean m and precision P.

Given a row's usable cells o, the others u have mean m_u - P_uu⁻¹ P_uo (x_o - m_o) and covariance
P_uu⁻¹ (Little and Rubin 2002, section 11.2). Only a block as large as the gaps is inverted.
"""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Flags, Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH


def fill(
    rows: Floats,
    unusable: Flags,
    mean: Floats,
    precision: Floats,
    weights: Floats | None = None,
    correction: Floats | None = None,
) -> Floats:
    """Fill the unusable cells in place, and return the rows' squared Mahalanobis distances.

    A filled row's distance is that of its usable cells under their own marginal law.
    `correction` gains each row's P_uu⁻¹ times its weight, which is what the products of the
    filled rows lack of their expectation.
    """
    if correction is None:
        weights, correction = np.zeros(len(rows)), np.empty((0, 0))
    elif weights is None:
        weights = np.ones(len(rows))
    fill_rows(rows, unusable, mean, precision, weights, correction)
    offsets = rows - mean
    distances: Floats = np.einsum("ij,ij->i", offsets @ precision, offsets)
    return np.maximum(distances, 0.0)


def fill_by_factors(
    rows: Floats, unusable: Flags, mean: Floats, loadings: Floats, uniquenesses: Floats
) -> None:
    """Fill in place under the covariance L Lᵀ + diag(ψ), which is too large to be formed.

    By Woodbury's identity, each row solves for its few factors alone.
    """
    scaled = loadings / uniquenesses[:, None]
    whole = np.eye(loadings.shape[1]) + loadings.T @ scaled
    pulls = np.where(unusable, 0.0, rows - mean) @ scaled
    for row, gaps, pull in zip(rows, unusable, pulls, strict=True):
        own = loadings[gaps]
        row[gaps] = mean[gaps] + own @ np.linalg.solve(whole - own.T @ scaled[gaps], pull)


@kernel()
def fill_rows(
    rows: Floats,
    unusable: Flags,
    mean: Floats,
    precision: Floats,
    weights: Floats,
    correction: Floats,
) -> None:
    """Do the same without the distances. A row of no weight leaves `correction` untouched."""
    size = len(mean)
    gaps, block = np.empty(size, np.intp), np.empty((size + 1, size))
    for i in range(len(rows)):
        n_gaps = fill_row(rows[i], unusable[i], mean, precision, gaps, block)
        if weights[i] != 0:
            for a in range(n_gaps):
                for b in range(n_gaps):
                    correction[gaps[a], gaps[b]] += weights[i] * block[a, b]


@kernel(fastmath=FAST_MATH)
def fill_row(
    row: Floats,
    unusable: Flags,
    mean: Floats,
    precision: Floats,
    gaps: NDArray[np.intp],
    block: Floats,
) -> int:
    """Fill one row's unusable cells, whatever they hold, and return their number k.

    `gaps` (p,) and `block` (p + 1, p) are work space. `gaps[:k]` ends as the cells' columns, and
    `block[:k, :k]` as their conditional covariance.
    """
    size, n_gaps = len(mean), 0
    for j in range(size):
        if unusable[j]:
            gaps[n_gaps], row[j] = j, mean[j]
            n_gaps += 1
    for a in range(n_gaps):
        line, total = precision[gaps[a]], 0.0
        for j in range(size):
            total += line[j] * (row[j] - mean[j])
        block[size, a] = total
        for b in range(n_gaps):
            block[a, b] = line[gaps[b]]
    # Gauss-Jordan in place: a positive definite block needs no pivoting.
    for a in range(n_gaps):
        inverse = 1 / block[a, a] if block[a, a] > 0 else 0.0
        block[a, a] = 1.0
        for c in range(n_gaps):
            block[a, c] *= inverse
        for b in range(n_gaps):
            if b != a:
                share, block[b, a] = block[b, a], 0.0
                for c in range(n_gaps):
                    block[b, c] -= share * block[a, c]
    for a in range(n_gaps):
        total = 0.0
        for b in range(n_gaps):
            total += block[a, b] * block[size, b]
        row[gaps[a]] -= total
    return n_gaps
