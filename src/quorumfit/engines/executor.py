"""An engine over any `concurrent.futures.Executor`."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor, as_completed
from contextlib import suppress
from typing import Any

from quorumfit.contracts import Reply


class ExecutorEngine:
    """Submits one task a shard a round. The executor stays the user's to shut down."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def map(
        self,
        task: Callable[[Any], Any],
        shards: Mapping[int, Any],
        timeout: float | None,
        on_reply: Callable[[], None],
    ) -> dict[int, Reply]:
        futures = {self._executor.submit(task, shard): key for key, shard in shards.items()}
        replies = dict.fromkeys(shards, Reply("late"))
        try:
            with suppress(TimeoutError):
                for future in as_completed(futures, timeout):
                    error = future.exception()
                    replies[futures[future]] = (
                        Reply("failed", error=error) if error else Reply("ok", future.result())
                    )
                    on_reply()
        finally:
            for future in futures:
                future.cancel()
        return replies

    def close(self) -> None:
        """The engine started nothing of its own."""
