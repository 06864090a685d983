"""A formula gives one fit from frames, files, Dask and streams, and survives saving."""

import json
import re
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from support import curved_table, parameters, rms

import quorumfit as qf
from quorumfit.data import memory
from quorumfit.report import write_report
from quorumfit.storage import container

FORMULA = "log(y / hours) ~ bs(x, df=5) + C(grade) + flag + kind * center(b) + a:b + `top speed`"


@pytest.fixture(scope="module")
def table():
    table = curved_table(2_400).assign(note=[f"row {at}" for at in range(2_400)])
    table.loc[::20, "y"] *= 1_000
    table.loc[5::20, "x"], table.loc[7, "y"] = 9_999, -1
    return table


@pytest.fixture(scope="module")
def model(table):
    return qf.RobustRegression(formula=FORMULA).fit(table)


def in_files(table, folder, count=3):
    for at, rows in enumerate(np.array_split(table.sort_values("x").index.to_numpy()[::-1], count)):
        table.loc[rows].to_csv(folder / f"part{at}.csv", index=False)
    return folder / "part*.csv"


def assert_same_fit(other, model):
    assert_array_equal(other.coef_names_, model.coef_names_)
    assert_allclose(parameters(other), parameters(model), atol=1e-7)
    assert (other.n_outliers_, other.n_missing_) == (240, 1)


def test_files_that_each_hold_a_stretch_of_x_share_the_knots(table, model, tmp_path):
    other = clone(model).fit(in_files(table, tmp_path))
    assert_same_fit(other, model)
    table.to_parquet(tmp_path / "whole.parquet")
    assert_same_fit(clone(model).fit(tmp_path / "whole.parquet"), model)
    assert_allclose(other.predict(tmp_path / "whole.parquet"), model.predict(table), atol=1e-4)
    assert_array_equal(other.flag_outliers(tmp_path / "whole.parquet"), model.outlier_mask_)


def test_polars_and_a_cluster_give_the_same_fit(table, model):
    assert_same_fit(clone(model).fit(pl.from_pandas(table)), model)
    parts = dd.from_pandas(table, 4)
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(**options) as client:
        other = qf.RobustRegression(formula=FORMULA, engine=client).fit(parts)
        assert_allclose(other.predict(parts).compute(), model.predict(table), atol=1e-4)
        assert other.score(parts) == pytest.approx(model.score(table))
    assert_same_fit(other, model)


def test_terms_too_large_to_keep_are_made_anew_in_each_round(table, model, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_KEPT_CELLS", 0)
    assert_same_fit(clone(model).set_params(n_shards=3).fit(table), model)


def test_a_bounded_summary_gives_nearly_the_plain_knots():
    table = curved_table(100_000)
    model = qf.RobustRegression(formula="y ~ bs(x, df=5) + poly(a, 2)", engine=1)
    other = clone(model).fit(dd.from_pandas(table, 4))
    assert_allclose(parameters(other), parameters(model.fit(table)), rtol=1e-3, atol=1e-3)


def test_site_effects_go_with_a_formula(table):
    sites = np.arange(len(table)) % 301
    shifted = table.assign(y=table.y * np.exp(sites % 7), site=sites)
    model = qf.RobustRegression(formula="log(y) ~ bs(x, df=5) + kind + a:b", site_effects=True)
    model.fit(shifted, shards="site")
    is_honest = ~model.outlier_mask_ & (table.y > 0)
    assert model.outlier_mask_[::5].reshape(-1, 4)[:, :2].mean() > 0.95
    assert model.coef_[-1] == pytest.approx(0.05, abs=0.005)
    assert rms((model.predict(shifted) - np.log(shifted.y.abs()))[is_honest]) < 0.35


@pytest.mark.parametrize("size", [50, 600])
def test_a_stream_keeps_its_first_knots_and_takes_new_levels(table, size):
    model = qf.RobustRegression(formula="log(y) ~ bs(x, df=5) + kind * a + a:b")
    late = table[(table.kind != "p") | (table.index >= 1_200)]
    for start in range(0, len(late), size):
        model.partial_fit(late[start : start + size])
    whole, honest = clone(model).fit(late), table[table.x < 99]
    assert {"kind[T.p]", "kind[T.p]:a"} < set(model.coef_names_)
    assert rms(model.predict(honest) - whole.predict(honest)) < 0.03


@pytest.mark.parametrize(
    ("model", "given"),
    [
        (qf.RobustGLM(formula="count ~ bs(x, df=4) + a:b + log(hours)"), {"exposure": "hours"}),
        (qf.RobustLogisticRegression(formula="I(count > 4) ~ bs(x, df=4) + a:b"), {}),
        (qf.RobustLogisticRegression(formula="kind ~ log(x) + a:b"), {}),
    ],
)
def test_counts_and_classes_stream_save_and_report(table, model, given, tmp_path):
    stream, honest = clone(model), table[table.x < 99]
    for start in range(0, len(table), 800):
        stream.partial_fit(table[start : start + 800], **given)
    model.fit(table, **given)
    assert stream.score(honest) == pytest.approx(model.score(honest), abs=0.02)
    qf.save(model, tmp_path / "model.qf")
    assert_array_equal(qf.load(tmp_path / "model.qf").predict(table), model.predict(table))
    if given:
        write_report(model, tmp_path / "report.html", table)
        assert "bs(x, df=4)[3]" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"`a`"', '''"open('made', 'w')"''', "'open' is not allowed"),
        ('"`a`"', '"x.__class__"', "__class__"),
        ('"`a`"', '"`nowhere`"', "nowhere"),
        ('"bs(x, df=5)"', '"bs(x, df=6)"', "knots or centres"),
    ],
)
def test_a_file_with_an_edited_formula_is_refused(model, old, new, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qf.save(model, "model.qf")
    _, text, payload = container.read("model.qf")
    text = bytes(text).decode()
    assert old in text
    container.write("model.qf", json.loads(text.replace(old, new)), [bytes(payload)])
    with pytest.raises(ValueError, match=message):
        qf.load("model.qf")
    assert [path.name for path in tmp_path.iterdir()] == ["model.qf"]


def test_the_command_fits_reports_flags_and_predicts(table, model, tmp_path, run):
    files, out = in_files(table, tmp_path), tmp_path / "out"
    out.mkdir()
    outputs = ["--save", out / "m.qf", "--flagged", out / "f.csv", "--report", out / "r.html"]
    printed = json.loads(run("regress", files, "--formula", FORMULA, "--json", *outputs))
    assert (printed["formula"], printed["target"]) == (FORMULA, "log(y / hours)")
    assert_allclose(list(printed["coefficients"].values()), model.coef_, atol=1e-7)
    flagged = pd.read_csv(out / "f.csv")
    assert len(flagged) == 240
    assert (flagged.suspect_column == np.where(flagged.x == 9_999, "x", "y")).all()
    assert re.search(r"gaps are in .?log\(y / hours\).? \(1\)", (out / "r.html").read_text())

    table.drop(columns=["y", "hours"]).to_csv(out / "new.csv", index=False)
    run("predict", out / "m.qf", out / "new.csv", "-o", out / "p.csv", "--interval", 0.9)
    written = pd.read_csv(out / "p.csv")
    assert_allclose(written.prediction, model.predict(table), atol=1e-4)
    assert ((written.suspect_column == "x") == (table.x == 9_999)).all()

    printed = json.loads(run("classify", files, "--formula", "flag ~ 0 + kind + a", "--json"))
    assert list(printed["coefficients"]) == ["kind[p]", "kind[q]", "kind[r]", "a"]
    assert run("regress", files, "--formula", FORMULA, "--target", "y", fails=True) == 2
    assert "'eval' is not allowed" in run("regress", files, "--formula", "y ~ eval(x)", fails=True)


def test_formulaic_is_not_imported_to_load_and_predict(model, table, tmp_path):
    qf.save(model, tmp_path / "model.qf")
    table[:5].to_csv(tmp_path / "new.csv", index=False)
    code = (
        "import sys, quorumfit as qf; qf.load('model.qf').predict('new.csv'); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "quorumfit.data.formula.expansion" in modules
    assert "formulaic" not in modules
