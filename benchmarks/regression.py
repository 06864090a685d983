"""Regression beside its peers: `python -m benchmarks.regression [speed] [accuracy]`."""

import os
import sys
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

import quorumfit as qf
from benchmarks.harness import print_table, run_python, run_r
from quorumfit import datasets

#: The path of the flights table of the R package nycflights13, as a Parquet file.
FLIGHTS = os.environ.get("FLIGHTS")
FEATURES = ["dep_delay", "distance", "air_time", "carrier", "origin"]
PLACEMENTS = [("even", 0.2), ("even", 0.4), ("whole", 0.4), ("majority", 0.45)]
KINDS = ("vertical", "leverage", "cluster", "mirror")
SHAPES = [(100_000, 20, 50), (30_000, 26, 15), (300_000, 50, 20), (20_000, 5, 10)]


def least_squares(X, y):
    design = np.column_stack([np.ones(len(y)), X])
    return np.linalg.solve(design.T @ design, design.T @ y)


def squared_errors(case, parameters):
    """Return the squared error of some parameters, and that of the oracle."""
    truth, clean = np.append(0, case.truth), ~case.outlier
    oracle = least_squares(case.X[clean], case.y[clean])
    return np.array([np.sum((parameters - truth) ** 2), np.sum((oracle - truth) ** 2)])


def scenario_fit(name, n, p):
    from sklearn.linear_model import HuberRegressor, LinearRegression

    case = datasets.regression(n, p)
    make = {"LinearRegression": LinearRegression, "HuberRegressor": HuberRegressor}
    make = make.get(name, qf.RobustRegression)
    extra = {"shards": case.shard} if "50 shards" in name else {}
    make().fit(case.X[:20_000], case.y[:20_000])  # Loads the code, which is no part of a fit.

    def fit():
        model = make().fit(case.X, case.y, **extra)
        return {"value": np.append(model.intercept_, model.coef_)}

    return fit


def flights_fit(name):
    table = pd.read_parquet(FLIGHTS, columns=[*FEATURES, "arr_delay"]).dropna()

    def ours():
        qf.RobustRegression().fit(table[FEATURES], table.arr_delay)

    def statsmodels():
        import statsmodels.api as sm

        design = sm.add_constant(pd.get_dummies(table[FEATURES], drop_first=True, dtype=float))
        sm.RLM(table.arr_delay, design, M=sm.robust.norms.TukeyBiweight()).fit()

    return ours if name == "quorumfit" else statsmodels


def speed():
    rows = []
    for n, p in [(1_000_000, 50), (100_000, 20)]:
        names = ["quorumfit", "quorumfit, 50 shards", "LinearRegression", "HuberRegressor"]
        results = {name: run_python(scenario_fit, name, n, p) for name in names}
        case = datasets.regression(n, p)
        if n <= 100_000:
            arrays = {"X": case.X, "y": case.y}
            results["lmrob"] = run_r(["robustbase"], "lmrob(y ~ X)", arrays, "coef(fit)")
        for name, result in results.items():
            error = result.failure
            if not error:
                ours, oracle = squared_errors(case, np.array(result.values["value"]))
                error = f"{np.sqrt(ours / oracle):.2f}"
            rows.append(speed_row(f"{n:,} × {p}", name, result, results["quorumfit"], error))
    if FLIGHTS:
        results = {name: run_python(flights_fit, name) for name in ("quorumfit", "statsmodels RLM")}
        rows += [speed_row("flights", k, v, results["quorumfit"], "") for k, v in results.items()]
    print_table(["Data", "Fit", "Seconds", "÷ quorumfit", "Extra MB", "Error ÷ oracle's"], rows)


def speed_row(data, name, result, ours, error):
    memory = "" if np.isnan(result.extra_mb) else f"{result.extra_mb:.0f}"
    return [
        data,
        name,
        f"{result.seconds:.3g}",
        f"{result.seconds / ours.seconds:.1f}",
        memory,
        error,
    ]


def error_ratio(shape, kind, placement, fraction, seeds=range(100, 105)):
    totals = np.zeros(2)
    for seed in seeds:
        case = datasets.regression(*shape, fraction, kind if fraction else "drift", placement, seed)
        if kind == "log-normal features":
            X = np.exp(case.X)
            case = replace(case, X=X, y=case.y + (X - case.X) @ case.truth)
        model = qf.RobustRegression().fit(case.X, case.y, shards=case.shard)
        totals += squared_errors(case, np.append(model.intercept_, model.coef_))
    return f"{np.sqrt(totals[0] / totals[1]):.2f}"


def accuracy():
    scenarios = [("no outliers", "even", 0), ("log-normal features", "even", 0)]
    scenarios += [(kind, *place) for kind in KINDS for place in PLACEMENTS]
    scenarios.append(("drift", "whole", 0.4))
    rows = [
        [f"{kind}, {placement} {fraction:.0%}" if fraction else kind]
        + [error_ratio(shape, kind, placement, fraction) for shape in SHAPES]
        for kind, placement, fraction in scenarios
    ]
    print_table(["Scenario", *(f"{n:,} × {p}, k = {k}" for n, p, k in SHAPES)], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", qf.QuorumWarning)
    for part in sys.argv[1:] or ["speed", "accuracy"]:
        {"speed": speed, "accuracy": accuracy}[part]()
