"""`RobustRegression`."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from quorumfit.contracts import Layout
from quorumfit.data.schema import Schema
from quorumfit.estimators.base import QuorumEstimator
from quorumfit.estimators.coefficients import (
    level_starts,
    linear_predictor,
    shown_terms,
    term_names,
)
from quorumfit.models.regression.model import RegressionModel, Settings
from quorumfit.models.regression.result import RegressionFit


class RobustRegression(RegressorMixin, QuorumEstimator):
    """Linear regression that ignores up to half of the rows, wherever they lie."""

    _targets = "number"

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
        """Return one prediction a row, NaN for a row with a missing or infinite value."""
        self._require_fit()
        starts = level_starts(self.schema_)
        return self._map_rows(partial(linear_predictor, self._fit.linear, starts), X)

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> RegressionModel:
        is_penalty = isinstance(self.alpha, Real) and 0 <= float(self.alpha) < np.inf
        self._require("alpha", is_penalty, "a number that is not negative")
        settings = Settings(
            bool(self.fit_intercept),
            float(self.alpha),
            float(self.max_outliers),
            self.fusion,
            self.refine,
        )
        return RegressionModel(settings, layout, term_names(schema), n_shards, seed)

    def _adopt(self, fit: RegressionFit) -> None:
        self._fit = fit
        shown, names = shown_terms(self.schema_, fit.linear), term_names(self.schema_)
        coefficients, errors = fit.linear.coefficients(), fit.linear.standard_errors()
        self.intercept_, self.coef_ = float(coefficients[0]), coefficients[shown]
        self.intercept_stderr_, self.stderr_ = float(errors[0]), errors[shown]
        self.coef_names_ = np.array([names[term] for term in shown], dtype=object)
        self.estimable_ = fit.linear.estimable[shown]
        self.scale_, self.cutoff_, self.r_squared_ = fit.scale, fit.cutoff, fit.r_squared
