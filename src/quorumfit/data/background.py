"""Reading that goes on while the caller does something else."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Start a call. Unlike an executor's, its thread cannot keep the process alive if it hangs."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Make each item while the one before it is in use. No item may be None."""
    item = next(items, None)
    while item is not None:
        following = in_background(next, items, None)
        try:
            yield item
        finally:
            wait([following])
        item = following.result()
