"""An engine over any `concurrent.futures.Executor`."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from multiprocessing import parent_process
from queue import Empty, SimpleQueue
from typing import Any

from quorumfit.contracts import Reply
from quorumfit.engines.blas import single_threaded_blas
from quorumfit.engines.losses import STARTUP_SECONDS, Loss, Losses, overdue, patience
from quorumfit.engines.threads import ThreadEngine, usable_cores

_LINGER_SECONDS = 20.0
_lingering: list[threading.Timer] = []


class Overdue(Exception):
    """The task ran past its timeout."""


class ExecutorEngine:
    """Submits one task a shard a round. The executor stays the user's to shut down.

    One dead child breaks a process pool for good, so the fit then goes on in a pool of its own.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.is_local = isinstance(executor, ProcessPoolExecutor | ThreadPoolExecutor)
        self._can_straggle = not isinstance(executor, ThreadPoolExecutor)  # Threads freeze as one.
        self._own: Any = None
        self._losses = Losses()
        self._has_children = self._cold = isinstance(executor, ProcessPoolExecutor)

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
        losses = self._losses
        replies = {key: losses.convicted[key] for key in shards if key in losses.convicted}
        while waiting := [key for key in shards if key not in replies]:
            keys = [key for key in waiting if key in losses.suspects][:1] or waiting
            job = _Timed(task, timeout)
            loss = self._run(job, {key: shards[key] for key in keys}, replies, on_reply)
            unanswered = [key for key in keys if key not in replies]
            if loss is None:
                losses.suspects.difference_update(keys)
            elif loss == "stalled" and not self._has_children:
                replies |= dict.fromkeys(unanswered, Reply("late"))
            else:
                replies |= losses.record(unanswered, loss)
                self._replace_pool(task)
        return replies

    def close(self) -> None:
        if self._own is not None:
            self._own.shutdown(wait=False, kill_workers=True)

    def _run(
        self,
        job: "_Timed",
        shards: Mapping[int, Any],
        replies: dict[int, Reply],
        on_reply: Callable[[], None],
    ) -> Loss | None:
        """Collect replies until all are in, the pool breaks, or none has come for too long."""
        done: SimpleQueue[Future[Any]] = SimpleQueue()
        futures: dict[Future[Any], int] = {}

        def start(keys: Iterable[int]) -> None:
            for key in keys:
                future = self._executor.submit(job, shards[key])
                futures[future] = key
                future.add_done_callback(done.put)

        awaited, longest, n_restarts, last_news = set(shards), 0.0, 0, time.monotonic()
        try:
            start(shards)
            while awaited:
                limit = job.timeout and patience(job.timeout) + self._cold * STARTUP_SECONDS
                # Once most have replied, the rest are likely to have free places to start in.
                can_restart = self._can_straggle and 2 * len(awaited) <= len(shards)
                restart = overdue(longest, n_restarts) if can_restart else math.inf
                left = min(limit or math.inf, restart) - (time.monotonic() - last_news)
                try:
                    future = done.get(timeout=max(left, 0) if left < math.inf else None)
                except Empty:
                    if limit and limit <= restart:
                        return "stalled"
                    n_restarts += 1
                    start(sorted(awaited))
                    continue
                if (key := futures[future]) in awaited:
                    reply, self._cold = _reply(future), False
                    awaited.remove(key)
                    longest = max(longest, time.monotonic() - last_news)
                    last_news = time.monotonic()
                    if not self._losses.excuses(key, reply):
                        replies[key] = reply
                        on_reply()
        except BrokenExecutor:
            return "died"
        finally:
            for future in futures:
                future.cancel()
        return None

    def _replace_pool(self, task: Callable[[Any], Any]) -> None:
        # Unlike the standard pool, loky's needs no main guard and can kill a frozen child.
        from joblib.externals.loky import ProcessPoolExecutor as LokyPool

        self.close()
        # A child that is handed the task at its start imports before it takes any work.
        self._own = self._executor = LokyPool(usable_cores(), initializer=id, initargs=(task,))
        self._has_children = self._cold = True


class _Timed:
    """Enforces the timeout where the task runs, so that a hung one gives its place back."""

    def __init__(self, task: Callable[[Any], Any], timeout: float | None) -> None:
        self.task, self.timeout = task, timeout

    def __call__(self, shard: Any) -> Any:
        if parent_process():
            _linger(shard)
        with single_threaded_blas():
            reply = ThreadEngine(1).map(self.task, {0: shard}, self.timeout)[0]
        if reply.status != "ok":
            raise reply.error or Overdue
        return reply.answer


def _linger(shard: Any) -> None:
    """Keep a child's latest shard alive for a while, and with it the rows that its fit cached."""
    timer = threading.Timer(_LINGER_SECONDS, id, [shard])
    timer.daemon = True
    timer.start()
    while _lingering:
        _lingering.pop().cancel()
    _lingering.append(timer)


def _reply(future: Future[Any]) -> Reply:
    try:
        return Reply("ok", future.result())
    except Overdue:
        return Reply("late")
    except BrokenExecutor:
        raise
    except (Exception, SystemExit) as error:
        return Reply("failed", error=error)
