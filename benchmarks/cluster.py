"""Regression on a local Dask cluster, beside dask-ml's plain fit: python -m benchmarks.cluster"""

import argparse
import atexit
from contextlib import ExitStack

import numpy as np

from benchmarks.harness import print_table, run_python
from benchmarks.scale import error_ratio, make_rows


def make_partition(n_rows, n_features, seed):
    columns = make_rows(n_rows, n_features, seed)
    return np.ascontiguousarray(columns[:-1].T), columns[-1].copy()


def fitting(contestant, n_workers, n_rows, n_features, n_partitions):
    import dask
    import dask.array as da
    from distributed import wait

    from quorumfit.engines.connect import connect

    stack = ExitStack()
    atexit.register(stack.close)
    client = stack.enter_context(connect(workers=n_workers))
    stack.enter_context(client.as_current())
    stack.enter_context(dask.config.set(scheduler=client))
    workers, size = list(client.nthreads()), n_rows // n_partitions
    made = {"X": [], "y": []}
    for seed in range(n_partitions):
        home = {"workers": [workers[seed % n_workers]]}
        pair = client.submit(make_partition, size, n_features, seed, **home)
        for at, (name, shape) in enumerate((("X", (size, n_features)), ("y", (size,)))):
            part = client.submit(tuple.__getitem__, pair, at, **home)
            made[name].append(da.from_delayed(part, shape, np.float64))
    X, y = client.persist([da.concatenate(made["X"]), da.concatenate(made["y"])])
    wait([X, y])
    if contestant.startswith("dask-ml"):
        from dask_ml.linear_model import LinearRegression

        model = LinearRegression(solver=contestant.split()[-1])
    else:
        from quorumfit import RobustRegression

        model = RobustRegression(engine=client)
    model.fit(X.blocks[:n_workers], y.blocks[:n_workers])  # Each worker imports and compiles.
    return lambda: {"error": error_ratio(model.fit(X, y).coef_, n_rows)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--features", type=int, default=20)
    parser.add_argument("--partitions", type=int, default=50)
    options = parser.parse_args()
    shape = options.rows, options.features, options.partitions
    # ADMM is dask-ml's default solver. L-BFGS is tried too, so that the quicker one counts.
    runs = [("quorumfit", 2), ("quorumfit", 1), ("dask-ml, lbfgs", 2), ("dask-ml, admm", 2)]
    results = [run_python(fitting, *run, *shape, repeats=4, time_limit=60) for run in runs]
    rows = [
        [*run, result.failure, "", ""]
        if result.failure
        else [
            *run,
            f"{result.seconds:.2f}",
            f"{result.seconds / results[0].seconds:.2f}",
            f"{result.values['error']:,.2f}",
        ]
        for run, result in zip(runs, results, strict=True)
    ]
    print_table(["fit", "workers", "seconds", "÷ the first", "error ratio"], rows)


if __name__ == "__main__":
    main()
