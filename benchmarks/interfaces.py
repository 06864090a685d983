"""Counts, formulas, site effects and cells, through each interface.

    python -m benchmarks.interfaces [--rows N ...]

A file's time is given beside that of pandas reading it, and the command's includes its start.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import quorumfit as qf
from benchmarks.harness import print_table, run_python

NUMBERS = [f"x{at}" for at in range(8)]
FORMULA = "log(amount) ~ bs(x0, df=5) + x1 * kind + " + " + ".join(NUMBERS[2:])
#: The columns that a job reads, its fit, and its command.
JOBS = {
    "Poisson": (
        [*NUMBERS, "count", "hours"],
        lambda X: qf.RobustGLM().fit(X, "count", exposure="hours"),
        ["regress", "--family", "poisson", "--target", "count", "--exposure", "hours"],
    ),
    "formula": (
        [*NUMBERS, "kind", "amount"],
        lambda X: qf.RobustRegression(formula=FORMULA).fit(X),
        ["regress", "--formula", FORMULA],
    ),
    "site effects": (
        [*NUMBERS, "level", "site"],
        lambda X: qf.RobustRegression(site_effects=True).fit(X, "level", shards="site"),
        ["regress", "--target", "level", "--shard-by", "site", "--site-effects"],
    ),
    "cells": (NUMBERS, lambda X: qf.CellCleaner().fit(X), ["clean"]),
}
INTERFACES = ("DataFrame", "Parquet", "CSV", "Dask", "command", "pandas: Parquet", "pandas: CSV")


def make_table(n_rows, seed=7):
    """Correlated, partly skewed features, with wrong cells and a tenth of the targets too large."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, len(NUMBERS))) + rng.normal(size=(n_rows, 1))
    X[:, 1::3] = np.exp(X[:, 1::3] / 3)
    site, kind = rng.integers(n_rows // 200, size=n_rows), rng.integers(4, size=n_rows)
    eta, hours = X @ rng.normal(0, 0.1, len(NUMBERS)), rng.uniform(1, 3, n_rows)
    factor, noise = np.where(rng.random(n_rows) < 0.1, 1_000, 1), rng.normal(size=n_rows)
    targets = {
        "count": rng.poisson(5 * hours * np.exp(eta)) * factor,
        "amount": np.exp(eta + np.sin(X[:, 0]) + kind / 4 + noise / 4) * factor,
        "level": (20 + np.sin(site) + 5 * eta + noise) * factor,
    }
    X[rng.random(X.shape) < 0.005] = 9_999
    table = pd.DataFrame(X, columns=NUMBERS).assign(**targets, hours=hours).round(4)
    return table.assign(site=site, kind=np.array(list("abcd"))[kind])


def timed(job, interface, stem):
    warnings.simplefilter("ignore", qf.QuorumWarning)
    (_, fit, words), parquet, csv = JOBS[job], f"{stem}.parquet", f"{stem}.csv"
    source = {"Parquet": parquet, "CSV": csv}.get(interface) or pd.read_parquet(parquet)
    if interface == "Dask":
        import dask.dataframe as dd

        source = dd.from_pandas(source, npartitions=8).persist()
    outputs = ["--output", f"{stem}-clean.parquet"] * (job == "cells")
    command = [sys.executable, "-m", "quorumfit", *words, parquet, *outputs]
    call = {
        "command": lambda: subprocess.run(command, check=True, capture_output=True),
        "pandas: Parquet": lambda: pd.read_parquet(parquet),
        "pandas: CSV": lambda: pd.read_csv(csv),
    }.get(interface, lambda: fit(source))

    def run():
        call()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[4_000, 800_000])
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for n_rows in parser.parse_args().rows:
            table, stem = make_table(n_rows), str(Path(folder, "table"))
            for job, (columns, *_) in JOBS.items():
                table[columns].to_parquet(f"{stem}.parquet")
                table[columns].to_csv(f"{stem}.csv", index=False)
                results = (run_python(timed, job, one, stem, repeats=3) for one in INTERFACES)
                rows.append(
                    [f"{job}, {n_rows:,}", *(r.failure or f"{r.seconds:.3f}" for r in results)]
                )
    print_table(["Seconds", *INTERFACES], rows)


if __name__ == "__main__":
    main()
