"""Restates a model from an earlier version of the format in the present one.

These work on the parsed file alone, and use nothing of the models, which are free to change.
"""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.records.parts import require

_Entries = dict[str, Any]
#: Version 2 had no floor under the label noise. This share of the rarest class ranks the labels.
_LEAST_NOISE = 0.01
_MOST_CLASSES = 100


def migrated(stored: Any, version: int) -> Any:
    """Apply each later version's change, in order."""
    try:
        with np.errstate(all="ignore"):
            for change in (_to_version_2, _to_version_3, _to_version_4)[version - 1 :]:
                stored = change(stored)
    except AttributeError as error:
        raise TypeError("one of its entries has the wrong type") from error
    return stored


def _to_version_2(stored: _Entries) -> _Entries:
    """A classifier keeps its shards' fits. Its guard changed too, but version 3 drops that."""
    if stored["kind"] == "logistic":
        logits = stored["fit"]["logits"]
        stored["fit"]["shard_thetas"] = np.empty((0, len(logits), len(logits[0]["theta"])))
    return stored


def _to_version_3(stored: _Entries) -> _Entries:
    """The fit becomes a public record, and each shard holds its own label."""
    pairs = zip(stored.pop("labels"), stored["shards"], strict=True)
    shards = [{"label": label, **shard} for label, shard in pairs]
    convert = {"regression": _regression, "logistic": _classifier}.get(stored["kind"], _scatter)
    return stored | {"shards": shards, "fit": convert(stored)}


def _to_version_4(stored: _Entries) -> _Entries:
    """A scatter keeps its cutoffs. Were it pooled with later batches, they would be classical."""
    if stored["fit"]["type"] == "scatter":
        pooling = stored["fit"]["pooling"]
        del pooling["cutoff_factor"]
        pooling["cutoff_ratios"] = np.zeros_like(pooling.pop("dispersions"))
    return stored


def _regression(stored: _Entries) -> _Entries:
    """The noise was normal with one variance, and no row was flagged for lying far out."""
    fit = stored["fit"]
    linear, scale = fit["linear"], float(fit["scale"])
    unit, width = float(linear["unit"]), 1 + len(linear["scale"])
    resolution = 0.0 if scale else float(fit["resolution"])
    ridge = np.full(linear["theta"].size, float(stored["parameters"]["alpha"]))
    ridge[0] = 0
    ridge[1:width] /= linear["scale"].clip(1e-100, 1e100) ** 2
    # A large intercept would cost the residuals of an exact fit their last digits.
    centered, slopes = bool(linear["free"][0]), linear["theta"].copy()
    slopes[0] *= not centered
    scaling = {
        "center": fit["center"],
        "scale": linear["scale"],
        "tied": np.zeros(fit["center"].size, dtype=bool),
        "target_center": linear["theta"][:1],
        "target_scale": np.array([unit]),
        "centered": centered,
    }
    noise = {
        "type": "residuals",
        "family": "gaussian",
        "fitted": np.zeros(1),
        "scales": np.array([(scale or resolution) / unit]),
        "cutoff": fit["cutoff"],
        "resolution": resolution / unit,
    }
    response = {
        "coefficients": slopes[None] / unit,
        "slope_root": _root(linear["covariance"][:width, :width]),
        "information": fit["information"],
        "ridge": ridge,
        "noise": noise,
    }
    return {
        "type": "linear",
        "scaling": scaling,
        "predictors": [_coefficients(linear)],
        "responses": [response],
        "scale": scale,
        "r_squared": fit["r_squared"],
        "shard_estimates": fit["shard_thetas"][:, None],
    }


def _classifier(stored: _Entries) -> _Entries:
    fit = stored["fit"]
    logits, estimate = fit["logits"], fit["estimate"]
    by_target = [logits] if len(estimate["shares"]) == 1 else [[logit] for logit in logits]
    n_levels = [len(column["levels"]) for column in stored["schema"]["features"]]
    responses = []
    for at, own in enumerate(by_target):
        shares, width = estimate["shares"][at], 1 + len(own[0]["scale"])
        require(len(shares) == max(len(own), 2) <= _MOST_CLASSES, "its classes do not add up")
        thetas = np.array([logit["theta"] for logit in own])
        covariance = np.nan_to_num(np.mean([logit["covariance"] for logit in own], axis=0))
        require(covariance.shape == (width + sum(n_levels),) * 2, "its terms do not add up")
        information = _information(covariance, own[0], width, [n for n in n_levels if n])
        if (k := len(own)) > 1:
            # Covariances between classes were not kept, so all classes are taken to be alike.
            between = (np.eye(k - 1) - 1 / k) * (1 - 1 / k)
            information = np.asarray(np.kron(between, information), np.float64)
            thetas = thetas[1:] - thetas[0]
        label_noise = estimate["parameters"][at][-len(shares) :]
        noise = {
            "type": "labels",
            "class_weights": estimate["class_weights"][at],
            "label_noise": label_noise if label_noise.any() else None,
            "least_noise": _LEAST_NOISE * float(shares.min()),
            "cutoff": 0.5,
        }
        responses.append(
            {
                "coefficients": thetas,
                "slope_root": _root(covariance[:width, :width] * k),
                "information": information,
                "ridge": np.zeros(len(covariance)),  # The information includes it.
                "noise": noise,
            }
        )
    return {
        "type": "linear",
        "scaling": fit["frame"],
        "predictors": [_coefficients(logit) for logit in logits],
        "responses": responses,
        "scale": 1.0,
        "r_squared": "nan",
        "shard_estimates": fit["shard_thetas"],
    }


def _information(covariance: Floats, logit: _Entries, width: int, n_levels: list[int]) -> Floats:
    """Invert a covariance, and extend that to the baselines, each a constant less its siblings."""
    free, design = logit["free"], np.eye(len(covariance))
    spans = [slice(*ends) for ends in pairwise(accumulate([width, *n_levels]))]
    if spans and not free[0]:
        design[0] = design[spans[0]].sum(axis=0)
    for span in spans:
        for baseline in span.start + np.flatnonzero(~free[span] & logit["seen"][span]):
            design[baseline] = design[0] - free[span] @ design[span]
    return design @ np.linalg.pinv(covariance, hermitian=True) @ design.T


def _root(covariance: Floats) -> Floats:
    variances, axes = np.linalg.eigh(np.nan_to_num(covariance))
    return axes * np.sqrt(variances.clip(0))


def _coefficients(linear: _Entries) -> _Entries:
    same = {name: linear[name] for name in ("free", "estimable", "seen", "dof", "n_clusters")}
    return same | {
        "estimate": linear["theta"],
        "covariance": linear["covariance"],
        "cluster_covariance": linear["cluster_covariance"] if linear["n_clusters"] > 1 else None,
    }


def _scatter(stored: _Entries) -> _Entries:
    fit = stored["fit"]
    space, cloud, calibration = fit["space"], fit["cloud"], fit["calibration"]
    ruler, k = fit["gate"]["ruler"], space["n_components"]
    maps, is_partial = ruler["projection"], ruler["partial"]
    distances = {
        "scores": maps[:k],
        "precisions": ruler["mix"][0, :k],
        "clusters": maps[k : len(maps) - is_partial],
        "recentering": maps[-1] if is_partial else None,
        "squared_cutoffs": fit["gate"]["limits"][1],
    }
    pooling = {
        "n_rows": calibration["n_rows"],
        "weight": fit["weight"],
        "tie_variances": space["steps"],
        "rounding_variances": space["rounding"],
        "dispersions": calibration["dispersions"],
        "cutoff_factor": calibration["slack"],
        "max_outliers": space["max_outliers"],
        "seed": space["seed"],
    }
    return {
        "type": "scatter",
        "scaling": space["frame"],
        "own_scales": space["own_scales"],
        "n_components": k,
        "location": cloud["center"],
        "eigenvectors": cloud["axes"],
        "eigenvalues": cloud["variances"],
        "variances": cloud["spreads"],
        "distances": distances,
        "pooling": pooling,
        "shard_positions": fit["shard_positions"],
        "shard_locations": fit["shard_centers"],
    }
