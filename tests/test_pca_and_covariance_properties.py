"""What must not change a PCA or covariance fit, or must change it in a known way."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import quorumfit as qf
from quorumfit import datasets

seeds = st.integers(0, 10_000)
both = pytest.mark.parametrize("n_components", [None, 2], ids=["covariance", "pca"])


def table(seed):
    """Return rows with some kind of outlier, and a generator for what the test does to them."""
    rng = np.random.default_rng(seed)
    n_rows, n_columns = rng.choice([40, 150, 600]), rng.integers(4, 9)
    share, kind = rng.uniform(0, 0.35), rng.choice(datasets.CLOUD_OUTLIERS)
    return datasets.pca(n_rows, n_columns, 2, 1, share, kind, seed=seed).X, rng


def fit(n_components, X, weights=None):
    """Return the centre, the fitted part of the covariance, and the flags."""
    if n_components is None:
        model = qf.RobustCovariance().fit(X, sample_weight=weights)
        return model.location_, model.covariance_, model.outlier_mask_
    model = qf.RobustPCA(n_components).fit(X, sample_weight=weights)
    axes = model.components_
    return model.mean_, axes.T * model.explained_variance_ @ axes, model.outlier_mask_


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, atol=1e-7)


@both
@given(seeds)
def test_the_order_of_the_rows_does_not_matter(n_components, seed):
    X, rng = table(seed)
    order = rng.permutation(len(X))
    center, matrix, flags = fit(n_components, X)
    assert_same(fit(n_components, X[order]), (center, matrix, flags[order]))


@both
@given(seeds)
def test_weights_count_as_repeated_rows(n_components, seed):
    X, rng = table(seed)
    weights = rng.integers(0, 4, len(X))
    center, matrix, flags = fit(n_components, X, weights)
    repeated = fit(n_components, X.repeat(weights, axis=0))
    assert_same(repeated, (center, matrix, flags.repeat(weights)))


@both
@given(seeds)
def test_the_fit_follows_the_order_signs_origins_and_common_unit_of_columns(n_components, seed):
    X, rng = table(seed)
    n_columns, unit = X.shape[1], 10 ** rng.uniform(-9, 9)
    turn = rng.permutation(np.eye(n_columns)) * rng.choice([-1, 1], n_columns)
    origin = 100 * rng.standard_normal(n_columns)
    center, matrix, flags = fit(n_components, (X @ turn + origin) * unit)
    undone = (center / unit - origin) @ turn.T, turn @ matrix @ turn.T / unit**2, flags
    assert_same(undone, fit(n_components, X))


@both
@given(seeds)
def test_a_rotation_moves_the_fit_by_much_less_than_its_sampling_error(n_components, seed):
    X = datasets.pca(2_000, 6, 2, 1, 0.3, "cluster", seed=seed).X
    turn = np.linalg.qr(np.random.default_rng(seed).standard_normal((6, 6)))[0]
    (_, matrix, _), (_, turned, _) = fit(n_components, X), fit(n_components, X @ turn)
    assert_allclose(turn @ turned @ turn.T, matrix, atol=0.1)  # A variance of 10 errs by 0.4.
