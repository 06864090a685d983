"""`RobustPCA` beside its peers: `python -m benchmarks.pca [accuracy] [speed]`."""

import sys

import numpy as np
from sklearn.decomposition import PCA

import quorumfit as qf
from benchmarks.harness import run_python, run_r
from benchmarks.scatter import print_accuracy, print_race, print_wrong_cells
from quorumfit import datasets

N_COMPONENTS = 5


def estimate(X, shards):
    axes = qf.RobustPCA(N_COMPONENTS).fit(X, shards=shards).components_
    return axes.T @ axes


def oracle(X):
    axes = PCA(N_COMPONENTS, random_state=0).fit(X).components_
    return axes.T @ axes


def leading_projector(covariance):
    axes = np.linalg.eigh(covariance)[1][:, -N_COMPONENTS:]
    return axes @ axes.T


def ours(n, p):
    X = datasets.pca(n, p).X
    qf.RobustPCA(N_COMPONENTS).fit(
        X[:300]
    )  # Loads the kernels, which is no part of a fit's memory.
    return lambda: {"value": qf.RobustPCA(N_COMPONENTS).fit(X).components_}


def plain(n, p, solver):
    X = datasets.pca(n, p).X
    model = PCA(N_COMPONENTS, svd_solver=solver, random_state=0)
    return lambda: {"value": model.fit(X).components_}


def race(n, p, solver, with_hubert=False):
    results = {
        "quorumfit": run_python(ours, n, p),
        f"scikit-learn PCA ({solver}), not robust": run_python(plain, n, p, solver),
    }
    case = datasets.pca(n, p)
    if with_hubert:
        call = f"PcaHubert(X, k = {N_COMPONENTS})"
        results["rrcov PcaHubert"] = run_r(["rrcov"], call, {"X": case.X}, "getLoadings(fit)")

    def error_of(value):
        axes = value.reshape(N_COMPONENTS, p)
        return np.linalg.norm(axes.T @ axes - case.truth) / least

    least = np.linalg.norm(oracle(case.X[~case.outlier]) - case.truth)
    print_race(f"{n:,} × {p:,} ({case.X.nbytes / 1e6:.0f} MB), box at even 20%", results, error_of)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["accuracy", "speed"]
    if "accuracy" in parts:
        print_accuracy(datasets.pca, estimate, oracle)
        print_wrong_cells(estimate, oracle, leading_projector)
    if "speed" in parts:
        race(100_000, 50, "auto", with_hubert=True)
        race(1_000_000, 50, "auto")
        race(20_000, 5_000, "randomized")
