"""`RobustGLM`, against Newton's method on the rows that are not errors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import TweedieRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

import quorumfit as qf
from benchmarks.glm import make_rows
from quorumfit.datasets import place

SLOPES = np.array([0.4, -0.3, 0.2, 0.0, 0.1, -0.1, 0.0, 0.2])
POWERS = {"poisson": 1, "gamma": 2, "tweedie": 1.5}


def compound(rng, mean):
    """Sums of a Poisson number of exponential claims, whose power is 1.5."""
    n_claims = rng.poisson(np.sqrt(mean) / 30)
    return rng.gamma(n_claims + 1e-300, 30 * np.sqrt(mean)) * (n_claims > 0)


#: The family, the mean of a typical row, and how targets are drawn.
NOISES = {
    "counts": ("poisson", 8, lambda rng, mean: rng.poisson(mean)),
    "rare events": ("poisson", 0.01, lambda rng, mean: rng.poisson(mean)),
    "overdispersed": ("poisson", 5, lambda rng, m: rng.poisson(m * rng.gamma(1, 1, len(m)))),
    "mostly zero": ("poisson", 1, lambda rng, m: rng.poisson(5 * m) * (rng.random(len(m)) < 0.2)),
    "amounts": ("gamma", 900, lambda rng, mean: rng.gamma(4, mean / 4)),
    "tiny amounts": ("gamma", 1e-7, lambda rng, mean: rng.exponential(mean)),
    "claims": ("tweedie", 100, compound),
}


def table(noise, n_rows=6_000, seed=0):
    rng, (family, level, draw) = np.random.default_rng(seed), NOISES[noise]
    X, exposure = rng.normal(size=(n_rows, len(SLOPES))), rng.uniform(0.2, 2, n_rows)
    return family, X, draw(rng, level * exposure * np.exp(X @ SLOPES)).astype(float), exposure


def likeliest(family, X, y, exposure):
    """Return the intercept and slopes, their sandwich errors, and Pearson's dispersion."""
    Z, power = np.column_stack([np.ones(len(y)), X]), POWERS[family]
    theta = np.eye(1, Z.shape[1])[0] * np.log(y.sum() / exposure.sum())
    for _ in range(20):
        mean = exposure * np.exp(Z @ theta)
        curvatures = (2 - power) * mean ** (2 - power) + (power - 1) * y * mean ** (1 - power)
        steps = (
            Z * ((y - mean) * mean ** (1 - power))[:, None] @ np.linalg.inv(Z.T * curvatures @ Z)
        )
        theta += steps.sum(axis=0) / max(1, np.abs(steps.sum(axis=0)).max())
    dispersion = np.sum((y - mean) ** 2 / mean**power) / (len(y) - len(theta))
    return theta, np.sqrt((steps**2).sum(axis=0)), dispersion


def estimates(model):
    return np.append(model.intercept_, model.coef_)


@pytest.mark.parametrize("noise", NOISES)
def test_clean_data_gives_the_likeliest_fit(noise):
    family, X, y, exposure = table(noise)
    theta, errors, dispersion = likeliest(family, X, y, exposure)

    model = qf.RobustGLM(family).fit(X, y, exposure=exposure)

    assert model.n_outliers_ == 0
    assert np.abs((estimates(model) - theta) / errors).max() < 0.05
    assert_allclose(model.summary().table.stderr, errors, rtol=0.02)
    assert model.dispersion_ == pytest.approx(dispersion, rel=0.01)
    assert_allclose(model.predict(X, exposure=exposure), exposure * model.predict(X))
    assert_allclose(model.predict(X), np.exp(theta[0] + X @ theta[1:]), rtol=0.02)


@pytest.mark.parametrize("noise", ["counts", "amounts", "claims"])
def test_the_fit_and_its_score_are_those_of_scikit_learn(noise):
    family, X, y, _ = table(noise)
    plain = TweedieRegressor(
        power=POWERS[family], alpha=30 / len(y), solver="newton-cholesky", tol=1e-9
    ).fit(X, y)

    model = qf.RobustGLM(family, alpha=30).fit(X, y)

    assert_allclose(model.coef_, plain.coef_, atol=2e-4)
    assert model.score(X, y) == pytest.approx(plain.score(X, y), abs=1e-5)
    assert model.r_squared_ == pytest.approx(plain.score(X, y), abs=1e-5)


@pytest.mark.parametrize("noise", ["counts", "amounts"])
@pytest.mark.parametrize("fault", ["shift", "units", "leverage"])
@pytest.mark.parametrize(("share", "placement"), [(0.2, "even"), (0.3, "whole"), (0.4, "majority")])
def test_bad_rows_cost_little(noise, fault, share, placement):
    squares = np.zeros(2)
    for seed in range(4):
        family, X, y, exposure = table(noise, 4_000, seed)
        bad, shards = place(len(y), 10, share, placement, rng := np.random.default_rng(seed))
        oracle = likeliest(family, X[~bad], y[~bad], exposure[~bad])[0][1:]
        if fault == "leverage":
            X[bad] = rng.uniform(-10, 10, X[bad].shape)
        else:
            y[bad] = y[bad] * 1_000 if fault == "units" else y[bad] + 100 * y.mean()
        model = qf.RobustGLM(family).fit(X, y, shards=shards, exposure=exposure)
        squares += np.square([model.coef_, oracle] - SLOPES).sum(axis=1)

    assert np.sqrt(squares[0] / squares[1]) < 1.25


@pytest.mark.parametrize(("noise", "value"), [("counts", -1), ("amounts", 0), ("claims", -999)])
@pytest.mark.parametrize("max_outliers", [0.5, 0])
def test_a_target_that_the_family_cannot_have_is_an_outlier(noise, value, max_outliers):
    family, X, y, exposure = table(noise)
    bad = np.arange(len(y)) % 4 == 0
    y[bad] = value

    model = qf.RobustGLM(family, max_outliers=max_outliers).fit(X, y, exposure=exposure)

    assert_array_equal(model.outlier_mask_, bad)
    assert_allclose(
        estimates(model), likeliest(family, X[~bad], y[~bad], exposure[~bad])[0], atol=0.003
    )


def test_targets_that_are_mostly_impossible_name_the_family_to_use():
    _, X, y, _ = table("claims")
    with pytest.raises(ValueError, match='"tweedie"'):
        qf.RobustGLM("gamma").fit(X, y)
    with pytest.raises(ValueError, match="RobustRegression"):
        qf.RobustGLM("poisson").fit(X, X[:, 0] - 1)
    with pytest.raises(ValueError, match="Every target that counts is zero"):
        qf.RobustGLM("poisson").fit(X, 0 * y)


@pytest.mark.parametrize(
    "parameters", [{"family": "normal"}, {"power": 1.5}, {"family": "tweedie", "power": 3}]
)
def test_bad_parameters_are_refused(parameters):
    with pytest.raises(ValueError, match=r"(family|power) must be"):
        qf.RobustGLM(**parameters).fit(*table("counts", 100)[1:3])


def test_a_row_without_exposure_is_left_out_and_targets_cannot_be_judged_without_theirs():
    _, X, y, exposure = table("counts")
    exposure[:3] = 0, -1, np.nan

    model = qf.RobustGLM().fit(X, y, exposure=exposure)

    assert model.n_missing_ == 3
    assert np.isnan(model.predict(X, exposure=exposure)[:3]).all()
    assert not model.flag_outliers(X, y, exposure=exposure).any()
    with pytest.raises(ValueError, match="Pass exposure="):
        model.flag_outliers(X, y)


def test_a_source_with_another_rate_is_rejected_and_the_reason_is_a_ratio():
    _, X, y, exposure = table("overdispersed", 12_000)
    shards = np.arange(len(y)) % 12
    y[shards < 3] *= 3

    model = qf.RobustGLM().fit(X, y, shards=shards, exposure=exposure)

    assert (model.shards_.status != "ok").tolist() == [True] * 3 + [False] * 9
    assert float(model.shards_.reason[0].split()[3]) == pytest.approx(3, abs=0.5)


@pytest.mark.parametrize("n_sites", [10, 600])
def test_site_effects_are_those_of_a_dummy_for_each_site(n_sites):
    rng = np.random.default_rng(0)
    site, levels = rng.integers(n_sites, size=6_000), rng.normal(size=n_sites)
    X = rng.normal(size=(6_000, 2)) + levels[site, None]
    y = rng.poisson(np.exp(X @ [0.3, -0.2] + levels[site]))

    model = qf.RobustGLM(site_effects=True).fit(X, y, shards=site)

    # Given each site's total, its counts are multinomial, and that score vanishes at the fit.
    rates = np.exp(X @ model.coef_)
    expected = rates * (np.bincount(site, y) / np.bincount(site, rates))[site]
    assert np.abs(X.T @ (y - expected) * model.stderr_).max() < 0.05
    assert np.corrcoef(model.site_effects_, levels)[0, 1] > 0.9


def test_files_dask_streams_and_saved_models_agree(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    _, X, y, exposure = table("counts")
    y[::10] += 500
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y, years=exposure)
    expected, stream = qf.RobustGLM().fit(frame, "y", exposure="years"), qf.RobustGLM()
    for at in range(3):
        frame[at::3].to_parquet(tmp_path / f"{at}.parquet")
        stream.partial_fit(frame[at::3], "y", exposure="years")
    qf.save(expected, tmp_path / "model.qf")
    files, lazy = tmp_path / "*.parquet", dd.from_pandas(frame, npartitions=3)

    others = [qf.RobustGLM().fit(source, "y", exposure="years") for source in (files, lazy)]

    for model in (*others, stream, qf.load(tmp_path / "model.qf")):
        assert_allclose(model.predict(frame), expected.predict(frame), rtol=2e-3)
        assert_allclose(model.stderr_, expected.stderr_, rtol=0.03)
        assert model.dispersion_ == pytest.approx(expected.dispersion_, rel=0.03)
        assert_array_equal(model.flag_outliers(frame, "y"), expected.outlier_mask_)
    assert_allclose(expected.predict(lazy).compute(), expected.predict(frame))
    assert_allclose(expected.predict(tmp_path / "1.parquet"), expected.predict(frame[1::3]))


# Those checks fit more coefficients than they have rows, which is refused without a penalty.
@parametrize_with_checks(
    [qf.RobustGLM()],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{form}_data": "too few rows"
        for form in ("dense", "sparse")
    },
)
def test_it_follows_scikit_learns_conventions(estimator, check):
    check(estimator)


def test_a_level_with_a_low_rate_has_the_error_of_its_own_count():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"kind": np.repeat(["busy", "quiet"], 500)})
    y = rng.poisson(np.repeat([1_000, 0.2], 500))

    model = qf.RobustGLM().fit(X, y)

    assert model.stderr_[0] == pytest.approx(1 / np.sqrt(y[500:].sum()), rel=0.1)


def test_far_rows_are_judged_by_the_errors_of_the_log_mean_and_not_of_the_amounts():
    for seed in range(100, 108):
        X, y, _, bad, shards = make_rows(
            "Tweedie, half zeros", 10_000, 10, "far out", "even", 0.2, seed
        )
        assert qf.RobustGLM("tweedie").fit(X, y, shards=shards).outlier_mask_[bad].mean() > 0.99
