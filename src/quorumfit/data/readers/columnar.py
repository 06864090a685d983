"""Read Parquet and Feather, whose columns say what they hold."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from quorumfit.contracts import Floats, Ints
from quorumfit.data.cells import Cells
from quorumfit.data.kinds import stored_column
from quorumfit.data.readers.base import WHOLE, Part, Stored, Table
from quorumfit.data.readers.edits import Edit, EditedPiece, as_stored, replaced
from quorumfit.data.schema import Column, Kind

_PIECE_CELLS = 2**20
_SCANNED_ROWS = 2**11
_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4", "UNKNOWN": "LZ4"}  # as read, and as asked for
_UNNAMED_INDEX = ("__index_level_", "__null_dask_index__")


class ColumnarTable(Table):
    """A file with an Arrow schema, and rows in groups that can be read alone."""

    _missing_words = ("",)
    _assumes_point = True
    _schema: pa.Schema
    _ends: np.ndarray  # 0, then the number of rows up to the end of each group

    def estimate_rows(self) -> int:
        return int(self._ends[-1])

    def count_rows(self, part: Part) -> int:
        return int(self._ends[-1 if part.stop is None else part.stop] - self._ends[part.start])

    def original_types(self) -> list[pa.DataType]:
        return [*self._schema.types, *[pa.string()] * len(self.keys)]

    def edit(self, position: int, rows: Ints, values: Floats) -> Edit:
        type_ = self._schema.types[position]
        if types.is_decimal(type_):
            values = values.round(type_.scale)
        elif types.is_integer(type_):
            values = as_stored(values, np.dtype(type_.to_pandas_dtype())).astype(np.float64)
        return Edit(position, rows, values)

    def rewrite(self, pieces: Iterable[EditedPiece], stream: BinaryIO) -> None:
        tables = map(self.edited, pieces)
        first, schema = next(tables, self._schema.empty_table()), self._schema
        for at, field in enumerate(self._schema):
            if types.is_null(field.type):  # An empty column may have been filled.
                schema = schema.set(at, field.with_type(first.column(at).type))
        with self._writer(stream, schema) as writer:
            for table in chain([first], tables):
                writer.write_table(pa.table(table.columns[: self._width], schema=schema))

    def _with_edit(self, column: pa.ChunkedArray, edit: Edit) -> pa.ChunkedArray:
        if stored_column("", column.type).is_words and not types.is_null(column.type):
            return super()._with_edit(column.cast(pa.string()), edit)
        column = column.cast(pa.float64()) if types.is_null(column.type) else column
        return replaced(column, edit.rows, pa.array(edit.values).cast(column.type, safe=False))

    @abstractmethod
    def _writer(self, stream: BinaryIO, schema: pa.Schema) -> Any: ...

    @abstractmethod
    def _read_layout(self) -> tuple[pa.Schema, list[int]]:
        """Return the schema, and the number of rows in each group."""

    @abstractmethod
    def _batches(self, names: list[str], part: Part, size: int) -> Iterator[pa.RecordBatch]: ...

    def _read_header(self) -> tuple[str, ...]:
        self._schema, sizes = self._read_layout()
        self._ends = np.cumsum([0, *sizes])
        pandas = self._schema.pandas_metadata or {}
        index = [name for name in pandas.get("index_columns", ()) if isinstance(name, str)]
        self.index = tuple(name.strip() for name in index if not name.startswith(_UNNAMED_INDEX))
        self._from_pandas = bool(pandas)
        return tuple("" if n.startswith(_UNNAMED_INDEX) else n.strip() for n in self._schema.names)

    def _declared(self, positions: list[int]) -> list[Column]:
        return [self._declare(self._schema.field(at)) for at in positions]

    def _declare(self, field: pa.Field) -> Column:
        if types.is_nested(field.type):
            return Column(field.name, "category")  # It cannot be scanned, and is refused if read.
        column = stored_column(field.name, field.type)
        # Other writers list unordered levels as they first appeared, which row order decides.
        if column.kind == "category" and (field.type.ordered or self._from_pandas):
            for batch in self._batches([field.name], WHOLE, 1):
                return replace(column, levels=Cells(batch[0]).declared_levels())
        return column

    def _scan(self, positions: list[int], numbers: bool) -> Iterator[list[pa.Array]]:
        stored = self._schema.names
        for batch in self._batches([stored[at] for at in positions], WHOLE, _SCANNED_ROWS):
            yield [batch[stored[at]].cast(pa.string()) for at in positions]

    def _split(self, n_parts: int) -> list[Part]:
        cuts = np.searchsorted(self._ends, np.linspace(0, self._ends[-1], n_parts + 1)[1:-1])
        edges = np.unique([0, *cuts, len(self._ends) - 1]).tolist()
        return [Part(start, stop) for start, stop in pairwise(edges)] or [WHOLE]

    def _stored(self, wanted: dict[int, Kind], part: Part, original: bool) -> Iterator[Stored]:
        stored = self._schema.names
        names = stored if original else [stored[at] for at in wanted]
        first = int(self._ends[part.start]) + 1
        for batch in self._batches(names, part, max(_PIECE_CELLS // len(names), 256)):
            yield Stored(
                [Cells(batch[stored[at]]) for at in wanted],
                lambda row, first=first: f"row {first + row}",  # type: ignore[misc]
                batch.columns if original else None,
            )
            first += batch.num_rows


class ParquetTable(ColumnarTable):
    """A Parquet file."""

    def _read_layout(self) -> tuple[pa.Schema, list[int]]:
        with pq.ParquetFile(self.path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            return file.schema_arrow, [group.num_rows for group in groups]

    def _writer(self, stream: BinaryIO, schema: pa.Schema) -> Any:
        layout = pq.read_metadata(self.path)
        codec = layout.row_group(0).column(0).compression if layout.num_row_groups else "SNAPPY"
        return pq.ParquetWriter(stream, schema, compression=_CODECS.get(codec, codec))

    def _batches(self, names: list[str], part: Part, size: int) -> Iterator[pa.RecordBatch]:
        text = (pa.string(), pa.large_string())
        words = [field.name for field in self._schema if field.type in text]
        # Any buffer makes Arrow read page by page, and a small one is not copied through.
        with pq.ParquetFile(
            self.path, read_dictionary=words, pre_buffer=False, buffer_size=2**14
        ) as file:
            yield from file.iter_batches(
                batch_size=size,
                row_groups=range(file.num_row_groups)[part.start : part.stop],
                columns=names,
                use_threads=False,  # The shards already keep the cores busy.
            )


class FeatherTable(ColumnarTable):
    """A file in Arrow's own format."""

    def _read_layout(self) -> tuple[pa.Schema, list[int]]:
        with pa.memory_map(str(self.path)) as source:
            schema = pa.ipc.open_file(source).schema
        # Only a group knows its size, and one column of it is enough to learn that.
        return schema, [len(group) for group in self._groups([0], WHOLE)]

    def _batches(self, names: list[str], part: Part, size: int) -> Iterator[pa.RecordBatch]:
        wanted = set(names)
        positions = [at for at, name in enumerate(self._schema.names) if name in wanted]
        for group in self._groups(positions, part):
            yield from (group.slice(start, size) for start in range(0, len(group), size))

    def _writer(self, stream: BinaryIO, schema: pa.Schema) -> Any:
        options = pa.ipc.IpcWriteOptions(compression="lz4", emit_dictionary_deltas=True)
        return pa.ipc.new_file(stream, schema, options=options)

    def _groups(self, positions: list[int], part: Part) -> Iterator[pa.RecordBatch]:
        with pa.memory_map(str(self.path)) as source:
            file = pa.ipc.open_file(
                source, options=pa.ipc.IpcReadOptions(included_fields=positions)
            )
            yield from map(file.get_batch, range(file.num_record_batches)[part.start : part.stop])
