"""Save and load fitted models, in a format that holds no code and no training rows."""

from typing import Any

import msgspec

import quorumfit as qf
from quorumfit.kinds import KINDS, kind_named, kind_of
from quorumfit.outputs import Location
from quorumfit.records import ModelRecord
from quorumfit.storage import container, encoding
from quorumfit.storage.container import ModelFileError
from quorumfit.storage.labels import read_label, relabelled, write_label
from quorumfit.storage.migrations import migrated
from quorumfit.storage.redaction import redacted

__all__ = ["ModelFileError", "load", "save"]

_DAMAGE = (
    msgspec.MsgspecError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    RecursionError,
)


def save(model: Any, path: Location) -> None:
    """Write a fitted model to a file. An earlier file stays whole until the new one is complete.

    Parameters
    ----------
    model : any of the `Robust…` estimators, or a CellCleaner
        Its `engine`, its `outlier_mask_` and the messages of shards' errors are not saved.
    path : str or Path
        By custom it ends in `.qf`.
    """
    _require_savable(model)
    record = kind_of(model).record
    model._check_parameters()
    container.write(path, *encoding.encode(relabelled(redacted(record), write_label)))


def load(path: Location) -> Any:
    """Read a model that `save` wrote, in this release or an earlier one. Nothing in it is run.

    Raises
    ------
    ModelFileError
        If the file is no model, is damaged, or needs a newer quorumfit. It is a `ValueError`.
    """
    version, text, payload = container.read(path)
    try:
        stored = migrated(encoding.decode(text, payload), version)
        # Only when it is not strict does msgspec read "inf" and "nan" as numbers.
        record = relabelled(msgspec.convert(stored, ModelRecord, strict=False), read_label)
        return kind_named(record.kind).restored(record)
    except _DAMAGE as error:
        raise container.damaged(path, str(error)[:200].rstrip(".")) from error


def _require_savable(model: Any) -> None:
    name, known = type(model).__name__, [kind.estimator for kind in KINDS]
    if name in known and type(model) is getattr(qf, name):
        return
    if isinstance(model, qf.DistributedRobust):
        raise TypeError(
            "A DistributedRobust cannot be saved, because its learner is code and a model file "
            "holds none. Store its estimator_ as that learner's library advises, or use pickle."
        )
    raise TypeError(f"save(model, path) takes a {', '.join(known)}, but was given a {name}.")
