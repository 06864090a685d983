"""Rank the labelled anomalies of real tables: `python -m benchmarks.anomalies FOLDER`.

The folder holds NAME.parquet for each table, with numeric columns and a column `anomaly`. Each
method is fitted to the whole table without its labels, under its defaults.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from pyod.models.ecod import ECOD
from sklearn.covariance import MinCovDet
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import quorumfit as qf
from benchmarks.harness import print_table


def robust_covariance(X):
    model = qf.RobustCovariance().fit(X)
    return model.outlier_scores(X), model.outlier_mask_


def isolation_forest(X):
    model = IsolationForest(random_state=0).fit(X)
    return -model.score_samples(X), model.predict(X) < 0


def min_cov_det(X):
    model = MinCovDet(random_state=0).fit(X)
    return model.dist_, ~model.support_


def ecod(X):
    model = ECOD().fit(X)
    return model.decision_scores_, model.labels_ > 0


METHODS = {
    "RobustCovariance": robust_covariance,
    "IsolationForest": isolation_forest,
    "MinCovDet": min_cov_det,
    "ECOD": ecod,
}


def figures(path):
    """Return each method's area under the ROC curve, and its share of normal rows flagged."""
    table = pd.read_parquet(path)
    is_anomaly, X = table.pop("anomaly").to_numpy(bool), table.to_numpy(float)
    with warnings.catch_warnings(action="ignore"):
        results = [method(X) for method in METHODS.values()]
    return [(roc_auc_score(is_anomaly, s), flags[~is_anomaly].mean()) for s, flags in results]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.anomalies", description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.parquet"))
    if not paths:
        parser.error("the folder has no Parquet file")
    found = {path.stem: figures(path) for path in paths}
    found["Mean"] = np.mean(list(found.values()), axis=0)
    print_table(
        ["AUC (normal rows flagged)", *METHODS],
        ([name, *(f"{a:.3f} ({share:.1%})" for a, share in row)] for name, row in found.items()),
    )
