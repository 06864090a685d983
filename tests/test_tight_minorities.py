"""A minority of rows or shards that is tighter than the good ones must not capture a regression."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import error_ratio

import quorumfit as qf
from quorumfit import datasets

SLOPES = np.array([1.6, -1.2])


def fleet(seed, n_shards=20, size=300):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_shards * size, 2))
    return X, X @ SLOPES + rng.normal(size=len(X)), np.repeat(np.arange(n_shards), size)


@pytest.mark.parametrize(
    ("n_features", "placement", "seed"),
    [(5, "even", 9), (10, "even", 18), (20, "majority", 19), (10, "majority", 30)],
)
def test_the_good_rows_win_though_a_sample_takes_them_for_the_cluster(n_features, placement, seed):
    case = datasets.regression(20_000, n_features, 10, 0.45, "cluster", placement, seed)
    model = qf.RobustRegression().fit(case.X, case.y, shards=case.shard)
    assert error_ratio([case], lambda _: model) < 1.1


@pytest.mark.parametrize("seed", range(6))
def test_shrunk_shards_make_no_majority_with_the_rows_that_cross_their_fit(seed):
    X, y, shards = fleet(seed)
    y[shards < 9] *= 0.01
    model = qf.RobustRegression().fit(X, y, shards=shards)
    assert_allclose(model.coef_, SLOPES, atol=0.07)
    assert model.shards_.status.tolist() == ["rejected"] * 9 + ["ok"] * 11


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda y: 0 * y + 11.5, r"its target stays near 11\.5"),
        (lambda y: y + 8, r"its target is (?:7\.[89]|8\.?[01]?)\d* above the others'"),
        (lambda y: y * 3.28, r"its target is 3\.[23]\d* times the others'"),
    ],
)
def test_a_faulty_site_is_named_in_the_units_of_the_target(spoil, reason):
    X, y, shards = fleet(0)
    y += 10
    y[shards == 4] = spoil(y[shards == 4])
    rejected = qf.RobustRegression().fit(X, y, shards=shards).shards_.query("status != 'ok'")
    assert rejected.index.tolist() == [4]
    assert rejected.reason.str.contains(reason).all()


def test_a_stuck_site_is_rejected_among_sites_whose_variety_would_excuse_its_level():
    X, y, shards = fleet(0)
    y = y - 0.7 * X @ SLOPES + np.random.default_rng(1).normal(size=20)[shards]
    y[shards == 4] = 1.0
    model = qf.RobustRegression().fit(X, y, shards=shards)
    assert model.shards_.query("status != 'ok'").index.tolist() == [4]
