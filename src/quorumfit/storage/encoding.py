"""A record as strict JSON, and its arrays as raw bytes. The file never names a class."""

import json
import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from quorumfit.records.parts import Count, Record, require


class _Array(Record, frozen=True):
    """What stands for an array in the JSON."""

    dtype: Literal["float64", "int64", "bool"]
    shape: Annotated[list[Count], msgspec.Meta(max_length=8)]
    order: Literal["C", "F"]


def encode(record: Record) -> tuple[dict[str, Any], list[bytes]]:
    """Return what goes into the JSON, and the bytes of its arrays in the same order."""
    payload = []

    def describe(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value.item() if isinstance(value, np.generic) else str.__str__(value)
        dtype: Any = {"f": "float64", "i": "int64", "b": "bool"}[value.dtype.kind]
        # BLAS rounds differently in each order, and predictions must not change at all.
        order: Any = "F" if np.isfortran(value) else "C"
        payload.append(value.astype(_little_endian(dtype)).tobytes(order))
        return _Array(dtype, list(value.shape), order)

    return _strict(msgspec.to_builtins(record, enc_hook=describe)), payload


def decode(text: bytes, payload: memoryview) -> Any:
    """Parse the JSON, with arrays in their places. Each byte is used once, which bounds them."""

    def fill(entries: dict[str, Any]) -> Any:
        nonlocal payload
        if entries.keys() != set(_Array.__struct_fields__):
            return entries
        array = msgspec.convert(entries, _Array)
        n_bytes = math.prod(array.shape) * np.dtype(array.dtype).itemsize
        require(n_bytes <= len(payload), "an array is larger than the file")
        cells = np.frombuffer(payload[:n_bytes], _little_endian(array.dtype))
        payload = payload[n_bytes:]
        return cells.astype(array.dtype).reshape(array.shape, order=array.order)

    stored = json.loads(text, object_hook=fill)
    require(not payload, "it is longer than its arrays")
    return stored


def _strict(value: Any) -> Any:
    """Spell the numbers that JSON lacks."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _little_endian(dtype: str) -> np.dtype[Any]:
    return np.dtype("u1" if dtype == "bool" else dtype).newbyteorder("<")
