"""The one door through which any kind of input becomes shards, or is mapped row by row."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Layout, Tally
from quorumfit.data.encoding import Request, encode
from quorumfit.data.frames import as_table, take_named
from quorumfit.data.memory import open_memory
from quorumfit.data.schema import Schema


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


def is_dask(X: Any) -> bool:
    """Say whether X is a Dask collection, without importing Dask."""
    return hasattr(type(X), "__dask_graph__")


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
    function: Callable[[Block], NDArray[Any]], schema: Schema, X: Any, y: Any, owner: str
) -> Any:
    """Apply a function that gives one result a row. `owner` names the model in errors."""
    if isinstance(X, Block):  # The plots and the report encode their rows once, targets included.
        return function(X)
    if is_files(X):
        from quorumfit.data.files import map_files

        return map_files(function, schema, X, y)
    table: Any = X if is_dask(X) else as_table(X)
    if isinstance(y, str):
        others, y = take_named(table, y)
        table = table if schema.named else others
    n_expected = len(schema.features)
    if not (schema.named and hasattr(table, "columns")) and table.shape[-1] != n_expected:
        raise ValueError(
            f"X has {table.shape[-1]} features, but {owner} is expecting {n_expected} features "
            "as input."
        )
    if is_dask(X):
        from quorumfit.data.lazy import map_lazily

        return map_lazily(function, schema, table, y)
    return function(encode(schema, table, y))
