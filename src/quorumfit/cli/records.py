"""A fitted model as one JSON object."""

import json
import math
from typing import Any

import numpy as np

from quorumfit.estimators.coefficients import INTERCEPT
from quorumfit.estimators.summary import Summary


def as_json(model: Any, summary: Summary) -> str:
    """Return strict JSON, in which a number that is not finite is null."""
    record = _OWN_KEYS[type(model).__name__](model, summary) | {
        "rows": model.n_rows_,
        "rows_left_out": model.n_missing_,
        "outliers": model.n_outliers_,
        "rounds": model.n_rounds_,
        "bytes_sent": model.bytes_sent_,
        "shards": model.shards_.reset_index().to_dict("records"),
        "notes": model.notes_,
    }
    return json.dumps(_plain(record), indent=2, allow_nan=False, default=str)


def _regression(model: Any, summary: Summary) -> dict[str, Any]:
    return {
        "target": model.schema_.targets[0].name,
        "intercept": model.intercept_,
        **_terms(summary.table),
        "scale": model.scale_,
        "r_squared": model.r_squared_,
    }


def _logistic(model: Any, summary: Summary) -> dict[str, Any]:
    """Two classes have one logit, laid out like a regression. Otherwise each value is by logit."""
    targets, table = model.schema_.targets, summary.table
    names = [t.name for t in targets] if len(targets) > 1 else targets[0].levels
    count = len(model.coef_)
    terms = [INTERCEPT] * bool(model.fit_intercept) + model.coef_names_.tolist()
    size = len(terms)
    logits = [
        {"intercept": model.intercept_[at]}
        | _terms(table.iloc[at * size : (at + 1) * size].set_axis(terms))
        for at in range(count)
    ]
    by_logit = {
        key: {n: logit[key] for n, logit in zip(names, logits, strict=False)} for key in logits[0]
    }
    return {
        "target": [t.name for t in targets] if len(targets) > 1 else targets[0].name,
        "classes": list(names),
        **(logits[0] if count == 1 else by_logit),
        "label_noise": model.label_noise_,
    }


def _terms(table: Any) -> dict[str, Any]:
    limits = table[["lower", "upper"]].to_numpy()
    return {
        "coefficients": table.estimate.drop(INTERCEPT, errors="ignore").to_dict(),
        "standard_errors": table.stderr.to_dict(),
        "p_values": table.p_value.to_dict(),
        "confidence_intervals": dict(zip(table.index, limits, strict=True)),
        "not_estimable": table.index[~table.estimable].tolist(),
    }


def _pca(model: Any, summary: Summary) -> dict[str, Any]:
    return {
        "features": model.feature_names_in_,
        "mean": model.mean_,
        "scale": model.scale_,
        "components": model.components_,
        "explained_variance": model.explained_variance_,
        "explained_variance_ratio": model.explained_variance_ratio_,
    }


def _covariance(model: Any, summary: Summary) -> dict[str, Any]:
    return {
        "features": model.feature_names_in_,
        "location": model.location_,
        "covariance": model.covariance_,
        "rank": model.rank_,
    }


_OWN_KEYS = {
    "RobustRegression": _regression,
    "RobustLogisticRegression": _logistic,
    "RobustPCA": _pca,
    "RobustCovariance": _covariance,
}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
