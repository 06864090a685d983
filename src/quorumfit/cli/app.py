"""The commands."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import quorumfit as qf
from quorumfit.cli.fitting import Job, fit_files
from quorumfit.cli.options import Fitting, Reading, names, with_groups

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Alpha = Annotated[float, Option(help="The ridge penalty.", metavar="NUMBER")]
Intercept = Annotated[bool, Option(help="Whether to fit an intercept.")]
Clustered = Annotated[bool, Option("--clustered", help="Cluster the standard errors by shard.")]


class Trim(StrEnum):
    auto = "auto"
    always = "always"


class LabelNoise(StrEnum):
    auto = "auto"
    yes = "yes"
    no = "no"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(qf.__version__)
        raise Exit


@app.callback()
def _main(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Fit models to big, dirty, scattered data, though rows are corrupt and machines fail."""


@app.command()
@with_groups
def regress(
    reading: Reading,
    target: Annotated[str, Option(help="The column to predict.", metavar="COL")],
    fitting: Fitting,
    alpha: Alpha = 0.0,
    trim: Annotated[
        Trim, Option(help="Trim a tail only on evidence, or always, as the MM estimate does.")
    ] = Trim.auto,
    intercept: Intercept = True,
    clustered: Clustered = False,
) -> None:
    """Fit a robust linear regression."""
    job = Job(lambda: qf.RobustRegression(intercept, alpha, trim=trim.value), "number", target)
    fit_files(job, reading, fitting, clustered=clustered)


@app.command()
@with_groups
def classify(
    reading: Reading,
    target: Annotated[
        str, Option(help="The column of classes, or several columns of tags.", metavar="COL[,COL]")
    ],
    fitting: Fitting,
    alpha: Annotated[
        float | None, Option(help="The ridge penalty. By default, a weak one.", metavar="NUMBER")
    ] = None,
    balanced: Annotated[bool, Option("--balanced", help="Give all classes one weight.")] = False,
    label_noise: Annotated[
        LabelNoise, Option(help="Whether to fit a share of labels that were given at random.")
    ] = LabelNoise.auto,
    intercept: Intercept = True,
    clustered: Clustered = False,
) -> None:
    """Fit a robust logistic regression, and find the wrong labels."""
    penalty, weights = "auto" if alpha is None else alpha, "balanced" if balanced else None
    noise = {"yes": True, "no": False}.get(label_noise, "auto")
    job = Job(
        lambda: qf.RobustLogisticRegression(
            penalty, fit_intercept=intercept, class_weight=weights, label_noise=noise
        ),
        "labels",
        names(target),
    )
    fit_files(job, reading, fitting, clustered=clustered)


@app.command()
@with_groups
def pca(
    reading: Reading,
    fitting: Fitting,
    components: Annotated[int, Option(help="How many to find.", metavar="N")] = 2,
    scale: Annotated[bool, Option("--scale", help="Scale each column robustly first.")] = False,
) -> None:
    """Find robust principal components."""
    fit_files(Job(lambda: qf.RobustPCA(components, scale=scale)), reading, fitting)


@app.command()
@with_groups
def covariance(reading: Reading, fitting: Fitting) -> None:
    """Estimate a robust centre and covariance matrix."""
    fit_files(Job(lambda: qf.RobustCovariance()), reading, fitting)


@app.command()
@with_groups
def predict(
    model: Annotated[str, Argument(help="A file that --save wrote.", metavar="MODEL")],
    reading: Reading,
    output: Annotated[
        str | None, Option(help="A .csv or .parquet file. By default, print CSV.", metavar="FILE")
    ] = None,
    interval: Annotated[
        float | None, Option(help="Add a regression's limits, as in 0.95.", metavar="LEVEL")
    ] = None,
    keep: Annotated[
        str | None, Option(help="Input columns to copy to the output.", metavar="A,B")
    ] = None,
) -> None:
    """Apply a saved model: one output row for each input row, in order."""
    from quorumfit.cli.predicting import predict_files

    predict_files(model, reading, output, interval=interval, keep=names(keep))


@app.command()
def demo(seed: Annotated[int, Option(help="Seeds the fleet.", metavar="N")] = 0) -> None:
    """Fit a generated sensor fleet with bad rows and a broken station."""
    from quorumfit.cli.demo import run_demo

    run_demo(seed)
