"""The columns of a table, and their encoding as numbers and level codes."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from quorumfit.data.names import fold_name

#: Every round handles matrices with one row and one column a level.
MAX_LEVELS = 2_000
CLASSES_REMEDY = "Use RobustLogisticRegression if it is a target of classes, or else correct it."
# Text is taken for an identifier when it has this many levels and few rows share each, or none do.
_IDENTIFIER_LEVELS, _UNIQUE_LEVELS = 50, 15
_IDENTIFIER_ROWS_A_LEVEL = 2
_SHORTEST_WORD = 4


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
        if mostly_numbers(levels, np.bincount(codes + 1, minlength=len(levels) + 1)[1:]):
            return Column(name), as_numbers(name, cells)
        refuse_identifier(name, len(levels), len(cells))
    refuse_many_levels(name, len(levels))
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
            remedy = "Correct or empty those cells, or make the column a category."
            raise ValueError(
                f"Column {name!r} should hold numbers, but {len(words):,} of its cells do not: "
                f"{shown}. {remedy if numbers.notna().any() else CLASSES_REMEDY}"
            )
        cells = numbers
    if cells.dtype == np.float32:
        return cells.to_numpy()
    return cells.to_numpy(dtype=np.float64, na_value=np.nan)


def as_codes(column: Column, cells: pd.Series) -> NDArray[Any]:
    """Return each cell's position among the column's levels, -1 where missing."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        declared = cells.dtype.categories.tolist()
        if set(declared) <= set(column.levels):  # Otherwise it matters which of them occur.
            return recode(column, cells.array.codes, declared)
    codes, seen = pd.factorize(cells)
    return recode(column, codes, seen.tolist())


def recode(column: Column, codes: NDArray[Any], seen: Sequence[Any]) -> NDArray[np.int32]:
    """Turn positions among the levels `seen` into positions among the column's levels."""
    known = {level: at for at, level in enumerate(column.levels)}
    positions = [known.get(level) for level in seen]
    if None in positions:
        alike = Counter(map(fold_level, known))
        near = {fold_level(one): at for one, at in known.items() if alike[fold_level(one)] == 1}
        positions = [known.get(level, near.get(fold_level(level))) for level in seen]
    if None in positions:
        unknown = [level for level, at in zip(seen, positions, strict=True) if at is None]
        raise ValueError(
            f"Column {column.name!r} has levels that were never seen in the fit: "
            f"{_first_few(unknown)}. The model knows {_first_few(column.levels)}. "
            "Drop those rows, or refit with them."
        )
    return np.array([*positions, -1], dtype=np.int32).take(codes)


def spell(level: Any) -> str:
    """Write a level as a text file would, so that the code 7 matches "7" and 7.0."""
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def fold_level(level: Any) -> str:
    """Drop what typing does to a word: its case and a full stop. In a short code they count."""
    text = spell(level)
    return fold_name(text).rstrip(".") if sum(map(str.isalpha, text)) >= _SHORTEST_WORD else text


def mostly_numbers(levels: Any, counts: NDArray[Any]) -> bool:
    """Say whether text is really numbers, perhaps with stray words among them."""
    numeric = pd.notna(pd.to_numeric(np.asarray(levels, dtype=object), errors="coerce"))
    return bool(2 * counts[numeric].sum() >= counts.sum())


def refuse_many_levels(name: Hashable, n_levels: int) -> None:
    """Refuse a category column past the limit."""
    if n_levels > MAX_LEVELS:
        raise ValueError(
            f"Column {name!r} has at least {n_levels:,} levels, and the limit is {MAX_LEVELS:,}. "
            "Leave it out if it is an identifier or free text, or else merge its rare levels."
        )


def refuse_identifier(name: Hashable, n_levels: int, n_rows: int) -> None:
    """Refuse text whose values hardly repeat."""
    most = _UNIQUE_LEVELS if n_levels == n_rows else _IDENTIFIER_LEVELS
    if n_levels > most and n_rows < _IDENTIFIER_ROWS_A_LEVEL * n_levels:
        raise ValueError(
            f"Column {name!r} has {n_levels:,} different values in {n_rows:,} rows, so it looks "
            "like an identifier or free text. Leave it out of the features."
        )


def _first_few(values: Sequence[Any], limit: int = 8) -> str:
    more = f" and {len(values) - limit:,} more" if len(values) > limit else ""
    return ", ".join(map(repr, values[:limit])) + more
