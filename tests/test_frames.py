"""pandas, Polars and Arrow tables as input."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, get_scorer
from sklearn.pipeline import make_pipeline
from support import line, parameters

import quorumfit as qf
from quorumfit.data.encoding import encode


@pytest.fixture(scope="module")
def frame():
    X, y = line(300)
    y[::10] += 30
    kinds = pd.Categorical(np.resize(["pump", "fan", "valve"], 300))
    table = pd.DataFrame({"u": X[:, 0], "kind": kinds, "n": np.arange(300) % 7, "v": X[:, 1]})
    return table.assign(on=np.arange(300) % 4 == 0, y=y)


@pytest.mark.parametrize("columns", [slice(None), ["v", "u", "y"], ["n", "kind", "y"]])
def test_polars_and_arrow_give_the_fit_of_pandas(frame, columns):
    pl = pytest.importorskip("polars")
    frame = frame.loc[:, columns].assign(y=frame.y.mask(frame.index == 5))
    expected = qf.RobustRegression().fit(frame, "y")
    for table in (pl.from_pandas(frame), pa.Table.from_pandas(frame)):
        model = qf.RobustRegression().fit(table, "y")
        assert list(model.coef_names_) == list(expected.coef_names_)
        assert_allclose(parameters(model), parameters(expected))
        assert_allclose(model.predict(table), expected.predict(frame))


def test_a_polars_frame_needs_no_column_of_floats(frame):
    pl = pytest.importorskip("polars")
    X = frame[["n", "kind"]]
    model = qf.RobustRegression().fit(X, frame.y)
    assert_allclose(model.predict(pl.from_pandas(X)), model.predict(X))


@pytest.mark.skipif(pd.__version__.startswith("2."), reason="pandas 2 copies what it selects")
def test_numbers_beside_a_category_are_not_copied(frame):
    table = pd.DataFrame(frame[["u", "v"]].to_numpy(), columns=["u", "v"]).assign(kind=frame.kind)
    model = qf.RobustRegression().fit(table, frame.y)
    assert np.shares_memory(encode(model.schema_, table).numbers, table.u.to_numpy())


def test_a_declared_level_matters_only_if_it_occurs(frame):
    model = qf.RobustRegression().fit(frame, "y")
    wider = frame.assign(kind=frame.kind.cat.set_categories(["valve", "new", "pump", "fan"]))
    assert_allclose(model.predict(wider), model.predict(frame))
    wider.loc[3, "kind"] = "new"
    with pytest.warns(qf.QuorumWarning, match="never seen in the fit: 'new'"):
        model.predict(wider)


@pytest.mark.parametrize("named", [True, False])
def test_y_may_name_a_column_after_the_fit_as_it_may_in_it(frame, named):
    table = frame[["u", "y", "v"]]
    X = table[["u", "v"]] if named else table[["u", "v"]].to_numpy()
    for model, y in (
        (qf.RobustRegression(), table.y),
        (qf.RobustLogisticRegression(), table.y > 1),
    ):
        model.fit(X, y)
        for given in (table.assign(y=y), pa.Table.from_pandas(table.assign(y=y))):
            assert_array_equal(model.flag_outliers(given, "y"), model.flag_outliers(X, y))
            assert model.score(given, "y") == pytest.approx(model.score(X, y))
    with pytest.raises(ValueError, match="no column 'z'"):
        model.score(table, "z")
    with pytest.raises(ValueError, match="X has no names"):
        model.score(table.to_numpy(), "y")


@pytest.mark.parametrize("serials", [[45294.0, 45300.5], [45294, 45300], ["1/2/24", "3/2/24"]])
def test_a_spreadsheets_serial_numbers_do_not_pass_for_dates(frame, serials):
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=300)})
    model = qf.RobustRegression().fit(days, frame.y)
    assert_allclose(model.predict(days.astype(str)), model.predict(days))
    with pytest.raises(ValueError, match=r"'day' (holds dates, but also numbers|may have the day)"):
        model.predict(pd.DataFrame({"day": serials}))


@pytest.mark.parametrize("library", ["pandas", "polars", "parquet"])
def test_classes_are_sorted_whatever_their_declared_order(library, tmp_path):
    X, signal = line(1_000)
    X, y = pd.DataFrame(X, columns=["u", "v"]), pd.cut(signal, [-99, 1, 99], labels=["low", "high"])
    data = X, pd.Series(y)
    if library == "polars":
        pl = pytest.importorskip("polars")
        data = X, pl.Series(list(y), dtype=pl.Enum(["low", "high"]))
    if library == "parquet":
        X.assign(y=y).to_parquet(tmp_path / "t.parquet")
        data = tmp_path / "t.parquet", "y"
    for model in (qf.RobustLogisticRegression(), qf.DistributedRobust(LogisticRegression())):
        assert list(model.fit(*data).classes_) == ["high", "low"]
        assert get_scorer("roc_auc")(model, X, y) > 0.9
        assert np.mean(model.predict(X) == y) == model.score(*data) > 0.8


def test_a_few_words_among_numbers_are_missing_cells(frame):
    typed = frame.astype({"u": str, "y": object})
    typed.loc[[3, 8], "u"], typed.loc[5, "y"] = "err", "lost"
    expected = qf.RobustRegression().fit(frame.drop(index=[3, 5, 8]), "y")
    with pytest.warns(qf.QuorumWarning) as told:
        model = qf.RobustRegression().fit(typed, "y")
    assert "2 other cells count as missing: 'err' (row 3)" in str(told[0].message)
    assert "'lost' (row 5)" in str(told[1].message)
    assert model.n_missing_ == 3
    assert_allclose(parameters(model), parameters(expected), atol=1e-6)
    with pytest.warns(qf.QuorumWarning, match="'err'"):
        assert np.flatnonzero(np.isnan(model.predict(typed))).tolist() == [3, 8]
    typed.loc[:99, "u"] = "err"
    with pytest.raises(ValueError, match="'u' should hold numbers, but 100 of its 300"):
        qf.RobustRegression().fit(typed, "y")


@pytest.mark.parametrize(("word", "every"), [("3+", 4), ("3+", 100), ("many", 4)])
def test_a_few_numbers_and_a_word_that_is_meant_are_levels(frame, word, every):
    children = np.where(frame.index % every == 0, word, (frame.index % 3).astype(str))
    model = qf.RobustRegression().fit(frame[["u"]].assign(children=children), frame.y)
    assert model.schema_.categories[0].levels == ("0", "1", "2", word)
    assert model.n_missing_ == 0


def test_arrow_backed_columns_and_text_give_the_fit_of_numpy_ones(frame):
    days = pd.to_timedelta(np.arange(300) * 7 % 300, "D")
    plain = frame.assign(
        took=pd.to_timedelta(np.arange(300) % 17, "min").where(frame.index != 9),
        day=pd.Timestamp("2024-01-01") + days,
        at=pd.Timestamp("2024-01-01", tz="Asia/Tokyo") + pd.to_timedelta(frame.index**2, "s"),
    )
    expected = qf.RobustRegression().fit(plain, "y")
    backed = pa.table(plain).to_pandas(types_mapper=pd.ArrowDtype)
    for table in (
        backed,
        backed.astype({"day": "date32[pyarrow]", "n": pd.ArrowDtype(pa.decimal128(22, 2))}),
        plain.astype(object),
        plain.astype({"day": str, "at": str, "on": str, "n": str}),
    ):
        model = qf.RobustRegression().fit(table, "y")
        assert model.schema_ == expected.schema_
        assert_allclose(model.predict(table), expected.predict(plain), atol=1e-6)


@pytest.mark.parametrize(
    "labels",
    [["u", 7], [2020, 2021], [0, 1], [1, 0], pd.MultiIndex.from_tuples([("u", 1), ("u", 2)])],
    ids=str,
)
def test_columns_are_matched_by_their_labels_of_any_type(labels):
    X, y = line(100)
    table = pd.DataFrame(X, columns=labels)
    model = qf.RobustRegression().fit(table, y)
    assert_allclose(model.predict(table.iloc[:, ::-1]), model.intercept_ + X @ model.coef_)
    assert_allclose(
        model.predict(table.sort_index(axis=1, key=lambda c: c.map(str))), model.predict(X)
    )


def test_masked_targets_and_weights_are_missing():
    X, y = line(200)
    mask = np.arange(200) < 40
    for model, targets in ((qf.RobustRegression(), y), (qf.RobustLogisticRegression(), y > 1)):
        expected = model.fit(X[40:], targets[40:]).coef_
        hidden = np.ma.array(targets, mask=mask)
        for given in ((hidden,), (targets, np.ma.array(np.ones(200), mask=mask))):
            assert model.fit(X, *given).n_missing_ == 40
            assert_allclose(model.coef_, expected, atol=1e-4)


def test_a_lazy_polars_frame_is_collected(frame):
    pl = pytest.importorskip("polars")
    lazy, expected = pl.from_pandas(frame).lazy(), qf.RobustRegression().fit(frame, "y")
    assert_allclose(qf.RobustRegression().fit(lazy, "y").predict(lazy), expected.predict(frame))


def test_a_column_of_lists_is_named(frame):
    table = pa.table(frame).append_column("tags", pa.array([[1, 2]] * 300))
    for given in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        with pytest.raises(ValueError, match="'tags' holds lists or records"):
            qf.RobustRegression().fit(given, "y")


@pytest.mark.parametrize("classes", [["no", "yes", "maybe"], [3, 7, 5]])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_learners_score_takes_an_unseen_class_and_a_weight_column(
    frame, tmp_path, classes, in_file
):
    table = frame[["u", "v"]].assign(y=np.take(classes, frame.u > 0), w=1.0 + frame.n)
    model = qf.DistributedRobust(LogisticRegression()).fit(table[["u", "v"]], table.y)
    table.loc[:29, "y"] = classes[2]
    table.to_csv(tmp_path / "t.csv", index=False)
    expected = accuracy_score(table.y, model.predict(table), sample_weight=table.w)
    for weights in ("w", table.w):
        score = model.score(tmp_path / "t.csv" if in_file else table, "y", weights)
        assert score == pytest.approx(expected)


def test_a_learner_that_transforms_can_give_a_dataframe(frame):
    X = frame[["u", "v", "y"]].set_axis(frame.index + 5)
    model = qf.DistributedRobust(PCA(2))
    scores = make_pipeline(clone(model)).set_output(transform="pandas").fit_transform(X)
    assert (list(scores.columns), list(scores.index)) == (["pca0", "pca1"], list(X.index))
    assert_allclose(scores, model.fit_transform(X))
    assert not hasattr(qf.DistributedRobust(LogisticRegression()), "transform")
