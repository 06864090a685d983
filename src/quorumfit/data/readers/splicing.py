"""Copies a text file character by character, except for the cells that are to change."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TextIO

import pyarrow as pa

from quorumfit.data.options import ReadError
from quorumfit.data.readers.edits import Edit, EditedPiece

#: The new text of some cells of one row, by their columns' positions.
Cells = dict[int, str]

_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_WRAPPING = re.compile(r'(\s*)("?).*?(\s*)', re.DOTALL)


def by_row(
    pieces: Iterable[EditedPiece], spell: Callable[[pa.ChunkedArray, Edit], pa.Array]
) -> Iterator[Cells | None]:
    """Yield each row's new cells, if it has any. `spell` is given a column and its edit."""
    for piece in pieces:
        rows: dict[int, Cells] = defaultdict(dict)
        for edit in piece.edits:
            texts = spell(piece.original.column(edit.position), edit).to_pylist()
            for row, text in zip(edit.rows.tolist(), texts, strict=True):
                rows[row][edit.position] = text
        yield from map(rows.get, range(len(piece.original)))


def splice(
    records: Iterator[tuple[str, bool]],
    changes: Iterable[Cells | None],
    change: Callable[[str, Cells], str],
    copy: TextIO,
    label: str,
) -> None:
    """Write every record. Those that are rows of data take their `changes` in turn."""
    for cells in changes:
        for text, is_row in records:
            copy.write(change(text, cells) if is_row and cells else text)
            if is_row:
                break
        else:
            raise ReadError(f"{label} changed while it was being copied. Run the command again.")
    copy.writelines(text for text, _ in records)  # Totals, and whatever else lies below the data.


class DelimitedRows:
    """The rows of text with this separator and this many columns."""

    def __init__(self, separator: str, width: int) -> None:
        self._separator, self._width = separator, width
        mark = re.escape(separator)
        self._cell = re.compile(rf'((?:"(?:[^"]++|"")*+")?[^{mark}]*+){mark}')

    def records(self, lines: Iterator[str], n_above: int) -> Iterator[tuple[str, bool]]:
        """Yield the header's lines and then whole rows, each with whether it is read as data."""
        yield from ((line, False) for line in islice(lines, n_above))
        for line in lines:
            if '"' not in line and 0 < line.count(self._separator) == self._width - 1:
                yield line, True
                continue
            taken: list[str] = []
            cells = next(
                csv.reader(_noting(chain([line], lines), taken), delimiter=self._separator)
            )
            yield "".join(taken), is_data(cells, self._width)

    def changed(self, row: str, new: Cells) -> str:
        """Replace some cells, within the quotes and padding that they had."""
        body, separator = row.rstrip("\r\n\x1a"), self._separator
        cells = self._cell.findall(body + separator) if '"' in body else body.split(separator)
        for at, text in new.items():
            before, quote, after = _WRAPPING.fullmatch(cells[at]).groups()  # type: ignore[union-attr]
            quote = '"' if separator in text else quote
            cells[at] = f"{before}{quote}{text}{quote}{after}"
        return separator.join(cells) + row[len(body) :]


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def is_data(cells: list[str], width: int) -> bool:
    """A blank row counts, as one of missing values, only if it has a cell for every column."""
    return len(cells) == width or not is_blank(cells)


def _noting(lines: Iterable[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def json_records(lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yield the lines, each with whether it holds an object."""
    return ((line, "{" in line) for line in lines)


def json_changed(names: list[str], line: str, new: Cells) -> str:
    """Replace the values of some keys of an object, and add the keys that it lacks."""
    decoder, spans, end = json.JSONDecoder(), {}, line.index("{")
    while key := _KEY.match(line, end):
        end = decoder.raw_decode(line, key.end())[1]
        spans[json.loads(key[1])] = key.end(), end
    texts = {names[at]: text for at, text in new.items()}
    if added := [
        f"{json.dumps(name)}: {text}" for name, text in texts.items() if name not in spans
    ]:
        close = line.rindex("}")
        line = f"{line[:close]}{', ' * bool(spans)}{', '.join(added)}{line[close:]}"
    for (start, stop), name in sorted(((spans[n], n) for n in texts if n in spans), reverse=True):
        line = line[:start] + texts[name] + line[stop:]
    return line
