"""Yardsticks that several test files share."""

import numpy as np
import pandas as pd


def least_squares(X, y):
    """Return the intercept and the slopes."""
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]), y, rcond=None)[0]


def parameters(model):
    return np.append(model.intercept_, model.coef_)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def error_ratio(cases, fit):
    """Return the RMS error of `fit(case)` over that of least squares on the truly clean rows."""
    errors, oracle_errors = [], []
    for case in cases:
        truth, clean = np.append(0, case.truth), ~case.outlier
        errors.append(parameters(fit(case)) - truth)
        oracle_errors.append(least_squares(case.X[clean], case.y[clean]) - truth)
    return rms(errors) / rms(oracle_errors)


def line(n_rows, slopes=(2.0, -1.0), seed=0):
    """Return X and y = 1 + X @ slopes + N(0, 1)."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, len(slopes)))
    return X, 1 + X @ slopes + rng.standard_normal(n_rows)


def curved_table(n_rows, seed=0):
    """Return a table in which log(y), and the log rate of `count`, are curved in x."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "x": rng.uniform(1, 10, n_rows),
            "a": rng.normal(size=n_rows),
            "b": rng.normal(5, 2, n_rows),
            "top speed": rng.normal(size=n_rows),
            "hours": rng.uniform(1, 2, n_rows),
            "kind": rng.choice(list("pqr"), n_rows, p=[0.2, 0.5, 0.3]),
            "grade": rng.choice([2, 5, 10], n_rows),
            "flag": rng.random(n_rows) < 0.3,
        }
    )
    mean = 1 + 0.3 * np.sin(table.x / 2) + 0.05 * table.a * table.b + 0.2 * (table.kind == "q")
    y = np.exp(mean + 0.3 * rng.normal(size=n_rows))
    return table.assign(y=y, count=rng.poisson(np.exp(mean) * table.hours))
