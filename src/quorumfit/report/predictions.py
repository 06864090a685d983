"""A model's answer for each row of some files, as a table."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa

from quorumfit.contracts import Block, ParameterError
from quorumfit.data.files import as_files, column_names
from quorumfit.data.names import find_name
from quorumfit.data.source import is_files
from quorumfit.kinds import kind_of
from quorumfit.kinds.base import Columns, floats
from quorumfit.outputs import Location, check_outputs
from quorumfit.plots.rows import Run
from quorumfit.report.tables import ORIGIN, as_text, distinct, origin_of, write_table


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
    probabilities, PCA's scores and distances, or a covariance's `distance`. They are empty for a
    row with a missing value.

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

    def pieces() -> Iterator[pa.Table]:
        for rows in files.read_rows(model.schema_, original=bool(keep)):
            if not len(rows.block.rows):
                continue
            run = Run(labels[rows.path], rows.first_row, rows.block, rows.original)
            answers = kind.predictions(run.block)
            answers += [] if interval is None else _limits(model, run.block, interval)
            names = distinct([*ORIGIN.names, *(name for name, _ in answers)])
            columns = [*origin_of(run, run.block.rows), *(cells for _, cells in answers)]
            yield pa.table([*columns, *_kept(run, keep)], [*names, *distinct(keep, names)])

    tables = pieces()
    first = next(tables, None)
    if first is None:
        raise ValueError(f"{files!r} has column names but no rows.")
    return write_table(path, first.schema, chain([first], tables))


def _kept(run: Run, keep: Sequence[str]) -> list[Any]:
    table: Any = run.original
    return [as_text(table.column(find_name(n, table.column_names, run.source))) for n in keep]


def _limits(model: Any, block: Block, level: float) -> Columns:
    lower, upper = model.predict_interval(block, level).T
    return [("lower", floats(lower)), ("upper", floats(upper))]
