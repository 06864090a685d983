"""Read CSV and its kin. Arrow parses clean blocks unaided; `cells` reads whatever it refuses."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice

import pyarrow as pa
from pyarrow import csv as arrow_csv

from quorumfit.data.readers import cells
from quorumfit.data.readers.base import AmbiguousError, Kind, Part, ReadError, Table, option
from quorumfit.data.readers.header import Header, Row, find_header
from quorumfit.data.readers.text import SEPARATORS, Text

_HEAD_ROWS = 100
_CHUNK_BYTES = 2**19  # what one of Arrow's threads parses at a time
_SNIFFED_ALIKE, _SNIFFED_LENGTH = 10, 1_000
# Spellings that begin like a number would slow Arrow down on every cell.
_QUICK_MISSING = cells.missing_spellings("text", ())
_EVIDENCE = {"number": cells.decimal_evidence, "date": cells.date_evidence}


class DelimitedTable(Table):
    """Text with one row a line."""

    def estimate_rows(self) -> int:
        return self._text.estimate_rows()

    @property
    def _separator(self) -> str:
        return self._text.separator

    def _open_text(self) -> Text:
        return Text(self.path, self.options.encoding)

    def _read_header(self) -> tuple[str, ...]:
        self._text = self._open_text()
        self._conventions: dict[tuple[int, Kind], str | None] = {}
        head = self._text.head()
        rows, header = self._find_table(self._text.to_utf8(head).decode().removeprefix("\ufeff"))
        self._text.skip(head, header.n_lines)
        # Only inside quotes can a comma both part the cells and mark a number.
        self._points = self._separator == "," and not any(
            "," in "".join(row.cells) for row in rows if row.line > header.n_lines
        )
        return header.names

    def _find_table(self, head: str) -> tuple[list[Row], Header]:
        """Settle the separator, and return the first rows with their header."""
        told = re.match(r"\s*sep=([ -~\t])[\r\n]", head)
        if separator := self.options.separator or (told and told[1]):
            return self._parted(head, separator)
        # Names and times hold spaces, so a space parts the cells only if nothing else does.
        for candidates in (SEPARATORS.strip(" "), " "):
            if present := [mark for mark in candidates if mark in head]:
                rows, header = self._parted(head, _sniff(head, present))
                if header.has_several_columns:
                    return rows, header
        return self._parted(head, next((mark for mark in SEPARATORS if mark not in head), "\x1f"))

    def _parted(self, head: str, separator: str) -> tuple[list[Row], Header]:
        self._text.separator = separator
        rows = list(islice(self._rows(head), _HEAD_ROWS + (self.options.header or 0)))
        return rows, find_header(rows, self.options.header, self.path)

    def _rows(self, text: str) -> Iterator[Row]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self._separator)
        try:
            yield from (Row(row, reader.line_num) for row in reader)
        except csv.Error as error:
            raise ReadError(f"{self.path} may have a quote that is never closed: {error}") from None

    def _split(self, n_parts: int) -> list[Part]:
        return self._text.split(n_parts)

    def _parse(
        self, block: bytes, offset: int, types: dict[int, pa.DataType], decimal: str = "."
    ) -> list[pa.Array]:
        chunk = max(_CHUNK_BYTES, int(64 * self._text.row_bytes))
        read = partial(
            arrow_csv.read_csv,
            read_options=arrow_csv.ReadOptions(
                column_names=[str(at) for at in range(len(self.names))],
                block_size=chunk,
                use_threads=len(block) > chunk,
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
                    f"{self.path}: line {self._text.lines_before(offset) + row.line} has "
                    f"{len(row.cells)} cells where the table has {width}: "
                    f"{self._separator.join(row.cells)[:60]!r}. The file may be cut short. If "
                    f"not, correct the line, or the guess {option('separator', self._separator)}."
                )
            writer.writerow([*row.cells, ""][:width])
        return mended.getvalue().encode()

    def _place(self, block: bytes, offset: int, row: int) -> str:
        line = next(islice(self._data_rows(block), row, None)).line
        return f"line {self._text.lines_before(offset) + line}"

    def _scan(self, positions: list[int]) -> Iterator[dict[int, pa.Array]]:
        """Yield tidied columns for as long as the caller finds them inconclusive."""
        for block, offset in self._text.growing_blocks():
            columns = self._parse(block, offset, dict.fromkeys(positions, pa.string()))
            # End to end, since each call to Arrow costs more than a short column does.
            tidied = cells.tidy(pa.concat_arrays(columns), "number", self.options.missing)
            n_rows = len(columns[0])
            yield {at: tidied.slice(i * n_rows, n_rows) for i, at in enumerate(positions)}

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
        for block, offset in self._text.blocks(part):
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


def _sniff(head: str, candidates: list[str]) -> str:
    if len(candidates) == 1:
        return candidates[0]
    from clevercsv import Sniffer

    # The sniffer is slow, and a few lines with the same marks tell it as much as many.
    seen: Counter[frozenset[str]] = Counter()
    sample = []
    for line in [line for line in head.replace("\0", "").splitlines() if line.strip()][:_HEAD_ROWS]:
        seen[marks := frozenset(mark for mark in candidates if mark in line)] += 1
        if marks and seen[marks] <= _SNIFFED_ALIKE:
            sample.append(line[:_SNIFFED_LENGTH])
    dialect = Sniffer().sniff("\n".join(sample), delimiters=candidates) if sample else None
    return (dialect and dialect.delimiter) or candidates[0]
