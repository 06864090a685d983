"""Turn cells of text into numbers, dates, flags and levels."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from quorumfit.data.readers.base import Kind, ReadError, option
from quorumfit.data.schema import CLASSES_REMEDY

_MISSING = (
    *("", "NA", "N/A", "n/a", "N.A.", "n.a.", "NaN", "nan", "NAN", "NaT", "NULL", "null", "Null"),
    *("<NA>", r"\N", "?", "#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"),
)
# Among words these can be real levels, such as the dose "None" or the sign "-".
_MISSING_VALUE = (
    *("na", "Na", "None", "none", "NONE", "nil", "missing", "Missing", "MISSING"),
    *("-", "--", "---", "–", "—", "."),
)

_GAPS = " '’"
_NUMBER = {
    mark: (
        rf"^[+-]?((\d+|[1-9]\d{{0,2}}(([{other}]\d\d)*([{other}]\d{{3}})+|([{_GAPS}]\d{{3}})+))"
        rf"([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$|^(?i:[+-]?inf(inity)?)$"
    )
    for mark, other in (".,", ",.")
}

_CLOCK = r"([ T,]+\d{1,2}:\d\d.*)?$"
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ](\d\d|\d{4})|[A-Za-z]{3,9} \d\d?,? \d{4})" + _CLOCK
)
_DAY_AND_MONTH = r"^(?P<first>\d\d?)(?P<gap>[-/.])(?P<second>\d\d?)[-/.]"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%d %b %y", "%b %d %Y", "%B %d %Y")
_NUMBERED_MONTHS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), None: ()}
_FLAGS = ("false", "true")
_MOST_NAMED = 3
_TRIED = 16


@dataclass(frozen=True)
class Evidence:
    """What some cells reveal about a convention: the decimal mark, or the order in dates."""

    verdict: str | None = None
    doubtful: str | None = None  # a cell that reads differently under each convention


class StrayCells(Exception):
    """Cells that are not of their column's kind."""

    def __init__(self, cells: pa.Array, strays: pa.Array, kind: Kind) -> None:
        self.rows = pc.indices_nonzero(strays).to_pylist()
        self.examples = cells.take(self.rows[:_MOST_NAMED]).to_pylist()
        self.kind = kind
        self.are_all = len(self.rows) == len(cells) - cells.null_count > _MOST_NAMED

    def explain(self, where: object, column: str, place: Callable[[int], str]) -> ReadError:
        """Name the cells, given what names the place of a row."""
        named = ", ".join(
            f"{cell[:40]!r} ({place(row)})"
            for cell, row in zip(self.examples, self.rows, strict=False)
        )
        more = " and more" if len(self.rows) > _MOST_NAMED else ""
        if self.kind == "date" and is_number(pa.array(self.examples)).true_count:
            return ReadError(
                f"{where}: column {column!r} holds dates, but also numbers: {named}{more}. If "
                "they are a spreadsheet's serial numbers, format the cells as dates there."
            )
        if self.kind == "number" and self.are_all:
            return ReadError(
                f"{where}: column {column!r} should hold numbers, but holds {named}{more}. "
                f"{CLASSES_REMEDY}"
            )
        return ReadError(
            f"{where}: column {column!r} holds {self.kind}s, but also {named}{more}. Correct "
            f"those cells, or pass {option('missing', self.examples[:1])} to leave their rows "
            f"out, or {option('categorical', [column])} if the values are categories."
        )


def missing_spellings(kind: Kind, extra: Sequence[str]) -> list[str]:
    """List the cells that mean no value in a column of this kind."""
    return [*_MISSING, *(() if kind == "text" else _MISSING_VALUE), *extra]


def tidy(cells: pa.Array, kind: Kind, missing: Sequence[str]) -> pa.Array:
    """Strip padding, and turn the spellings of a missing value into nulls."""
    cells = pc.utf8_trim_whitespace(pc.utf8_trim(cells.cast(pa.string()), "\0"))
    # A space after the separator hides a cell's quotes from the parser.
    if pc.any(pc.starts_with(cells, '"')).as_py():
        cells = pc.replace_substring_regex(cells, r'^"([^"]*)"$', r"\1")
    absent = pc.is_in(cells, pa.array(missing_spellings(kind, missing)))
    return pc.if_else(absent, None, cells)


def guess_kind(cells: pa.Array) -> Kind | None:
    """Name the kind of most of the tidied cells, so that stray words cannot hide numbers."""
    cells = cells.drop_null()
    if not len(cells):
        return None
    if _cast(cells, pa.float64()) is not None:
        return "number"
    tests: dict[Kind, Callable[[pa.Array], pa.Array]] = {
        "number": is_number,
        "date": is_date,
        "flag": lambda cells: pc.is_in(pc.utf8_lower(cells), pa.array(_FLAGS)),
    }
    for kind, test in tests.items():
        if test(cells).true_count >= (len(cells) if kind == "flag" else len(cells) / 2):
            return kind
    return "text"


def is_number(cells: pa.Array) -> pa.Array:
    """Flag the cells that are numbers under either decimal mark."""
    usual = pc.match_substring_regex(cells, r"^-?\d+\.?\d*$")
    others = pc.invert(usual).fill_null(False)
    found = pc.match_substring_regex(_plain(cells.filter(others)), "|".join(_NUMBER.values()))
    return pc.replace_with_mask(usual, others, found)


def is_date(cells: pa.Array) -> pa.Array:
    """Flag the cells that have the shape of a date."""
    return pc.match_substring_regex(cells, _DATE)


def decimal_evidence(cells: pa.Array) -> Evidence:
    """Find the decimal mark: 1,5 and 1.234,5 reveal it, and 1,234 does not."""
    cells = _plain(cells.filter(pc.match_substring_regex(cells, "[.,]")))
    point, comma = (pc.match_substring_regex(cells, _NUMBER[mark]) for mark in ".,")
    if point.true_count != comma.true_count:
        return Evidence("." if point.true_count > comma.true_count else ",")
    return Evidence(doubtful=_first(cells, pc.and_(point, comma)))


def date_evidence(cells: pa.Array) -> Evidence:
    """Find whether the day comes first: 31/01/2024 reveals it, and 01/02/2024 does not."""
    cells = cells.filter(pc.match_substring_regex(cells, _DAY_AND_MONTH))
    first, gap, second = pc.extract_regex(cells, _DAY_AND_MONTH).flatten()
    first, second = first.cast(pa.int8()), second.cast(pa.int8())
    days_first, days_second = (pc.greater(field, 12).true_count for field in (first, second))
    if days_first != days_second:
        return Evidence("dmy" if days_first > days_second else "mdy")
    if pc.equal(gap, ".").true_count:
        return Evidence("dmy")  # Dotted dates are written day first wherever they are in use.
    return Evidence(doubtful=_first(cells, pc.not_equal(first, second)))


def convert(
    cells: pa.Array, kind: Kind, missing: Sequence[str], convention: Callable[[], str | None]
) -> pa.Array:
    """Read cells as one kind. `convention` is asked only when some cell depends on it."""
    if kind == "text":
        return to_levels(cells, missing)
    cells = tidy(cells, kind, missing)
    if kind == "number":
        values = _to_numbers(cells, convention)
    elif kind == "date":
        values = _to_dates(cells, convention)
    else:
        values = pc.index_in(pc.utf8_lower(cells), pa.array(_FLAGS)).cast(pa.bool_())
    if values.null_count > cells.null_count:
        raise StrayCells(cells, pc.and_(values.is_null(), cells.is_valid()), kind)
    return values


def to_levels(cells: pa.Array, missing: Sequence[str]) -> pa.DictionaryArray:
    """Encode text, tidying each distinct value once."""
    cells = pc.dictionary_encode(cells)
    levels = pc.dictionary_encode(_normalize(tidy(cells.dictionary, "text", missing), "NFC"))
    return pa.DictionaryArray.from_arrays(levels.indices.take(cells.indices), levels.dictionary)


def _to_numbers(cells: pa.Array, convention: Callable[[], str | None]) -> pa.Array:
    marked = pc.any(pc.match_substring_regex(cells, "[.,]")).as_py()
    mark = (convention() if marked else None) or "."
    if mark == "." and (values := _cast(cells, pa.float64())) is not None:
        return values
    # Each pattern is a slow pass over the cells, so most of them meet only this one.
    odd = pc.invert(pc.match_substring_regex(cells, _NUMBER[mark])).fill_null(False)
    typeset = _plain(cells.filter(odd))
    typeset = pc.if_else(pc.match_substring_regex(typeset, _NUMBER[mark]), typeset, None)
    digits = pc.replace_with_mask(cells, odd, typeset)
    for gap in (*_GAPS, "," if mark == "." else "."):
        digits = pc.replace_substring(digits, gap, "")
    values = pc.replace_substring(digits, mark, ".").cast(pa.float64())
    return pc.if_else(pc.ends_with(cells, "%"), pc.divide(values, 100.0), values)


def _plain(cells: pa.Array) -> pa.Array:
    """Undo what typesetting and accountancy do to a number."""
    cells = pc.replace_substring(_normalize(cells, "NFKC"), "−", "-")
    cells = pc.replace_substring_regex(cells, r" ?[$€£¥₹] ?| ?%$", "")
    return pc.replace_substring_regex(cells, r"^\(([\d.,' ]+)\)$|^([\d.,' ]+)-$", r"-\1\2")


def _to_dates(cells: pa.Array, convention: Callable[[], str | None]) -> pa.Array:
    for zone in (None, "UTC"):
        # A cast is slow to fail, so the first cells try it.
        stamp = pa.timestamp("us", zone)
        if _cast(cells[:_TRIED], stamp) is not None and (values := _cast(cells, stamp)) is not None:
            return values.cast(pa.timestamp("us"))
    encoded = pc.dictionary_encode(cells)
    texts = pc.if_else(is_date(encoded.dictionary), encoded.dictionary, None)
    numbered = pc.any(pc.match_substring_regex(texts, _DAY_AND_MONTH)).as_py()
    order = (convention() or "dmy") if numbered else None
    spaced = pc.replace_substring_regex(texts, r"^(\w+)[-/., ]+(\w+)[-/., ]+(\d+),?", r"\1 \2 \3")
    days = (*_NUMBERED_MONTHS[order], *_NAMED_MONTHS, "%Y %m %d")
    attempts = [(texts, "ISO8601"), *((spaced, day + clock) for day in days for clock in _CLOCKS)]
    # Likewise the format that reads the first cells goes first.
    attempts.insert(0, next((a for a in attempts if _reads_some(*a)), attempts[0]))
    stamps = np.full(len(texts), np.datetime64("NaT", "us"))
    for source, spelling in attempts:
        unread = np.isnat(stamps)
        if not unread.any():
            break
        stamps[unread] = _parse_dates(source.filter(unread), spelling)
    return pa.array(stamps).take(encoded.indices)


def _reads_some(texts: pa.Array, spelling: str) -> bool:
    return not np.isnat(_parse_dates(texts[:_TRIED], spelling)).all()


def _parse_dates(texts: pa.Array, spelling: str) -> np.ndarray:
    cells = texts.to_numpy(zero_copy_only=False)
    read = pd.to_datetime(cells, format=spelling, errors="coerce", utc=True, cache=False)
    return read.tz_localize(None).to_numpy("datetime64[us]")


def _normalize(cells: pa.Array, form: str) -> pa.Array:
    if not pc.string_is_ascii(cells).false_count:
        return cells
    normal = [cell and unicodedata.normalize(form, cell) for cell in cells.to_pylist()]  # type: ignore[arg-type]
    return pa.array(normal, pa.string())


def _cast(cells: pa.Array, target: pa.DataType) -> pa.Array | None:
    try:
        return cells.cast(target)
    except pa.ArrowInvalid:
        return None


def _first(cells: pa.Array, where: pa.Array) -> str | None:
    found = cells.filter(where)
    return found[0].as_py() if len(found) else None
