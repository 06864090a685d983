"""The paper's base learners, both built on the trimmed inner product."""

from numbers import Integral
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from quorumfit.contracts import Floats


def trimmed_inner_products(a: Floats, b: Floats, max_outliers: float) -> Floats:
    """Return Σaᵢbᵢ along the last axis, less the share `max_outliers` of terms largest in size."""
    if not 0 <= max_outliers <= 0.5:
        raise ValueError(f"max_outliers must be a share from 0 to 0.5, not {max_outliers}.")
    with np.errstate(over="ignore"):  # a term that overflows is the first to be trimmed
        terms = np.multiply(a, b, order="C")
    sizes = np.abs(terms)
    n_kept = terms.shape[-1] - int(max_outliers * terms.shape[-1] + 1e-9)
    cutoff = np.partition(sizes, n_kept - 1)[..., n_kept - 1, None]
    below, tied = sizes < cutoff, sizes == cutoff
    # Terms tied at the cutoff share the places that are left, so row order does not matter.
    tied_share = (n_kept - below.sum(axis=-1)) / tied.sum(axis=-1)
    return np.where(below, terms, 0).sum(axis=-1) + tied_share * terms.sum(axis=-1, where=tied)


class TrimmedRegression(RegressorMixin, BaseEstimator):
    """Regression on uncorrelated features, one trimmed inner product a coefficient.

    This is the RoTR estimator of Chen, Caramanis and Mannor (2013), without its sparsity step.
    They assume standardised features; here each ⟨xⱼ, y⟩ is divided by the trimmed ⟨xⱼ, xⱼ⟩.
    Trimming biases the coefficients even on clean data, and correlated features get wrong ones:
    it is here to reproduce the paper, and `RobustRegression` is the one to use.

    Parameters
    ----------
    max_outliers : float, default 0.1
        The share of terms trimmed from each inner product, the paper's η.
    fit_intercept : bool, default True
        Centre on the medians first, and take the median residual as the intercept.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        Zero for a feature that has no spread left after trimming.
    intercept_ : float
    """

    def __init__(self, max_outliers: float = 0.1, *, fit_intercept: bool = True) -> None:
        self.max_outliers = max_outliers
        self.fit_intercept = fit_intercept

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit on rows that are all in memory."""
        rows, targets = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        columns, response = rows.T, targets.astype(np.float64)
        if self.fit_intercept:
            columns, response = (rows - np.median(rows, axis=0)).T, response - np.median(response)
        moments = trimmed_inner_products(columns, response, self.max_outliers)
        spreads = trimmed_inner_products(columns, columns, self.max_outliers)
        self.coef_ = np.divide(moments, spreads, out=np.zeros_like(moments), where=spreads > 0)
        residuals = targets - rows @ self.coef_
        self.intercept_ = float(np.median(residuals)) if self.fit_intercept else 0.0
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Return the fitted response of each row."""
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_ + self.intercept_


class TrimmedPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """PCA of the matrix of trimmed inner products between median-centred columns.

    Trimming shrinks the variances (to 56% on normal data at `max_outliers=0.1`) and depends on
    the axes: it is here to reproduce the paper, and `RobustPCA` is the one to use.

    Parameters
    ----------
    n_components : int, default 2
    max_outliers : float, default 0.1
        The share of terms trimmed from each inner product, the paper's η.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        Orthonormal rows, in order of falling variance.
    explained_variance_ : ndarray of shape (n_components,)
        Eigenvalues of the trimmed covariance, not corrected for its shrinkage.
    mean_ : ndarray of shape (n_features,)
        The columns' medians.
    """

    def __init__(self, n_components: int = 2, max_outliers: float = 0.1) -> None:
        self.n_components = n_components
        self.max_outliers = max_outliers

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Fit on rows that are all in memory."""
        rows = validate_data(self, X, dtype=np.float64)
        n_rows, n_features = rows.shape
        if not (isinstance(self.n_components, Integral) and 1 <= self.n_components <= n_features):
            raise ValueError(
                f"n_components must be a whole number from 1 to n_features={n_features}, "
                f"not {self.n_components!r}."
            )
        self.mean_: Floats = np.median(rows, axis=0)
        columns = np.ascontiguousarray((rows - self.mean_).T)
        lower = np.zeros((n_features, n_features))
        for j, column in enumerate(columns):
            lower[j:, j] = trimmed_inner_products(columns[j:], column, self.max_outliers)
        variances, axes = np.linalg.eigh(lower / n_rows)
        # Each entry trims other rows, so the matrix can have negative eigenvalues.
        self.explained_variance_ = variances[::-1][: self.n_components].clip(0)
        self.components_: Floats = axes.T[::-1][: self.n_components].copy()
        return self

    def transform(self, X: ArrayLike) -> Floats:
        """Return each row's scores on the components."""
        check_is_fitted(self)
        return (validate_data(self, X, reset=False) - self.mean_) @ self.components_.T

    def inverse_transform(self, X: ArrayLike) -> Floats:
        """Return the rows that have these scores."""
        check_is_fitted(self)
        return check_array(X) @ self.components_ + self.mean_

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)
