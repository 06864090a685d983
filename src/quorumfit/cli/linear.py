"""The commands that fit a linear model."""

from enum import StrEnum
from typing import Annotated

from typer import Option

import quorumfit as qf
from quorumfit.cli.fitting import Job, fit_files
from quorumfit.cli.options import Fitting, Reading, Trim, names

Alpha = Annotated[float, Option(help="The ridge penalty.", metavar="NUMBER")]
Intercept = Annotated[bool, Option(help="Whether to fit an intercept.")]
Clustered = Annotated[bool, Option("--clustered", help="Cluster the standard errors by shard.")]


class LabelNoise(StrEnum):
    auto = "auto"
    yes = "yes"
    no = "no"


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
