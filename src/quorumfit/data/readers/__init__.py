"""Read tables as people save them, piece by piece: CSV and its kin, Parquet and Excel."""

from pathlib import Path

from quorumfit.data.readers.base import (
    WHOLE,
    AmbiguousError,
    Kind,
    Part,
    Piece,
    ReadError,
    ReadOptions,
    Table,
)
from quorumfit.data.readers.delimited import DelimitedTable
from quorumfit.data.readers.excel import ExcelTable
from quorumfit.data.readers.parquet import ParquetTable
from quorumfit.data.readers.text import COMPRESSIONS

__all__ = [
    "WHOLE",
    "AmbiguousError",
    "Kind",
    "Part",
    "Piece",
    "ReadError",
    "ReadOptions",
    "Table",
    "is_table",
    "open_table",
]

_READERS: dict[str, type[Table]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", *COMPRESSIONS), DelimitedTable),
    **dict.fromkeys((".parquet", ".parq", ".pq"), ParquetTable),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), ExcelTable),
}


def is_table(path: Path) -> bool:
    """Say whether a file's name marks it as a table."""
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return name.suffix.lower() in _READERS


def open_table(path: str | Path, options: ReadOptions | None = None) -> Table:
    """Read a file's header. A file with an unknown extension is taken for delimited text."""
    path = Path(path)
    return _READERS.get(path.suffix.lower(), DelimitedTable)(path, options or ReadOptions())
