"""Whether regression's intervals cover, and its streams converge: python -m benchmarks.inference"""

import warnings

import numpy as np

import quorumfit as qf
from benchmarks.harness import print_table, run_r
from benchmarks.regression import squared_errors
from quorumfit import datasets

SLOPES = np.array([2.0, -1.0, 0.5, 0.0])
NOISES = ("clean", "unequal variances", "20% outliers")


def simulate(n_rows, noise, rng):
    X = rng.standard_normal((n_rows, len(SLOPES)))
    errors = rng.standard_normal(n_rows) * (np.exp(X[:, 0] / 2) if noise == NOISES[1] else 1)
    return X, X @ SLOPES + errors + 30 * (noise == NOISES[2]) * (rng.random(n_rows) < 0.2)


def coverage(n_rows, noise, n_simulations=1_000):
    rng, confidence, prediction = np.random.default_rng(0), [], []
    for _ in range(n_simulations):
        model = qf.RobustRegression().fit(*simulate(n_rows, noise, rng))
        lower, upper = model.conf_int().to_numpy().T
        confidence.append((lower <= [0, *SLOPES]) & (upper >= [0, *SLOPES]))
        X, y = simulate(20, NOISES[0], rng)
        lower, upper = model.predict_interval(X).T
        prediction.append((lower <= y) & (y <= upper))
    return f"{np.mean(confidence):.1%}", "" if noise == NOISES[1] else f"{np.mean(prediction):.1%}"


def errors_over_lmrobs(noise):
    X, y = simulate(3_000, noise, np.random.default_rng(1))
    peer = run_r(["robustbase"], "lmrob(y ~ X)", {"X": X, "y": y}, "sqrt(diag(vcov(fit)))", 1)
    if peer.failure:
        return peer.failure
    ratios = (
        qf.RobustRegression(trim="always").fit(X, y).summary().table.stderr / peer.values["value"]
    )
    return f"{ratios.min():.2f} to {ratios.max():.2f}"


def stream_error(kind, seeds=range(100, 102)):
    """Return the error over the oracle's after 200 batches, of which the first 60 are bad."""
    totals = np.zeros(2)
    for seed in seeds:
        case = datasets.regression(k=200, fraction=0.3, kind=kind, placement="whole", seed=seed)
        model = qf.RobustRegression()
        for batch in np.argsort(~case.outlier[::500], kind="stable"):
            model.partial_fit(case.X[case.shard == batch], case.y[case.shard == batch])
        totals += squared_errors(case, np.append(model.intercept_, model.coef_))
    return f"{np.sqrt(totals[0] / totals[1]):.2f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", qf.QuorumWarning)
    rows = []
    for noise in NOISES:
        confidence, prediction = zip(*(coverage(n, noise) for n in (200, 2_000)), strict=True)
        rows.append([noise, *confidence, *prediction, errors_over_lmrobs(noise)])
    intervals = [f"{kind}, {n} rows" for kind in ("Confidence", "Prediction") for n in (200, 2_000)]
    print_table(["Noise", *intervals, "Errors ÷ lmrob's"], rows)
    kinds = datasets.REGRESSION_OUTLIERS
    print_table(["Stream", *kinds], [["Error ÷ oracle's", *map(stream_error, kinds)]])
