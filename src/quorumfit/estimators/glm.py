"""`RobustGLM`."""

from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from quorumfit.contracts import Block, Layout
from quorumfit.data.encoding import Request
from quorumfit.data.frames import to_pandas
from quorumfit.data.schema import Column, Schema
from quorumfit.data.source import Source, is_files
from quorumfit.estimators.linear import NumericEstimator
from quorumfit.estimators.streaming import Batch
from quorumfit.estimators.summary import format_number
from quorumfit.models.glm.fit import GlmFit
from quorumfit.models.glm.problem import Settings
from quorumfit.models.glm.tweedie import Tweedie

_POWERS = {"poisson": 1.0, "gamma": 2.0, "tweedie": 1.5}


class RobustGLM(RegressorMixin, NumericEstimator):
    """A model of counts or amounts, fitted to the rows that are not errors.

    The expected target is exposure × exp(intercept + X @ coef). With nothing wrong in the data,
    this is the maximum likelihood fit. Only the mean must be right: standard errors are sandwich
    estimates, so counts may be overdispersed or mostly zero.

    Parameters
    ----------
    family : {"poisson", "gamma", "tweedie"}, default="poisson"
        For counts, for positive amounts, and for amounts that may be zero. A target that the
        family cannot have, such as a negative count, is an outlier.
    power : float, optional
        For "tweedie", the power of the mean to which the variance is proportional: from 1 to 2,
        and by default 1.5.
    formula : str, optional
        The target and the terms, as in "log(y) ~ bs(x, df=5) + a:b". Then `fit` needs no y.
    fit_intercept, alpha, max_outliers, site_effects, weight_kind, n_shards, engine, timeout, \
random_state
        As for `RobustRegression`. The penalty is added to the sum of half the rows' deviances.

    Attributes
    ----------
    coef_, stderr_, coef_names_, estimable_, intercept_, intercept_stderr_, site_effects_
        As for `RobustRegression`, in the logarithm of the mean.
    dispersion_ : float
        Pearson's estimate, from the inliers. It is 1 for Poisson counts.
    r_squared_ : float
        The share of the inliers' deviance that the fit explains.
    cutoff_, outlier_mask_, shards_, notes_, n_rows_, n_missing_, n_outliers_, n_rounds_
        As for `RobustRegression`.
    """

    # A shard's own fit is only a start here, so the paper's one-round algorithm does not apply.
    fusion, refine = "median", True
    _most_rows_held = 20_000

    def __init__(
        self,
        family: str = "poisson",
        *,
        formula: str | None = None,
        power: float | None = None,
        fit_intercept: bool = True,
        alpha: float = 0.0,
        max_outliers: float = 0.5,
        site_effects: bool = False,
        weight_kind: str = "frequency",
        n_shards: int | str = "auto",
        engine: Any = None,
        timeout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.family = family
        self.power = power
        self.formula = formula
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.max_outliers = max_outliers
        self.site_effects = site_effects
        self.weight_kind = weight_kind
        self.n_shards = n_shards
        self.engine = engine
        self.timeout = timeout
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        shards: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Fit the model, as `RobustRegression.fit` does.

        `exposure` is each row's time or size at risk: an array, or the name of a column. A row
        whose exposure is not positive is left out, and counted in `n_missing_`.
        """
        request = self._request(y, sample_weight, shards)
        return self._fit_request(X, request._replace(exposure=exposure))

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, exposure: Any = None
    ) -> Self:
        """Learn from one more batch, as `RobustRegression.partial_fit` does.

        A batch is held until there are ten positive targets a feature, up to 20,000 rows.
        """
        self._learn_batch(X, y, sample_weight, exposure)
        if isinstance(exposure, str) and hasattr(self, "schema_"):
            self.schema_ = replace(self.schema_, exposure=Column(exposure))
        return self

    def predict(self, X: Any, shards: Any = None, exposure: Any = None) -> Any:
        """Return each row's expected target; NaN for a row with a missing or infinite value.

        `shards` and `exposure` are by default the columns that they were in the fit. Without an
        exposure, the result is the rate for one unit of it.
        """
        self._require_fit()
        return self._map_rows(self._fit.means, X, shards=shards, exposure=exposure)

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        shards: Any = None,
        exposure: Any = None,
    ) -> float:
        """Return D², the share of the deviance explained, over all rows that the family admits."""
        from sklearn.metrics import d2_tweedie_score

        self._require_fit()
        pairs, weights = self._rows_to_score(
            self._fit.pairs, X, y, sample_weight, shards=shards, exposure=exposure
        )
        rows = (family := self._family()).admits(pairs[:, 0])
        return float(
            d2_tweedie_score(*pairs[rows].T, sample_weight=weights[rows], power=family.power)
        )

    def _family(self) -> Tweedie:
        self._require("family", self.family in tuple(_POWERS), '"poisson", "gamma" or "tweedie"')
        power = _POWERS[self.family] if self.power is None else self.power
        if self.family == "tweedie":
            self._require("power", isinstance(power, Real) and 1 <= power <= 2, "from 1 to 2")
        else:
            self._require(
                "power", power == _POWERS[self.family], 'None unless the family is "tweedie"'
            )
        return Tweedie(float(power))

    def _settings(self, schema: Schema) -> Settings:
        return Settings(self._family(), 1, **self._common_settings(schema))

    def _with_roles(
        self, schema: Schema, layout: Layout, source: Source, request: Request
    ) -> Schema:
        schema = super()._with_roles(schema, layout, source, request)
        if (exposure := request.exposure) is None:
            return schema
        return replace(schema, exposure=Column(exposure if isinstance(exposure, str) else None))

    def _check_beside(
        self, X: Any, y: Any, shards: Any = None, sample_weight: Any = None, exposure: Any = None
    ) -> None:
        super()._check_beside(X, y, shards)
        column = self.schema_.exposure
        if column is None or y is None or exposure is not None or isinstance(X, Block):
            return
        if column.name is None or not (is_files(X) or column.name in getattr(X, "columns", ())):
            raise ValueError(
                "The model was fitted with exposures, so targets need theirs. Pass exposure=."
            )

    def _fit_batch(self, rows: Batch) -> Self:
        table, y, weights, exposure = rows
        return self._for_batch().fit(table, y, weights, exposure=exposure)

    def _is_small(self, rows: Batch) -> bool:
        """A fit to few events is biased, and pooling many such fits does not mend that."""
        n_events = int(np.count_nonzero(np.asarray(to_pandas(rows[1])) != 0))
        return n_events < self._enough_rows(rows) and len(rows[0]) < self._most_rows_held

    def _adopt(self, fit: GlmFit) -> None:
        super()._adopt(fit)
        self.dispersion_ = fit.scale**2

    def _title(self) -> str:
        family = self.family.capitalize() + f" (power {self._family().power:g})" * (
            self.family == "tweedie"
        )
        return f"Robust {family} regression of {self.schema_.design.targets[0].name}"

    def _facts(self) -> dict[str, str]:
        exposure = self.schema_.exposure
        return {
            "Coefficients": "in the log mean"
            + (f", per unit of {exposure.name or 'exposure'}" if exposure else ""),
            "Dispersion": format_number(self.dispersion_),
            "Deviance explained": f"{self.r_squared_:.4f}",
        }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags
