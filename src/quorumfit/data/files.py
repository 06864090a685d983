"""Files as the input of a fit or a prediction."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quorumfit.contracts import Block, QuorumWarning
from quorumfit.data.batches import Plan
from quorumfit.data.encoding import warn_of_strays, warn_of_unseen
from quorumfit.data.file_portion import FilePortion
from quorumfit.data.finding import find_files
from quorumfit.data.names import fold_name
from quorumfit.data.pieces import applied
from quorumfit.data.readers import ReadError, ReadOptions, Table
from quorumfit.data.schema import Column, Schema, Unseen
from quorumfit.data.strays import StraysByColumn, added
from quorumfit.outputs import Location

_MOST_NAMED = 5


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
        Columns whose values are levels as they stand: codes that look like numbers, or "NA".
    missing : list of str, optional
        More spellings of a missing value.
    separator : str, optional
        The character between cells.
    decimal : {".", ","}, optional
        The decimal mark.
    date_order : {"dmy", "mdy"}, optional
        Whether 01/02/2024 has the day or the month first.
    latest_year : int, optional
        The last year that a two-digit year can mean. By default, ten years from now.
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
    passed_over : list of str
        What the folders also hold, and is not read.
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
        latest_year: int | None = None,
        encoding: str | None = None,
        header: int | None = None,
        sheet: str | None = None,
    ) -> None:
        self.paths, others = find_files(Path(entry).expanduser() for entry in as_list(paths))
        self._root = os.path.commonpath([path.parent for path in self.paths])
        self.labels = [self._label(path) for path in self.paths]
        self.passed_over = [self._label(path) for path in others]
        self.features = None if features is None else as_list(features)
        self.shard_by = shard_by
        self.categorical = as_list(categorical)
        self.options = ReadOptions(
            separator="\t" if separator in (r"\t", "tab") else separator,
            decimal=decimal,
            encoding=encoding,
            header=header,
            date_order=date_order,
            latest_year=latest_year,
            sheet=sheet,
            missing=tuple(map(str, as_list(missing))),
        )

    def __repr__(self) -> str:
        more = f" and {len(self.paths) - 1:,} more" if len(self.paths) > 1 else ""
        return f"Files({str(self.paths[0])!r}{more})"

    @property
    def notes(self) -> list[str]:
        """What the user must be told about the choice of files."""
        if not self.passed_over:
            return []
        n_more = len(self.passed_over) - _MOST_NAMED
        named = ", ".join(self.passed_over[:_MOST_NAMED]) + f" and {n_more:,} more" * (n_more > 0)
        return [f"Did not read {named}. To read such files, name them or give a pattern."]

    def read_rows(
        self,
        schema: Schema,
        y: str | Sequence[str] | None = None,
        *,
        sample_weight: str | None = None,
        shards: str | None = None,
        exposure: str | None = None,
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
        sample_weight : str, optional
            The column to read as weights.
        shards, exposure : str, optional
            The columns of sites and exposures, for a model that has them. By default, those of
            the fit. If its sites were files, a row's site is its file.
        original : bool, default False
            Whether to add all columns as the file has them: text, except for Parquet and Feather.
        paths : list of Path, optional
            Only these of `paths`, as when a fit has found the others damaged.
        """
        for note in self.notes if paths is None else ():
            warnings.warn(note, QuorumWarning, stacklevel=2)
        for path in self.paths if paths is None else paths:
            portion = self.portion(path)
            plan, n_rows = _plan_for(schema, y, sample_weight, portion.table), 0
            if schema.site and (
                name := _beside(schema.site, shards or self.shard_by, "shards", portion.table)
            ):
                plan = replace(plan, group=Column(name, "category"))
            if name := _beside(schema.exposure, exposure, "exposure", portion.table):
                plan = replace(plan, exposure=Column(name))
            own_site = schema.site.spellings.get(self._label(path)) if schema.site else None
            strays: StraysByColumn = {}
            unseen: Unseen | None = {} if schema.averages_unseen else None
            for batch, cells in portion.read(plan, original):
                strays, block = added([strays, batch.strays]), batch.encode(plan, schema, unseen)
                if block.sites is None and own_site is not None:
                    block = replace(block, sites=np.full(len(batch), own_site, np.int32))
                yield Rows(path, n_rows + 1, block, cells)
                n_rows += len(batch)
            warn_of_strays(strays, n_rows, in_files=True)
            warn_of_unseen(unseen)

    def portion(self, path: Path) -> FilePortion:
        """Return one of `paths`, ready to be read."""
        return FilePortion(path, self.options, self._label(path))

    def _label(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._root)).as_posix()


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


def map_files(
    function: Callable[[Block], NDArray[Any]], schema: Schema, X: Any, y: Any, **beside: Any
) -> Any:
    """Apply a function that gives one result a row, to the files in order."""
    files = as_files(X)
    blocks = (rows.block for rows in files.read_rows(schema, y, **beside))
    results = [applied(function, schema, block) for block in blocks if len(block.rows)]
    if not results:
        raise ValueError(f"{files!r} has column names but no rows.")
    return np.concatenate(results)


def _beside(column: Column | None, given: Any, role: str, table: Table) -> str | None:
    """Return the name that was given, or else that of the fit if the file has such a column."""
    if names := column_names(given, role):
        return names[0]
    known = map(fold_name, table.names)
    return (
        str(column.name)
        if column and column.name and fold_name(str(column.name)) in known
        else None
    )


def _plan_for(schema: Schema, y: Any, weight: str | None, table: Table) -> Plan:
    features = schema.features
    targets = column_names(y, "y")
    if targets and len(targets) != len(schema.targets):
        raise ValueError(
            f"y names {len(targets)} columns, but the model has {len(schema.targets)}."
        )
    if not schema.named:
        taken = table.find([*targets, *table.implied, *[weight] * bool(weight)])
        names = [name for at, name in enumerate(table.names) if name and at not in taken]
        if len(names) != len(features):
            raise ReadError(
                f"{table.label} has {len(names)} columns, but the model was fitted on "
                f"{len(features)} that had no names. Give it those columns alone, in their order."
            )
        features = tuple(replace(c, name=name) for c, name in zip(features, names, strict=True))
    named = [replace(c, name=name) for c, name in zip(schema.targets, targets, strict=False)]
    stored = {c.name: c.kind for c in table.describe([c.name for c in (*features, *named)])}

    def as_read(column: Column) -> Column:
        kind = stored[column.name]
        if column.kind != "category":
            return Column(column.name, "flag" if kind == "flag" else column.kind)
        by_value = kind in ("number", "flag") and not any(isinstance(v, str) for v in column.levels)
        return replace(column, kind=kind if by_value else "text")

    return Plan(
        tuple(map(as_read, features)),
        tuple(map(as_read, named)),
        any(column.kind == "category" for column in named),
        Column(weight) if weight else None,
    )
