"""What every round of one regression shares."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from math import ceil

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtr

from quorumfit.contracts import Floats
from quorumfit.models.frame import Chunk, Frame
from quorumfit.models.linear.terms import Terms
from quorumfit.models.sampling import Sampler
from quorumfit.numerics.biweight import FARTHEST_ROUNDING
from quorumfit.numerics.scales import biweight_radius, inlier_scale, net_radius

#: The biweight's reach, in scales, that is 95% efficient at the normal.
STANDARD_REACH = 4.685
# The net radius of a majority of normal residuals, in scales.
_NORMAL_NET_RADIUS = 1.13


@dataclass(frozen=True)
class Problem:
    """The agreed frame, terms and settings. Residuals are in the frame's units throughout."""

    frame: Frame
    terms: Terms
    sampler: Sampler
    max_outliers: float
    total_weight: float  # of all shards' rows, roughly

    def residuals(self, chunk: Chunk, theta: Floats) -> Floats:
        return chunk.targets[:, 0] - self.terms.multiply(chunk, theta)

    @property
    def n_rows(self) -> float:
        return self.total_weight / min(self.sampler.layout.max_weight, 1)

    @cached_property
    def target_center(self) -> float:
        frame = self.frame
        return 0.0 if frame.centered else float(frame.target_center[0] / frame.target_scale[0])

    def is_exact(self, theta: Floats, scale: float) -> bool:
        return scale <= 1.01 * self.resolution(theta)

    def resolution(self, theta: Floats) -> float:
        """Return the residual size that rounding alone explains. Below it, a fit is exact."""
        base, per_slope = self._rounding
        return base + float(np.abs(theta).dot(per_slope))

    @cached_property
    def _rounding(self) -> tuple[float, Floats]:
        """The error of a typical target, and of a typical cell of each term."""
        frame, precision = self.frame, self.sampler.layout.precision
        errors = np.zeros(len(self.terms))
        errors[0] = frame.target_center[0] / frame.target_scale[0]
        errors[1 : 1 + len(frame.scale)] = frame.center / frame.scale
        errors = 1e-10 + 2 * precision * (1 + np.abs(errors))
        base, errors[0], errors[1 + len(frame.scale) :] = float(errors[0]), 0, 0
        return base, errors


@dataclass(frozen=True)
class Majority:
    """How many of some rows a fit must hold, and how closely it does."""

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

    @cached_property
    def plenty(self) -> float:
        return plentiful(self.n_rows, self.n_free)

    def s_scale(self, ordered: Floats, weights: Floats) -> float:
        """Return the S-estimator's scale. Sizes are ascending, and weights add up to `n_rows`."""
        if not self.lost:
            return float(ordered[-1])
        kept = int(np.searchsorted(weights.cumsum()[:-1], self.n_kept * (1 - 1e-9)))
        if ordered[kept] == 0:
            return 0.0
        radius = biweight_radius(ordered, weights, self.lost, 2 * ordered[kept])
        return radius / s_tuning(self.max_outliers)

    def loss(self, ordered: Floats, weights: Floats) -> float:
        """Return the bounded loss by which fits are ranked: about the scale of the majority."""
        loss = 1.0
        if self.plenty > 0:
            loss *= (net_radius(ordered, weights, self.n_kept) / _NORMAL_NET_RADIUS) ** self.plenty
        if self.plenty < 1:
            loss *= self.s_scale(ordered, weights) ** (1 - self.plenty)
        return float(loss)

    def scale(self, ordered: Floats, weights: Floats) -> float:
        """Return the scale with which to reweight."""
        loss = self.loss(ordered, weights)
        if self.plenty == 0 or loss == 0:
            return loss
        # Outliers inflate the loss up to twofold, and a search from above would take them in.
        inliers = inlier_scale(ordered, weights.cumsum() - weights / 2, loss / 2)
        return float(
            min(max(inliers, loss / 3), 1.1 * loss) ** self.plenty * loss ** (1 - self.plenty)
        )


def plentiful(n_rows: float, n_free: float) -> float:
    """Say, from 0 to 1, how far there are enough rows to measure the inliers on their own.

    With few rows a fit can hug a subset, and only the S-estimator's scale resists that.
    """
    few = 6 * n_free + 40
    return min(max((n_rows - few) / few, 0.0), 1.0)


def rounding_growth(leverage: Floats) -> Floats:
    """Return how much more rounding a row's residual carries than one at the centre."""
    return np.sqrt(1 + leverage.clip(max=FARTHEST_ROUNDING))


@lru_cache(maxsize=4)
def normal_slope(reach: float) -> float:
    """Return the mean of ψ′ at the normal: how much flatter the loss is than least squares'."""
    return float(_truncated_moments(reach)[:3] @ [1, -6, 5])


@cache
def s_tuning(breakdown: float) -> float:
    """Return the c for which the biweight's ρ(u / c) has this mean at the normal."""
    return brentq(
        lambda c: 1 - _truncated_moments(c) @ [1, -3, 3, -1] - max(breakdown, 1e-6), 1, 1e4
    )


def _truncated_moments(c: float) -> Floats:
    """Return the means of (u / c)⁰, ², ⁴ and ⁶ for a normal u, counted as zero beyond ±c."""
    return chdtr([1, 3, 5, 7], c * c) * [1, 1, 3, 15] * (1 / c**2) ** np.arange(4)
