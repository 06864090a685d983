"""The one door through which any kind of input becomes shards, or is mapped row by row."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Layout, Panel, Tally
from quorumfit.data.encoding import TargetKind, as_table, encode
from quorumfit.data.memory import MemorySource
from quorumfit.data.schema import Schema


class Source(Protocol):
    """Input to a fit."""

    labels: list[Any]  # one a shard
    in_memory: bool

    def open(self, panel: Panel) -> tuple[Schema, Layout]:
        """Agree on the columns, and seat the shards on the panel."""

    def outlier_mask(self, tallies: Mapping[int, Tally]) -> Flags:
        """Put the shards' flags back in the input's order. Only for data in memory."""


def open_source(
    X: Any, y: Any, weights: Any, labels: Any, *, targets: TargetKind, n_shards: Any, seed: int
) -> Source:
    """Return the source that suits X."""
    return MemorySource(X, y, weights, labels, targets=targets, n_shards=n_shards, seed=seed)


def map_rows(
    function: Callable[[Block], NDArray[Any]], schema: Schema, X: Any, y: Any, owner: str
) -> Any:
    """Apply a function that gives one result a row. `owner` names the model in errors."""
    table = as_table(X)
    n_expected = len(schema.features)
    if table.shape[1] != n_expected and not (schema.named and hasattr(table, "columns")):
        raise ValueError(
            f"X has {table.shape[1]} features, but {owner} is expecting {n_expected} features "
            "as input."
        )
    return function(encode(schema, table, y))
