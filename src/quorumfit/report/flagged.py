"""The rows that are set aside as a table, with their original cells."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quorumfit.contracts import Ints
from quorumfit.data.files import Files, column_names
from quorumfit.data.names import find_name, fold_name
from quorumfit.data.schema import Schema
from quorumfit.data.source import is_files
from quorumfit.kinds import kind_of
from quorumfit.outputs import Location, check_outputs
from quorumfit.plots.rows import Run, in_rejected_shards, lost_shards, outlier_scores, roles, runs
from quorumfit.report.tables import (
    ORIGIN,
    SUSPECT,
    as_text,
    distinct,
    is_parquet,
    named_in,
    origin_of,
    write_table,
)

_OWN = pa.schema(
    [*ORIGIN, ("outlier_score", pa.float64()), (SUSPECT, pa.string()), ("flagged_as", pa.string())]
)


def write_flagged(
    model: Any,
    path: Location,
    X: Any,
    y: Any = None,
    sample_weight: str | None = None,
    shards: str | None = None,
) -> int:
    """Write the rows of some files that a model sets aside, in bounded memory.

    Parameters
    ----------
    model : a fitted estimator
    path : str or Path
        A .csv, .tsv or .parquet file. Its columns are `source_file`, `source_row` (counted from 1,
        below the header), `outlier_score`, `suspect_column`, `flagged_as` ("outlier" or
        "rejected shard"), and then every column of the input.
    X : path, list of paths or Files
    y : str or list of str, optional
        The target columns, if they are not named as they were in the fit.
    sample_weight, shards : str, optional
        The columns that the fit was given in these roles. Without `shards`, each file is one.

    Returns
    -------
    int
        The number of rows written.
    """
    kind = kind_of(model)
    if not is_files(X):
        raise TypeError("write_flagged reads files. For data in memory, use flag_outliers.")
    files, y, weight = roles(model.schema_, X, y, sample_weight)
    check_outputs([path], files.paths)
    # Parquet has types, so the numbers that were fitted go there as numbers.
    numbers = _numbers(model.schema_, y) if is_parquet(path) else {}
    columns = _columns(files, lost_shards(model), list(numbers))
    schema = pa.schema([*_OWN, *columns.values()])

    is_rejected = in_rejected_shards(model)

    def flagged(run: Run) -> pa.Table:
        scores = outlier_scores(kind, run.block)
        is_outlier = scores > model.cutoff_
        rows = np.flatnonzero(is_outlier | (is_rejected[run.shards] & ~np.isnan(scores)))
        is_outlier = is_outlier[rows]
        suspects = kind.blame(run.block, rows[is_outlier]).suspects
        own = [
            *origin_of(run, rows),
            pa.array(scores[rows]),
            named_in(kind.cell_names, suspects, is_outlier, len(rows)),
            pc.if_else(pa.array(is_outlier), "outlier", "rejected shard"),
        ]
        return pa.table([*own, *_cells(run, rows, columns, numbers)], schema=schema)

    pieces = map(flagged, runs(model, files, y, weight, shards, original=True))
    return write_table(path, schema, filter(len, pieces))


def _columns(files: Files, lost: set[str], numbers: list[str]) -> dict[str, pa.Field]:
    """Return every column of any file, by folded name, with a type that holds all its values."""
    fields: dict[str, list[pa.Field]] = defaultdict(list)
    parsed: set[str] = set()
    for path, label in zip(files.paths, files.labels, strict=True):
        if label in lost:
            continue
        table = files.portion(path).table
        names = _names(table.names)
        parsed.update(fold_name(names[at]) for at in table.find(numbers))
        for name, type_ in zip(names, table.original_types(), strict=True):
            plain = type_.value_type if pa.types.is_dictionary(type_) else type_
            fields[fold_name(name)].append(pa.field(name, plain))
    return {key: _common(alike, key in parsed) for key, alike in fields.items()}


def _cells(
    run: Run, rows: Ints, columns: dict[str, pa.Field], numbers: dict[str, int]
) -> list[Any]:
    """Return some rows' cells under `columns`, with nulls in those that their file lacks."""
    original: Any = run.original
    keys = [fold_name(name) for name in _names(original.column_names)]
    cells = dict(zip(keys, original.take(rows).columns, strict=True))
    values = [*run.block.numbers.T, *run.block.targets.T]
    for name, at in numbers.items():
        key = keys[find_name(name, original.column_names, run.source)]
        if columns[key].type == pa.float64():
            cells[key] = pa.array(values[at][rows])
    return [_cast(cells.get(key), field.type, len(rows)) for key, field in columns.items()]


def _names(names: Any) -> list[str]:
    return distinct((name.strip() for name in names), _OWN.names)


def _common(fields: list[pa.Field], is_parsed: bool) -> pa.Field:
    """Mixed types become text, since no other type holds them all without loss."""
    types = {field.type for field in fields} - {pa.null()}
    if len(types) == 1 and not types & {pa.string(), pa.large_string(), pa.string_view()}:
        return fields[0].with_type(types.pop())
    return fields[0].with_type(pa.float64() if is_parsed else pa.string())


def _numbers(schema: Schema, y: Any) -> dict[str, int]:
    """Return the positions of the plain numbers among a block's numbers and then its targets."""
    names = [*(str(column.name) for column in schema.numbers), *column_names(y, "y")]
    pairs = enumerate(zip(names, [*schema.numbers, *schema.targets], strict=False))
    return {name: at for at, (name, column) in pairs if column.kind == "number" and schema.named}


def _cast(cells: Any, type_: pa.DataType, n_rows: int) -> Any:
    if cells is None:
        return pa.nulls(n_rows, type_)
    return as_text(cells) if type_ == pa.string() else cells.cast(type_)
