"""What named shards and site effects cost: `python -m benchmarks.sites [shards] [effects]`."""

import sys
import warnings

import numpy as np
import pandas as pd

import quorumfit as qf
from benchmarks.harness import print_table, run_python
from quorumfit import datasets

MODELS = {
    "regression": (qf.RobustRegression, datasets.regression),
    "classification": (qf.RobustLogisticRegression, datasets.classification),
    "PCA": (lambda: qf.RobustPCA(5), datasets.pca),
    "covariance": (qf.RobustCovariance, datasets.covariance),
}


def named_fit(job, n_rows, n_features, n_shards):
    make_model, make_case = MODELS[job]
    case = make_case(n_rows, n_features)
    shards = np.random.default_rng(0).integers(n_shards, size=n_rows) if n_shards else None

    def fit():
        make_model().fit(case.X, case.y, shards=shards)

    return fit


def shards():
    rows = []
    for n_rows, n_features, n_shards in [(100_000, 20, 50), (900_000, 12, 8_000)]:
        row = [f"{n_shards:,} shards, {n_rows:,} × {n_features}"]
        for job in MODELS:
            dealt, named = (
                run_python(named_fit, job, n_rows, n_features, count) for count in (0, n_shards)
            )
            row.append(named.failure or f"{named.seconds / dealt.seconds:.1f}")
        rows.append(row)
    print_table(["Time over automatic shards", *MODELS], rows)


def panel(n_rows, n_features, n_sites, share, seed=0):
    """Features rise with their site's level, all slopes are 1, and a share of targets are wrong."""
    rng = np.random.default_rng(seed)
    site, levels = rng.integers(n_sites, size=n_rows), rng.normal(0, 3, n_sites)
    X = rng.normal(size=(n_rows, n_features)) + levels[site, None] / 3
    y, bad = X.sum(axis=1) + levels[site] + rng.normal(size=n_rows), rng.random(n_rows) < share
    y[bad] += rng.uniform(8, 30, bad.sum())
    return pd.DataFrame(X).add_prefix("x").assign(y=y, site=site), bad


def effects_fit(name, n_rows, n_features, n_sites):
    table, bad = panel(n_rows, n_features, n_sites, 0.2)

    def ours():
        model = qf.RobustRegression(site_effects=True).fit(table, "y", shards="site")
        return {"value": model.summary(clustered=True).table.estimate.to_numpy()[1:]}

    def theirs(rows):
        from pyfixest import feols

        formula = f"y ~ {' + '.join(table.columns[:-2])} | site"
        return {"value": feols(formula, rows, vcov={"CRV1": "site"}).coef().to_numpy()}

    fits = {
        "quorumfit": ours,
        "feols": lambda: theirs(table),
        "oracle": lambda: theirs(table[~bad]),
    }
    return fits[name]


def effects():
    rows = []
    for n_sites in (10_000, 100_000):
        results = [
            run_python(effects_fit, name, 1_000_000, 10, n_sites)
            for name in ("quorumfit", "feols", "oracle")
        ]
        if failures := [one.failure for one in results if one.failure]:
            raise SystemExit(failures[0])
        errors = [np.linalg.norm(np.array(one.values["value"]) - 1) for one in results]
        pairs = zip(results[:2], errors, strict=False)
        rows.append(
            [f"{n_sites:,}", *(f"{a.seconds:.2f} s, {b / errors[2]:.2f}" for a, b in pairs)]
        )
    print_table(["Sites", "quorumfit", "feols"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", qf.QuorumWarning)
    for part in sys.argv[1:] or ["shards", "effects"]:
        {"shards": shards, "effects": effects}[part]()
