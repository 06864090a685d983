"""Finds clusters of rows that lie apart from the others in their features.

Such a cluster can be ordinary in each column, and yet bend a fit to itself at little cost to the
other rows. It is described by an *axis*: a vector of the terms whose product with a row is about 0
for the other rows, and about 1 for its own.
"""

from typing import Any, NamedTuple

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.design import Design
from quorumfit.models.frame import Chunk
from quorumfit.numerics.splitting import split

MOST_CLUSTERS = 4
#: A row belongs to a cluster when it lies more than halfway along the axis.
HALFWAY = 0.5
#: With fewer rows than this beyond one a term, any few of them would stand apart.
_SPARE_ROWS, _SPARE_ROWS_A_COLUMN = 75, 5
#: A cluster lies this many deviations of the other rows away, and so many of both sides' together.
#: Splits of one normal, uniform or log-normal column stay below them.
_LEAST_GAP, _LEAST_GAP_OF_BOTH = 4.5, 2.5
#: This stretch of the way to a cluster holds under this share of its rows. A tail's holds more.
_VALLEY, _SPARSE = 0.1, 0.25
_ALIKE = 0.5  # the correlation of two axes that show the same cluster


def without_clusters(sample: Chunk, design: Design, measured: Flags) -> tuple[Chunk, Floats]:
    """Return a sample without its clusters in the `measured` numbers, and their axes."""
    axes: list[Floats] = []
    while len(axes) < MOST_CLUSTERS and (axis := _clearest(sample, design, measured)) is not None:
        sample = sample.take(design.matvec(sample, axis[None])[0] <= HALFWAY)
        axes.append(axis)
    return sample, np.reshape(axes, (len(axes), len(design)))


def _clearest(sample: Chunk, design: Design, measured: Flags) -> Floats | None:
    n_rows, size = len(sample.z), int(np.count_nonzero(measured))
    if size == 0 or n_rows < len(design) + max(_SPARE_ROWS, _SPARE_ROWS_A_COLUMN * size):
        return None
    whitener = _whitener(sample, design, measured)
    if len(whitener) == 0:
        return None
    found = clearest_split(design.matvec(sample, whitener), sample.leverage, sample.targets[:, 0])
    if found is None:
        return None
    axis = found.direction @ whitener
    axis[0] -= found.here
    return axis / (found.there - found.here)


class Split(NamedTuple):
    """A direction, and where along it the other points and a cluster lie."""

    direction: Floats
    here: float
    there: float

    def members(self, points: Floats) -> Flags:
        return (self.direction @ points - self.here) / (self.there - self.here) > HALFWAY


def clearest_split(points: Floats, *hints: Floats) -> Split | None:
    """Find the clearest cluster of centred, whitened points (the columns), if there is one.

    Each hint has a value for each point, and may be large for those of a cluster.
    """
    (size, n_rows), lengths = points.shape, np.einsum("ij,ij->j", points, points)
    # Whitening leaves a small cluster on the outside, and a large, tight one on the inside.
    starts = np.array([lengths, *hints, np.exp(-3 / size * lengths)])
    directions = np.empty((len(starts), size))
    split(points, starts, len(starts) - 1, directions)
    counts, projections = starts.sum(axis=1, dtype=int).tolist(), np.sort(directions @ points)
    best, clearest = None, 1.0
    for direction, ordered, n_above in zip(directions, projections, counts, strict=True):
        n_below = n_rows - n_above
        if min(n_below, n_above) < 2:
            continue
        members, others = sorted((ordered[:n_below], ordered[n_below:]), key=len)
        (there, own), (here, other) = _place(members), _place(others)
        gap = abs(there - here) / other
        # A direction that is chosen for a few rows sets them apart even in pure noise.
        by_choice = (size / len(members)) ** 0.5
        needed = max(_LEAST_GAP, _LEAST_GAP_OF_BOTH * (1 + own / other)) + by_choice
        if gap > clearest * needed and has_valley(
            *valley_counts((ordered - here) / (there - here)), n_rows
        ):
            best, clearest = Split(direction, here, there), gap / needed * (1 + 1e-6)
    return best


def valley_counts(along: Floats) -> tuple[int, int]:
    """Count the rows on the way to a cluster, and those in it."""
    return int(np.sum(np.abs(along - HALFWAY) < _VALLEY)), int(np.sum(along > HALFWAY))


def has_valley(n_between: Any, n_members: Any, n_rows: Any) -> Any:
    return n_between < np.minimum(_SPARSE * n_members, 0.03 * n_rows)


def _place(ordered: Floats) -> tuple[float, float]:
    """Return the middle and the deviation of sorted values, from their central two thirds."""
    sixth = len(ordered) // 6
    low, high = ordered.item(sixth), ordered.item(-1 - sixth)
    return (low + high) / 2, max((high - low) / 2, 1e-12)


def _whitener(sample: Chunk, design: Design, measured: Flags) -> Floats:
    """Return, as rows, the terms' combinations that whiten what dummies and levels leave over.

    A group that has a dummy or a level of its own is fitted by that, so it is no cluster.
    """
    gram = design.gram(sample, np.full(len(sample.z), 1 / len(sample.z)))
    numbers = 1 + np.argsort(measured, kind="stable")
    order = np.concatenate([design.sparse[design.sparse >= design.width], [0], numbers])
    return design.factor(gram, order).whitener(last=int(measured.sum()), whole=True).T


def agreed_axes(axes: Floats, weights: Floats, mean: Floats, gram: Floats) -> Floats:
    """Merge the axes that shards found, each with its shard's weight, into one a cluster.

    `mean` is that of all rows, and `gram` the mean product of those that the shards fitted.
    """
    if len(axes) == 0:
        return axes
    # Where a cluster is the majority of a shard, that shard takes the other rows for the cluster.
    is_reversed = axes @ mean > HALFWAY
    axes = np.where(is_reversed[:, None], np.eye(1, len(mean)) - axes, axes)
    stretched = axes @ gram
    # An axis along which all rows spread widely would set too many of them aside.
    shares = np.maximum(axes @ mean, np.einsum("ij,ij->i", stretched, axes) - 0.06)
    stretched -= np.outer(stretched[:, 0], gram[0])
    deviations = np.sqrt(np.maximum(np.einsum("ij,ij->i", stretched, axes), 1e-300))
    masses = weights * shares.clip(1e-3) * (shares < HALFWAY)
    agreed, total = list[Floats](), 0.0
    while masses.any() and len(agreed) < MOST_CLUSTERS:
        first = int(np.argmax(masses >= masses.max() * (1 - 1e-9)))
        alike = (stretched @ axes[first] > _ALIKE * deviations * deviations[first]) & (masses > 0)
        alike[first] = True
        mix = weights * alike / (weights @ alike)
        if total + mix @ shares < HALFWAY:
            agreed.append(mix @ axes)
            total += max(mix @ shares, 0)
        masses[alike] = 0
    return np.reshape(agreed, (len(agreed), len(mean)))
