"""Reads the residuals' scale, the biweight's reach and each shell's trust from their census."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from quorumfit.contracts import Floats
from quorumfit.models.linear.shells import N_INNER, N_RADIAL, Guard
from quorumfit.models.regression.problem import STANDARD_REACH
from quorumfit.numerics.biweight import KNEE, N_BINS
from quorumfit.numerics.scales import INLIER_WINDOW, chance_density, inlier_scale, interpolate

#: The reach, in scales, where nothing lies near the inliers. It is 99% efficient at the normal.
_WIDE_REACH = 7.0
# This share of rows between 4 and 9 scales brings the reach back to the standard one.
_NEAR_MISSES = 0.004
#: The reach where outliers run through the inliers, which is still 81% efficient.
_NARROW_REACH = 3.2
# The reach narrows between these shares of rows per scale. Long-tailed noise stays below them.
_CROSSING = (0.004, 0.008)
# A shell is trusted fully, or not at all, when chance explains these shares of its fitting rows.
_TRUSTED, _DISTRUSTED = 0.25, 0.6
# The share of a shell's rows that fit, over that share among all rows.
_MOSTLY_MISSING, _MOSTLY_FITTING = 0.4, 0.7
#: A distrusted row keeps a hundredth of a central row's say, for a level that has no other rows.
WHISPER = 0.0025
# The share of a shell's fitting rows that fit closely, over that share within the guard. The first
# of each pair is for rows that foretell an unusual response: often noisier, and yet worth having.
_LOOSE, _TIGHT = np.array([[0.25, 0.65], [0.4, 0.75]])
_WIDE_BAND = 14.0
_WIDE_EDGES = (INLIER_WINDOW, INLIER_WINDOW + _WIDE_BAND, INLIER_WINDOW + 2 * _WIDE_BAND)

_BINS = np.minimum(np.arange(N_BINS + 1.0), N_BINS - 0.5)
#: The residual size, in scales, at each bin.
SIZES = KNEE * _BINS / (N_BINS - _BINS)
# The share of each bin (row) that lies below the size of each (column).
_BELOW = (np.tri(N_BINS + 1).T - np.eye(N_BINS + 1) / 2) * (SIZES > 0)
_CLOSE_AND_INSIDE = _BELOW[:, np.searchsorted(SIZES, [0.7, STANDARD_REACH])]


def outlier_cutoff(n_rows: float) -> float:
    """Return the residual size, in scales, past which a row is flagged.

    It is where half a normal row is expected (Chauvenet), from 2.5 for tiny data up to 3.5.
    """
    return min(max(-float(ndtri(0.25 / max(n_rows, 1))), 2.5), 3.5)


@lru_cache(maxsize=4)
def weights_of_bins(reach: float) -> tuple[Floats, Floats]:
    """Return ψ(u)/u and ψ′(u) at each bin."""
    t = np.minimum(SIZES / reach, 1) ** 2
    return (1 - t) ** 2, (1 - t) * (1 - 5 * t)


def shell_trust(census: Floats, tops: Floats, row_weight: float) -> Floats:
    """Trust each shell as far as its rows fit by more than chance.

    Far rows that follow the model then count, and those that merely cross its path do not. Where
    most of a shell misses, its cells are often wrong. Such a cell also fits if its column has no
    effect, so there only a row that foretells an unusual response proves anything.
    """
    counts = census[0::2] + census[1::2]
    trust, shells, totals = [1.0, 1.0], counts @ _BELOW, counts.sum(axis=1).tolist()
    usual = interpolate(INLIER_WINDOW, SIZES, shells.sum(axis=0)) / sum(totals)
    for below, total, top in zip(shells[1:], totals[1:], tops[1:].tolist(), strict=True):
        if total == 0:
            trust += [1.0, 1.0]
            continue
        inside, *outside = (interpolate(edge, SIZES, below) for edge in _WIDE_EDGES)
        # A shell of few rows can leave a narrow band empty by luck, but not a wide one.
        widely = min(outside[0] - inside, outside[1] - outside[0]) / _WIDE_BAND
        chance = max(chance_density(SIZES, below, 1.0), widely) * INLIER_WINDOW
        beyond_chance = _ramp(chance / (inside + row_weight / 2), _DISTRUSTED, _TRUSTED)
        fitting = (inside + 2 * row_weight) / (total + 2 * row_weight)
        mostly_fits = _ramp(fitting, usual * _MOSTLY_MISSING, usual * _MOSTLY_FITTING)
        trust += [max(share * beyond_chance, WHISPER / top) for share in (1, mostly_fits)]
    return np.array(trust)


def shell_tightness(census: Floats, guard: Guard, n_rows: float) -> Floats:
    """Distrust the far rows of a shell if those that fit do so loosely.

    A wrong cell with a small slope misses by little, yet its leverage would flatten that slope.
    """
    trust, tops = np.ones((guard.n_shells, 2)), guard.tops
    # The error of the fit itself loosens far rows, and correlated columns magnify it.
    errors = 4 * guard.limit / n_rows * tops[:N_RADIAL]
    judged = slice(N_INNER, int(np.count_nonzero(errors <= 1)))
    if judged.stop <= N_INNER:
        return trust.ravel()
    counts = (census @ _CLOSE_AND_INSIDE).reshape(-1, 2, 2) * (n_rows / census.sum())
    usual = counts[:N_INNER].sum(axis=(0, 1)) + 1
    if 3 * usual[1] < counts[..., 1].sum():  # The guard has formed around a cluster of outliers.
        return trust.ravel()
    far = counts[judged]
    far[..., 0] *= np.sqrt(1 + errors[judged, None])
    # Wrong cells spill over into shells too thin to show them, so each answers for all as well.
    for close, inside in (far.T, far.sum(axis=0, keepdims=True).T):
        shares = (close + 1.5 * np.sqrt(inside) + 1) / (inside + 1) * (usual[1] / usual[0])
        ramp = (shares.T - _LOOSE) / (_TIGHT - _LOOSE)
        trust[judged] = np.minimum(trust[judged], ramp).clip(WHISPER / tops[judged, None])
    return trust.ravel()


def _ramp(value: float, zero: float, one: float) -> float:
    return min(max((value - zero) / (one - zero or 1), 0.0), 1.0)


@dataclass(frozen=True)
class Noise:
    """The residuals of the trusted rows, in units of the scale at which they were counted."""

    below: Floats

    @classmethod
    def of(cls, census: Floats, trust: Floats) -> "Noise":
        return cls(trust @ census @ _BELOW)

    def within(self, size: float) -> float:
        return interpolate(size, SIZES, self.below)

    def quantile(self, share: float) -> float:
        return interpolate(share * self.below[-1] * (1 - 1e-9), self.below, SIZES)

    def scale(self) -> float:
        return inlier_scale(SIZES, self.below, 1.0)

    def reach(self, scale: float, n_rows: float) -> float:
        """Widen the biweight where no outlier lies near, and narrow it where many cross the fit.

        Rows that are inside it by chance bias the fit by the cube of its reach.
        """
        inside = max(self.within(4 * scale), 1e-300)
        near_misses = (self.within(9 * scale) - inside) / inside + 0.5 / n_rows
        crossing = chance_density(SIZES, self.below, scale) / inside - 2 / n_rows
        widening = (_WIDE_REACH - STANDARD_REACH) * max(1 - near_misses / _NEAR_MISSES, 0)
        narrowing = (STANDARD_REACH - _NARROW_REACH) * _ramp(crossing, *_CROSSING)
        return float(STANDARD_REACH + widening - narrowing)
