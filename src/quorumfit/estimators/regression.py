"""`RobustRegression`."""

from functools import partial
from typing import Any

from sklearn.base import RegressorMixin

from quorumfit.data.schema import Schema
from quorumfit.estimators.linear import NumericEstimator
from quorumfit.estimators.summary import check_level, format_number
from quorumfit.models.glm.fit import GlmFit
from quorumfit.models.glm.gaussian import Gaussian
from quorumfit.models.glm.problem import Settings


class RobustRegression(RegressorMixin, NumericEstimator):
    """Least squares on the rows that are not errors, though up to half of them are.

    Each shard proposes a high-breakdown fit, and all rows vote on the candidates. From the winner
    the fit takes in rows until it meets evidence against them, so a long honest tail counts. With
    `refine=False` it is Algorithm 1 of Feng, Xu and Mannor, *Distributed Robust Learning* (2014).

    Parameters
    ----------
    fit_intercept : bool, default=True
        Without an intercept, the first category column keeps all its levels.
    alpha : float, default=0.0
        The ridge penalty, as in scikit-learn's `Ridge`.
    formula : str, optional
        The target and the terms, as in "log(y) ~ bs(x, df=5) + a:b". Then `fit` needs no y.
    max_outliers : float, default=0.5
        The largest share of rows that may be outliers, the paper's η. Zero is least squares.
    trim : {"auto", "always"}, default="auto"
        "auto" trims a tail only on evidence that it is error. "always" takes the noise to be
        normal, and gives the classical MM estimate, as R's `lmrob` does.
    site_effects : bool, default=False
        Whether each shard has an intercept of its own. The slopes are then those within sites.
    weight_kind : {"frequency", "precision", "survey"}, default="frequency"
        What `sample_weight` is: a number of identical rows; one over the variance of the row's
        noise; or the number of unsampled rows that it stands for.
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
        A row is an outlier when its residual is more than this many scales of the noise at its
        fitted value.
    r_squared_ : float
        The share of the inliers' variance that the fit explains.
    site_effects_ : Series
        With `site_effects`, each site's level beyond `intercept_`, shrunk if the site is small.
    outlier_mask_ : ndarray of shape (n_rows,)
        One flag an input row, for data in memory.
    shards_ : DataFrame
        Each shard's rows, share of outliers, status and the reason for it.
    n_rows_, n_missing_, n_outliers_, n_rounds_, bytes_sent_ : int
    notes_ : list of str
        What was left out or degenerate. Each note is also raised as a `QuorumWarning`.
    """

    def __init__(
        self,
        fit_intercept: bool = True,
        alpha: float = 0.0,
        *,
        formula: str | None = None,
        max_outliers: float = 0.5,
        trim: str = "auto",
        site_effects: bool = False,
        weight_kind: str = "frequency",
        n_shards: int | str = "auto",
        fusion: str = "median",
        refine: bool = True,
        engine: Any = None,
        timeout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.formula = formula
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.max_outliers = max_outliers
        self.trim = trim
        self.site_effects = site_effects
        self.weight_kind = weight_kind
        self.n_shards = n_shards
        self.fusion = fusion
        self.refine = refine
        self.engine = engine
        self.timeout = timeout
        self.random_state = random_state

    def predict(self, X: Any, shards: Any = None) -> Any:
        """Return one prediction a row; NaN for a row with a missing or infinite value.

        With site effects, `shards` gives each row's site: by default the column that did in the
        fit. A site that the fit never saw has the typical level.
        """
        self._require_fit()
        return self._map_rows(self._fit.means, X, shards=shards)

    def predict_interval(self, X: Any, level: float = 0.95, shards: Any = None) -> Any:
        """Return limits, of shape (n_rows, 2), that hold a new clean response with this chance.

        They follow the size and skew that the residuals have at that fitted value.
        """
        self._require_fit()
        check_level(level)
        return self._map_rows(partial(self._fit.intervals, level), X, shards=shards)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, shards: Any = None) -> float:
        """Return the ordinary R² of the complete rows, outliers included, as scikit-learn does."""
        from sklearn.metrics import r2_score  # It would add a twentieth to the command's start.

        self._require_fit()
        pairs, weights = self._rows_to_score(self._fit.pairs, X, y, sample_weight, shards=shards)
        return float(r2_score(*pairs.T, sample_weight=weights))

    def _title(self) -> str:
        return f"Robust regression of {self.schema_.design.targets[0].name}"

    def _facts(self) -> dict[str, str]:
        return {"Residual scale": format_number(self.scale_), "Robust R²": f"{self.r_squared_:.4f}"}

    def _settings(self, schema: Schema) -> Settings:
        self._require("trim", self.trim in ("auto", "always"), '"auto" or "always"')
        return Settings(
            Gaussian(), 1, always_trim=self.trim == "always", **self._common_settings(schema)
        )

    def _adopt(self, fit: GlmFit) -> None:
        super()._adopt(fit)
        self.scale_ = fit.scale
