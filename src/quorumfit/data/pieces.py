"""Rows that grow when a model reads them, and so are converted a piece at a time."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Block, Shard
from quorumfit.data.schema import Schema
from quorumfit.data.sparse import SparseRows, densified, rows_a_piece


def compact(block: Block) -> Block:
    """Copy a block's own rows out of the arrays that it shares."""
    return _selected(block, block.rows, len(block.rows))


def pieces(block: Block, n_columns: int, by_site: bool = False) -> Iterator[Block]:
    """Yield a block's rows, few enough at a time to have so many columns. None is no piece."""
    for rows in block.runs(rows_a_piece(n_columns), by_site):
        is_slice = (np.diff(rows) == 1).all()
        yield _selected(block, slice(rows[0], rows[-1] + 1) if is_slice else rows, len(rows))


def _selected(block: Block, rows: Any, n_rows: int) -> Block:
    cells: Any = {
        name: own if own is None else own[rows]
        for name, own in vars(block).items()
        if name != "rows"
    }
    return Block(**cells, rows=np.arange(n_rows))


@dataclass(frozen=True)
class ConvertedShard:
    """A shard whose rows pass through a function, which gives them `n_columns` dense numbers.

    `keep(key, make)` returns a converted block from a cache, or else makes it.
    """

    shard: Shard
    convert: Callable[[Block], Block]
    n_columns: int
    keep: Callable[[Hashable, Callable[[], Block]], Block] | None = None
    _samples: dict[Hashable, Block] = field(default_factory=dict)

    def blocks(self) -> Iterator[Block]:
        parts = (p for b in self.shard.blocks() for p in pieces(b, self.n_columns, by_site=True))
        start = 0
        for piece in parts:
            key, start = ("rows", start, len(piece.rows)), start + len(piece.rows)
            yield self.keep(key, partial(self.convert, piece)) if self.keep else self.convert(piece)

    def sample(self, size: int, seed: int) -> Block:
        def draw() -> Block:
            return self.convert(compact(self.shard.sample(size, seed)))

        if self.keep:
            return self.keep((size, seed), draw)
        block = self._samples.get((size, seed)) or draw()
        if len(block.rows) <= rows_a_piece(self.n_columns):  # Or all of them could be the whole.
            self._samples[size, seed] = block
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedShard, (self.shard, self.convert, self.n_columns)


def applied(function: Callable[[Block], NDArray[Any]], schema: Schema, block: Block) -> Any:
    """Apply a function that gives one result a row, to the rows as the model sees them."""
    if not (schema.expansion or isinstance(block.numbers, SparseRows)):
        return function(block)
    convert = schema.expansion or densified
    parts = [function(convert(piece)) for piece in pieces(block, len(schema.design.features))]
    return np.concatenate(parts) if parts else function(convert(compact(block)))
