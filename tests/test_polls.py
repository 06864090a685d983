"""Of very many shards, a sample answers the rounds that need only a sample of rows."""

from collections import Counter

import numpy as np
import pytest
from faults import sabotage
from numpy.testing import assert_allclose
from support import line

import quorumfit as qf
from quorumfit.data import bundles
from quorumfit.rounds.quorum import MOST_POLLED

K, ROWS = 2 * MOST_POLLED, 40
SHARD = np.arange(K * ROWS) // ROWS


@pytest.fixture
def asked(monkeypatch):
    """Count the shards of each round. They are not bundled, as files and partitions are not."""
    monkeypatch.setattr(bundles, "MANY_SITES", K)
    counts = Counter()

    def count(compute, key, turn):
        counts[turn] += 1
        return compute()

    sabotage(monkeypatch, count)
    return counts


def test_every_shard_is_still_fitted_judged_and_explained(asked):
    X, y = line(K * ROWS)
    is_bad = np.arange(K) % 5 < 2
    y += 40 * (SHARD % 5 == 0) + 2 * (SHARD % 5 == 1)
    model = qf.RobustRegression(engine=1).fit(X, y, shards=SHARD)

    assert [asked[turn] for turn in (1, 2, 3, max(asked))] == [MOST_POLLED] * 3 + [K]
    assert model.n_rows_ == K * ROWS
    assert_allclose([model.intercept_, *model.coef_], [1, 2, -1], atol=0.03)
    assert ((model.shards_.status == "rejected") == is_bad).mean() > 0.995
    assert model.shards_.reason[1::5].str.contains("above the others|its own fit has").all()


def test_shards_are_polled_by_their_rows(asked):
    """Four shards hold half of the rows, and must outvote the many bad ones."""
    X, y = line(K * ROWS * 2)
    shard = np.append(SHARD.clip(max=K - 5), K - 4 + np.arange(K * ROWS) % 4)
    y[: K * ROWS * 4 // 5] += 30
    model = qf.RobustRegression(engine=1).fit(X, y, shards=shard)
    assert asked[1] < MOST_POLLED / 1.5
    assert_allclose([model.intercept_, *model.coef_], [1, 2, -1], atol=0.03)


def test_a_poll_without_a_majority_goes_on_to_all_shards(monkeypatch):
    """The shards that fail are a minority, but so large that the poll takes few others."""
    monkeypatch.setattr(bundles, "MANY_SITES", K)
    shard = np.repeat(np.arange(K), np.where(np.arange(K) < K // 3, 10 * ROWS, ROWS))

    def fail(compute, key, turn):
        if key < K // 3:
            raise OSError("The disk is gone.")
        return compute()

    sabotage(monkeypatch, fail)
    with pytest.warns(qf.QuorumWarning):
        model = qf.RobustRegression(engine=1).fit(*line(len(shard)), shards=shard)
    assert ((model.shards_.status == "failed") == (np.arange(K) < K // 3)).all()
    assert_allclose([model.intercept_, *model.coef_], [1, 2, -1], atol=0.03)


def test_a_covariance_keeps_the_rows_of_shards_that_were_not_polled(asked):
    X = np.random.default_rng(0).normal(size=(K * ROWS, 3))
    X[SHARD % 4 == 0] += 12
    model = qf.RobustCovariance(engine=1).fit(X, shards=SHARD)
    assert asked[1] == MOST_POLLED
    assert_allclose(model.covariance_, np.cov(X[SHARD % 4 > 0].T), atol=0.005)


def test_the_papers_algorithm_hears_every_proposal(asked):
    qf.RobustRegression(refine=False, engine=1).fit(*line(K * ROWS), shards=SHARD)
    assert asked[2] == K
