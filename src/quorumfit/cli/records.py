"""A fitted model as one JSON object."""

import json
import math
from typing import Any

import numpy as np

from quorumfit.estimators.summary import Summary, set_aside, set_aside_with_shards
from quorumfit.kinds import kind_of


def as_json(model: Any, summary: Summary) -> str:
    """Return strict JSON, in which a number that is not finite is null."""
    kind, shards = kind_of(model), model.shards_
    counts, aside = kind.record.counts, set_aside(shards) * kind.sets_rows_aside
    keys = kind.json_keys(summary) | {
        "rows": counts.n_rows,
        "rows_left_out": counts.n_missing,
        "outliers": counts.n_outliers,
        "set_aside_with_shards": set_aside_with_shards(shards),
        "rounds": counts.n_rounds,
        "bytes_sent": counts.bytes_sent,
        "shards": shards.assign(set_aside=aside).reset_index().to_dict("records"),
        "notes": kind.record.notes,
    }
    return json.dumps(_plain(keys), indent=2, allow_nan=False, default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
