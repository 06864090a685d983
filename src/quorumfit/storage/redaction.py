"""Keeps the messages of shards' errors out of a model file: they can quote rows and paths."""

import re

from msgspec.structs import replace

from quorumfit.estimators.roll import roll_notes
from quorumfit.records.model import ModelRecord, Shard

_FAULT = re.compile(r"(recovered after: )?(.*?)( \(\w+ round\))?", re.DOTALL)
#: What may stay of a cause: the driver's own words, or the name of an exception.
_HARMLESS = re.compile(
    r"(no reply within \S+ s|its reply failed screening: .*|(its|two) (rows|workers?) [a-z ,]+)\Z"
    r"|[A-Z]\w*(?=: |\Z)"
)
_FAILURES = re.compile(r"\d+ of \d+ shards failed: ")


def redacted(record: ModelRecord) -> ModelRecord:
    """Cut each error down to its type and its round, in the shards' reasons and in the notes."""
    shards = [replace(shard, reason=_reason(shard)) for shard in record.shards]
    if all(a.reason == b.reason for a, b in zip(shards, record.shards, strict=True)):
        return record
    retold = roll_notes([shard.label for shard in shards], [shard.restored() for shard in shards])
    failures = next(filter(_FAILURES.match, retold), "")
    notes = [failures if _FAILURES.match(note) else note for note in record.notes]
    return replace(record, shards=shards, notes=notes)


def _reason(shard: Shard) -> str:
    parts = _FAULT.fullmatch(shard.reason)
    assert parts is not None
    recovery, cause, stage = parts.groups("")
    if not recovery and shard.status != "failed":
        return shard.reason
    harmless = _HARMLESS.match(cause)
    return f"{recovery}{harmless[0] if harmless else 'an error'}{stage}"
