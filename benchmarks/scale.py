"""Regression on Parquet files bigger than the cache: python -m benchmarks.scale

The default sizes write 8.4 GB to the temporary folder, or to --folder.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import print_table, run_python

READERS = {"PyArrow": pq.read_table, "pandas": pd.read_parquet}


def make_rows(n_rows, n_features, seed):
    """Return the columns of X and then y. The slopes are all 1; a fifth of the rows are far out."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_features, n_rows))
    bad = rng.random(n_rows) < 0.2
    X[:, bad] = rng.uniform(-10, 10, (n_features, bad.sum()))
    return np.vstack([X, np.where(bad, -1, 1) * X.sum(axis=0) + rng.standard_normal(n_rows)])


def error_ratio(coefficients, n_rows):
    """Divide the slopes' error by that expected of least squares on the clean rows."""
    return float(np.sqrt(np.mean((coefficients - 1) ** 2) * 0.8 * n_rows))


def fitting(paths):
    import quorumfit as qf

    qf.RobustRegression().fit(make_rows(5000, 2, 0)[:2].T, make_rows(5000, 2, 0)[2])

    def fit():
        model = qf.RobustRegression().fit(paths, "y")
        return {"error": error_ratio(model.coef_, model.n_rows_), "rounds": model.n_rounds_}

    return fit


def reading(paths, reader):
    def read():
        for path in paths:
            READERS[reader](path)

    return read


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--features", type=int, default=20)
    parser.add_argument("--files", type=int, default=50)
    parser.add_argument("--folder", help="where to put the files while the benchmark runs")
    options = parser.parse_args()
    names = [*(f"x{at}" for at in range(options.features)), "y"]
    rows, seconds = [], []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        paths = [str(Path(folder, f"{at:04}.parquet")) for at in range(options.files)]
        for seed, path in enumerate(paths):
            columns = make_rows(options.rows // options.files, options.features, seed)
            pq.write_table(pa.table(list(columns), names=names), path)
        for some in (paths[: max(len(paths) // 10, 1)], paths):
            # The readers go first, so that the fit too finds the files in the system's cache.
            reads = [run_python(reading, some, reader, repeats=1) for reader in READERS]
            fit = run_python(fitting, some, repeats=1, time_limit=600)
            if failures := [run.failure for run in (fit, *reads) if run.failure]:
                raise SystemExit(failures[0])
            seconds.append(fit.seconds)
            rows.append(
                [
                    f"{options.rows // options.files * len(some):,}",
                    f"{sum(Path(path).stat().st_size for path in some) / 1e9:.1f}",
                    f"{fit.seconds:.2f}",
                    *(f"{fit.seconds / read.seconds:.1f}" for read in reads),
                    f"{fit.peak_mb:,.0f}",
                    fit.values["rounds"],
                    f"{fit.values['error']:.2f}",
                ]
            )
    ratios = [f"÷ one read by {reader}" for reader in READERS]
    print_table(["rows", "GB", "fit, s", *ratios, "peak MB", "rounds", "error ratio"], rows)
    print(f"The larger fit took {seconds[1] / seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
