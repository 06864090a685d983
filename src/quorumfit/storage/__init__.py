"""Save and load fitted models, in a format that holds no code and no training rows."""

import json
from dataclasses import dataclass
from typing import Any, get_type_hints

import numpy as np

import quorumfit as qf
from quorumfit.data.schema import Schema
from quorumfit.estimators.roll import Entry
from quorumfit.outputs import Location
from quorumfit.storage import container
from quorumfit.storage.container import ModelFileError
from quorumfit.storage.migrations import migrated
from quorumfit.storage.shapes import check_shapes
from quorumfit.storage.values import Reader, Writer

__all__ = ["ModelFileError", "load", "save"]

#: What the file calls each kind of model, and its public name.
_KINDS = {
    "regression": "RobustRegression",
    "pca": "RobustPCA",
    "covariance": "RobustCovariance",
    "logistic": "RobustLogisticRegression",
}
_COUNTS = ("n_rows", "n_missing", "n_outliers", "n_rounds", "bytes_sent")


@dataclass(frozen=True)
class _Record:
    """All of a model but its fit, whose type depends on the kind."""

    kind: str
    parameters: dict[str, Any]
    schema: Schema
    labels: list[Any]
    shards: list[Entry]
    counts: dict[str, int]
    notes: list[str]


def save(model: Any, path: Location) -> None:
    """Write a fitted model to a file. An earlier file stays whole until the new one is complete.

    Parameters
    ----------
    model : RobustRegression, RobustPCA, RobustCovariance or RobustLogisticRegression
        Its `engine` and `outlier_mask_` are not saved.
    path : str or Path
        By custom it ends in `.qf`.
    """
    kind = _kind_of(model)
    model._require_fit()
    model._check_parameters()
    parameters = model.get_params()
    del parameters["engine"]
    if hasattr(parameters["random_state"], "random"):  # A generator's state is no parameter.
        parameters["random_state"] = None
    counts = {name: getattr(model, f"{name}_") for name in _COUNTS}
    record = _Record(
        kind, parameters, model.schema_, model._labels, model._roll, counts, model.notes_
    )
    writer = Writer()
    header = writer.write(record, _Record) | {"fit": writer.write(model._fit, type(model._fit))}
    container.write(path, header, writer.payload)


def load(path: Location) -> Any:
    """Read a model that `save` wrote. Nothing in the file is run.

    Raises
    ------
    ModelFileError
        If the file is no model, is damaged, or needs a newer quorumfit. It is a `ValueError`.
    """
    version, text, payload = container.read(path)
    try:
        return _restore(migrated(json.loads(text), version), Reader(payload))
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise container.damaged(path, str(error)[:200].rstrip(".")) from error


def _kind_of(model: Any) -> str:
    name = type(model).__name__
    for kind, public_name in _KINDS.items():
        if name == public_name and type(model) is getattr(qf, name):
            return kind
    if isinstance(model, qf.DistributedRobust):
        raise TypeError(
            "A DistributedRobust cannot be saved, because its learner is code and a model file "
            "holds none. Store its estimator_ as that learner's library advises, or use pickle."
        )
    raise TypeError(
        f"save(model, path) takes a {', '.join(_KINDS.values())}, but was given a {name}."
    )


def _restore(header: dict[str, Any], reader: Reader) -> Any:
    fields = {**header}
    stored_fit = fields.pop("fit")
    record = reader.read(fields, _Record)
    if record.kind not in _KINDS:
        raise ValueError(f"it holds a kind of model that is unknown here, {record.kind!r}")
    estimator = getattr(qf, _KINDS[record.kind])
    fit = reader.read(stored_fit, get_type_hints(estimator)["_fit"])
    reader.finish()
    check_shapes(record.kind, record.schema, fit, len(record.labels))
    if len(record.labels) != len(record.shards) or record.counts["n_rows"] < 1:
        raise ValueError("its counts of shards and rows do not add up")
    if not {shard.status for shard in record.shards} <= {"ok", "rejected", "failed", "late"}:
        raise ValueError("a shard has an unknown status")

    model = estimator(**record.parameters, engine=None)
    model._check_parameters()
    model._adopt_schema(record.schema)
    with np.errstate(all="ignore"):
        model._adopt(fit)
    model._labels, model._roll, model.notes_ = record.labels, record.shards, record.notes
    for name in _COUNTS:
        setattr(model, f"{name}_", record.counts[name])
    return model
