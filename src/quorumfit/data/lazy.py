"""Lazy results on Dask collections."""

from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.task_spec import DataNode, Task, TaskRef
from numpy.typing import NDArray

from quorumfit.contracts import Block
from quorumfit.data.encoding import encode
from quorumfit.data.frames import as_table
from quorumfit.data.graphs import Graph, align, by_rows, partition_sizes
from quorumfit.data.pieces import applied
from quorumfit.data.schema import Schema


def map_lazily(
    function: Callable[[Block], NDArray[Any]], schema: Schema, X: Any, given: dict[str, Any]
) -> Any:
    """Return a Dask array with one result a row, partitioned as X is."""
    X = by_rows(X)
    beside = {role: align(cells, X, role) for role, cells in given.items() if cells is not None}
    graph = Graph.of({"X": X, **beside})
    if graph.placed and get_scheduler():  # Dask drops annotations when it optimises an array.
        graph = graph.persisted(None)
    trial = function(_one_row(schema, with_targets="y" in beside))
    # One shared task holds the model, which keeps the graph small.
    name = f"quorumfit-{uuid4().hex}"
    apply = DataNode(f"model-{name}", partial(_apply, function, schema, trial[:0]))
    tasks: dict[Any, Any] = {apply.key: apply}
    for at, keys in enumerate(zip(*graph.outputs.values(), strict=True)):
        key = (name, at, *[0] * (trial.ndim - 1))
        roles: dict[str, Any] = dict(zip(graph.outputs, map(TaskRef, keys), strict=True))
        tasks[key] = Task(key, call, apply.ref(), **roles)
    chunks = (partition_sizes(X), *zip(trial.shape[1:]))
    return da.Array(graph.layered(name, tasks), name, chunks, meta=trial[:0])


def _apply(
    function: Callable[[Block], NDArray[Any]],
    schema: Schema,
    empty: Any,
    X: Any,
    **beside: Any,
) -> Any:
    return applied(function, schema, encode(schema, as_table(X), **beside)) if X.shape[0] else empty


def _one_row(schema: Schema, with_targets: bool) -> Block:
    return Block(
        np.zeros((1, len(schema.design.numbers))),
        np.zeros((1, len(schema.design.categories)), np.int32),
        np.zeros((1, len(schema.design.targets) * with_targets)),
        None,
        np.arange(1),
        np.zeros(1, np.int32) if schema.site else None,
        np.ones(1) if schema.exposure else None,
    )
