"""`CellCleaner` beside its peers: `python -m benchmarks.cells [--tables FOLDER] [--speed]`.

The folder is laid out as for `benchmarks.arena`. RobPy needs older NumPy and pandas than quorumfit,
so it runs in an environment of its own: set ROBPY_PYTHON to that environment's Python.
"""

import argparse
import os
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

import quorumfit as qf
from benchmarks.arena.tables import read_tables, versions
from benchmarks.harness import Result, print_table, run_command, run_python

KINDS = "unspoiled", "codes for missing", "slipped decimals"
SHARE_OF_GAPS = 0.1
ROBPY_TIME_LIMIT_S = 600
ROBPY = """
import json, sys, time, numpy, pandas
from robpy.covariance import CellMCD
from robpy.outliers import DDC
X, method = pandas.DataFrame(numpy.load(sys.argv[2])), {"CellMCD": CellMCD, "DDC": DDC}[sys.argv[1]]
X = X.to_numpy() if method is CellMCD else X
start = time.perf_counter()
method().fit(X)
print(json.dumps({"seconds": time.perf_counter() - start}))
"""


def fill_error(filled, truth, gaps):
    """Return the RMS error in the gaps, in deviations of each column."""
    return np.sqrt(np.mean(np.square((filled - truth) / truth.std(axis=0))[gaps]))


def print_accuracy(folder, seed):
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    figures = defaultdict(list)
    for table in read_tables(folder):
        if len(columns := table.measurements) < 3:
            continue
        truth, spoiled = table.X[columns].to_numpy(np.float64), versions(table, seed)
        gaps = np.random.default_rng([seed, 1]).random(truth.shape) < SHARE_OF_GAPS
        theirs = IterativeImputer(random_state=0).fit_transform(np.where(gaps, np.nan, truth))
        for kind in KINDS:
            X = spoiled[kind].X[columns].to_numpy(np.float64)
            flags, wrong = qf.CellCleaner().fit(X).flag_cells(X), truth != X
            ours = qf.CellCleaner().fit_transform(np.where(gaps, np.nan, X))
            ratio = fill_error(ours, truth, gaps) / fill_error(theirs, truth, gaps)
            figures[kind].append(
                (flags[~wrong].mean(), flags[wrong].mean() if wrong.any() else np.nan, ratio)
            )
    rows = []
    for kind, own in figures.items():
        false, found, ratio = (cells for _, cells in pd.DataFrame(own).items())
        rows.append(
            [
                kind,
                f"{false.mean():.2%} ({false.max():.1%})",
                f"{found.mean():.1%} ({found.min():.0%})" if found.count() else "",
                f"{ratio.mean():.2f}, median {ratio.median():.2f} ({ratio.max():.2f})",
            ]
        )
    print(f"Means over {len(figures[KINDS[0]])} tables, and in brackets the worst table.")
    print("A fill's error is over that of IterativeImputer on the unspoiled table.\n")
    print_table(["Table", "Honest cells flagged", "Wrong cells found", "Error of fills"], rows)


def generated(n_rows, share_wrong):
    """Return 20 correlated normal columns, with a share of their cells 10 deviations off."""
    rng = np.random.default_rng(0)
    root = np.linalg.cholesky(0.7 ** np.abs(np.subtract.outer(range(20), range(20))))
    X = rng.standard_normal((n_rows, 20)) @ root.T
    X[rng.random(X.shape, np.float32) < share_wrong] += 10
    return X


def ours(estimator, method, n_rows, share_wrong):
    X, call = generated(n_rows, share_wrong), getattr(getattr(qf, estimator)(), method)
    call(X[:2_000])  # Loads the kernels, which is no part of a fit's memory.

    def run():
        call(X)

    return run


def robpy(method, n_rows, share_wrong):
    if not (python := os.environ.get("ROBPY_PYTHON")):
        return Result(failure="set ROBPY_PYTHON")
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "X.npy"), generated(n_rows, share_wrong))
        return run_command([python, "-c", ROBPY, method, str(path)], ROBPY_TIME_LIMIT_S)


def print_speed():
    rows = []
    for method, n_rows in (("CellMCD", 1_000), ("DDC", 10_000)):
        own = run_python(ours, "CellCleaner", "fit_transform", n_rows, 0.05)
        peer = robpy(method, n_rows, 0.05)
        theirs = peer.failure or f"{peer.seconds:.1f} s"
        ratio = "" if peer.failure else f"{peer.seconds / own.seconds:,.0f}"
        rows.append([f"{n_rows:,} × 20", f"{own.seconds:.3f} s", f"{method}: {theirs}", ratio])
    print_table(["5% of cells wrong", "fit_transform", "RobPy", "Ratio"], rows)
    yardstick, rows = run_python(ours, "RobustCovariance", "fit", 10**6, 0), []
    for share in (0, 0.05, 0.1):
        for method in ("fit", "fit_transform"):
            own = run_python(ours, "CellCleaner", method, 10**6, share)
            cost = f"{own.seconds:.2f} s", f"{own.seconds / yardstick.seconds:.1f}"
            rows.append([f"{share:.0%}", method, *cost, f"{own.extra_mb:.0f} MB"])
    print(
        f"1,000,000 × 20 is 160 MB. RobustCovariance fits it clean in {yardstick.seconds:.2f} s.\n"
    )
    print_table(["Cells wrong", "Call", "Time", "In covariance fits", "Added memory"], rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cells", description=__doc__)
    parser.add_argument("--tables", type=Path, metavar="FOLDER", help="measure flags and fills")
    parser.add_argument("--seed", type=int, default=0, help="chooses what is spoiled")
    parser.add_argument("--speed", action="store_true", help="the default, without --tables")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.tables:
        print_accuracy(options.tables, options.seed)
    if options.speed or not options.tables:
        print_speed()


if __name__ == "__main__":
    main()
