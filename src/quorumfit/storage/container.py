"""The outside of a model file: a signature, a checksum, a line of JSON and the arrays' bytes."""

import json
import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from quorumfit.outputs import Location, replacing

VERSION = 4
_SIGNATURE = re.compile(rb"quorumfit model (\d{1,9})\r?\n")
#: Parsed JSON takes many times its size. Ten thousand shards take about one megabyte.
_MAX_HEADER_BYTES = 2**25


class ModelFileError(ValueError):
    """A file that is no model, is damaged, or was written by a newer quorumfit."""


def write(path: Location, header: dict[str, Any], payload: Sequence[bytes]) -> None:
    """Write a whole file."""
    text = json.dumps(header, allow_nan=False, separators=(",", ":")).encode()
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"The model's names, levels and shard labels take over {_MAX_HEADER_BYTES >> 20} MB, "
            "which is the limit. Shorten them."
        )
    body = b"".join([text, b"\n", *payload])
    with replacing(path) as stream:
        stream.write(b"quorumfit model %d\n" % VERSION + _checksum(body))
        stream.write(body)


def read(path: Location) -> tuple[int, bytes, memoryview]:
    """Return the version, the line of JSON and the bytes after it, if they pass the checksum."""
    with Path(path).expanduser().open("rb") as stream:
        signature = _SIGNATURE.fullmatch(stream.readline(32))
        if not signature:
            raise ModelFileError(
                f"{path} is not a quorumfit model, or its start is damaged. A model file is "
                "written by quorumfit.save or by the option --save."
            )
        if (version := int(signature[1])) > VERSION:
            raise ModelFileError(
                f"{path} is in version {version} of the model format, which is newer than this "
                f"quorumfit reads (version {VERSION}). Upgrade quorumfit."
            )
        checksum, body = stream.readline(80), stream.read()
    if version < 1 or checksum != _checksum(body):
        raise damaged(path, "it was cut short or changed after it was saved")
    end = body.find(b"\n", 0, _MAX_HEADER_BYTES + 1)
    if end < 0:
        raise damaged(path, "its description has no end")
    return version, body[:end], memoryview(body)[end + 1 :]


def damaged(path: Location, cause: str) -> ModelFileError:
    """Return the error for a file that began as a model."""
    return ModelFileError(f"{path} is damaged: {cause}. Copy it again, or refit and save.")


def _checksum(body: bytes) -> bytes:
    return f"sha256 {sha256(body).hexdigest()}\n".encode()
