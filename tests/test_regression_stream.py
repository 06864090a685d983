"""`partial_fit` of regression."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from support import error_ratio, least_squares, line, parameters, rms

import quorumfit as qf
from quorumfit import datasets


def stream(X, y, size, model=None, order=None):
    model = model or qf.RobustRegression()
    for batch in range(len(y) // size) if order is None else order:
        rows = slice(batch * size, (batch + 1) * size)
        model.partial_fit(X[rows], y[rows])
    return model


@pytest.mark.parametrize("kind", datasets.REGRESSION_OUTLIERS)
def test_wholly_bad_batches_do_not_poison_it_even_when_they_come_first(kind):
    case = datasets.regression(8_000, 8, 40, 0.3, kind, "whole")
    is_bad = case.outlier[::200]
    model = stream(case.X, case.y, 200, order=np.argsort(~is_bad, kind="stable"))
    assert error_ratio([case], lambda _: model) <= 1.5
    assert model.shards_.status.tolist() == ["rejected"] * 12 + ["ok"] * 28
    assert model.n_rows_ == 8_000


@pytest.mark.parametrize("seed", [100, 101])
def test_batches_of_one_far_cluster_do_not_capture_it(seed):
    case = datasets.regression(15_000, 20, 30, 0.3, "cluster", "whole", seed)
    model = stream(case.X, case.y, 500, order=np.argsort(~case.outlier[::500], kind="stable"))
    assert error_ratio([case], lambda _: model) <= 1.5


def test_it_agrees_with_one_fit_to_all_rows():
    X, y = line(20_000)
    y[::5] += 30
    X[:, 0] = 1e9 + np.sort(X[:, 0]) * 1e3
    streamed, whole = stream(X, y, 400), qf.RobustRegression().fit(X, y)
    assert_allclose(streamed.predict(X), whole.predict(X), atol=0.03)
    assert_allclose(streamed.stderr_, whole.stderr_, rtol=0.05)
    assert streamed.scale_ == pytest.approx(whole.scale_, rel=0.03)
    assert streamed.r_squared_ == pytest.approx(whole.r_squared_, abs=0.02)


def test_its_memory_is_bounded():
    X, y = line(12_000, np.ones(15))
    model = stream(X[:6_000], y[:6_000], 200)
    before = len(pickle.dumps(model))
    assert len(pickle.dumps(stream(X[6_000:], y[6_000:], 200, model))) < 1.05 * before


def test_single_rows_are_held_until_they_are_enough():
    X, y = line(100)
    model = stream(X[:2], y[:2], 1)
    with pytest.raises(NotFittedError):
        model.predict(X)
    stream(X[2:], y[2:], 1, model)
    assert model.n_rows_ == 100
    assert_allclose(parameters(model), least_squares(X, y), atol=0.15)


def test_it_goes_on_from_fit_and_learns_new_levels():
    X, y = line(3_000)
    kind = np.repeat(["m", "z", "m", "a", "m", "z"], 500)
    table = pd.DataFrame(X, columns=["u", "v"]).assign(kind=kind)
    y += 5 * (kind == "z") - 3 * (kind == "a")
    model = stream(
        table[1_000:], y[1_000:], 500, qf.RobustRegression().fit(table[:1_000], y[:1_000])
    )
    expected = qf.RobustRegression().fit(table, y)
    assert_allclose(model.predict(table), expected.predict(table), atol=0.02)


def test_the_penalty_counts_once_however_many_batches():
    X, y = line(8_000)
    streamed = stream(X, y, 2_000, qf.RobustRegression(alpha=200))
    assert_allclose(streamed.coef_, qf.RobustRegression(alpha=200).fit(X, y).coef_, atol=0.005)


def test_absurd_and_empty_batches_are_survived():
    X, y = line(2_000)
    expected = least_squares(X[600:], y[600:])
    X[:200] *= 1e250
    y[200:400] *= 1e250
    y[400:600] = np.nan
    model = stream(X, y, 200)
    assert_allclose(parameters(model), expected, atol=0.02)
    assert model.n_missing_ == 200


@pytest.mark.parametrize("size", [100, 2_500])
def test_a_stray_word_in_a_batch_is_counted_and_named(size):
    X, y = line(3 * size)
    table = pd.DataFrame(X, columns=["u", "v"]).assign(power=y).astype(object)
    table.loc[size + 5, "u"], table.loc[size + 6, "power"] = "err", "broken"
    model = qf.RobustRegression().partial_fit(table[:size], "power")
    with pytest.warns(qf.QuorumWarning, match="1 other cell counts as missing"):
        model.partial_fit(table[size : 2 * size], "power")
    model.partial_fit(table[2 * size :], "power")
    assert model.n_missing_ == 2
    assert model.notes_[:2] == [
        f"Batch 1: Column {name!r} holds numbers, so 1 other cell counts as missing: {place}."
        for name, place in [
            ("u", f"'err' (row {size + 5})"),
            ("power", f"'broken' (row {size + 6})"),
        ]
    ]


@pytest.mark.parametrize("size", [10, 200, 3_000])
def test_masked_cells_are_missing(size):
    X, y = line(3_000 if size > 10 else 200)
    hidden = np.arange(len(y)) % 10 == 0
    masked = np.ma.array(y + 2 * hidden, mask=hidden)
    model = stream(X, masked, size, qf.RobustRegression(max_outliers=0))
    assert model.n_missing_ == hidden.sum()
    assert_allclose(parameters(model), least_squares(X[~hidden], y[~hidden]), atol=1e-8)


@pytest.mark.parametrize("wrap", [np.array, pd.Series])
def test_the_caller_may_reuse_the_arrays_of_a_held_batch(wrap):
    X, y = line(100)
    model, rows, targets = qf.RobustRegression(max_outliers=0), np.empty((2, 2)), wrap([0.0, 0.0])
    for start in range(0, 100, 2):
        rows[:], targets[:] = X[start : start + 2], y[start : start + 2]
        model.partial_fit(rows, targets)
    assert_allclose(parameters(model), least_squares(X, y), atol=1e-8)


def test_its_memory_stays_small_as_hundreds_of_levels_arrive():
    X, y = line(9_000)
    shops = np.arange(9_000) // 15
    table = pd.DataFrame(X, columns=["u", "v"]).assign(shop=[f"s{shop}" for shop in shops])
    signal = 1 + X @ [2, -1] + np.sin(shops)
    model = stream(table, y + np.sin(shops), 300)
    assert len(model.coef_) == 2 + 599
    assert rms(model.predict(table) - signal) < 1.1 / np.sqrt(15)
    # The fit has a few dense matrices. One for each group of batches would be 24 times as many.
    assert len(pickle.dumps(model)) < 5 * 8 * 600**2
