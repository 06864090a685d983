"""Which of a cluster's workers to count on."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from quorumfit.contracts import Reply
from quorumfit.engines.losses import GRACE_SECONDS, overdue
from quorumfit.engines.worker import Report


@dataclass
class Worker:
    """What the engine knows of one Dask worker."""

    address: str
    n_threads: int
    desk: Any  # a Dask future
    since: float  # when it was asked for its desk, or given its order
    first_seen: float = field(default_factory=time.monotonic)
    holds: dict[int, Any] = field(default_factory=dict)
    keys: list[int] = field(default_factory=list)  # the shards of the order in flight
    order: Future[Report] | None = None
    lags: bool = False  # its order is no longer counted on
    was_overtaken: bool = False  # so it gets no more work that others can do

    @property
    def is_ready(self) -> bool:
        return self.desk.status == "finished"

    def recall(self) -> None:
        """Take back the order in flight."""
        if self.order is not None:
            self.order.cancel()
        self.order, self.keys, self.lags = None, [], False
        self.holds.clear()


@dataclass
class Round:
    """One task, to be run on all shards."""

    task: bytes
    shards: Mapping[int, Any]
    timeout: float | None
    on_reply: Callable[[], None]
    replies: dict[int, Reply] = field(default_factory=dict)
    last_news: float = field(default_factory=time.monotonic)
    longest: float = 0.0  # the seconds that the slowest order took
    restarts: Counter[int] = field(default_factory=Counter)
    stranded: set[int] = field(default_factory=set)  # only silent workers have their rows

    def settle(self, replies: Mapping[int, Reply]) -> None:
        for key, reply in replies.items():
            if key not in self.replies:
                self.replies[key] = reply
                self.last_news = time.monotonic()
                self.on_reply()


class Crew(dict[str, Worker]):
    """The workers of one fit, by address."""

    def __init__(self) -> None:
        super().__init__()
        self.first_ready = math.inf
        self.homes: dict[int, str] = {}  # where each shard ran last
        self._seconds: dict[int, float] = {}  # how long each shard's latest order took

    def usable(self) -> dict[str, Worker]:
        """Return the workers that should share the work, or failing those any that could."""
        free = [worker for worker in self.values() if not worker.lags]
        ready = [worker for worker in free if worker.is_ready]
        # A newcomer gets its share only once it is ready, and the first ones soon must be.
        is_early = time.monotonic() < self.first_ready + GRACE_SECONDS
        starting = [w for w in free if is_early and not w.is_ready and w.since <= self.first_ready]
        trusted = [worker for worker in ready if not worker.was_overtaken] + starting
        return {worker.address: worker for worker in trusted or ready or self.values()}

    def near(self, holders: list[str], usable: Collection[str]) -> Counter[str]:
        """Count the holders of a shard's futures. Rows move only from a worker that is held up."""
        at_hand = (a for a in holders if a in self and self[a].is_ready and not self[a].lags)
        return Counter(address for address in holders if address in usable) or Counter(at_hand)

    def spot_stragglers(self, round_: Round) -> bool:
        """Stop counting on orders that take far longer than the rest. Say whether there are any."""
        if not any(worker.is_ready and worker.order is None for worker in self.values()):
            return False
        found = [w for w in self.values() if w.keys and not w.lags and self._is_overdue(w, round_)]
        for worker in found:
            worker.lags = True
            round_.restarts.update(worker.keys)
        return bool(found)

    def credit(self, worker: Worker, keys: Iterable[int], round_: Round) -> list[Worker]:
        """Note the shards that a worker was first to answer, and return those whom it overtook."""
        seconds = time.monotonic() - worker.since
        for key in keys:
            self.homes[key], self._seconds[key] = worker.address, seconds
            round_.longest = max(round_.longest, seconds)
        # One slow shard holds up a whole order, so a worker must be beaten to all of it.
        overtaken = [
            other
            for other in self.values()
            if other.lags and other.since < worker.since and not other.was_overtaken
            if other.keys and round_.replies.keys() >= set(other.keys)
        ]
        for other in overtaken:
            other.was_overtaken = True
        return overtaken

    def _is_overdue(self, worker: Worker, round_: Round) -> bool:
        usual = max(round_.longest, *(self._seconds.get(key, 0) for key in worker.keys))
        n_restarts = max(round_.restarts[key] for key in worker.keys)
        return time.monotonic() - worker.since > overdue(usual, n_restarts)
