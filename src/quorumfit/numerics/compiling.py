"""How every kernel is compiled."""

import gc
import hashlib
import logging
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event, serialize
from numba.core.runtime import rtsys

from quorumfit.outputs import replacing

_PATIENCE = 1.0  # seconds
_COMPILING = "quorumfit is compiling its kernels for this machine. That takes some seconds, once."


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile without the GIL, and keep the result on disk if any cache folder is writable."""
    # Each of these saves a tenth of the compile time: no kernel is called from C, and Numba
    # compiles NumPy's functions anew for each set of options. Division by zero is as in NumPy.
    options |= {"nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(**options)(function)
        with suppress(RuntimeError):  # As in a read-only container: each process compiles afresh.
            compiled._cache = _Cache(function)
        return compiled

    return decorate


class _Watch(event.Listener):
    """Says once why the program waits, if compiling goes on for longer than a moment.

    The garbage collector rests while a kernel compiles. Numba's many short-lived objects would set
    off full collections, which take an eighth of the time.
    """

    def __init__(self) -> None:
        self._depth = 0  # A kernel's callees compile within it, and Numba's lock admits one thread.
        self._started = self._seconds = 0.0
        self._was_collecting = False

    def on_start(self, compilation: Any) -> None:
        self._depth += _is_ours(compilation)
        if _is_ours(compilation) and self._depth == 1:
            self._started, self._was_collecting = time.perf_counter(), gc.isenabled()
            gc.disable()

    def on_end(self, compilation: Any) -> None:
        self._depth -= _is_ours(compilation)
        if _is_ours(compilation) and self._depth == 0:
            if self._was_collecting:
                gc.enable()
            before = self._seconds
            self._seconds += time.perf_counter() - self._started
            if before < _PATIENCE <= self._seconds:
                logging.getLogger("quorumfit").warning(_COMPILING)


def _is_ours(compilation: Any) -> bool:
    module = compilation.data["dispatcher"].py_func.__module__  # None, for generated functions.
    return str(module).startswith("quorumfit.")


event.register("numba:compile", _Watch())


class _Cache(caching.FunctionCache):
    """Numba's cache, in which any fault costs only a compilation.

    Each signature has a file of its own. Numba numbers its files through a shared index, so two
    processes that compile at once can leave one signature pointing at another's machine code.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Machine code needs only the runtime. Numba would also load its compiler, for a tenth of
        # a short command's time.
        rtsys.initialize(target_context)
        with suppress(Exception):  # Absent, or damaged in any way.
            path, stamp = self._entry(sig, target_context.codegen())
            with path.open("rb") as stream:
                if pickle.load(stream) == stamp:
                    return self._impl.rebuild(target_context, pickle.load(stream))
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        if self._impl.check_cachable(data):
            path, stamp = self._entry(sig, data.codegen)
            with suppress(OSError, ValueError):  # A full disk, or a folder that became read-only.
                self._impl.locator.ensure_cache_path()
                with replacing(path) as stream:
                    stream.write(pickle.dumps(stamp) + serialize.dumps(self._impl.reduce(data)))

    def _entry(self, sig: Any, codegen: Any) -> tuple[Path, Any]:
        """Return the file for a signature, and what must be unchanged for it to be of use."""
        key = self._index_key(sig, codegen)  # The signature, the processor and the bytecode.
        name = hashlib.sha256(repr(key[:2]).encode()).hexdigest()[:16]
        stamp = numba.__version__, self._impl.locator.get_source_stamp(), key
        return Path(self.cache_path, f"{self._impl.filename_base}.{name}.nbc"), stamp
