"""The methods. Each is fitted to every spoiled version of a table, and predicts the unspoiled."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import HuberRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import quorumfit as qf
from benchmarks.arena.tables import Table
from benchmarks.harness import run_r

#: Predictions, or the reason why there are none.
Prediction = np.ndarray | str
_R_MEMORY_GB, _R_TIME_LIMIT_S = 4, 150

# On large tables lmrob starts from subsamples, and stops if those lack a rare level. Its error
# advises the setting that is tried second.
_LMROB = """lapply(seq_len(ncol(Y)), function(at) {
  X <- get(paste0("X", at)); y <- Y[, at]
  attempt <- function(...) coef(lmrob(y ~ X, ...))
  found <- tryCatch(attempt(), error = function(e)
    tryCatch(attempt(fast.s.large.n = Inf), error = function(e) NULL))
  if (is.null(found)) rep(NA, ncol(X) + 1) else replace(found, is.na(found), 0)
})"""


def quorumfit(spoiled: Table, table: Table) -> np.ndarray:
    model = qf.RobustRegression().fit(spoiled.X, spoiled.y, shards=spoiled.shards)
    return np.asarray(model.predict(table.X))


def least_squares(spoiled: Table, table: Table) -> np.ndarray:
    # Without scaling, a column in small units would pass for a dependent one.
    scaler, mean = StandardScaler().fit(spoiled.design), spoiled.y.mean()
    slopes = np.linalg.lstsq(scaler.transform(spoiled.design), spoiled.y - mean, rcond=1e-12)[0]
    return mean + scaler.transform(table.design) @ slopes


def huber(spoiled: Table, table: Table) -> np.ndarray:
    # Its solver stalls unless both the features and the target are scaled.
    model = make_pipeline(StandardScaler(), HuberRegressor(alpha=0, max_iter=1_000))
    model = TransformedTargetRegressor(model, transformer=StandardScaler())
    return model.fit(spoiled.design, spoiled.y).predict(table.design)


def lmrob(versions: list[Table], table: Table) -> list[Prediction]:
    """Fit all versions in one R process."""
    arrays = {f"X{at}": version.design for at, version in enumerate(versions, start=1)}
    arrays["Y"] = np.column_stack([version.y for version in versions])
    limits = {"time_limit": _R_TIME_LIMIT_S, "memory_gb": _R_MEMORY_GB}
    result = run_r(["robustbase"], _LMROB, arrays, "unlist(fit)", repeats=1, **limits)
    if result.failure:
        return [result.failure] * len(versions)
    return [
        fit[0] + table.design @ fit[1:] if np.isfinite(fit).all() else "stopped with an error"
        for fit in np.reshape(result.values["value"], (len(versions), -1))
    ]


def _one_by_one(
    predict: Callable[[Table, Table], np.ndarray], versions: list[Table], table: Table
) -> list[Prediction]:
    predictions: list[Prediction] = []
    for version in versions:
        try:
            with warnings.catch_warnings(action="ignore"):
                predictions.append(predict(version, table))
        except Exception as error:  # A fit that fails is a result, and is listed.
            predictions.append(f"{type(error).__name__}: {error}"[:100])
    return predictions


METHODS: dict[str, Callable[[list[Table], Table], list[Prediction]]] = {
    "quorumfit": partial(_one_by_one, quorumfit),
    "least squares": partial(_one_by_one, least_squares),
    "Huber": partial(_one_by_one, huber),
    "lmrob": lmrob,
}
