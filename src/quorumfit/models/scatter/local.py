"""One shard's high-breakdown fit: which of its sampled rows are the majority's."""

import math

import numpy as np
from scipy.special.cython_special import ndtri

from quorumfit.contracts import Flags, Floats
from quorumfit.models.robust.clusters import MOST_CLUSTERS, clearest_split
from quorumfit.models.scatter.gate import CLIPPED
from quorumfit.models.scatter.problem import FLAT, Problem
from quorumfit.numerics.axes import axes_of_rows
from quorumfit.numerics.ellipsoids import TIES, concentrate, whiten
from quorumfit.numerics.quantiles import middle

#: A row this many times as far out as the majority, in squared distance, starts no fit.
_GROSS = 400
#: A fit that leaves out under this share of the rows has left out no cluster. Rows lie to one side
#: if their mean makes up this share of their squares.
_FEW, _LEAN = 0.03, 0.1
#: With fewer rows a dimension than this, chance alone makes clusters.
_ROWS_TO_SPLIT = 5


def majority(rows: Floats, problem: Problem, is_pooled: bool) -> tuple[Flags, list[Flags]]:
    """Return the rows to keep, and those of any clusters.

    Rows too few for an ellipsoid are nearly all kept, or if the fit `is_pooled` with others, only
    their core.
    """
    n_rows, radii, settings = len(rows), np.vecdot(rows, rows), problem.settings
    n_core = max(math.ceil((1 - settings.max_outliers) * n_rows - 1e-9), n_rows // 2 + 1)
    edge = float(np.sort(radii)[n_core - 1])
    if edge == 0 or n_core == n_rows:
        return radii <= max(min(edge, CLIPPED / 2), radii.min()), []
    ridge = problem.ties + problem.rounding + FLAT**2 * edge
    if not problem.is_partial:
        return _ellipsoid(rows, ridge, n_core, is_pooled, len(ridge))
    # Outliers that can bend the components show among the leading axes of all the rows, so a
    # full covariance of those few scores, and of what they leave, tells them apart.
    count = settings.n_components + min(settings.n_components, 8) + 2
    count = min(count, problem.n_columns, max(n_rows // 6, 1))
    clipped = rows * np.sqrt(edge / n_rows / np.maximum(radii, edge))[:, None]
    _, axes = axes_of_rows(clipped, count, problem.seed)
    points, along = rows @ axes, ridge @ axes**2
    if count < problem.n_columns:
        # Not by Pythagoras: where nothing is left, the root of its rounding would pass for data.
        rest = points @ axes.T
        rest -= rows
        points = np.column_stack([points, np.sqrt(np.vecdot(rest, rest))])
        along = np.append(along, abs((ridge * (1 - np.vecdot(axes, axes))).max()) + FLAT * edge)
    kept, clusters = _ellipsoid(points, along, n_core, is_pooled, count)
    # Rows that only this full covariance sets apart would pass a PCA's two distances, so their
    # direction is watched as a cluster's is.
    unseen = ~kept & ~np.any(clusters, axis=0) & (radii <= radii[kept].max())
    return kept, [*clusters, unseen] if unseen.any() else clusters


def _ellipsoid(
    points: Floats, ridge: Floats, n_core: int, is_pooled: bool, n_linear: int
) -> tuple[Flags, list[Flags]]:
    """Return the points of the reweighted minimum covariance determinant, outside any cluster.

    A tight cluster would win a contest of determinants, so clusters go first, and by their count.
    They are sought in the first `n_linear` coordinates.
    """
    n_points, size = points.shape
    radii = _radii(points, n_core)
    edge = np.sort(radii)[n_core - 1]
    if is_pooled and n_points < 5 * size:
        return radii <= edge * TIES, []
    pool = radii <= _GROSS * (edge + ridge.max())
    if (n_pooled := int(np.count_nonzero(pool))) <= size + 2:
        return pool, []  # Any so few points fit an ellipsoid equally well.
    n_core = min(max(n_core, (n_points + size + 1) // 2), n_pooled)
    kept, clusters = _concentrated(points, ridge, pool, radii, n_core), []
    linear = points[:, :n_linear]
    # Scattered outliers hide a cluster, so the fit's own rows are searched last and always.
    for suspects in (pool, kept)[not _is_lopsided(linear, pool, kept) :]:
        if found := _clusters(linear, ridge[:n_linear], suspects, n_core):
            clusters += found
            pool &= ~np.any(found, axis=0)
            kept[:] = _concentrated(points, ridge, pool, radii, n_core)
    return kept, clusters


def _is_lopsided(points: Floats, pool: Flags, kept: Flags) -> bool:
    """Say whether the points that a fit left out are many, or lie to one side."""
    rest = points[pool & ~kept] - kept @ points / np.count_nonzero(kept)
    if len(rest) < _FEW * len(points):
        return False
    total = np.add.reduce(rest)
    return 3 * len(rest) > len(points) or total @ total > _LEAN * len(rest) * np.vdot(rest, rest)


def _radii(points: Floats, n_core: int) -> Floats:
    """Return the squared distances from the centre of the tightest ball near the median."""
    offsets = points - middle(np.sort(points.T).T)
    radii = np.vecdot(offsets, offsets)
    inside = radii <= np.sort(radii)[n_core - 1] * TIES
    offsets -= inside @ offsets / np.count_nonzero(inside)
    return np.vecdot(offsets, offsets)


def _concentrated(points: Floats, ridge: Floats, pool: Flags, radii: Floats, n_core: int) -> Flags:
    radii, kept = radii[pool], pool.copy()
    core = radii <= np.sort(radii)[n_core - 1] * TIES
    concentrate(points[pool], ridge, n_core, ndtri(n_core / (len(radii) + 1)), core)
    kept[pool] = core
    return kept


def _clusters(points: Floats, ridge: Floats, pool: Flags, n_core: int) -> list[Flags]:
    """Flag each of the pool's clusters, as long as a core is left."""
    clusters: list[Flags] = []
    while len(clusters) < MOST_CLUSTERS:
        own = points[pool]
        own -= np.add.reduce(own) / len(own)
        # A dummy parts the rows too, and its ridge shows it.
        measured = np.einsum("ij,ij->j", own, own) > 4 * len(own) * ridge
        if (size := int(np.count_nonzero(measured))) < len(measured):
            own = np.ascontiguousarray(own[:, measured])
        if size == 0 or len(own) < _ROWS_TO_SPLIT * (size + 2):
            break
        images, lengths, radii = np.empty(own.shape), np.empty(len(own)), np.vecdot(own, own)
        whiten(own, ridge[measured], np.ones(len(own), dtype=bool), images, lengths)
        white, along = np.ascontiguousarray(images.T), own @ ((own @ own[radii.argmax()]) @ own)
        split = clearest_split(white, radii, along)
        if split is None:
            break
        members = pool.copy()
        members[pool] = split.members(white)
        if np.count_nonzero(pool := pool & ~members) < n_core:
            break
        clusters.append(members)
    return clusters
