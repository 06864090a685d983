"""Conventions, invariances and inference."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import least_squares, line, parameters

import quorumfit as qf
from quorumfit import datasets

seeds = st.integers(0, 10_000)


def expected_failures(estimator):
    reason = "Its 15 rows cannot determine 31 coefficients without a penalty."
    checks = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
    return {} if estimator.alpha else dict.fromkeys(checks, reason)


@parametrize_with_checks(
    [qf.RobustRegression(), qf.RobustRegression(alpha=1.0)],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def dirty(n_rows, seed):
    X, y = line(n_rows, seed=seed)
    y[::6] += 15
    return X, y


def test_works_in_a_pipeline_and_a_grid_search():
    X, y = dirty(600, 0)
    pipeline = make_pipeline(StandardScaler(), qf.RobustRegression())
    search = GridSearchCV(
        pipeline, {"robustregression__alpha": [0, 1e5]}, scoring="neg_median_absolute_error"
    )
    search.fit(X, y, robustregression__shards=np.arange(600) % 3)
    assert search.best_params_ == {"robustregression__alpha": 0}


def test_any_engine_and_number_of_threads_give_the_same_answer():
    case = datasets.regression(20_000, 5, 8, 0.3, "leverage")

    def fit(engine):
        return qf.RobustRegression(engine=engine).fit(case.X, case.y, shards=case.shard)

    expected = fit(1)
    with ThreadPoolExecutor(3) as threads, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for model in map(fit, (None, 5, threads, pool)):
            assert_allclose(parameters(model), parameters(expected), rtol=0, atol=1e-12)
            assert_array_equal(model.outlier_mask_, expected.outlier_mask_)


def test_any_container_and_memory_order_give_the_same_answer():
    X, y = dirty(12_000, 1)
    X = X.astype(np.float32).astype(float)
    expected = parameters(qf.RobustRegression().fit(X, y))
    strided = np.repeat(X, 2, axis=1)[:, ::2]
    for table in (np.asfortranarray(X), X.astype(np.float32), strided, pd.DataFrame(X), X.tolist()):
        assert_allclose(parameters(qf.RobustRegression().fit(table, y)), expected, atol=1e-9)


def test_text_columns_are_coded_like_dummies_without_the_first():
    X, y = dirty(900, 2)
    kind = np.resize(["b", "c", "a", "c", "a"], 900)
    table = pd.DataFrame({"u": X[:, 0], "kind": kind, "v": X[:, 1]})
    model = qf.RobustRegression().fit(table, y + 4 * (kind == "b"))
    dummies = pd.get_dummies(table, drop_first=True)[model.coef_names_]
    expected = qf.RobustRegression().fit(dummies, y + 4 * (kind == "b"))
    assert model.coef_names_.tolist() == ["u", "kind_b", "kind_c", "v"]
    assert_allclose(parameters(model), parameters(expected), atol=1e-6)
    assert_allclose(model.predict(table[["v", "kind", "u"]]), expected.predict(dummies), atol=1e-6)


def test_polars_categories_have_the_same_baseline_as_text():
    X, y = dirty(300, 6)
    table = pd.DataFrame({"u": X[:, 0], "kind": np.resize(["c", "a", "b"], 300)})
    polars = pl.from_pandas(table).with_columns(pl.col("kind").cast(pl.Categorical))
    model, expected = (qf.RobustRegression().fit(frame, y) for frame in (polars, table))
    assert model.coef_names_.tolist() == ["u", "kind_b", "kind_c"]
    assert_allclose(model.predict(polars), expected.predict(table))


def test_without_an_intercept_the_fit_passes_through_the_origin():
    X, y = dirty(5_000, 3)
    model = qf.RobustRegression(fit_intercept=False).fit(X + 4, y + 3)
    assert model.intercept_ == 0
    assert_allclose(model.coef_, [2, -1], atol=0.04)
    kinds = pd.DataFrame({"kind": np.resize(["a", "b"], 8)})
    model = qf.RobustRegression(fit_intercept=False).fit(kinds, np.resize([3.0, 5.0], 8))
    assert_allclose(model.coef_, [3, 5])


@pytest.mark.parametrize(("n_rows", "n_features", "alpha"), [(20_000, 3, 5e3), (15, 40, 2.0)])
def test_the_penalty_means_what_it_does_in_ridge(n_rows, n_features, alpha):
    X, y = line(n_rows, np.full(n_features, 0.3))
    X *= np.geomspace(0.5, 4, n_features)
    model = qf.RobustRegression(alpha=alpha).fit(X, y)
    assert_allclose(parameters(model), parameters(Ridge(alpha).fit(X, y)), atol=0.004)


def test_no_outliers_allowed_is_least_squares():
    X, y = dirty(20_000, 4)
    model = qf.RobustRegression(max_outliers=0).fit(X, y)
    assert_allclose(parameters(model), least_squares(X, y), atol=1e-9)


@given(seeds, st.sampled_from([40, 500]))
def test_a_weight_is_that_many_copies_of_a_row(seed, n_rows):
    X, y = dirty(n_rows, seed)
    weights = np.random.default_rng(seed).integers(0, 4, n_rows)
    weighted = qf.RobustRegression().fit(X, y, sample_weight=weights)
    repeated = qf.RobustRegression().fit(X.repeat(weights, 0), y.repeat(weights))
    assert_allclose(parameters(weighted), parameters(repeated), atol=1e-7)
    assert_allclose(weighted.stderr_, repeated.stderr_, rtol=1e-6)


def test_weights_that_add_up_to_one_still_count_every_row():
    X, y = dirty(300, 5)
    plain = qf.RobustRegression().fit(X, y)
    scaled = qf.RobustRegression().fit(X, y, sample_weight=np.full(300, 1 / 300))
    assert_allclose(parameters(scaled), parameters(plain), atol=1e-7)
    assert_allclose(scaled.stderr_, plain.stderr_, rtol=1e-6)


@given(seeds, st.sampled_from([30, 100, 4_000]))
def test_the_order_of_rows_does_not_matter(seed, n_rows):
    X, y = dirty(n_rows, seed)
    order = np.random.default_rng(seed).permutation(n_rows)
    model, shuffled = qf.RobustRegression().fit(X, y), qf.RobustRegression().fit(X[order], y[order])
    assert_allclose(parameters(shuffled), parameters(model), atol=1e-5)  # The stopping error.
    assert_array_equal(shuffled.outlier_mask_, model.outlier_mask_[order])


@given(seeds, arrays(float, 3, elements=st.floats(-100, 100)))
def test_adding_a_plane_to_the_response_adds_it_to_the_fit(seed, plane):
    X, y = dirty(300, seed)
    tilted = qf.RobustRegression().fit(X, y + plane[0] + X @ plane[1:])
    assert_allclose(
        parameters(tilted) - plane, parameters(qf.RobustRegression().fit(X, y)), atol=1e-6
    )


@given(
    arrays(float, st.tuples(st.integers(4, 30), st.just(3)), elements=st.floats(-1e100, 1e100)),
    st.sampled_from([1, 3]),
)
def test_no_finite_input_gives_a_crash_or_a_nan(cells, n_shards):
    model = qf.RobustRegression(n_shards=n_shards).fit(cells[:, 1:], cells[:, 0])
    assert not np.isnan([*parameters(model), model.scale_]).any()


@pytest.mark.parametrize("noise", ["equal", "unequal", "outliers"])
def test_confidence_intervals_cover_95_percent(noise):
    covered = []
    for seed in range(300):
        X, y = line(400, (0, 0, 0), seed)
        y = (y - 1) * (np.exp(0.5 * X[:, 0]) if noise == "unequal" else 1)
        y[:80] += 30 * (noise == "outliers")
        model = qf.RobustRegression().fit(X, y)
        errors = np.append(model.intercept_stderr_, model.stderr_)
        covered.append(np.abs(parameters(model)) <= 1.966 * errors)
    assert 0.93 <= np.mean(covered) <= 0.97


def test_prediction_intervals_cover_95_percent_even_far_from_the_data():
    covered = []
    for seed in range(200):
        model = qf.RobustRegression().fit(*line(150, seed=seed))
        X, y = line(100, seed=seed + 1_000)
        lower, upper = model.predict_interval(8 * X).T
        y += 7 * X @ [2, -1]
        covered.append((lower <= y) & (y <= upper))
    assert 0.93 <= np.mean(covered) <= 0.97


def test_clustered_errors_allow_for_sites_that_differ():
    X, y = line(8_000)
    sites = np.arange(8_000) // 200
    y += np.random.default_rng(1).normal(0, 0.5, 40)[sites]
    model = qf.RobustRegression().fit(X, y, shards=sites)
    site_means = (y - X @ [2, -1]).reshape(40, -1).mean(axis=1)
    clustered = model.summary(clustered=True).table.stderr
    assert clustered.iloc[0] == pytest.approx(site_means.std(ddof=1) / np.sqrt(40), rel=0.1)
    assert clustered.iloc[0] > 4 * model.intercept_stderr_


def test_a_level_of_one_row_is_as_uncertain_as_one_row():
    X, y = line(2_000)
    table = pd.DataFrame(X, columns=["u", "v"]).assign(kind=["z"] + ["a"] * 1_999)
    assert qf.RobustRegression().fit(table, y).stderr_[2] == pytest.approx(1, rel=0.15)


def test_the_summary_has_the_textbook_values_and_keeps_names_as_text():
    X, y = line(20_000, (2, 0))
    y[::5] += 50
    model = qf.RobustRegression().fit(pd.DataFrame(X, columns=["<script>", "idle"]), y)
    summary = model.summary()
    assert model.r_squared_ == pytest.approx(4 / 5, abs=0.015)
    assert_allclose(summary.table.stderr, 1 / np.sqrt(16_000), rtol=0.04)
    assert_allclose(np.diff(model.conf_int()).ravel(), 2 * 1.96 * summary.table.stderr, rtol=1e-3)
    assert summary.table.p_value["<script>"] < 1e-16 < 0.01 < summary.table.p_value["idle"]
    assert "<script>" in str(summary)
    assert "<script>" not in summary._repr_html_()


def test_score_takes_a_weight_column_and_leaves_incomplete_rows_out(tmp_path):
    X, y = line(300)
    model = qf.RobustRegression().fit(pd.DataFrame(X, columns=["u", "v"]), y)
    table = pd.DataFrame(X, columns=["u", "v"]).assign(y=y, w=np.arange(300.0) % 7)
    expected = r2_score(y[3:], model.predict(table[3:]), sample_weight=table.w[3:])
    table.loc[0, "u"] = table.loc[1, "y"] = table.loc[2, "w"] = np.nan
    table.to_csv(tmp_path / "rows.csv", index=False)
    assert model.score(table, table.y, table.w.to_numpy()) == pytest.approx(expected)
    assert model.score(table, "y", "w") == pytest.approx(expected)
    assert model.score(tmp_path / "rows.csv", "y", "w") == pytest.approx(expected)
    with pytest.raises(ValueError, match="No row can be scored"):
        model.score(table[:2], "y")
