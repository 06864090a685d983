"""The engine for a Dask cluster.

It places the work itself, because Dask's own recovery lets one bad shard kill four workers and
never takes work back from a frozen one. Each worker has one pinned order in flight at a time, and
keeps its shards between rounds. Nothing here calls `gather`, which blocks on a frozen worker.
"""

import math
import pickle
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import distributed
from distributed import Client, KilledWorker

from quorumfit.contracts import BadReply, QuorumError, Reply
from quorumfit.engines.losses import STARTUP_SECONDS, Loss, Losses, patience
from quorumfit.engines.worker import Order, Report, carry_out, open_desk, slots_of, unpack

_POLL_SECONDS = 0.2
_BUDGET_SECONDS = 1.0  # A worker reports this often, which paces progress and Ctrl-C.
_ORDER_BYTES = 2**23
_NO_WORKER_SECONDS = 60.0
_INFANCY_SECONDS = 1.0  # Dask does not restart a worker that dies just after its start.


@dataclass
class _Worker:
    address: str
    n_threads: int
    desk: Any  # a Dask future
    since: float  # when it was asked for its desk, or given its order
    first_seen: float = field(default_factory=time.monotonic)
    holds: dict[int, Any] = field(default_factory=dict)
    keys: list[int] = field(default_factory=list)  # the shards of the order in flight
    order: Future[Report] | None = None

    @property
    def is_ready(self) -> bool:
        return self.desk.status == "finished"


@dataclass
class _Round:
    task: bytes
    shards: Mapping[int, Any]
    timeout: float | None
    on_reply: Callable[[], None]
    replies: dict[int, Reply] = field(default_factory=dict)
    last_news: float = field(default_factory=time.monotonic)

    def settle(self, replies: Mapping[int, Reply]) -> None:
        for key, reply in replies.items():
            self.replies[key] = reply
            self.last_news = time.monotonic()
            self.on_reply()


class ClusterEngine:
    """Runs shards on the workers of a Dask client, which stays the user's to close."""

    is_local = False

    def __init__(self, client: Client) -> None:
        if client.asynchronous:
            raise ValueError("engine is an asynchronous Client. Pass an ordinary one.")
        self._client = client
        self._workers: dict[str, _Worker] = {}
        self._shunned: set[str] = set()  # stalled, and so never waited for again
        self._homes: dict[int, str] = {}
        self._inputs: dict[Any, Any] = {}
        self._losses = Losses()
        self._last_poll = -math.inf
        self._unsettled = True  # some shard may need a new place
        self._first_ready = math.inf

    @property
    def notes(self) -> list[str]:
        return self._losses.notes()

    def map(
        self,
        task: Callable[[Any], Any],
        shards: Mapping[int, Any],
        timeout: float | None,
        on_reply: Callable[[], None],
    ) -> dict[int, Reply]:
        round_ = _Round(cloudpickle.dumps(task), shards, timeout, on_reply)
        convicted = self._losses.convicted
        round_.settle({key: convicted[key] for key in shards if key in convicted})
        queues: dict[str, list[int]] | None = None
        while len(round_.replies) < len(shards):
            looked = self._muster(round_)
            if queues is None or (looked and self._unsettled):
                queues = self._place(round_)
            for worker in list(self._workers.values()):
                if worker.order is None and worker.is_ready:
                    self._dispatch(worker, queues.get(worker.address, []), round_)
            self._collect(round_)
        return round_.replies

    def close(self) -> None:
        for worker in self._workers.values():
            if worker.order is not None:
                worker.order.cancel()
        self._workers.clear()
        self._inputs.clear()

    def _muster(self, round_: _Round) -> bool:
        """Now and then, see which workers have come, gone or stalled. Say whether it looked."""
        now = time.monotonic()
        if now - self._last_poll < _POLL_SECONDS:
            return False
        self._last_poll = now
        present = self._client.nthreads()
        for worker in list(self._workers.values()):
            if worker.desk.status == "error":
                raise QuorumError(
                    f"The worker at {worker.address} cannot load the task. Install the same "
                    f"version of quorumfit on every worker. ({worker.desk.exception()!r})"
                )
            if worker.address not in present:
                self._lose(worker, "died", round_)
            elif now > self._deadline(worker, round_.timeout):
                self._lose(worker, "stalled", round_)
        for address in present.keys() - self._workers.keys() - self._shunned:
            desk = self._client.submit(open_desk, round_.task, workers=[address], pure=False)
            self._workers[address] = _Worker(address, present[address], desk, now)
        return True

    def _deadline(self, worker: _Worker, timeout: float | None) -> float:
        if worker.is_ready:
            is_busy = worker.order is not None and not worker.order.done()
            return worker.since + patience(timeout) if is_busy and timeout else math.inf
        if timeout is None:
            return math.inf
        # All may be slow to import; a worker is only late beside one that has managed it.
        return min(max(worker.since, self._first_ready), worker.since + STARTUP_SECONDS) + (
            patience(timeout) + STARTUP_SECONDS * (worker.since > self._first_ready)
        )

    def _lose(self, worker: _Worker, loss: Loss, round_: _Round) -> None:
        del self._workers[worker.address]
        self._unsettled = True
        if loss == "stalled":
            self._shunned.add(worker.address)
        if worker.order is not None:
            worker.order.cancel()
        round_.settle(self._losses.record(worker.keys, loss))
        round_.last_news = time.monotonic()

    def _place(self, round_: _Round) -> dict[str, list[int]]:
        """Queue each waiting shard where its rows are, or else where it was, or else evenly."""
        flying = {key for worker in self._workers.values() for key in worker.keys}
        waiting = [key for key in round_.shards if key not in round_.replies]
        needs = {key: self._futures(round_.shards[key]) for key in waiting if key not in flying}
        made = [one for futures in needs.values() for one in futures if one.status == "finished"]
        holders = self._client.who_has(made) if made else {}
        # A newcomer gets its share only once it is ready, unless there is no one else.
        is_early = time.monotonic() < self._first_ready + STARTUP_SECONDS
        usable = {
            address: worker
            for address, worker in self._workers.items()
            if worker.is_ready or (is_early and worker.since <= self._first_ready)
        } or self._workers
        share = math.ceil(len(round_.shards) / max(len(usable), 1))
        load = Counter(self._homes.get(key) for key in round_.shards if key not in needs)
        queues: dict[str, list[int]] = defaultdict(list)
        for key in sorted(needs, key=lambda key: self._homes.get(key) not in usable):
            if not usable or not self._can_run(key, needs[key], holders, round_):
                continue
            home = self._homes.get(key)
            near = Counter(a for one in needs[key] for a in holders[one.key] if a in self._workers)
            if near:
                home = max(near, key=lambda address: (near[address], -load[address]))
            elif home not in usable or load[home] >= share:
                home = min(usable, key=load.__getitem__)
            assert home is not None
            self._homes[key] = home
            load[home] += 1
            queues[home].append(key)
        all_ready = all(worker.is_ready for worker in self._workers.values())
        self._unsettled = not all_ready or sum(map(len, queues.values())) < len(needs)
        if not flying and not queues:
            self._give_up_in_time([key for key in needs if key not in round_.replies], round_)
        for worker in self._workers.values():
            queues[worker.address] += worker.keys  # It may not reach them all.
        return queues

    def _can_run(
        self, key: int, futures: list[Any], holders: Mapping[Any, list[str]], round_: _Round
    ) -> bool:
        """Say whether a shard's futures are at hand, and settle the shard if they never will be."""
        for future in futures:
            if future.status in ("error", "cancelled"):
                lost = QuorumError("its rows were lost with a worker, and cannot be made again")
                error = future.exception() if future.status == "error" else lost
                round_.settle({key: Reply("failed", error=error)})
                return False
            if holders.get(future.key) and self._shunned.issuperset(holders[future.key]):
                round_.settle({key: Reply("late")})
                return False
        return all(holders.get(future.key) for future in futures)

    def _give_up_in_time(self, keys: list[int], round_: _Round) -> None:
        """Bound the wait when nothing can run, for want of a worker or of the rows."""
        idle = time.monotonic() - round_.last_news
        if not self._workers:
            if idle > (patience(round_.timeout or 0) if self._shunned else _NO_WORKER_SECONDS):
                error = QuorumError("the cluster has no worker that answers")
                verdict = dict.fromkeys(keys, Reply("failed", error=error))
                self._losses.convicted |= verdict
                round_.settle(verdict)
        elif round_.timeout is not None and idle > patience(round_.timeout):
            round_.settle(dict.fromkeys(keys, Reply("late")))

    def _dispatch(self, worker: _Worker, queue: list[int], round_: _Round) -> None:
        self._first_ready = min(self._first_ready, time.monotonic())
        queue = [key for key in queue if key not in round_.replies]
        is_settled = time.monotonic() > worker.first_seen + _INFANCY_SECONDS
        queue = [key for key in queue if key not in self._losses.suspects] or queue[:is_settled]
        packed: dict[int, bytes | None] = {}
        n_bytes = 0
        for key in queue:
            shard = round_.shards[key]
            packed[key] = None if worker.holds.get(key) is shard else cloudpickle.dumps(shard)
            worker.holds[key] = shard
            n_bytes += len(packed[key] or b"")
            if n_bytes > _ORDER_BYTES:
                break
        if not packed:
            return
        budget = min(_BUDGET_SECONDS, (round_.timeout or math.inf) / 4)
        order = Order(round_.task, packed, worker.n_threads, round_.timeout, budget)
        futures = [future for key in packed for future in self._futures(round_.shards[key])]
        executor = self._client.get_executor(workers=[worker.address], pure=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # Rows in memory, sent once.
            worker.order = executor.submit(carry_out, pickle.dumps(order), worker.desk, *futures)
        worker.keys, worker.since = list(packed), time.monotonic()

    def _collect(self, round_: _Round) -> None:
        busy = {worker.order: worker for worker in self._workers.values() if worker.order}
        starting = not all(worker.is_ready for worker in self._workers.values())
        pause = _POLL_SECONDS / (40 if starting or not busy else 1)
        if not busy:
            time.sleep(pause)
        for order in wait(busy, pause, FIRST_COMPLETED).done if busy else ():
            worker = busy[order]
            try:
                report = order.result()
                replies = {
                    key: unpack(report.replies[key]) for key in worker.keys if key in report.replies
                }
                if not replies and not report.unknown:
                    raise BadReply("it is empty")
                for key in report.unknown:
                    del worker.holds[key]
            except KilledWorker:
                self._lose(worker, "died", round_)
                continue
            except Exception as error:
                replies = dict.fromkeys(worker.keys, Reply("failed", error=error))
                worker.holds.clear()
            worker.order, worker.keys = None, []
            self._losses.suspects.difference_update(replies)
            round_.settle({k: r for k, r in replies.items() if not self._losses.excuses(k, r)})

    def _futures(self, shard: Any) -> list[Any]:
        keys = [key for inputs in slots_of(shard) for key in inputs]
        for key in keys:
            if key not in self._inputs:
                if key not in self._client.futures:
                    raise ValueError("X was persisted by another client. Pass that one as engine.")
                self._inputs[key] = distributed.Future(key, self._client)
        return [self._inputs[key] for key in keys]
