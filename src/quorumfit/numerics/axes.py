"""The leading eigenvectors of a scatter matrix, from the matrix, its rows or its products."""

import numpy as np

from quorumfit.contracts import Floats

#: Up to this size an exact decomposition costs less than iterating.
_SMALL = 200
_OVERSAMPLING = 10
_POWER_STEPS = 3


def axes_of_matrix(scatter: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the `count` largest eigenvalues, none below zero, and their vectors as columns."""
    # With the large columns first, the small eigenvalues of a badly scaled matrix keep digits.
    order = (-scatter.diagonal()).argsort(kind="stable")
    values, vectors = np.linalg.eigh(scatter.take(order, axis=0).take(order, axis=1))
    axes = np.empty((len(order), count))
    axes[order] = vectors[:, : -count - 1 : -1]
    return np.maximum(values[: -count - 1 : -1], 0), axes


def axes_of_rows(rows: Floats, count: int, seed: int) -> tuple[Floats, Floats]:
    """Do the same for rowsᵀ rows, which is formed only if it is small or most of it is wanted."""
    n_rows, n_columns = rows.shape
    if n_columns <= max(min(n_rows, _SMALL), 2 * count + _OVERSAMPLING):
        return axes_of_matrix(rows.T @ rows, count)
    if n_rows <= _SMALL:
        padded = np.vstack([rows, np.zeros((max(count - n_rows, 0), n_columns))])
        vectors, lengths, _ = np.linalg.svd(padded.T, full_matrices=False)
        return lengths[:count] ** 2, np.ascontiguousarray(vectors[:, :count])
    probe = completed(np.empty((n_columns, 0)), count + _OVERSAMPLING, seed)
    for _ in range(_POWER_STEPS):
        probe = np.linalg.qr(rows.T @ (rows @ probe))[0]
    values, vectors = axes_of_product(probe, rows.T @ (rows @ probe))
    return values[:count], np.ascontiguousarray(vectors[:, :count])


def axes_of_product(probe: Floats, product: Floats) -> tuple[Floats, Floats]:
    """Estimate them from product = scatter @ probe, by Nyström's approximation.

    The answer is exact when the probe spans an invariant subspace, and otherwise one step of
    subspace iteration nearer to one.
    """
    values, turn = np.linalg.eigh(probe.T @ product)
    seen = values > 1e-14 * max(values[-1], 0) + 1e-300
    root = product @ (turn * seen / np.sqrt(np.where(seen, values, 1)))
    vectors, lengths, _ = np.linalg.svd(root, full_matrices=False)
    return lengths**2, vectors


def completed(axes: Floats, count: int, seed: int, hints: Floats | None = None) -> Floats:
    """Add columns to orthonormal `axes` until there are `count`, from `hints` or at random."""
    n_columns, n_axes = axes.shape
    if n_axes >= count:
        return axes
    if hints is None or hints.shape[1] < count:
        extra = np.random.default_rng(seed).standard_normal((n_columns, count - n_axes))
    else:
        extra = np.linalg.svd(hints - axes @ (axes.T @ hints), full_matrices=False)[0]
    basis = np.linalg.qr(np.hstack([axes, extra[:, : count - n_axes]]))[0]
    return np.hstack([axes, basis[:, n_axes:]])
