"""Any input as a stream of encoded rows, and a model's verdict on them."""

import warnings
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from quorumfit.contracts import Block, QuorumWarning
from quorumfit.data.encoding import as_table, check_weights, encode
from quorumfit.data.files import Files, as_files
from quorumfit.data.readers import ReadError
from quorumfit.data.schema import Column, Schema
from quorumfit.data.source import is_dask, is_files

_PIECE_CELLS = 2**21
_KINDS = {
    "RobustRegression": "regression",
    "RobustPCA": "pca",
    "RobustCovariance": "covariance",
    "RobustLogisticRegression": "logistic",
}


@dataclass(frozen=True)
class Run:
    """Consecutive rows of the input."""

    source: str  # the file's label; empty for data in memory
    first_row: int  # files count from 1, and data in memory from 0
    block: Block
    original: pa.Table | None = None


def kind_of(model: Any) -> str:
    """Return "regression", "pca", "covariance" or "logistic", for a fitted model."""
    for parent in type(model).__mro__:
        if parent.__name__ in _KINDS:
            model._require_fit()
            return _KINDS[parent.__name__]
    raise TypeError(f"This needs one of {', '.join(_KINDS)}, not a {type(model).__name__}.")


def on_blocks(model: Any) -> Any:
    """Return a twin of the model whose methods take an encoded `Block` as X, and ignore y."""
    twin = copy(model)
    twin._map_rows = lambda function, block, y=None: function(block)
    return twin


def outlier_scores(twin: Any, block: Block) -> Any:
    """Return one score a row, NaN if it is incomplete. A row with several tags gets its worst."""
    scores = twin.outlier_scores(*[block] * (2 if twin.schema_.targets else 1))
    scores = scores.max(axis=1) if scores.ndim == 2 else scores
    return scores if block.weights is None else np.where(np.isfinite(block.weights), scores, np.nan)


def roles(schema: Schema, X: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Return `Files` and column names, or else the features, targets and weights themselves.

    Without y, the targets are looked for under the names that they had in the fit.
    """
    if is_dask(X):
        raise TypeError("Pass files, an array or a DataFrame. For Dask input, compute a sample.")
    names = [column.name for column in schema.targets]
    if is_files(X):
        return as_files(X), (y or [str(name) for name in names]) if names else None, weights
    table = as_table(X)
    if isinstance(table, pd.DataFrame):
        if y is None and names and set(names) <= set(table.columns):
            y = table[names if len(names) > 1 else names[0]]
        y, weights = (table[role] if isinstance(role, str) else role for role in (y, weights))
    if names and y is None:
        raise ValueError("This model's outliers depend on the target. Pass y as well as X.")
    return table, y if names else None, weights


def runs(
    model: Any, X: Any, y: Any = None, weights: Any = None, original: bool = False
) -> Iterator[Run]:
    """Yield the rows in order, a bounded number at a time, but not files that the fit lost."""
    X, y, weights = roles(model.schema_, X, y, weights)
    if isinstance(X, Files):
        return _file_runs(model, X, y, weights, original)
    return _memory_runs(model.schema_, X, y, weights)


def lost_shards(model: Any) -> set[str]:
    """Return the labels of the shards that failed or were late."""
    shards = model.shards_
    return set(map(str, shards.index[shards.status.isin(["failed", "late"])]))


def _memory_runs(schema: Schema, table: Any, y: Any, weights: Any) -> Iterator[Run]:
    weights = check_weights(weights, len(table))
    if y is not None:
        y = y.to_pandas() if hasattr(y, "to_pandas") else y
        y = y if hasattr(y, "iloc") else np.asarray(y)
        if len(y) != len(table):
            raise ValueError(f"y has {len(y)} rows, but X has {len(table)}. Give one target a row.")
    size = max(_PIECE_CELLS // (len(schema.features) + 6), 1)
    for start in range(0, len(table), size):
        some = slice(start, start + size)
        parts = (a if a is None else getattr(a, "iloc", a)[some] for a in (table, y, weights))
        yield Run("", start, encode(schema, *parts))


def _file_runs(model: Any, files: Files, y: Any, weight: Any, original: bool) -> Iterator[Run]:
    schema, lost = model.schema_, lost_shards(model)
    if weight is not None:  # It is read as one more feature, and then taken off.
        schema = replace(schema, features=(*schema.features, Column(weight)))
    for path, label in zip(files.paths, files.labels, strict=True):
        if label in lost:
            continue
        try:
            for rows in files.read_rows(schema, y, original=original, paths=[path]):
                block = rows.block
                if weight is not None:
                    numbers, weights = block.numbers[:, :-1], block.numbers[:, -1].astype(float)
                    block = replace(block, numbers=numbers, weights=weights)
                if len(block.rows):
                    yield Run(label, rows.first_row, block, rows.original)
        except ReadError as error:
            if not any(name.startswith(f"{label}#") for name in lost):
                raise
            message = f"The rows after the damage were not examined. {error}"
            warnings.warn(message, QuorumWarning, stacklevel=2)
