"""The commands that fit a location and scatter."""

from typing import Annotated

from typer import Option

import quorumfit as qf
from quorumfit.cli.fitting import Job, fit_files
from quorumfit.cli.options import Fitting, Reading, Trim

TrimOption = Annotated[
    Trim, Option(help="Cut a tail only on evidence, or always, at the classical cutoffs.")
]


def pca(
    reading: Reading,
    fitting: Fitting,
    components: Annotated[int, Option(help="How many to find.", metavar="N")] = 2,
    scale: Annotated[bool, Option("--scale", help="Scale each column robustly first.")] = False,
    trim: TrimOption = Trim.auto,
) -> None:
    """Find robust principal components."""
    job = Job(lambda: qf.RobustPCA(components, scale=scale, trim=trim.value), is_scatter=True)
    fit_files(job, reading, fitting)


def covariance(reading: Reading, fitting: Fitting, trim: TrimOption = Trim.auto) -> None:
    """Estimate a robust centre and covariance matrix."""
    fit_files(Job(lambda: qf.RobustCovariance(trim=trim.value), is_scatter=True), reading, fitting)
