"""Dask arrays and DataFrames as shards."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.core import get_dependencies
from dask.local import get_sync
from dask.task_spec import TaskRef
from numpy.typing import NDArray
from pandas.api import types

from quorumfit.data.batches import Batch, Coded, Field, Plan, side_by_side
from quorumfit.data.encoding import Request, encode_numbers
from quorumfit.data.frames import as_table
from quorumfit.data.lazy import align, by_rows, futures_of, pieces_of
from quorumfit.data.names import find_name
from quorumfit.data.schema import Column
from quorumfit.data.source import is_dask
from quorumfit.data.spread import SpreadSource

#: More partitions than this are grouped, unless they are known to be large.
_MANY_PARTITIONS = 256
_LARGE_BYTES = 2**27
#: Partitions that share most of their tasks, as after a shuffle, cannot be made one by one.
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
        table = as_table(beside.pop("X")) if len(made[0]) else None
        if table is None:
            return
        for role, cells in beside.items():
            if len(cells) != len(table):
                raise ValueError(
                    f"A partition has {len(table):,} rows of X but {len(cells):,} of {role}. "
                    "Partition them alike, or make them columns of one DataFrame."
                )
        yield _as_batch(plan, table, beside)


def open_partitions(X: Any, request: Request) -> SpreadSource:
    """Make a shard of each partition, or of each run of small ones."""
    X = by_rows(X)
    given = {"y": request.y, "sample_weight": request.weights, "shards": request.labels}
    if request.targets == "none":
        given["y"] = None
    elif request.y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    roles = {
        role: cells if isinstance(cells, str) else align(cells, X, role)
        for role, cells in given.items()
        if cells is not None
    }
    plan = _plan(X, roles, request)
    collections = {"X": X} | {role: c for role, c in roles.items() if is_dask(c)}
    partitions = _untangle(collections, _MOST_REPETITION)
    if partitions is None:
        persist = getattr(request.engine, "persist", lambda them: dask.persist(*them))
        collections = dict(zip(collections, persist(list(collections.values())), strict=True))
        partitions = _untangle(collections, np.inf)
        assert partitions is not None
    sizes = np.array(X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(partitions))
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
    source.held = collections
    return source


def _untangle(collections: Mapping[str, Any], most_repetition: float) -> list[Partition] | None:
    """Give each partition the tasks that it alone needs, so that any worker can make it."""
    graph: dict[Any, Any] = {}
    keys = {}
    for role, collection in collections.items():
        pieces = pieces_of(collection)
        graph |= pieces[0].__dask_graph__()
        keys[role] = [piece.key for piece in pieces]
    futures = {key for key, task in graph.items() if isinstance(task, TaskRef) and task.key == key}
    known = graph | {future.key: future for future in futures_of(*collections.values())}
    partitions, n_tasks = [], 0
    for at, outputs in enumerate(zip(*keys.values(), strict=True)):
        tasks, inputs, unseen = {}, set(), list(outputs)
        while unseen:
            key = unseen.pop()
            if key not in graph or key in futures:
                inputs.add(key)  # A future: it is on the cluster already.
            elif key not in tasks:
                tasks[key] = graph[key]
                named = getattr(graph[key], "dependencies", None)
                unseen += get_dependencies(known, task=graph[key]) if named is None else named
        n_tasks += len(tasks)
        if n_tasks > most_repetition * max(len(graph), 1):
            return None
        partitions.append(Partition(at, tasks, dict(zip(keys, outputs, strict=True)), inputs))
    return partitions


def _plan(X: Any, roles: Mapping[str, Any], request: Request) -> Plan:
    columns = _fields(X, "x")
    names = [field.name for field in columns]
    cast: dict[str, list[Field]] = {}
    for role, cells in roles.items():
        if not isinstance(cells, str):
            cast[role] = _fields(cells, role)
        else:
            cast[role] = [columns[find_name(cells, list(map(str, names)), "X")]]
    taken = [cast[role][0] for role, cells in roles.items() if isinstance(cells, str)]
    targets = cast.get("y", [])
    if request.targets == "number" and len(targets) != 1:
        raise ValueError(f"y has {len(targets)} columns. Fit one model for each of them.")
    return Plan(
        tuple(field for field in columns if field not in taken),
        tuple(targets),
        request.targets == "labels",
        cast["sample_weight"][0] if "sample_weight" in cast else None,
        cast["shards"][0] if "shards" in cast else None,
        named=hasattr(X, "columns") and all(isinstance(name, str) for name in names),
    )


def _fields(collection: Any, stem: str) -> list[Field]:
    if collection.ndim == 2 and not isinstance(collection, da.Array):
        if collection.columns.has_duplicates:
            raise ValueError("Some column names occur twice. Rename or drop those columns.")
        return [_field(name, dtype) for name, dtype in collection.dtypes.items()]
    if collection.ndim == 2:
        return [Field(f"{stem}{at}") for at in range(collection.shape[1])]
    name = None if isinstance(collection, da.Array) else collection.name
    return [_field(name or stem, collection.dtype)]


def _field(name: Hashable, dtype: Any) -> Field:
    if isinstance(dtype, pd.CategoricalDtype):
        from dask.dataframe.utils import UNKNOWN_CATEGORIES

        order = () if UNKNOWN_CATEGORIES in dtype.categories else dtype.categories.tolist()
        return Field(name, "category", tuple(order))
    if types.is_datetime64_any_dtype(dtype):
        return Field(name, "date")
    if types.is_complex_dtype(dtype):
        raise ValueError(f"Complex data not supported, but column {name!r} holds some.")
    is_number = types.is_numeric_dtype(dtype) or types.is_timedelta64_dtype(dtype)
    return Field(name, "number" if is_number else "text")


def _as_batch(plan: Plan, table: Any, beside: Mapping[str, Any]) -> Batch:
    def floats(field: Field, cells: Any) -> NDArray[Any]:
        column = Column(field.name, "date" if field.kind == "date" else "number")
        is_plain = type(cells) is np.ndarray and cells.dtype == np.float64
        return cells if is_plain else encode_numbers(column, pd.Series(cells, copy=False))

    def given(role: str, fields: Sequence[Field | None]) -> list[Any]:
        if role not in beside:
            return [table[field.name] for field in fields if field]
        cells = beside[role]
        if isinstance(cells, pd.DataFrame):
            return [column for _, column in cells.items()]
        return [cells] if cells.ndim == 1 else list(cells.T)

    if isinstance(table, np.ndarray):
        numbers = table
    else:
        numbers = side_by_side([floats(f, table[f.name]) for f in plan.numbers], len(table))
    columns = [
        *(table[field.name] for field in plan.features if field.is_words),
        *given("y", plan.targets),
        *given("sample_weight", [plan.weight]),
        *given("shards", [plan.group]),
    ]
    pairs = zip(plan.others, columns, strict=True)
    return Batch(numbers, [Coded.of(c) if coded else floats(f, c) for (f, coded), c in pairs])
