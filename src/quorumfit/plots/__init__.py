"""Diagnostic plots. Each returns the Matplotlib `Axes` that it drew on.

A plot of rows scores every row, in bounded memory. It draws up to 10,000 inliers and 10,000
outliers chosen at random, and always the 100 worst rows. X may be an array, a DataFrame or files.
y is an array or a column's name, and by default the column that the model was fitted to.
"""

from typing import Any

from quorumfit.plots import charts
from quorumfit.plots.digest import digest
from quorumfit.plots.drawing import draw, draw_heading
from quorumfit.plots.figures import Chart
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
    return _draw(charts.outlier_map(model, digest(model, rows)), ax)


def residuals(model: Any, X: Any, y: Any = None, *, ax: Any = None) -> Any:
    """Plot a regression's residuals, in scales, against its fitted values."""
    _require(model, "regression", "residuals needs a RobustRegression")
    return _draw(charts.residuals(model, digest(model, runs(model, X, y))), ax)


def shard_estimates(model: Any, *, ax: Any = None) -> Any:
    """Plot each shard's own coefficients, or centre, around the fused ones."""
    kind_of(model)
    return _draw(charts.shard_estimates(model), ax)


def outlier_share(model: Any, *, ax: Any = None) -> Any:
    """Plot the share of outliers in each shard. Of many shards, the worst are shown."""
    return _draw(charts.outlier_share(model), ax)


def scree(model: Any, *, ax: Any = None) -> Any:
    """Plot the share of the variance that each principal component explains."""
    _require(model, "pca", "scree needs a RobustPCA")
    return _draw(charts.scree(model), ax)


def scores(model: Any, X: Any, components: tuple[int, int] = (1, 2), *, ax: Any = None) -> Any:
    """Plot the rows on two principal components, which are counted from 1."""
    _require(model, "pca", "scores needs a RobustPCA")
    return _draw(charts.scores(model, digest(model, runs(model, X)), components), ax)


def _require(model: Any, kind: str, need: str) -> None:
    if kind_of(model) != kind:
        raise TypeError(f"{need}, not a {type(model).__name__}. Try outlier_map.")


def _draw(chart: Chart, ax: Any) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6.4, 4.2), layout="constrained")[1]
    draw(chart, ax)
    draw_heading(chart, ax)
    return ax
