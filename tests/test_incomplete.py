"""The conditional fill against the textbook's formulas, which use the covariance's blocks."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from quorumfit.numerics.incomplete import fill


def test_fills_distances_and_corrections_are_those_of_the_conditional_normal_law():
    rng = np.random.default_rng(0)
    root, mean, weights = rng.normal(size=(6, 6)), rng.normal(size=6), rng.uniform(size=60)
    covariance = root @ root.T + 0.1 * np.eye(6)
    whole = rng.multivariate_normal(mean, covariance, 60)
    unusable = rng.random(whole.shape) < 0.4
    unusable[0], unusable[1] = False, True
    rows = np.where(unusable, rng.choice([np.nan, np.inf, 1e300], whole.shape), whole)
    correction, expected = np.zeros((2, 6, 6))

    distances = fill(rows, unusable, mean, np.linalg.inv(covariance), weights, correction)

    assert_array_equal(rows[~unusable], whole[~unusable])
    for row, u, weight, distance in zip(rows, unusable, weights, distances, strict=True):
        inverse, offset = np.linalg.inv(covariance[~u][:, ~u]), (row - mean)[~u]
        across = covariance[u][:, ~u]
        assert_allclose(row[u], mean[u] + across @ inverse @ offset, atol=1e-9)
        assert_allclose(distance, offset @ inverse @ offset, atol=1e-9)
        expected[np.ix_(u, u)] += weight * (covariance[u][:, u] - across @ inverse @ across.T)
    assert_allclose(correction, expected, atol=1e-9)
