import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from quorumfit import geometric_median, theory


def test_published_values():
    assert theory.psi(0.4, 0.1) == pytest.approx(0.3112387, abs=1e-7)
    assert theory.beta_star(0.4) == pytest.approx(0.0156246, abs=1e-7)
    assert theory.c_alpha(0.4) == pytest.approx(1.3416408, abs=1e-7)


@given(st.floats(0.002, 0.499))
def test_beta_star_is_where_the_divergence_is_one(alpha):
    beta = theory.beta_star(alpha)
    assert beta < alpha
    assert stats.entropy([alpha, 1 - alpha], [beta, 1 - beta]) == pytest.approx(1, abs=1e-11)


@given(st.integers(0, 2**32 - 1), st.integers(3, 40), st.integers(1, 6))
def test_lemma_holds_wherever_the_minority_lies(seed, k, d):
    rng = np.random.default_rng(seed)
    n_bad = rng.integers(1, (k + 1) // 2)
    good = rng.normal(size=(k - n_bad, d))
    good /= np.linalg.norm(good, axis=1, keepdims=True)
    bad = 10 ** rng.uniform(0, 9) * (rng.normal(size=d) + 0.1 * rng.normal(size=(n_bad, d)))
    assert np.linalg.norm(geometric_median(np.r_[good, bad])) <= theory.c_alpha(n_bad / k) + 1e-12


@pytest.mark.parametrize("n_bad", [10, 30, 48])
def test_lemma_is_attained_by_the_worst_arrangement(n_bad):
    # The good points sit where tangents from the displaced median touch the unit circle.
    radius = theory.c_alpha(n_bad / 100)
    x, y = 1 / radius, np.sqrt(1 - 1 / radius**2)
    points = np.repeat([[x, y], [x, -y], [1e6, 0]], [50 - n_bad // 2] * 2 + [n_bad], axis=0)
    assert np.linalg.norm(geometric_median(points)) == pytest.approx(radius, rel=1e-9)


@pytest.mark.parametrize(("k", "n_failed"), [(5, 0), (10, 1), (15, 3)])
def test_bound_holds_when_every_miss_pulls_the_same_way(k, n_failed):
    alpha, beta, n_trials = 0.47, 0.2, 1000
    rng = np.random.default_rng(k)
    estimates = rng.normal(size=(n_trials, k, 3))
    estimates /= np.linalg.norm(estimates, axis=2, keepdims=True)
    estimates[(rng.random((n_trials, k)) < beta) | (np.arange(k) < n_failed)] = 1e3

    errors = np.linalg.norm([geometric_median(trial) for trial in estimates], axis=1)

    bound = theory.miss_probability(k, alpha, beta, n_failed / k)
    assert bound / 30 < np.mean(errors > theory.c_alpha(alpha)) <= bound


@given(st.integers(1, 500), st.floats(0, 0.3))
def test_bound_covers_the_exact_binomial_tail(k, share):
    n_failed = int(share * k)
    tail = stats.binom.sf(np.ceil(0.4 * k) - n_failed - 1, k - n_failed, 0.1)
    assert tail <= theory.miss_probability(k, 0.4, 0.1, n_failed / k)


@given(st.floats(0.9, 1 - 1e-9), st.floats(0, 0.4))
def test_shards_needed_is_the_fewest_that_reach_the_confidence(confidence, share):
    k = theory.shards_needed(confidence, share)
    fewer, enough = (theory.miss_probability(n, 0.45, 0.05, share) for n in (k - 1, k))
    assert enough <= 1 - confidence < fewer


@pytest.mark.parametrize(
    ("fuse", "share"),
    [
        (np.mean, theory.breakdown_of_mean(0.5, 8)),
        (geometric_median, theory.breakdown_of_median(0.5)),
    ],
)
def test_fused_medians_break_down_at_the_stated_share(fuse, share):
    def error(n_outliers):
        rows = np.random.default_rng(0).normal(size=(8, 100))
        rows[:, :50].flat[:n_outliers] = 1e9  # just enough to break each shard in turn
        return abs(fuse(np.median(rows, axis=1)))

    assert error(round(share * 800) - 1) < 5
    assert error(round(share * 800)) > 1e6


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (theory.psi, (0.4, 0), "beta must be above 0"),
        (theory.beta_star, (np.nan,), "alpha must be"),
        (theory.c_alpha, (0.5,), "below 0.5"),
        (theory.miss_probability, (10, 0.2, 0.3), "beta must be above 0 and below 0.2"),
        (theory.miss_probability, (2.5, 0.4, 0.1), "whole number"),
        (theory.shards_needed, (0.99, 0.45), "failed_share below 0.4211"),
        (theory.shards_needed, (99,), "confidence must be"),
        (theory.breakdown_of_median, (50,), "from 0 to 0.5"),
    ],
)
def test_arguments_outside_the_theorem_are_refused(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
