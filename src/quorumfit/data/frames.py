"""Any table in memory as a pandas DataFrame or an array, copying the numbers only when it must."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.data.names import find_name

Table: TypeAlias = pd.DataFrame | NDArray[Any]


def as_table(X: Any) -> Table:
    """Return X as a pandas DataFrame or a two-dimensional array of floats."""
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in (np.float64, np.float32):
        return X
    X = to_pandas(X)
    if not isinstance(X, pd.DataFrame):
        return _as_array(X)
    if X.columns.has_duplicates:
        repeated = X.columns[X.columns.duplicated()].unique().tolist()
        raise ValueError(f"These column names occur twice: {repeated}. Rename or drop them.")
    return X


def to_pandas(given: Any) -> Any:
    """Convert a Polars or Arrow table or column, and return anything else as it is."""
    if isinstance(given, pd.DataFrame | pd.Series) or not hasattr(given, "to_pandas"):
        return given
    polars = sys.modules.get("polars")
    if polars and isinstance(given, polars.DataFrame) and given.width:
        return _from_polars(given)
    return _converted(given)


def _converted(given: Any) -> Any:
    converted = given.to_pandas()
    if isinstance(converted, pd.Series):
        return _with_sorted_levels(converted)
    for at, dtype in enumerate(converted.dtypes):
        if isinstance(dtype, pd.CategoricalDtype):
            converted.isetitem(at, _with_sorted_levels(converted.iloc[:, at]))
    return converted


def take_named(table: Any, *roles: Any) -> tuple[Any, ...]:
    """Let roles such as the target name columns. Return the other columns, then each role."""
    names = [role for role in roles if isinstance(role, str)]
    if not names:
        return (table, *roles)
    if not hasattr(table, "columns"):
        raise ValueError(f"X has no names, and so no column {names[0]!r}. Pass its values.")
    spellings = list(map(str, table.columns))
    found = {name: table.columns[find_name(name, spellings, "X")] for name in names}
    values = [table[found[role]] if isinstance(role, str) else role for role in roles]
    return (table.drop(columns=list(found.values())), *values)


def is_plain(dtype: Any) -> bool:
    """Say whether a column holds numbers that NumPy can take as they are."""
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def as_matrix(frame: pd.DataFrame, dtypes: Sequence[Any], positions: Sequence[int]) -> NDArray[Any]:
    """Return plain columns side by side: a view, if pandas holds them so already."""
    if not positions:
        return np.empty((len(frame), 0))
    is_single = all(dtypes[at] == np.float32 for at in positions)
    chosen = frame if len(positions) == len(dtypes) else frame.take(positions, axis=1)
    return chosen.to_numpy(np.float32 if is_single else np.float64)


def _as_array(X: Any) -> NDArray[Any]:
    # Late, so that the command line can read its files while scikit-learn is imported.
    from scipy.sparse import issparse
    from sklearn.utils import check_array

    if issparse(X):
        raise TypeError(
            "Sparse input is not supported, because a robust fit centres every column. Pass "
            "X.toarray(), or pass categories as text columns instead of one-hot encoding them."
        )
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.float64), np.nan)
    return check_array(
        X, dtype=[np.float64, np.float32], ensure_all_finite=False, ensure_min_samples=0
    )


def _from_polars(frame: Any) -> pd.DataFrame:
    """Copy the floats once, into one block. Only the other columns go through Arrow."""
    names, dtypes = frame.columns, frame.dtypes
    floats = [name for name, dtype in zip(names, dtypes, strict=True) if dtype.is_float()]
    numbers = (frame if len(floats) == len(names) else frame[:, floats]).to_numpy()
    converted = pd.DataFrame(
        numbers.reshape(len(frame), len(floats)), columns=pd.Index(floats, object), copy=False
    )
    if len(floats) == len(names):
        return converted
    others = _converted(frame[:, [not dtype.is_float() for dtype in dtypes]])
    return pd.concat([converted, others], axis=1)[names]


def _with_sorted_levels(cells: pd.Series) -> pd.Series:
    """Polars and Arrow list unordered levels as they first appeared, which row order decides."""
    if not isinstance(cells.dtype, pd.CategoricalDtype) or cells.cat.ordered:
        return cells
    return cells.cat.reorder_categories(cells.cat.categories.sort_values())
