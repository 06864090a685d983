"""How closely a fit holds a majority of the rows: the scales of high-breakdown regression."""

from dataclasses import dataclass
from functools import cache, cached_property
from math import ceil

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtr

from quorumfit.contracts import Floats
from quorumfit.numerics.scales import biweight_radius, inlier_scale, net_radius

# The net radius of a majority of normal residuals, in scales.
_NORMAL_NET_RADIUS = 1.13


@dataclass(frozen=True)
class Majority:
    """How many of some rows a fit must hold. Sizes are ascending, and `shares` add up to one."""

    n_rows: float
    n_free: float  # parameters, each of which can hold one row for nothing
    max_outliers: float

    @cached_property
    def n_kept(self) -> int:
        """The fewest rows that count as a majority (Rousseeuw's h)."""
        least = (self.n_rows + self.n_free + 1) // 2
        return int(min(max(ceil((1 - self.max_outliers) * self.n_rows), least), self.n_rows))

    @cached_property
    def lost(self) -> float:
        """The S-estimator's total loss; zero when no row can be spared."""
        spare = self.n_rows - self.n_free
        return self.max_outliers * spare if self.n_kept < self.n_rows and spare > 0 else 0.0

    @property
    def has_few_rows(self) -> bool:
        """With so few rows a fit can hug a subset, and only the S-estimator's scale resists it."""
        return self.n_rows < 9 * self.n_free + 60

    def s_scale(self, ordered: Floats, shares: Floats) -> float:
        """Return the S-estimator's scale."""
        if not self.lost:
            return float(ordered[-1])
        weights = shares * self.n_rows
        kept = int(np.searchsorted(weights.cumsum()[:-1], self.n_kept * (1 - 1e-9)))
        if ordered[kept] == 0:
            return 0.0
        radius = biweight_radius(ordered, weights, self.lost, 2 * ordered[kept])
        return radius / s_tuning(self.max_outliers)

    def loss(self, ordered: Floats, shares: Floats) -> float:
        """Return the bounded loss by which fits are ranked: about the scale of the majority."""
        if self.has_few_rows:
            return self.s_scale(ordered, shares)
        return net_radius(ordered, shares, self.n_kept / self.n_rows) / _NORMAL_NET_RADIUS

    def scale(self, ordered: Floats, shares: Floats) -> float:
        """Return the scale of the inliers alone."""
        loss = self.loss(ordered, shares)
        if self.has_few_rows or loss == 0:
            return loss
        # Outliers inflate the loss up to twofold, and a search from above would take them in.
        inliers = inlier_scale(ordered, shares.cumsum() - shares / 2, loss / 2)
        return float(min(max(inliers, loss / 3), 1.1 * loss))


@cache
def s_tuning(breakdown: float) -> float:
    """Return the c for which the biweight's ρ(u / c) has this mean at the normal."""
    return brentq(
        lambda c: 1 - _truncated_moments(c) @ [1, -3, 3, -1] - max(breakdown, 1e-6), 1, 1e4
    )


def _truncated_moments(c: float) -> Floats:
    """Return the means of (u / c)⁰, ², ⁴ and ⁶ for a normal u, counted as zero beyond ±c."""
    return chdtr([1, 3, 5, 7], c * c) * [1, 1, 3, 15] * (1 / c**2) ** np.arange(4)
