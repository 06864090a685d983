"""Writing files without ever losing one."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias
from uuid import uuid4

Location: TypeAlias = str | os.PathLike[str]


def check_outputs(outputs: Iterable[Location], inputs: Iterable[Location] = ()) -> None:
    """Refuse an output that cannot be written, or that is an input or another output."""
    taken = {_identity(path): f"the input {path}" for path in inputs}
    for output in outputs:
        path = _resolved(output)
        if _is_stream(output):
            continue
        if path.is_dir():
            raise ValueError(f"The output {output} is a folder. Name a file in it.")
        if not path.parent.is_dir():
            raise ValueError(f"Cannot write {output}: there is no folder {path.parent}.")
        if not all(os.access(p, os.W_OK) for p in (path, path.parent) if p.exists()):
            raise ValueError(f"Cannot write {output}: it, or its folder, is read-only.")
        if other := taken.get(_identity(path)):
            raise ValueError(f"The output {output} would overwrite {other}. Choose another name.")
        taken[_identity(path)] = f"the output {output}"


@contextmanager
def replacing(output: Location) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `output` only once it is complete."""
    if _is_stream(output):
        with Path(output).open("wb") as stream:
            yield stream
        return
    check_outputs([output])
    path = _resolved(output)
    # The leading dot hides it from a fit that reads the same folder.
    draft = path.with_name(f".quorumfit-{uuid4().hex}.part")
    try:
        with draft.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _resolved(path: Location) -> Path:
    return Path(path).expanduser().resolve()


def _is_stream(path: Location) -> bool:
    """Say whether this is a pipe or a device, which must be written to and not replaced."""
    return Path(path).is_fifo() or Path(path).is_char_device()


def _identity(location: Location) -> object:
    """Return what all names of one file share, through hard links and case-blind disks too."""
    path = _resolved(location)
    if not path.exists():
        return str(path).casefold()
    status = path.stat()
    return status.st_dev, status.st_ino
