"""What the estimators of the generalised linear model share."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from quorumfit.contracts import Layout
from quorumfit.data.encoding import layout_of
from quorumfit.data.schema import Schema
from quorumfit.estimators.coefficients import level_starts, shown_terms, term_names
from quorumfit.estimators.streaming import StreamingEstimator
from quorumfit.estimators.summary import Summary
from quorumfit.models.glm.findings import degeneracies
from quorumfit.models.glm.fit import GlmFit
from quorumfit.models.glm.model import GlmModel
from quorumfit.models.glm.pool import Pool
from quorumfit.models.glm.pooling import GlmPooling
from quorumfit.models.glm.problem import Settings


class LinearEstimator(StreamingEstimator):
    """A subclass supplies the family, through `_settings`, and its own predictions."""

    alpha: Any
    fit_intercept: bool
    max_outliers: float
    refine: bool
    _fit: GlmFit

    def _settings(self, schema: Schema) -> Settings:
        raise NotImplementedError

    def summary(self, level: float = 0.95, clustered: bool = False) -> Summary:
        raise NotImplementedError

    def outlier_scores(self, X: Any, y: Any) -> Any:
        """Return one score a row, above `cutoff_` for an outlier; NaN for an incomplete row.

        For a regression it is the size of the residual, in scales of the noise at that fitted
        value. For a classifier it is the chance that the label, or the most doubtful tag, is
        wrong. A row that lies far out in its features, and does not count, is above the cutoff.
        """
        self._require_fit()
        return self._map_rows(self._fit.outlier_scores, X, y)

    def flag_outliers(self, X: Any, y: Any) -> Any:
        """Flag the rows whose score is above `cutoff_`."""
        return self.outlier_scores(X, y) > self.cutoff_

    def conf_int(self, level: float = 0.95, clustered: bool = False) -> pd.DataFrame:
        """Return the `lower` and `upper` confidence limits of the intercept and coefficients."""
        return self.summary(level, clustered).table[["lower", "upper"]]

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> GlmModel:
        return GlmModel(self._settings(schema), layout, term_names(schema), n_shards, seed)

    def _common_settings(self) -> dict[str, Any]:
        return {
            "fit_intercept": bool(self.fit_intercept),
            "max_outliers": float(self.max_outliers),
            "fusion": self.fusion,
            "refine": bool(self.refine),
        }

    def _has_penalty(self) -> bool:
        return isinstance(self.alpha, Real) and 0 <= float(self.alpha) < np.inf

    def _adopt(self, fit: GlmFit) -> None:
        """Set a row of each attribute for each predictor."""
        shown, names = shown_terms(self.schema_, fit.predictors[0]), term_names(self.schema_)
        coefficients = np.array([one.coefficients() for one in fit.predictors])
        errors = np.array([one.standard_errors() for one in fit.predictors])
        self.intercept_: Any = coefficients[:, 0]
        self.intercept_stderr_: Any = errors[:, 0]
        self.coef_, self.stderr_ = coefficients[:, shown], errors[:, shown]
        self.coef_names_ = np.array([names[term] for term in shown], dtype=object)
        self.estimable_ = fit.predictors[0].estimable[shown]
        self._fit, self.cutoff_ = fit, fit.cutoff

    def _degeneracies(self) -> list[str]:
        return degeneracies(self._fit, term_names(self.schema_), self.n_rows_, self.n_outliers_)

    def _pooling(self, schema: Schema) -> GlmPooling:
        return GlmPooling(layout_of(schema))

    def _reduced(self) -> Pool:
        return Pool.of(self._fit)

    def _expanded(self, pooled: Pool, pooling: GlmPooling) -> GlmFit:
        return pooling.fit(pooled)

    def _widen(self, pooled: Pool, old: Schema, new: Schema) -> Pool:
        if old.categories == new.categories:
            return pooled
        positions = list(range(1 + len(new.numbers)))
        for start, was, now in zip(level_starts(new), old.categories, new.categories, strict=True):
            positions += list(start + pd.Index(now.levels).get_indexer(was.levels))
        return pooled.widened(np.array(positions), len(term_names(new)))
