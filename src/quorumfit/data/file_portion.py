"""A file, or a stretch of one, as batches of rows."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quorumfit.data.batches import Batch, Coded, Plan, side_by_side
from quorumfit.data.cells import as_floats
from quorumfit.data.kinds import stored_column
from quorumfit.data.readers import WHOLE, Part, ReadOptions, Table, open_table
from quorumfit.data.schema import Column


class FilePortion:
    """A `Portion` that opens its file where it is first read."""

    def __init__(self, path: Path, options: ReadOptions, label: str, part: Part = WHOLE) -> None:
        self.key = (path, part)
        self.inputs: dict[Any, Any] = {}
        self._options, self._label = options, label

    @cached_property
    def table(self) -> Table:
        return open_table(self.key[0], self._options, self._label)

    @property
    def is_costly(self) -> bool:
        return self.table.count_rows(self.key[1]) is None  # Text, which must be parsed.

    def split(self, n_parts: int) -> list["FilePortion"]:
        """Divide a whole file."""
        parts = self.table.split(n_parts)
        portions = [FilePortion(self.key[0], self._options, self._label, part) for part in parts]
        for portion in portions:
            portion.table = self.table
        return portions

    def peek(self, plan: Plan) -> tuple[int, bool] | None:
        table, wanted = self.table, _wanted(plan)
        positions = table.find([column.name for column in wanted])
        n_rows = table.count_rows(self.key[1])
        if n_rows is None:
            return None
        types = table.original_types()
        stored = (stored_column(at, types[at]).kind for at in positions)
        if any(kind != c.kind and not c.is_words for kind, c in zip(stored, wanted, strict=True)):
            return None  # Cells that are stored as another kind may be strays, to be counted.
        return n_rows, {types[at] for at in positions[: len(plan.numbers)]} == {pa.float32()}

    def batches(self, plan: Plan) -> Iterator[Batch]:
        return (batch for batch, _ in self.read(plan, original=False))

    def read(self, plan: Plan, original: bool) -> Iterator[tuple[Batch, pa.Table | None]]:
        """Load the rows in order, on request with all their original cells."""
        numbers = [str(column.name) for column in plan.numbers]
        for piece in self.table.pieces(_wanted(plan), self.key[1], original=original):
            values = piece.values
            others = [
                (_as_coded if coded else as_floats)(values.column(column.name))
                for column, coded in plan.others
            ]
            yield Batch(_as_matrix(values, numbers), others, piece.strays), piece.original


def _wanted(plan: Plan) -> list[Column]:
    """List the numeric features first. A column with two roles is read once."""
    columns = [*plan.numbers, *(column for column, _ in plan.others)]
    return list({column.name: column for column in columns}.values())


def _as_matrix(values: pa.Table, names: list[str]) -> NDArray[Any]:
    columns = values.select(names)
    if names and len(values) and all(map(pa.types.is_floating, columns.schema.types)):
        batches = columns.to_batches()
        if len(batches) == 1:  # Arrow's allocator reuses memory, where NumPy's maps it afresh.
            return batches[0].to_tensor(null_to_nan=True, row_major=False).to_numpy()
    return side_by_side([as_floats(column) for column in columns.columns], len(values))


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
