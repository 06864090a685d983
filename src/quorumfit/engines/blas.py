"""Keeps BLAS on one thread while shards run in parallel."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import LibController, ThreadpoolController

_lock = threading.Lock()
_original: list[int] = []
_n_holders = 0


@cache
def _libraries() -> list[LibController]:
    import scipy.linalg  # noqa: F401  # Loads SciPy's own BLAS, so that it is found too.

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(counts: list[int]) -> None:
    for library, n_threads in zip(_libraries(), counts, strict=True):
        library.set_num_threads(n_threads)
        # With a recent threadpoolctl, OpenBLAS obeys no other thread until this one lets go.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold the limit. It is process-wide, so of overlapping fits the last to end lifts it."""
    global _n_holders
    with _lock:
        if _n_holders == 0:
            # `ThreadpoolController.limit` must end in the thread in which it began.
            _original[:] = [library.get_num_threads() for library in _libraries()]
            _set_threads([1] * len(_original))
        _n_holders += 1
    try:
        yield
    finally:
        with _lock:
            _n_holders -= 1
            if _n_holders == 0:
                _set_threads(_original)
