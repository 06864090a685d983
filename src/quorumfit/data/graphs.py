"""Dask collections lined up by rows, in one graph."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
from dask.core import get_dependencies
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import TaskRef
from dask.utils import key_split

from quorumfit.data.frames import is_dask, to_pandas

Key: TypeAlias = Any

_PLACEMENT = {"workers", "resources"}


@dataclass(frozen=True)
class Graph:
    """The tasks that make X and the columns given beside it."""

    tasks: dict[Key, Any]  # with the futures that they are made from
    outputs: dict[str, list[Key]]  # by role, the key of each partition
    placed: list[HighLevelGraph]  # the parts of it that say where they must run

    @classmethod
    def of(cls, collections: Mapping[str, Any]) -> "Graph":
        """Merge the graphs so that a partition's rows are in one order in all collections."""
        placed = [graph for one in collections.values() for graph in _placed(one)]
        # Optimised apart, two selections from one frame each get a shuffle and a row order of
        # their own, even inside one expression. Left as they are, they share their tasks.
        as_given = bool(placed) or (
            len(collections) > 1
            and any(map(_is_shuffle, (k for c in collections.values() for k in _frame_keys(c))))
        )
        tasks: dict[Key, Any] = {}
        outputs = {}
        for role, collection in collections.items():
            pieces = _pieces(collection, as_given)
            tasks |= pieces[0].__dask_graph__()
            outputs[role] = [piece.key for piece in pieces]
        # An optimised graph names its futures without holding them, so the cluster would drop them.
        if distributed := sys.modules.get("distributed"):
            tasks |= {one.key: one for one in distributed.futures_of(list(collections.values()))}
        graph = cls(tasks, outputs, placed)
        graph._refuse_separate_shuffles()
        return graph

    @property
    def needs_scheduler(self) -> bool:
        """Whether some tasks must run where Dask puts them, or else just once."""
        return bool(self.placed) or any(map(_is_barrier, self.tasks))

    def needed_for(self, keys: Iterable[Key]) -> tuple[dict[Key, Any], set[Key]]:
        """Return the tasks that make some keys, and the futures that those start from."""
        tasks, futures, unseen = {}, set(), list(keys)
        while unseen:
            key = unseen.pop()
            task = self.tasks.get(key, TaskRef(key))
            if isinstance(task, TaskRef) and task.key == key:
                futures.add(key)
            elif key not in tasks:
                tasks[key] = task
                unseen += self._dependencies(task)
        return tasks, futures

    def layered(self, name: str, more: Mapping[Key, Any]) -> HighLevelGraph:
        """Return all tasks and some more, with their annotations. `name` is the top layer."""
        placed = HighLevelGraph.merge(*self.placed)
        below = set(placed)
        top = {key: task for key, task in self.tasks.items() if key not in below} | dict(more)
        return HighLevelGraph(
            {**placed.layers, name: top}, {**placed.dependencies, name: set(placed.layers)}
        )

    def persisted(self, engine: Any) -> "Graph":
        """Have Dask make all partitions now: on the engine if it is a client."""
        name = f"quorumfit-{uuid4().hex}"
        graph = self.layered(name, {})
        pieces = [Delayed(key, graph, layer=name) for keys in self.outputs.values() for key in keys]
        if hasattr(engine, "persist"):
            made = engine.persist(pieces, optimize_graph=False)
        else:
            made = dask.persist(*pieces, optimize_graph=False, scheduler=engine and "threads")
        return Graph({piece.key: piece.dask[piece.key] for piece in made}, self.outputs, [])

    def _dependencies(self, task: Any) -> Iterable[Key]:
        named = getattr(task, "dependencies", None)
        return get_dependencies(self.tasks, task=task) if named is None else named

    def _refuse_separate_shuffles(self) -> None:
        if len(self.outputs) == 1 or not any(map(_is_barrier, self.tasks)):
            return
        shuffles = {role: self._shuffles(keys) for role, keys in self.outputs.items()}
        for role, own in shuffles.items():
            if not (own <= shuffles["X"] or own >= shuffles["X"]):
                raise ValueError(
                    f"X and {role} come from separate shuffles, so their rows may be in different "
                    f"orders. Pass one Dask DataFrame as X, and the name of its column as {role}."
                )

    def _shuffles(self, keys: list[Key]) -> set[Key]:
        """Return the barriers of the shuffles that leave rows in their order of arrival."""
        tasks, _ = self.needed_for(keys)
        return {
            key
            for key in filter(_is_barrier, tasks)
            if not any("rechunk" in key_split(one) for one in self._dependencies(tasks[key]))
        }


def by_rows(X: Any) -> Any:
    """Return X with whole rows in each partition."""
    if getattr(X, "ndim", None) != 2:
        raise ValueError("X must be a Dask DataFrame or a two-dimensional Dask array.")
    return X.rechunk({1: -1}) if isinstance(X, da.Array) and X.numblocks[1] > 1 else X


def partition_sizes(X: Any) -> tuple[float, ...]:
    """Return the number of rows in each partition, NaN where it is unknown."""
    return X.chunks[0] if isinstance(X, da.Array) else (np.nan,) * X.npartitions


def align(cells: Any, X: Any, role: str) -> Any:
    """Partition a column as X is."""
    sizes = partition_sizes(X)
    if not is_dask(cells):
        cells = da.from_array(np.asarray(to_pandas(cells)), chunks=-1, name=False)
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


def _pieces(collection: Any, as_given: bool) -> list[Delayed]:
    if isinstance(collection, da.Array):
        return collection.to_delayed(optimize_graph=not as_given).ravel().tolist()
    # Simplified, a frame reads only the columns that it needs. Optimised, it would also fuse
    # partitions, and differently for each selection of columns.
    return (collection if as_given else collection.simplify()).to_delayed(optimize_graph=False)


def _placed(collection: Any) -> Iterator[HighLevelGraph]:
    """Yield the graphs that hold annotations. A frame keeps them only in what it was made from."""
    if isinstance(collection, da.Array):
        sources = [collection]
    else:
        sources = [operand for step in collection.expr.walk() for operand in step.operands]
    for source in sources:
        graph = source.dask if isinstance(source, da.Array | Delayed) else source
        if isinstance(graph, HighLevelGraph) and any(
            _PLACEMENT.intersection(layer.annotations or ()) for layer in graph.layers.values()
        ):
            yield graph


def _frame_keys(collection: Any) -> Iterable[Key]:
    return () if isinstance(collection, da.Array) else collection.__dask_graph__()


def _is_shuffle(key: Any) -> bool:
    return "shuffle" in key_split(key)


def _is_barrier(key: Any) -> bool:
    return key_split(key) in ("barrier", "shuffle-barrier")
