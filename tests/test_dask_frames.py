"""Dask DataFrames without a cluster: each row of X stays with its own y."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression
from support import line, parameters

import quorumfit as qf

dd = pytest.importorskip("dask.dataframe")

X, Y = line(2_000)
KEYS = np.random.default_rng(1).integers(0, 40, len(Y))
FRAME = pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "key": KEYS, "w": 1.0 + KEYS % 3, "y": Y})
COLUMNS = ["u", "v"]

REORDERINGS = {
    "set_index": lambda table: table.set_index("key"),
    "shuffle": lambda table: table.shuffle("key"),
    "merge": lambda table: table.merge(
        dd.from_pandas(pd.DataFrame({"key": range(40)}), npartitions=4), broadcast=False
    ),
}


@pytest.mark.parametrize("how", REORDERINGS)
def test_selections_from_one_shuffled_frame_stay_paired(how):
    table = REORDERINGS[how](dd.from_pandas(FRAME, npartitions=8))
    expected = qf.RobustRegression().fit(FRAME[COLUMNS], FRAME.y, FRAME.w)
    model = qf.RobustRegression().fit(table[COLUMNS], table.y, table.w)
    assert_allclose(parameters(model), parameters(expected), atol=0.01)
    assert model.score(table, "y") == pytest.approx(model.score(FRAME, "y"))
    learner = qf.DistributedRobust(LinearRegression()).fit(FRAME[COLUMNS], FRAME.y)
    assert learner.score(table, "y", "w") == pytest.approx(learner.score(FRAME, "y", "w"))


def test_arrays_that_were_shuffled_apart_are_refused():
    table = dd.from_pandas(FRAME, npartitions=4).shuffle("key")
    with pytest.raises(ValueError, match="X and y come from separate shuffles"):
        qf.RobustRegression().fit(table[COLUMNS].to_dask_array(), table.y.to_dask_array())


def test_each_file_of_read_parquet_is_a_shard_whatever_is_selected(tmp_path):
    dd.from_pandas(FRAME, npartitions=8).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    expected = qf.RobustRegression().fit(FRAME[COLUMNS], FRAME.y, shards=FRAME.index // 250)
    model = qf.RobustRegression().fit(table[COLUMNS], table.y)
    assert_allclose(parameters(model), parameters(expected), atol=1e-8)
    assert model.score(table, "y") == pytest.approx(expected.score(FRAME, "y"))
    assert list(qf.RobustRegression().fit(tmp_path, "y").coef_names_) == [*COLUMNS, "key", "w"]


def test_columns_are_read_as_they_are_in_memory():
    rows = FRAME[["u", "v", "y"]].astype({"u": str}).rename(columns={"v": 7})
    rows.loc[3, "u"] = "err"
    rows["children"] = np.where(KEYS < 9, "3+", (KEYS % 3).astype(str))
    rows["took"] = pd.to_timedelta(KEYS, "min").astype("duration[s][pyarrow]")
    rows["day"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(KEYS**2, "D")).astype(str)
    expected = qf.RobustRegression().fit(rows, "y")
    model = qf.RobustRegression().fit(dd.from_pandas(rows, npartitions=2), "y")
    assert (model.schema_, model.notes_) == (expected.schema_, expected.notes_)


def test_ordered_classes_are_sorted():
    rows = FRAME[COLUMNS].assign(y=pd.cut(Y, [-99, 1, 99], labels=["low", "high"]))
    model = qf.DistributedRobust(LogisticRegression()).fit(dd.from_pandas(rows, npartitions=2), "y")
    assert list(model.classes_) == ["high", "low"]
    assert np.mean(model.predict(rows) == rows.y) > 0.8
