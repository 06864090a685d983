"""`partial_fit` of classification."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from support import rms

import quorumfit as qf

SLOPES = np.array([[1.0, 0], [-1, 1], [0, -1]])


def draw(n_rows, n_classes):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 2))
    return X, (X @ SLOPES[:n_classes].T + rng.gumbel(size=(n_rows, n_classes))).argmax(axis=1)


def stream(X, y, size, **options):
    model = qf.RobustLogisticRegression()
    for start in range(0, len(y), size):
        model.partial_fit(X[start : start + size], y[start : start + size], **options)
    return model


@pytest.mark.parametrize("n_classes", [2, 3])
def test_it_agrees_with_one_fit_to_the_good_batches_though_bad_ones_come_first(n_classes):
    X, y = draw(12_000, n_classes)
    y[:3_000] = (y[:3_000] + 1) % n_classes
    model = stream(X, y, 1_000)
    assert model.shards_.status.tolist() == ["rejected"] * 3 + ["ok"] * 9
    plain = LogisticRegression(C=1e6).fit(X[3_000:], y[3_000:])
    assert rms(model.predict_proba(X) - plain.predict_proba(X)) < 0.005
    whole = qf.RobustLogisticRegression().fit(X[3_000:], y[3_000:])
    assert_allclose(model.conf_int(), whole.conf_int(), atol=0.03)


def test_a_class_that_comes_late_must_be_declared():
    X, y = draw(3_000, 3)
    order = np.argsort((y == 2) & (np.arange(3_000) < 1_000), kind="stable")
    X, y = X[order], np.array(["ant", "bee", "cat"])[y[order]]
    with pytest.raises(ValueError, match=r"\['cat'\].*classes="):
        stream(X, y, 500)
    model = stream(X, y, 500, classes=["cat", "bee", "ant"])
    assert model.classes_.tolist() == ["ant", "bee", "cat"]
    assert model.n_rows_ == 3_000
    assert model.score(X, y) > LogisticRegression().fit(X, y).score(X, y) - 0.02


def test_batches_of_one_class_are_held():
    X, y = draw(400, 2)
    model = qf.RobustLogisticRegression().partial_fit(X[y == 0], y[y == 0])
    with pytest.raises(NotFittedError):
        model.predict(X)
    model.partial_fit(X[y == 1], y[y == 1])
    assert_allclose(model.coef_, qf.RobustLogisticRegression().fit(X, y).coef_, atol=1e-3)


@pytest.mark.parametrize("gap", [np.nan, np.inf, "err"])
def test_a_batch_that_lacks_a_class_has_its_rows_counted_once(gap):
    X, y = draw(300, 2)
    table = pd.DataFrame(X, columns=["u", "v"]).astype(object).assign(kind=y)
    table.loc[0, "u"] = gap
    model = qf.RobustLogisticRegression().partial_fit(table, "kind", classes=[0, 1, 2])
    assert (model.n_rows_, model.n_missing_) == (299, 1)
    assert "of kind" in str(model.summary())


@pytest.mark.parametrize(
    "hide",
    [np.ma.array, lambda y, mask: pd.Series(y, dtype="Int64").mask(mask)],
    ids=["mask", "NA"],
)
def test_missing_labels_are_left_out(hide):
    X, y = draw(1_000, 2)
    hidden = np.arange(1_000) % 10 == 0
    model = stream(X, hide(y ^ hidden, mask=hidden), 500)
    assert (model.n_rows_, model.n_missing_) == (900, 100)
    assert_allclose(model.coef_, LogisticRegression().fit(X[~hidden], y[~hidden]).coef_, atol=0.05)
