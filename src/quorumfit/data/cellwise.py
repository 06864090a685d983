"""Results that have the input's own shape, labels and type: one a cell, or its cells repaired."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import narwhals
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.contracts import Block, Floats, Ints
from quorumfit.data.encoding import encode
from quorumfit.data.files import Files, as_files
from quorumfit.data.frames import Table, as_table, is_dask
from quorumfit.data.readers.edits import as_stored
from quorumfit.data.schema import Schema
from quorumfit.data.source import is_files
from quorumfit.data.sparse import SparseRows, is_sparse


@dataclass(frozen=True)
class ByCell:
    """Gives each cell of a schema's numbers a result, and every other cell the `blank` one."""

    schema: Schema
    results: Callable[[Block], NDArray[Any]]
    blank: Any

    def __call__(self, table: Table) -> Table:
        results = self.results(encode(self.schema, table))
        if isinstance(table, np.ndarray):
            return results
        whole = np.full(table.shape, self.blank)
        whole[:, _positions(self.schema, table)] = results
        return pd.DataFrame(whole, table.index, table.columns, copy=False)

    def native(self, frame: Any, table: pd.DataFrame) -> Any:
        """Return the result for another library's frame, which `table` is a copy of."""
        columns = {name: cells.to_numpy() for name, cells in pd.DataFrame(self(table)).items()}
        return narwhals.from_dict(columns, backend=frame.implementation)


@dataclass(frozen=True)
class Repairing:
    """Replaces some cells of a schema's numbers. `repairs` gives rows, columns and values."""

    schema: Schema
    repairs: Callable[[Block], tuple[Ints, Ints, Floats]]

    def __call__(self, table: Table) -> Table:
        block = encode(self.schema, table)
        if isinstance(table, np.ndarray):
            rows, columns, values = self.repairs(block)
            table = table.copy(order="K")
            table[rows, columns] = values
            return table
        table = table.copy()
        for at, cells in self._repaired(block, table):
            table.isetitem(at, cells)
        return table

    def native(self, frame: Any, table: pd.DataFrame) -> Any:
        """Repair another library's frame, which `table` is a copy of."""
        positions = _positions(self.schema, table)
        for j, rows, values in by_column(*self.repairs(encode(self.schema, table))):
            cells = frame[frame.columns[positions[j]]]
            cells = cells if cells.dtype.is_numeric() else cells.cast(narwhals.Float64)
            values = values.round() if cells.dtype.is_integer() else values
            new = narwhals.new_series("", values, backend=frame.implementation).cast(cells.dtype)
            frame = frame.with_columns(cells.scatter(rows, new))
        return frame

    def _repaired(self, block: Block, table: pd.DataFrame) -> Iterator[tuple[int, pd.Series]]:
        positions, dtypes = _positions(self.schema, table), table.dtypes.tolist()
        # Numbers that came as text leave as numbers, whether or not one of them is wrong.
        parsed = {
            j: pd.Series(block.numbers[:, j], table.index, copy=True)
            for j, at in enumerate(positions)
            if dtypes[at].kind not in "fiu" and not pd.api.types.is_object_dtype(dtypes[at])
        }
        for j, rows, values in by_column(*self.repairs(block)):
            cells = parsed.pop(j) if j in parsed else table.iloc[:, positions[j]].copy()
            cells.iloc[rows] = as_stored(values, getattr(cells.dtype, "numpy_dtype", cells.dtype))
            yield positions[j], cells
        yield from ((positions[j], cells) for j, cells in parsed.items())


def by_column(rows: Ints, columns: Ints, values: Floats) -> Iterator[tuple[int, Ints, Floats]]:
    """Yield each column that has any of these cells, with its rows in order and their values."""
    # NumPy sorts so short a type in linear time.
    order = np.argsort(columns.astype(np.int16), kind="stable")
    for own in np.split(order, np.bincount(columns).cumsum()):
        if len(own):
            yield int(columns[own[0]]), rows[own], values[own]


def map_cells(function: ByCell | Repairing, X: Any) -> Any:
    """Apply a function to any input. Dask stays lazy, and files come back as one DataFrame."""
    if is_files(X):
        return function(_read_whole(as_files(X), function.schema))
    if is_dask(X):
        from quorumfit.data.graphs import by_rows

        X, task = by_rows(X), _InPartition(function)
        if hasattr(X, "columns"):
            return X.map_partitions(task, meta=task(X._meta))
        return X.map_blocks(task, meta=task(np.empty((0, X.shape[1]), X.dtype)))
    if is_sparse(X):
        results = map(function, as_table(X).dense_pieces())
        if isinstance(function, ByCell) and function.blank != 0:  # Hardly a score is zero.
            return np.concatenate(list(results))
        return type(X)(SparseRows.stacked(results).matrix)
    if isinstance(X, pd.DataFrame):
        return pd.DataFrame(function(as_table(X))).set_axis(X.columns, axis=1)
    frame = narwhals.from_native(X, pass_through=True)
    frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
    if isinstance(frame, narwhals.DataFrame):
        return function.native(frame, pd.DataFrame(as_table(frame.to_native()))).to_native()
    return function(as_table(X))


@dataclass(frozen=True)
class _InPartition:
    function: ByCell | Repairing

    def __call__(self, partition: Any) -> Any:
        return map_cells(self.function, partition)


def _positions(schema: Schema, table: pd.DataFrame) -> list[int]:
    if schema.named:
        places = {str(name): at for at, name in enumerate(table.columns)}
        return [places[str(column.name)] for column in schema.features]
    # As `encode` does, take the labels "0", "1" and so on for positions, in whatever order.
    numbered = [str(at) for at in range(table.shape[1])]
    if set(table.columns) == set(numbered):
        return table.columns.get_indexer(numbered).tolist()
    return list(range(len(numbered)))


def file_positions(schema: Schema, table: Any) -> list[int]:
    """Return the positions of a schema's features among the columns of an open file."""
    if schema.named:
        return table.find([column.name for column in schema.features])
    implied = table.find(table.implied)
    return [at for at, name in enumerate(table.names) if name and at not in implied]


def _read_whole(files: Files, schema: Schema) -> pd.DataFrame:
    """Return the schema's columns as numbers, and the others as the files have them."""
    frames, labels = [], dict(zip(files.paths, files.labels, strict=True))
    positions = {}
    for rows in files.read_rows(schema, original=True):
        table: Any = rows.original
        if rows.path not in positions:
            positions[rows.path] = file_positions(schema, files.portion(rows.path).table)
        cells = [
            (name, column.to_pandas())
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        for j, at in enumerate(positions[rows.path]):
            cells[at] = str(schema.features[j].name), rows.block.numbers[:, j]
        kept = cells if schema.named else [cells[at] for at in positions[rows.path]]
        frame = pd.DataFrame({name: column for name, column in kept if name})
        origin = [labels[rows.path]], rows.first_row + rows.block.rows
        frames.append(frame.set_axis(pd.MultiIndex.from_product(origin)))
    if not frames:
        raise ValueError(f"{files!r} has column names but no rows.")
    return pd.concat(frames).rename_axis(["source_file", "source_row"])
