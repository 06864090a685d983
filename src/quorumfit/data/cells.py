"""Reads cells as numbers, dates, flags or levels, whichever file or frame they come from."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from numbers import Real
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from quorumfit.data.dates import order_evidence, to_dates
from quorumfit.data.numerals import Convention, decimal_evidence, normalize, to_numbers
from quorumfit.data.options import Doubt, ReadOptions
from quorumfit.data.schema import Kind, spell

MISSING = (
    *("", "NA", "N/A", "n/a", "N.A.", "n.a.", "NaN", "nan", "NAN", "NaT", "NULL", "null", "Null"),
    *("<NA>", r"\N", "?", "#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"),
)
# Among words these can be real levels, such as the dose "None" or the sign "-".
MISSING_VALUE = (
    *MISSING,
    *("na", "Na", "None", "none", "NONE", "nil", "missing", "Missing", "MISSING"),
    *("-", "--", "---", "–", "—", "."),
)
FLAGS = ("false", "true")
EVIDENCE = {"number": decimal_evidence, "date": order_evidence}


class Cells(NamedTuple):
    """Some rows of a column as they are stored."""

    array: pa.Array
    numbers: pa.Array | None = None  # true numbers among text, which is null in their places

    @classmethod
    def of_objects(cls, objects: Sequence[Any], kind: Kind) -> "Cells":
        """Take cells that each have their own type. A true number depends on no decimal mark."""
        if kind != "number":
            return cls(spelled(objects))
        objects = [_in_seconds(cell) for cell in objects]
        numbers = [float(cell) if isinstance(cell, float | Real) else None for cell in objects]
        others = (cell if n is None else None for cell, n in zip(objects, numbers, strict=True))
        return cls(spelled(others), pa.array(numbers, pa.float64()))

    def values(
        self, kind: Kind, options: ReadOptions, convention: Convention
    ) -> tuple[pa.Array, pa.Array | None]:
        """Return numbers, dates or flags, and the words that are none (null elsewhere), if any."""
        stored = _as_stored(self.array, kind)
        if stored is not None:
            return stored, None
        text = tidy(self.array, (*MISSING_VALUE, *options.missing))
        if kind == "number":
            values = to_numbers(text, convention)
        elif kind == "date":
            values = to_dates(text, convention, options.latest_year)
        else:
            values = pc.index_in(pc.utf8_lower(text), pa.array(FLAGS)).cast(pa.bool_())
        has_words = values.null_count > text.null_count
        words = pc.if_else(values.is_null(), text, None) if has_words else None
        return values if self.numbers is None else pc.coalesce(self.numbers, values), words

    def levels(self, missing: Sequence[str]) -> pa.DictionaryArray:
        """Encode the cells as text, tidying each distinct value once."""
        cells = self.array
        if types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        cells = pc.dictionary_encode(cells)
        levels = pc.dictionary_encode(normalize(tidy(cells.dictionary, missing), "NFC"))
        return pa.DictionaryArray.from_arrays(levels.indices.take(cells.indices), levels.dictionary)

    def declared_levels(self) -> tuple[str, ...]:
        """Return the levels that dictionary-encoded cells list, in their order."""
        return tuple(self.levels([""]).dictionary.to_pylist())


def tidy(cells: pa.Array, missing: Sequence[str] = MISSING_VALUE) -> pa.Array:
    """Strip padding, and turn the spellings of a missing value into nulls."""
    if types.is_dictionary(cells.type):
        return tidy(cells.dictionary, missing).take(cells.indices)
    cells = pc.utf8_trim_whitespace(pc.utf8_trim(cells.cast(pa.string()), "\0"))
    # A space after the separator hides a cell's quotes from the parser.
    if pc.any(pc.starts_with(cells, '"')).as_py():
        cells = pc.replace_substring_regex(cells, r'^"([^"]*)"$', r"\1")
    return pc.if_else(pc.is_in(cells, pa.array(missing, pa.string())), None, cells)


def spelled(objects: Iterable[Any]) -> pa.Array:
    """Write cells of any type as a text file would."""
    text = [c if c is None or type(c) is str else spell(_in_seconds(c)) for c in objects]
    return pa.array(text, pa.string())


def as_floats(values: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Return what `Cells.values` gave as floats, NaN where missing. Dates count in seconds."""
    if types.is_timestamp(values.type):
        return values.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
    values = values.cast(pa.float64()) if types.is_boolean(values.type) else values
    return values.to_numpy(zero_copy_only=False)


def doubt_about(kind: Kind, cell: str) -> Doubt:
    """Ask for the convention that a cell depends on."""
    if kind == "number":
        return Doubt(cell, "have a decimal or a thousands mark", "decimal", (".", ","))
    return Doubt(cell, "have the day or the month first", "date_order", ("dmy", "mdy"))


def _as_stored(cells: pa.Array, kind: Kind) -> pa.Array | None:
    """Return the values of a column whose type already is of this kind."""
    type_ = cells.type
    if kind == "flag":
        return cells if types.is_boolean(type_) else None
    if kind == "date":
        is_date = types.is_timestamp(type_) or types.is_date(type_)
        return cells.cast(pa.timestamp("us"), safe=False) if is_date else None
    if types.is_float64(type_) or types.is_float32(type_):
        return cells
    if types.is_duration(type_):
        return pc.divide(cells, pa.scalar(1, pa.duration("s")))
    numeric = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return cells.cast(pa.float64(), safe=False) if any(one(type_) for one in numeric) else None


def _in_seconds(cell: Any) -> Any:
    return cell.total_seconds() if isinstance(cell, timedelta) else cell
