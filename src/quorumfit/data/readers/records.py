"""Read workbooks and JSON Lines, in which each cell has a type of its own."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from quorumfit.data.cells import Cells, spelled
from quorumfit.data.options import AmbiguousError, ReadError, option
from quorumfit.data.readers.base import WHOLE, Part, Stored, Table
from quorumfit.data.readers.edits import EditedPiece
from quorumfit.data.readers.header import HEAD_ROWS, Row, find_header, total_label
from quorumfit.data.readers.splicing import by_row, json_changed, json_records, splice
from quorumfit.data.readers.text import Text
from quorumfit.data.schema import Kind

_PIECE_CELLS = 2**18
_SCANNED_ROWS = 2**10


class Record(NamedTuple):
    """The cells of one row, and its line in the file or sheet."""

    cells: list[Any]
    line: int


class RecordTable(Table):
    """A file that is read a row at a time."""

    @abstractmethod
    def _records(self, part: Part) -> Iterator[Record]: ...

    def _scan(self, positions: list[int], numbers: bool) -> Iterator[list[pa.Array]]:
        for run in _runs(self._records(WHOLE), _SCANNED_ROWS):
            kind: Kind = "text" if numbers else "number"
            yield [Cells.of_objects(_column(run, at), kind).array for at in positions]

    def _stored(self, wanted: dict[int, Kind], part: Part, original: bool) -> Iterator[Stored]:
        for run in _runs(self._records(part), max(_PIECE_CELLS // self._width, 1)):
            yield Stored(
                [Cells.of_objects(self._single(run, at), kind) for at, kind in wanted.items()],
                lambda row, run=run: f"line {run[row].line}",  # type: ignore[misc]
                [spelled(_column(run, at)) for at in range(self._width)] if original else None,
            )

    def _single(self, run: list[Record], at: int) -> list[Any]:
        cells = _column(run, at)
        if not {list, dict}.isdisjoint(map(type, cells)):
            raise self._nested(self.names[at])
        return cells


class JsonLinesTable(RecordTable):
    """Text with one JSON object a line. Its columns are the keys in its first block."""

    _missing_words = ("",)
    _assumes_point = True

    def estimate_rows(self) -> int:
        return self._text.estimate_rows()

    def rewrite(self, pieces: Iterable[EditedPiece], stream: BinaryIO) -> None:
        changes = by_row(pieces, lambda _, edit: pa.array(edit.values).cast(pa.string()))
        with self._text.copying(stream) as (text, copy):
            splice(
                json_records(text), changes, partial(json_changed, self._names), copy, self.label
            )

    def _read_header(self) -> tuple[str, ...]:
        self._text = Text(self.path, self.options.encoding, self.label)
        self._text.skip(self._text.head(), 0)
        first = self._objects(next(self._text.blocks(WHOLE))[0], 0)
        self._names = list({name: None for one, _ in first for name in one})
        if not self._names:
            raise ReadError(f"{self.label} is empty.")
        return tuple(name.strip() for name in self._names)

    def _split(self, n_parts: int) -> list[Part]:
        return self._text.split(n_parts)

    def _records(self, part: Part) -> Iterator[Record]:
        n_above = self._text.lines_before(part.start) if part.start else 0
        for block, _, _ in self._text.blocks(part):
            for one, line in self._objects(block, n_above):
                yield Record([*map(one.get, self._names)], line)
            n_above += len(block.splitlines())

    def _objects(self, block: bytes, n_above: int) -> Iterator[tuple[dict[str, Any], int]]:
        # Arrow's reader would refuse a whole column for one word among its numbers.
        for number, line in enumerate(block.splitlines(), n_above + 1):
            try:
                one = json.loads(line) if line.strip() else None
            except (ValueError, RecursionError):
                one = line
            if isinstance(one, dict):
                yield one, number
            elif one is not None:
                raise ReadError(
                    f"{self.label}: line {number} is not one JSON object. The file may be cut "
                    "short. If not, correct the line."
                )


class ExcelTable(RecordTable):
    """One sheet. The format cannot be read in pieces, but holds a million rows at most."""

    def estimate_rows(self) -> int:
        return self._last_line

    def _decimal_mark(self, at: int) -> str:
        return "."  # As its true numbers are spelt.

    def _read_header(self) -> tuple[str, ...]:
        top = islice(self._lines(), HEAD_ROWS + (self.options.header or 0))
        rows = [Row(spelled(cells).to_pylist(), line) for cells, line in top]
        header = find_header(rows, self.options.header, self.label)
        self._n_above, self._last_line = header.n_lines, self._find_end()
        return header.names

    def _find_end(self) -> int:
        """Return the last line above any empty rows and totals."""
        last, labels = 0, set()
        for cells, line in self._lines():
            first = next((cell for cell in cells if cell != ""), None)
            label = total_label([first]) if isinstance(first, str) else None
            if first is not None and (label is None or label in labels):
                last = line
            labels.add(label)
        return last

    def _records(self, part: Part) -> Iterator[Record]:
        return islice(self._lines(), self._n_above, self._last_line)

    def _lines(self) -> Iterator[Record]:
        sheet = _load_sheet(self.path, self.label, self.options.sheet, self.path.stat().st_mtime_ns)
        for line, cells in enumerate(sheet.iter_rows() if sheet else (), 1):
            yield Record(cells, line)


@lru_cache(maxsize=2)
def _load_sheet(path: Path, label: str, sheet: str | None, stamp: int) -> Any:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise ReadError(f"{label} has no sheet {sheet!r}, only {book.sheet_names}.")
            names = book.sheet_names if sheet is None else [sheet]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            filled = [found for found in sheets if found.height]
    except CalamineError as error:
        raise ReadError(f"{label} is not a workbook, or is damaged ({error}).") from error
    filled = [found for found in filled if _has_numbers(found)] or filled  # Not a page of notes.
    if len(filled) > 1:
        raise AmbiguousError(
            f"{label} has several sheets: {[found.name for found in filled]}. Choose one, as in "
            f"{option('sheet', filled[0].name)}."
        )
    return filled[0] if filled else None


def _has_numbers(sheet: Any) -> bool:
    rows = sheet.to_python(nrows=100)
    return sum(any(type(cell) in (int, float) for cell in row) for row in rows) > 1


def _runs(records: Iterable[Record], size: int) -> Iterator[list[Record]]:
    records = iter(records)
    return iter(lambda: list(islice(records, size)), [])


def _column(run: list[Record], at: int) -> list[Any]:
    return [record.cells[at] for record in run]
