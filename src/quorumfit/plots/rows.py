"""Any input as a stream of encoded rows, and a model's verdict on them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from quorumfit.contracts import Block, Flags, Floats, Ints, QuorumWarning
from quorumfit.data.encoding import check_weights, encode
from quorumfit.data.files import Files, as_files, column_names
from quorumfit.data.frames import as_table, to_pandas
from quorumfit.data.readers import ReadError
from quorumfit.data.roles import values_of
from quorumfit.data.schema import ANY_OTHER, Column, Schema
from quorumfit.data.source import is_dask, is_files
from quorumfit.data.sparse import densified
from quorumfit.estimators.summary import rejected_whole
from quorumfit.kinds import Kind

_PIECE_CELLS = 2**21
#: In place of a shard's position. As an index it is the last, after all those of the fit.
UNKNOWN = -1


@dataclass(frozen=True)
class Run:
    """Consecutive rows of the input."""

    source: str  # the file's label; empty for data in memory
    first_row: int  # files count from 1, and data in memory from 0
    block: Block
    original: pa.Table | None = None
    shards: Any = UNKNOWN  # each row's position in `shards_`, or one for all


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
    exposure: Any = None,
) -> Iterator[Run]:
    """Yield the rows in order, a bounded number at a time, but not files that the fit lost."""
    X, y, weights = roles(model.schema_, X, y, weights)
    shards, exposure = beside(model.schema_, X, shards, exposure)
    if isinstance(X, Files):
        return _file_runs(model, X, y, weights, shards, original, exposure)
    return _memory_runs(model, X, y, weights, shards, exposure)


def beside(schema: Schema, X: Any, shards: Any, exposure: Any) -> tuple[Any, Any]:
    """Like `roles`, for the shards and the exposures. By default they are those of the fit."""
    in_files = isinstance(X, Files)
    if shards is None:
        shards = (X.shard_by if in_files else None) or (schema.site and schema.site.name)
    if exposure is None and schema.exposure:
        exposure = schema.exposure.name
    for name, given, column in (
        ("shards", shards, schema.site),
        ("exposure", exposure, schema.exposure),
    ):
        if column and given is None and not (in_files and name == "shards"):
            raise ValueError(
                f"This model's outliers depend on the {name} of its fit. Pass {name}=."
            )
    return (shards, exposure) if in_files else (values_of(shards, X), values_of(exposure, X))


def lost_shards(model: Any) -> set[str]:
    """Return the labels of the shards that failed or were late."""
    shards = model.shards_
    return set(map(str, shards.index[shards.status.isin(["failed", "late"])]))


def in_rejected_shards(model: Any) -> Flags:
    """Flag the shards that were rejected whole, with a last place for an unknown shard."""
    return np.append(rejected_whole(model.shards_), False)


def _memory_runs(
    model: Any, table: Any, y: Any, weights: Any, shards: Any, exposure: Any
) -> Iterator[Run]:
    schema, weights = model.schema_, check_weights(weights, len(table))
    y, shards = _sliceable(y, "y", len(table)), _sliceable(shards, "shards", len(table))
    exposure = _sliceable(exposure, "exposure", len(table))
    size, known = max(_PIECE_CELLS // (len(schema.features) + 6), 1), model.shards_.index
    for start in range(0, len(table), size):
        some = slice(start, start + size)
        parts = [
            cells if cells is None else getattr(cells, "iloc", cells)[some]
            for cells in (table, y, weights, shards, exposure)
        ]
        labels = parts[3]
        found = (
            UNKNOWN if labels is None else known.get_indexer(pd.Index(labels, tupleize_cols=False))
        )
        yield Run("", start, densified(encode(schema, *parts)), shards=found)


def _sliceable(cells: Any, name: str, n_rows: int) -> Any:
    if cells is None:
        return None
    cells = to_pandas(cells)
    if len(cells) != n_rows:
        raise ValueError(f"{name} has {len(cells):,} rows, but X has {n_rows:,}. Give one a row.")
    return cells if hasattr(cells, "iloc") else np.asarray(cells)


def _file_runs(
    model: Any, files: Files, y: Any, weight: Any, group: Any, original: bool, exposure: Any
) -> Iterator[Run]:
    lost, known = lost_shards(model), model.shards_.index
    # The weights and the shards are read as further features, and then taken off.
    extras = [Column(weight)] * bool(weight)
    extras += [Column(group, "category", (*known, ANY_OTHER))] * bool(group)
    schema = replace(model.schema_, features=(*model.schema_.features, *extras))
    for path, label in zip(files.paths, files.labels, strict=True):
        if label in lost:
            continue
        try:
            for rows in files.read_rows(
                schema, y, original=original, paths=[path], shards=group, exposure=exposure
            ):
                block = rows.block
                if weight:
                    block = replace(
                        block,
                        numbers=block.numbers[:, :-1],
                        weights=block.numbers[:, -1].astype(np.float64),
                    )
                if group:
                    shards = np.where(block.codes[:, -1] < len(known), block.codes[:, -1], UNKNOWN)
                    block = replace(block, codes=block.codes[:, :-1])
                else:
                    shards = _shards_in_file(model, known, label, rows.first_row - 1 + block.rows)
                if len(block.rows):
                    yield Run(label, rows.first_row, block, rows.original, shards)
        except ReadError as error:
            if not any(name.startswith(f"{label}#") for name in lost):
                raise
            message = f"The rows after the damage were not examined. {error}"
            warnings.warn(message, QuorumWarning, stacklevel=2)


def _shards_in_file(model: Any, known: pd.Index, label: str, rows: Ints) -> Any:
    """A file is one shard or, if it was alone and large, several that follow one another."""
    if label in known:
        return known.get_loc(label)
    if known[0] != f"{label}#1" or lost_shards(model):
        return UNKNOWN
    ends = (model.shards_.rows + model.shards_.missing).cumsum().to_numpy()
    return np.where(rows < ends[-1], np.searchsorted(ends, rows, side="right"), UNKNOWN)
