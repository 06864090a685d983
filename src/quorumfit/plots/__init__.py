"""Diagnostic plots. They need Matplotlib, and each returns the `Axes` that it drew on.

A plot of rows scores every row, in bounded memory. It draws up to 10,000 inliers and 10,000
outliers chosen at random, and always the 100 worst rows. X may be an array, a DataFrame or files.
y is an array or a column's name, and by default the column that the model was fitted to.
"""

from collections.abc import Callable
from typing import Any

from quorumfit.plots import charts
from quorumfit.plots.digest import digest
from quorumfit.plots.figures import NEUTRAL, Chart
from quorumfit.plots.rows import kind_of, runs

__all__ = ["outlier_map", "outlier_share", "residuals", "scores", "scree", "shard_estimates"]


def outlier_map(model: Any, X: Any, y: Any = None, *, shards: Any = None, ax: Any = None) -> Any:
    """Plot how far out each row lies against how badly it fits, with the cutoffs.

    For regression and classification, the features' robust distance against the residual or the
    doubt in the label. For PCA, the score distance against the orthogonal distance. For a
    covariance, the row's number against its robust distance. A classifier doubts labels more in
    a shard that it rejected, so give it the `shards` of the fit.
    """
    kind_of(model)
    rows = runs(model, X, y, shards=shards)
    return _draw(lambda: charts.outlier_map(model, digest(model, rows)), ax)


def residuals(model: Any, X: Any, y: Any = None, *, ax: Any = None) -> Any:
    """Plot a regression's residuals, in scales, against its fitted values."""
    _require(model, "regression", "residuals needs a RobustRegression")
    return _draw(lambda: charts.residuals(model, digest(model, runs(model, X, y))), ax)


def shard_estimates(model: Any, *, ax: Any = None) -> Any:
    """Plot each shard's own coefficients, or centre, around the fused ones."""
    kind_of(model)
    return _draw(lambda: charts.shard_estimates(model), ax)


def outlier_share(model: Any, *, ax: Any = None) -> Any:
    """Plot the share of outliers in each shard. Of many shards, the worst are shown."""
    return _draw(lambda: charts.outlier_share(model), ax)


def scree(model: Any, *, ax: Any = None) -> Any:
    """Plot the share of the variance that each principal component explains."""
    _require(model, "pca", "scree needs a RobustPCA")
    return _draw(lambda: charts.scree(model), ax)


def scores(model: Any, X: Any, components: tuple[int, int] = (1, 2), *, ax: Any = None) -> Any:
    """Plot the rows on two principal components, which are counted from 1."""
    _require(model, "pca", "scores needs a RobustPCA")
    return _draw(lambda: charts.scores(model, digest(model, runs(model, X)), components), ax)


def _require(model: Any, kind: str, need: str) -> None:
    if kind_of(model) != kind:
        raise TypeError(f"{need}, not a {type(model).__name__}. Try outlier_map.")


def _draw(make: Callable[[], Chart], ax: Any) -> Any:
    """Look for Matplotlib before any row is read."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need Matplotlib: pip install matplotlib") from error
    chart = make()
    if ax is None:
        ax = pyplot.subplots(figsize=(6.4, 4.2), layout="constrained")[1]
    _draw_axes(ax, chart)
    for marks in chart.drawn():
        style = {"color": marks.colour, "label": marks.label or None}
        size, opacity = marks.look
        if marks.bars:
            ax.barh(marks.y, marks.x, height=0.7, **style)
        else:
            ax.plot(marks.x, marks.y, "o", ms=size, mew=0, alpha=opacity, rasterized=True, **style)
    for draw_rule, values in ((ax.axvline, chart.x_rules), (ax.axhline, chart.y_rules)):
        for value in values:
            draw_rule(value, color=NEUTRAL, linestyle="--", linewidth=1)
    _draw_legend(ax, chart)
    return ax


def _draw_axes(ax: Any, chart: Chart) -> None:
    # A dollar sign in a user's name must not start a formula.
    for name, axis in (("x", chart.x), ("y", chart.y)):
        if not axis.is_even:
            getattr(ax, f"set_{name}scale")("function", functions=(axis.forward, axis.inverse))
        ticks = axis.ticks()
        getattr(ax, f"set_{name}ticks")(list(ticks), list(ticks.values()), parse_math=False)
        getattr(ax, f"set_{name}label")(axis.label, parse_math=False)
        getattr(ax, f"set_{name}lim")(*axis.inverse(axis.limits))
    ax.spines[["top", "right"]].set_visible(False)


def _draw_legend(ax: Any, chart: Chart) -> None:
    """Put the title and the key above the plot, where they hide no point."""
    has_key = any(marks.label for marks in chart.drawn())
    ax.set_title(chart.title, loc="left", pad=24 if has_key else 6, parse_math=False)
    if has_key:
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
        key = ax.legend(ncols=2, frameon=False, handletextpad=0.4, handlelength=1, **place)
        for handle in key.legend_handles:
            handle.set_alpha(1)
            if hasattr(handle, "set_markersize"):
                handle.set_markersize(6)
