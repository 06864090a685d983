"""Data with no error in it, however far from normal, gets the plain fit and honest intervals."""

import numpy as np
import pytest
from numpy.polynomial import Chebyshev
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import SplineTransformer
from support import least_squares, line, parameters, rms

import quorumfit as qf

#: Each draws a target from a linear signal.
TARGETS = {
    "heavy-tailed": lambda rng, signal: signal + rng.standard_t(3, len(signal)),
    "skewed": lambda rng, signal: signal + rng.lognormal(size=len(signal)),
    "heteroscedastic": lambda rng, signal: signal + rng.normal(scale=np.exp(signal / 3)),
    "zero-inflated": lambda rng, signal: (
        rng.gamma(2, 8 + signal) * rng.binomial(1, 0.3, len(signal))
    ),
    "counts": lambda rng, signal: rng.poisson(np.exp(signal / 2)).astype(float),
}


def draw(kind, n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1.5, 1.5, (n_rows, 3))
    return X, TARGETS[kind](rng, X @ [2, -1, 0.5])


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("n_rows", [2_000, 30_000])
@pytest.mark.parametrize("seed", range(3))
def test_an_honest_tail_counts(kind, n_rows, seed):
    X, y = draw(kind, n_rows, seed)
    model, expected = qf.RobustRegression().fit(X, y), least_squares(X, y)
    plain = expected[0] + X @ expected[1:]
    # A symmetric tail may be trimmed, which moves the fit by no more than chance does.
    assert rms(model.predict(X) - plain) < 3 * rms(y - plain) / np.sqrt(n_rows)
    assert model.outlier_mask_.mean() < (0.06 if kind == "heavy-tailed" else 0.005)


@pytest.mark.parametrize("kind", ["skewed", "heteroscedastic"])
def test_prediction_intervals_cover_low_and_high_fitted_values_alike(kind):
    model, (X, y) = qf.RobustRegression().fit(*draw(kind, 20_000)), draw(kind, 30_000, seed=1)
    lower, upper = model.predict_interval(X, level=0.9).T
    for fifth in np.array_split(model.predict(X).argsort(), 5):
        assert np.mean(y[fifth] < lower[fifth]) == pytest.approx(0.05, abs=0.02)
        assert np.mean(y[fifth] > upper[fifth]) == pytest.approx(0.05, abs=0.02)


def test_prediction_intervals_have_the_quantiles_of_skewed_noise():
    model = qf.RobustRegression().fit(*draw("skewed", 40_000))
    expected = stats.lognorm(1).ppf([0.025, 0.975])
    assert_allclose(model.predict_interval([[0.0, 0, 0]])[0], expected, rtol=0.1, atol=0.1)


@pytest.mark.parametrize("degree", [6, 10])
@pytest.mark.parametrize("n_rows", [200, 20_000])
def test_raw_powers_without_outliers_give_the_fit_of_an_orthogonal_basis(degree, n_rows):
    rng = np.random.default_rng(degree)
    x = rng.uniform(0, 20, n_rows)
    y = Chebyshev(rng.normal(size=degree + 1), domain=[0, 20])(x) + rng.normal(0, 0.1, n_rows)
    X = x[:, None] ** np.arange(1, degree + 1)
    model = qf.RobustRegression(max_outliers=0).fit(X, y)
    assert_allclose(model.predict(X), Chebyshev.fit(x, y, degree)(x), atol=1e-5)
    assert model.estimable_.all()


@pytest.mark.parametrize("share", [0.05, 0.3])
@pytest.mark.parametrize("distance", [8, 50, 1_000])
def test_a_far_class_is_predicted(share, distance):
    X, y = line(2_000, np.ones(4))[0], np.arange(2_000) < share * 2_000
    X[y, :2] += distance
    model = qf.RobustLogisticRegression().fit(X, y)
    assert model.score(X, y) == 1
    assert not model.outlier_mask_.any()


@pytest.mark.parametrize("odds", ["straight", "logarithmic", "levelling off"])
def test_a_bend_in_the_log_odds_is_no_label_noise(odds):
    rng = np.random.default_rng(0)
    x = rng.gamma(3, size=20_000)
    chance = {
        "straight": expit(x - 3),
        "logarithmic": expit(2 * np.log(x) - 2),
        "levelling off": 0.7 * expit(3 * np.log(x) - 2),
    }[odds]
    X, y = x[:, None], rng.random(len(x)) < chance
    model = qf.RobustLogisticRegression().fit(X, y)
    assert not model.label_noise_.any()
    assert model.outlier_mask_.mean() < 0.005
    expected = LogisticRegression(C=1e6).fit(X, y).predict_proba(X)
    assert rms(model.predict_proba(X) - expected) < 0.01


def sites(spread, seed):
    """Twelve sites whose intercepts and first slopes vary by `spread` deviations of the noise."""
    X, y = line(24_000, seed=seed)
    shards = np.arange(len(y)) % 12
    shifts, tilts = np.random.default_rng(seed + 100).normal(0, spread, (2, 12))
    return X, y + shifts[shards] + tilts[shards] * X[:, 0], shards


@pytest.mark.parametrize("spread", [0.1, 0.4])
@pytest.mark.parametrize("seed", range(3))
def test_sites_that_honestly_differ_are_kept_and_one_in_other_units_is_not(spread, seed):
    X, y, shards = sites(spread, seed)
    model = qf.RobustRegression().fit(X, y, shards=shards)
    assert (model.shards_.status == "ok").all()
    assert_allclose(parameters(model), least_squares(X, y), atol=0.01)

    X[shards == 0, 0] *= 3.785  # Litres for gallons.
    model.fit(X, y, shards=shards)
    assert model.shards_.status.tolist() == ["rejected"] + ["ok"] * 11
    assert_allclose(parameters(model), least_squares(X[shards > 0], y[shards > 0]), atol=0.03)


@pytest.mark.xfail(strict=True, reason="the rows of a trimmed tail are left out of the quantiles")
def test_prediction_intervals_allow_for_an_honest_tail_that_was_trimmed():
    model = qf.RobustRegression().fit(*draw("heavy-tailed", 20_000))
    X, y = draw("heavy-tailed", 30_000, seed=1)
    lower, upper = model.predict_interval(X).T
    assert np.mean((lower < y) & (y < upper)) == pytest.approx(0.95, abs=0.02)


@pytest.mark.xfail(strict=True, reason="among sites that vary, two scales of the noise are allowed")
def test_a_site_in_larger_units_is_rejected_though_its_residuals_are_moderate():
    X, y, shards = sites(0.1, seed=0)
    X[shards == 0, 0] /= 3.785
    model = qf.RobustRegression().fit(X, y, shards=shards)
    assert model.shards_.status.tolist() == ["rejected"] + ["ok"] * 11


@pytest.mark.parametrize("seed", [29, 57, 61])
def test_a_spline_column_that_only_two_rows_show_is_fitted(seed):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(0, 0.5, 3_000)
    basis, y = SplineTransformer().fit_transform(x[:, None]), np.log(x) + rng.normal(0, 0.2, len(x))
    assert np.std(qf.RobustRegression().fit(basis, y).predict(basis) - y) < 0.21
