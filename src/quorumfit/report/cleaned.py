"""Repaired copies of some files, and the list of what was changed."""

import stat
from collections.abc import Iterator
from functools import reduce
from operator import and_
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quorumfit.contracts import Flags
from quorumfit.data.cellwise import by_column, file_positions
from quorumfit.data.files import Files, Rows, as_files
from quorumfit.data.readers import Edit, EditedPiece, Table, is_workbook
from quorumfit.data.source import is_files
from quorumfit.kinds import kind_of
from quorumfit.kinds.cells import Cells
from quorumfit.outputs import Location, check_outputs, replacing
from quorumfit.plots.rows import Run
from quorumfit.report.tables import ORIGIN, TextWriter, as_text, origin_of

#: The underscore keeps a later fit of the folder from taking the list for data.
CHANGES = "_changes.csv"
_CHANGE = pa.schema(
    {
        **dict(zip(ORIGIN.names, ORIGIN.types, strict=True)),
        "column": pa.string(),
        "old_value": pa.string(),
        "new_value": pa.float64(),
        "reason": pa.string(),
    }
)


def write_cleaned(model: Any, folder: Location, X: Any, *, fill_gaps: bool = True) -> int:
    """Write a repaired copy of each file, and `_changes.csv`, in bounded memory.

    A copy has its file's name and format, and differs from it only in the listed cells. A workbook
    is copied as CSV. No output takes its place until all are complete.

    Parameters
    ----------
    model : a fitted CellCleaner
    folder : str or Path
        It is made if need be. A copy that would replace an input is refused.
    X : path, list of paths or Files
    fill_gaps : bool, default True
        False replaces only the wrong cells, and leaves the missing ones missing.

    Returns
    -------
    int
        The number of cells changed.
    """
    kind = kind_of(model)
    if not isinstance(kind, Cells):
        raise TypeError(f"Cleaning needs a CellCleaner, and this is a {type(model).__name__}.")
    if not is_files(X):
        raise TypeError("write_cleaned reads files. For data in memory, use transform.")
    files = as_files(X)
    outputs = cleaned_paths(folder, files)
    check_cleaned(outputs, files.paths)
    for path in outputs:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
    # A copy without its list would hide what was changed, so all are drafted before any is placed.
    with TemporaryDirectory(prefix=".quorumfit-", dir=outputs[-1].resolve().parent) as hidden:
        drafts = [Path(hidden, str(at)) for at in range(len(outputs))]
        with replacing(drafts[-1]) as listing:
            changes = TextWriter(listing, _CHANGE.names)
            for path, draft in zip(files.paths, drafts, strict=False):
                table = files.portion(path).table
                with replacing(draft) as stream:
                    _write_copy(table, _edited(kind, files, table, fill_gaps, changes), stream)
                _keep_private(draft, [path])
            n_changes = changes.finish()
        _keep_private(drafts[-1], files.paths)
        for draft, output in zip(drafts, outputs, strict=True):
            draft.replace(output.parent.resolve() / output.name)
    return n_changes


def cleaned_paths(folder: Location, files: Files) -> list[Path]:
    """Return where each file's copy goes, and last the list of changes."""
    pairs = zip(files.paths, files.labels, strict=True)
    names = [label + ".csv" * is_workbook(path) for path, label in pairs]
    if len(set(names) - {CHANGES}) < len(names):
        raise ValueError(f"Two outputs in {folder} would have one name. Rename one of the inputs.")
    return [Path(folder).expanduser() / name for name in (*names, CHANGES)]


def check_cleaned(outputs: list[Path], inputs: list[Any]) -> None:
    """Like `check_outputs`, but for outputs whose folders may have yet to be made."""
    for parent in {parent for path in outputs for parent in path.parents}:
        if parent.exists() and not parent.is_dir():
            raise ValueError(f"The output needs a folder, and {parent} is a file. Name another.")
    check_outputs([path for path in outputs if path.resolve().parent.is_dir()], inputs)


def _keep_private(output: Path, sources: list[Path]) -> None:
    """Let nobody read an output who may not read all the files that its cells come from."""
    shared = reduce(and_, (path.stat().st_mode for path in sources))
    output.chmod(output.stat().st_mode & (shared | stat.S_IRWXU))


def _write_copy(table: Table, pieces: Iterator[EditedPiece], stream: BinaryIO) -> None:
    if not is_workbook(table.path):
        table.rewrite(pieces, stream)
        return
    writer = TextWriter(stream, table.names)
    for piece in pieces:
        writer.write(table.edited(piece))
    writer.finish()


def _edited(
    kind: Cells, files: Files, table: Table, fill_gaps: bool, changes: TextWriter
) -> Iterator[EditedPiece]:
    """Yield one file's rows with their edits, and list those as they go by."""
    schema = kind.model.schema_
    positions = file_positions(schema, table)
    for rows in files.read_rows(schema, original=True, paths=[table.path]):
        assert rows.original is not None
        places, columns, values = kind.repairs(rows.block)
        is_gap = ~np.isfinite(rows.block.numbers[places, columns])
        chosen = ~is_gap | (fill_gaps & ~_are_blank(rows.original, table)[places])
        edits = {
            j: table.edit(positions[j], own, new)
            for j, own, new in by_column(places[chosen], columns[chosen], values[chosen])
            if table.names[positions[j]] not in table.keys  # Such a cell is a folder's name.
        }
        if edits:
            changes.write(_listed(rows, table, edits))
        yield EditedPiece(rows.original, list(edits.values()))


def _are_blank(original: pa.Table, table: Table) -> Flags:
    """Flag the rows with nothing typed in them. They are spacing, and no records to complete."""
    blank = np.ones(len(original), dtype=bool)
    for column in original.columns[: len(table.names) - len(table.keys)]:
        if column.type != pa.string() or not blank.any():
            return np.zeros_like(blank)
        blank &= pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(False).to_numpy()
    return blank


def _listed(rows: Rows, table: Table, edits: dict[int, Edit]) -> pa.Table:
    """Return the changes in the order of their rows. `edits` are by the block's columns."""
    assert rows.original is not None
    run, parts = Run(table.label, rows.first_row, rows.block), []
    for j, (at, own, values) in edits.items():
        is_wrong = np.isfinite(rows.block.numbers[own, j])
        cells = [
            pa.repeat(table.names[at], len(own)),
            as_text(rows.original.column(at)).take(own),
            pa.array(values),
            pc.if_else(pa.array(is_wrong), "wrong", "missing"),
        ]
        parts.append(pa.table([*origin_of(run, own), *cells], schema=_CHANGE))
    return pa.concat_tables(parts).sort_by("source_row")
