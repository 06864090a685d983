"""The first round: a few quantiles of each column's observed cells, whatever else a row lacks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Block, Flags, Floats, Ints, Shard
from quorumfit.models.cells.margins import Margins, padded
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.quantiles import NORMAL_MAD, middle, sketch, weighted_median

#: The shards send about this many quantiles of a column in all, and each at least the fewest.
_QUANTILES, _FEWEST_QUANTILES = 600, 20
#: An atom is a value that this share of the cells have, and more than a few of them.
_ATOM_SHARE, _FEWEST_IN_AN_ATOM = 0.04, 3
#: A dummy, a rating or a month. Its residuals are all lumps, so only its limits judge it.
FEW_VALUES = 12
_MOST_DECIMALS = 6
_TINY, _HUGE = float(np.finfo(np.float64).tiny), float(np.finfo(np.float64).max) / 4


def cells_of(block: Block, rows: Ints | None = None) -> Floats:
    """Copy the numbers of some rows, or of all the block's own, as doubles in row order."""
    rows, numbers = block.rows if rows is None else rows, block.numbers
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        return np.array(numbers[rows[0] : rows[-1] + 1], np.float64, order="C")
    # `take` is the faster, but it would first copy all of an array that is stored by columns.
    chosen = numbers.take(rows, axis=0) if numbers.flags.c_contiguous else numbers[rows]
    return np.ascontiguousarray(chosen, np.float64)


@dataclass(frozen=True)
class Sketch:
    """Where the cells of one shard's sample lie."""

    quantiles: list[Floats]  # of each column; none if it has no cell
    steps: Floats  # the typical distance from the median of the cells that differ from it, or 0
    n_observed: Ints
    n_sampled: int


@dataclass(frozen=True)
class Survey:
    """Asks each shard for a `Sketch`."""

    n_columns: int
    n_shards: int
    size: int  # of each shard's sample
    seed: int

    @property
    def _count(self) -> int:
        return 2 * (max(_QUANTILES // self.n_shards, _FEWEST_QUANTILES) // 2)

    def __call__(self, shard: Shard) -> Sketch:
        cells = cells_of(shard.sample(self.size, self.seed))
        columns = [_ordered(column) for column in cells.T]
        return Sketch(
            [sketch(column, self._count) for column in columns],
            np.array([_step(column) for column in columns]),
            np.array([len(column) for column in columns]),
            len(cells),
        )

    def quantiles(self, shard: Shard, column: int) -> Floats:
        """Return again what a shard sent for one column."""
        block = shard.sample(self.size, self.seed)
        return sketch(_ordered(block.numbers[block.rows, column].astype(np.float64)), self._count)

    def screen(self, answer: Sketch, n_rows: int | None) -> None:
        counts = answer.n_observed
        most = self.size if n_rows is None else min(self.size, n_rows)
        require(counts.dtype.kind == "i" and counts.shape == (self.n_columns,), "it is misshapen")
        require(0 <= counts.min() <= counts.max() <= answer.n_sampled <= most, "it counts too many")
        require_finite(answer.steps, (self.n_columns,), "survey")
        require(answer.steps.min() >= 0, "its survey has a negative spread")
        for quantiles, count in zip(answer.quantiles, counts.tolist(), strict=True):
            require_finite(quantiles, (min(count, self._count),), "survey")
            require((quantiles[1:] >= quantiles[:-1]).all(), "its quantiles are out of order")
            require(not count or max(-quantiles[0], quantiles[-1]) <= _HUGE, "its survey is absurd")


def _ordered(column: Floats) -> Floats:
    return np.sort(column[np.isfinite(column)]).clip(-_HUGE, _HUGE)


def _step(ordered: Floats) -> float:
    distances = np.abs(ordered - middle(ordered)) if len(ordered) else ordered
    distances = distances[distances > 0]
    return float(np.partition(distances, at := len(distances) // 2)[at]) if len(distances) else 0.0


class Agreed(NamedTuple):
    """What the sketches say of each column."""

    margins: Margins
    decimals: Ints  # to which it is written; -1 if they are many
    is_discrete: Flags
    levels: Floats  # the values of a discrete column, if they recur; padded with NaN


def agreed_margins(sketches: list[Sketch], weights: Floats, precision: float) -> Agreed:
    """Pool the sketches. `weights` are those of each shard's cells in each column."""
    n_columns = weights.shape[1]
    center, scale = np.zeros(n_columns), np.ones(n_columns)
    atoms, decimals = [np.empty(0)] * n_columns, np.full(n_columns, -1)
    is_discrete, levels = np.ones(n_columns, dtype=bool), list(atoms)
    for j in np.flatnonzero(weights.any(axis=0)).tolist():
        heard = [sketches[at] for at in np.flatnonzero(weights[:, j])]
        own, lengths = weights[weights[:, j] > 0, j], [len(one.quantiles[j]) for one in heard]
        values = np.concatenate([one.quantiles[j] for one in heard])
        shares = np.repeat(own / own.sum() / lengths, lengths)
        center[j] = weighted_median(values, shares)
        distances, steps = np.abs(values - center[j]), np.array([one.steps[j] for one in heard])
        if (apart := distances > 0).any():
            scale[j] = weighted_median(distances[apart], shares[apart]) / NORMAL_MAD
        else:
            scale[j] = middle(np.sort(steps[steps > 0])) if steps.any() else abs(center[j]) or 1.0
        distinct, which, copies = np.unique(values, return_inverse=True, return_counts=True)
        are_shared = np.bincount(which, shares) >= _ATOM_SHARE
        atoms[j] = distinct[are_shared & (copies >= _FEWEST_IN_AN_ATOM)]
        decimals[j], is_discrete[j] = _decimals(distinct, precision), len(distinct) <= FEW_VALUES
        if is_discrete[j] and np.median(copies) >= _FEWEST_IN_AN_ATOM:
            levels[j] = distinct
    margins = Margins.unlimited(center, scale.clip(_TINY), atoms)
    return Agreed(margins, decimals, is_discrete, padded(levels))


def _decimals(values: Floats, precision: float) -> int:
    with np.errstate(over="ignore", invalid="ignore"):
        shifted = values * 10.0 ** np.arange(_MOST_DECIMALS + 1)[:, None]
        are_whole = (np.abs(shifted - shifted.round()) <= 2 * precision * np.abs(shifted)).all(1)
    return int(are_whole.argmax()) if are_whole.any() else -1
