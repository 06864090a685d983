"""One column of a DataFrame as numbers or level codes."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from quorumfit.data.cells import EVIDENCE, Cells, as_floats, doubt_about, tidy
from quorumfit.data.kinds import kind_of_levels, stored_column
from quorumfit.data.options import Doubt, ReadOptions
from quorumfit.data.schema import Column, Unseen, recode, refuse_identifier, refuse_many_levels
from quorumfit.data.strays import Strays, StraysByColumn

_NO_OPTIONS = ReadOptions()


def describe(name: Hashable, cells: pd.Series, strays: StraysByColumn) -> tuple[Column, Any]:
    """Decide what a column is, and return it with its numbers or level codes."""
    column = stored_column(name, cells.dtype)
    if column.is_words:
        codes, levels = factorize(cells, sort=True)
        counts = np.bincount(codes + 1, minlength=len(levels) + 1)[1:]
    if column.kind == "text":
        column = Column(name, kind_of_levels(levels, counts) if levels else "number")
    if not column.is_words:
        return column.settled(), as_numbers(column, cells, strays)
    if column.kind == "text":
        refuse_identifier(name, len(levels), len(cells))
    refuse_many_levels(name, len(levels))
    return Column(name, "category", tuple(levels), tuple(counts.tolist())), codes


def factorize(cells: pd.Series, sort: bool = False) -> tuple[NDArray[Any], list[Any]]:
    """Return each cell's position among the values that occur, -1 where missing, and those."""
    if cells.dtype.kind == "f":  # An infinite number is no level.
        cells = cells.mask(np.isinf(cells.to_numpy(np.float64, na_value=np.nan)))
    try:
        codes, levels = pd.factorize(cells, sort=sort)
    except (TypeError, NotImplementedError):
        raise ValueError(
            f"Column {cells.name!r} holds lists or records, not single values. Leave it out, or "
            "spread it over several columns."
        ) from None
    return codes, levels.tolist()


def as_numbers(column: Column, cells: pd.Series, strays: StraysByColumn) -> NDArray[Any]:
    """Return numbers, flags or dates as floats, NaN where missing. Words go to `strays`."""
    if cells.dtype == object:
        cells = cells.infer_objects()
    if cells.dtype.kind in "fiub" and column.kind != "date":
        return cells.to_numpy(np.float32 if cells.dtype == np.float32 else float, na_value=np.nan)
    kind = "date" if cells.dtype.kind == "M" else column.kind
    if cells.dtype.kind in "mM" or isinstance(cells.dtype, pd.StringDtype):
        array = pa.array(cells)
        stored = Cells(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
    else:
        stored = Cells.of_objects(cells.to_numpy(object, na_value=None).tolist(), kind)

    def convention() -> str | None:
        verdict, doubtful = EVIDENCE[kind](tidy(stored.array))
        if doubtful and not (kind == "number" and "." in doubtful):
            raise doubt_about(kind, doubtful)
        return verdict

    try:
        values, words = stored.values(kind, _NO_OPTIONS, convention)
    except Doubt as doubt:
        raise doubt.ask(column.name) from None
    if words is not None:
        if kind == "number" and kind_of_levels(*_counted(words)) == "flag":
            return as_numbers(Column(column.name, "flag"), cells, strays)
        strays[column.name] = Strays.of(column, stored, words, lambda at: f"row {cells.index[at]}")
    return as_floats(values)


def as_codes(column: Column, cells: pd.Series, unseen: Unseen | None = None) -> NDArray[Any]:
    """Return each cell's position among the column's levels, -1 where missing."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        declared = cells.dtype.categories.tolist()
        if set(declared) <= set(column.levels):  # Otherwise it matters which of them occur.
            return recode(column, cells.array.codes, declared)
    return recode(column, *factorize(cells), unseen)


def _counted(words: pa.Array) -> list[list[Any]]:
    return [part.to_pylist() for part in words.drop_null().value_counts().flatten()]
