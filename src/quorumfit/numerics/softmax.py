"""The likelihood of labels of which some are drawn at random, and its derivatives."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel


@kernel(error_model="numpy")
def score_labels(
    predictors: Floats,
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
    """Differentiate each row's log of q = (1 − Σ noise)·softmax(basis @ predictors) + noise.

    With D predictors and K classes, a row of each array runs over the data rows. `likelihood`
    gets q of the row's label; `columns` the weighted score of each predictor, then the D·K cross
    terms with the noise; `curvature` the lower triangle of the predictors' information. The score
    of the noise is added to `noise_sums[0]` and its information below. The information is Fisher's
    or, if `observed`, the square of the weighted score.
    """
    n_classes, n_predictors = basis.shape
    p, mean, slopes = np.empty(n_classes), np.empty(n_predictors), np.empty(n_predictors)
    honest = 1.0
    for k in range(n_classes):
        honest -= noise[k]
    for i in range(len(labels)):
        top, total = -np.inf, 0.0
        for k in range(n_classes):
            logit = 0.0
            for d in range(n_predictors):
                logit += basis[k, d] * predictors[d, i]
            p[k], top = logit, max(top, logit)
        for k in range(n_classes):
            p[k] = 1.0 if p[k] == top else np.exp(max(p[k] - top, -200.0))
            total += p[k]
        for d in range(n_predictors):
            mean[d] = 0.0
            for k in range(n_classes):
                mean[d] += p[k] * basis[k, d]
            mean[d] /= total
        for k in range(n_classes):
            share = p[k] / total
            q = honest * share + noise[k]
            inverse, is_label = 1 / q, k == labels[i]
            weight = weights[i] * (weights[i] * is_label if observed else q)
            pair = 0
            for d in range(n_predictors):
                slopes[d] = honest * share * inverse * (basis[k, d] - mean[d])
                for e in range(d + 1):
                    curvature[pair, i] += weight * slopes[d] * slopes[e]
                    pair += 1
                columns[d, i] += is_label * weights[i] * slopes[d]
            likelihood[i] += is_label * q
            for j in range(n_classes * with_noise):
                lift = ((j == k) - share) * inverse
                noise_sums[0, j] += is_label * weights[i] * lift
                for d in range(n_predictors):
                    columns[n_predictors + d * n_classes + j, i] += weight * slopes[d] * lift
                for h in range(j + 1):
                    noise_sums[1 + j, h] += weight * lift * ((h == k) - share) * inverse
