"""`RobustCovariance` beside its peers: `python -m benchmarks.covariance [accuracy] [speed]`."""

import sys

import numpy as np

import quorumfit as qf
from benchmarks.harness import run_python, run_r
from benchmarks.scatter import print_accuracy, print_race, print_wrong_cells
from quorumfit import datasets


def estimate(X, shards):
    return qf.RobustCovariance().fit(X, shards=shards).covariance_


def oracle(X):
    return np.cov(X.T)


def ours(kind, given_shards):
    case = datasets.covariance(kind=kind)
    estimate(case.X[:5_000], None)  # Loads the kernels, which is no part of a fit's memory.
    return lambda: {"value": estimate(case.X, case.shard if given_shards else None)}


def min_cov_det(kind):
    from sklearn.covariance import MinCovDet

    X = datasets.covariance(kind=kind).X
    return lambda: {"value": MinCovDet(random_state=0).fit(X).covariance_}


def race(kind):
    case = datasets.covariance(kind=kind)
    results = {
        "quorumfit": run_python(ours, kind, False),
        "quorumfit, on 50 given shards": run_python(ours, kind, True),
        "robustbase covMcd": run_r(["robustbase"], "covMcd(X)", {"X": case.X}, "fit$cov"),
        "scikit-learn MinCovDet": run_python(min_cov_det, kind),
    }
    least = np.linalg.norm(oracle(case.X[~case.outlier]) - case.truth)
    print_race(
        f"100,000 × 20, {kind} at even 20%",
        results,
        lambda value: np.linalg.norm(value.reshape(case.truth.shape) - case.truth) / least,
    )


if __name__ == "__main__":
    parts = sys.argv[1:] or ["accuracy", "speed"]
    if "accuracy" in parts:
        print_accuracy(datasets.covariance, estimate, oracle)
        print_wrong_cells(estimate, oracle, lambda covariance: covariance)
    if "speed" in parts:
        race("box")
        race("cluster")
