"""Parts any input into its columns of numbers and the rest."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from quorumfit.data.encoding import Request
from quorumfit.data.file_source import Describe, Roles
from quorumfit.data.files import Files, as_files
from quorumfit.data.frames import as_table, column_labels, is_dask
from quorumfit.data.kinds import kind_of_levels, stored_column
from quorumfit.data.names import find_name
from quorumfit.data.readers import ReadError, Table
from quorumfit.data.source import is_files

#: The headers of this many files settle which columns hold numbers.
_FILES_DESCRIBED = 50
_CELLS_DESCRIBED = 200


class Measured(NamedTuple):
    """The input of a fit, without the columns that pass through."""

    X: Any
    all_columns: list[str]  # none for an array
    notes: Sequence[str] = ()


def measured(X: Any, shards: Any) -> Measured:
    """Keep the columns of numbers, and the one that `shards` may name."""
    if is_files(X):
        return _measured_files(as_files(X), shards)
    table: Any = X if is_dask(X) else as_table(X)
    if not hasattr(table, "columns"):
        return Measured(table, [])
    names = list(map(str, column_labels(table.columns)))
    group = [find_name(shards, names, "X")] if isinstance(shards, str) else []
    known = table._meta if is_dask(X) else table
    kinds = {at: _kind(known.iloc[:, at]) for at in range(len(names)) if at not in group}
    numbers = [at for at, kind in kinds.items() if kind == "number"]
    spelt = [names[at] for at, kind in kinds.items() if kind == "spelt"]
    advice = (
        f"The columns {spelt[:10]} hold numbers as text, so they pass through unchecked. To clean "
        "them, convert them with pandas.to_numeric."
    )
    if names and not numbers:
        raise ValueError(f"X has no column of numbers. {advice * bool(spelt)}".strip())
    chosen = sorted([*numbers, *group])
    if len(chosen) < len(names):
        table = table.iloc[:, chosen].rename(
            columns={table.columns[at]: names[at] for at in chosen}
        )
    return Measured(table, names, [advice] * bool(spelt))


def _kind(cells: pd.Series) -> str:
    """Tell numbers from numbers that are spelt as text. Durations, dates and flags are neither."""
    kind = stored_column(cells.name, cells.dtype).kind
    if kind != "text":
        return kind if cells.dtype.kind != "m" else "duration"
    if pd.api.types.infer_dtype(cells) in ("integer", "floating", "mixed-integer-float"):
        return "number"
    words = [cell for cell in cells.head(_CELLS_DESCRIBED) if isinstance(cell, str)]
    return "spelt" if words and kind_of_levels(words, np.ones(len(words))) == "number" else "text"


def _measured_files(files: Files, shards: Any) -> Measured:
    headers, damage = [], None
    unmeasured: set[str] = set()
    for path in files.paths[:: -(-len(files.paths) // _FILES_DESCRIBED)]:
        try:
            table = files.portion(path).table
            headers.append(Describe(None).header(table))
            unmeasured |= _unmeasured(table)
        except ReadError as error:  # The fit will name it as a failed shard.
            damage = damage or error
    if damage and not headers:
        raise damage
    request = Request(None, None, shards, "none", "auto", 0)
    chosen = copy(files)
    chosen.features = [
        str(column.name)
        for column in Roles(files, request).plan(headers).features
        if column.kind == "number" and (files.features or column.name not in unmeasured)
    ]
    if not chosen.features:
        raise ValueError(f"{files!r} has no column of numbers, so there is nothing to clean.")
    names = {str(column.name): None for header in headers for column in header.columns}
    return Measured(chosen, list(names))


def _unmeasured(table: Table) -> set[str]:
    """Return the columns that are read as numbers, yet are durations, codes or folders' names."""
    types = zip(table.names, table.original_types(), strict=True)
    durations = (name for name, type_ in types if pa.types.is_duration(type_))
    return {*durations, *table.zero_padded(), *table.keys}
