"""Finds the files that a path, a folder or a pattern stands for."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from quorumfit.data.readers import ReadError, is_table

#: These mark the by-products of editors and of Spark.
_HIDDEN, _SET_ASIDE = (".", "~$"), "_"


class Found(NamedTuple):
    """The files to read, and those beside them that may hold rows but are not read."""

    paths: list[Path]
    passed_over: list[Path]


def find_files(entries: Iterable[Path]) -> Found:
    """Expand folders and patterns. A file that is reached twice is listed once."""
    paths: dict[Path, Path] = {}
    others: list[Path] = []
    for entry in entries:
        sorted_out = list(_expand(entry))
        taken = [path for path, is_taken in sorted_out if is_taken]
        if not taken:
            raise ReadError(_nothing_in(entry, [path for path, _ in sorted_out]))
        for path in taken:
            paths.setdefault(Path(os.path.realpath(path)), path.absolute())
        others += [path for path, is_taken in sorted_out if not is_taken]
    if not paths:
        raise ValueError("No file was given.")
    if not any(map(os.path.lexists, paths)):
        raise ReadError(f"{next(iter(paths.values()))} does not exist.")
    passed_over = [p.absolute() for p in others if Path(os.path.realpath(p)) not in paths]
    return Found(list(paths.values()), list(dict.fromkeys(passed_over)))


def _expand(entry: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each file of interest, with whether it is to be read."""
    if entry.is_dir():
        yield from _walk(entry, set())
    elif entry.exists() or glob.escape(str(entry)) == str(entry):
        yield entry, True
    else:
        # A name that the pattern spells out, or whose first letter it does, is wanted.
        wants = any(
            part.startswith(_SET_ASIDE) and glob.escape(part) != part for part in entry.parts
        )
        for match in sorted(map(Path, glob.glob(str(entry), recursive=True))):  # noqa: PTH207
            matched = [part for part in match.parts if part not in entry.parts]
            if any(part.startswith("~$") for part in matched):
                continue
            if not wants and any(part.startswith(_SET_ASIDE) for part in matched):
                yield from _set_aside(match)
            else:
                yield from _walk(match, set()) if match.is_dir() else [(match, True)]


def _walk(folder: Path, above: set[Path]) -> Iterator[tuple[Path, bool]]:
    if (real := folder.resolve()) in above:  # A link back to a folder that is being read.
        return
    if not os.access(folder, os.R_OK | os.X_OK):
        yield folder, False
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(_HIDDEN):
            continue
        if path.name.startswith(_SET_ASIDE):
            yield from _set_aside(path)
        else:
            yield from _walk(path, above | {real}) if path.is_dir() else [(path, is_table(path))]


def _set_aside(path: Path) -> list[tuple[Path, bool]]:
    """A marker such as _SUCCESS holds no rows, and needs no mention."""
    return [(path, False)] if path.is_dir() or is_table(path) else []


def _nothing_in(entry: Path, others: list[Path]) -> str:
    if not entry.is_dir():
        return f"No file matches {entry}."
    if not others:
        return f"The folder {entry} holds no file."
    return (
        f"The folder {entry} holds no file that is named as a table. To read others, such as "
        f"{others[0].name}, name them or give a pattern."
    )
