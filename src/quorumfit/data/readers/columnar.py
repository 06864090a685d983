"""Read Parquet, whose columns say what they hold."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from quorumfit.data.readers import cells
from quorumfit.data.readers.base import WHOLE, AmbiguousError, Kind, Part, ReadError, Table, option

_PIECE_CELLS = 2**20
_NUMERIC = (types.is_floating, types.is_integer, types.is_decimal, types.is_duration)


class ParquetTable(Table):
    """A Parquet file."""

    def estimate_rows(self) -> int:
        return int(self._ends[-1])

    def count_rows(self, part: Part) -> int:
        return int(self._ends[-1 if part.stop is None else part.stop] - self._ends[part.start])

    def is_single_precision(self, names: Sequence[str]) -> bool:
        return {self._schema.field(at).type for at in self.find(names)} == {pa.float32()}

    def _read_header(self) -> tuple[str, ...]:
        with pq.ParquetFile(self.path) as file:
            self._schema = file.schema_arrow
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            self._ends = np.cumsum([0, *(group.num_rows for group in groups)])
        index = (self._schema.pandas_metadata or {}).get("index_columns", ())
        unnamed = [name for name in index if str(name).startswith("__index_level_")]
        return tuple("" if name in unnamed else name.strip() for name in self._schema.names)

    def _kinds(self, positions: list[int]) -> list[Kind | None]:
        return [self._kind(at) for at in positions]

    def _kind(self, at: int) -> Kind | None:
        type_ = self._schema.field(at).type
        if types.is_null(type_):
            return None
        if types.is_boolean(type_):
            return "flag"
        if types.is_timestamp(type_) or types.is_date(type_):
            return "date"
        if any(is_one(type_) for is_one in _NUMERIC):
            return "number"
        if types.is_dictionary(type_):
            return "category"
        return "text"

    def _split(self, n_parts: int) -> list[Part]:
        cuts = np.searchsorted(self._ends, np.linspace(0, self._ends[-1], n_parts + 1)[1:-1])
        edges = np.unique([0, *cuts, len(self._ends) - 1]).tolist()
        return [Part(start, stop) for start, stop in pairwise(edges)] or [WHOLE]

    def _pieces(
        self, wanted: dict[int, Kind], part: Part, original: bool
    ) -> Iterator[tuple[list[pa.Array], pa.Table | None]]:
        stored = self._schema.names
        names = stored if original else [stored[at] for at in wanted]
        words = [stored[at] for at, kind in wanted.items() if kind == "text" and not original]
        n_before = int(self._ends[part.start])
        # Any buffer makes Arrow read page by page, and a small one is not copied through.
        with pq.ParquetFile(
            self.path, read_dictionary=words, pre_buffer=False, buffer_size=2**14
        ) as file:
            for batch in file.iter_batches(
                batch_size=max(_PIECE_CELLS // max(len(names), 1), 256),
                row_groups=range(file.num_row_groups)[part.start : part.stop],
                columns=names,
                use_threads=False,  # The shards already keep the cores busy.
            ):
                values = [
                    self._convert(batch.column(stored[at]), at, kind, n_before)
                    for at, kind in wanted.items()
                ]
                yield values, pa.table(batch) if original else None
                n_before += batch.num_rows

    def _convert(self, column: pa.Array, at: int, kind: Kind, n_before: int) -> pa.Array:
        type_ = column.type
        if kind == "number" and (types.is_float64(type_) or types.is_float32(type_)):
            return column
        if types.is_nested(type_):
            raise ReadError(
                f"{self.path}: column {self.names[at]!r} holds {type_}, not single values. "
                "Name the columns to use with features= (--features)."
            )
        if types.is_duration(type_) and kind == "number":
            return pc.divide(column, pa.scalar(1_000_000, pa.duration("us")))
        if kind == "number" and self._kind(at) in ("number", "flag"):
            return column.cast(pa.float64(), safe=False)
        if kind == "date" == self._kind(at):
            return column.cast(pa.timestamp("us"), safe=False)
        if kind == "text" and types.is_floating(type_):
            column = pc.if_else(pc.is_nan(column), None, column)
        try:
            return cells.convert(column, kind, self.options.missing, lambda: self._given(at, kind))
        except cells.StrayCells as strays:
            raise strays.explain(
                self.path, self.names[at], lambda row: f"row {n_before + row + 1}"
            ) from None

    def _given(self, at: int, kind: Kind) -> str:
        """Return the convention for numbers or dates that are stored as text."""
        if kind == "number":
            return self.options.decimal or "."
        if self.options.date_order is None:
            raise AmbiguousError(
                f"{self.path}: column {self.names[at]!r} holds dates as text. Say whether the "
                f"day comes first, as in {option('date_order', 'dmy')}."
            )
        return self.options.date_order
