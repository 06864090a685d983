"""`RobustRegression`."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from quorumfit.contracts import Layout
from quorumfit.data.encoding import layout_of
from quorumfit.data.schema import Schema
from quorumfit.estimators.coefficients import (
    level_starts,
    shown_terms,
    term_names,
    term_table,
)
from quorumfit.estimators.streaming import StreamingEstimator
from quorumfit.estimators.summary import Summary, format_number, row_facts, t_quantile
from quorumfit.models.regression import applying
from quorumfit.models.regression.findings import degeneracies
from quorumfit.models.regression.model import RegressionModel, Settings
from quorumfit.models.regression.pooling import RegressionPooling, widen
from quorumfit.models.regression.result import RegressionFit


class RobustRegression(RegressorMixin, StreamingEstimator):
    """Linear regression that ignores up to half of the rows, wherever they lie.

    Each shard proposes a high-breakdown fit, all rows vote on the candidates, and the winner is
    refined with Tukey's biweight on pooled sums. With `refine=False` it is Algorithm 1 of Feng,
    Xu and Mannor, *Distributed Robust Learning* (2014).

    Parameters
    ----------
    fit_intercept : bool, default=True
        Without an intercept, the first category column keeps all its levels.
    alpha : float, default=0.0
        The ridge penalty, as in scikit-learn's `Ridge`.
    max_outliers : float, default=0.5
        The largest share of rows that may be outliers, the paper's η. Zero is least squares.
    n_shards : int or "auto", default="auto"
        How many shards to deal the rows into when `fit` is given no `shards`.
    fusion : {"median", "mean"}, default="median"
        How the shards' fits become one.
    refine : bool, default=True
        Whether to vote and refine after fusing.
    engine : None, int, Executor or Dask client, default=None
        Where shards run. None is one thread a core, and a number is that many threads.
    timeout : float, optional
        Seconds that a shard may take in a round.
    random_state : int, RandomState, Generator or None, default=0
        Seeds the dealing and sampling of rows.

    Attributes
    ----------
    coef_, stderr_, coef_names_, estimable_ : ndarray of shape (n_coefficients,)
        In the order of the columns, with one entry for each level after a category's first.
        A coefficient that is not estimable is 0, and its standard error is NaN.
    intercept_, intercept_stderr_ : float
    scale_ : float
        The standard deviation of the inliers' residuals. Zero for an exact fit.
    cutoff_ : float
        A row is an outlier when its residual is more than this many scales.
    r_squared_ : float
        The share of the inliers' variance that the fit explains.
    outlier_mask_ : ndarray of shape (n_rows,)
        One flag an input row, for data in memory.
    shards_ : DataFrame
        Each shard's rows, share of outliers, status and the reason for it.
    n_rows_, n_missing_, n_outliers_, n_rounds_, bytes_sent_ : int
    notes_ : list of str
        What was left out or degenerate. Each note is also raised as a `QuorumWarning`.
    """

    _targets = "number"
    _fit: RegressionFit

    def __init__(
        self,
        fit_intercept: bool = True,
        alpha: float = 0.0,
        *,
        max_outliers: float = 0.5,
        n_shards: int | str = "auto",
        fusion: str = "median",
        refine: bool = True,
        engine: Any = None,
        timeout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.max_outliers = max_outliers
        self.n_shards = n_shards
        self.fusion = fusion
        self.refine = refine
        self.engine = engine
        self.timeout = timeout
        self.random_state = random_state

    def predict(self, X: Any) -> Any:
        """Return one prediction a row; NaN for a row with a missing or infinite value."""
        self._require_fit()
        return self._map_rows(partial(self._fit.linear.predict, self._starts), X)

    def predict_interval(self, X: Any, level: float = 0.95) -> Any:
        """Return limits, of shape (n_rows, 2), that hold a new clean response with this chance.

        They assume that the noise is normal, with one variance for all rows.
        """
        self._require_fit()
        width = t_quantile(level, self._fit.linear.dof)
        return self._map_rows(partial(applying.intervals, self._fit, self._starts, width), X)

    def outlier_scores(self, X: Any, y: Any) -> Any:
        """Return the size of each row's residual, in scales; NaN for an incomplete row."""
        self._require_fit()
        return self._map_rows(partial(applying.scores, self._fit, self._starts), X, y)

    def flag_outliers(self, X: Any, y: Any) -> Any:
        """Flag the rows whose score is above `cutoff_`."""
        return self.outlier_scores(X, y) > self.cutoff_

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the ordinary R² of the complete rows, outliers included, as scikit-learn does."""
        self._require_fit()
        pairs = np.asarray(self._map_rows(partial(applying.pairs, self._fit, self._starts), X, y))
        complete = np.isfinite(pairs).all(axis=1)
        weights = None if sample_weight is None else np.asarray(sample_weight)[complete]
        return float(r2_score(*pairs[complete].T, sample_weight=weights))

    def conf_int(self, level: float = 0.95, clustered: bool = False) -> pd.DataFrame:
        """Return the `lower` and `upper` confidence limits of the intercept and coefficients."""
        return self.summary(level, clustered).table[["lower", "upper"]]

    def summary(self, level: float = 0.95, clustered: bool = False) -> Summary:
        """Return the coefficients with standard errors, p-values and confidence limits.

        The errors are sandwich estimates, which allow for unequal variances. With `clustered`
        they also allow for shards that differ as wholes, and need a good number of shards.
        """
        self._require_fit()
        facts = row_facts(self) | {
            "Residual scale": format_number(self.scale_),
            "Robust R²": f"{self.r_squared_:.4f}",
            "Intervals": f"{100 * level:g}%" + (", clustered by shard" if clustered else ""),
        }
        table = term_table(self.schema_, self._fit.linear, level, clustered)
        title = f"Robust regression of {self.schema_.targets[0].name}"
        return Summary(title, facts, table, self.notes_)

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> RegressionModel:
        is_penalty = isinstance(self.alpha, Real) and 0 <= float(self.alpha) < np.inf
        self._require("alpha", is_penalty, "a number that is not negative")
        settings = Settings(
            fit_intercept=bool(self.fit_intercept),
            alpha=float(self.alpha),
            max_outliers=float(self.max_outliers),
            fusion=self.fusion,
            refine=self.refine,
        )
        return RegressionModel(settings, layout, term_names(schema), n_shards, seed)

    def _adopt(self, fit: RegressionFit) -> None:
        self._fit, self._starts = fit, level_starts(self.schema_)
        shown, names = shown_terms(self.schema_, fit.linear), term_names(self.schema_)
        coefficients, errors = fit.linear.coefficients(), fit.linear.standard_errors()
        self.intercept_, self.coef_ = float(coefficients[0]), coefficients[shown]
        self.intercept_stderr_, self.stderr_ = float(errors[0]), errors[shown]
        self.coef_names_ = np.array([names[term] for term in shown], dtype=object)
        self.estimable_ = fit.linear.estimable[shown]
        self.scale_, self.cutoff_, self.r_squared_ = fit.scale, fit.cutoff, fit.r_squared

    def _pooling(self, schema: Schema) -> RegressionPooling:
        return RegressionPooling(layout_of(schema), bool(self.fit_intercept), float(self.alpha))

    def _degeneracies(self) -> list[str]:
        return degeneracies(self._fit, term_names(self.schema_), self.n_rows_, self.n_outliers_)

    def _widen(self, fit: RegressionFit, old: Schema, new: Schema) -> RegressionFit:
        if old == new:
            return fit
        positions = list(range(1 + len(new.numbers)))
        for start, was, now in zip(level_starts(new), old.categories, new.categories, strict=True):
            positions += list(start + pd.Index(now.levels).get_indexer(was.levels))
        return widen(fit, np.array(positions), len(term_names(new)))
