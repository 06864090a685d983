"""Read a workbook's sheet. It is written out as text, so that one reader knows every spelling."""

import csv
import io
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from quorumfit.data.readers.base import WHOLE, AmbiguousError, Part, ReadError, ReadOptions, option
from quorumfit.data.readers.delimited import DelimitedTable
from quorumfit.data.readers.text import Text


class ExcelTable(DelimitedTable):
    """One sheet. The format cannot be read in pieces, but holds a million rows at most."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        # The user's separator is meant for the text files beside this one.
        super().__init__(path, replace(options, separator=","))

    def _open_text(self) -> Text:
        return _Sheet(self.path, self.options)

    def _split(self, n_parts: int) -> list[Part]:
        return [WHOLE]


class _Sheet(Text):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._options = options
        super().__init__(path, "utf-8")

    def _size(self) -> int:
        return self._open().size()

    def _open(self) -> Any:
        options, stamp = self._options, self.path.stat().st_mtime_ns
        return pa.BufferReader(_as_text(self.path, options.sheet, options.decimal or ".", stamp))


@lru_cache(maxsize=2)
def _as_text(path: Path, sheet: str | None, decimal: str, stamp: int) -> bytes:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise ReadError(f"{path} has no sheet {sheet!r}, only {book.sheet_names}.")
            names = book.sheet_names if sheet is None else [sheet]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            filled = [found for found in sheets if found.height]
    except CalamineError as error:
        raise ReadError(f"{path} is not a workbook, or is damaged ({error}).") from error
    filled = [found for found in filled if _has_numbers(found)] or filled  # Not a page of notes.
    if len(filled) > 1:
        raise AmbiguousError(
            f"{path} has several sheets: {[found.name for found in filled]}. Choose one, as in "
            f"{option('sheet', filled[0].name)}."
        )
    text = io.StringIO()
    for found in filled:
        csv.writer(text).writerows([_spell(c, decimal) for c in row] for row in found.iter_rows())
    return text.getvalue().encode()


def _has_numbers(sheet: Any) -> bool:
    rows = sheet.to_python(nrows=100)
    return sum(any(type(cell) in (int, float) for cell in row) for row in rows) > 1


def _spell(cell: object, decimal: str) -> object:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if not isinstance(cell, float):
        return cell
    if cell.is_integer():
        return int(cell)  # A workbook stores the code 7, and the column name 2024, as floats.
    # One more digit keeps a true 1.234 from being taken for a thousands mark.
    padding = "0" * ((text := repr(cell))[-4:-3] == "." and "e" not in text)
    return text.replace(".", decimal) + padding
