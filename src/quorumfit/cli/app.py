"""The commands."""

from typing import Annotated

from typer import Argument, Exit, Option, Typer

import quorumfit as qf
from quorumfit.cli import cleaning, linear, scatter
from quorumfit.cli.options import Reading, names, with_groups

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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


for command in (linear.regress, linear.classify, scatter.pca, scatter.covariance, cleaning.clean):
    app.command()(with_groups(command))


@app.command()
@with_groups
def predict(
    model: Annotated[str, Argument(help="A file that --save wrote.", metavar="MODEL")],
    reading: Reading,
    output: Annotated[
        str | None,
        Option(
            "--output", "-o", help="A .csv or .parquet file. By default, print CSV.", metavar="FILE"
        ),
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
