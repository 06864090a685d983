"""Yardsticks that several test files share."""

import numpy as np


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
