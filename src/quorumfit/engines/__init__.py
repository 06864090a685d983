"""Engines run a function on each shard under a deadline. They know no model."""

from concurrent.futures import Executor
from typing import Any

from quorumfit.contracts import Engine
from quorumfit.engines.executor import ExecutorEngine
from quorumfit.engines.threads import ThreadEngine


def open_engine(engine: Any) -> Engine:
    """Return the engine for an estimator's `engine` parameter."""
    if engine is None:
        return ThreadEngine()
    if isinstance(engine, int) and engine > 0:
        return ThreadEngine(engine)
    if isinstance(engine, Executor):
        return ExecutorEngine(engine)
    raise ValueError(
        f"engine is {engine!r}. Pass None for threads, a number of threads, "
        "or a concurrent.futures.Executor."
    )
