"""`quorumfit clean`."""

import sys
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

from typer import Option

import quorumfit as qf
from quorumfit.cli.fitting import check_fit_outputs, write_and_print
from quorumfit.cli.options import Fitting, Reading, names
from quorumfit.cli.wording import in_options


@dataclass(frozen=True)
class CellFitting(Fitting):
    """A fit of cells has neither weights nor a limit on outliers, so those are no options."""

    weight: ClassVar[None] = None  # type: ignore[misc]
    max_outliers: ClassVar[float] = 0.5  # type: ignore[misc]


def clean(
    reading: Reading,
    output: Annotated[
        str, Option("--output", "-o", help="The folder for the repaired copies.", metavar="DIR")
    ],
    fitting: CellFitting,
    keep_gaps: Annotated[
        bool, Option("--keep-gaps", help="Replace only wrong cells, and fill no missing one.")
    ] = False,
    model: Annotated[
        str | None, Option(help="Use a cleaner that --save wrote, and fit none.", metavar="FILE")
    ] = None,
) -> None:
    """Write copies with wrong and missing cells repaired, and a list of the changes."""
    from quorumfit.cli.terminal import showing_notes
    from quorumfit.report.cleaned import check_cleaned, cleaned_paths

    files = reading.open(
        features=names(fitting.features) or None,
        categorical=names(fitting.categorical),
        shard_by=fitting.shard_by,
    )
    if model is not None and fitting != CellFitting():
        raise ValueError("--model uses a saved cleaner as it is, so it takes no option of a fit.")
    others = [Path(path) for path in (fitting.save, fitting.flagged, fitting.report) if path]
    inputs = [*files.paths, *filter(None, [model])]
    outputs = [*cleaned_paths(output, files), *others]
    check_cleaned(outputs, inputs)
    if model is not None:
        with showing_notes():
            _write_copies(qf.load(model), output, files, keep_gaps)
        return
    # The other outputs may go into that folder too.
    Path(output).expanduser().resolve().mkdir(parents=True, exist_ok=True)
    check_cleaned(outputs, inputs)
    check_fit_outputs(fitting, files)
    _fit_and_write(fitting, output, files, keep_gaps)


def _fit_and_write(fitting: Fitting, output: str, files: Any, keep_gaps: bool) -> None:
    from quorumfit.cli.terminal import showing_progress
    from quorumfit.engines.connect import connect
    from quorumfit.kinds.words import listed
    from quorumfit.plots.rows import lost_shards

    with connect(fitting.scheduler, fitting.workers) as engine, showing_progress():
        cleaner = qf.CellCleaner(engine=engine, timeout=fitting.timeout, random_state=fitting.seed)
        cleaner.fit(files)
    cleaner.notes_ = [in_options(note) for note in cleaner.notes_]
    summary, lost, whole = cleaner.summary(), lost_shards(cleaner), copy(files)
    whole.paths = [
        p for p, label in zip(files.paths, files.labels, strict=True) if label not in lost
    ]
    whole.labels = [label for label in files.labels if label not in lost]
    copying = partial(_write_copies, cleaner, output, whole, keep_gaps)
    write_and_print(cleaner, summary, fitting, files, copying)
    if skipped := [label for label in files.labels if label in lost]:
        raise ValueError(f"There is no copy of {listed(skipped)}, which could not be read.")


def _write_copies(cleaner: Any, output: str, files: Any, keep_gaps: bool) -> None:
    from quorumfit.cli.terminal import printable
    from quorumfit.kinds.words import counted
    from quorumfit.report.cleaned import CHANGES, write_cleaned

    count = write_cleaned(cleaner, output, files, fill_gaps=not keep_gaps)
    message = (
        f"Wrote {counted(len(files.paths), 'file')} to {output}, and listed "
        f"{counted(count, 'change')} in {Path(output, CHANGES)}"
    )
    print(printable(message), file=sys.stderr)
