"""Names, levels, classes and parameters as JSON. Each comes back equal, and of its own type."""

import datetime as dt
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd
from msgspec.structs import replace

from quorumfit.records.model import ModelRecord, Variable


class _Tagged(NamedTuple):
    """A type that JSON lacks. It is stored as {tag: parts}, and each part is a label."""

    type: type
    parts: Callable[[Any], Any]
    build: Callable[..., Any]


def _iso(value: Any) -> list[str]:
    return [value.isoformat()]


def _text(value: Any) -> list[str]:
    return [str(value)]


# A subclass comes before its parent.
_TAGS = {
    "float": _Tagged(float, _text, float),
    "decimal": _Tagged(Decimal, _text, Decimal),
    "uuid": _Tagged(UUID, _text, lambda text: UUID(str(text))),
    "bytes": _Tagged(bytes, lambda value: [value.hex()], bytes.fromhex),
    "timestamp": _Tagged(pd.Timestamp, _iso, pd.Timestamp),
    "datetime": _Tagged(dt.datetime, _iso, dt.datetime.fromisoformat),
    "date": _Tagged(dt.date, _iso, dt.date.fromisoformat),
    "time": _Tagged(dt.time, _iso, dt.time.fromisoformat),
    "duration": _Tagged(pd.Timedelta, lambda value: [value.value], pd.Timedelta),
    "timedelta": _Tagged(dt.timedelta, lambda v: [v.days, v.seconds, v.microseconds], dt.timedelta),
    "period": _Tagged(
        pd.Period,
        lambda v: [v.ordinal, v.freqstr],
        lambda at, step: pd.Period(ordinal=at, freq=step),
    ),
    "interval": _Tagged(pd.Interval, lambda v: [v.left, v.right, v.closed], pd.Interval),
    "tuple": _Tagged(tuple, list, lambda *items: items),
    "list": _Tagged(list, list, lambda *items: list(items)),
    "mapping": _Tagged(dict, dict.items, lambda *pairs: dict(pairs)),
}


def write_label(value: Any) -> Any:
    """Return the JSON for a value."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pd.Index([value])[0]
    elif isinstance(value, np.generic):
        value = value.item()
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if value is None or is_number or isinstance(value, str):
        return value
    for tag, tagged in _TAGS.items():
        if isinstance(value, tagged.type):
            return {tag: [write_label(part) for part in tagged.parts(value)]}
    raise TypeError(
        f"{value!r} is a {type(value).__name__}, which a model file cannot hold as a name, level "
        "or parameter. Convert it to text or a number, and fit again."
    )


def read_label(stored: Any) -> Any:
    """Undo `write_label`."""
    if not isinstance(stored, dict | list):
        return stored
    if isinstance(stored, list) or len(stored) != 1 or not set(stored) <= set(_TAGS):
        raise ValueError("a name or level has an unknown type")
    ((tag, parts),) = stored.items()
    return _TAGS[tag].build(*map(read_label, parts))


def relabelled(record: ModelRecord, convert: Callable[[Any], Any]) -> ModelRecord:
    """Apply `write_label` or `read_label` to every label of a record."""

    def each(columns: list[Variable]) -> list[Variable]:
        return [replace(c, name=convert(c.name), levels=[*map(convert, c.levels)]) for c in columns]

    schema = record.schema
    return replace(
        record,
        parameters={name: convert(value) for name, value in record.parameters.items()},
        schema=replace(schema, features=each(schema.features), targets=each(schema.targets)),
        shards=[replace(shard, label=convert(shard.label)) for shard in record.shards],
    )
