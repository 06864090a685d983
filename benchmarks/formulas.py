"""Formulas and sparse input, timed against statsmodels' formula API and scikit-learn.

    python -m benchmarks.formulas [ROWS ...]

The peers are not robust, and the table is clean. With files, their time includes reading.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import OneHotEncoder

import quorumfit as qf
from benchmarks.harness import limit_memory, print_table

TERMS = "bs(x, df=5) + a * b + kind * a"
LINEAR = f"np.log(y) ~ {TERMS}"
Pair = tuple[str, Callable[[], Any], Callable[[], Any]]


def make_table(n_rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x, a, b = rng.uniform(1, 10, n_rows), *rng.normal(size=(2, n_rows))
    kind, shop = rng.choice(list("pqrs"), n_rows), rng.integers(50, size=n_rows)
    mean = 0.3 * np.sin(x / 2) + 0.2 * a * b + 0.2 * (kind == "q")
    y, count = np.exp(mean + rng.normal(0, 0.3, n_rows)), rng.poisson(np.exp(mean))
    columns = {"x": x, "a": a, "b": b, "kind": kind, "shop": shop, "y": y, "count": count}
    return pd.DataFrame(columns | {"any": np.sign(count)})


def pairs(table: pd.DataFrame, folder: Path) -> Iterator[Pair]:
    def ours(kind: Any, formula: str, X: Any = table) -> Callable[[], Any]:
        return lambda: kind(formula=formula).fit(X)

    linear, shops = partial(ours, qf.RobustRegression), "np.log(y) ~ a + C(shop)"
    yield "spline, frame", linear(LINEAR), lambda: smf.ols(LINEAR, table).fit()
    yield "50 levels, frame", linear(shops), lambda: smf.ols(shops, table).fit()
    counts, classes = f"count ~ {TERMS}", f"any ~ {TERMS}"
    poisson = partial(smf.glm, counts, table, family=sm.families.Poisson())
    yield "Poisson, frame", ours(qf.RobustGLM, counts), lambda: poisson().fit()
    logit = partial(smf.logit, classes, table)
    yield "logistic, frame", ours(qf.RobustLogisticRegression, classes), lambda: logit().fit(disp=0)

    model, peer = linear(LINEAR)(), smf.ols(LINEAR, table).fit()
    yield "predict, frame", partial(model.predict, table), partial(peer.predict, table)

    paths = [folder / f"part{at}.csv" for at in range(4)]
    for at, path in enumerate(paths):
        table[at::4].round(5).to_csv(path, index=False)
    script = (
        "import sys, numpy as np, pandas as pd, statsmodels.formula.api as smf\n"
        "table = pd.concat(map(pd.read_csv, sys.argv[2:]), ignore_index=True)\n"
        "print(smf.ols(sys.argv[1], table).fit().summary())"
    )
    yield (
        "spline, 4 CSV files",
        linear(LINEAR, paths),
        lambda: smf.ols(LINEAR, pd.concat(map(pd.read_csv, paths), ignore_index=True)).fit(),
    )
    yield (
        "spline, command",
        partial(_python, "-m", "quorumfit", "regress", *paths, "--formula", LINEAR),
        partial(_python, "-c", script, LINEAR, *paths),
    )

    encoder = ColumnTransformer([("", OneHotEncoder(), ["shop"])], remainder="passthrough")
    X, y = encoder.fit_transform(table[["shop", "a", "b"]]), np.log(table.y)
    fit = qf.RobustRegression().fit
    yield "sparse, against scikit-learn", partial(fit, X, y), partial(LinearRegression().fit, X, y)
    yield "sparse, against our dense", partial(fit, X, y), partial(fit, X.toarray(), y)


def _python(*words: Any) -> None:
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def best_time(job: Callable[[], Any]) -> float:
    """Return the least time of up to nine runs, or of as few as two if they are slow."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 9 and sum(times) < 0.5):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def timings(sizes: Iterable[int]) -> Iterator[list[str]]:
    for n_rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            for name, *jobs in pairs(make_table(n_rows), Path(folder)):
                ours, peer = (1_000 * best_time(job) for job in jobs)
                yield [f"{n_rows:,}", name, f"{ours:,.1f}", f"{peer:,.1f}", f"{peer / ours:.2f}"]


def main() -> None:
    warnings.simplefilter("ignore")
    limit_memory()
    sizes = map(int, sys.argv[1:] or (1_000, 30_000, 1_000_000))
    print_table(["Rows", "Job", "quorumfit, ms", "Peer, ms", "Times as fast"], timings(sizes))


if __name__ == "__main__":
    main()
