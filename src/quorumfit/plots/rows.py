"""Any input as a stream of encoded rows, and a model's verdict on them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from quorumfit.contracts import Block, Floats, QuorumWarning
from quorumfit.data.encoding import check_weights, encode
from quorumfit.data.files import Files, as_files, column_names
from quorumfit.data.frames import as_table, to_pandas
from quorumfit.data.readers import ReadError
from quorumfit.data.roles import values_of
from quorumfit.data.schema import ANY_OTHER, Column, Schema
from quorumfit.data.source import is_dask, is_files
from quorumfit.estimators.summary import rejected_whole
from quorumfit.kinds import Kind

_PIECE_CELLS = 2**21


@dataclass(frozen=True)
class Run:
    """Consecutive rows of the input."""

    source: str  # the file's label; empty for data in memory
    first_row: int  # files count from 1, and data in memory from 0
    block: Block
    original: pa.Table | None = None
    rejected: Any = False  # whether each row is known to be of a shard that was rejected whole


def outlier_scores(kind: Kind, block: Block) -> Floats:
    """Return one score a row, as the fit judged it; NaN if the row or its weight is missing."""
    scores = kind.outlier_scores(block)
    return scores if block.weights is None else np.where(np.isfinite(block.weights), scores, np.nan)


def roles(schema: Schema, X: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Return `Files` and column names, or else the features, targets and weights themselves.

    Without y, the targets are looked for under the names that they had in the fit.
    """
    if is_dask(X):
        raise TypeError("Pass files, an array or a DataFrame. For Dask input, compute a sample.")
    names = [column.name for column in schema.targets]
    if is_files(X):
        targets = column_names(y, "y") or [str(name) for name in names]
        return as_files(X), targets if names else None, weights
    table: Any = as_table(X)
    if y is None and schema.named and names and set(names) <= set(getattr(table, "columns", ())):
        y = table[names if len(names) > 1 else names[0]]
    if names and y is None:
        raise ValueError("This model's outliers depend on the target. Pass y as well as X.")
    return table, values_of(y, table) if names else None, values_of(weights, table)


def runs(
    model: Any,
    X: Any,
    y: Any = None,
    weights: Any = None,
    shards: Any = None,
    original: bool = False,
) -> Iterator[Run]:
    """Yield the rows in order, a bounded number at a time, but not files that the fit lost."""
    X, y, weights = roles(model.schema_, X, y, weights)
    if isinstance(X, Files):
        return _file_runs(model, X, y, weights, shards or X.shard_by, original)
    return _memory_runs(model, X, y, weights, values_of(shards, X))


def lost_shards(model: Any) -> set[str]:
    """Return the labels of the shards that failed or were late."""
    shards = model.shards_
    return set(map(str, shards.index[shards.status.isin(["failed", "late"])]))


def _rejected_shards(model: Any) -> pd.Index:
    shards = model.shards_
    return shards.index[rejected_whole(shards)]


def _memory_runs(model: Any, table: Any, y: Any, weights: Any, shards: Any) -> Iterator[Run]:
    schema, weights = model.schema_, check_weights(weights, len(table))
    y, shards = _sliceable(y, "y", len(table)), _sliceable(shards, "shards", len(table))
    size, rejected = max(_PIECE_CELLS // (len(schema.features) + 6), 1), _rejected_shards(model)
    for start in range(0, len(table), size):
        some = slice(start, start + size)
        *parts, labels = (
            cells if cells is None else getattr(cells, "iloc", cells)[some]
            for cells in (table, y, weights, shards)
        )
        flags = labels is not None and pd.Index(labels, tupleize_cols=False).isin(rejected)
        yield Run("", start, encode(schema, *parts), rejected=flags)


def _sliceable(cells: Any, name: str, n_rows: int) -> Any:
    if cells is None:
        return None
    cells = to_pandas(cells)
    if len(cells) != n_rows:
        raise ValueError(f"{name} has {len(cells):,} rows, but X has {n_rows:,}. Give one a row.")
    return cells if hasattr(cells, "iloc") else np.asarray(cells)


def _file_runs(
    model: Any, files: Files, y: Any, weight: Any, group: Any, original: bool
) -> Iterator[Run]:
    lost, rejected = lost_shards(model), _rejected_shards(model)
    rejected_files = () if group else rejected
    group = group if len(rejected) else None
    # The weights and the shards are read as further features, and then taken off.
    extras = [Column(weight)] * bool(weight)
    extras += [Column(group, "category", (*rejected, ANY_OTHER))] * bool(group)
    schema = replace(model.schema_, features=(*model.schema_.features, *extras))
    for path, label in zip(files.paths, files.labels, strict=True):
        if label in lost:
            continue
        try:
            for rows in files.read_rows(schema, y, original=original, paths=[path]):
                block = rows.block
                flags: Any = label in rejected_files
                if weight:
                    block = replace(
                        block,
                        numbers=block.numbers[:, :-1],
                        weights=block.numbers[:, -1].astype(np.float64),
                    )
                if group:
                    flags = np.isin(block.codes[:, -1], range(len(rejected)))
                    block = replace(block, codes=block.codes[:, :-1])
                if len(block.rows):
                    yield Run(label, rows.first_row, block, rows.original, flags)
        except ReadError as error:
            if not any(name.startswith(f"{label}#") for name in lost):
                raise
            message = f"The rows after the damage were not examined. {error}"
            warnings.warn(message, QuorumWarning, stacklevel=2)
