"""The fit that trusts every row, and how it differs from the robust one."""

import warnings
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import subspace_angles
from sklearn.base import clone

from quorumfit.contracts import Block, Floats, QuorumWarning
from quorumfit.data.files import Files
from quorumfit.data.schema import recode
from quorumfit.estimators.coefficients import INTERCEPT
from quorumfit.plots.figures import shortened
from quorumfit.plots.rows import kind_of

NAMES = {
    "regression": "Least squares",
    "logistic": "Plain logistic regression",
    "pca": "Plain PCA",
    "covariance": "The plain covariance",
}


def fit_plain(model: Any, X: Any, y: Any, weights: Any) -> Any:
    """Fit the same columns with no row set aside. The arguments are what `roles` returns."""
    schema = model.schema_
    names = [column.name for column in schema.features]
    if isinstance(X, Files) and schema.named:
        X = copy(X)
        X.features, X.categorical = names, [column.name for column in schema.categories]
    elif isinstance(X, pd.DataFrame) and schema.named:
        X = X[names].astype({column.name: "category" for column in schema.categories})
    plain = clone(model).set_params(max_outliers=0, refine=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuorumWarning)
        return plain.fit(X, y, sample_weight=weights)


def compare(model: Any, plain: Any, inliers: Block) -> tuple[bool, str]:
    """Say whether the plain fit is nearly the same, and put the difference into words."""
    with np.errstate(all="ignore"):
        return _COMPARISONS[kind_of(model)](model, plain, inliers)


def number(value: float, digits: int = 3) -> str:
    """Write a number for a sentence."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0.0:.{digits}g}"


def _regression(model: Any, plain: Any, inliers: Block) -> tuple[bool, str]:
    theirs = plain.predict(_recoded(inliers, model, plain))
    gap = float(np.sqrt(np.nanmean(np.square(theirs - model.predict(inliers)))))
    in_scales = f" ({number(gap / model.scale_)} residual scales)" if model.scale_ else ""
    words = f"Its predictions for the inliers differ from these by about {number(gap)}{in_scales}."
    is_near = gap <= max(0.1 * model.scale_, 1e-9 * model._fit.linear.unit)
    return is_near, f"{_largest_change(model, plain)} {words}"


def _logistic(model: Any, plain: Any, inliers: Block) -> tuple[bool, str]:
    recoded = _recoded(inliers, model, plain)
    shift = np.abs(model.predict_proba(inliers) - plain.predict_proba(recoded)).max(axis=1).mean()
    differs = (model.predict(inliers) != plain.predict(recoded)).reshape(len(inliers.rows), -1)
    return shift < 0.01, (
        f"{_largest_change(model, plain)} For the inliers, its probabilities differ from these by "
        f"{100 * shift:.1f} points on average, and its answer in {differs.any(axis=1).mean():.1%} "
        "of the rows."
    )


def _pca(model: Any, plain: Any, inliers: Block) -> tuple[bool, str]:
    count = max(min(model.n_components_, model.n_features_in_ - 1), 1)
    angle = np.degrees(subspace_angles(model.components_[:count].T, plain.components_[:count].T))[0]
    ours, theirs = model.explained_variance_[0], plain.explained_variance_[0]
    return angle < 3 and abs(theirs - ours) <= 0.1 * ours, (
        f"Its components turn away from these by up to {angle:.1f}°, and the first has a variance "
        f"of {number(theirs)} instead of {number(ours)}."
    )


def _covariance(model: Any, plain: Any, inliers: Block) -> tuple[bool, str]:
    ours, theirs = deviations(model), deviations(plain)
    drift = np.abs(plain.location_ - model.location_) + np.abs(theirs - ours)
    changes = np.nan_to_num(drift / ours)
    at = int(changes.argmax())
    twist = np.abs(correlations(plain) - correlations(model)).max()
    return max(changes[at], twist) < 0.1, (
        f"It puts {shortened(model.schema_.features[at].name, 60)} at "
        f"{number(plain.location_[at])} ± {number(theirs[at])} instead of "
        f"{number(model.location_[at])} ± {number(ours[at])}. Its correlations differ from these "
        f"by up to {twist:.2f}."
    )


def deviations(model: Any) -> Floats:
    """Return a fitted covariance's standard deviations."""
    return np.sqrt(model.covariance_.diagonal())


def correlations(model: Any) -> Floats:
    """Return a fitted covariance's correlations. A constant column has one only with itself."""
    with np.errstate(all="ignore"):
        matrix = np.nan_to_num(model.covariance_ / deviations(model) / deviations(model)[:, None])
    np.fill_diagonal(matrix, 1)
    return matrix


def _largest_change(model: Any, plain: Any) -> str:
    """Name the coefficient that moves by the most standard errors."""
    ours, theirs = model.summary().table, plain_estimates(model, plain)
    gaps = np.abs(theirs - ours.estimate.to_numpy())
    errors = ours.stderr.to_numpy()
    moves = np.nan_to_num(gaps / errors if (errors > 0).any() else gaps)
    moves[[INTERCEPT in str(name) for name in ours.index]] = -1
    at = int(moves.argmax())
    return (
        f"It puts the coefficient of {shortened(ours.index[at], 60)} at {number(theirs[at], 4)} "
        f"instead of {number(ours.estimate.iloc[at], 4)}."
    )


def plain_estimates(model: Any, plain: Any) -> Any:
    """Return the plain fit's coefficients, in the order of the model's summary."""
    ours, theirs = model.summary().table.index, plain.summary().table.estimate
    by_position = theirs.index.equals(ours) or (
        not model.schema_.named and len(theirs) == len(ours)
    )
    return (theirs if by_position else theirs.reindex(ours)).to_numpy()


def _recoded(block: Block, model: Any, plain: Any) -> Block:
    """Restate level codes for the plain fit, which may have met the levels in another order."""
    codes = block.codes.copy()
    pairs = zip(model.schema_.categories, plain.schema_.categories, strict=True)
    for at, (ours, theirs) in enumerate(pairs):
        codes[:, at] = recode(theirs, codes[:, at], ours.levels)
    return replace(block, codes=codes)


_COMPARISONS = {
    "regression": _regression,
    "logistic": _logistic,
    "pca": _pca,
    "covariance": _covariance,
}
