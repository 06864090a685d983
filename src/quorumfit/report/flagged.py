"""The outliers as a table, with their original cells."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from quorumfit.contracts import Block
from quorumfit.data.files import Files
from quorumfit.data.readers import open_table
from quorumfit.data.readers.names import fold_name
from quorumfit.data.readers.parquet import ParquetTable
from quorumfit.data.schema import Schema
from quorumfit.data.source import is_files
from quorumfit.outputs import Location, check_outputs
from quorumfit.plots.rows import kind_of, lost_shards, on_blocks, outlier_scores, roles, runs
from quorumfit.report.tables import ORIGIN, as_text, distinct, is_parquet, origin_of, write_table

_OWN = ORIGIN.append(pa.field("outlier_score", pa.float64()))


def write_flagged(
    model: Any, path: Location, X: Any, y: Any = None, sample_weight: str | None = None
) -> int:
    """Write the rows of some files that a model takes for outliers, in bounded memory.

    Parameters
    ----------
    model : a fitted estimator
    path : str or Path
        A .csv, .tsv or .parquet file. Its columns are `source_file`, `source_row` (counted from 1,
        below the header), `outlier_score`, and then every column of the input.
    X : path, list of paths or Files
    y : str or list of str, optional
        The target columns, if they are not named as they were in the fit.
    sample_weight : str, optional
        The column of weights. A row without one is incomplete, and so is not flagged.

    Returns
    -------
    int
        The number of rows written.
    """
    kind_of(model)
    if not is_files(X):
        raise TypeError("write_flagged reads files. For data in memory, use flag_outliers.")
    files, y, weight = roles(model.schema_, X, y, sample_weight)
    check_outputs([path], files.paths)
    columns = _columns(files, lost_shards(model))
    # Parquet has types, so the numbers that were fitted go there as numbers.
    as_parquet = is_parquet(path)
    for key in _numbers(model.schema_) if as_parquet else ():
        if key in columns and columns[key].type == pa.string():
            columns[key] = columns[key].with_type(pa.float64())
    schema = pa.schema([*_OWN, *columns.values()])

    def pieces() -> Iterator[pa.Table]:
        twin = on_blocks(model)
        for run in runs(model, files, y, weight, original=True):
            scores = outlier_scores(twin, run.block)
            rows = np.flatnonzero(scores > model.cutoff_)
            if len(rows) and run.original is not None:
                keys = map(fold_name, _names(run.original.column_names))
                cells = dict(zip(keys, run.original.take(rows).columns, strict=True))
                for key, values in _values(model.schema_, run.block).items() if as_parquet else ():
                    if key in cells and pa.types.is_floating(columns[key].type):
                        cells[key] = pa.array(values[rows])
                own = [*origin_of(run, rows), pa.array(scores[rows])]
                theirs = [_cast(cells.get(key), f.type, len(rows)) for key, f in columns.items()]
                yield pa.table([*own, *theirs], schema=schema)

    return write_table(path, schema, pieces())


def _columns(files: Files, lost: set[str]) -> dict[str, pa.Field]:
    """Return every column of any file, by folded name, with a type that holds all its values."""
    fields: dict[str, list[pa.Field]] = defaultdict(list)
    for path, label in zip(files.paths, files.labels, strict=True):
        if label in lost:
            continue
        table = open_table(path, files.options)
        as_typed = pa.schema([(name, pa.string()) for name in table.names])
        stored = pq.read_schema(path) if isinstance(table, ParquetTable) else as_typed
        for name, type_ in zip(_names(stored.names), stored.types, strict=True):
            plain = type_.value_type if pa.types.is_dictionary(type_) else type_
            fields[fold_name(name)].append(pa.field(name, plain))
    return {key: _common(alike) for key, alike in fields.items()}


def _names(names: Any) -> list[str]:
    return distinct((name.strip() for name in names), _OWN.names)


def _common(fields: list[pa.Field]) -> pa.Field:
    """Mixed types become text, since no other type holds them all without loss."""
    types = {field.type for field in fields} - {pa.null()}
    is_text = len(types) != 1 or types <= {pa.large_string(), pa.string_view()}
    return fields[0].with_type(pa.string() if is_text else types.pop())


def _numbers(schema: Schema) -> dict[str, int]:
    """Return the positions of the plain numbers among a block's numbers and then its targets."""
    columns = enumerate([*schema.numbers, *schema.targets])
    return {fold_name(str(column.name)): at for at, column in columns if column.kind == "number"}


def _values(schema: Schema, block: Block) -> dict[str, Any]:
    columns = [*block.numbers.T, *block.targets.T]
    return {key: columns[at] for key, at in _numbers(schema).items()}


def _cast(cells: Any, type_: pa.DataType, n_rows: int) -> Any:
    if cells is None:
        return pa.nulls(n_rows, type_)
    return as_text(cells) if type_ == pa.string() else cells.cast(type_)
