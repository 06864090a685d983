"""The one door through which any kind of input becomes shards, or is mapped row by row."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Floats, Layout, Tally
from quorumfit.data.encoding import Request, check_weights, encode
from quorumfit.data.frames import as_table, is_dask, take_named
from quorumfit.data.memory import open_memory
from quorumfit.data.schema import ANY_OTHER, Schema


class Source(Protocol):
    """Input to a fit."""

    labels: list[Any]  # one a shard; final once the source is open
    in_memory: bool

    @property
    def notes(self) -> Sequence[str]:
        """What the user must be told about the input."""

    def open(self, panel: Any) -> tuple[Schema, Layout]:
        """Agree on the columns, and seat the shards on the panel."""

    def outlier_mask(self, tallies: Mapping[int, Tally]) -> Flags | None:
        """Put the shards' flags back in the input's order, if the data is in memory."""


def is_files(X: Any) -> bool:
    """Say whether X names files: a path, a list of paths, or `Files`."""
    first = X[0] if isinstance(X, list | tuple) and X else X
    return isinstance(first, str | os.PathLike) or hasattr(type(X), "read_rows")


def open_source(X: Any, request: Request) -> Source:
    """Return the source that suits X, or wait for one that the command line has begun to open."""
    if isinstance(X, Future):
        return X.result()
    if is_files(X):
        from quorumfit.data.file_source import open_files

        return open_files(X, request)
    if is_dask(X):
        from quorumfit.data.partitions import open_partitions

        return open_partitions(X, request)
    return open_memory(X, request)


def map_rows(
    function: Callable[[Block], NDArray[Any]],
    schema: Schema,
    X: Any,
    y: Any,
    owner: str,
    weights: Any = None,
) -> Any:
    """Apply a function that gives one result a row. `owner` names the model in errors."""
    if isinstance(X, Block):  # The plots and the report encode their rows once, targets included.
        return function(X)
    if is_files(X):
        from quorumfit.data.files import map_files

        return map_files(function, schema, X, y, weights)
    table: Any = X if is_dask(X) else as_table(X)
    if isinstance(y, str) or isinstance(weights, str):
        others, y, weights = take_named(table, y, weights)
        table = table if schema.named else others
    n_expected = len(schema.features)
    if not (schema.named and hasattr(table, "columns")) and table.shape[-1] != n_expected:
        raise ValueError(
            f"X has {table.shape[-1]} features, but {owner} is expecting {n_expected} features "
            "as input."
        )
    if is_dask(X):
        from quorumfit.data.lazy import map_lazily

        return map_lazily(function, schema, table, y, weights)
    return function(encode(schema, table, y, weights))


def rows_to_score(
    function: Callable[[Block], Floats], schema: Schema, X: Any, y: Any, owner: str, weights: Any
) -> tuple[Floats, Floats]:
    """Return a function's results as a matrix, and the weights, for the complete rows only.

    A class that the fit never saw gets the code after the last known one.
    """
    targets = [replace(c, levels=(*c.levels, ANY_OTHER)) if c.levels else c for c in schema.targets]
    schema = replace(schema, targets=tuple(targets))
    # Weights that lie with the rows are read with them, since a shuffle may not repeat its order.
    beside = weights if isinstance(weights, str) or is_dask(weights) else None
    table = np.asarray(map_rows(partial(_with_weights, function), schema, X, y, owner, beside))
    if weights is not beside:
        table[:, -1] = check_weights(weights, len(table))
    table = table[np.isfinite(table).all(axis=1)]
    if not len(table):
        raise ValueError("No row can be scored: each has a missing or infinite value.")
    return table[:, :-1], table[:, -1]


def _with_weights(function: Callable[[Block], Floats], block: Block) -> Floats:
    weights = np.ones(len(block.rows)) if block.weights is None else block.weights[block.rows]
    return np.column_stack([function(block), weights])
