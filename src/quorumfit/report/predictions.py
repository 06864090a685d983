"""A model's answer for each row of some files, as a table."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quorumfit.contracts import UNSEEN, Block, ParameterError, QuorumWarning
from quorumfit.data.files import as_files, column_names
from quorumfit.data.names import find_name
from quorumfit.data.schema import Schema
from quorumfit.data.source import is_files
from quorumfit.kinds import kind_of
from quorumfit.kinds.base import Columns, floats
from quorumfit.kinds.words import listed
from quorumfit.outputs import Location, check_outputs
from quorumfit.plots.rows import Run
from quorumfit.report.tables import (
    ORIGIN,
    SUSPECT,
    as_text,
    distinct,
    named_in,
    origin_of,
    write_table,
)


def write_predictions(
    model: Any,
    path: Location | BinaryIO,
    X: Any,
    *,
    interval: float | None = None,
    keep: str | Sequence[str] = (),
) -> int:
    """Write one row for each row of some files, in their order and in bounded memory.

    After `source_file` and `source_row` come a regression's `prediction`, a classifier's class and
    probabilities, PCA's scores and distances, a covariance's `distance`, or a cleaner's repaired
    numbers. An answer is empty if the row lacks a value that it needs. Then `suspect_column` names
    the row's wild cell, if it has one by the fit's own limits, or else a level that the fit never
    saw.

    Parameters
    ----------
    model : a fitted estimator
    path : str, Path or binary stream
        A .csv, .tsv or .parquet file. A stream gets CSV.
    X : path, list of paths or Files
    interval : float, optional
        For a regression, add the `lower` and `upper` limits at this level, such as 0.95.
    keep : str or list of str, optional
        Columns of the input to copy as text, such as an identifier.

    Returns
    -------
    int
        The number of rows written.
    """
    if not is_files(X):
        raise TypeError("write_predictions reads files. For data in memory, use the model itself.")
    kind, files = kind_of(model), as_files(X)
    keep = column_names(keep, "keep")
    if interval is not None and not hasattr(model, "predict_interval"):
        raise ValueError(f"Only a regression has intervals, and this is a {type(model).__name__}.")
    if interval is not None and not 0 < interval < 1:
        raise ParameterError("interval", "between 0 and 1, such as 0.95", interval)
    if not hasattr(path, "write"):
        check_outputs([path], files.paths)
    labels = dict(zip(files.paths, files.labels, strict=True))
    counts: Counter[int] = Counter()

    def pieces() -> Iterator[pa.Table]:
        for rows in files.read_rows(model.schema_, original=bool(keep)):
            if not len(rows.block.rows):
                continue
            run = Run(labels[rows.path], rows.first_row, rows.block, rows.original)
            answers = kind.predictions(run.block)
            answers += [] if interval is None else _limits(model, run.block, interval)
            wild, suspects = kind.wild_cells(run.block)
            marks = named_in(kind.cell_names, suspects, wild, len(run.block.rows))
            answers.append((SUSPECT, _or_unseen(marks, model.schema_, run.block)))
            counts.update(suspects.tolist())
            names = distinct([*ORIGIN.names, *(name for name, _ in answers)])
            columns = [*origin_of(run, run.block.rows), *(cells for _, cells in answers)]
            yield pa.table([*columns, *_kept(run, keep)], [*names, *distinct(keep, names)])

    tables = pieces()
    first = next(tables, None)
    if first is None:
        raise ValueError(f"{files!r} has column names but no rows.")
    n_rows = write_table(path, first.schema, chain([first], tables))
    if counts and model.schema_.targets:
        where = listed([kind.cell_names[at] for at, _ in counts.most_common()])
        message = (
            f"In {counts.total():,} of {n_rows:,} rows a cell of {where} lies far past the fitted "
            f"data, so do not trust the prediction. The column {SUSPECT} marks those rows."
        )
        warnings.warn(message, QuorumWarning, stacklevel=2)
    return n_rows


def _or_unseen(marks: pa.Array, schema: Schema, block: Block) -> pa.Array:
    is_unseen = block.codes == UNSEEN
    if not len(rows := np.flatnonzero(is_unseen.any(axis=1))):
        return marks
    names = [column.name for column in schema.categories]
    return pc.coalesce(marks, named_in(names, is_unseen[rows].argmax(axis=1), rows, len(marks)))


def _kept(run: Run, keep: Sequence[str]) -> list[Any]:
    table: Any = run.original
    return [as_text(table.column(find_name(n, table.column_names, run.source))) for n in keep]


def _limits(model: Any, block: Block, level: float) -> Columns:
    lower, upper = model.predict_interval(block, level).T
    return [("lower", floats(lower)), ("upper", floats(upper))]
