"""The default engine: threads in this process. Other engines use it inside their workers."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import copy_context
from typing import Any

from quorumfit.contracts import Reply

#: Tasks of fewer seconds may be mostly Python, which one thread runs faster than several do.
_BRIEF = 0.003
#: A thread that computes for less than this share of a task is waiting for the interpreter's lock.
_LEAST_BUSY = 0.7


def attempt(task: Callable[[Any], Any], shard: Any) -> Reply:
    """Run the task on one shard, and turn its failure into a reply."""
    try:
        return Reply("ok", task(shard))
    except (Exception, SystemExit) as error:
        return Reply("failed", error=error)


class ThreadEngine:
    """Runs shards on daemon threads, so that a hung task cannot keep the process alive."""

    is_local = True
    notes = ()

    def __init__(self, n_threads: int | None = None) -> None:
        self._n_threads = n_threads or usable_cores()

    def map(
        self,
        task: Callable[[Any], Any],
        shards: Mapping[int, Any],
        timeout: float | None,
        on_reply: Callable[[], None] = lambda: None,
        budget: float = math.inf,
    ) -> dict[int, Reply]:
        """As `Engine.map`, but shards not started within `budget` seconds get no reply."""
        if len(shards) == 1 and timeout is None:
            replies = {key: attempt(task, shard) for key, shard in shards.items()}
            on_reply()
            return replies
        n_threads = min(self._n_threads, len(shards))
        run = _Run(task, shards, on_reply, time.monotonic() + budget)
        try:
            if timeout is None:
                run.lead(n_threads - 1)
            else:
                for _ in range(n_threads):
                    _started(run.work)
            return run.wait(timeout)
        finally:
            run.waiting.clear()  # After Ctrl-C, no further task starts.

    def close(self) -> None:
        """Threads end with their round, so nothing is left to release."""


class _Run:
    """One round's work. A task's clock starts when it does."""

    def __init__(
        self,
        task: Callable[[Any], Any],
        shards: Mapping[int, Any],
        on_reply: Callable[[], None],
        last_start: float,
    ) -> None:
        self.waiting = deque(shards)
        self._task, self._shards, self._on_reply = task, shards, on_reply
        self._last_start = last_start
        self._running: dict[int, float] = {}
        self._replies: dict[int, Reply] = {}
        self._changed = threading.Condition()

    def lead(self, n_helpers: int) -> None:
        """Work in this thread, with helpers for as long as the tasks are worth sharing."""
        helpers: list[threading.Thread] = []
        is_long = True
        while self.waiting:
            if is_long and len(self.waiting) > 1:
                helpers = [helper for helper in helpers if helper.is_alive()]
                helpers += [_started(self._help) for _ in range(n_helpers - len(helpers))]
            start = time.monotonic()
            self._run_next()
            is_long = time.monotonic() - start > _BRIEF

    def work(self) -> None:
        while self._run_next():
            pass

    def _help(self) -> None:
        is_useful = True
        while is_useful:
            start, busy = time.monotonic(), time.thread_time()
            has_run = self._run_next()
            seconds, busy = time.monotonic() - start, time.thread_time() - busy
            is_useful = has_run and (seconds > _BRIEF or busy > _LEAST_BUSY * seconds)

    def wait(self, timeout: float | None) -> dict[int, Reply]:
        with self._changed:
            while self._running or self.waiting:
                self._changed.wait(None if timeout is None else timeout / 20)
                for key, start in list(self._running.items()):
                    if timeout is not None and time.monotonic() - start > timeout:
                        self._record(key, Reply("late"))
                        _started(self.work)
        return self._replies

    def _run_next(self) -> bool:
        """Say whether there was a task, and it ended before this thread was replaced as late."""
        with self._changed:
            if not self.waiting:
                return False
            key = self.waiting.popleft()
            self._running[key] = time.monotonic()
        return self._record(key, attempt(self._task, self._shards[key]))

    def _record(self, key: int, reply: Reply) -> bool:
        with self._changed:
            if self._running.pop(key, None) is None:
                return False
            self._replies[key] = reply
            if time.monotonic() > self._last_start:
                self.waiting.clear()
            if not self._running and not self.waiting:
                self._changed.notify()
            self._on_reply()
        return True


def _started(work: Callable[[], None]) -> threading.Thread:
    # A partition's task finds its Dask worker through a context variable.
    thread = threading.Thread(target=copy_context().run, args=[work], daemon=True)
    thread.start()
    return thread


def usable_cores() -> int:
    """Count the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
