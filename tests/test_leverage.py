"""Rows that lie far out in their features: bad ones must not count, and good ones must."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from support import least_squares, line, parameters, rms

import quorumfit as qf
from benchmarks.wide import cases

BUNCHES = [(0.02, 0.3), (0.15, 1.0), (0.3, 0.1)]


def hidden_bunch(n_rows, n_columns, share, spread, seed=0):
    """Return correlated columns in each of which a far bunch is ordinary, the signal, its rows."""
    rng = np.random.default_rng(seed)
    sources, members = rng.standard_normal((n_rows, n_columns)), rng.random(n_rows) < share
    along, across = np.linalg.qr(rng.standard_normal((n_columns, 2)))[0].T
    sources[members] = 2.5 * along + 12 * across + spread * sources[members]
    common = 30 * rng.standard_normal((n_rows, 1))
    X = np.column_stack([common, sources + common])
    return X, 2.5 * sources @ along, members, rng


def miss(coefficients, X, signal):
    return rms(coefficients[0] + X @ coefficients[1:] - signal)


@pytest.mark.parametrize(("share", "spread"), BUNCHES)
@pytest.mark.parametrize(("n_rows", "n_columns"), [(2_000, 3), (20_000, 30)])
def test_a_bunch_that_no_column_shows_cannot_bend_a_regression(n_rows, n_columns, share, spread):
    X, signal, bad, rng = hidden_bunch(n_rows, n_columns, share, spread)
    y = signal + rng.standard_normal(n_rows) - 10 * bad
    model = qf.RobustRegression().fit(X, y)
    oracle = miss(least_squares(X[~bad], y[~bad]), X[~bad], signal[~bad])
    assert miss(parameters(model), X[~bad], signal[~bad]) < 1.3 * oracle
    assert model.outlier_mask_[bad].all()


@pytest.mark.parametrize(("share", "spread"), BUNCHES)
@pytest.mark.parametrize("n_shards", [1, 20])
def test_a_wrongly_labelled_bunch_cannot_bend_a_classifier(n_shards, share, spread, tmp_path):
    X, signal, bad, rng = hidden_bunch(30_000, 10, share, spread)
    y = (signal + rng.logistic(size=len(X)) > 0) & ~bad
    model = qf.RobustLogisticRegression(n_shards=n_shards).fit(X, y)
    plain = LogisticRegression(C=1e6, solver="newton-cholesky").fit(X[~bad], y[~bad])
    errors = [miss(parameters(one), X[~bad], signal[~bad]) for one in (model, plain)]
    assert errors[0] < 1.5 * errors[1]
    assert model.outlier_mask_[bad].mean() > 0.98
    qf.save(model, tmp_path / "model.qf")
    assert_array_equal(qf.load(tmp_path / "model.qf").flag_outliers(X, y), model.outlier_mask_)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_one_slipped_cell_among_many_columns_cannot_flatten_the_slopes(fit_intercept):
    rng = np.random.default_rng(0)
    sources = rng.standard_normal((100_000, 80))
    X = 50 + sources + 2 * rng.standard_normal((len(sources), 1))
    slopes = np.resize([0.1, -0.1], 80)
    y, signal = X @ slopes + rng.standard_normal(len(X)), X @ slopes
    bad = np.arange(len(X)) % 10 == 0
    X[bad, rng.integers(80, size=bad.sum())] += 22
    model = qf.RobustRegression(fit_intercept).fit(X, y)
    oracle = miss(least_squares(X[~bad], y[~bad]), X[~bad], signal[~bad])
    assert miss(parameters(model), X[~bad], signal[~bad]) < 1.2 * oracle


def test_a_bunch_that_follows_the_model_counts():
    X, signal, _, rng = hidden_bunch(5_000, 5, 0.25, 1.0)
    y = signal + rng.standard_normal(len(X))
    expected = least_squares(X, y)
    model = qf.RobustRegression().fit(X, y)
    assert rms(model.predict(X) - expected[0] - X @ expected[1:]) < 0.01

    labels = (signal - 6.25 + rng.logistic(size=len(X))) > 0  # The classes mix in the bunch.
    plain = LogisticRegression(C=1e6, solver="newton-cholesky").fit(X, labels)
    classifier = qf.RobustLogisticRegression().fit(X, labels)
    assert rms(classifier.predict_proba(X) - plain.predict_proba(X)) < 0.005


def test_slipped_cells_do_not_pin_weak_slopes_to_zero():
    errors, oracle_errors = [], []
    for seed in range(3):
        slopes = np.resize([2, 0.015, -1, -0.02], 24)
        X, y = line(40_000, slopes, seed)
        rng = np.random.default_rng(seed)
        bad = np.flatnonzero(rng.random(len(y)) < 0.05)
        oracle_errors.append(least_squares(np.delete(X, bad, 0), np.delete(y, bad))[1:] - slopes)
        X[bad, rng.choice(24, len(bad), p=np.resize([3, 1], 24) / 48)] += 60
        X[bad] *= 1 + 0.01 * rng.standard_normal((len(bad), 1))
        errors.append(qf.RobustRegression().fit(X, y).coef_ - slopes)
    assert rms(errors) < 1.2 * rms(oracle_errors)


def far_site(n_rows, rng):
    """Return a table in which all rows of one rare site, and a few wild ones, are far out in u."""
    table = pd.DataFrame(rng.standard_normal((n_rows, 2)), columns=["u", "v"])
    table["site"] = rng.choice(["a", "b", "far"], n_rows, p=[0.5, 0.48, 0.02])
    is_far = (table.site == "far").to_numpy()
    table.loc[is_far, "u"] += 12
    return table, is_far


def test_a_level_whose_rows_share_a_shell_with_wild_ones_is_estimated():
    rng = np.random.default_rng(0)
    table, is_far = far_site(20_000, rng)
    y = table.u + table.v - 20 * is_far + rng.standard_normal(len(table))
    wild = ~is_far & (rng.random(len(table)) < 0.1)
    table.loc[wild, "u"] += 12
    y[wild] += rng.uniform(-15, 40, wild.sum())
    model = qf.RobustRegression().fit(table, y)
    assert_allclose(model.coef_, [1, 1, 0, -20], atol=0.3)
    assert model.stderr_[-1] < 0.2
    assert model.outlier_mask_[is_far].mean() < 0.02
    assert_array_equal(model.flag_outliers(table, y), model.outlier_mask_)


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_classifier_learns_a_level_whose_rows_are_all_far_out(one_hot):
    rng = np.random.default_rng(0)
    table, is_far = far_site(20_000, rng)
    y = table.u + table.v - 13 * is_far + rng.logistic(size=len(table)) > 0
    table = pd.get_dummies(table, drop_first=True) if one_hot else table
    model = qf.RobustLogisticRegression().fit(table, y)
    assert abs(model.predict_proba(table)[is_far, 1].mean() - y[is_far].mean()) < 0.05
    assert model.outlier_mask_[is_far].mean() < 0.05


def two_humps(rng, n_rows, share, gap):
    X = rng.standard_normal((n_rows, 2))
    X[:, 0] += gap * (rng.random(n_rows) < share)
    return (X - X.mean(axis=0)) / X.std(axis=0)


@pytest.mark.parametrize("seed", range(4))
def test_garbage_among_good_far_rows_cannot_flatten_a_regression_step_by_step(seed):
    rng = np.random.default_rng(seed)
    X = np.hstack([rng.lognormal(size=(6_000, 2)), rng.standard_normal((6_000, 2))])
    X, slopes = (X - X.mean(axis=0)) / X.std(axis=0), [0.3, -0.3, 0.3, -0.3]
    y = X @ slopes + rng.standard_normal(len(X))
    X[:1_500] = rng.uniform(-12, 12, (1_500, 4))
    assert_allclose(qf.RobustRegression().fit(X, y).coef_, slopes, atol=0.1)


@pytest.mark.parametrize("others", ["ones", "amounts"])
def test_wild_cells_do_not_set_the_scale_of_a_column_of_mostly_zeros(others):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((10_000, 2))
    X[:, 1] = (rng.random(len(X)) < 0.1) * (
        1 if others == "ones" else rng.lognormal(0, 0.5, len(X))
    )
    y = X @ [1, 3] + rng.standard_normal(len(X))
    X[:1_200, 1] += 10 ** rng.uniform(1, 2, 1_200)
    assert_allclose(qf.RobustRegression().fit(X, y).coef_, [1, 3], atol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_slipped_cells_cannot_hide_in_a_bunch_of_good_rows(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([two_humps(rng, 20_000, share=0.2, gap=10), rng.standard_normal(20_000)])
    y = X @ [0.5, 2, -2] + rng.logistic(size=len(X)) > 0
    X[np.arange(4_000), rng.integers(1, 3, 4_000)] += 10 ** rng.uniform(1.2, 2, 4_000)
    model = qf.RobustLogisticRegression().fit(X, y)
    assert_allclose(model.coef_[0], [0.5, 2, -2], atol=0.07)


def test_a_classifier_keeps_a_good_bunch_that_the_other_rows_cannot_foretell():
    gaps = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = two_humps(rng, 800, share=0.4, gap=16)
        y = X @ [-0.5, 1] + rng.logistic(size=len(X)) > 0
        ours, plain = qf.RobustLogisticRegression().fit(X, y), LogisticRegression().fit(X, y)
        gaps.append(ours.predict_proba(X) - plain.predict_proba(X))
    assert rms(np.array(gaps)) < 0.03


@pytest.mark.parametrize("seed", range(6))
def test_a_dummy_keeps_its_scale_when_garbage_leaves_it_just_short_of_a_tie(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((2_000, 12))
    X[:, 0] = np.arange(len(X)) % 100 < 34
    y = 3 * X.sum(axis=1) + rng.standard_normal(len(X))
    X[:500] = rng.uniform(-3, 3, (500, 12))
    X[:500, 0] = rng.uniform(-6, 6, 500)
    assert_allclose(qf.RobustRegression().fit(X, y).coef_, 3, atol=0.2)


@pytest.mark.xfail(
    strict=True, reason="wrong cells inside a column's own long tail are not told from real ones"
)
def test_wrong_cells_in_a_long_tail_do_not_pass_for_label_noise():
    errors = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = np.column_stack([rng.lognormal(size=(20_000, 2)) / 2, rng.standard_normal(20_000)])
        y = X @ [1.5, -0.3, 0.3] - 1 + rng.logistic(size=len(X)) > 0
        X[:2_000] = rng.uniform(-12, 12, (2_000, 3))
        errors.append(qf.RobustLogisticRegression().fit(X, y).coef_[0, 0] - 1.5)
    assert rms(np.array(errors)) < 0.15


def test_the_ones_of_an_even_dummy_are_no_bunch_though_garbage_breaks_the_tie():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X = np.column_stack([rng.standard_normal((600, 2)), np.arange(600) % 100 < 47])
        y = X @ [1.5, 1, -4] + rng.standard_normal(len(X))
        X[:100] = rng.uniform(-3, 3, (100, 3))
        assert_allclose(qf.RobustRegression().fit(X, y).coef_, [1.5, 1, -4], atol=0.5)


@pytest.mark.parametrize("n_shards", [8, 12])
def test_slipped_cells_that_only_their_distance_shows_stay_out_amid_wrong_labels(n_shards):
    case = cases.classification(cases.Shape(500_000, 20))
    shards = np.arange(len(case.y)) * n_shards // len(case.y)
    model = qf.RobustLogisticRegression().fit(case.X, case.y, shards=shards)
    errors = (model.coef_[0] - case.truth[1:]) * case.X[~case.outlier].std(axis=0)
    assert np.linalg.norm(errors) < 0.1


def test_a_rows_honest_cells_cannot_vouch_for_a_slipped_one_of_small_effect(monkeypatch):
    for seed in range(20):
        monkeypatch.setattr(cases, "SEED", seed)
        case = cases.regression(cases.Shape(200_000, 20))
        X, y = case.X[~case.outlier], case.y[~case.outlier]
        ours, oracle = qf.RobustRegression().fit(case.X, case.y).coef_, least_squares(X, y)[1:]
        errors = [np.std(X @ (one - case.truth[1:])) for one in (ours, oracle)]
        assert errors[0] < 1.25 * errors[1]
