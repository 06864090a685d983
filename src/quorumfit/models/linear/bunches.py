"""Finds bunches of rows that lie far out only in how their columns combine.

Where columns are correlated, a bunch can be ordinary in each of them and yet bend a fit to itself
at little cost to the other rows. A bunch is described by an *axis*: a vector of the terms whose
product with a row is about 0 for the other rows, and about 1 for its own.
"""

from dataclasses import replace

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.frame import Chunk
from quorumfit.models.linear.terms import Terms
from quorumfit.numerics.splitting import split

MOST_BUNCHES = 4
#: A row belongs to a bunch when it lies more than halfway along the axis.
HALFWAY = 0.5
_SPARE_ROWS, _SPARE_ROWS_A_COLUMN = 25, 5
_FEWEST_MEMBERS = 2
#: A bunch lies this many deviations of the other rows away, and so many of both sides' together.
_LEAST_GAP, _LEAST_GAP_OF_BOTH = 4.5, 2.5
_ALIKE = 0.5  # the correlation of two axes that show the same bunch


def find_bunches(
    sample: Chunk, terms: Terms, tied: Flags, n_rows: float
) -> tuple[Chunk, list[Floats]]:
    """Return a sample without its bunches, and their axes. `n_rows` is that of the whole fit."""
    # A few wild cells leave an even dummy short of a tie, and its ones are still no bunch.
    tied = tied | (3 * (sample.z == terms.middle).sum(axis=0)[1:] > len(sample.z))
    if len(sample.z) < len(terms) + _spare_rows(int(np.count_nonzero(~tied))) or tied.all():
        return sample, []
    axes, rest = [], sample
    for _ in range(MOST_BUNCHES):
        axis, gap = _clearest_bunch(rest, terms, tied)
        if axis is None:
            break
        rest = rest.take(terms.multiply(rest, axis) <= HALFWAY)
        # The other rows cannot foretell a bunch any farther out, and it can hardly bend their fit.
        if gap**2 < 2 * n_rows:
            sample = sample.take(terms.multiply(sample, axis) <= HALFWAY)
            axes.append(axis)
    return sample, axes


def _clearest_bunch(sample: Chunk, terms: Terms, tied: Flags) -> tuple[Floats | None, float]:
    """Return a bunch's axis, if there is one, and its distance in deviations of the other rows."""
    n_rows = len(sample.z)
    whitener, rank = _whitener(sample, terms, tied)
    size = len(whitener)
    if size == 0 or n_rows < rank + _spare_rows(size):
        return None, 0.0
    points = terms.multiply_many(sample, whitener)
    lengths = np.einsum("ij,ij->j", points, points)
    # Whitening leaves a small bunch on the outside, and a large, tight one on the inside.
    starts = np.array([lengths, sample.leverage, sample.targets[:, 0], np.exp(-3 / size * lengths)])
    directions = np.empty((len(starts), size))
    split(points, starts, len(starts) - 1, directions)
    counts, projections = starts.sum(axis=1, dtype=int).tolist(), np.sort(directions @ points)
    best: tuple[Floats | None, float] = (None, 0.0)
    clearest = 1.0
    for direction, ordered, n_above in zip(directions, projections, counts, strict=True):
        n_below = n_rows - n_above
        if min(n_below, n_above) < _FEWEST_MEMBERS:
            continue
        members, others = sorted((ordered[:n_below], ordered[n_below:]), key=len)
        (there, own), (here, other) = _place(members), _place(others)
        gap = abs(there - here) / other
        # A direction that is chosen for a few rows sets them apart even in pure noise.
        by_choice = (size / len(members)) ** 0.5
        needed = max(_LEAST_GAP, _LEAST_GAP_OF_BOTH * (1 + own / other)) + by_choice
        if gap > clearest * needed:
            axis = direction @ whitener
            axis[0] -= here
            best, clearest = (axis / (there - here), gap), gap / needed * (1 + 1e-6)
    return best


def _spare_rows(n_columns: int) -> int:
    """Return the rows beyond one a term that a search needs, or any few rows would stand apart."""
    return max(_SPARE_ROWS, _SPARE_ROWS_A_COLUMN * n_columns)


def _place(ordered: Floats) -> tuple[float, float]:
    """Return the middle and the deviation of sorted values, from their central two thirds."""
    sixth = len(ordered) // 6
    low, high = ordered.item(sixth), ordered.item(-1 - sixth)
    return (low + high) / 2, max((high - low) / 2, 1e-12)


def _whitener(sample: Chunk, terms: Terms, tied: Flags) -> tuple[Floats, int]:
    """Return, as rows, the terms' combinations that whiten what dummies and levels leave over.

    A group that has a dummy or a level of its own is fitted by that, so it is no bunch. Also return
    the rank of the whole design.
    """
    gram = np.zeros((len(terms), len(terms)))
    terms.add_gram(sample, np.full(len(sample.z), 1 / len(sample.z)), gram)
    numbers = 1 + np.argsort(~tied, kind="stable")
    order = np.concatenate([terms.sparse[terms.sparse > len(tied)], [0], numbers])
    factor = replace(terms, sparse=order).factor(gram)
    n_untied = len(tied) - np.count_nonzero(tied)
    size = np.count_nonzero(factor.root.diagonal()[-n_untied:])
    return factor.whitener().T[factor.rank - size :], factor.rank


def agreed_bunches(axes: Floats, say: Floats, mean: Floats, gram: Floats) -> Floats:
    """Merge the axes that shards found, each with its shard's `say`, into one a bunch.

    `mean` is that of all rows, and `gram` the mean product of those that the shards fitted.
    """
    if len(axes) == 0:
        return axes
    # Where a bunch is the majority of a shard, that shard takes the other rows for the bunch.
    is_reversed = axes @ mean > HALFWAY
    axes = np.where(is_reversed[:, None], np.eye(1, len(mean)) - axes, axes)
    stretched = axes @ gram
    # An axis along which all rows spread widely would set too many of them aside.
    shares = np.maximum(axes @ mean, np.einsum("ij,ij->i", stretched, axes) - 0.06)
    stretched -= np.outer(stretched[:, 0], gram[0])
    deviations = np.sqrt(np.maximum(np.einsum("ij,ij->i", stretched, axes), 1e-300))
    masses = say * shares.clip(1e-3) * (shares < HALFWAY)
    agreed, total = list[Floats](), 0.0
    while masses.any() and len(agreed) < MOST_BUNCHES:
        first = int(np.argmax(masses >= masses.max() * (1 - 1e-9)))
        alike = (stretched @ axes[first] > _ALIKE * deviations * deviations[first]) & (masses > 0)
        alike[first] = True
        weights = say * alike / (say @ alike)
        if total + weights @ shares < HALFWAY:
            agreed.append(weights @ axes)
            total += max(weights @ shares, 0)
        masses[alike] = 0
    return np.reshape(agreed, (len(agreed), len(mean)))
