"""Covariances, Wald tests and the kinds of weight, against their textbook formulas."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import quorumfit as qf


def table(n_rows=4_000, seed=0, effect=0.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"u": rng.normal(50, 3, n_rows), "kind": rng.choice(list("pqrs"), n_rows)})
    X["v"] = rng.normal(size=n_rows)
    return X, 0.3 * (X.u - 50) + effect * (X.kind == "r") + rng.normal(size=n_rows), rng


def sandwich(X, y, weights=1.0):
    """Return weighted least squares, and its covariance HC1."""
    levels = pd.get_dummies(X.kind, drop_first=True)
    Z = np.column_stack([np.ones(len(y)), X.u, levels, X.v]).astype(float)
    inverse, y = np.linalg.inv(Z.T * weights @ Z), y.to_numpy()
    theta = inverse @ (Z.T * weights @ y)
    steps = Z * (weights * (y - Z @ theta))[:, None] @ inverse
    return theta, steps.T @ steps * len(y) / (len(y) - len(theta))


def test_the_covariance_is_the_sandwich_and_the_test_is_walds():
    X, y, _ = table(effect=0.1)
    theta, covariance = sandwich(X, y)
    statistic = theta[2:5] @ np.linalg.solve(covariance[2:5, 2:5], theta[2:5]) / 3

    model = qf.RobustRegression().fit(X, y)

    assert model.cov_params().index.tolist() == [
        "(intercept)",
        "u",
        "kind_q",
        "kind_r",
        "kind_s",
        "v",
    ]
    errors = np.sqrt(covariance.diagonal())
    assert_allclose(
        model.cov_params() / np.outer(errors, errors),
        covariance / np.outer(errors, errors),
        atol=0.003,
    )
    test = model.wald_test("kind")
    assert test[:3] == pytest.approx((statistic, 3, 3_994), rel=0.003)
    assert test.p_value == pytest.approx(stats.f.sf(*test[:3]))
    assert tuple(model.summary().tests.loc["kind"]) == pytest.approx(test)
    assert "Test of kind" in repr(model.summary())


def test_a_hypothesis_can_be_given_in_several_ways():
    model = qf.RobustRegression().fit(*table(effect=0.1)[:2])
    whole = model.wald_test(["kind", "v"])

    assert model.wald_test(["kind_q", "kind_r", "kind_s", "v", "v"]) == pytest.approx(whole)
    assert model.wald_test(np.eye(6)[2:]) == pytest.approx(whole)
    assert model.wald_test(np.eye(5)[[1, 2, 3, 4, 4]]) == pytest.approx(whole)
    assert model.wald_test({"kind_q": 1, "kind_r": -1}) == model.wald_test([0, 0, 1, -1, 0, 0])
    assert model.wald_test("u").p_value == pytest.approx(model.summary().table.p_value["u"])
    assert model.wald_test("u", value=model.conf_int().upper["u"]).p_value == pytest.approx(0.05)
    with pytest.raises(ValueError, match=r"no term or coefficient 'knd'.*'kind'"):
        model.wald_test("knd")
    with pytest.raises(ValueError, match="shape"):
        model.wald_test([1, 0])


@pytest.mark.parametrize("kind", ["regression", "counts", "classes", "clustered"])
def test_p_values_are_uniform_under_the_null_despite_outliers(kind):
    p_values = []
    for seed in range(120):
        X, y, rng = table(500, seed)
        bad, shards = rng.random(500) < 0.1, None
        model = qf.RobustRegression()
        if kind == "counts":
            model, y = qf.RobustGLM(), pd.Series(rng.poisson(np.exp(1 + y / 2)))
        if kind == "clustered":
            shards = np.arange(500) % 8
        if kind == "classes":
            model, y = qf.RobustLogisticRegression(0.0), np.digitize(y, [-0.5, 0.5])
            X.loc[bad, "u"] = 9_999
        else:
            y[bad] += 1_000
        test = model.fit(X, y, shards=shards).wald_test("kind", clustered=kind == "clustered")
        p_values.append(test.p_value)

    assert test.df == (6 if kind == "classes" else 3)
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_a_test_across_classes_survives_saving_and_one_across_tags_is_refused(tmp_path):
    X, y, _ = table(effect=0.2)
    model = qf.RobustLogisticRegression().fit(X, np.digitize(y, [-0.5, 0.5]))
    qf.save(model, tmp_path / "model.qf")
    tags = qf.RobustLogisticRegression().fit(X, pd.DataFrame({"a": y > 0, "b": y > 1}))

    assert qf.load(tmp_path / "model.qf").wald_test("kind") == model.wald_test("kind")
    assert_allclose(np.sqrt(np.diag(model.cov_params())), model.summary().table.stderr)
    assert tags.summary().tests.index.tolist() == ["a: kind", "b: kind"]
    with pytest.raises(ValueError, match="one class or tag at a time"):
        tags.wald_test("kind")


@pytest.mark.parametrize("unit", [1e-20, 1, 1e4])
@pytest.mark.parametrize("kind", ["survey", "precision"])
def test_errors_under_weights_that_are_no_copies_are_those_of_weighted_least_squares(kind, unit):
    X, y, rng = table()
    weights = rng.lognormal(3, 1, len(y))
    if kind == "precision":
        y += rng.normal(size=len(y)) * 100 / np.sqrt(weights)
    theta, covariance = sandwich(X, y, weights)

    model = qf.RobustRegression(weight_kind=kind).fit(X, y, sample_weight=weights * unit)

    assert_allclose(model.coef_, theta[1:], atol=1e-8)
    assert_allclose(model.summary().table.stderr, np.sqrt(covariance.diagonal()), rtol=0.01)


def test_a_row_is_judged_by_its_own_precision(tmp_path):
    X, _, rng = table()
    precisions = 10 ** rng.uniform(-2, 2, len(X))
    y = X.u + 2 * rng.normal(size=len(X)) / np.sqrt(precisions)
    bad = (precisions > 10) & (rng.random(len(X)) < 0.3)
    y[bad] += 15  # Less than the noise of the least precise rows.

    model = qf.RobustRegression(weight_kind="precision").fit(X, y, sample_weight=precisions)

    assert (model.outlier_mask_ == bad).all()
    assert model.scale_ == pytest.approx(2, abs=0.1)
    qf.save(model, tmp_path / "model.qf")
    assert (
        qf.load(tmp_path / "model.qf").flag_outliers(X, y, sample_weight=precisions) == bad
    ).all()


@pytest.mark.parametrize("model", [qf.RobustGLM, qf.RobustLogisticRegression])
def test_survey_weights_do_not_pass_for_more_rows(model):
    X, y, _ = table()
    y = (y > 0).astype(int)
    unweighted = model(alpha=0).fit(X, y)

    fits = [
        model(alpha=0, weight_kind=kind).fit(X, y, sample_weight=400)
        for kind in ("survey", "frequency")
    ]

    assert_allclose(fits[0].stderr_, unweighted.stderr_, rtol=0.005)
    assert_allclose(fits[1].stderr_, unweighted.stderr_ / 20, rtol=0.005)
