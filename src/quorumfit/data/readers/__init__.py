"""Read tables as people save them, piece by piece."""

from pathlib import Path

from quorumfit.data.options import AmbiguousError, ReadError, ReadOptions
from quorumfit.data.readers.base import WHOLE, Part, Piece, Table
from quorumfit.data.readers.columnar import FeatherTable, ParquetTable
from quorumfit.data.readers.delimited import DelimitedTable
from quorumfit.data.readers.edits import Edit, EditedPiece
from quorumfit.data.readers.records import ExcelTable, JsonLinesTable
from quorumfit.data.readers.text import COMPRESSIONS

__all__ = [
    "WHOLE",
    "AmbiguousError",
    "Edit",
    "EditedPiece",
    "Part",
    "Piece",
    "ReadError",
    "ReadOptions",
    "Table",
    "is_table",
    "is_workbook",
    "open_table",
]

_READERS: dict[str, type[Table]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), DelimitedTable),
    **dict.fromkeys((".jsonl", ".ndjson"), JsonLinesTable),
    **dict.fromkeys((".parquet", ".parq", ".pq"), ParquetTable),
    **dict.fromkeys((".feather", ".arrow", ".ipc"), FeatherTable),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), ExcelTable),
}


def is_table(path: Path) -> bool:
    """Say whether a file's name marks it as a table."""
    return _format(path) in _READERS


def is_workbook(path: Path) -> bool:
    """Say whether it is a spreadsheet's own format, which is read and never written."""
    return _READERS.get(_format(path)) is ExcelTable


def open_table(
    path: str | Path, options: ReadOptions | None = None, label: str | None = None
) -> Table:
    """Read a file's header. A file with an unknown extension is taken for delimited text."""
    path = Path(path)
    reader = _READERS.get(_format(path), DelimitedTable)
    return reader(path, options or ReadOptions(), label or path.name)


def _format(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
