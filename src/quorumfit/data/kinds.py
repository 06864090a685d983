"""The one way to tell what a column holds: by its type or, if that is text, by its cells."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quorumfit.data.cells import FLAGS, spelled, tidy
from quorumfit.data.dates import is_date
from quorumfit.data.numerals import is_number, try_cast
from quorumfit.data.schema import Column, Kind

#: Numbers beside words can be levels only if they are no more varied than a rating or a month.
FEW_NUMBERS = 12
_FEW_WORDS, _FEW_SHARE = 3, 0.05
_BRACKET = r"^[<>≤≥]=? ?\d|\d ?\+$|\d ?(-|–|to) ?\d|\d.*(more|less|over|under)"
_BY_TYPE: dict[str, Kind] = {**dict.fromkeys("fium", "number"), "b": "flag", "M": "date"}


def stored_column(name: Any, dtype: Any) -> Column:
    """Describe a column by its type in NumPy, pandas or Arrow. Text may yet prove to be values."""
    if isinstance(dtype, pd.CategoricalDtype):
        return Column(name, "category", tuple(dtype.categories.tolist()))
    dtype = pd.ArrowDtype(dtype) if isinstance(dtype, pa.DataType) else dtype
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported, but column {name!r} holds some.")
    if isinstance(dtype, pd.ArrowDtype):
        if pa.types.is_decimal(dtype.pyarrow_dtype):
            return Column(name)
        if pa.types.is_dictionary(dtype.pyarrow_dtype):
            return Column(name, "category")
    return Column(name, _BY_TYPE.get(dtype.kind, "text"))


def kind_of_levels(levels: Any, counts: Any) -> Kind:
    """Tell the kind of a column from its distinct values, of any type, and their counts."""
    text = spelled(levels)
    kind = "text" if _are_plain_words(text) else kind_of_text(tidy(text), np.asarray(counts))
    return "text" if kind == "empty" else kind


def kind_of_text(cells: pa.Array, counts: NDArray[Any] | None = None) -> Kind:
    """Name the kind of most of the tidied cells, so that stray words cannot hide numbers."""
    if cells.null_count == len(cells):
        return "empty"
    if try_cast(cells, pa.float64()) is not None:
        return "number"
    if _are_plain_words(cells):
        return "text"
    counts = np.ones(len(cells)) if counts is None else counts

    def count(flags: pa.Array) -> int:
        return int(counts @ flags.fill_null(False).to_numpy(zero_copy_only=False))

    n_cells, numeric = count(cells.is_valid()), is_number(cells)
    n_numbers = count(numeric)
    if 2 * n_numbers >= n_cells:
        # As in 0, 1, 2, "3+": a few recurring numbers, and words that are no accident.
        words = cells.filter(pc.invert(numeric))
        recur = len(cells.filter(numeric).unique()) <= min(FEW_NUMBERS, n_numbers / 2)
        has_bracket = pc.match_substring_regex(words, _BRACKET).true_count
        are_meant = has_bracket or not are_few(n_cells - n_numbers, n_cells)
        return "text" if recur and are_meant else "number"
    if 2 * count(is_date(cells)) >= n_cells:
        return "date"
    return "flag" if count(pc.is_in(pc.utf8_lower(cells), pa.array(FLAGS))) == n_cells else "text"


def are_few(n_words: int, n_cells: int) -> bool:
    """Say whether so many words among values can pass for accidents."""
    return n_words <= max(_FEW_WORDS, _FEW_SHARE * n_cells) and 2 * n_words <= n_cells


def _are_plain_words(cells: pa.Array) -> bool:
    """Most text is, and trying the patterns of values on it would slow a small fit by a third."""
    return not pc.match_substring_regex(cells, r"(?i)\b\d|true|false").true_count
