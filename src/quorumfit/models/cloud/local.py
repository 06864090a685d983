"""One shard's high-breakdown fit: which of its sampled rows form the majority's cloud."""

import math

import numpy as np
from scipy.special import ndtri

from quorumfit.contracts import Flags, Floats
from quorumfit.models.cloud.gate import CLIPPED
from quorumfit.models.cloud.metric import champion, ranking
from quorumfit.models.cloud.space import FLAT, Space
from quorumfit.models.frame import Chunk
from quorumfit.numerics.axes import axes_of_rows
from quorumfit.numerics.ellipsoids import attract

#: A row this many times as far out as the majority, in squared distance, starts no fit.
_GROSS = 400
#: Few rows mislead the deterministic starts, so this many cells' worth of random ones is added.
_RANDOM_CELLS = 12_000
_MOST_RANDOM_STARTS = 60
_FEW_ROWS = 100
_TIES = 1 + 1e-7


def majority(sample: Chunk, space: Space, pooled: bool) -> tuple[Flags, Floats | None]:
    """Return the rows to keep and, for PCA, the directions in which all rows spread most.

    Rows too few for an ellipsoid are nearly all kept, or only their core if the fit will be
    `pooled` with others.
    """
    rows, radii = sample.z[:, 1:], sample.leverage
    n_rows = len(rows)
    n_core = max(math.ceil((1 - space.max_outliers) * n_rows - 1e-9), n_rows // 2 + 1)
    edge = float(np.partition(radii, n_core - 1)[n_core - 1])
    if edge == 0 or n_core == n_rows:
        return radii <= max(min(edge, CLIPPED / 2), radii.min()), None
    ridge = space.steps + space.rounding + FLAT**2 * edge
    if not space.partial:
        return _ellipsoid(np.ascontiguousarray(rows), ridge, n_core, space.seed, pooled), None
    # Outliers that can bend the components show among the leading axes of all the rows, so a
    # full covariance of those few scores, and of what they leave, tells them apart.
    count = space.n_components + min(space.n_components, 8) + 2
    count = min(count, space.n_columns, max(n_rows // 6, 1))
    clipped = rows * np.sqrt(edge / np.maximum(radii, edge) / n_rows)[:, None]
    variances, axes = axes_of_rows(clipped, count, space.seed)
    scores, squares = rows @ axes, axes**2
    # Not by Pythagoras: where nothing is left, the root of its rounding would pass for data.
    rest = scores @ axes.T
    rest -= rows
    left = np.sqrt(np.einsum("ij,ij->i", rest, rest))
    blur = float((ridge * (1 - squares.sum(axis=1))).max()) + FLAT * edge
    points, ridge = np.column_stack([scores, left]), np.append(ridge @ squares, abs(blur))
    return _ellipsoid(points, ridge, n_core, space.seed, pooled), axes * np.sqrt(variances)


def _ellipsoid(points: Floats, ridge: Floats, n_core: int, seed: int, pooled: bool) -> Flags:
    """Run several starts to their ends, and keep the rows of the one that wins the duels."""
    n_points, size = points.shape
    radii = _ball(points, n_core)
    if pooled and n_points < 5 * size:
        return _nearest(radii, n_core)
    plausible = radii <= _GROSS * (np.partition(radii, n_core - 1)[n_core - 1] + ridge.max())
    if plausible.sum() <= size + 2:  # Any so few points fit an ellipsoid equally well.
        return plausible
    share = n_core / (n_points + 1)
    n_core = min(max(n_core, (n_points + size + 1) // 2), int(plausible.sum()))
    kept = np.array(_starts(points, ridge, radii, plausible, n_core, seed))
    centers, stretches = np.empty((len(kept), size)), np.empty(len(kept))
    scatters, whiteners = np.empty((2, len(kept), size, size))
    quantile = ndtri(max(share, n_core / (n_points + 1)))
    order = np.arange(size)
    attract(points, ridge, order, n_core, quantile, kept, centers, scatters, whiteners, stretches)
    precisions = whiteners.transpose(0, 2, 1) @ whiteners
    offsets = (centers - centers[:, None]) @ whiteners.transpose(0, 2, 1)
    traces = scatters.reshape(len(kept), -1) @ precisions.reshape(len(kept), -1).T
    reaches = (traces * stretches[:, None] + np.square(offsets).sum(axis=2).T) / stretches
    return kept[champion(reaches)]


def _ball(points: Floats, n_core: int) -> Floats:
    """Return the squared distances from the centre of the tightest ball near the median."""
    middle = len(points) // 2
    ordered = np.sort(points.T, axis=1)
    offsets = points - (ordered[:, middle] + ordered[:, -1 - middle]) / 2
    radii = np.einsum("ij,ij->i", offsets, offsets)
    inside = _nearest(radii, n_core)
    offsets -= inside @ offsets / inside.sum()
    return np.einsum("ij,ij->i", offsets, offsets)


def _starts(
    points: Floats, ridge: Floats, radii: Floats, plausible: Flags, n_core: int, seed: int
) -> list[Flags]:
    """Return subsets that suit different outliers: far, to one side, and bunched."""
    offsets = points[plausible] - plausible @ points / plausible.sum()
    variances, axes = np.linalg.eigh(offsets.T @ offsets / len(offsets) + np.diag(ridge))
    whitener = axes / np.sqrt(np.maximum(variances, FLAT * variances[-1]))
    white = offsets @ whitener
    lengths = np.einsum("ij,ij->i", white, white)
    # A cluster that hides from every column and every axis still skews the whitened rows.
    skewed = whitener @ ((lengths - lengths.mean()) @ white)
    starts = [_nearest(radii, n_core)]
    for direction in (axes[:, -1], skewed):
        starts.append(
            _shortest_stretch(points @ direction, n_core) & plausible | _nearest(radii, 1)
        )
    n_points, size = points.shape
    if n_points <= _FEW_ROWS:
        starts.append(plausible)
        # Drawn by rank of distance, so that the order of the rows does not matter.
        count = min(_RANDOM_CELLS // points.size, _MOST_RANDOM_STARTS)
        draws = np.random.default_rng(seed).random((count, n_points)).argsort(axis=1) <= size
        ranked = draws[:, np.argsort(ranking(radii))] & plausible
        starts.extend(ranked[ranked.any(axis=1)])
    return starts


def _nearest(distances: Floats, count: int) -> Flags:
    return distances <= np.partition(distances, count - 1)[count - 1] * _TIES


def _shortest_stretch(values: Floats, count: int) -> Flags:
    """Return the values in the shortest interval that holds `count` of them."""
    ordered = np.sort(values)
    widths = ordered[count - 1 :] - ordered[: len(values) - count + 1]
    first = int((widths <= widths.min() * _TIES).argmax())
    return np.abs(values - (ordered[first] + widths[first] / 2)) <= widths[first] / 2 * _TIES
