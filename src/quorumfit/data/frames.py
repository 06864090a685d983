"""Any table in memory as a pandas DataFrame or an array, copying the numbers only when it must."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.data.names import find_name
from quorumfit.data.sparse import SparseRows, is_sparse

Table: TypeAlias = pd.DataFrame | NDArray[Any]


class ColumnNames(tuple[str, ...]):
    """The names of several columns of X, where a plain list would be taken for labels."""


def names_in(role: Any) -> tuple[str, ...]:
    """Return the columns that a role such as the target names: none, if it is given as values."""
    return (role,) if isinstance(role, str) else role if isinstance(role, ColumnNames) else ()


def with_names(table: Any) -> pd.DataFrame:
    """Call unnamed columns x0, x1 and so on, as a formula does."""
    if isinstance(table, SparseRows):
        raise ValueError("A formula cannot read sparse X. Pass the table that it was made from.")
    frame = pd.DataFrame(table, copy=False) if isinstance(table, np.ndarray) else table
    return frame if is_named(frame.columns) else frame.rename(columns="x{}".format)


def is_dask(X: Any) -> bool:
    """Say whether X is a Dask collection, without importing Dask."""
    return hasattr(type(X), "__dask_graph__")


def as_table(X: Any) -> Any:
    """Return X as a matrix of floats, as `SparseRows`, or as a DataFrame with `column_labels`."""
    if isinstance(X, SparseRows):
        return X
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in (np.float64, np.float32):
        return X
    X = X if isinstance(X, np.ndarray) or is_sparse(X) else to_pandas(X)
    if not isinstance(X, pd.DataFrame):
        return _as_array(X)
    labels = column_labels(X.columns)
    return X if labels is X.columns else X.set_axis(labels, axis=1)


def column_labels(columns: pd.Index) -> pd.Index:
    """Return names as text, so that they can be matched. The labels 0, 1, 2... are no names."""
    if not is_named(columns) and columns.tolist() != list(range(len(columns))):
        columns = pd.Index(map(_as_name, columns), object)
    if columns.has_duplicates:
        repeated = columns[columns.duplicated()].unique().tolist()
        raise ValueError(f"These column names occur twice: {repeated}. Rename or drop them.")
    return columns


def is_named(columns: pd.Index) -> bool:
    """Say whether all labels are text."""
    return columns.inferred_type == "string"


def _as_name(label: Hashable) -> str:
    parts = label if isinstance(label, tuple) else [label]
    return "_".join(filter(None, map(str, parts)))


def to_pandas(given: Any) -> Any:
    """Convert another library's table or column, or a masked array. Return all else as it is."""
    if isinstance(given, np.ma.MaskedArray) and given.ndim in (1, 2):
        return pd.Series(given) if given.ndim == 1 else pd.DataFrame(given)
    if isinstance(given, pd.DataFrame | pd.Series | np.ndarray | list | None):
        return given
    import narwhals

    frame = narwhals.from_native(given, pass_through=True, allow_series=True)
    frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
    if not hasattr(frame, "to_pandas"):
        return given
    if isinstance(frame, narwhals.DataFrame) and set(frame.schema.dtypes()) == {narwhals.Float64}:
        # This takes a fifth of the time of `to_pandas`, which matters to a small fit.
        return pd.DataFrame(frame.to_numpy(), columns=pd.Index(frame.columns, object), copy=False)
    converted = frame.to_pandas()
    if isinstance(converted, pd.Series):
        return _with_sorted_levels(converted)
    for at, dtype in enumerate(converted.dtypes):
        if isinstance(dtype, pd.CategoricalDtype):
            converted.isetitem(at, _with_sorted_levels(converted.iloc[:, at]))
    return converted


def take_named(table: Any, *roles: Any) -> tuple[Any, ...]:
    """Let roles such as the target name columns. Return the other columns, then each role."""
    names = [name for role in roles for name in names_in(role)]
    if not names:
        return (table, *roles)
    if not hasattr(table, "columns"):
        raise ValueError(f"X has no names, and so no column {names[0]!r}. Pass its values.")
    spellings = list(map(str, table.columns))
    found = {name: table.columns[find_name(name, spellings, "X")] for name in names}

    def values(role: Any) -> Any:
        if isinstance(role, ColumnNames):
            return table[[found[name] for name in role]]
        return table[found[role]] if isinstance(role, str) else role

    return (table.drop(columns=list(found.values())), *map(values, roles))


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


def _as_array(X: Any) -> Any:
    # Late, so that the command line can read its files while scikit-learn is imported.
    from sklearn.utils import check_array

    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.float64), np.nan)
    X = check_array(
        X, "csr", dtype=[np.float64, np.float32], ensure_all_finite=False, ensure_min_samples=0
    )
    return SparseRows(X) if is_sparse(X) else X


def _with_sorted_levels(cells: pd.Series) -> pd.Series:
    """Polars and Arrow list unordered levels as they first appeared, which row order decides."""
    if not isinstance(cells.dtype, pd.CategoricalDtype) or cells.cat.ordered:
        return cells
    return cells.cat.reorder_categories(cells.cat.categories.sort_values())
