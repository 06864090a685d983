"""The fusion step, for vectors and for subspaces."""

from collections.abc import Sequence

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.numerics.median import geometric_median


def fuse_arrays(arrays: Sequence[Floats] | Floats, fusion: str) -> tuple[Floats, Floats]:
    """Return the median or mean of arrays of one shape, and each one's distance from it."""
    points = np.reshape(arrays, (len(arrays), arrays[0].size))
    if points.size == 0:
        return arrays[0], np.zeros(len(arrays))
    fused = geometric_median(points) if fusion == "median" else points.mean(axis=0)
    with np.errstate(over="ignore"):  # a garbled estimate may be infinitely far away
        return fused.reshape(arrays[0].shape), np.linalg.norm(points - fused, axis=1)


def fuse_subspaces(bases: Floats, fusion: str) -> tuple[Floats, Floats]:
    """Fuse the projectors on (k, d, p) orthonormal rows; return d top axes and the distances."""
    k, d, p = bases.shape
    if p * p <= max(k * d * d, 10_000):
        projector, distances = fuse_arrays(bases.transpose(0, 2, 1) @ bases, fusion)
        return np.linalg.eigh(projector)[1].T[::-1][:d], distances
    # The projectors' inner products place them in k dimensions, with no p × p matrix.
    rows = bases.reshape(k * d, p)
    inner = np.square(rows @ rows.T).reshape(k, d, k, d).sum(axis=(1, 3))
    values, vectors = np.linalg.eigh(inner)
    _, distances = fuse_arrays(vectors * np.sqrt(values.clip(0)), fusion)
    # A geometric median is the mean weighted by the reciprocals of the distances from it.
    weights = 1 / np.maximum(distances, 1e-15) if fusion == "median" else np.ones(k)
    weighted = rows * np.sqrt(weights).repeat(d)[:, None]
    return np.linalg.svd(weighted, full_matrices=False)[2][:d], distances
