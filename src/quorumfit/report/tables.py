"""Writes a table piece by piece, as Parquet or as CSV that is safe to open in a spreadsheet."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from quorumfit.data.names import fold_name
from quorumfit.outputs import Location, replacing
from quorumfit.plots.rows import Run

ORIGIN = pa.schema({"source_file": pa.string(), "source_row": pa.int64()})
SUSPECT = "suspect_column"

_PARQUET = (".parquet", ".parq", ".pq")
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_PLAIN = ("", ".txt", ".dat", ".out")  # Names that promise no other format get CSV.
_SPLITS = ",;\t\r\n"
_FORMULA = r"^[\s\"]*[=+\-@]\s*\S"
_NUMBER = r"^\s*[+\-]\s*[$€£]?[.,]?\d[\d.,'’ \x{a0}\x{202f}]*([eE][+\-]?\d+)?\s*[%$€£]?\s*$"
_GROUP_BYTES, _TEXT_ROWS = 2**25, 2**15


def is_parquet(path: Location) -> bool:
    """Say which format a name asks for, and refuse one that cannot be written."""
    suffix = Path(path).suffix.lower()
    if suffix not in (*_PARQUET, *_SEPARATORS, *_PLAIN):
        raise ValueError(f"Cannot write {path}. End its name in .csv, .tsv or .parquet.")
    return suffix in _PARQUET


def write_table(output: Location | BinaryIO, schema: pa.Schema, pieces: Iterable[pa.Table]) -> int:
    """Write a file atomically, or CSV to an open stream. Return the number of rows."""
    if hasattr(output, "write"):
        return _write_text(output, schema, pieces, ",")  # type: ignore[arg-type]
    as_parquet = is_parquet(output)
    with replacing(output) as stream:
        if as_parquet:
            return _write_parquet(stream, schema, pieces)
        separator = _SEPARATORS.get(Path(output).suffix.lower(), ",")
        return _write_text(stream, schema, pieces, separator)


def origin_of(run: Run, rows: np.ndarray) -> list[pa.Array]:
    """Return the columns of `ORIGIN` for some rows of a run."""
    label = run.source.encode(errors="replace").decode()  # A file's name may be any bytes.
    return [pa.repeat(label, len(rows)), pa.array(run.first_row + rows, pa.int64())]


def named_in(names: Sequence[Any], columns: np.ndarray, rows: np.ndarray, n_rows: int) -> pa.Array:
    """Return the names of these columns in the chosen rows, and null in the others."""
    codes = np.full(n_rows, -1)
    codes[rows] = columns
    return pa.array(map(str, names), pa.string()).take(pa.array(codes, mask=codes < 0))


def distinct(names: Iterable[str], taken: Sequence[str] = ()) -> list[str]:
    """Name the unnamed columns, and number the repeated ones."""
    seen, result = set(map(fold_name, taken)), []
    for at, name in enumerate(names):
        stem = candidate = name or f"column_{at + 1}"
        count = 1
        while fold_name(candidate) in seen:
            count += 1
            candidate = f"{stem}_{count}"
        seen.add(fold_name(candidate))
        result.append(candidate)
    return result


def as_text(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Spell any column, with null where a value is missing."""
    try:
        return column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # Lists, records and raw bytes.
        return pa.array([cell if cell is None else str(cell) for cell in column.to_pylist()], "str")


def _write_parquet(stream: BinaryIO, schema: pa.Schema, pieces: Iterable[pa.Table]) -> int:
    n_rows = 0
    with pq.ParquetWriter(stream, schema) as writer:
        for group in _grouped(pieces):
            writer.write_table(group)
            n_rows += len(group)
    return n_rows


def _grouped(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join small pieces, since Parquet keeps a record of each group until the file is closed."""
    held, n_bytes = [], 0
    for piece in pieces:
        held.append(piece)
        n_bytes += piece.nbytes
        if n_bytes >= _GROUP_BYTES:
            yield pa.concat_tables(held)
            held, n_bytes = [], 0
    if held:
        yield pa.concat_tables(held)


class TextWriter:
    """Writes delimited text piece by piece. The header waits for the first, which may fail."""

    # Arrow's own writer quotes all text, and some programs take a quoted number for text.
    def __init__(self, stream: BinaryIO, names: Sequence[str], separator: str = ",") -> None:
        self._stream, self._separator, self._n_rows = stream, separator, 0
        self._header = _lines([pa.array([name]) for name in names], separator)

    def write(self, piece: pa.Table) -> None:
        for batch in piece.to_batches(_TEXT_ROWS):
            self._stream.write(self._header + _lines(batch.columns, self._separator))
            self._n_rows, self._header = self._n_rows + len(batch), b""

    def finish(self) -> int:
        """Return the number of rows."""
        self._stream.write(self._header)
        return self._n_rows


def _write_text(
    stream: BinaryIO, schema: pa.Schema, pieces: Iterable[pa.Table], separator: str
) -> int:
    writer = TextWriter(stream, schema.names, separator)
    for piece in pieces:
        writer.write(piece)
    return writer.finish()


def _lines(columns: Sequence[pa.Array], separator: str) -> bytes:
    lines = pc.binary_join_element_wise(*(_cells(one, separator) for one in columns), separator)
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
    return text[0].as_buffer().to_pybytes() + b"\n" * bool(len(lines))


def _cells(column: pa.Array, separator: str) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would run, and quote where needed."""
    text = as_text(column).fill_null("")
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return text
    encoded = text.dictionary_encode()  # A file's name, or a class, is examined once.
    text = _disarmed(encoded.dictionary)
    # A spreadsheet that splits at another mark ignores our quotes, and so sees more cells.
    for mark in _SPLITS.replace(separator, ""):
        if pc.any(pc.match_substring(text, mark)).as_py():
            parts = pc.split_pattern(text, mark)
            text = pc.binary_join(
                pa.ListArray.from_arrays(parts.offsets, _disarmed(parts.values)), mark
            )
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    needs_quotes = pc.match_substring_regex(text, f'["{_SPLITS}]')
    return pc.if_else(needs_quotes, quoted, text).take(encoded.indices)


def _disarmed(text: pa.Array) -> pa.Array:
    runs = pc.and_not(*(pc.match_substring_regex(text, one) for one in (_FORMULA, _NUMBER)))
    return pc.if_else(runs, pc.binary_join_element_wise("'", text, ""), text)
