"""Degenerate, extreme and mistaken input."""

import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from support import least_squares, line, parameters, rms

import quorumfit as qf

SIZES = [60, 3_000, 40_000]


def fit(X, y, shards=None, **settings):
    return qf.RobustRegression(**settings).fit(X, y, shards=shards)


@pytest.mark.parametrize("n_rows", [5, *SIZES])
def test_a_constant_response_is_the_intercept(n_rows):
    model = fit(line(n_rows)[0], np.full(n_rows, 7.0))
    assert parameters(model).tolist() == [7, 0, 0]
    assert model.scale_ == 0
    assert not model.outlier_mask_.any()


@pytest.mark.parametrize("n_rows", [6, *SIZES])
@pytest.mark.parametrize("wild", [500, -1e300])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_exact_line_with_one_wild_row(n_rows, wild, dtype):
    x = np.arange(n_rows, dtype=dtype)
    y = 3 * x.astype(float) + 1
    y[-2] = wild
    model = fit(x[:, None], y)
    assert_allclose(parameters(model), [1, 3], rtol=1e-9)
    assert np.flatnonzero(model.outlier_mask_).tolist() == [n_rows - 2]
    assert_array_equal(model.flag_outliers(x[:, None], y), model.outlier_mask_)


@pytest.mark.parametrize("n_rows", [20, *SIZES])
@pytest.mark.parametrize("bound", ["floor", "cap"])
def test_a_majority_of_equal_responses_is_ordinary_data(n_rows, bound):
    X, y = line(n_rows)
    y = y.clip(min=np.quantile(y, 0.6)) if bound == "floor" else y.clip(max=np.quantile(y, 0.4))
    model = fit(X, y)
    assert_allclose(parameters(model), least_squares(X, y), atol=0.05)
    assert model.outlier_mask_.mean() <= 0.01
    assert model.notes_ == []


def test_a_majority_on_one_plane_is_an_exact_fit_and_says_so():
    X, y = line(20)
    y[:12] = 3 + X[:12] @ [-1, 4]
    with pytest.warns(qf.QuorumWarning, match=r"exact fit: 12 of 20 rows.*max_outliers"):
        model = fit(X, y)
    assert_allclose(parameters(model), [3, -1, 4], atol=1e-12)
    assert model.outlier_mask_.tolist() == [False] * 12 + [True] * 8

    advised = fit(X, y, max_outliers=0.2)
    assert advised.scale_ > 0.5
    assert advised.outlier_mask_.mean() <= 0.2


@pytest.mark.parametrize("n_rows", [200, 40_000])
@pytest.mark.parametrize("effect", [2, 500])
@pytest.mark.parametrize("share", [0.1, 0.45])
def test_a_dummy_is_estimated(n_rows, effect, share):
    X, y = line(n_rows)
    dummy = np.random.default_rng(1).random(n_rows) < share
    X, y = np.column_stack([X, dummy]), y + effect * dummy
    model = fit(X, y)
    assert_allclose(parameters(model), least_squares(X, y), atol=2 / np.sqrt(n_rows))


@pytest.mark.parametrize("effect", [3, 100])
@pytest.mark.parametrize("rare", ["a", "z"], ids=["baseline", "last"])
@pytest.mark.parametrize("one_hot", [False, True])
def test_a_level_of_29_rows_in_300_000_is_estimated(effect, rare, one_hot):
    X, y = line(300_000)
    rng = np.random.default_rng(2)
    site = rng.choice(["m", "n"], len(y))
    rows = rng.choice(len(y), 29, replace=False)
    site[rows] = rare
    y[rows] += effect
    y[rows[:5]] -= 1_000
    table = pd.DataFrame(X, columns=["u", "v"]).assign(site=site)
    table = pd.get_dummies(table, drop_first=True) if one_hot else table
    model = fit(table, y)
    assert model.estimable_.all()
    assert abs(np.mean((y - model.predict(table))[rows[5:]])) < 0.15
    assert model.outlier_mask_[rows].tolist() == [True] * 5 + [False] * 24


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_level_of_one_shard_only_is_estimated(spoiled):
    X, y = line(20_000)
    shards = np.arange(20_000) // 2_000
    own = (shards == 3) & (np.arange(20_000) % 4 == 0)
    y += 40 * own + 1.5 * spoiled * ((shards == 3) & ~own)
    table = pd.DataFrame(X, columns=["u", "v"]).assign(kind=np.where(own, "special", "plain"))
    model = fit(table, y, shards)
    assert_allclose(parameters(model), [1, 2, -1, 40], atol=0.15)
    assert (model.shards_.status[3] == "rejected") == spoiled


@pytest.mark.parametrize("n_rows", SIZES)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("extra", ["constant", "zero", "copy", "sum", "other unit"])
def test_a_redundant_column_is_reported_and_changes_no_prediction(n_rows, dtype, extra):
    X, y = line(n_rows)
    X = X.astype(dtype)
    y[::7] += 30
    columns = {
        "constant": np.full(n_rows, 0.3),
        "zero": np.zeros(n_rows),
        "copy": X[:, 0],
        "sum": X[:, 0] - 3 * X[:, 1],
        "other unit": 1.8 * X[:, 1] + 491.67,
    }
    wider = np.column_stack([X, columns[extra]]).astype(dtype)
    with pytest.warns(qf.QuorumWarning, match="Not estimable.*x2"):
        model = fit(wider, y)
    assert model.estimable_.tolist() == [True, True, False]
    assert model.coef_[2] == 0
    assert np.isnan(model.stderr_[2])
    assert_allclose(model.predict(wider), fit(X, y).predict(X), atol=2e-3)


@pytest.mark.parametrize("n_rows", SIZES)
def test_units_and_origins_change_no_prediction(n_rows):
    X, y = line(n_rows, (2, -1, 0.5))
    X[:, 2] = X[:, 2].round()
    y[::5] -= 25
    X[1::11] *= 8
    moved = X * [1e-9, -1e200, 60] + [0, 0, 1e9]
    expected = fit(X, y).predict(X)
    assert_allclose(fit(moved, y).predict(moved), expected, atol=1e-6)
    assert_allclose(fit(X, 1e-200 * y).predict(X) * 1e200, expected, atol=1e-6)


@pytest.mark.parametrize("n_rows", SIZES)
@pytest.mark.parametrize("slopes", [(2, -1), (0, -1)])
def test_a_cell_of_1e300_is_one_outlier(n_rows, slopes):
    X, y = line(n_rows, slopes)
    expected = parameters(fit(X[2:], y[2:]))
    X[0, 0], y[1] = 1e300, -1e300
    model = fit(X, y)
    assert_allclose(parameters(model), expected, atol=3 / n_rows)
    assert model.outlier_mask_[:2].all()


@pytest.mark.parametrize("n_rows", [300, 40_000])
@pytest.mark.parametrize("feature", ["normal", "weak", "idle", "dummy", "mostly zero"])
def test_a_code_for_missing_in_a_fifth_of_the_cells(n_rows, feature):
    X, y = line(n_rows)
    rng = np.random.default_rng(3)
    x, slope = {
        "normal": (rng.normal(50, 10, n_rows), 0.3),
        "weak": (rng.normal(0, 1, n_rows), 0.4),
        "idle": (rng.normal(0, 1, n_rows), 0.0),
        "dummy": (rng.random(n_rows) < 0.15, 2),
        "mostly zero": (rng.exponential(3, n_rows) * (rng.random(n_rows) < 0.1), 1),
    }[feature]
    X, y, coded = np.column_stack([X, x]), y + slope * x, rng.random(n_rows) < 0.2
    expected = least_squares(X[~coded], y[~coded])
    X[coded, 2] = 99_999
    model = fit(X, y)
    assert_allclose(model.coef_[2], expected[3], rtol=0.05, atol=0.3 / np.sqrt(n_rows))
    assert model.outlier_mask_[coded].all()


@pytest.mark.parametrize("n_rows", [200, 20_000])
@pytest.mark.parametrize("seed", range(4))
def test_a_far_group_that_follows_the_model_is_used(n_rows, seed):
    X, y = line(n_rows, seed=seed)
    far = np.arange(n_rows) % 5 < 2
    X[far, 0] += 1e4
    y[far] += 2e4
    model = fit(X, y)
    assert model.outlier_mask_.mean() < 0.02
    assert abs(model.coef_[0] - 2) < 1e-4


def test_incomplete_rows_are_left_out_and_counted():
    X, y = line(500)
    table = pd.DataFrame(X, columns=["u", "v"]).assign(kind=np.resize(["a", "b"], 500))
    expected = parameters(fit(table[5:], y[5:]))
    table.loc[0, "u"], table.loc[1, "v"], table.loc[2, "kind"] = np.nan, -np.inf, None
    y[3], y[4] = np.nan, np.inf
    with pytest.warns(qf.QuorumWarning, match="5 of 500 rows"):
        model = fit(table, y)
    assert_allclose(parameters(model), expected, atol=1e-7)
    assert (model.n_rows_, model.n_missing_, len(model.outlier_mask_)) == (495, 5, 500)
    assert not model.outlier_mask_[:5].any()
    assert np.isnan(model.predict(table)[:6]).tolist() == [True] * 3 + [False] * 3
    assert model.score(table, y) == pytest.approx(model.score(table[5:], y[5:]))


def test_shards_may_be_mostly_or_wholly_incomplete():
    X, y = line(100_000)
    shards = np.arange(100_000) // 20_000
    y[(np.arange(100_000) % 101 > 0) | (shards == 2)] = np.nan
    model = fit(X, y, shards)
    complete = ~np.isnan(y)
    assert_allclose(parameters(model), least_squares(X[complete], y[complete]), atol=0.02)
    assert model.shards_.rows[2] == 0


def test_a_first_level_without_complete_rows_is_no_baseline():
    X, y = line(900)
    kind = np.resize(["a", "b", "c"], 900)
    table = pd.DataFrame(X, columns=["u", "v"]).assign(kind=kind)
    model = fit(table, np.where(kind == "a", np.nan, y + 5 * (kind == "c")))
    coefficients = dict(zip(model.coef_names_, model.coef_, strict=True))
    assert coefficients["kind_c"] == pytest.approx(5, abs=0.3)
    assert model.intercept_ == pytest.approx(1, abs=0.2)
    assert_array_equal(np.isnan(model.predict(table)), kind == "a")


def test_many_levels_with_large_effects_and_outliers():
    X, y = line(60_000)
    rng = np.random.default_rng(4)
    level = (rng.random(60_000) ** 2 * 300).astype(int)
    clean = y + rng.normal(0, 30, 300)[level]
    table = pd.DataFrame(X, columns=["u", "v"]).assign(level=pd.Categorical(level))
    model = fit(table, clean + 50 * (rng.random(60_000) < 0.2))
    assert rms(model.predict(table) - clean) < 1.01


def test_dates_count_in_seconds():
    X, y = line(400, (1,))
    when = pd.date_range("2024-01-01", periods=400, freq="h")
    model = fit(pd.DataFrame({"x": X[:, 0], "when": when}), y + np.arange(400))
    assert model.coef_[1] * 3_600 == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.eye(4, 6), np.arange(4.0), r"7 coefficients.*n_samples=4.*alpha"),
        (pd.DataFrame({"x": []}), [], "empty"),
        (np.empty((0, 3)), np.empty(0), "empty"),
        (np.full((9, 1), np.nan), np.arange(9.0), "No row can be fitted"),
        (np.eye(9, 2), np.arange(8.0), "9 rows"),
    ],
)
def test_input_that_cannot_be_fitted_gets_a_clear_error(X, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(X, y)


@pytest.mark.parametrize(
    "setting",
    [{"alpha": -1}, {"max_outliers": 0.7}, {"n_shards": 0}, {"fusion": "mode"}, {"engine": "gpu"}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        fit(*line(30), **setting)


def test_a_ridge_on_exact_data_is_the_plain_ridge_and_flags_no_row():
    X = np.tile([[1.0, 3], [2, 1], [3, 3], [4, 1]], (4, 1))
    y, weights = 2.5 - X[:, 1] / 2, np.append(10, np.ones(15))
    model = qf.RobustRegression(alpha=1.0).fit(X, y, sample_weight=weights)
    expected = Ridge(alpha=1.0).fit(X, y, sample_weight=weights)
    assert_allclose(model.predict(X), expected.predict(X), atol=0.01)
    assert not model.outlier_mask_.any()


@pytest.mark.parametrize("weights", [None, np.arange(60) % 3 + 1])
def test_a_very_wide_table_is_refused_at_once(weights):
    X, y = line(60, np.ones(9_000))
    start = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"9,001 coefficients.*n_samples=60.*alpha"):
            qf.RobustRegression().fit(X, y, weights)
        assert tracemalloc.get_traced_memory()[1] < 10 * X.nbytes
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < 2


def test_as_many_rows_as_coefficients_are_enough_and_a_penalty_needs_fewer():
    X, y = line(6, np.ones(4))
    table = pd.DataFrame(X, columns=list("abcd")).assign(kind=list("uvuvuv"))
    for fit_intercept in (True, False):
        assert_allclose(fit(table, y, fit_intercept=fit_intercept).predict(table), y)
        with pytest.raises(ValueError, match="6 coefficients"):
            fit(table[:5], y[:5], fit_intercept=fit_intercept)
    X, y = line(20, np.ones(100))
    assert_allclose(fit(X, y, alpha=3, max_outliers=0).coef_, Ridge(3).fit(X, y).coef_, atol=1e-6)


@pytest.mark.parametrize("gaps", [np.arange(600) % 4 == 0, np.arange(600) < 60])
def test_losing_many_rows_or_a_whole_shard_to_gaps_points_to_the_cleaner(gaps):
    X, y = line(600)
    X[gaps, 0] = np.nan
    model = qf.RobustRegression().fit(X, y, shards=np.arange(600) // 60)
    assert any("CellCleaner" in note for note in model.notes_)
