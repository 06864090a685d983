"""Makes the model files that every later release must still load, and their expected answers.

Run `python tests/saved_models/make.py` only while the current version of the format is unreleased.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import quorumfit as qf
from quorumfit.storage.container import VERSION

METHODS = {
    "regression": ["predict", "predict_interval", "outlier_scores"],
    "logistic": ["predict_proba", "outlier_scores"],
    "pca": ["transform", "outlier_scores"],
    "covariance": ["mahalanobis", "outlier_scores"],
}
#: The models that have files from version 4 on.
LATER_METHODS = {
    "glm": ["predict", "outlier_scores"],
    "formula": ["predict", "predict_interval"],
    "sites": ["predict_interval", "outlier_scores"],
    "cells": ["cell_scores"],
}


#: The answers are kept for these first rows, among which is each sort of bad row.
N_ANSWERED = 12


def make_table(n_rows=3_000):
    """Skewed noise that grows with the fitted value, wild targets, far cells and wrong labels."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((n_rows, 3)) * [1, 2, 3], columns=["u", "v", "w"])
    table["site"] = rng.choice(["north", "south", "west"], n_rows)
    mean = 1 + 2 * table.u - table.v + (table.site == "west")
    table["y"] = mean + np.exp(mean / 6) * (rng.gamma(4, 0.5, n_rows) - 2)
    grades = np.digitize(mean + rng.logistic(0, 0.3, n_rows), [0, 3])
    grades = np.where(rng.random(n_rows) < 0.2, rng.integers(3, size=n_rows), grades)
    table["grade"] = np.array(["low", "mid", "high"])[grades]
    table.loc[::10, ["y", "w"]] += 200
    table.loc[3::50, "u"] = 999
    table.loc[5::25, ["u", "v"]] += [12, 24]
    return table.round(3)


def fit_all(table):
    features, numbers = table[["u", "site", "v"]], table[["u", "v", "w"]]
    return {
        "regression": qf.RobustRegression(n_shards=3).fit(features, table.y),
        "logistic": qf.RobustLogisticRegression(n_shards=3, label_noise=True).fit(
            features, table.grade
        ),
        "pca": qf.RobustPCA(2, n_shards=3).fit(numbers),
        "covariance": qf.RobustCovariance(n_shards=3).fit(numbers),
    }


def fit_later(table):
    counts = table[["u", "v", "site"]].assign(y=table.y.abs().round(), w=table.w.abs())
    formula = "y ~ bs(v, df=4) + C(grade) + site * u"
    by_site = qf.RobustRegression(site_effects=True)
    return {
        "glm": qf.RobustGLM("tweedie", n_shards=3).fit(counts, "y", exposure="w"),
        "formula": qf.RobustRegression(formula=formula, n_shards=3).fit(table),
        "sites": by_site.fit(table[["u", "v", "y", "site"]], "y", shards="site"),
        "cells": qf.CellCleaner(n_shards=3).fit(table),
    }


def answers(kind, model, rows):
    targets = [rows[target.name] for target in model.schema_.targets]
    return {
        name: np.asarray(getattr(model, name)(rows, *targets * (name == "outlier_scores"))).tolist()
        for name in (METHODS | LATER_METHODS)[kind]
    }


if __name__ == "__main__":
    folder, table = Path(__file__).with_name(f"v{VERSION}"), make_table()
    folder.mkdir(exist_ok=True)
    expected = {"rows": table.head(N_ANSWERED).to_dict("list")}
    for kind, model in (fit_all(table) | fit_later(table)).items():
        qf.save(model, folder / f"{kind}.qf")
        expected[kind] = answers(kind, model, table.head(N_ANSWERED))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
