"""The shape of every stored array. Compiled kernels check no bounds, so loading must."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from quorumfit.data.schema import Schema

# One letter an axis. The schema fixes p (numeric columns), t (terms) and y (targets).
# Any other letter need only mean one length throughout a file.
_LINEAR = {
    "origin": "p",
    "scale": "p",
    "theta": "t",
    "covariance": "tt",
    "cluster_covariance": "tt",
    "free": "t",
    "estimable": "t",
    "seen": "t",
}
_FRAME = {"center": "p", "scale": "p", "tied": "p", "target_center": "y", "target_scale": "y"}
_CLOUD = {
    "space": {"frame": _FRAME, "steps": "p", "rounding": "p"},
    "cloud": {"center": "p", "axes": "pa", "variances": "a", "spreads": "p"},
    "calibration": {"dispersions": "2"},
    "gate": {"ruler": {"projection": "it", "mix": "3i"}, "limits": "33"},
    "shard_positions": "s",
    "shard_centers": "sp",
}
SHAPES: dict[str, dict[str, Any]] = {
    "regression": {"linear": _LINEAR, "center": "p", "information": "tt", "shard_thetas": "st"},
    "pca": _CLOUD,
    "covariance": _CLOUD,
    "logistic": {
        "logits": _LINEAR,
        "frame": _FRAME,
        "estimate": {
            "parameters": "e",
            "shares": "c",
            "class_weights": "c",
            "guard": {"bunches": "bt"},
            "trust": "h",
        },
        "shard_thetas": "slt",
    },
}


def check_shapes(kind: str, schema: Schema, fit: Any, n_shards: int) -> None:
    """Refuse a fit whose arrays do not suit its columns, or one another."""
    _check_schema(kind, schema)
    n_numbers = len(schema.numbers)
    n_terms = 1 + n_numbers + sum(len(column.levels) for column in schema.categories)
    sizes = {"p": n_numbers, "t": n_terms, "y": len(schema.targets), "2": 2, "3": 3}
    if kind == "covariance":
        sizes["a"] = n_numbers
    if kind == "logistic":
        n_classes = _count_classes(schema, fit)
        sizes |= {"c": n_classes, "e": (n_classes - 1) * n_terms + n_classes}
        sizes |= {"h": fit.estimate.guard.n_shells, "l": len(fit.logits)}
    for name, array, axes in _arrays(fit, SHAPES[kind]):
        pairs = zip(axes, array.shape, strict=False)
        if array.ndim != len(axes) or any(sizes.setdefault(axis, n) != n for axis, n in pairs):
            raise ValueError(f"the shape of {name}, {array.shape}, does not suit the rest")
    positions = getattr(fit, "shard_positions", np.arange(0))
    if sizes.get("s", 0) > n_shards or ((positions < 0) | (positions >= n_shards)).any():
        raise ValueError("it has estimates from shards that it does not list")
    if "a" in sizes and not (1 <= fit.space.n_components <= sizes["a"] <= n_numbers and sizes["i"]):
        raise ValueError("its number of components does not suit its axes")


def _count_classes(schema: Schema, fit: Any) -> int:
    n_targets, estimate = len(schema.targets), fit.estimate
    counts = {len(target.levels) for target in schema.targets}
    n_classes = max(counts)
    lengths = set(map(len, (estimate.parameters, estimate.shares, estimate.class_weights)))
    is_one_choice = n_targets == 1 and n_classes > 2
    if not (is_one_choice or counts == {2}) or lengths != {n_targets}:
        raise ValueError("its classes do not suit its targets")
    if len(fit.logits) != (n_classes if is_one_choice else n_targets):
        raise ValueError("its coefficients do not suit its classes")
    if fit.frame.target_center.any() or (fit.frame.target_scale != 1).any():
        raise ValueError("it rescales its labels")
    return n_classes


def _check_schema(kind: str, schema: Schema) -> None:
    columns = (*schema.features, *schema.targets)
    hash(columns)  # A name or level that is a list raises.
    suits = {
        "regression": [column.kind != "category" for column in schema.targets] == [True],
        "logistic": {column.kind for column in schema.targets} == {"category"},
    }.get(kind, not schema.targets and not schema.categories)
    if not schema.features or not suits:
        raise ValueError(f"its columns do not suit a {kind} model")
    if len({column.name for column in schema.features}) < len(schema.features):
        raise ValueError("a column is listed twice")
    if any((column.kind == "category") != bool(column.levels) for column in columns):
        raise ValueError("a column's levels do not suit its kind")
    if any(len(set(column.levels)) < len(column.levels) for column in columns):
        raise ValueError("a level is listed twice")


def _arrays(record: Any, shapes: dict[str, Any]) -> Iterator[tuple[str, Any, str]]:
    for field in fields(record):
        value = getattr(record, field.name)
        for part in value if isinstance(value, tuple) else [value]:
            if is_dataclass(part):
                yield from _arrays(part, shapes.get(field.name, {}))
            elif isinstance(part, np.ndarray):
                yield field.name, part, shapes[field.name]
