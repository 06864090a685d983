"""Each job: our estimator, the plain fit, the robust peers, and how an answer is judged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import statsmodels.api as sm
from scipy.linalg import eigh, eigvalsh, subspace_angles
from sklearn.covariance import EmpiricalCovariance, MinCovDet
from sklearn.decomposition import PCA
from sklearn.linear_model import (
    HuberRegressor,
    LinearRegression,
    LogisticRegression,
    RANSACRegressor,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import quorumfit as qf
from benchmarks.wide import cases
from benchmarks.wide.cases import n_components

#: An answer is right when its error is below this, or within so many times the oracle's.
NEGLIGIBLE, ORACLE_FACTOR = 0.1, 2.0


class InR(NamedTuple):
    library: str
    call: str  # sees X, y and k, the number of components
    value: str


@dataclass(frozen=True)
class Job:
    make: Callable  # shape -> case
    ours: Callable  # number of features -> estimator
    plain: Callable
    apply: str  # the method, of both, that is used on new rows
    estimate: Callable  # fitted estimator -> array
    error: Callable  # (case, array) -> number
    peers: dict  # name -> InR, or a function from X and y to an estimate
    command: str = ""
    oracle: Callable | None = None  # (X, y) -> estimate, if not the plain fit
    takes_levels: bool = True

    def oracle_error(self, case):
        """Return the error of a plain fit to the rows that are truly clean."""
        clean = ~case.outlier
        X, y = case.design(clean), None if case.y is None else case.y[clean]
        if self.oracle:
            return self.error(case, self.oracle(X, y))
        return self.error(case, self.estimate(self.plain(X.shape[1]).fit(X, y)))


def is_right(error, oracle_error):
    return error <= max(NEGLIGIBLE, ORACLE_FACTOR * oracle_error)


def coefficients(model):
    return np.append(model.intercept_, model.coef_)


def prediction_error(case, estimate):
    """Return the RMS error of the linear predictor on clean rows: in noise scales, or logits."""
    miss, rows = estimate - case.truth, np.flatnonzero(~case.outlier)[:10_000]
    return np.sqrt(np.mean((miss[0] + case.design(rows) @ miss[1:]) ** 2))


def subspace_error(case, estimate):
    """Return the sine of the largest angle between the fitted and the true components."""
    p = len(case.truth)
    true_axes = eigh(case.truth)[1][:, -n_components(p) :]
    return np.sin(subspace_angles(estimate.reshape(-1, p).T, true_axes).max())


def covariance_error(case, estimate):
    """Return the RMS logarithm of the ratios of fitted to true variance, whatever the units."""
    ratios = eigvalsh(estimate.reshape(case.truth.shape), case.truth)
    return np.sqrt(np.mean(np.log(ratios.clip(1e-300)) ** 2))


def least_squares(X, y):
    centre = X.mean(axis=0)
    X = X - centre
    slopes = np.linalg.solve(X.T @ X, X.T @ y)
    return np.append(y.mean() - centre @ slopes, slopes)


def plain_logistic(_):
    # The default solver does not converge on columns in unequal units.
    return LogisticRegression(solver="newton-cholesky")


def scaled_logistic(X, y):
    scaler, model = make_pipeline(StandardScaler(), plain_logistic(None)).fit(X, y)
    slopes = model.coef_[0] / scaler.scale_
    return np.append(model.intercept_ - scaler.mean_ @ slopes, slopes)


def rlm(X, y):
    return sm.RLM(y, sm.add_constant(X), M=sm.robust.norms.TukeyBiweight()).fit().params


def huber(X, y):
    return coefficients(HuberRegressor().fit(X, y))


def ransac(X, y):
    return coefficients(RANSACRegressor(random_state=0).fit(X, y).estimator_)


def min_cov_det(X, _):
    return MinCovDet(random_state=0).fit(X).covariance_


JOBS = {
    "regression": Job(
        cases.regression,
        lambda _: qf.RobustRegression(),
        lambda _: LinearRegression(),
        "predict",
        coefficients,
        prediction_error,
        {
            "lmrob": InR("robustbase", "lmrob(y ~ X)", "coef(fit)"),
            "ltsReg": InR("robustbase", "ltsReg(X, y, mcd = FALSE)", "coef(fit)"),
            "RLM": rlm,
            "HuberRegressor": huber,
            "RANSACRegressor": ransac,
        },
        command="regress",
        oracle=least_squares,
    ),
    "classification": Job(
        cases.classification,
        lambda _: qf.RobustLogisticRegression(),
        plain_logistic,
        "predict",
        coefficients,
        prediction_error,
        {
            "glmrob": InR("robustbase", "glmrob(y ~ X, binomial)", "coef(fit)"),
            "glmrob WBY": InR("robustbase", "glmrob(y ~ X, binomial, method = 'WBY')", "coef(fit)"),
        },
        command="classify",
        oracle=scaled_logistic,
    ),
    "pca": Job(
        cases.components,
        lambda p: qf.RobustPCA(n_components(p)),
        lambda p: PCA(n_components(p), random_state=0),
        "transform",
        lambda model: model.components_,
        subspace_error,
        {
            "PcaHubert": InR("rrcov", "PcaHubert(X, k = k)", "getLoadings(fit)[, 1:k]"),
            "PcaLocantore": InR("rrcov", "PcaLocantore(X, k = k)", "getLoadings(fit)[, 1:k]"),
        },
        command="pca",
        takes_levels=False,
    ),
    "covariance": Job(
        cases.cloud,
        lambda _: qf.RobustCovariance(),
        lambda _: EmpiricalCovariance(),
        "mahalanobis",
        lambda model: model.covariance_,
        covariance_error,
        {
            "covMcd": InR("robustbase", "covMcd(X)", "fit$cov"),
            "CovOgk": InR("rrcov", "CovOgk(X)", "getCov(fit)"),
            "MinCovDet": min_cov_det,
        },
        command="covariance",
        takes_levels=False,
    ),
    # The wrapper is as robust to bad rows as its learner, so on clean rows we time the wrapping.
    "learner": Job(
        cases.clean_regression,
        lambda _: qf.DistributedRobust(LinearRegression()),
        lambda _: LinearRegression(),
        "predict",
        coefficients,
        prediction_error,
        {},
        oracle=least_squares,
        takes_levels=False,
    ),
}
