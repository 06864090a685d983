"""Turns arrays and DataFrames into blocks, copying the numbers only when it must."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array

from quorumfit.contracts import Block, Floats, Layout
from quorumfit.data.schema import Column, Schema, as_codes, as_numbers, describe

#: What a model wants of y: nothing, one number a row, several numbers, or one or more labels.
TargetKind: TypeAlias = Literal["none", "number", "numbers", "labels"]
Table: TypeAlias = pd.DataFrame | NDArray[Any]


class Request(NamedTuple):
    """What `fit` was given beside X, and how the estimator wants the rows."""

    y: Any
    weights: Any
    labels: Any
    targets: TargetKind
    n_shards: int | str
    seed: int
    engine: Any = None


def as_table(X: Any) -> Table:
    """Return X as a pandas DataFrame or a two-dimensional array of floats."""
    if sparse.issparse(X):
        raise TypeError(
            "Sparse input is not supported, because a robust fit centres every column. Pass "
            "X.toarray(), or pass categories as text columns instead of one-hot encoding them."
        )
    if not isinstance(X, pd.DataFrame) and hasattr(X, "to_pandas"):  # Polars and Arrow
        X = _to_pandas(X)
    if isinstance(X, pd.DataFrame):
        if X.columns.has_duplicates:
            repeated = X.columns[X.columns.duplicated()].unique().tolist()
            raise ValueError(f"These column names occur twice: {repeated}. Rename or drop them.")
        return X
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.float64), np.nan)
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in (np.float64, np.float32):
        return X
    return check_array(
        X, dtype=[np.float64, np.float32], ensure_all_finite=False, ensure_min_samples=0
    )


def learn(table: Table, y: Any, weights: Any, kind: TargetKind) -> tuple[Schema, Block]:
    """Decide what the columns are, and encode them."""
    n_rows, n_columns = table.shape
    if n_rows == 0 or n_columns == 0:
        raise ValueError(
            f"The table is empty: it has {n_rows} samples (rows) and {n_columns} features. "
            "Check the selection or filter that made it."
        )
    named = isinstance(table, pd.DataFrame) and all(isinstance(c, str) for c in table.columns)
    names = list(table.columns) if named else [f"x{i}" for i in range(n_columns)]  # type: ignore[union-attr]
    numbers = _as_matrix(table)
    if numbers is not None:
        features, codes = tuple(map(Column, names)), np.empty((n_rows, 0), np.int32)
    else:
        assert isinstance(table, pd.DataFrame)
        described = [describe(name, table.iloc[:, i]) for i, name in enumerate(names)]
        features = tuple(column for column, _ in described)
        numbers, codes = _stack(features, [cells for _, cells in described], n_rows)
    target_columns, targets = _learn_targets(y, n_rows, kind)
    block = Block(numbers, codes, targets, check_weights(weights, n_rows), np.arange(n_rows))
    return Schema(features, target_columns, named), block


def encode(schema: Schema, table: Table, y: Any = None, weights: Any = None) -> Block:
    """Encode more rows as `schema` says. Named columns are matched by name."""
    n_rows = len(table)
    table = _select(schema, table)
    numbers = None if schema.categories else _as_matrix(table)
    if numbers is not None:
        codes = np.empty((n_rows, 0), np.int32)
    else:
        frame = pd.DataFrame(table)
        cells = [_encode(column, frame.iloc[:, i]) for i, column in enumerate(schema.features)]
        numbers, codes = _stack(schema.features, cells, n_rows)
    targets = np.empty((n_rows, 0))
    if y is not None:
        pairs = zip(schema.targets, _target_columns(y, n_rows), strict=True)
        targets = _stack_targets([(c, _encode(c, cells)) for c, (_, cells) in pairs])
    return Block(numbers, codes, targets, check_weights(weights, n_rows), np.arange(n_rows))


def check_weights(weights: Any, n_rows: int) -> Floats | None:
    """Return one weight a row. NaN marks a row as incomplete, like any other missing cell."""
    if weights is None:
        return None
    weights = np.asarray(weights, dtype=np.float64)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but X has {n_rows} rows. "
            "Give one weight a row."
        )
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        raise ValueError(f"sample_weight is negative in row {row}. Use 0 to leave a row out.")
    return np.ascontiguousarray(weights)


def heaviest(weights: Floats | None) -> float:
    """Return the largest weight of a complete row."""
    return 1.0 if weights is None else float(weights.max(initial=0, where=np.isfinite(weights)))


def layout_of(schema: Schema, single_precision: bool = False, max_weight: float = 1.0) -> Layout:
    """Describe the blocks of a fit."""
    n_levels = tuple(len(column.levels) for column in schema.categories)
    return Layout(
        n_numbers=len(schema.features) - len(n_levels),
        n_levels=n_levels,
        n_targets=len(schema.targets),
        precision=float(np.finfo(np.float32 if single_precision else np.float64).eps),
        max_weight=max_weight,
    )


def _to_pandas(foreign: Any) -> Any:
    """Convert a Polars or Arrow table or column, whose unordered levels come as they appeared."""

    def in_order(cells: pd.Series) -> pd.Series:
        if not isinstance(cells.dtype, pd.CategoricalDtype) or cells.cat.ordered:
            return cells
        return cells.cat.reorder_categories(cells.cat.categories.sort_values())

    converted = foreign.to_pandas()
    if isinstance(converted, pd.Series):
        return in_order(converted)
    for at, dtype in enumerate(converted.dtypes):
        if isinstance(dtype, pd.CategoricalDtype):
            converted.isetitem(at, in_order(converted.iloc[:, at]))
    return converted


def _as_matrix(table: Table) -> NDArray[Any] | None:
    """Return the table as one array if all its columns are plain floats of one type."""
    if isinstance(table, np.ndarray):
        return table
    dtypes = set(table.dtypes)
    return table.to_numpy() if dtypes in ({np.dtype("f8")}, {np.dtype("f4")}) else None


def _select(schema: Schema, table: Table) -> Table:
    names = [column.name for column in schema.features]
    if schema.named and isinstance(table, pd.DataFrame):
        absent = [name for name in names if name not in table.columns]
        if absent:
            raise ValueError(
                f"X lacks columns that the model was fitted on: {absent}. "
                f"It has {table.columns.tolist()[:20]}. Add or rename them."
            )
        return table if table.columns.tolist() == names else table[names]
    if table.shape[1] != len(names):
        raise ValueError(f"X has {table.shape[1]} features, but the model has {len(names)}.")
    return table


def _encode(column: Column, cells: pd.Series) -> NDArray[Any]:
    if column.kind == "category":
        return as_codes(column, cells)
    return encode_numbers(column, cells)


def encode_numbers(column: Column, cells: pd.Series) -> NDArray[Any]:
    """Return a column of numbers or dates as floats."""
    if column.kind == "date":
        cells = pd.to_datetime(cells, format="ISO8601")
    return as_numbers(column.name, cells)


def _stack(
    columns: Sequence[Column], cells: Sequence[NDArray[Any]], n_rows: int
) -> tuple[NDArray[Any], NDArray[np.int32]]:
    numbers = [v for c, v in zip(columns, cells, strict=True) if c.kind != "category"]
    codes = [v for c, v in zip(columns, cells, strict=True) if c.kind == "category"]
    return (
        np.stack(numbers).T if numbers else np.empty((n_rows, 0)),
        np.stack(codes, axis=1, dtype=np.int32) if codes else np.empty((n_rows, 0), np.int32),
    )


def _learn_targets(y: Any, n_rows: int, kind: TargetKind) -> tuple[tuple[Column, ...], Floats]:
    if kind == "none":
        return (), np.empty((n_rows, 0))
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if type(y) is np.ndarray and y.shape == (n_rows,) and y.dtype.kind == "f" and kind != "labels":
        return (Column("y"),), np.ascontiguousarray(y, dtype=np.float64)[:, None]
    columns = _target_columns(y, n_rows)
    if kind == "number" and len(columns) != 1:
        raise ValueError(f"y has {len(columns)} columns. Fit one model for each of them.")
    if len(columns) == 1 and np.asarray(y).ndim == 2 and kind != "numbers":
        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. Pass y.ravel().",
            DataConversionWarning,
            stacklevel=2,
        )
    learned = []
    for name, cells in columns:
        if kind == "labels":
            codes, levels = pd.factorize(cells.replace([np.inf, -np.inf], np.nan), sort=True)
            learned.append((Column(name, "category", tuple(levels.tolist())), codes))
        else:
            learned.append((Column(name), as_numbers(name, cells)))
    return tuple(column for column, _ in learned), _stack_targets(learned)


def _target_columns(y: Any, n_rows: int) -> list[tuple[Hashable, pd.Series]]:
    if hasattr(y, "to_pandas"):
        y = _to_pandas(y)
    if not isinstance(y, pd.Series | pd.DataFrame):
        y = np.asarray(y)
    if y.ndim not in (1, 2) or len(y) != n_rows:
        raise ValueError(f"y has shape {y.shape}, but X has {n_rows} rows. Give one target a row.")
    if np.iscomplexobj(y):
        raise ValueError("Complex data not supported, but y holds some.")
    if y.ndim == 1:
        return [(getattr(y, "name", None) or "y", pd.Series(y))]
    return list(pd.DataFrame(y).items())


def _stack_targets(encoded: Sequence[tuple[Column, NDArray[Any]]]) -> Floats:
    columns = [
        np.where(cells < 0, np.nan, cells) if column.kind == "category" else cells
        for column, cells in encoded
    ]
    return np.stack(columns, axis=1, dtype=np.float64)
