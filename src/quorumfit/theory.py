"""What is proved of the geometric median of k estimates, and how many shards that calls for.

The notation is that of Feng, Xu and Mannor, *Distributed Robust Learning* (2014):

- β bounds the probability that one working shard misses the truth by more than some ε;
- γ is the share of the shards that may be arbitrarily wrong;
- α, between those and ½, is the share of misses that the argument allows for. A larger α makes
  the guarantee surer but its radius C_α·ε wider.
"""

import math

from scipy.optimize import brentq

__all__ = [
    "beta_star",
    "breakdown_of_mean",
    "breakdown_of_median",
    "c_alpha",
    "miss_probability",
    "psi",
    "shards_needed",
]


def psi(alpha: float, beta: float) -> float:
    """Return ψ(α; β) = (1 − α)·log((1 − α)/(1 − β)) + α·log(α/β).

    This is the Kullback–Leibler divergence between coins of bias α and β, both in (0, 1).
    """
    _require_between("alpha", alpha, 0, 1)
    _require_between("beta", beta, 0, 1)
    return _divergence(alpha, math.log(beta))


def beta_star(alpha: float) -> float:
    """Return β*(α), the largest β below α with ψ(α; β) ≥ 1.

    If k working shards each miss that rarely, their median misses with probability at most e⁻ᵏ.
    """
    _require_between("alpha", alpha, 0, 0.5)
    # The root is near α·exp(−1/α), so only its logarithm is of a manageable size.
    highest = math.log(alpha)
    root = brentq(lambda t: _divergence(alpha, t) - 1, highest - 2 / alpha, highest, xtol=1e-14)
    return math.exp(root)


def c_alpha(alpha: float) -> float:
    """Return C_α = (1 − α)/√(1 − 2α), for α in [0, ½).

    If more than (1 − α)k of k points lie within r of θ, their geometric median lies within C_α·r.
    """
    _require_between("alpha", alpha, 0, 0.5, or_lowest=True)
    return (1 - alpha) / math.sqrt(1 - 2 * alpha)


def miss_probability(n_shards: int, alpha: float, beta: float, failed_share: float = 0.0) -> float:
    """Bound the probability that the median of the shards' estimates misses by more than C_α·ε.

    Parameters
    ----------
    n_shards : int
        The number of estimates, k.
    alpha : float
        The share of misses allowed for, between `beta` and ½.
    beta : float
        Each working shard, independently, misses by more than ε with at most this probability.
    failed_share : float, default 0
        The share γ of the shards whose estimates are arbitrary; below (α − β)/(1 − β).

    Returns
    -------
    float
        exp(−k(1 − γ)·ψ((α − γ)/(1 − γ); β)), the form of the theorem in Minsker, Srivastava, Lin
        and Dunson (2014).
    """
    _require_count(n_shards)
    return math.exp(-n_shards * _evidence_per_shard(alpha, beta, failed_share))


def shards_needed(
    confidence: float, failed_share: float = 0.0, *, alpha: float = 0.45, beta: float = 0.05
) -> int:
    """Return the fewest shards whose median is proved to lie within C_α·ε with this confidence.

    Parameters
    ----------
    confidence : float
        The wanted probability, such as 0.99.
    failed_share : float, default 0
        The share γ of the shards whose estimates may be arbitrary.
    alpha : float, default 0.45
        Sets the radius: by default 1.74·ε.
    beta : float, default 0.05
        Sets ε: by default the error that one working shard stays within 95 times in 100.
    """
    _require_between("confidence", confidence, 0, 1)
    return math.ceil(-math.log1p(-confidence) / _evidence_per_shard(alpha, beta, failed_share))


def breakdown_of_mean(base_breakdown: float, n_shards: int) -> float:
    """Return λ*/k, the share of all rows that can ruin the average of k equal shards' estimates.

    It is enough to break the base learner, which tolerates a share λ*, on one shard.
    """
    _require_base_breakdown(base_breakdown)
    _require_count(n_shards)
    return base_breakdown / n_shards


def breakdown_of_median(base_breakdown: float) -> float:
    """Return λ*/2, below which no placement of outliers can ruin the median of equal shards.

    The base learner, which tolerates a share λ*, must be broken on half of the shards.
    """
    _require_base_breakdown(base_breakdown)
    return base_breakdown / 2


def _divergence(alpha: float, log_beta: float) -> float:
    hits = math.log1p(-alpha) - math.log1p(-math.exp(log_beta))
    return (1 - alpha) * hits + alpha * (math.log(alpha) - log_beta)


def _evidence_per_shard(alpha: float, beta: float, failed_share: float) -> float:
    _require_between("alpha", alpha, 0, 0.5)
    _require_between("beta", beta, 0, alpha)
    _require_between("failed_share", failed_share, 0, 1, or_lowest=True)
    limit = (alpha - beta) / (1 - beta)
    if failed_share >= limit:
        raise ValueError(
            f"With alpha={alpha} and beta={beta} the theorem needs failed_share below {limit:.4g}, "
            f"not {failed_share}. Raise alpha or lower beta; no choice covers half of the shards."
        )
    working = 1 - failed_share
    return working * psi((alpha - failed_share) / working, beta)


def _require_between(
    name: str, value: float, lowest: float, highest: float, *, or_lowest: bool = False
) -> None:
    if not (lowest < value < highest or (or_lowest and value == lowest)):
        start = "at least" if or_lowest else "above"
        raise ValueError(f"{name} must be {start} {lowest} and below {highest}, not {value}.")


def _require_base_breakdown(share: float) -> None:
    if not 0 <= share <= 0.5:
        raise ValueError(f"base_breakdown must be a share from 0 to 0.5, not {share}.")


def _require_count(n_shards: int) -> None:
    if not (n_shards >= 1 and n_shards % 1 == 0):
        raise ValueError(f"n_shards must be a whole number, at least 1, not {n_shards}.")
