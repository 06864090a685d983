"""A table in this process's memory, as shards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Layout, Panel, Tally
from quorumfit.data.encoding import Request, heaviest, layout_of, learn
from quorumfit.data.frames import as_table, take_named, to_pandas
from quorumfit.data.sampling import auto_shard_count, deal, sample_positions
from quorumfit.data.schema import Schema


class MemoryShard:
    """Some rows of a block. It shares the block's arrays, and pickles only its own rows."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._samples: dict[tuple[int, int], Block] = {}

    def blocks(self) -> Iterator[Block]:
        yield self._block

    def sample(self, size: int, seed: int) -> Block:
        if size >= len(self._block.rows):
            return self._block
        if (size, seed) not in self._samples:
            rows = self._block.rows
            chosen = rows[sample_positions(len(rows), size, seed)]
            self._samples[size, seed] = replace(self._block, rows=chosen)
        return self._samples[size, seed]

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryShard, (compact(self._block),)


def compact(block: Block) -> Block:
    """Copy a block's own rows out of the arrays that it shares."""
    rows = block.rows
    weights = None if block.weights is None else block.weights[rows]
    return Block(
        block.numbers[rows], block.codes[rows], block.targets[rows], weights, np.arange(len(rows))
    )


class MemorySource:
    """An array or DataFrame, divided by the user's labels or else by dealing."""

    in_memory = True

    def __init__(
        self, schema: Schema, block: Block, notes: Sequence[str], labels: Any, request: Request
    ) -> None:
        self._schema, self._block, self.notes = schema, block, notes
        n_rows, n_shards = len(block.rows), request.n_shards
        if labels is not None:
            self.labels, self._rows = _group(to_pandas(labels), n_rows)
            return
        n_terms = sum(len(column.levels) or 1 for column in self._schema.features)
        count = auto_shard_count(n_rows, n_terms) if n_shards == "auto" else int(n_shards)
        self._rows = deal(n_rows, min(count, n_rows), request.seed)
        self.labels = list(range(len(self._rows)))

    def open(self, panel: Panel) -> tuple[Schema, Layout]:
        block = self._block
        shards = [MemoryShard(replace(block, rows=rows)) for rows in self._rows]
        panel.seat(dict(enumerate(shards)), dict(enumerate(map(len, self._rows))))
        layout = layout_of(self._schema, block.numbers.dtype == np.float32, heaviest(block.weights))
        return self._schema, layout

    def outlier_mask(self, tallies: Mapping[int, Tally]) -> Flags:
        mask = np.zeros(len(self._block.rows), dtype=bool)
        for shard, tally in tallies.items():
            if tally.mask is not None:
                rows = self._rows[shard]
                flags = np.unpackbits(tally.mask, count=len(rows)).view(bool)
                mask[rows[np.flatnonzero(flags)]] = True
        return mask


def open_memory(X: Any, request: Request) -> MemorySource:
    """Encode an array or a DataFrame."""
    roles = request.y, request.weights, request.labels
    table, y, weights, labels = take_named(as_table(X), *roles)
    return MemorySource(*learn(table, y, weights, request.targets), labels, request)


def _group(labels: Any, n_rows: int) -> tuple[list[Any], list[NDArray[np.intp]]]:
    if np.shape(labels) != (n_rows,):
        raise ValueError(
            f"shards has shape {np.shape(labels)}, but X has {n_rows} rows. Give one label a row, "
            "or use n_shards to say only how many there are."
        )
    codes, names = pd.factorize(pd.Series(labels, copy=False), sort=True)
    if codes.min() < 0:
        raise ValueError(
            f"shards has no label in row {int(codes.argmin())}. Name the shard of every row."
        )
    # NumPy sorts integers of up to 16 bits in linear time.
    order = np.argsort(codes.astype(np.min_scalar_type(len(names))), kind="stable")
    return names.tolist(), np.split(order, np.bincount(codes).cumsum()[:-1])
