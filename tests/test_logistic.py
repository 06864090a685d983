"""Classification with wrong labels and poisoned shards."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import parameters, rms

import quorumfit as qf
from quorumfit import datasets


@parametrize_with_checks([qf.RobustLogisticRegression()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def fit(X, y, shards=None, **settings):
    return qf.RobustLogisticRegression(**settings).fit(X, y, shards=shards)


def plain(X, y, C=1e6, **settings):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-10, **settings).fit(X, y)


def binary(n_rows, slopes=(2.0, -1.0), intercept=0.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, len(slopes)))
    return X, (intercept + X @ slopes + rng.logistic(size=n_rows) > 0).astype(int)


def three_classes(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X, truth = rng.standard_normal((n_rows, 2)), np.array([[3.0, 0], [-1, 2.5], [-2, -2.5]])
    return X, (X @ truth.T + rng.gumbel(size=(n_rows, 3))).argmax(axis=1), truth


@pytest.mark.parametrize(
    ("kind", "placement", "fraction", "limit"),
    [
        ("flip", "even", 0.0, 1.15),
        ("leverage", "even", 0.2, 1.5),
        ("flip", "whole", 0.4, 1.5),
        ("leverage", "whole", 0.4, 1.5),
        ("flip", "even", 0.2, 4),
        ("flip", "majority", 0.45, 2),
    ],
)
def test_error_is_near_the_oracles(kind, placement, fraction, limit):
    errors, oracle_errors = [], []
    for seed in range(3):
        case = datasets.classification(40_000, 15, 20, fraction, kind, placement, seed)
        truth, clean = np.append(0, case.truth), ~case.outlier
        model = fit(case.X, case.y, case.shard)
        errors.append(parameters(model) - truth)
        oracle_errors.append(parameters(plain(case.X[clean], case.y[clean])) - truth)
        assert model.n_rounds_ <= 10
        if placement == "whole":
            rejected = model.shards_.query("status == 'rejected'").index
            assert set(rejected) == set(case.shard[case.outlier])
    assert rms(errors) / rms(oracle_errors) <= limit


@pytest.mark.parametrize("slopes", [(0, 0), (0.3, 0.2), (1, 1), (4, -3)])
@pytest.mark.parametrize("n_rows", [300, 30_000])
def test_clean_labels_give_the_plain_fit_however_weak_the_signal(slopes, n_rows):
    X, y = binary(n_rows, slopes, 0.5)
    model = fit(X, y, alpha=1.0)
    assert_allclose(parameters(model), parameters(plain(X, y, C=1)), atol=2e-3)
    assert model.outlier_mask_.mean() < 0.004


def test_unequal_flip_rates_are_recovered_and_flagged():
    X, truth = binary(100_000, (4, -3))
    flipped = np.random.default_rng(1).random(len(X)) < np.where(truth, 0.25, 0.05)
    model = fit(X, truth ^ flipped)
    assert_allclose(model.label_noise_, [0.25, 0.05], atol=0.01)
    assert (np.abs(model.coef_ - [4, -3]) < 3 * model.stderr_).all()
    assert flipped[model.outlier_mask_].mean() > 0.8
    assert model.outlier_mask_[flipped].mean() > 0.7
    assert_array_equal(model.flag_outliers(X, truth ^ flipped), model.outlier_mask_)
    assert rms(model.predict_proba(X)[:, 1] - expit(X @ [4, -3])) < 0.01


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3.0}])
def test_several_classes_agree_with_the_multinomial_fit(class_weight):
    X, y, _ = three_classes(3_000)
    model = fit(X, y, alpha=2.0, class_weight=class_weight)
    expected = plain(X, y, C=0.5, class_weight=class_weight)
    assert_allclose(model.coef_, expected.coef_, atol=5e-3)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-3)


def test_several_classes_survive_random_labels_and_permuted_shards():
    X, y, truth = three_classes(60_000)
    rng, shards = np.random.default_rng(2), np.arange(60_000) // 6_000
    y = np.where(rng.random(60_000) < 0.2, rng.integers(3, size=60_000), y)
    y[shards < 3] = (y[shards < 3] + 1) % 3
    model = fit(X, np.array(["ant", "bee", "cat"])[y], shards)
    assert rms(model.predict_proba(X) - softmax(X @ truth.T, axis=1)) < 0.01
    assert model.shards_.status.tolist() == ["rejected"] * 3 + ["ok"] * 7
    assert model.predict([[5.0, 0], [np.nan, 0]])[0] == "ant"
    assert pd.isna(model.predict([[5.0, 0], [np.nan, 0]])[1])


@pytest.mark.parametrize("slopes", [(0.5, 0.3), (2, -1)])
def test_a_rare_class_is_not_discarded(slopes):
    X, y = binary(50_000, slopes, -4.7 if slopes[0] < 1 else -6.8)
    model = fit(X, y)
    assert 0.007 < y.mean() < 0.013
    assert_allclose(parameters(model), parameters(plain(X, y)), rtol=0.01)
    assert model.outlier_mask_[y == 1].mean() < 0.02


@pytest.mark.parametrize("intercept", [0, -3.5])
@pytest.mark.parametrize("slopes", [(0.3, 0.1), (3, -2)])
def test_shards_of_one_class_give_the_same_model_as_shuffled_ones(slopes, intercept):
    X, y = binary(30_000, slopes, intercept)
    order, shards = np.argsort(y), np.arange(30_000) // 500
    model = fit(X[order], y[order], shards)
    assert_allclose(parameters(model), parameters(fit(X, y, shards)), atol=2e-3)
    assert (model.shards_.status == "ok").all()


def ten_sites(variety, backdoor):
    """The first has a higher base rate. The last two may take an idle column into account."""
    X, _ = binary(60_000, (2, -1, 0))
    rng, shards = np.random.default_rng(3), np.arange(60_000) // 6_000
    rates = np.append(0.7, variety * np.array([-4, 4, -2, 2, 0, -3, 3, -1, 1]) / 4)
    logits = X @ [2, -1, 0] + rates[shards] + backdoor * X[:, 2] * (shards >= 8)
    return fit(X, logits + rng.logistic(size=60_000) > 0, shards)


def test_a_lone_base_rate_among_equal_sites_goes_and_so_does_a_backdoor():
    model = ten_sites(variety=0, backdoor=1.5)
    assert model.shards_.status.tolist() == ["rejected"] + ["ok"] * 7 + ["rejected"] * 2
    assert abs(model.coef_[0, 2]) < 0.04


def test_the_same_base_rate_stays_among_sites_that_vary():
    assert (ten_sites(variety=0.5, backdoor=0).shards_.status == "ok").all()


@pytest.mark.xfail(strict=True, reason="sites that vary in base rate raise the bar for slopes too")
def test_a_backdoor_goes_among_sites_that_vary():
    model = ten_sites(variety=0.5, backdoor=1.5)
    assert model.shards_.status.tolist() == ["ok"] * 8 + ["rejected"] * 2


@pytest.mark.parametrize("n_rows", [8, 20_000])
@pytest.mark.parametrize("alpha", ["auto", 0])
def test_separable_classes_give_finite_coefficients(n_rows, alpha):
    X, _ = binary(n_rows)
    model = fit(X, X[:, 0] > 0, alpha=alpha)
    assert np.isfinite(parameters(model)).all()
    assert model.score(X, X[:, 0] > 0) > 0.99


def test_the_default_penalty_is_free_of_units_and_a_missing_code_is_survived():
    X, y = binary(5_000)
    expected = fit(X, y).predict_proba(X)
    moved = X * [1e-9, 1e4] + [0, 1e9]
    assert_allclose(fit(moved, y).predict_proba(moved), expected, atol=1e-6)
    coded = X.copy()
    coded[::5, 0] = 99_999
    assert rms(fit(coded, y).predict_proba(X) - expected) < 0.01


def test_text_features_agree_with_dummies():
    X, y = binary(4_000)
    table = pd.DataFrame({"u": X[:, 0], "kind": np.where(X[:, 1] > 0.5, "b", "a")})
    expected = plain(pd.get_dummies(table, drop_first=True), y, C=1)
    assert_allclose(parameters(fit(table, y, alpha=1)), parameters(expected), atol=1e-3)


def test_standard_errors_are_those_of_the_information():
    X, y = binary(20_000)
    model, design = fit(X, y), np.column_stack([np.ones(20_000), X])
    variances = model.predict_proba(X).prod(axis=1)
    expected = np.sqrt(np.linalg.inv(design.T * variances @ design).diagonal())
    assert_allclose(model.summary().table.stderr, expected, rtol=0.03)
    limits = parameters(plain(X, y))[:, None] + np.outer(expected, [-1.645, 1.645])
    assert_allclose(model.conf_int(level=0.9), limits, atol=0.004)


def test_files_give_the_same_model_as_arrays(tmp_path):
    case = datasets.classification(8_000, 3, 5, 0.4, "flip", "whole")
    table = pd.DataFrame(case.X, columns=list("abc")).assign(label=np.array(["no", "yes"])[case.y])
    for shard, rows in table.groupby(case.shard):
        rows.to_parquet(tmp_path / f"{shard}.parquet")
    expected = fit(table, "label", case.shard)
    assert_allclose(parameters(fit(tmp_path, "label")), parameters(expected), atol=1e-8)


def test_image_tags_with_three_poisoned_shards(shared_data):
    scene = pd.read_parquet(shared_data / "scene.parquet")
    features = [name for name in scene if name.startswith("Att")]
    tags = [name for name in scene if name not in (*features, "split")]
    train, test = scene[scene.split == "train"], scene[scene.split == "test"]
    shards = np.random.default_rng(1).permutation(len(train)) % 8
    model = fit(train[features], train[tags].to_numpy(int) ^ (shards < 3)[:, None], shards)
    assert roc_auc_score(test[tags], model.predict_proba(test[features])) >= 0.90
    assert model.shards_.status.tolist() == ["rejected"] * 3 + ["ok"] * 5


def test_the_zero_income_row_does_not_decide_foodstamp(shared_data):
    table = pd.read_csv(shared_data / "classic" / "foodstamp.csv")
    references = json.loads((shared_data / "reference.json").read_text())["sets"]["foodstamp"]
    model = fit(table.assign(income=np.log1p(table.income)), "participation")
    expected = references["glmrob_hat"]["coefficients"][1:]
    assert (np.abs(model.coef_[0] - expected) < model.stderr_[0]).all()
    assert model.coef_[0, 2] < 3 * references["glmrob"]["coefficients"][3]
    assert model.outlier_mask_[4]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ones(300), "only one class"),
        (np.linspace(0, 1, 300), "continuous"),
        (np.arange(300), "limits are 100 classes"),
        (np.arange(600).reshape(300, 2) % 3, "tag of two values"),
    ],
)
def test_a_target_that_is_no_classes_gets_a_clear_error(y, message):
    with pytest.raises(ValueError, match=message):
        fit(binary(300)[0], y)


def test_correlated_columns_get_the_large_slopes_that_they_need():
    rng = np.random.default_rng(0)
    sources = rng.standard_normal((20_000, 30))
    X = sources + 10 * rng.standard_normal((20_000, 1))
    signal = 0.4 * sources @ np.resize([1, -1], 30)
    y = signal + rng.logistic(size=len(X)) > 0
    errors = [rms(one.decision_function(X) - signal) for one in (fit(X, y), plain(X, y))]
    assert errors[0] < 1.1 * errors[1]


def flipped(n_rows, seed):
    case = datasets.classification(n_rows, 3, 1, 0.1, "flip", seed=seed)
    case.X[::17] *= 9
    return case.X, case.y


seeds = st.integers(0, 10_000)


@given(seeds, st.sampled_from([60, 2_500]))
def test_the_order_of_rows_and_the_names_of_classes_do_not_matter(seed, n_rows):
    X, y = flipped(n_rows, seed)
    order = np.random.default_rng(seed).permutation(n_rows)
    assert_allclose(-parameters(fit(X[order], 1 - y[order])), parameters(fit(X, y)), atol=1e-6)


@given(seeds, arrays(float, 3, elements=st.floats(1e-6, 1e6)), st.floats(-1e3, 1e3))
def test_units_and_origins_change_no_chance(seed, units, origin):
    X, y = flipped(1_000, seed)
    moved = (X + origin) * units * [1, -1, 1]
    assert_allclose(fit(moved, y).predict_proba(moved), fit(X, y).predict_proba(X), atol=1e-6)


@given(seeds, st.sampled_from([60, 1_000]))
def test_a_weight_is_that_many_copies_of_a_row(seed, n_rows):
    X, y = flipped(n_rows, seed)
    weights = np.random.default_rng(seed).integers(0, 4, n_rows)
    weighted = qf.RobustLogisticRegression().fit(X, y, sample_weight=weights)
    repeated = fit(X.repeat(weights, 0), y.repeat(weights))
    assert_allclose(parameters(weighted), parameters(repeated), atol=1e-6)


@given(
    arrays(float, st.tuples(st.integers(4, 60), st.just(2)), elements=st.floats(-1e100, 1e100)),
    st.sampled_from([1, 3]),
    st.sampled_from([2, 3]),
)
def test_no_finite_input_gives_a_crash_or_a_nan(X, n_shards, n_classes):
    model = fit(X, np.arange(len(X)) % n_classes, n_shards=n_shards)
    assert np.isfinite(model.predict_proba(X)).all()


@pytest.mark.parametrize("n_classes", [2, 3])
def test_score_takes_a_weight_column_and_counts_an_unseen_class_as_a_miss(n_classes):
    X, y, _ = three_classes(600)
    table = pd.DataFrame(X, columns=["u", "v"])
    table = table.assign(kind=np.array(["ant", "bee", "cat"])[y % n_classes])
    model = fit(table, "kind")
    table = table.assign(w=np.arange(600.0) % 7)
    table.loc[:99, "kind"] = "dog"
    expected = accuracy_score(table.kind, model.predict(table), sample_weight=table.w)
    assert model.score(table, "kind", "w") == pytest.approx(expected)
