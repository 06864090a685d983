"""`partial_fit` of regression."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from support import error_ratio, least_squares, line, parameters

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
