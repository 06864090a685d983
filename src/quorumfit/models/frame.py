"""Shared coordinates, free of units, in which every shard presents its rows to a model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Floats, Shard
from quorumfit.numerics.standardize import center_columns, gather_sides, standardize

#: A chunk of this many cells stays in the cache between the kernels that use it. With fewer, the
#: calls are so short that threads spend their time handing over the interpreter's lock.
CHUNK_CELLS = 900_000
#: A pass keeps about so many vectors beside a chunk's columns.
_VECTORS = 16
_NO_WEIGHTS = np.empty(0)


@dataclass(frozen=True)
class Chunk:
    """Standardised rows. An incomplete row has a weight of 0 and a leverage of NaN."""

    z: Floats  # (m, 1 + n_numbers), led by a column of ones
    codes: NDArray[np.int32]
    targets: Floats
    weights: Floats
    leverage: Floats  # squared distance of the numbers from their centre, in scales
    sites: NDArray[np.int32] | None = None
    offsets: Floats | None = None  # added to the linear predictor: the logarithms of exposures
    precisions: Floats | None = None  # by which each row's noise has a smaller variance
    whole_z: Floats | None = None  # if some columns of `z` are `centred`

    def centred(self, numbers: Sequence[int], middle: Floats) -> "Chunk":
        """Put some numbers at the `middle` in every row, so that no row is far out for them."""
        if not numbers:
            return self
        z, leverage, kept = np.empty(self.z.shape), self.leverage.copy(), np.ones(len(middle))
        kept[1 + np.array(numbers)] = 0
        center_columns(self.z, kept, middle, z, leverage)
        whole_z = self.z if self.whole_z is None else self.whole_z
        return replace(self, z=z, leverage=leverage, whole_z=whole_z)

    def take(self, rows: Any) -> "Chunk":
        parts = {name: cells for name, cells in vars(self).items() if cells is not None}
        if isinstance(rows, slice):
            return Chunk(**{name: cells[rows] for name, cells in parts.items()})
        rows = rows.nonzero()[0] if rows.dtype == bool else rows
        # For whole rows, `take` is several times as fast as indexing.
        return Chunk(**{name: cells.take(rows, axis=0) for name, cells in parts.items()})


@dataclass(frozen=True)
class Frame:
    """A robust centre and scale for each numeric column and each target."""

    center: Floats
    scale: Floats
    tied: Flags  # most rows share one value, as in a dummy
    target_center: Floats
    target_scale: Floats
    centered: bool = True  # False leaves the origin where it is, for fits without an intercept
    precision_unit: float = 0.0  # if positive, the weights are precisions, and this one counts as 1

    @classmethod
    @lru_cache(maxsize=4)
    def identity(cls, n_numbers: int, n_targets: int) -> "Frame":
        tied = np.zeros(n_numbers, dtype=bool)
        return cls(
            np.zeros(n_numbers), np.ones(n_numbers), tied, np.zeros(n_targets), np.ones(n_targets)
        )

    def with_raw_targets(self) -> "Frame":
        """Leave the targets as they are, as class labels must be."""
        zeros = np.zeros_like(self.target_center)
        return replace(self, target_center=zeros, target_scale=zeros + 1)

    @property
    def origin(self) -> Floats:
        return self.center * self.centered

    @property
    def target_origin(self) -> Floats:
        return self.target_center * self.centered

    @cached_property
    def _maps(self) -> tuple[tuple[Floats, Floats, Floats], tuple[Floats, Floats]]:
        """The kernels' arguments, for the numbers and for the targets."""
        origin, factor = self.origin, 1 / self.scale
        middle = (self.center - origin) * factor
        return (origin, factor, middle), (self.target_origin, 1 / self.target_scale)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def chunks(self, shard: Shard) -> Iterator[Chunk]:
        """Yield all of a shard's rows, in order. Each chunk's `z` overwrites the last one's.

        A bundle's chunks hold whole sites.
        """
        return self.split(shard.blocks(), by_site=True)

    def split(self, blocks: Iterable[Block], by_site: bool = False) -> Iterator[Chunk]:
        """Like `chunks`, for the rows of some blocks."""
        # Wide rows still come in hundreds, or BLAS has too little to work with.
        size = max(CHUNK_CELLS // (len(self.center) + _VECTORS), 256)
        room = np.empty((0, 0))  # The allocator would often map fresh pages for each chunk.
        for block in blocks:
            for rows in block.runs(size, by_site):
                if len(room) < len(rows):
                    room = np.empty((len(rows), 1 + len(self.center)))
                yield self.present(block, rows, room[: len(rows)])

    def present(self, block: Block, rows: NDArray[np.intp], z: Floats | None = None) -> Chunk:
        """Standardise some rows of a block, into `z` if it is given."""
        n_rows = len(rows)
        chunk = Chunk(
            z=np.empty((n_rows, 1 + len(self.center))) if z is None else z,
            codes=np.empty((n_rows, block.codes.shape[1]), np.int32),
            targets=np.empty((n_rows, block.targets.shape[1])),
            weights=np.empty(n_rows),
            leverage=np.empty(n_rows),
            sites=None if block.sites is None else block.sites[rows],
            offsets=None if block.exposures is None else log_exposures(block.exposures[rows]),
        )
        rows, (for_numbers, for_targets) = _frozen(rows), self._maps
        standardize(_frozen(block.numbers), rows, *for_numbers, chunk.z, chunk.leverage)
        if chunk.offsets is not None:
            is_missing = np.isnan(chunk.offsets)
            chunk.leverage[is_missing], chunk.offsets[is_missing] = np.nan, 0
        gather_sides(
            rows,
            _frozen(np.ascontiguousarray(block.codes)),
            _frozen(np.ascontiguousarray(block.targets)),
            _frozen(_NO_WEIGHTS if block.weights is None else block.weights),
            *for_targets,
            chunk.codes,
            chunk.targets,
            chunk.weights,
            chunk.leverage,
        )
        if self.precision_unit and block.weights is not None:
            counts = chunk.weights > 0
            precisions = np.where(counts, chunk.weights / self.precision_unit, 1)
            return replace(chunk, weights=counts.astype(np.float64), precisions=precisions)
        return chunk


def log_exposures(exposures: Floats) -> Floats:
    """Return NaN for an exposure that is not positive, which leaves its row incomplete."""
    is_usable = (exposures > 0) & (exposures < np.inf)
    return np.log(exposures, out=np.full(len(exposures), np.nan), where=is_usable)


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    """Numba compiles a kernel again for read-only arrays, so make them all so."""
    view = array.view()
    view.setflags(write=False)
    return view
