"""A table in this process's memory, as shards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Layout, Panel, Shard, Tally
from quorumfit.data.bundles import Bundles, order_by_site, sample_by_site
from quorumfit.data.encoding import Request, heaviest, layout_of, learn, shard_labels
from quorumfit.data.formula.binding import Formula
from quorumfit.data.frames import as_table, is_named, take_named, with_names
from quorumfit.data.kinds import stored_column
from quorumfit.data.pieces import ConvertedShard, compact
from quorumfit.data.sampling import auto_shard_count, deal, sample_positions
from quorumfit.data.schema import Schema
from quorumfit.data.sparse import SparseRows, densified

#: A formula's columns are kept between rounds if they take 400 MB at most.
_MOST_KEPT_CELLS = 50 * 2**20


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
            rows, sites = self._block.rows, self._block.sites
            if sites is None:
                chosen = sample_positions(len(rows), size, seed)
            else:
                chosen = sample_by_site(sites[rows], size, seed)
            self._samples[size, seed] = replace(self._block, rows=rows[chosen])
        return self._samples[size, seed]

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryShard, (compact(self._block),)


class MemorySource:
    """An array or DataFrame, divided by the user's labels or else by dealing."""

    in_memory = True
    site_name: Any = None
    formula: Formula | None = None

    def __init__(
        self, schema: Schema, block: Block, notes: Sequence[str], labels: Any, request: Request
    ) -> None:
        self._schema, self._block, self.notes = schema, block, notes
        n_rows, n_shards = len(block.rows), request.n_shards
        self.bundles: Bundles | None = None
        self._is_dealt = labels is None
        if labels is None:
            count = (
                auto_shard_count(n_rows, schema.n_terms) if n_shards == "auto" else int(n_shards)
            )
            self._rows = deal(n_rows, min(count, n_rows), request.seed)
            self.labels = list(range(len(self._rows)))
            return
        self.labels, sites = _sites(shard_labels(labels, n_rows))
        counts = np.bincount(sites)
        ends = counts.cumsum()
        self.bundles = Bundles.of(self.labels, counts, schema.n_terms, request.bundling)
        if self.bundles:
            self._block = replace(block, sites=sites)
            ends = ends[np.array(self.bundles.edges[1:]) - 1]
        self._rows = np.split(order_by_site(sites), ends[:-1])

    def open(self, panel: Panel) -> tuple[Schema, Layout]:
        block = self._block
        layout = layout_of(self._schema, block.numbers.dtype == np.float32, heaviest(block.weights))
        if self.bundles:
            panel.relabel(self.bundles.named(self.labels), {})
            layout = replace(layout, bundles=self.bundles.edges)
        self._seat(panel, block, _as_shard)
        return self._schema, replace(layout, is_dealt=self._is_dealt)

    def convert(self, panel: Panel, function: Callable[[Block], Block], n_columns: int) -> None:
        """Convert once if the result is small enough to keep, or else in every round."""
        block = self._block
        if len(block.rows) * n_columns <= max(_MOST_KEPT_CELLS, 2 * block.numbers.size):
            self._seat(panel, function(block), MemoryShard)
        else:
            self._seat(panel, block, lambda b: ConvertedShard(MemoryShard(b), function, n_columns))

    def _seat(self, panel: Panel, block: Block, as_shard: Callable[[Block], Shard]) -> None:
        blocks = [replace(block, rows=rows) for rows in self._rows]
        if self.bundles:
            pairs = zip(blocks, np.diff(self.bundles.edges), strict=True)
            blocks = [one if n_sites > 1 else replace(one, sites=None) for one, n_sites in pairs]
        panel.seat(dict(enumerate(map(as_shard, blocks))), dict(enumerate(map(len, self._rows))))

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
    roles = request.y, request.weights, request.labels, request.exposure
    whole, formula = as_table(X), request.formula
    if formula and not is_named(getattr(whole, "columns", pd.Index([0]))):
        whole, formula = with_names(whole), replace(formula, n_unnamed=whole.shape[1])
    table, y, weights, labels, exposure = take_named(whole, *roles)
    if formula:
        formula, table = formula_features(formula, whole, table.columns.tolist())
    source = MemorySource(*learn(table, y, weights, request.targets, exposure), labels, request)
    source.formula = formula
    source.site_name = labels.name if isinstance(request.labels, str) else None
    return source


def formula_features(
    formula: Formula, table: pd.DataFrame, free: Sequence[str]
) -> tuple[Formula, Any]:
    """Return the bound formula, and its features. A dot means the `free` columns."""
    dtypes = dict(zip(table.columns.tolist(), table.dtypes.tolist(), strict=True))
    formula, columns = formula.bound([*dtypes], free, lambda n: stored_column(n, dtypes[n]))
    table = table[[column.name for column in columns]]
    for at, column in enumerate(columns):
        is_declared = isinstance(dtypes[column.name], pd.CategoricalDtype)
        if column.is_to_be_levels or (column.kind == "category" and not is_declared):
            table.isetitem(at, table.iloc[:, at].astype("category"))
    return formula, table


def _as_shard(block: Block) -> Shard:
    if isinstance(block.numbers, SparseRows):
        return ConvertedShard(MemoryShard(compact(block)), densified, block.numbers.shape[1])
    return MemoryShard(block)


def _sites(labels: pd.Series) -> tuple[list[Any], NDArray[np.int32]]:
    codes, names = pd.factorize(labels, sort=True)
    if codes.min() < 0:
        raise ValueError(
            f"shards has no label in row {int(codes.argmin())}. Name the shard of every row."
        )
    return names.tolist(), codes.astype(np.int32)
