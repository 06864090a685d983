"""The cutoffs that decide which rows are fitted and which are flagged."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special.cython_special import chdtr, fdtri, ndtri

from quorumfit.contracts import Floats
from quorumfit.models.cloud.metric import ORTHOGONAL, SCORE, Metric, Ruler
from quorumfit.models.frame import Chunk
from quorumfit.numerics.standardize import LARGEST

#: The rows of `Gate.limits`. Rows between the last two show how crowded the border is.
KEEP, FLAG, RIM = range(3)
#: The shares of Gaussian rows that a cutoff may leave out.
LEAST_TAIL, MOST_TAIL = 5e-4, 0.025
#: Stands for no cutoff.
_OPEN = 1e150
#: The leverage of a row so far out that the frame clipped its cells. No gate lets it through.
CLIPPED = LARGEST * LARGEST


@dataclass(frozen=True)
class Gate:
    """A ruler, and the limits of its three squared distances."""

    ruler: Ruler
    limits: Floats  # (3 levels, 3 distances)

    def scores(self, chunk: Chunk) -> Floats:
        """Return each row's largest distance as a multiple of its cutoff: above one is flagged."""
        with np.errstate(over="ignore"):
            ratios = self.ruler.distances(chunk) / self.limits[FLAG, :, None]
        return np.sqrt(np.maximum(ratios.max(axis=0), CLIPPED * (chunk.leverage >= CLIPPED)))


@dataclass(frozen=True)
class Calibration:
    """What the cutoffs depend on, apart from the metric."""

    n_rows: float  # behind the metric
    tail: float = MOST_TAIL  # the share of Gaussian rows to leave out of the next fit
    # The coefficients of variation of the kept rows' score and orthogonal distances to the power
    # 2/3, which is nearly normal. They widen the cutoffs for data that is not Gaussian.
    dispersions: Floats = field(default_factory=lambda: np.zeros(2))
    slack: float = 1.0  # multiplies every limit

    @property
    def flag_tail(self) -> float:
        """Small data cannot tell rare from wrong, so it may have half a false flag."""
        return min(max(0.5 / self.n_rows, LEAST_TAIL), MOST_TAIL)

    @property
    def keep_tail(self) -> float:
        return max(self.tail, self.flag_tail)

    def gate(self, metric: Metric, max_outliers: float) -> Gate:
        """Set the cutoffs."""
        if max_outliers == 0:
            return Gate(metric.ruler(), np.full((3, 3), _OPEN))
        flag = keep = self._limits(metric, min(self.flag_tail, max_outliers))
        if self.tail > self.flag_tail:
            keep = self._limits(metric, min(self.tail, max_outliers))
        rim = 2 * flag[SCORE] - metric.dof, 2 * flag[ORTHOGONAL] - metric.residual, _OPEN
        limits = np.array([keep, flag, rim]) * self.slack
        return Gate(metric.ruler(), np.minimum(limits, _OPEN))

    def _limits(self, metric: Metric, tail: float) -> tuple[float, float, float]:
        tail = max(tail, 1e-12) / (2 if metric.n_left else 1)
        score = self._score_limit(metric, tail)
        return score, self._orthogonal_limit(metric, tail, score) if metric.n_left else _OPEN, _OPEN

    def _score_limit(self, metric: Metric, tail: float) -> float:
        """Use Hotelling's distribution for a row that had no part in the estimate."""
        n_rows, dof = max(self.n_rows, 2), max(metric.dof, 1)
        spare = max(n_rows - dof, 2)
        gaussian = dof * max((n_rows - 1 / n_rows) / spare, 1) * _f_quantile(dof, spare, tail)
        return max(gaussian, metric.dof * _observed(self.dispersions.item(SCORE), tail))

    def _orthogonal_limit(self, metric: Metric, tail: float, score_limit: float) -> float:
        """Match three moments of a weighted sum of chi-squares, as Pearson (1959) does."""
        n_rows = max(self.n_rows, 2)
        spare = max(n_rows - metric.dof - 1, 1)
        ratio = _f_quantile(metric.skew_dof, spare * metric.residual_dof + 1, tail)
        gaussian = 1 + (ratio - 1) * (metric.skew_dof / metric.residual_dof) ** 0.5
        # The components bend towards the rows that made them, and so away from any other row.
        unseen = (n_rows - 1) / spare * (1 + (1 + score_limit / 2) / n_rows)
        widest = max(gaussian, _observed(self.dispersions.item(ORTHOGONAL), tail))
        return metric.residual * unseen * widest + metric.leeway


def _f_quantile(dof: float, spare: float, tail: float) -> float:
    return fdtri(float(dof), float(min(spare, 1e9)), 1 - tail)


def _observed(dispersion: float, tail: float) -> float:
    """Return a quantile, over the mean, of a variable whose cube root is normal."""
    return (1 - ndtri(tail) * dispersion) ** 3 / (1 + 3 * dispersion**2)


def consistency(dof: float, limit: float) -> float:
    """Return the factor that undoes the cutting of a Gaussian at this squared distance."""
    dof = max(float(dof), 1.0)
    limit = max(float(limit), dof)
    return chdtr(dof, limit) / chdtr(dof + 2, limit)
