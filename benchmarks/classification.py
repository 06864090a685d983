"""Classification beside its peers: `python -m benchmarks.classification [speed] [accuracy]`."""

import sys
import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression

import quorumfit as qf
from benchmarks.harness import print_table, run_python, run_r
from quorumfit import datasets

SCENARIOS = [
    ("flip", "even", 0.0),
    ("leverage", "even", 0.2),
    ("flip", "whole", 0.4),
    ("leverage", "whole", 0.4),
    ("flip", "even", 0.2),
]
OURS = ("quorumfit", "quorumfit, 50 shards")
SHAPES = [(100_000, 20, 50), (30_000, 8, 10)]
#: The solver's tolerances, of which the loosest that reaches our precision is the peer.
TOLERANCES = (1e-4, 1e-5, 1e-6, 1e-7)


def parameters(model):
    return np.append(model.intercept_, model.coef_)


def plain_fit(X, y):
    return LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, y)


def scenario_fit(name, n, p, fraction):
    case = datasets.classification(n, p, fraction=fraction)
    is_ours = isinstance(name, str)
    model = qf.RobustLogisticRegression() if is_ours else LogisticRegression(tol=name)
    extra = {"shards": case.shard} if name == OURS[1] else {}
    model.fit(case.X[:20_000], case.y[:20_000])  # Loads the code, which is no part of a fit.
    return lambda: {"value": parameters(model.fit(case.X, case.y, **extra))}


def speed():
    rows = []
    for n, p, fraction in [(100_000, 20, 0.2), (1_000_000, 50, 0.2), (1_000_000, 50, 0.0)]:
        case = datasets.classification(n, p, fraction=fraction)
        results = {name: run_python(scenario_fit, name, n, p, fraction, repeats=3) for name in OURS}
        optimum = parameters(plain_fit(case.X, case.y))
        for tolerance in TOLERANCES:
            peer = run_python(scenario_fit, tolerance, n, p, fraction, repeats=3)
            # We stop within a thirtieth of a standard error, which is about 3 / √n.
            if np.sqrt(np.mean((peer.values["value"] - optimum) ** 2)) < 0.1 / np.sqrt(n):
                break
        results[f"LogisticRegression, tol={tolerance:g}"] = peer
        if n <= 100_000:
            call, arrays = "glmrob(y ~ X, binomial)", {"X": case.X, "y": case.y}
            results["glmrob"] = run_r(["robustbase"], call, arrays, "coef(fit)")
        truth, clean = np.append(0, case.truth), ~case.outlier
        oracle = np.linalg.norm(parameters(plain_fit(case.X[clean], case.y[clean])) - truth)
        for name, result in results.items():
            error = (
                result.failure or f"{np.linalg.norm(result.values['value'] - truth) / oracle:.2f}"
            )
            ratio = f"{result.seconds / results['quorumfit'].seconds:.1f}"
            rows.append(
                [f"{n:,} × {p}, {fraction:.0%}", name, f"{result.seconds:.3g}", ratio, error]
            )
    print_table(["Data", "Fit", "Seconds", "÷ quorumfit", "Error ÷ oracle's"], rows)


def compare(shape, kind, placement, fraction, seeds=range(100, 105)):
    """Return the error over the oracle's, and the points of accuracy lost on clean new rows."""
    squares, lost = np.zeros(2), []
    for seed in seeds:
        case = datasets.classification(*shape, fraction, kind, placement, seed)
        ours = qf.RobustLogisticRegression().fit(case.X, case.y, shards=case.shard)
        oracle = plain_fit(case.X[~case.outlier], case.y[~case.outlier])
        squares += [np.sum((parameters(m) - np.append(0, case.truth)) ** 2) for m in (ours, oracle)]
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((200_000, shape[1]))
        y = X @ case.truth + rng.logistic(size=len(X)) > 0
        lost.append(100 * (np.mean(oracle.predict(X) == y) - np.mean(ours.predict(X) == y)))
    return f"{np.sqrt(squares[0] / squares[1]):.2f} ({np.mean(lost):.2f})"


def accuracy():
    rows = [
        [f"{kind}, {placement} {fraction:.0%}" if fraction else "no outliers"]
        + [compare(shape, kind, placement, fraction) for shape in SHAPES]
        for kind, placement, fraction in SCENARIOS
    ]
    print_table(["Scenario", *(f"{n:,} × {p}, k = {k}" for n, p, k in SHAPES)], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", qf.QuorumWarning)
    for part in sys.argv[1:] or ["speed", "accuracy"]:
        {"speed": speed, "accuracy": accuracy}[part]()
