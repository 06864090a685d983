"""A file, or a stretch of one, as batches of rows."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quorumfit.data.batches import Batch, Coded, Plan, side_by_side
from quorumfit.data.readers import WHOLE, Part, ReadOptions, Table, open_table


class FilePortion:
    """A `Portion` that opens its file where it is first read."""

    def __init__(self, path: Path, options: ReadOptions, part: Part = WHOLE) -> None:
        self.key = (path, part)
        self.inputs: dict[Any, Any] = {}
        self._options = options

    @cached_property
    def table(self) -> Table:
        return open_table(self.key[0], self._options)

    @property
    def is_costly(self) -> bool:
        return self.table.count_rows(self.key[1]) is None  # Text, which must be parsed.

    def split(self, n_parts: int) -> list["FilePortion"]:
        """Divide a whole file."""
        parts = [FilePortion(self.key[0], self._options, p) for p in self.table.split(n_parts)]
        for part in parts:
            part.table = self.table
        return parts

    def peek(self, plan: Plan) -> tuple[int, bool] | None:
        self.table.find(list(_wanted(plan)))
        n_rows = self.table.count_rows(self.key[1])
        names = [str(field.name) for field in plan.numbers]
        return None if n_rows is None else (n_rows, self.table.is_single_precision(names))

    def batches(self, plan: Plan) -> Iterator[Batch]:
        return (batch for batch, _ in self.read(plan, original=False))

    def read(self, plan: Plan, original: bool) -> Iterator[tuple[Batch, pa.Table | None]]:
        """Load the rows in order, on request with all their original cells."""
        numbers = [str(field.name) for field in plan.numbers]
        for piece in self.table.pieces(_wanted(plan), self.key[1], original=original):
            values = piece.values
            others = [
                (_as_coded if coded else _as_floats)(values.column(field.name))
                for field, coded in plan.others
            ]
            yield Batch(_as_matrix(values, numbers), others), piece.original


def _wanted(plan: Plan) -> dict[str, Any]:
    fields = [*plan.numbers, *(field for field, _ in plan.others)]
    return {str(field.name): "text" if field.kind == "category" else field.kind for field in fields}


def _as_matrix(values: pa.Table, names: list[str]) -> NDArray[Any]:
    columns = values.select(names)
    if names and len(values) and all(map(pa.types.is_floating, columns.schema.types)):
        batches = columns.to_batches()
        if len(batches) == 1:  # Arrow's allocator reuses memory, where NumPy's maps it afresh.
            return batches[0].to_tensor(null_to_nan=True, row_major=False).to_numpy()
    return side_by_side([_as_floats(column) for column in columns.columns], len(values))


def _as_floats(column: pa.ChunkedArray) -> NDArray[Any]:
    if pa.types.is_timestamp(column.type):
        return column.cast(pa.int64()).to_numpy() / 1e6
    return (column.cast(pa.float64()) if column.type == pa.bool_() else column).to_numpy()


def _as_coded(column: pa.ChunkedArray) -> Coded:
    if not pa.types.is_dictionary(column.type):
        return Coded.of(column.to_pandas())
    cells = column.combine_chunks()
    codes, levels = cells.indices.fill_null(-1).to_numpy(), cells.dictionary.to_pylist()
    # Parquet's dictionaries may list levels that no row has.
    used = np.bincount(codes + 1, minlength=len(levels) + 1)[1:] > 0
    if used.all():
        return Coded(codes, levels)
    renumbered = np.append(used.cumsum() - 1, -1).astype(np.int32)
    return Coded(renumbered[codes], [levels[at] for at in np.flatnonzero(used)])
