"""The engine for a Dask cluster.

It places the work itself, because Dask's own recovery lets one bad shard kill four workers and
never takes work back from a frozen one. Each worker has one pinned order in flight at a time, and
keeps its shards between rounds. The shards of a straggler start again elsewhere, and the first
reply counts. Nothing here calls `gather`, which blocks on a frozen worker.
"""

import math
import pickle
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

import cloudpickle
from distributed import Client, KilledWorker

from quorumfit.contracts import BadReply, QuorumError, Reply
from quorumfit.engines.crew import Crew, Round, Worker
from quorumfit.engines.inputs import Inputs
from quorumfit.engines.losses import GRACE_SECONDS, STARTUP_SECONDS, Loss, Losses, patience
from quorumfit.engines.scheduler import busy_workers, offered_threads, silences
from quorumfit.engines.worker import (
    Order,
    Report,
    carry_out,
    installed_version,
    open_desk,
    unpack,
)

_POLL_SECONDS = 0.2
_BUDGET_SECONDS = 1.0  # A worker reports this often, which paces progress and Ctrl-C.
_ORDER_BYTES = 2**23
_NO_WORKER_SECONDS = 60.0
_MOST_SUMMONED = 256
_FROZEN_SECONDS = 8.0  # So long without a heartbeat, and the rows that it alone has are given up.
_INFANCY_SECONDS = 1.0  # Dask does not restart a worker that dies just after its start.


class ClusterEngine:
    """Runs shards on the workers of a Dask client, which stays the user's to close."""

    is_local = False

    def __init__(self, client: Client) -> None:
        if client.asynchronous:
            raise ValueError("engine is an asynchronous Client. Pass an ordinary one.")
        self._client = client
        self._address = client.scheduler.address if client.scheduler else None
        self._version = installed_version()
        self._summons: list[Any] = []
        self._crew = Crew()
        self._shunned: set[str] = set()  # stalled, and so never waited for again
        self._inputs = Inputs(client)
        self._losses = Losses()
        self._last_poll = -math.inf
        self._unsettled = True  # some shard may need a new place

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
        round_ = Round(cloudpickle.dumps(task), shards, timeout, on_reply)
        convicted = self._losses.convicted
        round_.settle({key: convicted[key] for key in shards if key in convicted})
        try:
            self._run(round_)
        except OSError as error:
            raise self._no_scheduler() from error
        for worker in self._crew.values():
            worker.keys, worker.lags = [], worker.order is not None
        return round_.replies

    def close(self) -> None:
        for worker in self._crew.values():
            worker.recall()
        self._crew.clear()
        self._inputs.release()
        self._summons.clear()

    def _run(self, round_: Round) -> None:
        queues: dict[str, list[int]] | None = None
        while len(round_.replies) < len(round_.shards):
            looked = self._muster(round_)
            if queues is None or (looked and self._unsettled):
                queues = self._place(round_)
            for worker in list(self._crew.values()):
                if worker.order is None and worker.is_ready:
                    self._dispatch(worker, queues.get(worker.address, []), round_)
            self._collect(round_)
            self._require_scheduler()

    def _require_scheduler(self) -> None:
        if self._client.status != "running":
            raise self._no_scheduler()

    def _no_scheduler(self) -> QuorumError:
        return QuorumError(
            f"The connection to the Dask scheduler{f' at {self._address}' * bool(self._address)} "
            "was lost or closed. See that it is running, connect a new Client, and fit again."
        )

    def _muster(self, round_: Round) -> bool:
        """Now and then, see which workers have come, gone or stalled. Say whether it looked."""
        now = time.monotonic()
        if now - self._last_poll < _POLL_SECONDS:
            return False
        self._last_poll = now
        self._require_scheduler()
        present = offered_threads(self._client)
        for worker in list(self._crew.values()):
            if worker.address not in present:
                self._lose(worker, "died", round_)
            elif worker.desk.status == "error":
                raise QuorumError(
                    f"The worker at {worker.address} cannot load the task. Install the same "
                    f"version of quorumfit on every worker. ({worker.desk.exception()!r})"
                )
            elif now > self._deadline(worker, round_.timeout):
                self._lose(worker, "stalled", round_)
        for address in present.keys() - self._crew.keys() - self._shunned:
            self._crew[address] = Worker(
                address, present[address], self._desk(round_, address), now
            )
        if present:
            self._summons.clear()
        elif not self._summons:  # An adaptive cluster grows only for tasks that wait.
            self._summons = [
                self._desk(round_, None) for _ in range(min(len(round_.shards), _MOST_SUMMONED))
            ]
        self._unsettled |= self._crew.spot_stragglers(round_)
        if round_.stranded or now - round_.last_news > GRACE_SECONDS:
            self._rescue(round_)
        return True

    def _desk(self, round_: Round, address: str | None) -> Any:
        where = address and [address]
        return self._client.submit(open_desk, round_.task, self._version, workers=where, pure=False)

    def _deadline(self, worker: Worker, timeout: float | None) -> float:
        if worker.is_ready:
            is_busy = worker.order is not None and not worker.order.done()
            return worker.since + patience(timeout) if is_busy and timeout else math.inf
        if timeout is None:
            return math.inf
        # All may be slow to import; a worker is only late beside one that has managed it.
        return min(max(worker.since, self._crew.first_ready), worker.since + STARTUP_SECONDS) + (
            patience(timeout) + STARTUP_SECONDS * (worker.since > self._crew.first_ready)
        )

    def _lose(self, worker: Worker, loss: Loss, round_: Round) -> None:
        del self._crew[worker.address]
        self._unsettled = True
        if loss == "stalled":
            self._shunned.add(worker.address)
        if not worker.was_overtaken:  # Otherwise it has been told of already.
            unanswered = [key for key in worker.keys if key not in round_.replies]
            round_.settle(self._losses.record(unanswered, loss))
        worker.recall()
        round_.last_news = time.monotonic()

    def _place(self, round_: Round) -> dict[str, list[int]]:
        """Queue each waiting shard where its rows are, or else where it was, or else evenly."""
        workers = self._crew.values()
        flying = {key for worker in workers if not worker.lags for key in worker.keys}
        waiting = [key for key in round_.shards if key not in round_.replies]
        needs = {key: self._inputs.of(round_.shards[key]) for key in waiting if key not in flying}
        holders = self._inputs.holders(round_.shards[key] for key in needs)
        usable = self._crew.usable()
        share = math.ceil(len(round_.shards) / max(len(usable), 1))
        load = Counter(self._crew.homes.get(key) for key in round_.shards if key not in needs)
        queues: dict[str, list[int]] = defaultdict(list)
        for key in sorted(needs, key=lambda key: self._crew.homes.get(key) not in usable):
            if not (usable and self._can_run(key, needs[key], holders, round_)):
                continue
            home = self._crew.homes.get(key)
            held_by = [address for one in needs[key] for address in holders[one.key]]
            if near := self._crew.near(held_by, usable):
                home = max(near, key=lambda address: (near[address], -load[address]))
            elif home not in usable or load[home] >= share:
                home = min(usable, key=load.__getitem__)
            assert home is not None
            self._crew.homes[key] = home
            load[home] += 1
            queues[home].append(key)
        is_steady = all(worker.is_ready and not worker.lags for worker in workers)
        self._unsettled = not is_steady or sum(map(len, queues.values())) < len(needs)
        if not flying and not queues:
            self._give_up_in_time([key for key in needs if key not in round_.replies], round_)
        for worker in workers:
            if not worker.lags:
                queues[worker.address] += worker.keys  # It may not reach them all.
        return queues

    def _rescue(self, round_: Round) -> None:
        """Make again the rows that only silent workers hold, or else in time give those up."""
        silence = (
            silences(self._client) if any(map(self._inputs.of, round_.shards.values())) else {}
        )
        silent = {address for address, seconds in silence.items() if seconds > GRACE_SECONDS}
        frozen = {address for address in silent if silence[address] > _FROZEN_SECONDS}
        round_.stranded = set()
        if not silent:
            return
        holders = self._inputs.holders(round_.shards.values())
        lost = {key for key, homes in holders.items() if homes and silent.issuperset(homes)}
        healthy = list(self._crew.keys() - silent)
        for key, shard in round_.shards.items():
            futures = self._inputs.of(shard)
            if frozen:  # It may be the one that has yet to make them.
                self._inputs.remake(shard, self._inputs.unmade(shard), healthy)
            if lost.isdisjoint(future.key for future in futures):
                continue
            self._unsettled = True
            for address in healthy:
                if key in self._crew[address].keys:  # It would wait for those rows for ever.
                    self._crew[address].recall()
            if not self._inputs.remake(shard, lost, healthy) and key not in round_.replies:
                round_.stranded.add(key)
        if self._can_do_without(round_.stranded, round_):
            for address in frozen & self._crew.keys():
                self._lose(self._crew[address], "stalled", round_)

    def _can_do_without(self, keys: Collection[int], round_: Round) -> bool:
        """With a timeout, that decides. Without one, no fit is ended for want of patience."""
        return round_.timeout is None and 0 < 2 * len(keys) < len(round_.shards)

    def _can_run(
        self, key: int, futures: list[Any], holders: Mapping[Any, list[str]], round_: Round
    ) -> bool:
        """Say whether a shard's futures are at hand, and settle the shard if they never will be."""
        for future in futures:
            if future.status in ("error", "cancelled"):
                lost = QuorumError("its rows were lost with a worker, and cannot be made again")
                error = future.exception() if future.status == "error" else lost
                round_.settle({key: Reply("failed", error=error)})
                return False
            if holders.get(future.key) and self._shunned.issuperset(holders[future.key]):
                if not self._inputs.remake(
                    round_.shards[key], [future.key], list(self._crew.usable())
                ):
                    round_.settle({key: Reply("late")})
                return False
        return key not in round_.stranded and all(holders.get(future.key) for future in futures)

    def _give_up_in_time(self, keys: list[int], round_: Round) -> None:
        """Bound the wait when nothing can run, for want of a worker or of the rows."""
        idle = time.monotonic() - round_.last_news
        if not self._crew:
            if idle > (patience(round_.timeout or 0) if self._shunned else _NO_WORKER_SECONDS):
                self._fail(keys, "the cluster has no worker that answers", round_)
        elif round_.timeout is not None:
            if idle > patience(round_.timeout):
                round_.settle(dict.fromkeys(keys, Reply("late")))
        elif idle > GRACE_SECONDS:  # Dask has yet to make the rows. Is it getting anywhere?
            silence, busy = silences(self._client), busy_workers(self._client)
            if not busy and idle > _NO_WORKER_SECONDS:
                self._fail(keys, "no worker may run the tasks that make its rows", round_)
            elif not all(silence.get(address) for address in busy):
                round_.last_news = time.monotonic()
            elif (
                busy and min(silence[address] for address in busy) > _FROZEN_SECONDS + GRACE_SECONDS
            ):
                late = keys if self._can_do_without(keys, round_) else ()
                round_.settle(dict.fromkeys(late, Reply("late")))

    def _fail(self, keys: list[int], reason: str, round_: Round) -> None:
        verdict = dict.fromkeys(keys, Reply("failed", error=QuorumError(reason)))
        self._losses.convicted |= verdict
        round_.settle(verdict)

    def _dispatch(self, worker: Worker, queue: list[int], round_: Round) -> None:
        self._crew.first_ready = min(self._crew.first_ready, time.monotonic())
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
        futures = [future for key in packed for future in self._inputs.of(round_.shards[key])]
        executor = self._client.get_executor(workers=[worker.address], pure=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # Rows in memory, sent once.
            worker.order = executor.submit(carry_out, pickle.dumps(order), worker.desk, *futures)
        worker.keys, worker.since = list(packed), time.monotonic()

    def _collect(self, round_: Round) -> None:
        busy = {worker.order: worker for worker in self._crew.values() if worker.order}
        starting = not all(worker.is_ready for worker in self._crew.values())
        pause = _POLL_SECONDS / (40 if starting or not busy else 1)
        if not busy:
            time.sleep(pause)
        for order in wait(busy, pause, FIRST_COMPLETED).done if busy else ():
            worker = busy[order]
            try:
                replies = self._read(order.result(), worker)
            except KilledWorker:
                self._lose(worker, "died", round_)
                continue
            except Exception as error:
                replies = dict.fromkeys(worker.keys, Reply("failed", error=error))
                worker.holds.clear()
            fresh = {key: reply for key, reply in replies.items() if key not in round_.replies}
            self._unsettled |= worker.lags
            worker.order, worker.keys, worker.lags = None, [], False
            self._losses.suspects.difference_update(fresh)
            round_.settle({k: r for k, r in fresh.items() if not self._losses.excuses(k, r)})
            for _ in self._crew.credit(worker, fresh, round_):
                self._losses.record((), "stalled")

    def _read(self, report: Report, worker: Worker) -> dict[int, Reply]:
        if not report.replies and not report.unknown:
            raise BadReply("it is empty")
        for key in report.unknown:
            del worker.holds[key]
        return {key: unpack(report.replies[key]) for key in worker.keys if key in report.replies}
