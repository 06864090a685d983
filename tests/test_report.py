"""The HTML report."""

import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from support import least_squares, line

import quorumfit as qf
from quorumfit.report import write_predictions, write_report

FLEET = qf.datasets.sensor_fleet(6, 300)
SCRIPT = "<script>document.write('ran')</script>"


@pytest.fixture
def report(tmp_path):
    """Fit a model and return its page."""

    def report(model, X, y=None, **roles):
        write_report(model.fit(X, y, **roles), tmp_path / "report.html", X, y, **roles)
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return report


def findings(page):
    return unescape(re.sub("<[^>]*>", "", page[page.index("</h1>") : page.index("</ul>")]))


def test_the_findings_say_what_was_left_out_and_what_least_squares_says(report):
    table, model = FLEET.table.copy(), qf.RobustRegression()
    table.loc[:6, "pressure"] = np.nan
    page = report(model, table, "power", shards="station")
    words, complete = findings(page), table.dropna()
    assert words.startswith("Fitted power on flow, pressure and temperature.")
    assert f"{model.outlier_mask_.sum()} of 1,793 rows" in words
    assert "7 rows were left out for a missing or infinite value. The gaps are in pressure" in words
    assert f"1 of 6 shards was rejected: {FLEET.broken_station}." in words
    assert re.search(r"temperature \(\d+%\)", words)
    assert "Least squares, which trusts every row, gives a different answer." in words
    for value in least_squares(complete[model.feature_names_in_], complete.power):
        assert f"<td>{value:.5g}</td></tr>" in page


def test_clean_data_raises_no_alarm(report):
    words = findings(report(qf.RobustRegression(n_shards=4), *line(2_000)))
    assert "No shard is suspect." in words
    assert "nearly the same answer" in words


def test_pca_and_covariance_are_compared_with_their_plain_forms(report):
    X = np.random.default_rng(0).standard_normal((1_000, 3)) * [3, 2, 1]
    X[:100, 2] += 50
    angle = re.search(r"by up to ([\d.]+)°", findings(report(qf.RobustPCA(1), X)))
    assert float(angle[1]) > 85
    words = findings(report(qf.RobustCovariance(), X))
    assert f"It puts x2 at {X[:, 2].mean():.3g} ± {X[:, 2].std(ddof=1):.3g}" in words


@pytest.mark.parametrize("targets", [["label"], ["grade"], ["label", "tag"]])
def test_a_classifier_reports_the_rows_that_its_fit_flagged(report, targets):
    X, y = line(1_500, (6, -3))
    shards = np.arange(1_500) % 5
    y[shards == 2] *= -1
    labels = pd.DataFrame({"label": y > 0, "tag": y > 2, "grade": np.digitize(y, [-3, 3])})
    model = qf.RobustLogisticRegression()
    words = findings(report(model, X, labels[targets].squeeze(), shards=shards))
    assert f"{model.n_outliers_} of 1,500 rows" in words
    assert "1 of 5 shards was rejected: 2." in words
    assert "Plain logistic regression, which trusts every row, gives a different" in words


def awkward_tables():
    X, y = line(300)
    base = pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "y": y})
    wild = np.where(np.arange(300) < 20, 1e300, 1)
    days = pd.date_range("2024-01-01", periods=300)
    return {
        "exact": base.assign(y=2 * base.u + (wild > 1)),
        "wild targets": base.assign(y=y * wild),
        "wild features": base.assign(u=base.u * wild),
        "tiny units": base * 1e-200,
        "constant column": base.assign(v=1.0),
        "constant target": base.assign(y=1.0),
        "one column": base[["u", "y"]],
        "dates": base.assign(v=days, y=y + 50 * (wild > 1)),
        "six rows": base.head(6),
    }


@pytest.mark.parametrize("name", awkward_tables())
def test_awkward_data_still_gets_a_page_of_numbers(report, name):
    table = awkward_tables()[name]
    for model, y in (
        (qf.RobustRegression(), "y"),
        (qf.RobustPCA(1), None),
        (qf.RobustCovariance(), None),
    ):
        page = report(model.set_params(n_shards=2), table, y)
        assert "<svg" in page
        assert not re.search(r"\bnan\b", page)


def test_a_plain_fit_and_a_fit_on_categories_alone_get_a_page(report):
    X, y = line(300)
    assert "No row is an outlier." in report(qf.RobustRegression(max_outliers=0), X, y)
    page = report(qf.RobustRegression(n_shards=3), pd.DataFrame({"site": list("abc") * 100}), y)
    assert "Residuals against fitted values" in page


def test_a_model_of_unnamed_columns_is_compared_by_position(tmp_path):
    X, y = line(300)
    pd.DataFrame(X, columns=["u", "v"]).assign(y=y).to_csv(tmp_path / "data.csv", index=False)
    write_report(qf.RobustRegression().fit(X, y), tmp_path / "report.html", tmp_path / "data.csv")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"<td>{least_squares(X, y)[1]:.5g}</td></tr>" in page


def test_more_columns_than_rows_still_get_an_outlier_map(report):
    assert "Outlier map" in report(qf.RobustRegression(alpha=1.0), *line(30, np.ones(40)))


def test_a_damaged_file_is_named_and_the_rest_reported(report, tmp_path):
    for station, rows in FLEET.table.groupby("station"):
        rows.drop(columns="station").to_parquet(tmp_path / f"{station}.parquet")
    (tmp_path / "station-01.parquet").write_bytes(b"PAR1")
    words = findings(report(qf.RobustRegression(), tmp_path, "power"))
    assert "1 of 6 shards failed: station-01.parquet." in words
    assert "of 1,500 rows" in words


def test_the_page_stays_small_with_many_rows_and_long_levels(report):
    X, y = line(40_000)
    table = pd.DataFrame({"u": X[:, 0], "site": [f"{'long ' * 100}{i}" for i in range(320)] * 125})
    y[::3] += np.linspace(20, 90, len(y[::3]))
    page = report(qf.RobustRegression(n_shards=2), table, y)
    assert len(page.encode()) < 600_000
    assert "Scroll the table for all 321 rows." in page


def test_a_wide_covariance_is_shown_by_column(report):
    X = np.random.default_rng(0).standard_normal((2_000, 30))
    X[:, 29] = -3 * X[:, 17] + X[:, 29]
    model = qf.RobustCovariance()
    row = re.search("<tr><td[^>]*>x29</td>(.*?)</tr>", report(model, X))[1]
    center, deviation, partner, correlation, *plain = re.findall(">([^<]+)</td>", row)
    assert partner == "x17"
    found = np.array([center, deviation, correlation, *plain], float)
    assert found == pytest.approx([0, 10**0.5, -(0.9**0.5), 0, 10**0.5], rel=0.05, abs=0.2)
    assert "The first 21 of 31 columns" in repr(model.summary())


def test_arguments_of_the_wrong_kind_are_named(tmp_path):
    table, page = FLEET.table, tmp_path / "report.html"
    model = qf.RobustRegression().fit(table, "power", shards="station")
    table.to_csv(file := tmp_path / "fleet.csv", index=False)
    for arguments, message in (
        ((table, "powr"), "no column 'powr'"),
        ((table, None, None, "site"), "no column 'site'"),
        ((np.ones((5, 3)), "power"), "X has no column names"),
        ((file, table.power), "y must name a column"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            write_report(model, page, *arguments)
    with pytest.raises(TypeError, match="reads files"):
        write_predictions(model, tmp_path / "new.csv", table)
    with pytest.raises(ValueError, match=r"End its name in \.csv"):
        write_predictions(model, tmp_path / "new.json", file)
    write_predictions(model, tmp_path / "new.csv", file, keep="station")
    assert pd.read_csv(tmp_path / "new.csv").station.equals(table.station)


def test_a_browser_draws_the_page_and_shows_markup_as_text(report, tmp_path):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on the PATH")
    names = {"flow": SCRIPT, "power": '"></title><img src=x>', "pressure": "</svg><hr>"}
    table = FLEET.table.rename(columns=names).assign(level=["<hr>a", "<hr>b"] * 900)
    page = report(
        qf.RobustRegression(),
        table.assign(station="<hr>" + table.station),
        names["power"],
        shards="station",
    )
    assert not re.search(r'href="(?!#|data:)|url\((?!#)|<link', page)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=1040,1400"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    command += [(tmp_path / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.decode()
    assert SCRIPT in findings(dom)
    assert not re.search("<(script|img|hr)", dom)
    assert dom.count("<svg") == 4
    pixels = (255 * imread(tmp_path / "page.png")[:, 100:, :3]).round()
    for colour in ((0x2A, 0x6F, 0xB0), (0xD9, 0x54, 0x1E)):
        assert (pixels == colour).all(axis=2).sum() > 2_000
