"""The diagnostic plots."""

import tracemalloc
from itertools import pairwise

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from numpy.testing import assert_allclose
from support import line

import quorumfit as qf
from quorumfit import plots
from quorumfit.plots import charts
from quorumfit.plots.figures import Axis

matplotlib.use("Agg")
FLEET = qf.datasets.sensor_fleet(6, 200)
TABLE = FLEET.table
NUMBERS = TABLE.drop(columns="station")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def regression():
    return qf.RobustRegression().fit(TABLE, "power", shards="station")


@pytest.fixture(scope="module")
def pca():
    return qf.RobustPCA(3).fit(NUMBERS, shards=TABLE.station)


def points(ax, word):
    """Return the points whose label ends with a word, from left to right."""
    (drawn,) = [one.get_xydata() for one in ax.lines if one.get_label().endswith(word)]
    return in_order(*drawn.T)


def in_order(x, y):
    return np.column_stack([x, y])[np.argsort(x)]


def test_residuals_are_the_same_from_an_array_a_frame_and_a_file(regression, tmp_path):
    TABLE.to_parquet(tmp_path / "rows.parquet")
    fitted, bad = regression.predict(TABLE), regression.outlier_mask_
    scaled = (TABLE.power - fitted) / regression.scale_
    arrays = NUMBERS.drop(columns="power").to_numpy(), TABLE.power.to_numpy()
    for data in (arrays, (TABLE,), (TABLE, "power"), (tmp_path / "rows.parquet",)):
        ax = plots.residuals(regression, *data)
        assert_allclose(points(ax, "outliers"), in_order(fitted[bad], scaled[bad]))
        assert_allclose(points(ax, "inliers"), in_order(fitted[~bad], scaled[~bad]))


def test_the_outlier_map_parts_good_leverage_from_bad(shared_data):
    hbk = pd.read_csv(shared_data / "classic" / "hbk.csv")
    ax = plots.outlier_map(qf.RobustRegression().fit(hbk, hbk.columns[-1]), hbk)
    assert (points(ax, "outliers")[:, 0] > 20).sum() == 10
    assert (points(ax, "inliers")[:, 0] > 20).sum() == 4


def test_the_plots_of_pca_show_its_own_numbers(pca):
    good = NUMBERS[~pca.outlier_mask_]
    distances = in_order(pca.score_distances(good), pca.orthogonal_distances(good))
    assert_allclose(points(plots.outlier_map(pca, NUMBERS), "inliers"), distances)
    scores = in_order(*pca.transform(good)[:, [2, 0]].T)
    assert_allclose(points(plots.scores(pca, NUMBERS, (3, 1)), "inliers"), scores, atol=1e-9)
    widths = [bar.get_width() for bar in plots.scree(pca).patches]
    assert_allclose(widths, 100 * pca.explained_variance_ratio_)


def test_the_broken_station_stands_out(regression, pca):
    for model in (regression, pca):
        assert plots.outlier_share(model).get_yticklabels()[-1].get_text() == FLEET.broken_station
        ax = plots.shard_estimates(model)
        widest = [np.abs(points(ax, f"{s} shards")[:, 0]).max() for s in ("accepted", "rejected")]
        assert widest[1] > 2 * widest[0]


def test_the_rows_of_a_rejected_shard_are_marked_and_never_called_inliers(tmp_path):
    X, y = line(6_000)
    table = pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "site": np.resize(list("abcdef"), 6_000)})
    table["y"] = y + 1.5 * (table.site == "c")
    model = qf.RobustRegression().fit(table, "y", shards="site")
    aside = (table.site == "c") & ~model.outlier_mask_
    assert aside.sum() > 900
    table.to_csv(file := tmp_path / "rows.csv", index=False)
    for data in (table, file):
        drawn = points(plots.residuals(model, data, shards="site"), "with their shard")
        assert_allclose(drawn[:, 0], np.sort(model.predict(table[aside])))
    labels = plots.outlier_map(model, table).get_legend_handles_labels()[1]
    assert labels[0].endswith("unflagged rows")
    assert [bar.get_width() for bar in plots.outlier_share(model).patches].count(100) == 1
    table.replace({"site": {"a": "new"}}).to_csv(file, index=False)
    assert len(points(plots.residuals(model, file, shards="site"), "their shard")) == aside.sum()


def test_a_masked_target_is_not_drawn():
    X, y = line(300)
    masked = np.ma.masked_array(np.where(np.arange(300) < 30, 1e6, y), np.arange(300) < 30)
    ax = plots.residuals(qf.RobustRegression(max_outliers=0).fit(X, y), X, masked)
    assert ax.get_legend_handles_labels()[1] == ["270 inliers"]


def test_the_shards_of_any_learner_can_be_plotted():
    model = qf.DistributedRobust(qf.TrimmedRegression(0.3)).fit(TABLE, "power", shards="station")
    widths = [bar.get_width() for bar in plots.outlier_share(model).patches]
    assert_allclose(sorted(widths), sorted(100 * model.shards_.outlier_share))


def test_millions_of_rows_take_bounded_memory_and_lose_no_wild_row():
    X, y = line(3_000_000)
    model = qf.RobustRegression().fit(X[:5_000], y[:5_000])
    y[::50] += 30
    y[1_234_567] = 1e9
    ax = pyplot.subplots()[1]
    tracemalloc.start()
    plots.residuals(model, X, y, ax=ax)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes * 0.75
    assert sum(len(one.get_xdata()) for one in ax.lines) < 21_000
    assert points(ax, "outliers")[:, 1].max() > 1e8
    assert (
        f"of {model.flag_outliers(X, y).sum():,} outliers" in ax.get_legend_handles_labels()[1][1]
    )
    low, high = ax.transAxes.inverted().transform(ax.transData.transform([[0, -3], [0, 3]]))[:, 1]
    assert high - low > 0.3


@given(*[st.lists(st.floats(), max_size=8)] * 2)
def test_an_axis_keeps_order_and_its_ticks_apart_whatever_the_values(usual, others):
    axis = Axis.around("", usual, others)
    positions = axis.forward(np.array(list(axis.ticks())))
    first, last = axis.limits
    assert len(set(axis.ticks().values())) == len(positions) >= 2
    assert all(b - a > 0.05 * (last - first) for a, b in pairwise(positions))


def test_names_are_drawn_as_they_are_spelt():
    X, y = line(200)
    model = qf.RobustRegression().fit(X, pd.Series(y, name=r"$\bad{$"), shards=["$^$", "b"] * 100)
    for ax in (plots.residuals(model, X, y), plots.outlier_share(model)):
        ax.figure.canvas.draw()  # It would raise on these as formulas.
    assert "$^$" in [label.get_text() for label in ax.get_yticklabels()]


def test_a_plot_that_does_not_apply_says_why(regression, pca):
    with pytest.raises(TypeError, match="needs a RobustPCA"):
        plots.scree(regression)
    with pytest.raises(ValueError, match="from 1 to 3"):
        plots.scores(pca, NUMBERS, (0, 1))
    with pytest.raises(ValueError, match="Pass y"):
        plots.residuals(regression, TABLE.drop(columns="power"))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_classifiers_poisoned_shard_lies_apart_from_the_others(n_classes):
    rng = np.random.default_rng(0)
    X, shards = rng.standard_normal((6_000, 2)), np.arange(6_000) % 6
    signal = np.where(shards == 0, -3, 3) * X[:, 0] + rng.logistic(size=6_000)
    y = np.digitize(signal, [-1, 1][: n_classes - 1])
    chart = charts.shard_estimates(qf.RobustLogisticRegression().fit(X, y, shards=shards))
    accepted, rejected = (np.abs(marks.x) for marks in chart.marks)
    assert len(rejected) == 3 * (1 if n_classes == 2 else 3)
    assert rejected.max() > 3 * accepted.max()
