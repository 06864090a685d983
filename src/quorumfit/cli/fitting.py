"""What every fitting command does: fit the files, show the result, and write the outputs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import quorumfit as qf
from quorumfit.cli.options import Fitting, Reading, names
from quorumfit.cli.wording import in_options
from quorumfit.outputs import check_outputs

if TYPE_CHECKING:
    from quorumfit.data.encoding import TargetKind


class Job(NamedTuple):
    """What to fit. The model is made late, because importing it takes as long as most reading."""

    make_model: Callable[[], Any]
    target_kind: "TargetKind" = "none"
    target: str | list[str] | None = None
    exposure: str | None = None
    site_effects: bool = False
    formula: str | None = None
    intercept: bool = True
    is_scatter: bool = False


def fit_files(job: Job, reading: Reading, fitting: Fitting, **shown: Any) -> None:
    """Fit the model and print it. `shown` goes to its `summary`."""
    files = reading.open(
        features=names(fitting.features) or None,
        categorical=names(fitting.categorical),
        shard_by=fitting.shard_by,
    )
    check_fit_outputs(fitting, files)
    source = _start_reading(job, fitting, files)
    with _short_turns():
        model = job.make_model()

    from quorumfit.cli.terminal import showing_progress
    from quorumfit.engines.connect import connect

    with connect(fitting.scheduler, fitting.workers) as engine:
        model.set_params(
            max_outliers=fitting.max_outliers,
            engine=engine,
            timeout=fitting.timeout,
            random_state=fitting.seed,
        )
        with showing_progress():
            model.fit(source, job.target, **({"exposure": job.exposure} if job.exposure else {}))
        model.notes_ = [in_options(note) for note in model.notes_]
        summary = model.summary(**shown)
        write_and_print(model, summary, fitting, files)


def write_and_print(
    model: Any, summary: Any, fitting: Fitting, files: Any, first: Callable[[], None] | None = None
) -> None:
    """Write the outputs, after any that `first` writes, and print the fit."""
    from quorumfit.cli.terminal import print_fit, showing_notes
    from quorumfit.data.strays import StrayWarning

    # Neither a closed pipe nor a full disk should cost the other half of the result.
    try:
        with showing_notes(but=StrayWarning):  # The fit has told of those.
            if first:
                first()
            _write_outputs(model, summary, fitting, files)
    finally:
        if fitting.as_json:
            from quorumfit.cli.records import as_json

            print(as_json(model, summary))
        else:
            print_fit(model, summary)


def _start_reading(job: Job, fitting: Fitting, files: Any) -> Any:
    from quorumfit.data.background import in_background
    from quorumfit.data.bundles import bundling
    from quorumfit.data.encoding import Request
    from quorumfit.data.file_source import open_files
    from quorumfit.data.formula.binding import Formula

    seed = fitting.seed % 2**32  # As the estimators take it.
    request = Request(job.target, fitting.weight, None, job.target_kind, "auto", seed)
    if job.formula is not None:
        request = request.with_formula(
            Formula.read(job.formula, job.target_kind == "labels", job.intercept)
        )
    if job.target_kind != "none":
        request = request._replace(exposure=job.exposure, bundling=bundling(True, job.site_effects))
    elif job.is_scatter:
        request = request._replace(bundling=bundling(True, is_linear=False))
    return in_background(open_files, files, request)


@contextmanager
def _short_turns() -> Iterator[None]:
    """The reading thread needs Python often and briefly, and would wait 5 ms for it each time."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def check_fit_outputs(fitting: Fitting, files: Any) -> None:
    outputs = (fitting.save, fitting.flagged, fitting.report)
    check_outputs([path for path in outputs if path is not None], files.paths)
    if fitting.flagged is not None:
        from quorumfit.report.tables import is_parquet

        is_parquet(fitting.flagged)


def _write_outputs(model: Any, summary: Any, fitting: Fitting, files: Any) -> None:
    from quorumfit.cli.terminal import printable

    def tell(what: str, path: str) -> None:
        print(printable(f"Wrote {what} to {path}"), file=sys.stderr)

    if fitting.save is not None:
        qf.save(model, fitting.save)
        tell("the model", fitting.save)
    if fitting.flagged is not None:
        from quorumfit.report import write_flagged

        count = write_flagged(model, fitting.flagged, files, sample_weight=fitting.weight)
        tell(f"{count:,} flagged rows", fitting.flagged)
    if fitting.report is not None:
        from quorumfit.report import write_report

        write_report(model, fitting.report, files, sample_weight=fitting.weight, summary=summary)
        tell("the report", fitting.report)
