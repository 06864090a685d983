"""`RobustCovariance`."""

from typing import Any

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.estimators.scatter import ScatterEstimator
from quorumfit.estimators.scatter_summary import covariance_summary
from quorumfit.estimators.summary import Summary
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.metric import SCORE


class RobustCovariance(ScatterEstimator):
    """The mean and covariance of the rows that are not errors, wherever those lie.

    The estimate is the plain one from the rows within a Mahalanobis cutoff. Rows with missing
    cells count, by EM. It follows a change of any column's unit or origin.

    Parameters
    ----------
    trim : {"auto", "always"}, default "auto"
        "auto" cuts a tail only on evidence that it is error. "always" takes the rows to be normal,
        and keeps the classical cutoffs.
    max_outliers : float, default 0.5
        The largest share of rows that may be outliers, the paper's η. 0 gives the plain estimate.
    n_shards : int or "auto", default "auto"
        How many shards to deal rows in memory into, when `fit` is given no `shards`.
    fusion : {"median", "mean"}, default "median"
        How the shards' own fits are combined.
    refine : bool, default True
        Vote and refine. False stops at the fusion: Algorithm 1 of Feng, Xu and Mannor (2014).
    engine : int, Executor or Dask client, optional
        Where the shards run. The default is a thread for each core.
    timeout : float, optional
        The seconds that a shard may take in one round.
    random_state : int, default 0

    Attributes
    ----------
    location_ : ndarray of shape (n_features,)
    covariance_ : ndarray of shape (n_features, n_features)
        Positive semidefinite.
    precision_ : ndarray of shape (n_features, n_features)
        Its inverse, or a generalised inverse if it is singular.
    rank_ : int
        The number of dimensions that the fitted rows span.
    cutoff_ : float
        The robust distance, not squared, beyond which a row is an outlier.
    outlier_mask_ : ndarray of shape (n_rows,)
        Only for data in memory.
    shards_ : DataFrame
        Each shard's size, share of outliers and status.
    notes_ : list of str
        What was left out, and what is degenerate.
    """

    def __init__(
        self,
        *,
        trim: str = "auto",
        max_outliers: float = 0.5,
        n_shards: int | str = "auto",
        fusion: str = "median",
        refine: bool = True,
        engine: Any = None,
        timeout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.trim = trim
        self.max_outliers = max_outliers
        self.n_shards = n_shards
        self.fusion = fusion
        self.refine = refine
        self.engine = engine
        self.timeout = timeout
        self.random_state = random_state

    def mahalanobis(self, X: Any) -> Any:
        """Return each row's squared Mahalanobis distance under `precision_`, as scikit-learn does.

        An incomplete row gets the distance of the cells that it has.
        A singular covariance cannot see how far a row lies off its hyperplane; `outlier_scores`
        can.
        """
        self._require_fit()
        return self._map_rows(self._fit.mahalanobis, X)

    def summary(self) -> Summary:
        """Return the location and the covariance matrix, by column name."""
        self._require_fit()
        return covariance_summary(self)

    def _shape(self, n_columns: int) -> tuple[int, bool]:
        return n_columns, True

    def _adopt(self, fit: ScatterFit) -> None:
        self._fit = fit
        estimate, scale, whitener = fit.estimate, fit.problem.frame.scale, fit.whitener()
        varying = estimate.variances[:, None] > 0
        self.location_ = fit.location
        self.covariance_ = _square(estimate.root.T * varying, scale)
        self.precision_ = _square(whitener * varying, 1 / scale)
        self.rank_ = whitener.shape[1]
        self.cutoff_ = fit.cutoff(SCORE)


def _square(root: Floats, factors: Floats) -> Floats:
    """Return root rootᵀ in other units. What floats cannot hold becomes infinite, and never NaN."""
    with np.errstate(over="ignore"):
        matrix = root @ root.T * factors * factors[:, None]
    return np.minimum(matrix, matrix.T)  # Rounding differs on the two sides of the diagonal.
