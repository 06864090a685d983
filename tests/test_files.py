from collections import Counter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

import quorumfit as qf
from quorumfit.data import stash
from quorumfit.data.file_portion import FilePortion
from quorumfit.data.readers import columnar
from quorumfit.data.readers import text as text_files

N_FILES = 6


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(N_FILES), [1500, 3000, 2000, 4000, 2500, 2000])
    n = len(site)
    kind = np.where(site == 4, "rare", rng.choice(["pump", "fan"], n))
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, n), unit="s")
    table = pd.DataFrame({"a": rng.normal(size=n), "kind": kind, "when": when, "site": site})
    table["b"] = rng.normal(size=n)
    table["y"] = 2 * table.a - table.b + 3 * (kind == "pump") + rng.normal(size=n)
    table.loc[rng.random(n) < 0.1, "y"] += 30
    return table


def write(frame, folder, suffix=".csv"):
    for site, rows in frame.groupby("site"):
        rows = rows.drop(columns="site")
        path = folder / f"s{site}{suffix}"
        rows.to_csv(path, index=False) if suffix == ".csv" else rows.to_parquet(path)
    return folder


def assert_same_fit(model, expected):
    assert list(model.coef_names_) == list(expected.coef_names_)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-8, atol=1e-12)
    assert_allclose(model.intercept_, expected.intercept_, rtol=1e-8)
    assert (model.n_rows_, model.n_outliers_) == (expected.n_rows_, expected.n_outliers_)


@pytest.fixture(scope="module")
def expected(frame):
    return qf.RobustRegression().fit(frame, "y", shards="site")


@pytest.fixture
def reads(monkeypatch):
    """How often each file's rows are loaded."""
    counts, read = Counter(), FilePortion.read

    def counted(self, *arguments, **options):
        counts[self.key] += 1
        return read(self, *arguments, **options)

    monkeypatch.setattr(FilePortion, "read", counted)
    return counts


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(stash, "ROW_BYTES", 1000)
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 2**15)
    monkeypatch.setattr(columnar, "_PIECE_CELLS", 2**12)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_files_give_the_fit_of_the_same_shards_in_memory(frame, expected, tmp_path, suffix, reads):
    model = qf.RobustRegression().fit(write(frame, tmp_path, suffix), "y")
    assert_same_fit(model, expected)
    assert list(model.shards_.index) == [f"s{site}{suffix}" for site in range(N_FILES)]
    assert set(reads.values()) == {1}
    assert_allclose(model.predict(tmp_path), expected.predict(frame), atol=1e-7)


def test_folder_glob_and_list_name_the_same_files(tmp_path):
    folder = tmp_path / "data [new]"
    folder.mkdir()
    for name in ("b.csv", "a.CSV.gz", "_SUCCESS", ".a.csv", "~$a.xlsx", "notes.md"):
        (folder / name).touch()
    paths = [folder / "a.CSV.gz", folder / "b.csv"]
    for given in (folder, f"{tmp_path}/*/[ab].*", [*paths, str(paths[0])]):
        assert qf.Files(given).paths == paths
    with pytest.raises(ValueError, match="No file matches"):
        qf.Files(tmp_path / "*.parquet")


def test_columns_are_matched_by_name_across_formats(frame, expected, tmp_path):
    write(frame, tmp_path)
    rows = frame[frame.site == 1].drop(columns="site").iloc[:, ::-1].assign(remark="fine")
    rows.rename(columns=str.upper).to_csv(tmp_path / "s1.csv", sep=";", decimal=",")
    (tmp_path / "s2.csv").unlink()
    frame[frame.site == 2].drop(columns="site").to_parquet(tmp_path / "s2.parquet")
    with pytest.warns(qf.QuorumWarning, match="REMARK.*most files lack"):
        assert_same_fit(qf.RobustRegression().fit(tmp_path, "Y"), expected)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[: text.index(",", len(text) // 2 - 1)].rsplit(",", 1)[0], "cut short"),
        (lambda text: text.replace("a,kind", "z,kind", 1), "no column 'a'"),
        (lambda text: text + "broken,fan,2024-01-01,1,1\n" * 200, "'broken'"),
        (lambda text: text.replace(",fan,", ',"fan,', 1), "opens a quote"),
        (lambda text: "", "is empty"),
    ],
)
def test_a_bad_file_is_a_named_failed_shard(frame, tmp_path, damage, reason):
    path = write(frame, tmp_path) / "s0.csv"
    path.write_text(damage(path.read_text()))
    with pytest.warns(qf.QuorumWarning, match="s0.csv"):
        model = qf.RobustRegression().fit(qf.Files(tmp_path, features=["a", "b", "kind"]), "y")
    assert list(model.shards_.status) == ["failed"] + ["ok"] * 5
    assert reason in model.shards_.reason["s0.csv"]
    assert model.n_rows_ == (frame.site != 0).sum()


def test_an_ambiguous_file_stops_the_fit_rather_than_being_dropped(frame, tmp_path):
    (write(frame, tmp_path) / "t.csv").write_text("a,kind,when,b,y\n1,fan,01/02/2024,1,1\n")
    with pytest.raises(ValueError, match="date_order"):
        qf.RobustRegression().fit(tmp_path, "y")


def test_a_lone_file_gives_the_fit_of_its_dataframe_in_one_read(frame, expected, tmp_path, reads):
    frame.to_csv(tmp_path / "all.csv", index=False)
    model = qf.RobustRegression().fit(tmp_path / "all.csv", "y")
    in_memory = qf.RobustRegression().fit(frame, "y")
    assert_same_fit(model, in_memory)
    assert (model.outlier_mask_ == in_memory.outlier_mask_).all()
    assert list(reads.values()) == [1]
    grouped = qf.RobustRegression().fit(qf.Files(tmp_path / "all.csv", shard_by="site"), "y")
    assert_same_fit(grouped, expected)


@pytest.mark.usefixtures("no_room")
@pytest.mark.parametrize("name", ["all.csv", "all.parquet"])
def test_a_file_bigger_than_the_cache_is_split(frame, tmp_path, name, reads):
    path, rows = tmp_path / name, frame[["a", "b", "y"]]
    rows.to_csv(path) if name == "all.csv" else rows.to_parquet(path, row_group_size=1000)
    model = qf.RobustRegression(n_shards=5).fit(path, "y")
    sizes = model.shards_.rows
    assert list(sizes.index) == [f"{name}#{part}" for part in range(1, 6)]
    same_shards = np.repeat(np.arange(5), sizes)
    assert_same_fit(model, qf.RobustRegression().fit(rows, "y", shards=same_shards))
    # Text is parsed once. Of Parquet's rounds, one counts and three share a sample.
    assert max(reads.values()) == (1 if name == "all.csv" else model.n_rounds_ - 3)


@pytest.mark.parametrize("cached", [True, False])
def test_shard_by_gathers_groups_from_all_files(frame, expected, tmp_path, cached, request, reads):
    if not cached:
        request.getfixturevalue("no_room")
    mixed = frame.iloc[np.argsort(frame.groupby("site").cumcount(), kind="stable")]
    for part in range(3):
        mixed[5000 * part : 5000 * (part + 1)].to_parquet(tmp_path / f"{part}.parquet")
    (tmp_path / "torn.parquet").write_bytes(b"PAR1")
    with pytest.warns(qf.QuorumWarning, match="torn.parquet"):
        model = qf.RobustRegression().fit(qf.Files(tmp_path, shard_by="site"), "y")
    assert list(model.shards_.index) == [*range(N_FILES), "torn.parquet"]
    assert list(model.shards_.rows[:-1]) == list(expected.shards_.rows)
    assert_allclose(model.predict(frame), expected.predict(frame), atol=1e-3)
    assert set(reads.values()) == {1}


@pytest.mark.filterwarnings("ignore::quorumfit.QuorumWarning")
def test_weights_codes_classes_and_no_target(frame, tmp_path):
    rows = frame[["a", "b", "y", "site"]].assign(w=1 + frame.index % 3, code=frame.index % 11 + 2)
    rows["hot"] = rows.y > 1
    write(rows, tmp_path)
    files = qf.Files(tmp_path, features=["a", "code"], categorical=["code"])
    typed = rows[["a", "code"]].astype({"code": "category"})
    model = qf.RobustRegression().fit(files, "y", sample_weight="w")
    assert_same_fit(model, qf.RobustRegression().fit(typed, rows.y, rows.w, rows.site))
    assert_allclose(model.predict(files), model.predict(typed))

    files, X = qf.Files(tmp_path, features=["a", "b"]), rows[["a", "b"]]
    classifier = qf.DistributedRobust(LogisticRegression()).fit(files, "hot")
    assert classifier.classes_.dtype == bool
    assert (classifier.predict(files) == classifier.predict(X)).all()
    scores = qf.DistributedRobust(PCA(1)).fit(X, shards=rows.site).transform(X)
    assert_allclose(qf.DistributedRobust(PCA(1)).fit(files).transform(files), scores, atol=1e-8)


@pytest.mark.parametrize("n_rows", [40, 600, 15_000])
def test_an_identifier_is_refused(frame, tmp_path, n_rows):
    rows = frame.sample(n_rows, random_state=0)
    write(rows.assign(serial="no" + rows.index.astype(str)), tmp_path)
    with pytest.raises((ValueError, qf.QuorumError), match=r"'serial'.*identifier"):
        qf.RobustRegression().fit(tmp_path, "y")


def test_words_at_the_top_do_not_make_numbers_into_levels(tmp_path):
    readings = "".join(f"{x},{x + 1}\n" for x in range(100))
    (tmp_path / "t.csv").write_text("x,y\n" + "offline,1\n" * 20_000 + readings * 400)
    with pytest.raises(ValueError, match=r"'offline' \(line 2 of t.csv\)"):
        qf.RobustRegression().fit(tmp_path / "t.csv", "y")


def test_a_level_typed_in_another_case_is_the_same_level(frame, expected, tmp_path):
    rows = frame.copy()
    rows.loc[rows.index[rows.kind == "pump"][:2], "kind"] = ["PUMP", "Pump."]
    with pytest.warns(qf.QuorumWarning, match="'PUMP' as 'pump'"):
        assert_same_fit(qf.RobustRegression().fit(write(rows, tmp_path), "y"), expected)
    apart = qf.RobustRegression().fit(qf.Files(tmp_path, categorical=["kind"]), "y")
    assert len(apart.coef_) == len(expected.coef_) + 2


def test_a_compressed_file_that_proves_huge_is_not_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(stash, "ROW_BYTES", 100_000)
    rows = pd.DataFrame(
        {"x": np.arange(60_000) % 7, "y": np.arange(60_000) % 7 + np.arange(60_000) % 3}
    )
    rows.to_csv(tmp_path / "t.csv.gz", index=False)
    model = qf.RobustRegression().fit(tmp_path / "t.csv.gz", "y")
    assert not hasattr(model, "outlier_mask_")
    assert_allclose(model.coef_, [1], atol=1e-3)


def test_mistakes_in_the_call_are_named(frame, tmp_path):
    write(frame, tmp_path)
    for files, y, message in [
        (tmp_path, "yy", "Did you mean 'y'"),
        (tmp_path, None, "name of the target"),
        (tmp_path, frame.y, "must name a column"),
        (qf.Files(tmp_path, features=["a", "y"]), "y", "both a feature and the target"),
        (tmp_path / "absent.csv", "y", "does not exist"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            qf.RobustRegression().fit(files, y)


@pytest.mark.usefixtures("no_room")
def test_rows_come_with_their_file_number_and_original_cells(frame, expected, tmp_path):
    files = qf.Files(write(frame, tmp_path))
    pieces = list(files.read_rows(expected.schema_, "y", original=True))
    assert len(pieces) > N_FILES
    for rows in pieces:
        source = frame[frame.site == int(rows.path.stem[1])].iloc[rows.first_row - 1]
        assert rows.block.targets[0, 0] == source.y
        assert rows.original["kind"][0].as_py() == source.kind
    assert sum(len(rows.block.rows) for rows in pieces) == len(frame)


@pytest.mark.filterwarnings("ignore::quorumfit.QuorumWarning")
def test_a_station_in_the_wrong_unit_is_named_and_does_no_harm(shared_data, tmp_path):
    air = pd.read_parquet(shared_data / "beijing_air.parquet")
    features = ["PM10", "SO2", "NO2", "CO", "O3", "TEMP", "PRES", "DEWP", "WSPM"]
    for station, rows in air.groupby("station"):
        rows.to_parquet(tmp_path / f"{station}.parquet")

    def fit(paths):
        return qf.RobustRegression().fit(qf.Files(paths, features=features), "PM2.5")

    assert set(fit(tmp_path).shards_.status) == {"ok"}
    broken = tmp_path / "Dongsi.parquet"
    rows = pd.read_parquet(broken)
    rows.assign(**{"PM2.5": rows["PM2.5"] * 1000}).to_parquet(broken)
    model, without = fit(tmp_path), fit(sorted(set(tmp_path.iterdir()) - {broken}))
    assert list(model.shards_.query("status != 'ok'").index) == [broken.name]
    gaps = model.predict(air) - without.predict(air)
    assert np.sqrt(np.nanmean(gaps**2)) < 0.1 * without.scale_
