"""What runs on a Dask worker. Questions, shards and replies travel as bytes.

Each is unpickled alone, so that a damaged one costs its own shard and no other.
"""

import ctypes
import os
import pickle
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import cloudpickle

from quorumfit.contracts import BadReply, Reply
from quorumfit.engines.blas import single_threaded_blas
from quorumfit.engines.threads import ThreadEngine, attempt

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_RECYCLED_BYTES = 2**24


class Desk:
    """The shards that one worker holds for one fit. Dask frees it with the client's future."""

    def __init__(self) -> None:
        self.shards: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Desk, ()  # Spilled under memory pressure, it asks for its shards again.


@dataclass(frozen=True)
class Order:
    """One turn of work for one worker."""

    task: bytes
    shards: dict[int, bytes | None]  # None for a shard that the worker already holds
    n_threads: int
    timeout: float | None
    budget: float


@dataclass(frozen=True)
class Report:
    """The replies of the shards that were reached within the budget."""

    replies: dict[int, bytes]
    unknown: list[int]  # the worker was thought to hold these


def installed_version() -> str | None:
    """Return this process's version of quorumfit, unless it runs from a bare copy of the source."""
    return next((one.version for one in metadata.distributions(name="quorumfit")), None)


def open_desk(task: bytes, version: str | None) -> Desk:
    """Import what the task needs, so that no timeout is spent on that."""
    if version and (own := installed_version()) not in (None, version):
        raise ImportError(f"it has quorumfit {own}, and the fit is run by {version}")
    pickle.loads(task)
    with single_threaded_blas():
        return Desk()


def carry_out(sealed: bytes, desk: Desk, *values: Any) -> Report:
    """Run a pickled `Order`. `values` are those of its shards' futures, in order."""
    order: Order = pickle.loads(sealed)
    replies = {}
    for key, packed in order.shards.items():
        if packed is not None:
            arrival = attempt(pickle.loads, packed)
            desk.shards[key] = arrival.answer
            if arrival.status != "ok":
                replies[key] = arrival
                del desk.shards[key]
    if unknown := [key for key in order.shards if key not in desk.shards]:
        return Report({key: _pack(reply) for key, reply in replies.items()}, unknown)
    shards = {key: desk.shards[key] for key in order.shards}
    slots = [
        (inputs, name) for one in shards.values() for inputs in slots_of(one) for name in inputs
    ]
    for (inputs, name), value in zip(slots, values, strict=True):
        inputs[name] = value
    try:
        with single_threaded_blas(), _recycling_memory():
            replies = ThreadEngine(order.n_threads).map(
                pickle.loads(order.task), shards, order.timeout, budget=order.budget
            )
    finally:
        for inputs, name in slots:
            inputs[name] = None  # Dask must stay free to spill them.
    return Report({key: _pack(reply) for key, reply in replies.items()}, [])


def slots_of(shard: Any) -> Sequence[dict[Any, Any]]:
    """Return the mappings to fill with the values of the Dask futures whose keys they hold."""
    return getattr(shard, "inputs", ())


def unpack(packed: bytes) -> Reply:
    """Read one reply."""
    reply = attempt(pickle.loads, packed).answer
    if isinstance(reply, Reply) and reply.status in ("ok", "failed", "late"):
        return reply
    return Reply("failed", error=BadReply("it cannot be unpickled"))


@contextmanager
def _recycling_memory() -> Iterator[None]:
    """Let glibc reuse freed arrays for a while.

    Dask starts workers with a setting under which every array over 128 kB is mapped afresh, and
    the page faults then cost more than a pass over the rows does.
    """
    setting = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not setting.isdigit() or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _RECYCLED_BYTES)
    mallopt(_M_TRIM_THRESHOLD, 2 * _RECYCLED_BYTES)
    try:
        yield
    finally:
        mallopt(_M_MMAP_THRESHOLD, int(os.environ.get("MALLOC_MMAP_THRESHOLD_", 2**17)))
        mallopt(_M_TRIM_THRESHOLD, int(setting))


def _pack(reply: Reply) -> bytes:
    try:
        return cloudpickle.dumps(reply)
    except Exception as error:
        return pickle.dumps(Reply("failed", error=RuntimeError(repr(reply.error or error))))
