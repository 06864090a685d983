"""Turns arrays and DataFrames into blocks."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.contracts import Block, Floats, Layout, QuorumWarning
from quorumfit.data.bundles import Bundling
from quorumfit.data.formula.binding import Formula
from quorumfit.data.frames import (
    ColumnNames,
    Table,
    as_matrix,
    is_named,
    is_plain,
    to_pandas,
    with_names,
)
from quorumfit.data.schema import (
    Column,
    Schema,
    Unseen,
    recode,
    site_codes,
    sorted_levels,
    unseen_notes,
)
from quorumfit.data.series import as_codes, as_numbers, describe, factorize
from quorumfit.data.sparse import SparseRows
from quorumfit.data.strays import StraysByColumn, StrayWarning, refuse_many, stray_notes

#: What a model wants of y: nothing, one number a row, several numbers, or one or more labels.
TargetKind: TypeAlias = Literal["none", "number", "numbers", "labels"]


class Request(NamedTuple):
    """What `fit` was given beside X, and how the estimator wants the rows."""

    y: Any
    weights: Any
    labels: Any
    targets: TargetKind
    n_shards: int | str
    seed: int
    engine: Any = None
    exposure: Any = None
    bundling: Bundling = "never"
    formula: Formula | None = None

    def with_formula(self, formula: Formula) -> "Request":
        """Ask for the columns of its left side, unless y stands for them."""
        names = formula.target_names
        if self.y is None and not names:
            raise ValueError(f"The formula {formula.text!r} has no target. Name one before the ~.")
        kind: TargetKind = "numbers" if len(names) > 1 else "number"
        kind = "labels" if formula.has_classes and not formula.computes_targets else kind
        return self._replace(
            y=as_role(names) if self.y is None else self.y, targets=kind, formula=formula
        )


def as_role(names: Sequence[Any]) -> Any:
    """Return what y is when it names these columns."""
    return str(names[0]) if len(names) == 1 else ColumnNames(map(str, names))


def learn(
    table: Table, y: Any, weights: Any, kind: TargetKind, exposure: Any = None
) -> tuple[Schema, Block, list[str]]:
    """Decide what the columns are, and encode them. Return also what the user must be told."""
    strays: StraysByColumn = {}
    n_rows, n_columns = table.shape
    if n_rows == 0 or n_columns == 0:
        raise ValueError(
            f"The table is empty: it has {n_rows} samples (rows) and {n_columns} features. "
            "Check the selection or filter that made it."
        )
    named = isinstance(table, pd.DataFrame) and is_named(table.columns)
    names = list(table.columns) if named else [f"x{i}" for i in range(n_columns)]  # type: ignore[union-attr]
    if not isinstance(table, pd.DataFrame):
        features, numbers, codes = tuple(map(Column, names)), table, np.empty((n_rows, 0), np.int32)
    else:
        dtypes = table.dtypes.tolist()
        described = {
            at: describe(names[at], table.iloc[:, at], strays)
            for at, dtype in enumerate(dtypes)
            if not is_plain(dtype)
        }
        features = tuple(
            described[at][0] if at in described else Column(name) for at, name in enumerate(names)
        )
        encoded = {at: cells for at, (_, cells) in described.items()}
        numbers, codes = _stack(features, table, dtypes, encoded)
    target_columns, targets = _learn_targets(y, n_rows, kind, strays)
    weights = check_weights(_as_measure(weights, "sample_weight", strays), n_rows)
    exposures = _exposures(exposure, n_rows, strays)
    refuse_many(strays, n_rows, in_files=False)
    block = Block(numbers, codes, targets, weights, np.arange(n_rows), exposures=exposures)
    return Schema(features, target_columns, named), block, stray_notes(strays)


def encode(
    schema: Schema,
    table: Table,
    y: Any = None,
    sample_weight: Any = None,
    shards: Any = None,
    exposure: Any = None,
) -> Block:
    """Encode more rows as `schema` says. Named columns are matched by name."""
    strays: StraysByColumn = {}
    unseen: Unseen | None = {} if schema.averages_unseen else None
    n_rows = len(table)
    shards = _beside(schema.site, shards, table)
    exposure = _beside(schema.exposure, exposure, table)
    table = _select(schema, table)
    if not isinstance(table, pd.DataFrame) and not schema.categories:
        numbers, codes = table, np.empty((n_rows, 0), np.int32)
    elif isinstance(table, SparseRows):
        raise ValueError("The model has category columns, so X cannot be sparse. Pass a DataFrame.")
    else:
        frame = pd.DataFrame(table) if isinstance(table, np.ndarray) else table
        dtypes = frame.dtypes.tolist()
        encoded = {
            at: _encode(column, frame.iloc[:, at], strays, unseen)
            for at, column in enumerate(schema.features)
            if column.kind != "number" or not is_plain(dtypes[at])
        }
        numbers, codes = _stack(schema.features, frame, dtypes, encoded)
    targets = np.empty((n_rows, 0))
    if _is_floats(y, n_rows) and [column.kind for column in schema.targets] == ["number"]:
        targets = np.ascontiguousarray(y, dtype=np.float64)[:, None]
    elif y is not None:
        columns = _target_columns(y, n_rows)
        if len(columns) != len(schema.targets):
            raise ValueError(
                f"y has {len(columns)} columns, but the model has {len(schema.targets)}."
            )
        pairs = zip(schema.targets, columns, strict=True)
        targets = _stack_targets([(c, _encode(c, cells, strays)) for c, (_, cells) in pairs])
    weights = check_weights(_as_measure(sample_weight, "sample_weight", strays), n_rows)
    sites, exposures = None, _exposures(exposure, n_rows, strays)
    if schema.site and shards is not None:
        sites = site_codes(schema.site, *factorize(shard_labels(shards, n_rows)))
    warn_of_strays(strays, n_rows, in_files=False)
    warn_of_unseen(unseen)
    return Block(numbers, codes, targets, weights, np.arange(n_rows), sites, exposures)


def _beside(column: Column | None, given: Any, table: Table) -> Any:
    """Return the values that were given, or else the column that held them in the fit."""
    if given is None and column and column.name in getattr(table, "columns", ()):
        return table[column.name]  # type: ignore[call-overload]
    return given


def shard_labels(labels: Any, n_rows: int) -> pd.Series:
    """Return one label a row."""
    labels = to_pandas(labels)
    if np.shape(labels) != (n_rows,):
        raise ValueError(
            f"shards has shape {np.shape(labels)}, but X has {n_rows} rows. Give one label a row, "
            "or use n_shards to say only how many there are."
        )
    return pd.Series(labels, copy=False)


def _exposures(exposure: Any, n_rows: int, strays: StraysByColumn) -> Floats | None:
    if exposure is None:
        return None
    return one_a_row(_as_measure(exposure, "exposure", strays), n_rows, "exposure")


def warn_of_strays(strays: StraysByColumn, n_rows: int, in_files: bool) -> None:
    """Tell of the words in rows that a fitted model was given, or refuse them if they are many."""
    refuse_many(strays, n_rows, in_files)
    for note in stray_notes(strays):
        warnings.warn(note, StrayWarning, stacklevel=2)


def warn_of_unseen(unseen: Unseen | None) -> None:
    """Tell of the new levels in rows that a fitted model was given."""
    for note in unseen_notes(unseen or {}):
        warnings.warn(note, QuorumWarning, stacklevel=2)


def _as_measure(given: Any, role: str, strays: StraysByColumn) -> Any:
    cells = to_pandas(given)
    if not isinstance(cells, pd.Series):
        return cells
    return as_numbers(Column(cells.name or role), cells, strays)


def check_weights(weights: Any, n_rows: int) -> Floats | None:
    """Return one weight a row. NaN marks a row as incomplete, like any other missing cell."""
    if weights is None:
        return None
    weights = one_a_row(weights, n_rows, "sample_weight")
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        raise ValueError(f"sample_weight is negative in row {row}. Use 0 to leave a row out.")
    return weights


def one_a_row(given: Any, n_rows: int, role: str) -> Floats:
    """Return weights or exposures as an array."""
    values = np.asarray(to_pandas(given), dtype=np.float64)
    if values.ndim == 0:
        values = np.full(n_rows, values)
    if values.shape != (n_rows,):
        raise ValueError(
            f"{role} has shape {values.shape}, but X has {n_rows} rows. "
            f"Give one {role.removeprefix('sample_')} a row."
        )
    return np.ascontiguousarray(values)


def heaviest(weights: Floats | None) -> float:
    """Return the largest weight of a complete row."""
    return 1.0 if weights is None else float(weights.max(initial=0, where=np.isfinite(weights)))


def layout_of(schema: Schema, single_precision: bool = False, max_weight: float = 1.0) -> Layout:
    """Describe the blocks of a fit."""
    n_levels = tuple(len(column.levels) for column in schema.categories)
    layout = Layout(
        n_numbers=len(schema.features) - len(n_levels),
        n_levels=n_levels,
        n_targets=len(schema.targets),
        precision=float(np.finfo(np.float32 if single_precision else np.float64).eps),
        max_weight=max_weight,
    )
    return schema.expansion.laid_out(layout) if schema.expansion else layout


def _select(schema: Schema, table: Table) -> Table:
    names = [column.name for column in schema.features]
    if schema.expansion and schema.expansion.n_unnamed:
        table = with_names(table)
    if schema.named and isinstance(table, pd.DataFrame):
        if not is_named(table.columns):
            table = table.rename(columns=str)
        present = table.columns.tolist()
        if present == names:
            return table
        if absent := [name for name in names if name not in table.columns]:
            raise ValueError(
                f"X lacks columns that the model was fitted on: {absent}. "
                f"It has {present[:20]}. Add or rename them."
            )
        return table[names]
    if table.shape[1] != len(names):
        raise ValueError(f"X has {table.shape[1]} features, but the model has {len(names)}.")
    numbered = [str(at) for at in range(len(names))]
    is_shuffled = isinstance(table, pd.DataFrame) and set(table.columns) == set(numbered)
    return table[numbered] if is_shuffled else table


def _encode(
    column: Column, cells: pd.Series, strays: StraysByColumn, unseen: Unseen | None = None
) -> NDArray[Any]:
    return as_codes(column, cells, unseen) if column.is_words else as_numbers(column, cells, strays)


def _stack(
    columns: Sequence[Column],
    frame: pd.DataFrame,
    dtypes: Sequence[Any],
    encoded: Mapping[int, NDArray[Any]],
) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Return the numbers and the codes. The columns that are not in `encoded` are plain."""
    numeric = [at for at, column in enumerate(columns) if column.kind != "category"]
    coded = [cells for at, cells in encoded.items() if columns[at].kind == "category"]
    if len(coded) == len(encoded):
        numbers = as_matrix(frame, dtypes, numeric)
    else:
        numbers = np.stack(
            [encoded[at] if at in encoded else _as_floats(frame.iloc[:, at]) for at in numeric]
        ).T
    codes = np.stack(coded, axis=1, dtype=np.int32) if coded else np.empty((len(frame), 0), "i4")
    return numbers, codes


def _as_floats(cells: pd.Series) -> NDArray[Any]:
    return as_numbers(Column(cells.name), cells, {})


def _is_floats(y: Any, n_rows: int) -> bool:
    return type(y) is np.ndarray and y.shape == (n_rows,) and y.dtype.kind == "f"


def _learn_targets(
    y: Any, n_rows: int, kind: TargetKind, strays: StraysByColumn
) -> tuple[tuple[Column, ...], Floats]:
    if kind == "none":
        return (), np.empty((n_rows, 0))
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if _is_floats(y, n_rows) and kind != "labels":
        return (Column("y"),), np.ascontiguousarray(y, dtype=np.float64)[:, None]
    y = to_pandas(y)
    y = y if hasattr(y, "ndim") else np.asarray(y)
    columns = _target_columns(y, n_rows)
    if kind == "number" and len(columns) != 1:
        raise ValueError(f"y has {len(columns)} columns. Fit one model for each of them.")
    if len(columns) == 1 and y.ndim == 2 and kind != "numbers":
        from sklearn.exceptions import DataConversionWarning

        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. Pass y.ravel().",
            DataConversionWarning,
            stacklevel=2,
        )
    learned = []
    for name, cells in columns:
        if kind == "labels":
            # Whatever their declared order: scikit-learn takes `classes_` to be sorted.
            codes, seen = factorize(cells)
            column = Column(name, "category", tuple(sorted_levels(seen)))
            learned.append((column, recode(column, codes, seen)))
        else:
            learned.append((Column(name), as_numbers(Column(name), cells, strays)))
    return tuple(column for column, _ in learned), _stack_targets(learned)


def _target_columns(y: Any, n_rows: int) -> list[tuple[Hashable, pd.Series]]:
    y = to_pandas(y)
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
