"""Writing files without ever losing one."""

import os
import re
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias
from uuid import uuid4

Location: TypeAlias = str | os.PathLike[str]

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(?:dev|proc/self)/fd/(\d+)")
_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def check_outputs(outputs: Iterable[Location], inputs: Iterable[Location] = ()) -> None:
    """Refuse an output that cannot be written, or that is an input or another output."""
    taken = {_identity(path): f"the input {path}" for path in inputs}
    for output in outputs:
        path = _resolved(output)
        if _is_stream(output):
            continue
        if _descriptor(output) is None:
            _check_replaceable(output, path)
        if other := taken.get(_identity(path)):
            raise ValueError(f"The output {output} would overwrite {other}. Choose another name.")
        taken[_identity(path)] = f"the output {output}"


@contextmanager
def replacing(output: Location) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `output` only once it is complete."""
    descriptor = _descriptor(output)
    if descriptor is not None or _is_stream(output):
        # Opening /dev/stdout by its name would empty a file that the shell is appending to.
        with open(output if descriptor is None else os.dup(descriptor), "wb") as stream:  # noqa: PTH123
            yield stream
        return
    path = _resolved(output)
    _check_replaceable(output, path)
    # The leading dot hides it from a fit that reads the same folder.
    with _temporary(path.with_name(f".quorumfit-{uuid4().hex}.part")) as draft:
        with draft.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)


@contextmanager
def _temporary(path: Path) -> Iterator[Path]:
    """Remove a file afterwards, also when a signal ends the process and so skips `finally`."""

    def end(number: int, frame: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    can_listen = threading.current_thread() is threading.main_thread()
    fatal = [one for one in _ENDINGS if can_listen and signal.getsignal(one) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, end)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _check_replaceable(output: Location, path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"The output {output} is a folder. Name a file in it.")
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {output}: there is no folder {path.parent}.")
    if not all(os.access(p, os.W_OK) for p in (path, path.parent) if p.exists()):
        raise ValueError(f"Cannot write {output}: it, or its folder, is read-only.")


def _descriptor(output: Location) -> int | None:
    """Return the open file of this process that a name such as /dev/stdout stands for."""
    path = Path(output)
    if named := _DESCRIPTOR.fullmatch(Path(os.path.normpath(path)).as_posix()):
        return int(named[2] or {"out": 1, "err": 2}[named[1]])
    is_link = path.is_symlink() and path.exists()
    return _descriptor(path.parent / path.readlink()) if is_link else None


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
