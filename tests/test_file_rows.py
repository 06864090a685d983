"""Every row of a file is fitted, or else is counted and named; every column has its true kind."""

import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from support import line

import quorumfit as qf
from quorumfit.cli import main
from quorumfit.data.readers import text as text_files
from quorumfit.report import write_flagged

N_ROWS = 1_200


@pytest.fixture
def table():
    X, y = line(N_ROWS)
    site = np.arange(N_ROWS) // 300
    return pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "site": site, "y": y + site / 100})


def fit(X, **roles):
    return qf.RobustRegression().fit(X, "y", **roles)


def write_sites(table, folder, suffix="csv"):
    for site, rows in table.groupby("site"):
        path, rows = folder / f"s{site}.{suffix}", rows.drop(columns="site")
        rows.to_csv(path, index=False) if suffix == "csv" else rows.to_parquet(path, index=False)
    return folder


def test_a_folder_is_read_whole_and_names_what_it_passes_over(table, tmp_path):
    folder, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    for place in (folder, elsewhere):
        place.mkdir()
    (folder / "c").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(folder)
    parts = [table[at::5].drop(columns="site").reset_index(drop=True) for at in range(5)]
    for rows, path in zip(parts, ("a.csv.zip", "b.csv.xz", "c/c.csv"), strict=False):
        rows.to_csv(folder / path, index=False)
    parts[3].to_json(folder / "d.jsonl", orient="records", lines=True, double_precision=15)
    parts[4].to_feather(folder / "e.feather")
    for name in ("more.txt", "_old.csv", "_SUCCESS", ".a.crc"):
        (folder / name).write_text("u,v,y\n")
    with pytest.warns(qf.QuorumWarning, match=r"Did not read _old\.csv, more\.txt\. "):
        model = fit(folder)
    assert (model.n_rows_, len(model.shards_)) == (N_ROWS, 5)
    with pytest.warns(qf.QuorumWarning, match="Did not read"):
        assert_allclose(model.predict(folder), model.predict(pd.concat(parts)))


def test_a_pattern_takes_no_marker_for_a_shard(table, tmp_path):
    write_sites(table, tmp_path)
    (tmp_path / "_SUCCESS").touch()
    for pattern in ("*", "**"):
        files = qf.Files(tmp_path / pattern)
        assert (files.labels, files.passed_over) == ([f"s{n}.csv" for n in range(4)], [])
    (tmp_path / "s0.csv").rename(tmp_path / "_s0.csv")
    assert qf.Files(tmp_path / "*.csv").passed_over == ["_s0.csv"]
    assert qf.Files(tmp_path / "_*.csv").labels == ["_s0.csv"]


@pytest.mark.parametrize("layout", ["one", "several", "by site", "parquet"])
def test_a_stray_word_costs_its_row_and_no_more(table, tmp_path, layout):
    typed = table.astype({"u": str})
    typed.loc[[5, 7, 400], "u"] = ["err", "err", "oops"]
    files, place = tmp_path, "line 7 of s0.csv"
    if layout == "parquet":
        place = "row 6 of s0.parquet"
    if layout in ("several", "parquet"):
        write_sites(typed, tmp_path, place.split(".")[1])
    elif layout == "one":
        typed.drop(columns="site").to_csv(tmp_path / "s0.csv", index=False)
    else:
        typed[:900].to_csv(tmp_path / "s0.csv", index=False)
        typed[900:].to_csv(tmp_path / "s1.csv", index=False)
        files = qf.Files(tmp_path, shard_by="site")
    model = fit(files)
    assert (model.n_rows_, model.n_missing_) == (N_ROWS - 3, 3)
    assert f"3 other cells count as missing: 'err' ({place}), 'oops'" in model.notes_[0]
    assert_allclose(model.coef_, fit(table.drop(index=[5, 7, 400], columns="site")).coef_, 0.01)
    with pytest.warns(qf.QuorumWarning, match="'err'|'oops'"):
        assert np.flatnonzero(np.isnan(model.predict(files))).tolist() == [5, 7, 400]


@pytest.mark.filterwarnings("always::quorumfit.QuorumWarning")
def test_each_command_tells_of_a_stray_word_once(table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table.assign(u=table.u.astype(str).mask(table.index == 5, "err")).to_csv("t.csv", index=False)
    for words in ("regress t.csv --target y --save m.qf --flagged f.csv", "predict m.qf t.csv"):
        monkeypatch.setattr(sys, "argv", ["quorumfit", *words.split()])
        with pytest.raises(SystemExit, match="0"):
            main()
        shown = "".join(capsys.readouterr())
        assert shown.count("Note: Column 'u' holds numbers") == shown.count("'err'") == 1


@pytest.mark.parametrize("several", [False, True])
def test_a_level_that_comes_late_among_numbers_is_a_level(table, tmp_path, monkeypatch, several):
    monkeypatch.setattr(text_files, "_HEAD_BYTES", 256)
    table["children"] = np.where(table.index >= 1_150, "3+", (table.index % 3).astype(str))
    write_sites(table if several else table.assign(site=0), tmp_path)
    model = fit(tmp_path)
    assert model.schema_.categories[0].levels == ("0", "1", "2", "3+")
    assert model.n_rows_ == N_ROWS
    assert_allclose(model.predict(tmp_path), model.predict(table))


@pytest.mark.parametrize("name", ["id", None, "__null_dask_index__"])
def test_a_stored_index_is_a_feature_only_on_request(table, tmp_path, name):
    rows = table.drop(columns="site").set_axis(pd.Index(table.index**2, name=name))
    rows.to_parquet(path := tmp_path / "t.parquet")
    model = fit(path)
    assert list(model.coef_names_) == ["u", "v"]
    assert any("['id']" in note for note in model.notes_) == (name == "id")
    if name == "id":
        assert list(fit(qf.Files(path, features=["u", "id"])).coef_names_) == ["u", "id"]


def test_the_names_of_hive_folders_are_columns(table, tmp_path):
    folder = tmp_path / "run=7"
    table["town"] = np.resize(["São Paulo", "a/b"], N_ROWS)
    table.to_parquet(folder, partition_cols=["site", "town"], index=False)
    model, expected = fit(folder), fit(table)
    assert model.schema_ == expected.schema_
    assert_allclose(model.coef_, expected.coef_, atol=0.01)
    grouped = fit(qf.Files(folder, features=["u", "town"], shard_by="site"))
    assert grouped.shards_.rows.to_dict() == dict.fromkeys(range(4), 300)
    one = next(folder.glob("site=2/town=a*/*"))
    assert_allclose(model.predict(one), model.predict(table.query("site == 2 and town == 'a/b'")))
    assert write_flagged(model, tmp_path / "out.csv", folder) == model.n_outliers_
    assert {"site", "town"} <= set(pd.read_csv(tmp_path / "out.csv"))


@pytest.mark.parametrize("several", [False, True])
def test_parquet_keeps_dates_as_text_the_level_na_and_the_order_of_levels(table, tmp_path, several):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(table.index * 7 % 354, "D")
    table["day"], table["region"] = days, np.resize(["NA", "EU", "APAC"], N_ROWS)
    table["dose"] = pd.Categorical.from_codes(table.index % 4 % 3, ["low", "mid", "high"])
    stored = table.assign(day=days.strftime("%Y-%m-%d"), site=table.site * several)
    model = fit(write_sites(stored, tmp_path, "parquet"))
    expected = fit(table.drop(columns="site"))
    assert model.schema_ == expected.schema_
    assert model.n_rows_ == N_ROWS
    assert_allclose(model.predict(tmp_path), expected.predict(table), atol=0.02)


def test_na_is_a_level_in_a_column_of_categories_or_shards(table, tmp_path):
    table["region"] = np.resize(["NA", "EU", "APAC"], N_ROWS)
    table["code"] = np.where(table.index < 10, "NA", (table.index % 20).astype(str))
    write_sites(table, tmp_path)
    model = fit(qf.Files(tmp_path, categorical=["region", "code"]))
    assert [c.levels for c in model.schema_.categories] == [("APAC", "EU", "NA"), (*range(20),)]
    assert model.n_missing_ == np.isnan(model.predict(tmp_path)).sum() == 10
    told = qf.Files(tmp_path, features=["u", "region"], categorical=["region"], missing=["NA"])
    assert fit(told).n_missing_ == N_ROWS / 3
    assert list(fit(tmp_path, shards="region").shards_.index) == ["APAC", "EU", "NA"]


@pytest.mark.parametrize("cell", [[1, 2], {"a": 1}])
def test_a_nested_column_is_named_and_can_be_left_out(table, tmp_path, cell):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table(table).append_column("extra", pa.array([cell] * N_ROWS)), path)
    with pytest.raises(ValueError, match=r"'extra' holds lists or records.*features="):
        fit(path)
    model = fit(qf.Files(path, features=["u", "v"]))
    assert write_flagged(model, tmp_path / "out.csv", path) == model.n_outliers_


@pytest.mark.parametrize("name", ["bad.csv", "bad.parquet", "bad.jsonl", "bad.xlsx", "gone.csv"])
def test_a_saved_model_holds_no_row_or_folder_of_a_failed_file(table, tmp_path, name):
    paths = [*write_sites(table, tmp_path).iterdir(), tmp_path / name]
    if name != "gone.csv":
        paths[-1].write_text("u,v,y\n1,2,3\n4,5,6\nJane Doe,12 High Street\n")
    model = fit(paths)
    assert name in model.shards_.reason[name]
    qf.save(model, tmp_path / "model.qf")
    loaded = qf.load(tmp_path / "model.qf")
    for secret in ("Jane", "Street", tmp_path.name):
        assert secret not in " ".join([*loaded.notes_, *loaded.shards_.reason])


def test_a_file_that_stores_dates_where_the_others_store_numbers_is_named(table, tmp_path):
    write_sites(table, tmp_path, "parquet")
    table[["u", "y"]].assign(v=pd.Timestamp("2024-01-01")).to_parquet(tmp_path / "odd.parquet")
    model = fit(tmp_path)
    assert "'v' should hold numbers" in model.shards_.reason["odd.parquet"]
    assert (model.n_rows_, model.n_missing_) == (N_ROWS, 0)
