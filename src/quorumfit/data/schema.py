"""The columns of a table, and their encoding as numbers and level codes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

#: Every round handles matrices with one row and one column a level.
MAX_LEVELS = 2_000
# Text is taken for an identifier when it has this many levels and few rows share each.
_IDENTIFIER_LEVELS = 50
_IDENTIFIER_ROWS_A_LEVEL = 2


@dataclass(frozen=True)
class Column:
    """One input column. A date counts as seconds since 1970, and a duration as seconds."""

    name: Hashable
    kind: Literal["number", "date", "category"] = "number"
    levels: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Schema:
    """The columns that a model is fitted on, the same for all shards."""

    features: tuple[Column, ...]
    targets: tuple[Column, ...] = ()
    named: bool = False  # the names are the user's, so later input is matched by name

    @property
    def numbers(self) -> list[Column]:
        return [column for column in self.features if column.kind != "category"]

    @property
    def categories(self) -> list[Column]:
        return [column for column in self.features if column.kind == "category"]


def describe(name: Hashable, cells: pd.Series) -> tuple[Column, NDArray[Any]]:
    """Decide what a column is, and return it with its numbers or level codes."""
    if types.is_complex_dtype(cells.dtype):
        raise ValueError(f"Complex data not supported, but column {name!r} holds some.")
    if types.is_datetime64_any_dtype(cells.dtype):
        return Column(name, "date"), as_numbers(name, cells)
    if types.is_numeric_dtype(cells.dtype) or types.is_timedelta64_dtype(cells.dtype):
        return Column(name), as_numbers(name, cells)
    codes, levels = pd.factorize(cells, sort=True)
    if not isinstance(cells.dtype, pd.CategoricalDtype):
        if types.infer_dtype(levels) in ("date", "datetime"):
            return describe(name, pd.to_datetime(cells))
        if _mostly_numbers(codes, levels):
            return Column(name), as_numbers(name, cells)
        _refuse_identifier(name, len(levels), len(cells))
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"Column {name!r} has {len(levels):,} levels, and the limit is {MAX_LEVELS:,}. "
            "Leave it out, or merge its rare levels."
        )
    return Column(name, "category", tuple(levels.tolist())), codes


def as_numbers(name: Hashable, cells: pd.Series) -> NDArray[Any]:
    """Return a column as floats, NaN where missing. Words among the numbers are an error."""
    if types.is_datetime64_any_dtype(cells.dtype):
        cells = cells - pd.Timestamp(0, tz="UTC" if cells.dt.tz else None).as_unit("s")
    if types.is_timedelta64_dtype(cells.dtype):
        cells = cells.dt.total_seconds()
    if not types.is_numeric_dtype(cells.dtype):
        numbers = pd.to_numeric(cells, errors="coerce")
        words = cells[numbers.isna() & cells.notna()]
        if len(words):
            shown = ", ".join(f"{word!r} in row {row}" for row, word in words.head(5).items())
            raise ValueError(
                f"Column {name!r} should hold numbers, but {len(words):,} of its cells do not: "
                f"{shown}. Correct or empty those cells, or make the column a category."
            )
        cells = numbers
    if cells.dtype == np.float32:
        return cells.to_numpy()
    return cells.to_numpy(dtype=np.float64, na_value=np.nan)


def as_codes(column: Column, cells: pd.Series) -> NDArray[Any]:
    """Return each cell's position among the column's levels, -1 where missing."""
    codes, seen = pd.factorize(cells)
    positions = pd.Index(column.levels, dtype=object).get_indexer(pd.Index(seen, dtype=object))
    if (positions < 0).any():
        unknown = seen[positions < 0].tolist()
        raise ValueError(
            f"Column {column.name!r} has levels that were never seen in the fit: "
            f"{_first_few(unknown)}. The model knows {_first_few(column.levels)}. "
            "Drop those rows, or refit with them."
        )
    return np.append(positions, -1)[codes]


def _mostly_numbers(codes: NDArray[Any], levels: pd.Index) -> bool:
    counts = np.bincount(codes + 1, minlength=len(levels) + 1)[1:]
    numeric = pd.notna(pd.to_numeric(np.asarray(levels, dtype=object), errors="coerce"))
    return bool(2 * counts[numeric].sum() >= counts.sum())


def _refuse_identifier(name: Hashable, n_levels: int, n_rows: int) -> None:
    if n_levels > _IDENTIFIER_LEVELS and n_rows < _IDENTIFIER_ROWS_A_LEVEL * n_levels:
        raise ValueError(
            f"Column {name!r} has {n_levels:,} different values in {n_rows:,} rows, so it looks "
            "like an identifier or free text. Leave it out of the features."
        )


def _first_few(values: Sequence[Any], limit: int = 8) -> str:
    more = f" and {len(values) - limit:,} more" if len(values) > limit else ""
    return ", ".join(map(repr, values[:limit])) + more
