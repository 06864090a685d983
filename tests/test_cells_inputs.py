"""`CellCleaner` as a scikit-learn transformer, on every kind of input, and saved."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.utils.estimator_checks import parametrize_with_checks

import quorumfit as qf

NUMBERS = ["count", "size", "single", "nullable"]


@parametrize_with_checks([qf.CellCleaner()])
def test_it_follows_the_conventions_of_scikit_learn(estimator, check):
    check(estimator)


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(600, 1)) + rng.normal(0, 0.2, (600, 4))
    columns = {
        "name": [f"row {i}" for i in range(600)],
        "count": (100 + 10 * z[:, 0]).round().astype(np.int16),
        "size": z[:, 1],
        "day": pd.date_range("2024-01-01", periods=600),
        "single": z[:, 2].astype(np.float32),
        "is_new": z[:, 0] > 0,
        "nullable": pd.array((50 + 9 * z[:, 3]).round(), "Int64"),
        "serial": 2**62 + 2**12 * np.arange(600) + 1,
        "site": pd.Categorical(list("abc") * 200),
    }
    table = pd.DataFrame(columns).set_axis(np.arange(600)[::-1] // 2)
    for row, name, value in ((3, "count", 9999), (4, "size", np.nan), (5, "single", -999)):
        table.iloc[row, table.columns.get_loc(name)] = value
    table.iloc[6, [0, 6]] = None
    return table


def changes(before, after):
    differs = (before != after).fillna(True) & ~(before.isna() & after.isna())
    return [(row, before.columns[at]) for row, at in np.argwhere(differs.to_numpy(bool)).tolist()]


CHANGES = [(3, "count"), (4, "size"), (5, "single"), (6, "nullable")]


@pytest.mark.parametrize("shards", [None, "site"])
def test_a_frame_keeps_its_labels_its_types_and_its_other_cells(table, shards):
    given, cleaner = table.copy(), qf.CellCleaner()
    cleaned = cleaner.fit_transform(given, shards=shards)
    assert_frame_equal(given, table)
    assert cleaned.dtypes.equals(table.dtypes)
    assert changes(table, cleaned) == CHANGES
    assert cleaned["count"].iloc[3] == pytest.approx(100 + 10 * table["size"].iloc[3], abs=6)
    flags, scores = cleaner.flag_cells(table), cleaner.cell_scores(table)
    assert changes(flags, flags & False) == [(3, "count"), (5, "single")]
    assert flags.index.equals(table.index)
    assert scores.columns.equals(table.columns)
    assert scores[["name", "day", "is_new", "site"]].isna().all(axis=None)
    assert cleaner.get_feature_names_out().tolist() == table.columns.tolist()


def test_columns_are_matched_by_name_and_never_misnamed(table):
    cleaner = qf.CellCleaner().set_output(transform="pandas").fit(table)
    turned = table[table.columns[::-1]]
    assert_frame_equal(cleaner.transform(turned), cleaner.transform(table))
    assert_frame_equal(cleaner.flag_cells(turned), cleaner.flag_cells(table)[turned.columns])
    for given, message in (
        (table.assign(more=1), r"not fitted on: \['more'\]"),
        (table.drop(columns="size"), r"lacks columns .* \['size'\]"),
        (table.drop(columns="day"), r"lacks columns .* \['day'\]"),
        (np.ones((3, 9)), "must name its columns"),
    ):
        with pytest.raises(ValueError, match=message):
            cleaner.transform(given)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_names_an_arrays_columns(table, library):
    X = table[NUMBERS].to_numpy(float, na_value=np.nan)
    cleaned = qf.CellCleaner().set_output(transform=library).fit_transform(X)
    assert list(cleaned.columns) == ["x0", "x1", "x2", "x3"]
    assert_array_equal(cleaned, qf.CellCleaner().fit_transform(X))


def test_labels_that_are_no_names_are_kept(table):
    for given in (table.set_axis(range(9), axis=1), table[NUMBERS].set_axis(range(4), axis=1)):
        assert [row for row, _ in changes(given, qf.CellCleaner().fit_transform(given))] == [
            3,
            4,
            5,
            6,
        ]


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_other_libraries_get_their_own_frames_back(table, convert):
    table = table.reset_index(drop=True)
    given, cleaner = convert(table), qf.CellCleaner()
    cleaned = cleaner.fit_transform(given)
    assert type(cleaned) is type(cleaner.flag_cells(given)) is type(given)
    assert cleaned.schema == given.schema
    assert changes(given.to_pandas(), cleaned.to_pandas()) == CHANGES


def test_numbers_that_are_stored_as_text_pass_through_with_a_note(table):
    table = table.assign(count=table["count"].astype(str))
    with pytest.warns(qf.QuorumWarning, match=r"\['count'\] hold numbers as text"):
        assert changes(table, qf.CellCleaner().fit_transform(table)) == CHANGES[1:]


def test_what_cannot_be_cleaned_is_refused(table):
    for given, message in (
        (table[["name", "day"]], "no column of numbers"),
        (np.full((9, 2), np.nan), "No cell holds a finite number"),
        (np.ones((9, 501)), "501 columns of numbers, and takes from 1 to 500"),
    ):
        with pytest.raises(ValueError, match=message):
            qf.CellCleaner().fit(given)


def test_dask_collections_give_what_memory_gives_and_stay_lazy(table):
    table = table.reset_index(drop=True)
    X = table[NUMBERS].to_numpy(float, na_value=np.nan)
    expected = qf.CellCleaner().fit(X, shards=np.arange(600) // 200)
    lazy = da.from_array(X, chunks=(200, 2))
    cleaner = qf.CellCleaner().fit(lazy)
    assert isinstance(cleaner.transform(lazy), da.Array)
    assert_allclose(cleaner.transform(lazy).compute(), expected.transform(X))
    assert_array_equal(cleaner.flag_cells(lazy).compute(), expected.flag_cells(X))
    frame = dd.from_pandas(table, npartitions=3)
    cleaned = cleaner.fit_transform(frame, shards="site")
    assert cleaned.dtypes.equals(frame.dtypes)
    assert changes(frame.compute(), cleaned.compute()) == CHANGES
    assert cleaner.flag_cells(frame).sum().sum().compute() == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_files_are_shards_and_come_back_as_one_frame(table, tmp_path, suffix):
    table = table.drop(columns="serial").reset_index(drop=True)
    for site, rows in table.groupby("site", observed=True):
        getattr(rows, f"to_{suffix}")(tmp_path / f"{site}.{suffix}", index=False)
    cleaner = qf.CellCleaner().fit(tmp_path)
    expected = (
        qf.CellCleaner().fit_transform(table, shards="site").sort_values("site", kind="stable")
    )
    cleaned = cleaner.transform(tmp_path)
    assert cleaned.columns.equals(table.columns)
    assert cleaned.name.tolist()[200:] == expected.name.tolist()[200:]
    assert_allclose(cleaned[NUMBERS], expected[NUMBERS].astype(float), atol=1e-5)
    assert cleaner.flag_cells(tmp_path).loc[(f"a.{suffix}", 2), "count"]
    assert cleaner.flagged_cells_.sum(axis=1).tolist() == [1, 0, 1]


def test_a_saved_cleaner_gives_the_same_cells_and_findings(table, tmp_path):
    table.loc[(table.site == "b").to_numpy(), "count"] = 0
    cleaner = qf.CellCleaner().fit(table, shards="site")
    qf.save(cleaner, tmp_path / "cleaner.qf")
    for copy in (qf.load(tmp_path / "cleaner.qf"), pickle.loads(pickle.dumps(cleaner))):
        assert_frame_equal(copy.transform(table), cleaner.transform(table), check_exact=True)
        assert_frame_equal(copy.cell_scores(table), cleaner.cell_scores(table), check_exact=True)
        assert copy.wrong_columns_.shard.tolist() == ["b"]
        assert repr(copy.summary()) == repr(cleaner.summary())
        assert_array_equal(copy.get_feature_names_out(), table.columns)
