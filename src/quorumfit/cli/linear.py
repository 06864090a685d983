"""The commands that fit a linear model."""

from enum import StrEnum
from typing import Annotated, Any

from typer import BadParameter, Option

import quorumfit as qf
from quorumfit.cli.fitting import Job, fit_files
from quorumfit.cli.options import Fitting, Reading, Trim, names

Alpha = Annotated[float, Option(help="The ridge penalty.", metavar="NUMBER")]
Intercept = Annotated[bool, Option(help="Whether to fit an intercept.")]
Clustered = Annotated[bool, Option("--clustered", help="Cluster the standard errors by shard.")]
SiteEffects = Annotated[bool, Option("--site-effects", help="Give each shard its own intercept.")]
Formula = Annotated[
    str | None,
    Option(help='In place of --target and --features, as in "log(y) ~ a * b".', metavar="TEXT"),
]


class Family(StrEnum):
    gaussian = "gaussian"
    poisson = "poisson"
    gamma = "gamma"
    tweedie = "tweedie"


class WeightKind(StrEnum):
    frequency = "frequency"
    precision = "precision"
    survey = "survey"


Weights = Annotated[WeightKind, Option(help="What the column of --weight holds.")]


class LabelNoise(StrEnum):
    auto = "auto"
    yes = "yes"
    no = "no"


def regress(
    reading: Reading,
    *,
    target: Annotated[str | None, Option(help="The column to predict.", metavar="COL")] = None,
    formula: Formula = None,
    fitting: Fitting,
    family: Annotated[
        Family, Option(help="For counts and amounts, a family with a log link.")
    ] = Family.gaussian,
    power: Annotated[
        float | None,
        Option(help="The Tweedie power, from 1 to 2. By default, 1.5.", metavar="NUMBER"),
    ] = None,
    exposure: Annotated[
        str | None, Option(help="A column of each row's time or size at risk.", metavar="COL")
    ] = None,
    alpha: Alpha = 0.0,
    trim: Annotated[
        Trim, Option(help="Trim a tail only on evidence, or always, as the MM estimate does.")
    ] = Trim.auto,
    intercept: Intercept = True,
    site_effects: SiteEffects = False,
    weight_kind: Weights = WeightKind.frequency,
    clustered: Clustered = False,
) -> None:
    """Fit a robust regression: linear, or of counts or amounts."""
    _check_roles(target, formula, fitting)
    shared = {
        "fit_intercept": intercept,
        "alpha": alpha,
        "weight_kind": weight_kind.value,
        "formula": formula,
    }

    def make_model() -> Any:
        if family is Family.gaussian:
            return qf.RobustRegression(trim=trim.value, site_effects=site_effects, **shared)
        return qf.RobustGLM(family.value, power=power, site_effects=site_effects, **shared)

    if family is Family.gaussian and (exposure, power) != (None, None):
        raise ValueError("--exposure and --power need a --family with a log link, such as poisson.")
    if family is not Family.gaussian and trim is Trim.always:
        raise ValueError(
            "--trim always takes the noise to be normal, so it needs --family gaussian."
        )
    job = Job(make_model, "number", target, exposure, site_effects, formula, intercept)
    fit_files(job, reading, fitting, clustered=clustered)


def classify(
    reading: Reading,
    *,
    target: Annotated[
        str | None,
        Option(help="The column of classes, or several columns of tags.", metavar="COL[,COL]"),
    ] = None,
    formula: Formula = None,
    fitting: Fitting,
    alpha: Annotated[
        float | None, Option(help="The ridge penalty. By default, a weak one.", metavar="NUMBER")
    ] = None,
    balanced: Annotated[bool, Option("--balanced", help="Give all classes one weight.")] = False,
    label_noise: Annotated[
        LabelNoise, Option(help="Whether to fit a share of labels that were given at random.")
    ] = LabelNoise.auto,
    intercept: Intercept = True,
    site_effects: SiteEffects = False,
    weight_kind: Weights = WeightKind.frequency,
    clustered: Clustered = False,
) -> None:
    """Fit a robust logistic regression, and find the wrong labels."""
    _check_roles(target, formula, fitting)
    penalty, weights = "auto" if alpha is None else alpha, "balanced" if balanced else None
    noise = {"yes": True, "no": False}.get(label_noise, "auto")
    job = Job(
        lambda: qf.RobustLogisticRegression(
            penalty,
            formula=formula,
            fit_intercept=intercept,
            class_weight=weights,
            label_noise=noise,
            site_effects=site_effects,
            weight_kind=weight_kind.value,
        ),
        "labels",
        names(target) or None,
        site_effects=site_effects,
        formula=formula,
        intercept=intercept,
    )
    fit_files(job, reading, fitting, clustered=clustered)


def _check_roles(target: str | None, formula: str | None, fitting: Fitting) -> None:
    if formula is None and target is None:
        raise BadParameter("Name the column to predict with --target, or give a --formula.")
    if formula is not None and (target, fitting.features) != (None, None):
        raise BadParameter("--formula takes the place of --target and --features. Leave them out.")
