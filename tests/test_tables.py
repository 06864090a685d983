"""The tables of flagged rows and of predictions, and how any output is written."""

import csv
import os
import re
import signal
import stat
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import line

import quorumfit as qf
from quorumfit.outputs import replacing
from quorumfit.report import write_flagged, write_predictions

READERS = {".csv": pd.read_csv, ".parquet": pd.read_parquet}


@pytest.fixture
def table():
    X, y = line(400)
    y[::10] -= 40
    X[7, 0] = np.nan
    return pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "y": y}).round(4)


@pytest.fixture
def model(table):
    return qf.RobustRegression().fit(table, "y")


@pytest.fixture
def source(table, tmp_path):
    table.to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def cells_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("suffix", READERS)
def test_flagged_rows_keep_their_place_and_cells_across_unlike_files(
    table, model, tmp_path, suffix
):
    paths, out = [tmp_path / "a.csv", tmp_path / "b.parquet"], tmp_path / f"out{suffix}"
    table[:200].assign(note="first").to_csv(paths[0], index=False)
    table[200:][["y", "v", "u"]].rename(columns={"u": "U"}).assign(id=7).to_parquet(paths[1])
    count = write_flagged(model, out, paths)
    found, rows = READERS[suffix](out), np.flatnonzero(model.outlier_mask_)
    assert count == len(rows) >= 40
    assert_array_equal(found.source_file, np.where(rows < 200, "a.csv", "b.parquet"))
    assert_array_equal(found.source_row, rows % 200 + 1)
    assert_allclose(found.outlier_score, model.outlier_scores(table, table.y)[rows])
    assert_array_equal(found[["u", "v", "y"]], table.iloc[rows])
    assert_array_equal(found.note.isna(), found.id.notna())


def test_text_stays_text_and_numbers_stay_numbers_in_a_spreadsheet(table, model, source):
    risky = ["=1+1", "+1+1", "-2+3", "@SUM(A1)", " =cmd|x", "-1e5*A1"]
    plain = ["-3.5", "-1,5", "+7", "-1e-3", "-", "007", 'a "b",\nc', "<script>", "[red]", "é"]
    notes = np.resize(np.repeat(risky + plain, 10), 400)
    table.assign(**{"=name": notes}).to_csv(source.with_name("=a.csv"), index=False)
    write_flagged(model, source, source.with_name("=a.csv"))
    header, *rows = cells_of(source)
    assert (header[-1], rows[0][0]) == ("'=name", "'=a.csv")
    assert {row[-1] for row in rows} == {*plain, *(f"'{cell}" for cell in risky)}
    assert f",{table.y[0]}," in source.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_no_formula_appears_wherever_a_spreadsheet_splits(table, model, source, name):
    notes = ["x;=1+1;", "x\t@A1", "\t=1", "x,+A1", "x\n=1+1", 'x;"=1+1', "x;-2;y", "a, b"]
    table.assign(note=np.resize(notes, 400)).to_csv(source, index=False)
    write_predictions(model, source.with_name(name), source, keep="note")
    written, own = source.with_name(name).read_text(), "," if name == "out.csv" else "\t"
    for mark in ",;\t":
        lines = written.splitlines(keepends=True)
        cells = [cell for row in csv.reader(lines, delimiter=mark) for cell in row]
        assert [cell for cell in cells if re.match(r'[\s"]*[=+@]', cell)] == []
    found = pd.read_csv(source.with_name(name), sep=own).note[: len(notes)]
    assert found.str.replace("'", "").tolist() == notes
    assert found.tolist()[-2:] == notes[-2:]


def test_columns_with_clashing_names_keep_their_own_values(table, tmp_path):
    table = table.assign(U=-table.v, source_row=5).drop(columns="v")
    table.to_csv(tmp_path / "data.csv")
    model = qf.RobustRegression().fit(table[["u", "U"]], table.y)
    write_flagged(model, tmp_path / "out.parquet", tmp_path / "data.csv")
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert list(found)[5:] == ["column_1", "u", "y", "U_2", "source_row_2"]
    assert_array_equal(found[["u", "U_2"]], table[["u", "U"]][model.outlier_mask_])


@pytest.mark.parametrize("suffix", READERS)
def test_no_outliers_make_a_table_without_rows(table, source, suffix):
    model = qf.RobustRegression(max_outliers=0).fit(table, "y")
    assert write_flagged(model, source.with_name(f"out{suffix}"), source) == 0
    assert READERS[suffix](source.with_name(f"out{suffix}")).shape == (0, 8)


def test_flagged_rows_take_no_more_memory_for_more_rows(model, table, tmp_path):
    peaks = []
    for n_files in (2, 8):
        paths = [tmp_path / f"{at}.parquet" for at in range(n_files)]
        for path in paths:
            pd.concat([table] * 50).to_parquet(path, index=False)
        tracemalloc.start()
        count = write_flagged(model, tmp_path / "out.csv", paths)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert count == n_files * 50 * model.n_outliers_
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("suffix", READERS)
def test_predictions_keep_one_row_an_input_row(table, model, source, suffix):
    out = source.with_name(f"out{suffix}")
    assert write_predictions(model, out, source, interval=0.9, keep=["Y"]) == 400
    found = READERS[suffix](out)
    assert_array_equal(found.source_row, np.arange(1, 401))
    assert_allclose(found.prediction, model.predict(table))
    assert_allclose(found[["lower", "upper"]], model.predict_interval(table, 0.9))
    assert_array_equal(found.Y.astype(float), table.y)


def test_pca_gives_scores_and_covariance_gives_distances(table, source):
    out, pca, cloud = source.with_name("out.csv"), qf.RobustPCA(), qf.RobustCovariance()
    write_predictions(pca.fit(table), out, source)
    assert_allclose(pd.read_csv(out)[["PC1", "PC2"]], pca.transform(table), atol=1e-12)
    write_predictions(cloud.fit(table), out, source)
    assert_allclose(pd.read_csv(out).distance ** 2, cloud.mahalanobis(table))
    assert_array_equal(pd.read_csv(out).outlier.eq(True), cloud.outlier_mask_)


@pytest.mark.parametrize("classes", [("no", "yes"), (3, 7), (False, True)])
def test_a_classifier_gives_its_class_and_probabilities(table, source, classes):
    X, out = table[["u", "v"]], source.with_name("out.parquet")
    model = qf.RobustLogisticRegression().fit(X, np.array(classes)[(table.y > 1) * 1])
    write_predictions(model, out, source)
    found = pd.read_parquet(out)
    assert found.prediction.isna().tolist() == X.u.isna().tolist()
    assert_array_equal(found.prediction.dropna(), model.predict(X.dropna()))
    assert_allclose(found[[f"probability_{c}" for c in classes]], model.predict_proba(X))


@pytest.mark.parametrize("write", [write_flagged, write_predictions])
def test_a_failed_run_leaves_the_earlier_output_whole(model, source, write):
    out, broken = source.with_name("out.csv"), source.with_name("broken.csv")
    out.write_text("earlier")
    broken.write_text(source.read_text() + "1,1\n")
    with pytest.raises(ValueError, match="line 402 has 2 cells"):
        write(model, out, [source, broken])
    assert out.read_text() == "earlier"
    assert set(source.parent.iterdir()) == {source, out, broken}
    with pytest.raises(ValueError, match="overwrite the input"):
        write(model, source, source)


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    with replacing(link) as stream:
        stream.write(b"new")
    assert link.is_symlink()
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"new", 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with replacing(tmp_path / "pipe") as stream:
        stream.write(b"rows")
    assert os.read(reader, 10) == b"rows"
    os.close(reader)


WRITER = """
import sys, time
from quorumfit.outputs import replacing
with replacing(sys.argv[1]) as stream:
    stream.write(b"new")
    if sys.argv[2:]:
        print(flush=True)
        time.sleep(60)
"""


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "link"])
def test_standard_output_by_name_is_added_to_and_not_replaced(tmp_path, name):
    (tmp_path / "link").symlink_to("/dev/stdout")
    (tmp_path / "log").write_text("earlier ")
    with (tmp_path / "log").open("ab") as log:
        subprocess.run([sys.executable, "-c", WRITER, name], cwd=tmp_path, stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "earlier new"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_writer_leaves_no_draft(tmp_path, ending):
    (tmp_path / "out").write_text("earlier")
    command = [sys.executable, "-c", WRITER, tmp_path / "out", "slowly"]
    listening = partial(signal.signal, ending, signal.SIG_DFL)  # Under nohup it is ignored.
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=listening) as process:
        process.stdout.readline()
        assert len(list(tmp_path.iterdir())) == 2
        process.send_signal(ending)
    assert process.returncode == -ending
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
