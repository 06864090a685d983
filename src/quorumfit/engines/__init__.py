"""Engines run a function on each shard under a deadline. They know no model."""

import sys
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from numbers import Integral
from typing import Any, Protocol

from quorumfit.contracts import Engine
from quorumfit.engines.executor import ExecutorEngine
from quorumfit.engines.threads import ThreadEngine


class WatchfulEngine(Engine, Protocol):
    """An engine that also tells of the faults which it made good."""

    is_local: bool  # it computes on this machine, so a shard's account of its size is our own

    @property
    def notes(self) -> Sequence[str]: ...


def open_engine(engine: Any, dask_input: bool = False) -> WatchfulEngine:
    """Return the engine for an estimator's `engine` parameter."""
    distributed = sys.modules.get("distributed")  # Whoever has a client has imported it.
    if distributed and engine is None and dask_input:
        with suppress(ValueError):  # Without a client, Dask too would use threads.
            engine = distributed.default_client()
    if engine is None:
        return ThreadEngine()
    if isinstance(engine, Integral) and int(engine) > 0:
        return ThreadEngine(int(engine))
    if isinstance(engine, Executor):
        return ExecutorEngine(engine)
    if distributed and isinstance(engine, distributed.Client):
        from quorumfit.engines.cluster import ClusterEngine

        return ClusterEngine(engine)
    raise ValueError(
        f"engine is {engine!r}. Pass None for threads, a number of threads, "
        "a concurrent.futures.Executor or a Dask Client."
    )
