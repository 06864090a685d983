"""Numbers as people write them."""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

_GAPS = " '’"
_NUMBER = {
    mark: (
        rf"^[+-]?((\d+|[1-9]\d{{0,2}}(([{other}]\d\d)*([{other}]\d{{3}})+|([{_GAPS}]\d{{3}})+))"
        rf"([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$|^(?i:[+-]?inf(inity)?)$"
    )
    for mark, other in (".,", ",.")
}
_TRIED = 16

#: Gives a column's decimal mark, or its order of day and month, once some cell depends on it.
Convention = Callable[[], str | None]


class Evidence(NamedTuple):
    """What some cells reveal about a convention."""

    verdict: str | None = None
    doubtful: str | None = None  # a cell that reads differently under each convention

    @classmethod
    def of_doubt(cls, cells: pa.Array, where: pa.Array) -> "Evidence":
        found = cells.filter(where)
        return cls(doubtful=found[0].as_py() if len(found) else None)


def is_number(cells: pa.Array) -> pa.Array:
    """Flag the cells that are numbers under either decimal mark."""
    usual = pc.match_substring_regex(cells, r"^-?\d+\.?\d*$")
    others = pc.invert(usual).fill_null(False)
    found = pc.match_substring_regex(_plain(cells.filter(others)), "|".join(_NUMBER.values()))
    return pc.replace_with_mask(usual, others, found)


def decimal_evidence(cells: pa.Array) -> Evidence:
    """Find the decimal mark: 1,5 and 1.234,5 reveal it, and 1,234 does not."""
    cells = _plain(cells.filter(pc.match_substring_regex(cells, "[.,]")))
    point, comma = (pc.match_substring_regex(cells, _NUMBER[mark]) for mark in ".,")
    if point.true_count != comma.true_count:
        return Evidence("." if point.true_count > comma.true_count else ",")
    return Evidence.of_doubt(cells, pc.and_(point, comma))


def to_numbers(cells: pa.Array, convention: Convention) -> pa.Array:
    """Read tidied cells. Any that is no number becomes null."""
    marked = pc.any(pc.match_substring_regex(cells, "[.,]")).as_py()
    mark = (convention() if marked else None) or "."
    if mark == "." and (values := try_cast(cells, pa.float64())) is not None:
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


def try_cast(cells: pa.Array, target: pa.DataType) -> pa.Array | None:
    """Return the cells as Arrow reads them unaided, or None if it cannot."""
    try:
        if len(cells) > 64 * _TRIED:
            cells[:_TRIED].cast(target)  # A cast is slow to fail, so the first cells try it.
        return cells.cast(target)
    except pa.ArrowInvalid:
        return None


def normalize(cells: pa.Array, form: str) -> pa.Array:
    """Put text in one of Unicode's normal forms."""
    if not pc.string_is_ascii(cells).false_count:
        return cells
    normal = [cell and unicodedata.normalize(form, cell) for cell in cells.to_pylist()]  # type: ignore[arg-type]
    return pa.array(normal, pa.string())


def _plain(cells: pa.Array) -> pa.Array:
    """Undo what typesetting and accountancy do to a number."""
    cells = pc.replace_substring(normalize(cells, "NFKC"), "−", "-")
    cells = pc.replace_substring_regex(cells, r" ?[$€£¥₹] ?| ?%$", "")
    return pc.replace_substring_regex(cells, r"^\(([\d.,' ]+)\)$|^([\d.,' ]+)-$", r"-\1\2")
