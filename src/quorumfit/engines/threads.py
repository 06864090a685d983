"""The default engine: threads in this process."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from quorumfit.contracts import Reply


def attempt(task: Callable[[Any], Any], shard: Any) -> Reply:
    """Run the task on one shard, and turn its failure into a reply."""
    try:
        return Reply("ok", task(shard))
    except Exception as error:
        return Reply("failed", error=error)


class ThreadEngine:
    """Runs shards on daemon threads, so that a hung task cannot keep the process alive."""

    def __init__(self, n_threads: int | None = None) -> None:
        self._n_threads = n_threads or _usable_cores()

    def map(
        self,
        task: Callable[[Any], Any],
        shards: Mapping[int, Any],
        timeout: float | None,
        on_reply: Callable[[], None],
    ) -> dict[int, Reply]:
        waiting = deque(shards)
        started: dict[int, float] = {}
        replies: dict[int, Reply] = {}
        finished = threading.Event()

        def record(key: int, reply: Reply) -> bool:
            first = replies.setdefault(key, reply) is reply
            if first:
                on_reply()
            if len(replies) == len(shards):
                finished.set()
            return first

        def work() -> None:
            while True:
                try:
                    key = waiting.popleft()
                except IndexError:
                    return
                started[key] = time.monotonic()
                if not record(key, attempt(task, shards[key])):
                    return  # Too late: another thread has taken this one's place.

        n_threads = min(self._n_threads, len(shards))
        try:
            for _ in range(n_threads - (timeout is None)):
                threading.Thread(target=work, daemon=True).start()
            if timeout is None:
                work()
            while shards and not finished.wait(None if timeout is None else timeout / 20):
                for key, start in started.copy().items():
                    overdue = timeout is not None and time.monotonic() - start > timeout
                    if overdue and record(key, Reply("late")):
                        threading.Thread(target=work, daemon=True).start()
        finally:
            waiting.clear()  # After Ctrl-C, no further task starts.
        return replies

    def close(self) -> None:
        """Threads end with their round, so nothing is left to release."""


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
