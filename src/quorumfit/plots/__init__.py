"""Diagnostic plots. Each returns the Matplotlib `Axes` that it drew on.

A plot of rows scores every row, in bounded memory. It draws up to 10,000 rows of each
colour, chosen at random, and always the 100 worst rows. X may be an array, a DataFrame or files.
y is an array or a column's name, and by default the column that the model was fitted to. Given
the `shards` of the fit, or files that are its shards, it marks the rows of the rejected ones.
"""

from typing import Any

from quorumfit.kinds import kind_of
from quorumfit.plots import charts
from quorumfit.plots.digest import digest
from quorumfit.plots.drawing import draw, draw_heading
from quorumfit.plots.figures import Chart
from quorumfit.plots.rows import runs

__all__ = ["outlier_map", "outlier_share", "residuals", "scores", "scree", "shard_estimates"]


def outlier_map(
    model: Any, X: Any, y: Any = None, *, shards: Any = None, exposure: Any = None, ax: Any = None
) -> Any:
    """Plot how far out each row lies against how badly it fits, with the cutoffs.

    For regression and classification, the features' robust distance against the outlier score.
    For PCA, the score distance against the orthogonal distance. For a covariance, the row's number
    against its robust distance.
    """
    kind_of(model)
    rows = runs(model, X, y, shards=shards, exposure=exposure)
    return _draw(charts.outlier_map(model, digest(model, rows)), ax)


def residuals(
    model: Any, X: Any, y: Any = None, *, shards: Any = None, exposure: Any = None, ax: Any = None
) -> Any:
    """Plot a regression's outlier scores, with their residuals' signs, against its fitted values.

    A score is the residual in scales of the noise at that fitted value. A row that lies far out
    in its features, and does not count, is drawn past the cutoff.
    """
    _require(model, "residuals", "RobustRegression")
    return _draw(
        charts.residuals(model, digest(model, runs(model, X, y, shards=shards, exposure=exposure))),
        ax,
    )


def shard_estimates(model: Any, *, ax: Any = None) -> Any:
    """Plot each shard's own coefficients, or centre, around the fused ones."""
    return _draw(charts.shard_estimates(model), ax)


def outlier_share(model: Any, *, ax: Any = None) -> Any:
    """Plot the share of outliers in each shard. Of many shards, the worst are shown."""
    return _draw(charts.outlier_share(model), ax)


def scree(model: Any, *, ax: Any = None) -> Any:
    """Plot the share of the variance that each principal component explains."""
    _require(model, "scree", "RobustPCA")
    return _draw(charts.scree(model), ax)


def scores(
    model: Any, X: Any, components: tuple[int, int] = (1, 2), *, shards: Any = None, ax: Any = None
) -> Any:
    """Plot the rows on two principal components, which are counted from 1."""
    _require(model, "scores", "RobustPCA")
    return _draw(charts.scores(model, digest(model, runs(model, X, shards=shards)), components), ax)


def _require(model: Any, plot: str, estimator: str) -> None:
    if plot not in kind_of(model).own_plots:
        raise TypeError(
            f"{plot} needs a {estimator}, not a {type(model).__name__}. Try outlier_map."
        )


def _draw(chart: Chart, ax: Any) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6.4, 4.2), layout="constrained")[1]
    draw(chart, ax)
    draw_heading(chart, ax)
    return ax
