"""Read CSV and its kin. Arrow parses clean blocks unaided; `cells` reads whatever it refuses."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
from pyarrow import csv as arrow_csv

from quorumfit.data.readers import cells
from quorumfit.data.readers.base import WHOLE, AmbiguousError, Kind, Part, ReadError, Table, option
from quorumfit.data.readers.header import Row, find_header, total_label

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}

_BLOCK_BYTES = 2**23
_HEAD_BYTES = 2**16
_MAX_LINE_BYTES = 2**26
_HEAD_ROWS = 100
_ENCODINGS = ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"]
# Spellings that begin like a number would slow Arrow down on every cell.
_QUICK_MISSING = cells.missing_spellings("text", ())
_SEPARATORS = ",;\t| "
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|$)")
_EVIDENCE = {"number": cells.decimal_evidence, "date": cells.date_evidence}


class DelimitedTable(Table):
    """Text with one row a line."""

    def estimate_rows(self) -> int:
        expansion = 5 if self.path.suffix.lower() in COMPRESSIONS else 1
        return int(expansion * self.path.stat().st_size / self._row_bytes)

    def _open(self) -> Any:
        self.path.stat()
        return pa.input_stream(self.path, compression=COMPRESSIONS.get(self.path.suffix.lower()))

    def _read_header(self) -> tuple[str, ...]:
        self._encoding = self.options.encoding
        self._conventions: dict[tuple[int, Kind], str | None] = {}
        self._start = self._n_above = 0
        self._separator = _SEPARATORS  # Any of them, until the head has been seen.
        with self._open() as stream:
            start = stream.read(_HEAD_BYTES)
        if not self._encoding and b"\0" in start:
            self._encoding = self._detect(start)
        self._wide = "\n".encode(self._encoding or "ascii").count(0) > 0  # UTF-16 or UTF-32
        head = b""
        for block in self._raw_blocks(WHOLE, _HEAD_BYTES):
            head += block
            if head.count(b"\n") + head.count(b"\r") > 10:
                break
        text = self._to_utf8(head).decode().removeprefix("\ufeff")
        self._separator = self.options.separator or self._sniff(text)
        rows = list(islice(self._rows(text), _HEAD_ROWS + (self.options.header or 0)))
        header = find_header(rows, self.options.header, self.path)
        self._n_above = header.n_lines
        self._start = sum(len(line[0]) for line in islice(_LINE.finditer(head), header.n_lines))
        if not header.n_lines and head.startswith(codecs.BOM_UTF8):
            self._start = len(codecs.BOM_UTF8)
        # Only inside quotes can a comma both part the cells and mark a number.
        self._points = self._separator == "," and not any(
            "," in cell for row in rows if row.line > header.n_lines for cell in row.cells
        )
        self._row_bytes = len(head) / max(len(head.splitlines()), 1)
        return header.names

    def _detect(self, sample: bytes) -> str:
        from chardet import detect

        return detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"

    def _sniff(self, text: str) -> str:
        from clevercsv import Sniffer

        lines = [line[:2000] for line in text.replace("\0", "").splitlines() if line.strip()][:40]
        if lines and (told := re.fullmatch("sep=(.)", lines[0])):
            return told[1]
        dialect = Sniffer().sniff("\n".join(lines), delimiters=list(_SEPARATORS)) if lines else None
        return (dialect and dialect.delimiter) or ","

    def _rows(self, text: str) -> Iterator[Row]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self._separator)
        try:
            yield from (Row(row, reader.line_num) for row in reader)
        except csv.Error as error:
            raise ReadError(f"{self.path} may have a quote that is never closed: {error}") from None

    def _to_utf8(self, block: bytes) -> bytes:
        # An encoding shows only in the first bytes past ASCII, which may come late in a file.
        if self._wide or block.isascii():
            return block
        if not self._encoding:
            first = next(re.finditer(rb"[\x80-\xff]", block)).start()
            self._encoding = self._detect(block[first : first + _HEAD_BYTES])
        try:
            return block.decode(self._encoding).encode()
        except UnicodeDecodeError as error:
            raise self._undecodable(error) from None

    def _undecodable(self, error: UnicodeError) -> ReadError:
        return ReadError(
            f"{self.path} is not all {self._encoding} ({error}). Name its encoding, as in "
            f"{option('encoding', 'cp1252')}."
        )

    def _raw_blocks(self, part: Part, size: int, growth: int = 1) -> Iterator[bytes]:
        """Yield whole rows, about `size` bytes at first. UTF-16 comes as UTF-8."""
        start = part.start or self._start
        left = float("inf") if part.stop is None else part.stop - start
        with self._open() as raw:
            stream = pa.transcoding_input_stream(raw, self._encoding, "utf8") if self._wide else raw
            try:
                stream.seek(start) if stream.seekable() else stream.read(start)
                block = b""
                while more := stream.read(min(size, left)):
                    left -= len(more)
                    size = max(size, min(size * growth, _BLOCK_BYTES))
                    rows, block = _whole_rows(block, more, self._separator.encode())
                    if rows:
                        yield rows
                    if len(block) > _MAX_LINE_BYTES + size:
                        raise ReadError(
                            f"{self.path} has a row over {_MAX_LINE_BYTES >> 20} MB long. Look "
                            "for a quote that is never closed."
                        )
            except UnicodeError as error:
                raise self._undecodable(error) from None
        yield block

    def _blocks(self, part: Part, size: int, growth: int = 1) -> Iterator[tuple[bytes, int]]:
        """Yield blocks of data rows in UTF-8, each with its offset in the file."""
        offset = part.start or self._start
        blocks = self._raw_blocks(part, size, growth)
        block = next(blocks)
        filler = b' \t\r\n"\x1a' + self._separator.encode()
        for following in blocks:
            # The footer is looked for in the last block, so that one must hold some rows.
            if len(following) < size // 8 and len(block) < 2 * size:
                block += following
                continue
            yield self._to_utf8(block), offset
            block, offset = following, offset + len(block)
        block = self._to_utf8(block)
        yield block if part.stop is not None else self._without_footer(block, filler), offset

    def _without_footer(self, block: bytes, filler: bytes) -> bytes:
        """Drop the rows of bare separators and the totals that spreadsheets leave at the end."""
        end = len(block.rstrip(filler))
        if not end:
            return b""
        start = max(block.rfind(b"\n", 0, end), block.rfind(b"\r", 0, end)) + 1
        last = block[start:end].decode().replace('"', "").split(self._separator)
        label = total_label(last)
        if last == ["```"] or (label and label.encode() not in block[:start]):
            return self._without_footer(block[:start], filler)
        return block[: next(_LINE.finditer(block, end)).end()].rstrip(b"\x1a")

    def _split(self, n_parts: int) -> list[Part]:
        if self._wide or self.path.suffix.lower() in COMPRESSIONS:
            return [WHOLE]
        size = self.path.stat().st_size
        starts, offset = [0], self._start
        for block in self._raw_blocks(WHOLE, max(min(_BLOCK_BYTES, size // n_parts // 16), 64)):
            if block and offset >= size * len(starts) / n_parts:
                starts.append(offset)
            offset += len(block)
        return [Part(*ends) for ends in zip(starts, [*starts[1:], None], strict=True)]

    def _parse(
        self, block: bytes, offset: int, types: dict[int, pa.DataType], decimal: str = "."
    ) -> list[pa.Array]:
        read = partial(
            arrow_csv.read_csv,
            read_options=arrow_csv.ReadOptions(
                column_names=[str(at) for at in range(len(self.names))],
                block_size=max(2**20, int(64 * self._row_bytes)),
            ),
            parse_options=arrow_csv.ParseOptions(
                delimiter=self._separator, newlines_in_values=b'"' in block
            ),
            convert_options=arrow_csv.ConvertOptions(
                column_types={str(at): type_ for at, type_ in types.items()},
                include_columns=[str(at) for at in types],
                null_values=[*_QUICK_MISSING, *self.options.missing],
                decimal_point=decimal,
            ),
        )
        try:
            table = read(pa.BufferReader(block or b"\n"))
        except pa.ArrowInvalid as error:
            if "conversion error" in str(error):
                raise
            table = read(pa.BufferReader(self._mend(block, offset)))
        return [c.combine_chunks() if c.type == pa.string() else c for c in table.columns]

    def _data_rows(self, block: bytes) -> Iterator[Row]:
        for row in self._rows(block.decode()):
            if len(row.cells) == len(self.names) or any(map(str.strip, row.cells)):
                yield row

    def _mend(self, block: bytes, offset: int) -> bytes:
        """Rewrite a block without its blank lines and spare separators, or name a ragged row."""
        width, mended = len(self.names), io.StringIO("\n")
        writer = csv.writer(mended, delimiter=self._separator)
        for row in self._data_rows(block):
            spare = width - len(row.cells) == 1 and not self.names[-1]
            if (len(row.cells) < width and not spare) or any(map(str.strip, row.cells[width:])):
                raise ReadError(
                    f"{self.path}: line {self._lines_before(offset) + row.line} has "
                    f"{len(row.cells)} cells where the table has {width}: "
                    f"{self._separator.join(row.cells)[:60]!r}. The file may be cut short. If "
                    f"not, correct the line, or the guess {option('separator', self._separator)}."
                )
            writer.writerow([*row.cells, ""][:width])
        return mended.getvalue().encode()

    def _lines_before(self, offset: int) -> int:
        blocks = self._raw_blocks(Part(0, offset), _BLOCK_BYTES)
        return self._n_above + sum(len(block.splitlines()) for block in blocks)

    def _place(self, block: bytes, offset: int, row: int) -> str:
        line = next(islice(self._data_rows(block), row, None)).line
        return f"line {self._lines_before(offset) + line}"

    def _scan(self, positions: list[int]) -> Iterator[dict[int, pa.Array]]:
        """Yield tidied columns for as long as the caller finds them inconclusive."""
        for block, offset in self._blocks(WHOLE, max(_HEAD_BYTES, int(50 * self._row_bytes)), 2):
            columns = self._parse(block, offset, dict.fromkeys(positions, pa.string()))
            yield {
                at: cells.tidy(column, "number", self.options.missing)
                for at, column in zip(positions, columns, strict=True)
            }

    def _kinds(self, positions: list[int]) -> list[Kind | None]:
        kinds: dict[int, Kind | None] = dict.fromkeys(positions)
        unknown = list(kinds)
        for columns in self._scan(unknown) if unknown else ():
            kinds |= {at: cells.guess_kind(columns[at]) for at in unknown}
            unknown[:] = [at for at in unknown if kinds[at] is None]
            if not unknown:
                break
        return [kinds[at] for at in positions]

    def _convention(self, at: int, kind: Kind) -> str | None:
        """Return a column's decimal mark or order of day and month."""
        given = self.options.decimal if kind == "number" else self.options.date_order
        if not given and (at, kind) not in self._conventions:
            self._conventions[at, kind] = self._settle(at, kind)
        return given or self._conventions[at, kind]

    def _settle(self, at: int, kind: Kind) -> str | None:
        """Ask the column, then its neighbours, and refuse to guess."""
        doubtful = None
        for columns in self._scan([at]):
            evidence = _EVIDENCE[kind](columns[at])
            if evidence.verdict:
                return evidence.verdict
            doubtful = doubtful or evidence.doubtful
            if kind == "number" and self._points and "." in (doubtful or ""):
                return "."
        if doubtful is None:
            return None
        head = next(self._scan(list(range(len(self.names))))).values()
        verdicts = {_EVIDENCE[kind](c).verdict for c in head if cells.guess_kind(c) == kind}
        if len(verdicts - {None}) == 1:
            return (verdicts - {None}).pop()
        if kind == "number" and self._separator == "," and "." in doubtful:
            return "."  # Where commas part the cells, 1.234 is a little over one.
        doubt, choices = {
            "number": ("a decimal or a thousands mark", [option("decimal", m) for m in ".,"]),
            "date": (
                "the day or the month first",
                [option("date_order", o) for o in ("dmy", "mdy")],
            ),
        }[kind]
        raise AmbiguousError(
            f"{self.path}: {doubtful!r} in column {self.names[at]!r} may have {doubt}, and no "
            f"other cell tells. Pass {' or '.join(choices)}."
        )

    def _pieces(
        self, wanted: dict[int, Kind], part: Part, original: bool
    ) -> Iterator[tuple[list[pa.Array], pa.Table | None]]:
        everything = dict.fromkeys(range(len(self.names)), pa.string())
        for block, offset in self._blocks(part, _BLOCK_BYTES):
            values = self._convert(block, offset, wanted)
            as_typed = self._parse(block, offset, everything) if original else None
            yield values, as_typed and pa.table(as_typed, names=self.names)

    def _convert(self, block: bytes, offset: int, wanted: dict[int, Kind]) -> list[pa.Array]:
        as_text = dict.fromkeys(wanted, pa.string())
        mark, plain = self._plain_types([at for at, kind in wanted.items() if kind == "number"])
        try:
            columns = self._parse(block, offset, as_text | plain, mark)
        except pa.ArrowInvalid:
            columns = self._parse(block, offset, as_text)
        for index, (at, kind) in enumerate(wanted.items()):
            if columns[index].type == pa.int64():
                columns[index] = columns[index].cast(pa.float64(), safe=False)
            elif columns[index].type == pa.string():
                try:
                    columns[index] = cells.convert(
                        columns[index],
                        kind,
                        self.options.missing,
                        partial(self._convention, at, kind),
                    )
                except cells.StrayCells as strays:
                    place = partial(self._place, block, offset)
                    raise strays.explain(self.path, self.names[at], place) from None
        return columns

    def _plain_types(self, numbers: list[int]) -> tuple[str, dict[int, pa.DataType]]:
        """Return a decimal mark, and the types as which Arrow can read columns unaided."""
        known = {at: self._conventions.get((at, "number")) for at in numbers}
        if self.options.decimal or (self._points and "," not in known.values()):
            return self.options.decimal or ".", dict.fromkeys(numbers, pa.float64())
        if numbers and not self._conventions:
            head = next(self._scan(numbers))
            known = {at: cells.decimal_evidence(head[at]).verdict for at in numbers}
            self._conventions |= {(at, "number"): mark for at, mark in known.items() if mark}
        mark = "," if "," in known.values() else "."
        # Until a column shows its mark, only whole numbers are safe to read.
        types = {mark: pa.float64(), None: pa.int64()}
        return mark, {at: types[known[at]] for at in numbers if known[at] in types}


def _whole_rows(begun: bytes, more: bytes, separators: bytes) -> tuple[bytes, bytes]:
    """Join two reads, and cut them after the last whole row. A quoted line break ends no row."""
    end = more.rfind(b"\n") + 1 or more.rfind(b"\r", 0, -1) + 1
    if not end:
        return b"", begun + more
    block, rest = b"".join([begun, memoryview(more)[:end]]), more[end:]
    if b'"' not in block:
        return block, rest
    end = len(block)
    # A quote opens a cell only at the cell's start; elsewhere it is a mark, as in 5" pipe.
    starts = b"[" + re.escape(separators) + rb"\r\n]"
    rows = (
        rb'(?:[^"]++|(?:^|(?<=' + starts + rb'))"(?:[^"]++|"")*+"|(?<!^)(?<!' + starts + rb')")*+'
    )
    while (reached := next(re.compile(rows).finditer(block, 0, end)).end()) < end:
        end = max(block.rfind(b"\n", 0, reached), block.rfind(b"\r", 0, reached)) + 1
    return block[:end], block[end:] + rest
