"""The honest values of some columns, from which a formula takes its knots and centres."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Answers, Block, Floats, Shard
from quorumfit.models.robust.cut import LOG_EDGES
from quorumfit.models.robust.spread import cell_limit
from quorumfit.models.sampling import capped
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.quantiles import NORMAL_MAD


class Values(NamedTuple):
    """A column's distinct finite values in order, or some that stand for them."""

    values: Floats
    counts: Floats

    @classmethod
    def of(cls, cells: Floats) -> "Values":
        values, counts = np.unique(cells[np.isfinite(cells)], return_counts=True)
        return cls(values, counts.astype(np.float64))

    @classmethod
    def merged(cls, parts: list["Values"]) -> "Values":
        if len(parts := [one for one in parts if len(one.values)]) < 2:
            return parts[0] if parts else cls(np.empty(0), np.empty(0))
        values, counts = map(np.concatenate, zip(*parts, strict=True))
        order = values.argsort(kind="stable")  # It merges the sorted runs.
        values = values[order]
        starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
        return cls(values[starts], np.add.reduceat(counts[order], starts))

    def thinned(self, size: int) -> "Values":
        """Keep both ends as they are, and between them the middles of equal shares of the rows."""
        if len(self.values) <= size:
            return self
        end = size // 8
        reached = self.counts[end:-end].cumsum()
        step = reached[-1] / (size - 2 * end)
        picks = end + np.searchsorted(reached, step * (np.arange(size - 2 * end) + 0.5))
        picks, repeats = np.unique(picks, return_counts=True)
        values, counts = (
            np.concatenate([own[:end], middle, own[-end:]])
            for own, middle in ((self.values, self.values[picks]), (self.counts, step * repeats))
        )
        return Values(values, counts)

    def honest(self, max_outliers: float) -> "Values":
        """Leave out what lies past a gap, by the rule for far cells."""
        values, counts = self
        if len(values) < 2 or not max_outliers:
            return self
        below = np.append(0, counts.cumsum())
        n_rows = below[-1]
        low, middle, high = np.searchsorted(below[1:], n_rows * np.array([0.25, 0.5, 0.75]))
        center, n_varying = values[middle], n_rows - counts[middle]
        with np.errstate(over="ignore"):
            # The nearer quartile, since errors on one side can hold the other. A tie has neither.
            steps = np.abs(values[[low, high]] - center)
            if not steps.all():
                order = np.argsort(sizes := np.abs(values - center))[1:]
                steps = sizes[order[[np.searchsorted(counts[order].cumsum(), n_varying / 4)]]]
            scale = steps.min() / NORMAL_MAD
            edges = scale * np.exp(LOG_EDGES[1:-1])
            within = (
                below[middle] - below[np.searchsorted(values, center - edges)],
                below[np.searchsorted(values, center + edges, "right")] - below[middle + 1],
            )
            ends = [below[middle]], [n_rows - below[middle + 1]]
            histogram = np.diff(within, prepend=0, append=ends).clip(0)
            limit = scale * cell_limit(histogram, n_rows, max_outliers)
            kept = slice(*np.searchsorted(values, [center - limit, center + limit]))
        return Values(values[kept], counts[kept])


@dataclass(frozen=True)
class Collect:
    """Asks each shard for the `Values` of some columns, up to `size` of each."""

    columns: Callable[[Block], list[Floats]]
    n_columns: int
    size: int

    def __call__(self, shard: Shard) -> list[Values]:
        found: list[list[Values]] = [[] for _ in range(self.n_columns)]
        for block in shard.blocks():
            for parts, cells in zip(found, self.columns(block), strict=True):
                parts.append(Values.of(cells))
                if sum(len(one.values) for one in parts) > 8 * self.size:
                    parts[:] = [Values.merged(parts).thinned(4 * self.size)]
        return [Values.merged(parts).thinned(self.size) for parts in found]

    def screen(self, answer: list[Values], n_rows: int | None) -> None:
        require(len(answer) == self.n_columns, "it lists other columns")
        for values, counts in answer:
            require_finite(values, (min(len(values), self.size),), "quantiles")
            require_finite(counts, values.shape, "count of rows")
            require((values[1:] > values[:-1]).all(), "its quantiles are out of order")
            is_possible = n_rows is None or counts.sum() <= n_rows * (1 + 1e-9)
            require(is_possible and (counts > 0).all(), "it counts too many rows")

    def agree(self, answers: Answers[list[Values]], max_outliers: float) -> list[Values]:
        """Return each column's honest values."""
        sizes = answers.n_rows.clip(1)
        shares = np.ones(len(sizes)) if answers.verified else capped(sizes) / sizes
        return [
            Values.merged(
                [
                    Values(one.values, one.counts * share)
                    for one, share in zip(own, shares, strict=True)
                ]
            ).honest(max_outliers)
            for own in zip(*answers.values, strict=True)
        ]
