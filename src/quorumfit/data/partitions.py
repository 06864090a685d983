"""Dask arrays and DataFrames as shards."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.local import get_sync
from numpy.typing import NDArray

from quorumfit.data.batches import Batch, Coded, Plan, side_by_side
from quorumfit.data.encoding import Request
from quorumfit.data.frames import (
    as_table,
    column_labels,
    is_dask,
    is_named,
    names_in,
    to_pandas,
    with_names,
)
from quorumfit.data.graphs import Graph, align, by_rows, partition_sizes
from quorumfit.data.kinds import stored_column
from quorumfit.data.names import find_name
from quorumfit.data.schema import Column
from quorumfit.data.series import as_numbers
from quorumfit.data.sparse import SparseRows
from quorumfit.data.spread import SpreadSource
from quorumfit.data.strays import StraysByColumn

#: More partitions than this are grouped, unless they are known to be large.
_MANY_PARTITIONS = 256
_LARGE_BYTES = 2**27
#: Partitions that share most of their tasks cannot be made one by one.
_MOST_REPETITION = 3


class Partition:
    """One partition of X and of the columns given beside it, with the tasks that make them."""

    is_costly = False

    def __init__(
        self, at: int, tasks: dict[Any, Any], outputs: dict[str, Any], inputs: set[Hashable]
    ) -> None:
        self.key = at
        self.inputs: dict[Hashable, Any] = dict.fromkeys(inputs)
        self._tasks, self._outputs = tasks, outputs

    def peek(self, plan: Plan) -> None:
        """A partition's declared shape is only a promise, so its rows are counted."""

    def batches(self, plan: Plan) -> Iterator[Batch]:
        if any(value is None for value in self.inputs.values()):
            raise ValueError("X is held by a Dask cluster. Pass its client as engine.")
        made = get_sync({**self._tasks, **self.inputs}, list(self._outputs.values()))
        beside = dict(zip(self._outputs, made, strict=True))
        table = as_table(beside.pop("X")) if made[0].shape[0] else None
        if table is None:
            return
        for role, cells in beside.items():
            if len(cells) != len(table):
                raise ValueError(
                    f"A partition has {len(table):,} rows of X but {len(cells):,} of {role}. "
                    "Partition them alike, or make them columns of one DataFrame."
                )
        start = 0
        for piece in table.dense_pieces() if isinstance(table, SparseRows) else [table]:
            some, start = slice(start, start + len(piece)), start + len(piece)
            own = {role: getattr(cells, "iloc", cells)[some] for role, cells in beside.items()}
            yield _as_batch(plan, with_names(piece) if plan.formula else piece, own)


def open_partitions(X: Any, request: Request) -> SpreadSource:
    """Make a shard of each partition, or of each run of small ones."""
    X = by_rows(X)
    given = {
        "y": request.y,
        "sample_weight": request.weights,
        "shards": request.labels,
        "exposure": request.exposure,
    }
    if request.targets == "none":
        given["y"] = None
    elif request.y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    roles = {
        role: cells if names_in(cells) else align(cells, X, role)
        for role, cells in given.items()
        if cells is not None
    }
    plan = _plan(X, roles, request)
    collections = {"X": X} | {role: c for role, c in roles.items() if is_dask(c)}
    # With no default client Dask would shuffle through a local disk, which machines do not share.
    method = dask.config.get("dataframe.shuffle.method", None) or (request.engine and "tasks")
    with dask.config.set({"dataframe.shuffle.method": method}):
        graph = Graph.of(collections)
    partitions = None if graph.needs_scheduler else _untangle(graph, _MOST_REPETITION)
    if partitions is None:
        graph = graph.persisted(request.engine)
        partitions = _untangle(graph, np.inf)
        assert partitions is not None
    sizes = np.array(partition_sizes(X))
    count = request.n_shards
    if count == "auto":
        count = max(_MANY_PARTITIONS, 8 * np.nansum(sizes) * len(plan.features) // _LARGE_BYTES)
    runs = np.array_split(np.arange(len(partitions)), min(int(count), len(partitions)))
    source = SpreadSource(
        [int(run[0]) if len(runs) == len(partitions) else f"{run[0]}-{run[-1]}" for run in runs],
        [[partitions[at] for at in run] for run in runs],
        lambda *_: plan,
        n_rows=None if np.isnan(sizes).any() else [int(sizes[run].sum()) for run in runs],
    )
    source.held = graph
    return source


def _untangle(graph: Graph, most_repetition: float) -> list[Partition] | None:
    """Give each partition the tasks that it alone needs, so that any worker can make it."""
    partitions, n_tasks = [], 0
    for at, keys in enumerate(zip(*graph.outputs.values(), strict=True)):
        tasks, futures = graph.needed_for(keys)
        n_tasks += len(tasks)
        if n_tasks > most_repetition * max(len(graph.tasks), 1):
            return None
        outputs = dict(zip(graph.outputs, keys, strict=True))
        partitions.append(Partition(at, tasks, outputs, futures))
    return partitions


def _plan(X: Any, roles: Mapping[str, Any], request: Request) -> Plan:
    columns, formula = _columns(X, "x"), request.formula
    has_names = hasattr(X, "columns") and is_named(column_labels(X.columns))
    if formula and not has_names:
        columns = [replace(column, name=f"x{at}") for at, column in enumerate(columns)]
        formula = replace(formula, n_unnamed=len(columns))
    names = [str(column.name) for column in columns]
    cast: dict[str, list[Column]] = {}
    for role, cells in roles.items():
        named = [columns[find_name(name, names, "X")] for name in names_in(cells)]
        cast[role] = named or _columns(cells, role)
    taken = [column for role, cells in roles.items() if names_in(cells) for column in cast[role]]
    features = [column for column in columns if column not in taken]
    if formula:
        by_name, free = dict(zip(names, columns, strict=True)), [str(c.name) for c in features]
        formula, features = formula.bound(names, free, by_name.__getitem__)
    targets, labelled = cast.get("y", []), request.targets == "labels"
    if request.targets == "number" and len(targets) != 1:
        raise ValueError(f"y has {len(targets)} columns. Fit one model for each of them.")
    return Plan(
        tuple(features),
        tuple(c if labelled or not c.is_words else Column(c.name) for c in targets),
        labelled,
        Column(cast["sample_weight"][0].name) if "sample_weight" in cast else None,
        replace(cast["shards"][0]) if "shards" in cast else None,
        named=has_names or formula is not None,
        exposure=Column(cast["exposure"][0].name) if "exposure" in cast else None,
        bundling=request.bundling,
        formula=formula,
    )


def _columns(collection: Any, stem: str) -> list[Column]:
    if collection.ndim == 2 and not isinstance(collection, da.Array):
        return list(map(_column, column_labels(collection.columns), collection.dtypes))
    if collection.ndim == 2:
        return [Column(f"{stem}{at}") for at in range(collection.shape[1])]
    name = None if isinstance(collection, da.Array) else collection.name
    return [_column(name or stem, collection.dtype)]


def _column(name: Hashable, dtype: Any) -> Column:
    column = stored_column(name, dtype)
    if column.levels:
        from dask.dataframe.utils import UNKNOWN_CATEGORIES

        return replace(column, levels=()) if UNKNOWN_CATEGORIES in column.levels else column
    return column


def _as_batch(plan: Plan, table: Any, beside: Mapping[str, Any]) -> Batch:
    strays: StraysByColumn = {}

    def floats(column: Column, cells: Any) -> NDArray[Any]:
        is_plain = type(cells) is np.ndarray and cells.dtype == np.float64
        return cells if is_plain else as_numbers(column, pd.Series(cells, copy=False), strays)

    def given(role: str, columns: Sequence[Column | None]) -> list[Any]:
        if role not in beside:
            return [table[column.name] for column in columns if column]
        cells = to_pandas(beside[role])
        if isinstance(cells, pd.DataFrame):
            return [column for _, column in cells.items()]
        return [cells] if cells.ndim == 1 else list(cells.T)

    if isinstance(table, np.ndarray):
        numbers = table
    else:
        numbers = side_by_side([floats(c, table[c.name]) for c in plan.numbers], len(table))
    others = [
        *(table[column.name] for column in plan.features if column.is_words),
        *given("y", plan.targets),
        *given("exposure", [plan.exposure]),
        *given("sample_weight", [plan.weight]),
        *given("shards", [plan.group]),
    ]
    pairs = zip(plan.others, others, strict=True)
    others = [Coded.of(cells) if coded else floats(c, cells) for (c, coded), cells in pairs]
    return Batch(numbers, others, strays)
