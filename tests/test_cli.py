"""The command line, as a user runs it."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import line

import quorumfit as qf
from quorumfit.cli import main


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command line in this process. Return its output, or else its error message."""

    def run(*words, fails=False):
        monkeypatch.setattr(sys, "argv", ["quorumfit", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        assert bool(stop.value.code) == fails, stop.value.code
        return stop.value.code if fails else capsys.readouterr().out

    return run


@pytest.fixture
def table():
    X, y = line(600)
    y[::5] += 40
    X[7, 0] = np.nan
    return pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "site": np.resize(list("abc"), 600), "y": y})


@pytest.fixture
def csv(table, tmp_path):
    table.to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def test_json_has_the_fit_of_the_same_table_in_python(run, table, csv):
    model = qf.RobustRegression().fit(table, "y")
    table.to_parquet(csv.with_suffix(".parquet"))
    for path in (csv, csv.with_suffix(".parquet")):
        record = json.loads(run("regress", path, "--target", "y", "--json"))
        assert list(record["coefficients"]) == ["u", "v", "site_b", "site_c"]
        assert_allclose([*record["coefficients"].values()], model.coef_, atol=1e-8)
        assert_allclose([record["intercept"], record["scale"]], [model.intercept_, model.scale_])
        assert (record["rows"], record["rows_left_out"]) == (599, 1)


def test_the_table_names_coefficients_bad_shards_and_rows_left_out(run, table, csv):
    table.loc[table.site == "b", "y"] *= 1_000
    table.assign(copy=table.u).to_csv(csv, index=False)
    shown = run("regress", csv, "--target", "y", "--shard-by", "site")
    assert "Shard b rejected" in shown
    assert "Left out 1 of 600 rows" in shown
    assert "not estimable" in next(row for row in shown.splitlines() if "copy" in row)


def test_names_are_shown_as_text(run, table, csv):
    table.rename(columns={"u": "[red]u[/red]", "v": "\x1b[2Jv"}).to_csv(csv, index=False)
    shown = run("regress", csv, "--target", "y")
    assert "[red]u[/red]" in shown
    assert "\x1b" not in shown


def test_pca_and_covariance(run, table, csv):
    numbers = table[["u", "v", "y"]]
    record = json.loads(run("pca", csv, "--features", "u,v,y", "--components", 1, "--json"))
    assert_allclose(record["components"], qf.RobustPCA(1).fit(numbers).components_, atol=1e-8)
    record = json.loads(run("covariance", csv, "--features", "u,v,y", "--json"))
    assert_allclose(record["covariance"], qf.RobustCovariance().fit(numbers).covariance_, atol=1e-8)
    assert "PC1" in run("pca", csv, "--features", "u,v,y")
    assert "location" in run("covariance", csv, "--features", "u,v,y")


def test_a_local_cluster_gives_the_same_answer(run, csv):
    words = ("regress", csv, "--target", "y", "--shard-by", "site", "--json")
    here, there = (json.loads(run(*words, *more)) for more in ((), ("--workers", 1)))
    assert there["coefficients"] == pytest.approx(here["coefficients"], abs=1e-8)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.csv", "--target", "y"], "absent.csv"),
        (["data.csv", "--target", "sight"], "site"),
        (["data.csv", "--target", "site"], "site"),
        (["data.csv", "--target", "y", "--max-outliers", "2"], "from 0 to 0.5"),
    ],
)
def test_an_error_is_a_message_with_its_cause(run, csv, monkeypatch, words, cause):
    monkeypatch.chdir(csv.parent)
    message = run("regress", *words, fails=True)
    assert message.startswith("error: ")
    assert cause in message


def test_the_demo_recovers_the_truth_and_names_the_station(run):
    shown = run("demo")
    rows = {row.split()[0]: row.split()[1:] for row in shown.splitlines() if row.strip()}
    truth, ours, plain = map(float, rows["flow"])
    assert abs(ours - truth) < 0.005 < 0.1 < abs(plain - truth)
    assert f"Shard {qf.datasets.sensor_fleet().broken_station} rejected" in shown


def test_flights(run, shared_data):
    features = "dep_delay,distance,air_time,carrier,origin"
    path = shared_data / "flights.parquet"
    shown = run("regress", path, "--target", "arr_delay", "--features", features, "--json")
    record = json.loads(shown)
    reference = json.loads((shared_data / "reference_flights.json").read_text())
    assert record["rows"] == 327_346
    assert record["scale"] == pytest.approx(reference["scale"], rel=0.05)
    for name, value in record["coefficients"].items():
        assert abs(value - reference["coefficients"][name]) < record["standard_errors"][name]


def test_progress_shows_on_a_terminal_only(csv):
    command = [sys.executable, "-m", "quorumfit", "regress", csv, "--target", "y"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=environment, check=True)
    assert b"round" in os.read(screen, 100_000)
    os.close(screen)
    os.close(terminal)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "quorumfit", "regress", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.split("|")[-1].strip() for row in done.stderr.splitlines()}
    assert "--target" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "pandas", "numba", "sklearn", "scipy", "pyarrow", "dask"}
