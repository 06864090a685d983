"""`RobustPCA`."""

from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array

from quorumfit.data.source import is_dask
from quorumfit.estimators.scatter import ScatterEstimator
from quorumfit.estimators.scatter_summary import pca_summary
from quorumfit.estimators.summary import Summary
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.metric import ORTHOGONAL, SCORE


class RobustPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ScatterEstimator):
    """The principal components of the rows that are not errors, wherever those lie.

    The estimate is the plain PCA of the rows whose score and orthogonal distances are within their
    cutoffs. Rows with missing cells count, by EM. With many more columns than components, no
    matrix of columns by columns is formed.

    Parameters
    ----------
    n_components : int or None, default 2
        None keeps one for each column.
    scale : bool, default False
        Divide each column by its median absolute deviation first.
    trim : {"auto", "always"}, default "auto"
        "auto" cuts a tail only on evidence that it is error. "always" takes the rows to be normal,
        and keeps the classical cutoffs.
    max_outliers : float, default 0.5
        The largest share of rows that may be outliers, the paper's η. 0 gives plain PCA.
    n_shards : int or "auto", default "auto"
        How many shards to deal rows in memory into, when `fit` is given no `shards`.
    fusion : {"median", "mean"}, default "median"
        How the projectors on the shards' own components are combined.
    refine : bool, default True
        Vote and refine. False stops at the fusion: Algorithm 1 of Feng, Xu and Mannor (2014).
    engine : int, Executor or Dask client, optional
        Where the shards run. The default is a thread for each core.
    timeout : float, optional
        The seconds that a shard may take in one round.
    random_state : int, default 0

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        Orthonormal, each with its largest loading positive.
    explained_variance_, explained_variance_ratio_ : ndarray of shape (n_components,)
        Among the rows that were kept.
    noise_variance_ : float
        The mean variance in the other directions.
    mean_, scale_ : ndarray of shape (n_features,)
        The components are those of (X − mean_) / scale_. Without `scale` the scales are 1.
    n_components_ : int
    score_cutoff_, orthogonal_cutoff_ : float
        A row with either distance beyond its cutoff is an outlier.
    cutoff_ : float
        1, since `outlier_scores` are distances as multiples of their cutoffs.
    outlier_mask_ : ndarray of shape (n_rows,)
        Only for data in memory.
    shards_ : DataFrame
        Each shard's size, share of outliers and status.
    notes_ : list of str
        What was left out, and what is degenerate.
    """

    def __init__(
        self,
        n_components: int | None = 2,
        *,
        scale: bool = False,
        trim: str = "auto",
        max_outliers: float = 0.5,
        n_shards: int | str = "auto",
        fusion: str = "median",
        refine: bool = True,
        engine: Any = None,
        timeout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.trim = trim
        self.max_outliers = max_outliers
        self.n_shards = n_shards
        self.fusion = fusion
        self.refine = refine
        self.engine = engine
        self.timeout = timeout
        self.random_state = random_state

    def transform(self, X: Any) -> Any:
        """Return the rows' scores on the components. A gap is filled from the rest of its row."""
        self._require_fit()
        loadings = np.ascontiguousarray((self.components_ / self.scale_).T)
        return self._map_rows(partial(self._fit.project, loadings), X)

    def inverse_transform(self, X: Any) -> Any:
        """Return the points, in the original columns, that have these scores."""
        self._require_fit()
        if is_dask(X):
            scores = X.to_dask_array() if hasattr(X, "columns") else X
        else:
            scores = check_array(X, dtype=[np.float64, np.float32], ensure_all_finite=False)
        if scores.shape[1] != self.n_components_:
            raise ValueError(
                f"X has {scores.shape[1]} columns, but there are {self.n_components_} components. "
                "Pass what transform returned."
            )
        return scores @ (self.components_ * self.scale_) + self.mean_

    def score_distances(self, X: Any) -> Any:
        """Return each row's distance from the centre along the components, in their deviations."""
        self._require_fit()
        return self._map_rows(partial(self._fit.distances, SCORE, 1.0), X)

    def orthogonal_distances(self, X: Any) -> Any:
        """Return each row's distance from its projection on the components, after any scaling."""
        self._require_fit()
        return self._map_rows(partial(self._fit.distances, ORTHOGONAL, self._unit), X)

    def summary(self) -> Summary:
        """Return the loadings, and the variance that each component explains."""
        self._require_fit()
        return pca_summary(self)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    @property
    def _unit(self) -> float:
        """One unit of the fit's frame, in the units of the scores."""
        return float(self._fit.problem.frame.scale[0] / self.scale_[0])

    def _shape(self, n_columns: int) -> tuple[int, bool]:
        count = n_columns if self.n_components is None else self.n_components
        is_count = isinstance(count, Integral) and 1 <= count <= n_columns
        self._require("n_components", is_count, f"a whole number from 1 to n_features={n_columns}")
        return int(count), bool(self.scale)

    def _adopt(self, fit: ScatterFit) -> None:
        self._fit, settings = fit, fit.problem.settings
        count, whole = settings.n_components, fit.estimate
        leading = replace(whole, axes=whole.axes[:, :count], eigenvalues=whole.eigenvalues[:count])
        self.mean_ = fit.location
        self.scale_ = fit.problem.frame.scale if settings.own_scales else np.ones(len(self.mean_))
        self.components_ = np.ascontiguousarray(leading.axes.T)
        self.n_components_ = count
        with np.errstate(over="ignore"):
            self.explained_variance_ = np.square(np.sqrt(leading.eigenvalues) * self._unit)
            self.noise_variance_ = float(np.square(np.sqrt(leading.noise) * self._unit))
        total = max(whole.variances.sum(), leading.eigenvalues.sum())
        self.explained_variance_ratio_ = leading.eigenvalues / (total or 1)
        self.score_cutoff_ = fit.cutoff(SCORE)
        self.orthogonal_cutoff_ = fit.cutoff(ORTHOGONAL) * self._unit
        self.cutoff_ = 1.0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
