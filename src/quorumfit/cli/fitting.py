"""What every fitting command does: fit the files, and show the result."""

from typing import Any

from quorumfit.cli.options import Fitting, Reading, names


def fit_files(
    model: Any, reading: Reading, fitting: Fitting, target: Any = None, **shown: Any
) -> None:
    """Fit the model and print it. `shown` goes to its `summary`."""
    from quorumfit.cli.records import as_json
    from quorumfit.cli.terminal import print_fit, showing_progress
    from quorumfit.engines.connect import connect

    files = reading.open(
        features=names(fitting.features) or None,
        categorical=names(fitting.categorical),
        shard_by=fitting.shard_by,
    )
    with connect(fitting.scheduler, fitting.workers) as engine, showing_progress():
        model.set_params(
            max_outliers=fitting.max_outliers,
            engine=engine,
            timeout=fitting.timeout,
            random_state=fitting.seed,
        )
        model.fit(files, target, sample_weight=fitting.weight)
    summary = model.summary(**shown)
    if fitting.as_json:
        print(as_json(model, summary))
    else:
        print_fit(model, summary)
