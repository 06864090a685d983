"""The size and shape of the noise, read from a histogram of residuals by fitted value."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtri, ndtr, pdtrc

from quorumfit.contracts import Floats
from quorumfit.models.robust.cut import LOG_EDGES, cumulative, within
from quorumfit.numerics.histograms import rescaled, truncated_scales
from quorumfit.numerics.quantiles import median
from quorumfit.numerics.residual_sums import ramps
from quorumfit.numerics.scales import inlier_scale

#: A stratum of fitted values needs this many rows for its scale to have an error of a tenth.
_ROWS_A_STRATUM, _MOST_STRATA = 100, 10
#: A stratum's scale is this quantile of its sizes, over the normal's. Its logarithm has a variance
#: of about one over the number of rows.
_SHARE, _NORMAL_QUANTILE = 0.6, 0.8416
#: No stratum's scale is below this share of the typical one, or a stratum of ties would have none.
_LEAST_SCALE = 0.2
#: The variance is constant unless chance would give such differences this seldom.
_LEVEL = 1e-3
#: Prediction intervals come from the residuals' quantiles at these normal scores.
NORMAL_SCORES = np.linspace(-3.5, 3.5, 29)
_SIGNED_EDGES = np.concatenate([-np.exp(LOG_EDGES[:0:-1]), [0], np.exp(LOG_EDGES[1:])])


@dataclass(frozen=True)
class VarianceFunction:
    """The scale of the noise at some fitted values, and linear between them."""

    fitted: Floats
    scales: Floats

    @classmethod
    def constant(cls, scale: float) -> "VarianceFunction":
        return cls(np.zeros(1), np.array([scale]))

    @property
    def is_constant(self) -> bool:
        return len(self.scales) == 1

    def __call__(self, fitted: Floats) -> Floats:
        if self.is_constant:
            return np.full(len(fitted), self.scales[0])
        return ramps(
            np.ascontiguousarray(fitted), self.fitted.copy(), self.scales.copy(), self._growth
        )

    @cached_property
    def _growth(self) -> float:
        """Noise that grows with the fitted value goes on growing past the last stratum."""
        if self.scales[-1] < 1.5 * median(self.scales):
            return 0.0
        return float(self.scales[-1] / (self.fitted[-1] - self.fitted[0]))

    def times(self, factor: float) -> "VarianceFunction":
        return VarianceFunction(self.fitted, self.scales * factor)


def _trend(values: Floats, weights: Floats) -> float:
    """Return the sum of squares of centred values that a straight line by rank explains."""
    ranks = weights.cumsum() - weights / 2
    ranks -= weights @ ranks / weights.sum()
    return float((weights @ (ranks * values)) ** 2 / (weights @ ranks**2))


def strata_of(fitted: Floats, weights: Floats, n_rows: float) -> Floats:
    """Return the middles of strata that hold equal shares of some weighted fitted values."""
    count = int(min(max(n_rows // _ROWS_A_STRATUM, 1), _MOST_STRATA))
    order = fitted.argsort()
    below = weights[order].cumsum()
    at = np.searchsorted(below[:-1], (np.arange(count) + 0.5) / count * below[-1] * (1 - 1e-9))
    return np.array(sorted(set(fitted[order[at]].tolist())))


@dataclass(frozen=True)
class Residuals:
    """Counts of residuals by stratum, sign and size, each stratum in its own scale."""

    counts: Floats  # (n_strata, 2, N_BINS)
    strata: Floats
    scales: Floats

    @cached_property
    def sizes(self) -> Floats:
        """The histogram of all sizes."""
        return self.counts.sum(axis=(0, 1))

    @cached_property
    def n_rows(self) -> float:
        return float(self.sizes.sum())

    def below(self, limit: float) -> "Residuals":
        return Residuals(self.counts * within(limit), self.strata, self.scales)

    def variance(self, limit: float, is_trend: bool = False) -> VarianceFunction:
        """Estimate the variance function from the sizes within `limit` of its own scales.

        It is constant without evidence to the contrary.
        """
        ratios, n_rows = np.empty((2, len(self.counts)))
        truncated_scales(self.counts, _SHARE, _NORMAL_QUANTILE, float(limit), ratios, n_rows)
        known = n_rows >= min(_ROWS_A_STRATUM / 4, n_rows.max())
        scales, n_rows = (ratios * self.scales)[known], n_rows[known] + 1e-300
        logs = np.log(np.maximum(scales, _LEAST_SCALE * median(scales)))
        mean = n_rows @ logs / n_rows.sum()
        squares = n_rows @ (logs - mean) ** 2
        is_uneven = len(logs) > 1 and squares > chdtri(len(logs) - 1, _LEVEL)
        if not is_uneven or (is_trend and _trend(logs - mean, n_rows) < 0.3 * squares):
            return VarianceFunction.constant(float(np.exp(mean)))
        return VarianceFunction(self.strata[known], np.exp(logs))

    def in_scales(self, variance: VarianceFunction) -> "Residuals":
        """Restate the counts in other scales."""
        scales = variance(self.strata)
        return Residuals(rescaled(self.counts, scales / self.scales), self.strata, scales)

    def core_scale(self) -> float:
        """Return the normal scale of the sizes near zero, which outliers do not inflate."""
        return float(inlier_scale(np.exp(LOG_EDGES), cumulative(self.sizes), 1.0))

    def quantiles(self, shares: Floats) -> Floats:
        """Return signed quantiles of all strata together, in scales."""
        negative, positive = self.counts.sum(axis=0)
        below = cumulative(np.concatenate([negative[::-1], positive]))
        return np.interp(shares * below[-1], below, _SIGNED_EDGES)

    def quantiles_by_stratum(self) -> Floats:
        """Return each stratum's quantiles at `NORMAL_SCORES`, in the residuals' units.

        A stratum's own tail counts as far as it has rows there, and the rest is that of all.
        """
        shares = ndtr(NORMAL_SCORES)
        pooled, tails, rows = self.quantiles(shares), np.minimum(shares, 1 - shares), []
        for at, scale in enumerate(self.scales):
            own = Residuals(self.counts[at : at + 1], self.strata, self.scales)
            credit = own.n_rows * tails / (own.n_rows * tails + 5)
            rows.append(np.sort(scale * (pooled + credit * (own.quantiles(shares) - pooled))))
        return np.array(rows)

    def has_long_tail(self) -> bool:
        """Say whether more rows lie far out than normal noise would put there."""
        n_rows, far = max(self.n_rows, 1), np.exp(LOG_EDGES[:-1])
        beyond = self.sizes[::-1].cumsum()[::-1].round()[far >= 2.5]
        due = n_rows * 2 * ndtr(-far[far >= 2.5])
        return bool((pdtrc(np.maximum(beyond - 1, 0), due) < 1 / n_rows)[beyond > 0].any())
