"""The command line, as a user runs it."""

import io
import json
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import line
from typer.main import get_command

import quorumfit as qf
from quorumfit.cli.app import app
from quorumfit.cli.terminal import showing_progress

DOCS = Path(__file__).parents[1] / "docs"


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
        (["data.csv", "--target", "site"], "Use quorumfit classify"),
        (["data.csv", "--target", "y", "--max-outliers", "2"], "--max-outliers must be from 0"),
        (["data.csv", "--target", "y", "--timeout", "0"], "--timeout must be a positive"),
        (["data.csv", "--target", "y", "--clustered"], "Pass --shard-by."),
        (["data.csv", "--target", "max_outliers"], "no column 'max_outliers'"),
        (["data.csv", "--target", "y", "--flagged", "out.xlsx"], "End its name in .csv"),
        (["data.csv", "--target", "y", "--save", "absent/model.qf"], "no folder"),
        (["data.csv", "--target", "y", "--report", "."], "is a folder"),
    ],
)
def test_an_error_is_a_message_with_its_cause(run, csv, monkeypatch, words, cause):
    monkeypatch.chdir(csv.parent)
    message = run("regress", *words, fails=True)
    assert message.startswith("error: ")
    assert cause in message


def test_messages_name_options_and_not_parameters(run, table, csv):
    message = run("pca", csv, fails=True)
    assert "--shard-by" in message
    assert "shards=" not in message
    message = run("pca", csv, "--features", "u,v", "--components", 5, fails=True)
    assert "--components must be a whole number from 1 to 2" in message
    csv.write_text("u;y\n" + "1.234;2.345\n" * 20)
    assert "Pass --decimal '.' or --decimal ','." in run(
        "regress", csv, "--target", "y", fails=True
    )


def test_classify_gives_the_fit_of_the_same_table_in_python(run, table, csv):
    table = table.assign(high=table.y > 1, low=table.y < 0, site=np.digitize(table.y, [0, 2]))
    table.to_csv(csv, index=False)
    X, words = table[["u", "v"]], ("classify", csv, "--features", "u,v", "--json", "--target")
    model = qf.RobustLogisticRegression(2.0, class_weight="balanced").fit(X, table.high)
    record = json.loads(run(*words, "high", "--alpha", 2, "--balanced"))
    assert (record["classes"], record["rows"]) == ([False, True], 599)
    assert_allclose([*record["coefficients"].values()], model.coef_[0], atol=1e-8)
    for targets, names in ((["site"], ["0", "1", "2"]), (["high", "low"], ["high", "low"])):
        model = qf.RobustLogisticRegression().fit(X, table[targets].squeeze())
        record = json.loads(run(*words, ",".join(targets)))
        assert_allclose(pd.DataFrame(record["coefficients"])[names].T, model.coef_, atol=1e-8)


@pytest.mark.parametrize(
    "words",
    [
        ["regress", "--target", "y", "--features", "u,v"],
        ["classify", "--target", "high", "--features", "u,v"],
        ["classify", "--target", "high,low", "--features", "u,v"],
        ["pca", "--features", "u,v,y"],
        ["covariance", "--features", "u,v,y"],
    ],
    ids=" ".join,
)
def test_every_command_saves_reports_flags_and_predicts(run, table, csv, monkeypatch, words):
    monkeypatch.chdir(csv.parent)
    y = table.y.mask(table.site == "b", -table.y)
    weights = np.where(table.index < 20, np.nan, 2.0)
    table.assign(y=y, high=y > 1, low=y < 0, w=weights).to_csv(csv, index=False)
    outputs = ("--save", "m.qf", "--report", "r.html", "--flagged", "f.csv", "--json")
    record = json.loads(run(*words, csv, "--shard-by", "site", "--weight", "w", *outputs))
    flagged = pd.read_csv("f.csv")
    assert flagged.suspect_column.count() == record["outliers"] > 0
    assert len(flagged) == record["outliers"] + record["set_aside_with_shards"]
    assert f"{record['outliers']} of 580 rows" in Path("r.html").read_text(encoding="utf-8")
    printed = run("predict", "m.qf", csv)
    assert pd.read_csv(io.StringIO(printed)).source_row.tolist() == [*range(1, 601)]
    run("predict", "m.qf", csv, "-o", "p.csv")
    assert Path("p.csv").read_text() == printed


def test_trim_and_label_noise_reach_the_fit_and_the_json(run, table, csv):
    record = json.loads(run("regress", csv, "--target", "y", "--trim", "always", "--json"))
    model = qf.RobustRegression(trim="always").fit(table, "y")
    assert (record["trim"], record["trimmed"]) == ("always", True)
    assert_allclose([record["intercept"], record["cutoff"]], [model.intercept_, model.cutoff_])
    table.assign(y=(table.v > 0) ^ (table.index % 7 == 0)).to_csv(csv, index=False)
    for word in ("yes", "no"):
        record = json.loads(run("classify", csv, "--target", "y", "--label-noise", word, "--json"))
        assert (record["label_noise_option"], record["label_noise_found"]) == (word, word == "yes")
    assert run("regress", csv, "--target", "y", "--trim", "never", fails=True) == 2


def test_every_output_counts_the_rows_of_a_rejected_shard_as_set_aside(run, tmp_path):
    X, y = line(6_000)
    for at in range(6):
        rows = pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "y": y + 1.5 * (at == 2)})[at::6]
        rows.to_csv(tmp_path / f"{at}.csv", index=False)
    words, page = ("regress", tmp_path / "*.csv", "--target", "y"), tmp_path / "report.html"
    record = json.loads(run(*words, "--json", "--report", page))
    count, bad = record["set_aside_with_shards"], record["shards"][2]
    assert count == 1_000 - bad["outliers"] > 900
    assert bad["set_aside"] == 1_000
    assert re.search(f"Also set aside +{count:,} ", run(*words))
    text = page.read_text(encoding="utf-8")
    assert f"{count:,} unflagged rows" in text
    assert f"{count:,} set aside with their shard" in text
    assert f"{6_000 - count - record['outliers']:,} inliers" in text


def test_a_summary_prints_where_the_output_is_ascii(table, monkeypatch):
    summary = qf.RobustRegression().fit(table.rename(columns={"u": "é"}), "y").summary()
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    print(summary, flush=True)
    assert b"Robust R^2" in output.buffer.getvalue()
    assert b"\\xe9" in output.buffer.getvalue()


def test_no_output_overwrites_an_input_or_another_output(run, csv, monkeypatch):
    monkeypatch.chdir(csv.parent)
    run("regress", csv, "--target", "y", "--save", "m.qf")
    Path("soft").symlink_to(csv)
    Path("hard").hardlink_to(csv)
    Path("here").symlink_to(".")
    before = csv.read_bytes(), Path("m.qf").read_bytes()
    # The target is absent, so any other message would mean that the fit had begun.
    fit = ("regress", csv, "--target", "absent")
    for words in (
        (*fit, "--flagged", "data.csv"),
        (*fit, "--report", "soft"),
        (*fit, "--save", "hard"),
        (*fit, "--save", "new", "--report", "here/new"),
        ("predict", "m.qf", csv, "--output", "here/m.qf"),
        ("predict", "m.qf", ".", "--output", "data.csv"),
    ):
        assert "would overwrite" in run(*words, fails=True)
    assert (csv.read_bytes(), Path("m.qf").read_bytes()) == before


def follow(page, run):
    """Run a page's Python and its commands, and look for the output that it quotes."""
    text, shown, names = (DOCS / page).read_text(encoding="utf-8"), "", {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language in ("python", "py"):
            exec(block, names)
        elif language == "sh":
            shown = run(*shlex.split(block.replace("\\\n", ""))[1:])
        else:
            assert set(block.split()) <= set(shown.split())


def test_the_tutorial_runs_and_says_what_it_shows(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("tutorial.md", run)
    assert {"report.html", "flagged.csv", "predictions.csv"} <= {p.name for p in tmp_path.iterdir()}


def test_so_does_the_tutorial_on_four_hospitals(run, tmp_path, monkeypatch, shared_data):
    monkeypatch.chdir(tmp_path)
    Path("heart").symlink_to(shared_data / "heart")
    follow("hospitals.md", run)
    assert len(list(Path("cleaned").iterdir())) == 5


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_sites_and_exposures_reach_every_output(run, tmp_path, family):
    rng, path = np.random.default_rng(0), tmp_path / "data.csv"
    table = pd.DataFrame({"u": rng.normal(size=2_000), "site": rng.integers(150, size=2_000)})
    table["kind"], table["years"] = rng.choice(list("pqr"), 2_000), rng.uniform(0.5, 2, 2_000)
    table["y"] = rng.poisson(table.years * np.exp(2 + 0.3 * table.u + table.site / 150))
    table.loc[::20, "y"] += 2_000
    table.to_csv(path, index=False)
    words, model, given = ["--family", family], qf.RobustRegression(), {}
    if family == "poisson":
        words, model, given = [*words, "--exposure", "years"], qf.RobustGLM(), {"exposure": "years"}
    model.set_params(site_effects=True).fit(table, "y", shards="site", **given)
    outputs = {"save": "model.qf", "flagged": "flagged.csv", "report": "report.html"}
    words += [word for name, file in outputs.items() for word in (f"--{name}", tmp_path / file)]

    shown = run(
        "regress", path, "--target=y", "--shard-by=site", "--site-effects", "--json", *words
    )
    run("predict", tmp_path / "model.qf", path, "-o", tmp_path / "predictions.csv")

    keys = json.loads(shown)
    assert keys["site_effects"]["7"] == pytest.approx(model.site_effects_[7])
    assert keys["tests"]["kind"]["p_value"] == pytest.approx(model.wald_test("kind").p_value)
    assert pd.read_csv(tmp_path / "flagged.csv").source_row.tolist() == list(range(1, 2_000, 20))
    predictions = pd.read_csv(tmp_path / "predictions.csv").prediction
    assert predictions.tolist() == pytest.approx(model.predict(table).tolist())
    assert "It puts the coefficient of" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_reference_lists_every_command_and_option():
    text = (DOCS / "command-line.md").read_text(encoding="utf-8")
    for name, command in get_command(app).commands.items():
        options = [word for p in command.params for word in p.opts if word.startswith("--")]
        assert [word for word in (f"quorumfit {name}", *options) if word not in text] == []


def test_the_demo_recovers_the_truth_and_names_the_station(run):
    shown = run("demo")
    rows = {row.split()[0]: row.split()[1:] for row in shown.splitlines() if row.strip()}
    truth, ours, plain = map(float, rows["flow"])
    assert abs(ours - truth) < 0.005 < 0.1 < abs(plain - truth)
    assert f"Shard {qf.datasets.sensor_fleet().broken_station} rejected" in shown


def test_flights(run, shared_data):
    features = "dep_delay,distance,air_time,carrier,origin"
    path = shared_data / "flights.parquet"
    shown = run(
        "regress",
        path,
        "--target",
        "arr_delay",
        "--features",
        features,
        "--json",
        "--trim",
        "always",
    )
    record = json.loads(shown)
    reference = json.loads((shared_data / "reference_flights.json").read_text())
    assert record["rows"] == 327_346
    assert record["scale"] == pytest.approx(reference["scale"], rel=0.05)
    for name, value in record["coefficients"].items():
        assert abs(value - reference["coefficients"][name]) < record["standard_errors"][name]


def test_progress_shows_on_a_terminal_only(csv, capsys):
    with showing_progress():
        qf.RobustRegression().fit(csv, "y")
    assert capsys.readouterr().err == ""
    command = [sys.executable, "-m", "quorumfit", "regress", csv, "--target", "y"]
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal with an error.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert b"round" in shown


def test_the_process_ends_with_its_status_and_all_its_output(csv):
    def launch(*words):
        command = [sys.executable, "-m", "quorumfit", *map(str, words)]
        buffered = os.environ | {"PYTHONUNBUFFERED": ""}
        return subprocess.run(command, capture_output=True, text=True, env=buffered, check=False)

    assert (launch("--version").stdout, launch("--bogus").returncode) == (f"{qf.__version__}\n", 2)
    failed = launch("pca", csv.with_name("*.tsv"))
    assert (failed.returncode, failed.stderr[:22]) == (1, "error: No file matches")


def test_the_seed_deals_the_rows_as_it_does_in_python(run, tmp_path):
    X, y = line(20_000)
    pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "y": y}).to_parquet(path := tmp_path / "t.parquet")
    model = qf.RobustRegression(random_state=-5).fit(path, "y")
    record = json.loads(run("regress", path, "--target", "y", "--json", "--seed", "-5"))
    assert len(model.shards_) > 1
    assert [shard["outliers"] for shard in record["shards"]] == list(model.shards_.outliers)
    assert record["intercept"] == model.intercept_


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "quorumfit", "regress", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.split("|")[-1].strip() for row in done.stderr.splitlines()}
    assert "--target" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "pandas", "numba", "sklearn", "scipy", "pyarrow", "dask"}
