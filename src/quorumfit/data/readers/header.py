"""Find the column names among the titles, notes and units at the top of a sheet."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quorumfit.data.cells import tidy
from quorumfit.data.dates import is_date
from quorumfit.data.numerals import is_number
from quorumfit.data.options import ReadError, option

HEAD_ROWS = 100

_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """One row of a sheet, and the line on which it ends."""

    cells: list[str]
    line: int


@dataclass(frozen=True)
class Header:
    """The names, one for each cell of a data row, and the number of lines above the data."""

    names: tuple[str, ...]
    n_lines: int
    has_several_columns: bool  # False if the separator is only part of the cells, as in 1,5


def find_header(rows: Sequence[Row], line: int | None, where: object) -> Header:
    """Choose the header among the first rows, unless `line` names it (0: there is none)."""
    rows = [row for row in rows if any(map(str.strip, row.cells)) and row.line >= (line or 0)]
    if not rows:
        raise ReadError(f"{where} is empty{f' from line {line} on' if line else ''}.")
    widths = Counter(len(row.cells) for row in rows if not row.cells[0].startswith("#"))
    width = max(widths, key=lambda width: (widths[width], width), default=len(rows[0].cells))
    if line == 0:
        return Header(tuple(f"x{at}" for at in range(width)), rows[0].line - 1, width > 1)

    has_value, has_word, numeric = _classify(rows, width)
    n_words = has_word[:, numeric].sum(axis=1)
    full = np.array([len(row.cells) == width for row in rows])
    is_data = full & has_value[:, numeric].any(axis=1) & (n_words == 0)
    above = rows[: np.argmax(is_data)] if is_data.any() else rows
    if line or [cell.strip() for cell in rows[0].cells if cell] == _counting(rows[0]):
        at = 0
    elif above:
        # Titles, notes and group names leave gaps or repeat; names do neither.
        scores = [_score(row, width) if is_data.any() else full[at] for at, row in enumerate(above)]
        # Of rows that tie, one that a blank line sets apart is a title.
        is_apart = np.diff([row.line for row in rows], append=0)[: len(above)] > 1
        at = int(np.argmax(scores - (is_apart * is_data.any()) / 2))
    else:
        raise ReadError(
            f"{where}: line {rows[0].line} looks like data, not like column names. Pass "
            f"{option('header', rows[0].line)} with the line that holds the names, or "
            f"{option('header', 0)} if there is none."
        )
    last = at
    if at + 1 < len(above) and not has_value[at + 1].any():
        marks = n_words[at + 1] + [cell.strip() for cell in rows[at + 1].cells].count("-")
        last += bool(numeric.any() and marks > 1)  # A row of units, where "-" stands for none.
    names = _names(rows[at], width, ~(has_value | has_word)[last + 1 :])
    is_parted = len(rows[at].cells) > 1 or not names[-1] or _has_row_numbers(rows[last + 1 :])
    return Header(names, rows[last].line, width > 1 and is_parted)


def total_label(row: Sequence[str]) -> str | None:
    """Return the word that marks a row as a spreadsheet's totals, if it has one."""
    label = next((cell.strip() for cell in row if cell.strip()), "")
    return label if _TOTAL.fullmatch(label) else None


def _classify(rows: Sequence[Row], width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flag the cells with a number or date, those with a word, and the columns of the former."""
    flat = [cell for row in rows for cell in (row.cells + [""] * width)[:width]]
    tidied = tidy(pa.array(flat, pa.string()))
    valued = pc.or_(is_number(tidied), is_date(tidied)).fill_null(False)
    has_value = valued.to_numpy(zero_copy_only=False).reshape(-1, width)
    has_word = tidied.is_valid().to_numpy(zero_copy_only=False).reshape(-1, width) & ~has_value
    lower = slice(len(rows) // 2, None)
    return has_value, has_word, has_value[lower].sum(axis=0) > has_word[lower].sum(axis=0)


def _counting(row: Row) -> list[str]:
    """The names that pandas gives to the columns of an array."""
    return [str(at) for at in range(sum(map(bool, row.cells)))]


def _has_row_numbers(rows: Sequence[Row]) -> bool:
    """R writes them without a name in the header."""
    return len(rows) > 2 and all(row.cells[0] == str(n) for n, row in enumerate(rows, 1))


def _score(row: Row, width: int) -> int:
    fits = abs(len(row.cells) - width) <= 1
    n_names = len({cell.strip() for cell in row.cells} - {""})
    return fits * (2 * n_names + (len(row.cells) == width) - row.cells[0].startswith("#"))


def _names(row: Row, width: int, is_empty: np.ndarray) -> tuple[str, ...]:
    names = [re.sub(r'^"(.*)"$', r"\1", cell.strip()) for cell in row.cells]
    names[0] = names[0].removeprefix("# ")  # As numpy.savetxt writes a header.
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) == width - 1:
        # The nameless cell is a trailing separator's, or else one of R's row names.
        names.insert(len(names) if is_empty[:, -1].all() else 0, "")
    return tuple(names)
