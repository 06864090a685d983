"""How every kernel is compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile without the GIL, and keep the result on disk if any cache folder is writable."""

    def decorate(function: Callable[..., Any]) -> Any:
        # No kernel is called from C, and the wrapper for that takes a tenth of the compile time.
        compile_ = partial(njit, nogil=True, no_cfunc_wrapper=True, **options)
        try:
            return compile_(cache=True)(function)
        except RuntimeError:  # As in a read-only container: each process then compiles afresh.
            return compile_()(function)

    return decorate
