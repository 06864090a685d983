"""Records as JSON and raw bytes.

The annotations of the records decide what is built. The file never names a class.
"""

import math
from collections.abc import Hashable
from dataclasses import is_dataclass
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.storage.labels import read_label, write_label

_ARRAYS: dict[Any, str] = {Floats: "float64", Ints: "int64", Flags: "bool"}
_NOT_FINITE = ("nan", "inf", "-inf")


class Writer:
    """Turns values into JSON, and collects the bytes of their arrays in `payload`."""

    def __init__(self) -> None:
        self.payload: list[bytes] = []

    def write(self, value: Any, hint: Any) -> Any:
        """Return the JSON for a value that has this annotation."""
        origin, arguments = get_origin(hint), get_args(hint)
        if hint in _ARRAYS:
            return self._array(np.asarray(value), _ARRAYS[hint])
        if fields := _fields(hint):
            return {name: self.write(getattr(value, name), kind) for name, kind in fields.items()}
        if origin in (list, tuple):
            return [self.write(item, arguments[0]) for item in value]
        if origin is dict:
            return {key: self.write(item, arguments[1]) for key, item in value.items()}
        if hint in (Any, Hashable) or origin is Literal:
            return write_label(value)
        if hint is float and not math.isfinite(value):
            return str(float(value))
        return {bool: bool, int: int, float: float, str: str}[hint](value)

    def _array(self, array: NDArray[Any], dtype: str) -> dict[str, Any]:
        # BLAS rounds differently in each order, and predictions must not change at all.
        order: Any = "F" if np.isfortran(array) else "C"
        self.payload.append(array.astype(_little_endian(dtype)).tobytes(order))
        return {"dtype": dtype, "shape": array.shape, "order": order}


class Reader:
    """Undoes a `Writer`. Each byte is used once, so the arrays are no larger than the file."""

    def __init__(self, payload: memoryview) -> None:
        self._left = payload

    def read(self, stored: Any, hint: Any) -> Any:
        """Return the value that has this annotation."""
        origin, arguments = get_origin(hint), get_args(hint)
        if hint in _ARRAYS:
            return self._array(_of_type(stored, dict), _ARRAYS[hint])
        if fields := _fields(hint):
            if odd := set(_of_type(stored, dict)) ^ set(fields):
                raise ValueError(f"the entries {sorted(odd)} are missing or unknown")
            return hint(**{name: self.read(item, fields[name]) for name, item in stored.items()})
        if origin in (list, tuple):
            return origin(self.read(item, arguments[0]) for item in _of_type(stored, list))
        if origin is dict:
            pairs = _of_type(stored, dict).items()
            return {key: self.read(item, arguments[1]) for key, item in pairs}
        if hint in (Any, Hashable):
            return read_label(stored)
        if origin is Literal:
            if stored not in arguments:
                raise ValueError(f"{stored!r} is none of {arguments}")
            return stored
        if hint is float and (stored in _NOT_FINITE or type(stored) is int):
            return float(stored)
        if hint is int and not 0 <= _of_type(stored, int) < 2**63:
            raise ValueError("a count is out of range")
        return _of_type(stored, hint)

    def finish(self) -> None:
        """Refuse bytes that belong to no array."""
        if len(self._left):
            raise ValueError("it is longer than its arrays")

    def _array(self, stored: dict[str, Any], dtype: str) -> NDArray[Any]:
        shape = self.read(stored["shape"], list[int])
        if stored["dtype"] != dtype or stored["order"] not in ("C", "F") or len(shape) > 8:
            raise ValueError("an array has the wrong type")
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if n_bytes > len(self._left):
            raise ValueError("an array is larger than the file")
        cells = np.frombuffer(self._left[:n_bytes], _little_endian(dtype))
        self._left = self._left[n_bytes:]
        return cells.astype(dtype).reshape(shape, order=stored["order"])


@cache
def _fields(hint: Any) -> dict[str, Any]:
    """Return the annotations of a dataclass or a named tuple, and none for anything else."""
    return get_type_hints(hint) if is_dataclass(hint) or hasattr(hint, "_fields") else {}


def _little_endian(dtype: str) -> np.dtype[Any]:
    return np.dtype("u1" if dtype == "bool" else dtype).newbyteorder("<")


def _of_type(stored: Any, kind: type) -> Any:
    if type(stored) is not kind:
        raise TypeError(f"a {type(stored).__name__} stands where a {kind.__name__} belongs")
    return stored
