"""A level that the fit never saw gets its column's average effect."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import quorumfit as qf
from quorumfit.report import write_predictions

SHARES = {"a": 0.1, "b": 0.6, "c": 0.3}
NEW = pd.DataFrame({"x": 0.5, "kind": [*SHARES, "new", None]})


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    kind = rng.permutation(np.repeat(list(SHARES), [100, 600, 300]))
    x = rng.normal(size=1_000)
    return pd.DataFrame({"x": x, "kind": kind, "y": x + 5 * (kind == "c") + rng.normal(size=1_000)})


def assert_averaged(linear):
    assert_allclose(linear[3], [*SHARES.values()] @ linear[:3])
    assert np.isnan(linear[4]).all()


def test_each_model_averages_its_linear_predictor_and_names_the_level(table, tmp_path):
    X, y = table[["x", "kind"]], table.y
    for model, target, linear in (
        (qf.RobustRegression(), y, lambda m: m.predict(NEW)),
        (qf.RobustGLM("gamma"), np.exp(y / 4), lambda m: np.log(m.predict(NEW))),
        (qf.RobustLogisticRegression(), np.digitize(y, [0, 3]), lambda m: m.decision_function(NEW)),
    ):
        qf.save(model.fit(X, target), tmp_path / "model.qf")
        with pytest.warns(qf.QuorumWarning, match=r"'kind'.*never seen.*'new'.*average"):
            assert_averaged(linear(qf.load(tmp_path / "model.qf")))


def test_a_stream_counts_each_row_once(table):
    model = qf.RobustRegression()
    for start in range(0, 1_000, 20):
        model.partial_fit(table[start : start + 20], "y")
    assert_averaged(model.predict(NEW))


def test_a_model_without_counts_goes_by_the_information_of_its_levels(table, tmp_path):
    model = qf.RobustRegression(max_outliers=0).fit(table, "y")
    uncounted = tuple(replace(column, counts=()) for column in model.schema_.features)
    model.schema_ = replace(model.schema_, features=uncounted)
    qf.save(model, tmp_path / "model.qf")
    assert_averaged(qf.load(tmp_path / "model.qf").predict(NEW))


def test_its_interval_allows_for_the_differences_between_levels(table):
    model = qf.RobustRegression().fit(table, "y")
    widths = np.diff(model.predict_interval(NEW)).ravel()
    assert widths[3] / widths[1] == pytest.approx(np.sqrt(1 + 25 * 0.3 * 0.7), rel=0.1)
    assert np.isnan(model.outlier_scores(NEW, np.zeros(5))[3])


def test_predictions_from_files_mark_the_row(table, tmp_path):
    for at in range(2):
        table[at::2].to_csv(tmp_path / f"part{at}.csv", index=False)
    model = qf.RobustRegression().fit(tmp_path / "part*.csv", "y")
    NEW.to_csv(tmp_path / "new.csv", index=False)
    with pytest.warns(qf.QuorumWarning, match="'new'"):
        write_predictions(model, tmp_path / "out.csv", tmp_path / "new.csv")
    written = pd.read_csv(tmp_path / "out.csv")
    assert_averaged(written.prediction.to_numpy())
    assert written.suspect_column.fillna("").tolist() == ["", "", "", "kind", ""]


def test_a_fused_learner_gets_the_average_of_the_dummies(table):
    model = qf.DistributedRobust(LinearRegression()).fit(table, "y")
    with pytest.warns(qf.QuorumWarning, match="'new'"):
        assert_averaged(model.predict(NEW))
