"""Sums and medians by site, over a chunk whose rows are ordered by site."""

from typing import Any

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.design import Design
from quorumfit.models.frame import Chunk
from quorumfit.numerics import by_site

#: A site of fewer rows is judged row by row, or an honest tail would be trimmed site by site.
FEWEST_ROWS = 10
_NEAR = 2.5  # scales of the noise


class Runs:
    """The rows of each site in a chunk that is not empty. One without `sites` is one site."""

    def __init__(self, chunk: Chunk) -> None:
        sites = chunk.sites
        inner: Any = [] if sites is None else 1 + np.flatnonzero(sites[1:] != sites[:-1])
        self._edges = np.concatenate([[0], inner, [len(chunk.z)]]).astype(np.intp)
        self.starts, self._counts = self._edges[:-1], np.diff(self._edges)

    def __len__(self) -> int:
        return len(self.starts)

    def sum(self, values: Any) -> Any:
        """Add up along the last axis."""
        return np.add.reduceat(values, self.starts, axis=-1)

    def spread(self, values: Any, axis: int = -1) -> Any:
        """Give each row its site's value."""
        return np.repeat(values, self._counts, axis=axis)

    def medians(self, values: Floats, usable: Flags) -> Ints:
        """Return each site's usable row of median value, or its first if none is usable."""
        rows = np.empty(len(self), np.intp)
        by_site.find_medians(np.ascontiguousarray(values), usable, self._edges, rows)
        return rows

    def modes(self, values: Floats, usable: Flags, medians: Ints, scales: Floats) -> Ints:
        """Replace the `medians` that most of their site's rows miss by the row that most are near.

        By chance a small site can hold more outliers than good rows, but those seldom agree.
        """
        rows, radii = medians.copy(), _NEAR * scales
        by_site.find_modes(np.ascontiguousarray(values), usable, self._edges, radii, rows)
        return rows

    def center(self, chunk: Chunk, origins: Floats | None = None) -> Floats:
        """Measure a chunk's numbers from each site's medians, in place, and return those."""
        if origins is None:
            origins = np.zeros((len(self), chunk.z.shape[1]))
            by_site.find_origins(chunk.z, chunk.weights, self._edges, origins)
        by_site.subtract_origins(chunk.z, origins, self._edges, chunk.leverage)
        return origins

    def rmatvec(self, design: Design, chunk: Chunk, values: Floats) -> Floats:
        """Return designᵀ @ values, in a row for each site."""
        sums = np.zeros((len(self), len(design)))
        arrays = chunk.z, chunk.codes, design.starts, np.ascontiguousarray(values)
        by_site.add_transposed_by_site(*arrays, self._edges, sums)
        return sums

    def grams(self, columns: Floats, weights: Floats) -> Floats:
        grams = np.zeros((len(self), columns.shape[1], columns.shape[1]))
        by_site.add_gram_by_site(columns, weights, self._edges, grams)
        return grams


class SiteArrays:
    """Gathers named arrays, whose first axis is by site, over the chunks of a shard."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Any]] = {}

    def add(self, chunk: Chunk, **arrays: Any) -> None:
        for name, array in arrays.items():
            parts = self._parts.setdefault(name, [])
            parts.append(parts.pop() + array if parts and chunk.sites is None else array)

    def get(self, name: str) -> Any:
        return np.concatenate(self._parts[name]) if name in self._parts else None
