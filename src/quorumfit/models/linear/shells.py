"""The leverage guard: how far out a row's numbers may lie before it must prove itself."""

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Floats, Ints
from quorumfit.models.frame import Chunk
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.quantiles import middle, sketch, weighted_median

#: The edges of the shells into which rows are sorted by leverage, in units of the guard's limit.
SHELL_EDGES = np.array([0.25, 0.5, 1, 2, 4, 16, 256])
#: Roughly the largest leverage in each shell, and so the information in one of its rows.
SHELL_TOPS = np.append(SHELL_EDGES, 1e12)
#: Which shells lie within the guard.
GUARDED = np.append(SHELL_EDGES <= 1, False)
_N_QUANTILES = 10


def guard(sample: Chunk, enforce: bool) -> tuple[Chunk, Floats]:
    """Return a sample's rows within its own guard, and quantiles of the leverage of all."""
    leverage = np.sort(sample.leverage)
    if enforce and len(leverage):
        limit = _limit(float(middle(leverage)), sample.z.shape[1] - 1)
        sample = sample.take(sample.leverage <= limit) if leverage[-1] > limit else sample
    return sample, sketch(leverage, _N_QUANTILES)


def screen_leverage(quantiles: Floats, n_sampled: int, density: float) -> None:
    """Check what a shard reports of `guard`."""
    require_finite(quantiles, (min(n_sampled, _N_QUANTILES),), "leverage")
    require((quantiles >= 0).all(), "its leverage is negative")
    require(n_sampled > 0 or not density, "it claims weight without rows")


def agreed_limit(quantiles: list[Floats], say: Floats, n_numbers: int) -> float:
    """Return the limit for all shards, from each one's quantiles of leverage."""
    counts = [len(own) for own in quantiles]
    typical = weighted_median(np.concatenate(quantiles), np.repeat(say / counts, counts))
    return _limit(float(typical), n_numbers)


def shell_of(leverage: Floats, limit: float) -> Ints:
    return (leverage > limit * SHELL_EDGES[:, None]).sum(axis=0, dtype=np.int8).astype(np.intp)


def _limit(median_leverage: float, n_numbers: int) -> float:
    """Return the leverage beyond which a row neither proposes nor votes.

    It is twice what one normal row in a thousand exceeds, and wider for features with long tails.
    A dummy adds at most one to a row's leverage, so dummies are spared.
    """
    dof = max(n_numbers, 1)
    return float(2 * chdtri(dof, 1e-3) * max(1, median_leverage / chdtri(dof, 0.5)))
