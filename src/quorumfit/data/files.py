"""Files as the input of a fit or a prediction."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quorumfit.contracts import Block
from quorumfit.data.batches import Field, Plan
from quorumfit.data.file_portion import FilePortion
from quorumfit.data.readers import ReadError, ReadOptions, Table, is_table
from quorumfit.data.schema import Column, Schema
from quorumfit.outputs import Location


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one file, as a model sees them and as the file has them."""

    path: Path
    first_row: int  # counted from 1, below the header
    block: Block
    original: pa.Table | None


class Files:
    """Files to fit on or predict for, with the options that say how to read them.

    A plain path, glob, folder or list of paths does as well when no option is needed.

    Parameters
    ----------
    paths : path or list of paths
        Files, folders or glob patterns. Each file is one shard; a lone file is divided.
    features : list of str, optional
        The columns to fit on. By default, all that most files have and that have no other role.
    shard_by : str, optional
        A column that names each row's shard, in place of its file.
    categorical : list of str, optional
        Columns that hold categories though they look like numbers.
    missing : list of str, optional
        More spellings of a missing value.
    separator : str, optional
        The character between cells.
    decimal : {".", ","}, optional
        The decimal mark.
    date_order : {"dmy", "mdy"}, optional
        Whether 01/02/2024 has the day or the month first.
    encoding : str, optional
        Needed only for encodings other than UTF-8, UTF-16 and cp1252.
    header : int, optional
        The line that holds the column names, counted from 1, or 0 if there is none.
    sheet : str, optional
        The sheet of a workbook that has several.

    Attributes
    ----------
    paths : list of Path
        The files that were found.
    labels : list of str
        Their names in `shards_`: each path below the folder that they share.
    """

    def __init__(
        self,
        paths: Location | Sequence[Location],
        *,
        features: Sequence[str] | None = None,
        shard_by: str | None = None,
        categorical: Sequence[str] = (),
        missing: Sequence[str] = (),
        separator: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        encoding: str | None = None,
        header: int | None = None,
        sheet: str | None = None,
    ) -> None:
        found = [path for entry in as_list(paths) for path in _expand(Path(entry).expanduser())]
        if not found:
            raise ValueError("No file was given.")
        # A file named twice would have two votes.
        self.paths = list({path.resolve(): path.absolute() for path in found}.values())
        root = os.path.commonpath([path.parent for path in self.paths])
        self.labels = [path.relative_to(root).as_posix() for path in self.paths]
        self.features = None if features is None else as_list(features)
        self.shard_by = shard_by
        self.categorical = as_list(categorical)
        self.options = ReadOptions(
            separator="\t" if separator in (r"\t", "tab") else separator,
            decimal=decimal,
            encoding=encoding,
            header=header,
            date_order=date_order,
            sheet=sheet,
            missing=tuple(map(str, as_list(missing))),
        )

    def __repr__(self) -> str:
        more = f" and {len(self.paths) - 1:,} more" if len(self.paths) > 1 else ""
        return f"Files({str(self.paths[0])!r}{more})"

    def read_rows(
        self,
        schema: Schema,
        y: str | Sequence[str] | None = None,
        *,
        original: bool = False,
        paths: Sequence[Path] | None = None,
    ) -> Iterator[Rows]:
        """Yield every row in order, a bounded number at a time, encoded for a fitted model.

        Parameters
        ----------
        schema : Schema
            The model's `schema_`.
        y : str or list of str, optional
            The columns to read as targets.
        original : bool, default False
            Whether to add all columns as the file has them: text, except for Parquet.
        paths : list of Path, optional
            Only these of `paths`, as when a fit has found the others damaged.
        """
        for path in self.paths if paths is None else paths:
            portion = FilePortion(path, self.options)
            plan, first_row = _plan_for(schema, y, portion.table), 1
            for batch, cells in portion.read(plan, original):
                yield Rows(path, first_row, batch.encode(plan, schema), cells)
                first_row += len(batch)


def as_files(X: Any) -> Files:
    """Accept a path or a list of them in place of `Files`."""
    return X if isinstance(X, Files) else Files(X)


def as_list(given: Any) -> list[Any]:
    """Accept one name or path in place of a list of them."""
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def column_names(given: Any, role: str) -> list[str]:
    """Return the columns that play a role, which for files can only be given by name."""
    names = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"With files, {role} must name a column, but it is a {type(given).__name__}."
        )
    return list(names)


def map_files(function: Callable[[Block], NDArray[Any]], schema: Schema, X: Any, y: Any) -> Any:
    """Apply a function that gives one result a row, to the files in order."""
    files = as_files(X)
    results = [function(rows.block) for rows in files.read_rows(schema, y) if len(rows.block.rows)]
    if not results:
        raise ValueError(f"{files!r} has column names but no rows.")
    return np.concatenate(results)


def _expand(path: Path) -> list[Path]:
    if path.is_dir():
        # Leading dots, underscores and tildes mark the by-products of editors and of Spark.
        found = [
            file
            for file in sorted(path.rglob("*"))
            if is_table(file)
            and file.is_file()
            and not any(name.startswith((".", "_", "~$")) for name in file.relative_to(path).parts)
        ]
        if not found:
            raise ReadError(f"The folder {path} holds no CSV, TSV, Parquet or Excel file.")
        return found
    if path.exists() or glob.escape(str(path)) == str(path):
        return [path]
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207  # It may be absolute.
    if not matches:
        raise ReadError(f"No file matches {path}.")
    return [file for match in matches for file in _expand(Path(match))]


def _plan_for(schema: Schema, y: Any, table: Table) -> Plan:
    features = schema.features
    targets = column_names(y, "y")
    if targets and len(targets) != len(schema.targets):
        raise ValueError(
            f"y names {len(targets)} columns, but the model has {len(schema.targets)}."
        )
    if not schema.named:
        taken = table.find(targets)
        names = [name for at, name in enumerate(table.names) if name and at not in taken]
        if len(names) != len(features):
            raise ReadError(
                f"{table.path} has {len(names)} columns, but the model was fitted on "
                f"{len(features)} that had no names. Give it those columns alone, in their order."
            )
        features = tuple(replace(c, name=name) for c, name in zip(features, names, strict=True))
    named = [replace(c, name=name) for c, name in zip(schema.targets, targets, strict=False)]
    stored = table.kinds([str(column.name) for column in (*features, *named)])

    def field(column: Column) -> Field:
        kind = stored[str(column.name)]
        if column.kind != "category":
            return Field(column.name, "flag" if kind == "flag" else column.kind)
        by_value = kind in ("number", "flag") and not any(isinstance(v, str) for v in column.levels)
        return Field(column.name, str(kind) if by_value else "text", column.levels)

    labelled = any(column.kind == "category" for column in named)
    return Plan(tuple(map(field, features)), tuple(map(field, named)), labelled)
