"""Lets a caller watch the rounds of the fits that it starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from quorumfit.contracts import Progress

watcher: ContextVar[Progress | None] = ContextVar("quorumfit_progress", default=None)


@contextmanager
def watching(progress: Progress) -> Iterator[None]:
    """Report to `progress` inside the block. It may be called from any thread."""
    token = watcher.set(progress)
    try:
        yield
    finally:
        watcher.reset(token)
