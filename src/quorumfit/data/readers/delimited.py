"""Read CSV and its kin. Arrow parses clean blocks unaided, and any other block as text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from quorumfit.data.cells import MISSING, Cells
from quorumfit.data.numerals import decimal_evidence
from quorumfit.data.options import ReadError, option
from quorumfit.data.readers.base import Part, Stored, Table
from quorumfit.data.readers.edits import EditedPiece
from quorumfit.data.readers.header import HEAD_ROWS, Header, Row, find_header, total_label
from quorumfit.data.readers.quotes import Quotes, line_start
from quorumfit.data.readers.splicing import DelimitedRows, by_row, is_blank, is_data, splice
from quorumfit.data.readers.text import LINE, MAX_ROW_BYTES, Text
from quorumfit.data.schema import Kind

_CHUNK_BYTES = 2**19  # what one of Arrow's threads parses at a time
_SNIFFED_LENGTH = 20_000
_NO_SEPARATOR = "\x1f"

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))  # It can only be set globally.


class DelimitedTable(Table):
    """Text with one row a line."""

    def estimate_rows(self) -> int:
        return self._text.estimate_rows()

    def rewrite(self, pieces: Iterable[EditedPiece], stream: BinaryIO) -> None:
        rows = DelimitedRows(self._separator, self._width)
        changes = by_row(pieces, self._typed)
        with self._text.copying(stream) as (text, copy):
            splice(rows.records(text, self._n_above), changes, rows.changed, copy, self.label)

    def _read_header(self) -> tuple[str, ...]:
        self._text = Text(self.path, self.options.encoding, self.label)
        head = self._text.head()
        rows, header = self._find_table(self._text.to_utf8(head).decode().removeprefix("\ufeff"))
        self._text.skip(head, header.n_lines, Quotes(self._separator, len(header.names)))
        self._n_above = header.n_lines
        # Only inside quotes can a comma both part the cells and mark a number.
        self._prefers_point = self._separator == ","
        self._assumes_point = self._prefers_point and not any(
            "," in "".join(row.cells) for row in rows if row.line > header.n_lines
        )
        return header.names

    def _find_table(self, head: str) -> tuple[list[Row], Header]:
        """Settle the separator, and return the first rows with their header."""
        declared = re.match(r"\s*sep=([ -~\t])[\r\n]", head)  # As Excel reads it.
        if separator := self.options.separator or (declared and declared[1]):
            return self._parted(head, separator)
        # Offered all marks at once, the sniffer parts times at their spaces. Nor does it ever
        # answer that there is one column, so it parts 0,25 and "wind speed".
        for marks in (",;\t|", " "):
            if separator := _sniff(head, marks):
                rows, header = self._parted(head, separator)
                if header.has_several_columns:
                    return rows, header
        return self._parted(head, _NO_SEPARATOR if "," in head else ",")

    def _parted(self, head: str, separator: str) -> tuple[list[Row], Header]:
        self._separator = separator
        rows = list(islice(self._rows(head), HEAD_ROWS + (self.options.header or 0)))
        return rows, find_header(rows, self.options.header, self.label)

    def _rows(self, text: str) -> Iterator[Row]:
        """Parse rows of any width, with their lines. Arrow tells neither."""
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self._separator)
        return (Row(row, reader.line_num) for row in reader)

    def _split(self, n_parts: int) -> list[Part]:
        return self._text.split(n_parts)

    def _scan(self, positions: list[int], numbers: bool) -> Iterator[list[pa.Array]]:
        for block, offset in self._without_footer(self._text.growing_blocks()):
            yield self._parse(block, offset, dict.fromkeys(positions, pa.string()))

    def _stored(self, wanted: dict[int, Kind], part: Part, original: bool) -> Iterator[Stored]:
        everything = dict.fromkeys(range(self._width), pa.string())
        for block, offset in self._without_footer(self._text.blocks(part)):
            # One word makes Arrow give up a block, so a column that has had any is read as text.
            numbers = [at for at in wanted if wanted[at] == "number" and at not in self._wordy]
            mark, plain = self._plain_types(numbers)
            columns = self._parse(block, offset, dict.fromkeys(wanted, pa.string()) | plain, mark)
            yield Stored(
                [Cells(column) for column in columns],
                self._lines_of(block, offset),
                self._parse(block, offset, everything) if original else None,
            )

    def _plain_types(self, numbers: list[int]) -> tuple[str, dict[int, pa.DataType]]:
        """Return a decimal mark, and the types as which Arrow can read columns unaided."""
        known = {at: self._conventions.get((at, "number")) for at in numbers}
        if self.options.decimal or (self._assumes_point and "," not in known.values()):
            return self.options.decimal or ".", dict.fromkeys(numbers, pa.float64())
        if numbers and not self._conventions:
            head = self._tidy(next(self._scan(numbers, numbers=False)))
            known = {at: decimal_evidence(c).verdict for at, c in zip(numbers, head, strict=True)}
            self._conventions |= {(at, "number"): mark for at, mark in known.items() if mark}
        mark = "," if "," in known.values() else "."
        # Until a column shows its mark, only whole numbers are safe to read.
        types = {mark: pa.float64(), None: pa.int64()}
        return mark, {at: types[known[at]] for at in numbers if known[at] in types}

    def _parse(
        self, block: bytes, offset: int, types: dict[int, pa.DataType], decimal: str = "."
    ) -> list[pa.Array]:
        """Return columns of these types if the block is clean, and otherwise as text."""
        chunk = max(_CHUNK_BYTES, int(64 * self._text.row_bytes))
        with suppress(pa.ArrowInvalid):
            return self._read(block, types, decimal, chunk)
        uneven: list[arrow_csv.InvalidRow] = []

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            uneven.append(row)
            return "skip"

        as_text = dict.fromkeys(types, pa.string())
        columns = self._read(block, as_text, decimal, len(block) + 1, set_aside)
        if not uneven:
            return columns
        evened = [self._even(row, block, offset) for row in uneven]
        # Each row that was set aside goes back in its place, unless it is blank.
        places = [row.number - 1 - n for n, row in enumerate(uneven) if evened[n]]
        n_rows, kept = len(columns[0]), list(filter(None, evened))
        order = np.insert(np.arange(n_rows), places, n_rows + np.arange(len(kept)))
        return [
            pa.concat_arrays([column, pa.array([row[at] for row in kept], pa.string())]).take(order)
            for at, column in zip(types, columns, strict=True)
        ]

    def _read(
        self,
        block: bytes,
        types: dict[int, pa.DataType],
        decimal: str,
        chunk: int,
        on_uneven: Callable[[Any], str] | None = None,
    ) -> list[pa.Array]:
        table = arrow_csv.read_csv(
            pa.BufferReader(block or b"\n"),
            arrow_csv.ReadOptions(
                column_names=[str(at) for at in range(self._width)],
                block_size=chunk,
                use_threads=len(block) > chunk,
            ),
            arrow_csv.ParseOptions(
                delimiter=self._separator,
                newlines_in_values=b'"' in block,
                invalid_row_handler=on_uneven,
            ),
            arrow_csv.ConvertOptions(
                column_types={str(at): type_ for at, type_ in types.items()},
                include_columns=[str(at) for at in types],
                # Spellings that begin like a number would slow Arrow down on every cell.
                null_values=[*MISSING, *self.options.missing],
                decimal_point=decimal,
            ),
        )
        return [c.combine_chunks() if c.type == pa.string() else c for c in table.columns]

    def _even(self, row: arrow_csv.InvalidRow, block: bytes, offset: int) -> list[str]:
        """Return a row's cells without spare separators, none if it is blank, or else refuse it."""
        width, cells = self._width, next(self._rows(row.text)).cells
        if is_blank(cells):
            return []
        if len(cells) >= width - (not self.names[width - 1]) and is_blank(cells[width:]):
            return [*cells, ""][:width]
        line = next(one.line for one in self._rows(block.decode()) if one.cells == cells)
        raise ReadError(
            f"{self.label}: line {self._text.lines_before(offset) + line} has {len(cells)} cells "
            f"where the table has {width}. The file may be cut short. If not, correct the line, "
            f"or the guess {option('separator', self._separator)}."
        )

    def _lines_of(self, block: bytes, offset: int) -> Callable[[int], str]:
        """Name a block's rows by their lines, which are counted only if one is asked for."""

        @cache
        def lines() -> list[int]:
            n_above, rows = self._text.lines_before(offset), self._rows(block.decode())
            data = (r for r in rows if is_data(r.cells, self._width))
            return [n_above + row.line for row in data]

        return lambda row: f"line {lines()[row]}"

    def _without_footer(
        self, blocks: Iterator[tuple[bytes, int, bool]]
    ) -> Iterator[tuple[bytes, int]]:
        for block, offset, is_last in blocks:
            yield _above_footer(block, self._separator) if is_last else block, offset


def _sniff(head: str, marks: str) -> str | None:
    present = [mark for mark in marks if mark in head]
    if len(present) < 2:  # The sniffer takes 90 ms to load.
        return "".join(present)
    from clevercsv import Sniffer

    lines = head.replace("\0", "").splitlines()[:HEAD_ROWS]
    lines = [line for line in lines if not line.startswith("#")] or lines
    sample = "\n".join(line[: _SNIFFED_LENGTH // len(lines)] for line in lines)
    dialect = Sniffer().sniff(sample, present)
    return (dialect and dialect.delimiter) or present[0]


def _above_footer(block: bytes, separator: str) -> bytes:
    """Drop the rows of bare separators and the totals that spreadsheets leave at the end."""
    filler, end = b' \t\r\n"\x1a' + separator.encode(), len(block)
    while True:
        while end and block[end - 1] in filler:
            end -= 1
        if not end:
            return b""
        start = line_start(block, end)
        last = block[start:end].decode().replace('"', "").split(separator)
        label = total_label(last)
        if last != ["```"] and not (label and block.find(label.encode(), 0, start) < 0):
            return block[: next(LINE.finditer(block, end)).end()].rstrip(b"\x1a")
        end = start
