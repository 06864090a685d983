"""What a bundle says of each of its sites, so that they can be judged as shards are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.models.frame import Chunk
from quorumfit.models.runs import Runs, SiteArrays
from quorumfit.models.screens import require, require_finite


@dataclass(frozen=True)
class Stack:
    """Those means of `Sums` by which shards or sites are compared, in a row for each."""

    moments: Floats
    squares: Floats
    distances: Floats
    weights: Floats  # of the usable rows
    n_ties: Floats  # among a site's neighbouring rows, in each of the columns that were asked for

    @classmethod
    def of_shards(cls, parts: Sequence[Any], weights: Floats) -> "Stack":
        fields = ((one.moments, one.squares, one.distances) for one in parts)
        moments, squares, distances = map(np.array, zip(*fields, strict=True))
        return cls(moments, squares, distances, weights, np.empty((len(parts), 0)))

    @classmethod
    def joined(cls, parts: Sequence["Stack"]) -> "Stack":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))

    def screen(self, n_columns: int, n_distances: int, n_tied: int, most_square: float) -> None:
        n_sites, size = len(self.weights), 1 + n_columns
        shapes = (size, size), (n_columns,), (2, n_distances), (), (n_tied,)
        for array, shape in zip(vars(self).values(), shapes, strict=True):
            require_finite(array, (n_sites, *shape), "account of its sites")
        shares = np.column_stack([self.moments[:, 0, 0], self.distances.reshape(n_sites, -1)])
        are_shares = 0 <= shares.min() <= shares.max() <= 1 + 1e-6
        require(are_shares and self.weights.min() >= 0, "its sites do not add up")
        largest = max(np.abs(self.moments).max(), self.squares.max())
        require(self.squares.min() >= 0 and largest <= most_square, "a variance is impossible")


class SiteAdder:
    """Builds a bundle's `Stack`, in which a rejected site is described like any other."""

    def __init__(self, tied: Ints) -> None:
        self._arrays, self._tied = SiteArrays(), tied

    def add(self, chunk: Chunk, weights: Floats, ratios: Floats, lacking: Floats | None) -> None:
        """`weights` are 0 where a row is not kept. A filled cell's square is `lacking` so much."""
        runs = Runs(chunk)
        moments = runs.grams(chunk.z, weights)
        if lacking is not None:
            columns = np.arange(1, chunk.z.shape[1])
            moments[:, columns, columns] += runs.sum(lacking.T * weights).T
        distances = runs.sum(np.array([ratios, ratios**2]) * weights).transpose(2, 0, 1)
        cells = chunk.z.T[1 + self._tied]
        are_tied = cells == np.roll(cells, 1, axis=1)
        are_tied[:, runs.starts] = False
        self._arrays.add(chunk, moments=moments, distances=distances, ties=runs.sum(are_tied).T)
        self._arrays.add(chunk, weights=runs.sum(chunk.weights))

    def total(self) -> Stack:
        moments, distances, weights = map(self._arrays.get, ("moments", "distances", "weights"))
        divisors = np.where(weights > 0, weights, 1)[:, None, None]
        moments = moments / divisors
        squares, n_ties = np.einsum("kii->ki", moments)[:, 1:], 1.0 * self._arrays.get("ties")
        return Stack(moments, squares, distances / divisors, weights, n_ties)
