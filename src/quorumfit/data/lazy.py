"""Dask collections lined up by rows, and lazy results on them."""

import sys
from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef
from numpy.typing import NDArray

from quorumfit.contracts import Block
from quorumfit.data.encoding import encode
from quorumfit.data.frames import as_table
from quorumfit.data.schema import Schema
from quorumfit.data.source import is_dask


def map_lazily(function: Callable[[Block], NDArray[Any]], schema: Schema, X: Any, y: Any) -> Any:
    """Return a Dask array with one result a row, partitioned as X is."""
    X = by_rows(X)
    pieces = [pieces_of(X)] if y is None else [pieces_of(X), pieces_of(align(y, X, "y"))]
    sizes = X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(pieces[0])
    trial = function(_one_row(schema, with_targets=y is not None))
    # One shared task holds the model, which keeps the graph small.
    name = f"quorumfit-{uuid4().hex}"
    apply = DataNode(f"model-{name}", partial(_apply, function, schema, trial[:0]))
    tasks: dict[Any, Any] = {apply.key: apply}
    for at, given in enumerate(zip(*pieces, strict=True)):
        key = (name, at, *[0] * (trial.ndim - 1))
        tasks[key] = Task(key, call, apply.ref(), *(TaskRef(piece.key) for piece in given))
    graph = {key: task for some in pieces for key, task in some[0].__dask_graph__().items()}
    # An optimised graph names its futures without holding them, and the cluster would drop them.
    graph |= {future.key: future for future in futures_of(X, y)}
    return da.Array(graph | tasks, name, (tuple(sizes), *zip(trial.shape[1:])), meta=trial[:0])


def _apply(
    function: Callable[[Block], NDArray[Any]], schema: Schema, empty: Any, X: Any, y: Any = None
) -> Any:
    return function(encode(schema, as_table(X), y)) if len(X) else empty


def _one_row(schema: Schema, with_targets: bool) -> Block:
    return Block(
        np.zeros((1, len(schema.numbers))),
        np.zeros((1, len(schema.categories)), np.int32),
        np.zeros((1, len(schema.targets) * with_targets)),
        None,
        np.arange(1),
    )


def by_rows(X: Any) -> Any:
    """Return X with whole rows in each partition."""
    if getattr(X, "ndim", None) != 2:
        raise ValueError("X must be a Dask DataFrame or a two-dimensional Dask array.")
    return X.rechunk({1: -1}) if isinstance(X, da.Array) and X.numblocks[1] > 1 else X


def align(cells: Any, X: Any, role: str) -> Any:
    """Partition a column as X is."""
    sizes = X.chunks[0] if isinstance(X, da.Array) else (np.nan,) * X.npartitions
    if not is_dask(cells):
        cells = da.from_array(np.asarray(cells), chunks=-1, name=False)
    if isinstance(cells, da.Array):
        if not np.isnan([*sizes, cells.shape[0]]).any():
            if cells.shape[0] != sum(sizes):
                raise ValueError(f"{role} has shape {cells.shape}, but X has {sum(sizes)} rows.")
            cells = cells.rechunk({0: sizes})
        cells = by_rows(cells) if cells.ndim == 2 else cells
    if cells.npartitions != len(sizes):
        raise ValueError(
            f"X has {len(sizes)} partitions but {role} has {cells.npartitions}. Partition them "
            f"alike, or make {role} a column of X and pass its name."
        )
    return cells


def pieces_of(collection: Any) -> list[Any]:
    """Return one delayed object a partition. They share one graph."""
    delayed = collection.to_delayed()
    return delayed if isinstance(delayed, list) else delayed.ravel().tolist()


def futures_of(*collections: Any) -> list[Any]:
    """Return the futures that these are made from, if there is a cluster at all."""
    distributed = sys.modules.get("distributed")
    return distributed.futures_of(list(filter(is_dask, collections))) if distributed else []
