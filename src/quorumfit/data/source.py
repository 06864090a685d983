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
from quorumfit.data.bundles import Bundles
from quorumfit.data.encoding import Request, check_weights, encode
from quorumfit.data.formula.binding import Formula
from quorumfit.data.frames import as_table, is_dask, take_named, with_names
from quorumfit.data.memory import open_memory
from quorumfit.data.pieces import applied
from quorumfit.data.schema import ANY_OTHER, Schema


class Source(Protocol):
    """Input to a fit."""

    labels: list[Any]  # one a shard as the user knows them; final once the source is open
    site_name: Any  # of the column that named them, if one did
    bundles: Bundles | None  # in which those are seated, if not one by one
    in_memory: bool
    formula: Formula | None  # the request's, bound to the columns once the source is open

    @property
    def notes(self) -> Sequence[str]:
        """What the user must be told about the input."""

    def open(self, panel: Any) -> tuple[Schema, Layout]:
        """Agree on the columns, and seat the shards on the panel."""

    def convert(self, panel: Any, function: Callable[[Block], Block], n_columns: int) -> None:
        """From now on, pass all rows through a function that gives them so many numbers."""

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
    **beside: Any,
) -> Any:
    """Apply a function that gives one result a row. `owner` names the model in errors.

    `beside` are any `sample_weight`, `shards` and `exposure`: values, or names of columns.
    """
    if isinstance(X, Block):  # The plots and the report encode their rows once, targets included.
        return applied(function, schema, X)
    if is_files(X):
        from quorumfit.data.files import map_files

        return map_files(function, schema, X, y, **beside)
    table: Any = X if is_dask(X) else as_table(X)
    if (
        schema.expansion
        and isinstance(table, np.ndarray)
        and table.shape[1] == schema.expansion.n_unnamed
    ):
        table = with_names(table)
    roles = {"y": y, **beside}
    others, *values = take_named(table, *roles.values())
    table, roles = table if schema.named else others, dict(zip(roles, values, strict=True))
    n_expected = schema.n_inputs
    if not (schema.named and hasattr(table, "columns")) and table.shape[-1] != n_expected:
        raise ValueError(
            f"X has {table.shape[-1]} features, but {owner} is expecting {n_expected} features "
            "as input."
        )
    if is_dask(X):
        from quorumfit.data.lazy import map_lazily

        return map_lazily(function, schema, table, roles)
    return applied(function, schema, encode(schema, table, **roles))


def rows_to_score(
    function: Callable[[Block], Floats],
    schema: Schema,
    X: Any,
    y: Any,
    owner: str,
    weights: Any,
    **others: Any,
) -> tuple[Floats, Floats]:
    """Return a function's results as a matrix, and the weights, for the complete rows only.

    A class that the fit never saw gets the code after the last known one.
    """
    targets = [replace(c, levels=(*c.levels, ANY_OTHER)) if c.levels else c for c in schema.targets]
    schema = replace(schema, targets=tuple(targets))
    # Weights that lie with the rows are read with them, since a shuffle may not repeat its order.
    beside = weights if isinstance(weights, str) or is_dask(weights) else None
    function = partial(_with_weights, function)
    table = np.asarray(map_rows(function, schema, X, y, owner, sample_weight=beside, **others))
    if weights is not beside:
        table[:, -1] = check_weights(weights, len(table))
    table = table[np.isfinite(table).all(axis=1)]
    if not len(table):
        raise ValueError("No row can be scored: each has a missing or infinite value.")
    return table[:, :-1], table[:, -1]


def _with_weights(function: Callable[[Block], Floats], block: Block) -> Floats:
    weights = np.ones(len(block.rows)) if block.weights is None else block.weights[block.rows]
    return np.column_stack([function(block), weights])
