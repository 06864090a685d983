"""Which rows a linear model gives up, and the settings and the final check that bear on it."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support import least_squares, line, parameters

import quorumfit as qf
from quorumfit.models.glm.model import GlmModel


def spoiled(estimator, n_rows):
    """Return rows of which the first tenth have a wrong cell, and the next a wrong target."""
    X, y = line(n_rows, (4.0, -3.0))
    tenth = n_rows // 10
    X[:tenth, 0] = 999
    if estimator is qf.RobustRegression:
        y[tenth : 2 * tenth] += 50
        return X, y
    y[tenth : 2 * tenth] *= -1
    return X, y > 0


ESTIMATORS = pytest.mark.parametrize(
    "estimator", [qf.RobustRegression, qf.RobustLogisticRegression]
)


@ESTIMATORS
@pytest.mark.parametrize("n_rows", [100, 20_000])
def test_the_flags_are_the_scores_above_the_cutoff(estimator, n_rows):
    X, y = spoiled(estimator, n_rows)
    X[-1, 1] = np.nan
    model = estimator().fit(X, y)
    scores = model.outlier_scores(X, y)
    assert_array_equal(scores > model.cutoff_, model.outlier_mask_)
    assert model.outlier_mask_[: n_rows // 10].all()
    assert model.outlier_mask_.sum() == model.n_outliers_
    assert np.flatnonzero(np.isnan(scores)).tolist() == [n_rows - 1]


def test_a_regression_is_least_squares_on_the_unflagged_rows():
    X, y = spoiled(qf.RobustRegression, 5_000)
    model = qf.RobustRegression().fit(X, y)
    assert np.flatnonzero(model.outlier_mask_).tolist() == list(range(1_000))
    assert_allclose(parameters(model), least_squares(X[1_000:], y[1_000:]), atol=1e-6)


@ESTIMATORS
@pytest.mark.parametrize("n_rows", [40, 5_000])
@pytest.mark.parametrize("kind", ["equal", "whole", "any"])
def test_the_unit_of_the_weights_changes_no_flag_and_no_coefficient(estimator, n_rows, kind):
    X, y = spoiled(estimator, n_rows)
    rng = np.random.default_rng(1)
    weights = {
        "equal": np.ones(n_rows),
        "whole": rng.integers(1, 4, n_rows),
        "any": rng.lognormal(size=n_rows),
    }[kind]
    expected = estimator().fit(X, y, weights)
    for unit in (1e-5, 7.3, 1e6):
        model = estimator().fit(X, y, unit * weights)
        assert_array_equal(model.outlier_mask_, expected.outlier_mask_)
        assert_allclose(parameters(model), parameters(expected), atol=1e-6)


def test_always_trimming_gives_the_mm_estimate():
    """The limit of Yohai's (1987) estimate, with lmrob's constants, for exponential noise."""
    noise = stats.expon.ppf((np.arange(2_000) + 0.5) / 2_000)

    def rho(sizes):
        return np.mean(1 - (1 - np.minimum(sizes**2, 1)) ** 3)

    def s_scale(center):
        return optimize.brentq(lambda s: rho((noise - center) / (1.548 * s)) - 0.5, 0.01, 10)

    scale = optimize.minimize_scalar(s_scale, bounds=(0, 1)).fun
    center = optimize.minimize_scalar(lambda c: rho((noise - c) / (4.685 * scale)), bounds=(0, 2)).x

    rng = np.random.default_rng(0)
    X = rng.standard_normal((len(noise), 2))
    y = X @ [2, -1] + rng.permutation(noise)
    model = qf.RobustRegression(trim="always").fit(X, y)
    assert model.intercept_ == pytest.approx(center, abs=0.01)
    assert model.scale_ == pytest.approx(scale, rel=0.03)
    assert center < 0.8  # The mean, which the default finds, is 1.
    assert qf.RobustRegression().fit(X, y).intercept_ == pytest.approx(1, abs=0.01)


def labels(n_rows, share):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 2))
    flipped = rng.random(n_rows) < share
    return X, (rng.random(n_rows) < expit(X @ [4, -3])) ^ flipped, flipped


@pytest.mark.parametrize(
    ("n_rows", "share", "setting", "expected"),
    [
        (20_000, 0.1, "auto", 0.1),
        (20_000, 0.0, "auto", 0.0),
        (300, 0.1, "auto", 0.0),  # Too few rows to show it.
        (300, 0.1, True, 0.1),
        (20_000, 0.1, False, 0.0),
    ],
)
def test_label_noise_is_fitted_on_evidence_or_on_request(n_rows, share, setting, expected):
    X, y, _ = labels(n_rows, share)
    model = qf.RobustLogisticRegression(alpha=0.1, label_noise=setting).fit(X, y)
    assert_allclose(model.label_noise_, expected, rtol=10 / np.sqrt(n_rows))
    if not expected:
        plain = LogisticRegression(C=10, tol=1e-8).fit(X, y)
        assert_allclose(parameters(model), parameters(plain), atol=0.01)


def test_without_noise_the_scores_still_rank_doubtful_labels():
    X, y, flipped = labels(1_000, 0.05)
    model = qf.RobustLogisticRegression(label_noise=False).fit(X, y)
    misses = np.abs(y - model.predict_proba(X)[:, 1])
    ours, plain = (roc_auc_score(flipped, one) for one in (model.outlier_scores(X, y), misses))
    assert ours >= plain - 1e-3 > 0.9


def test_a_table_without_a_clean_majority_is_not_passed_off_as_fitted():
    X, y = line(5_000, np.ones(5))
    X[np.random.default_rng(1).random(X.shape) < 0.08] = 9_999  # In a third of the rows.
    with pytest.warns(qf.QuorumWarning, match=r"Do not trust.*max_outliers is 0\.2"):
        model = qf.RobustRegression(max_outliers=0.2).fit(X, y)
    assert f"takes {model.outlier_mask_.mean():.0%} of the rows for outliers" in model.notes_[-1]
    assert qf.RobustRegression().fit(X, y).notes_ == []


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"is_finite": False}, "its coefficients are not finite"),
        ({"outlier_share": 0.55}, "it takes 55% of the rows for outliers"),
        ({"r_squared": -3.0}, "a constant fits the rows that count better"),
        ({"r_squared": np.nan}, "a constant fits the rows that count better"),
    ],
)
def test_if_no_start_passes_the_final_check_the_fit_says_why(monkeypatch, flaw, words):
    conclude = GlmModel.conclude

    def flawed(model, audits):
        outcome = conclude(model, audits)
        return replace(outcome, check=replace(outcome.check, **flaw))

    monkeypatch.setattr(GlmModel, "conclude", flawed)
    X, y = spoiled(qf.RobustRegression, 2_000)
    with pytest.warns(qf.QuorumWarning, match=f"Do not trust this fit unchecked: {words}"):
        model = qf.RobustRegression().fit(X, y)
    assert_allclose(parameters(model), [1, 4, -3], atol=0.1)  # The vote's winner is returned.
