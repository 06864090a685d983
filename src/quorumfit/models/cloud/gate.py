"""The cutoffs that decide which rows are fitted and which are flagged."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import chdtr, chdtri, fdtri, ndtri

from quorumfit.contracts import Floats
from quorumfit.models.cloud.metric import ORTHOGONAL, SCORE, SUSPECT, Metric, Ruler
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

    def gate(self, metric: Metric, max_outliers: float, suspects: Floats | None = None) -> Gate:
        """Set the cutoffs. `suspects` come from `watched`."""
        tails = np.minimum([max(self.tail, self.flag_tail), self.flag_tail], max_outliers)
        limits = np.full((3, 3), _OPEN)
        if max_outliers == 0:
            return Gate(metric.ruler(), limits)
        tails = np.maximum(tails, 1e-12) / (2 if metric.n_left else 1)
        limits[:RIM, SCORE] = self._score_limits(metric, tails)
        limits[RIM, SCORE] = 2 * limits[FLAG, SCORE] - metric.dof
        if metric.n_left:
            limits[:RIM, ORTHOGONAL] = self._orthogonal_limits(metric, tails, limits[:RIM, SCORE])
            limits[RIM, ORTHOGONAL] = 2 * limits[FLAG, ORTHOGONAL] - metric.residual
        if suspects is not None:
            limits[:, SUSPECT] = chdtri(suspects.shape[1], LEAST_TAIL / 10)
            shortest = limits[KEEP, SUSPECT] / (suspects[:, 0] @ suspects[:, 0])
            if shortest >= limits[FLAG, ORTHOGONAL]:  # The orthogonal distance sees such rows.
                suspects = None
        return Gate(metric.ruler(suspects), np.minimum(limits * self.slack, _OPEN))

    def _score_limits(self, metric: Metric, tails: Floats) -> Floats:
        """Use Hotelling's distribution for a row that had no part in the estimate."""
        n_rows, dof = max(self.n_rows, 2), max(metric.dof, 1)
        spare = min(max(n_rows - dof, 2), 1e9)
        gaussian = dof * max((n_rows - 1 / n_rows) / max(n_rows - dof, 2), 1)
        gaussian = gaussian * fdtri(dof, spare, 1 - tails)
        return np.maximum(gaussian, metric.dof * _observed(self.dispersions[SCORE], tails))

    def _orthogonal_limits(self, metric: Metric, tails: Floats, score_limits: Floats) -> Floats:
        """Match three moments of a weighted sum of chi-squares, as Pearson (1959) does."""
        n_rows = max(self.n_rows, 2)
        spare = max(n_rows - metric.dof - 1, 1)
        ratios = fdtri(metric.skew_dof, min(spare * metric.residual_dof + 1, 1e9), 1 - tails)
        gaussian = 1 + (ratios - 1) * np.sqrt(metric.skew_dof / metric.residual_dof)
        # The components bend towards the rows that made them, and so away from any other row.
        unseen = (n_rows - 1) / spare * (1 + (1 + score_limits / 2) / n_rows)
        widest = np.maximum(gaussian, _observed(self.dispersions[ORTHOGONAL], tails))
        return metric.residual * unseen * widest + metric.leeway


def _observed(dispersion: float, tails: Floats) -> Floats:
    """Return quantiles, over the mean, of a variable whose cube root is normal."""
    return (1 - ndtri(tails) * dispersion) ** 3 / (1 + 3 * dispersion**2)


def consistency(dof: float, limit: float) -> float:
    """Return the factor that undoes the cutting of a Gaussian at this squared distance."""
    dof = max(dof, 1)
    limit = max(limit, dof)
    return float(chdtr(dof, limit) / chdtr(dof + 2, limit))


def watched(metric: Metric, suspects: Floats, n_rows: float) -> Floats | None:
    """Return the parts of suspect directions that lie off the components, over their widest spread.

    Among thousands of columns a tight cluster can be nearer to the components than a clean row
    is, and yet far enough along one direction to displace one of them. No clean direction off the
    components varies more than the last component does, or than chance made it seem to in the
    `n_rows` rows in which it was found.
    """
    off = suspects - metric.axes @ (metric.axes.T @ suspects)
    directions, lengths, _ = np.linalg.svd(off, full_matrices=False)
    count = min(int((lengths > 1e-6 * lengths[0]).sum()), len(metric.variances) + 1, metric.n_left)
    if count == 0 or lengths[0] <= 1e-6 * np.abs(suspects).max():
        return None
    by_chance = metric.noise * (1 + np.sqrt(len(off) / n_rows)) ** 2
    return directions[:, :count] / np.sqrt(max(metric.variances.min(), by_chance))
