"""The likelihood of labels of which some are drawn at random, and its derivatives."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH


@kernel(fastmath=FAST_MATH, error_model="numpy")
def score_labels(
    chances: Floats,
    labels: Floats,
    weights: Floats,
    basis: Floats,
    noise: Floats,
    with_noise: bool,
    observed: bool,
    likelihood: Floats,
    columns: Floats,
    curvature: Floats,
    noise_sums: Floats,
) -> None:
    """Differentiate each row's log of q = (1 − Σ noise)·chances + noise.

    The chances are softmax(basis @ predictors), for D predictors and K classes. A row of each array
    runs over the data rows, as every inner loop does so that it vectorises. `likelihood` gets q of
    the row's label; `columns` the weighted score of each predictor, then the D·K cross terms with
    the noise; `curvature` the lower triangle of the predictors' information. The score of the noise
    is added to `noise_sums[0]` and its information below. The information is Fisher's or, if
    `observed`, the square of the weighted score.
    """
    (n_classes, n_predictors), n_rows = basis.shape, len(labels)
    mean, slopes = np.zeros((n_predictors, n_rows)), np.empty((n_predictors, n_rows))
    inverse, own, weight = np.empty(n_rows), np.empty(n_rows), np.empty(n_rows)
    honest = 1.0
    for k in range(n_classes):
        honest -= noise[k]
        for d in range(n_predictors):
            for i in range(n_rows):
                mean[d, i] += chances[k, i] * basis[k, d]
    for k in range(n_classes):
        share = chances[k]
        for i in range(n_rows):
            q, is_label = honest * share[i] + noise[k], labels[i] == k
            inverse[i], own[i] = 1 / q, weights[i] * is_label
            weight[i] = weights[i] * (own[i] if observed else q)
            likelihood[i] += is_label * q
        for d in range(n_predictors):
            for i in range(n_rows):
                slopes[d, i] = honest * share[i] * inverse[i] * (basis[k, d] - mean[d, i])
                columns[d, i] += own[i] * slopes[d, i]
            for e in range(d + 1):
                pair = curvature[d * (d + 1) // 2 + e]
                for i in range(n_rows):
                    pair[i] += weight[i] * slopes[d, i] * slopes[e, i]
        for j in range(n_classes * with_noise):
            unit = 1.0 if j == k else 0.0
            for d in range(n_predictors):
                cross = columns[n_predictors + d * n_classes + j]
                for i in range(n_rows):
                    cross[i] += weight[i] * slopes[d, i] * (unit - share[i]) * inverse[i]
            score = with_own = with_other = 0.0
            for i in range(n_rows):
                lift = (unit - share[i]) * inverse[i]
                score += own[i] * lift
                with_own += weight[i] * lift * inverse[i] * (1 - share[i])
                with_other -= weight[i] * lift * inverse[i] * share[i]
            noise_sums[0, j] += score
            for h in range(j + 1):
                noise_sums[1 + j, h] += with_own if h == k else with_other
