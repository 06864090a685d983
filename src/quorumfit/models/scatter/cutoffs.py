"""Where honest distances and cells end: at the classical cutoffs, or where their tail collapses."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Flags, Floats
from quorumfit.models.robust.cut import DISTANCES, LOG_EDGES, SIZES, Gap, cumulative, cut, quantile
from quorumfit.models.robust.spread import cell_limit
from quorumfit.models.scatter.metric import NormalLaw

#: The shares of normal rows that lie outside the core, as in the reweighted MCD, and past a flag.
CORE_TAIL, _FLAG_TAIL = 0.025, 5e-4
#: Stands for no cutoff.
OPEN = 1e150
#: Real tables hold several populations, so to set aside more than a few rows takes a gap of a
#: factor of 2.7. Narrower gaps flag a fifth or more of some of the benchmarks' unspoiled tables.
_GAP, _RARE_GAP, _RARE = Gap(10, 0.1), Gap(4, 0.2), 0.12
#: Distances in many dimensions, which need this power, crowd together: so do damaged images'.
_CONCENTRATED, _CONCENTRATED_GAP = 1.3, Gap(6, 0.1)
#: The logarithm of the median over the 15% point, for a normal row's distance in four dimensions.
_WIDTH = 0.45
#: Beyond chance, a normal core may have this much skewness a dimension, so much in one column, and
#: this error in the distribution function of its distances. Half the first lets far clusters into
#: nearly normal data. With twice the others, log-normal columns and t tails are trimmed.
_SKEW, _COLUMN_SKEW, _MISFIT = 0.07, 0.4, 0.015
#: Rows that crowd a cutoff may add this much to a variance before the fit draws back from them.
_DRAG = 0.05
#: The squared distance by which the medians move when 30% of the rows lie to one side.
_LEAN = 0.3
#: Where the distances are compared with the normal's: within the core, then from its edge outwards.
_SHARES = np.append([0.1, 0.25, 0.5, 0.75, 0.9], 1 - np.geomspace(CORE_TAIL, _FLAG_TAIL, 6))
_MEDIAN, _EDGE = 2, 5
#: Leaving out fewer rows than this adds under a fifth to the error. Fewer cells may be chance.
_MANY_ROWS, _MANY_CELLS = 0.3, 0.005


class Tail(NamedTuple):
    """The histogram of a squared distance d², in the sizes (d² / unit) ** (power / 2).

    Distances in many dimensions hardly differ. The power spreads them over the bins, and so makes
    a gap count by the width of the core.
    """

    counts: Floats
    unit: float
    power: float

    def shares_below(self, cutoffs: Floats) -> Floats:
        logs = np.log(np.maximum(cutoffs / self.unit, 1e-300)) * self.power / 2
        return np.interp(logs, LOG_EDGES, cumulative(self.counts)) / self.counts.sum()

    def quantile(self, share: Floats | float) -> float:
        return self.unit * quantile(self.counts, float(share)) ** (2 / self.power)

    def cut(self, gap: Gap, keep: float) -> float:
        return self.unit * cut(self.counts, gap, keep)[0] ** (2 / self.power)

    def end(self, keep: float) -> float:
        """Return the largest honest distance, with at least the share `keep` within it."""
        gap = _GAP if self.power < _CONCENTRATED else _CONCENTRATED_GAP
        return min(self.cut(gap, keep), self.cut(_RARE_GAP, max(keep, 1 - _RARE)))


def binned_sizes(ratios: Floats, powers: Floats | float) -> Floats:
    """Return what a `Tail` counts, for squared distances over their unit."""
    return np.exp((np.log(ratios + 1e-300) * (powers / 2)).clip(-20, 20))


def power_for(lower: float, median: float) -> float:
    """Return the power for squared distances that have these 15% and 50% points."""
    return max(2 * _WIDTH / max(np.log(median / lower), 1e-3), 1.0)


def flag_tail(n_rows: float, max_outliers: float) -> float:
    """Small data cannot tell rare from wrong, so it may have half a false flag."""
    return min(max(0.5 / n_rows, _FLAG_TAIL), CORE_TAIL, max_outliers)


def classical(law: NormalLaw, n_rows: float, tail: float) -> Floats:
    """Return the cutoffs that leave out this share of normal rows."""
    if tail == 0:
        return np.full(len(law.means), OPEN)
    return law.cutoffs(n_rows, np.array([max(tail, 1e-12) / len(law.means)]))[:, 0].clip(max=OPEN)


class Core:
    """How the rows within the classical cutoffs, the `share` of all, compare with normal ones.

    `skew` is the covariance of their squared distance with their columns, and `lean` the offset of
    their mean from the medians of all rows, each as a squared distance. `peak` is the largest of
    those covariances, over its column's deviation.
    """

    def __init__(
        self,
        tails: list[Tail],
        law: NormalLaw,
        share: float,
        n_rows: float,
        skew: float,
        lean: float,
        peak: float,
    ) -> None:
        self._share, self._n_rows, self._dof = share, n_rows, float(law.dofs[: len(tails)].sum())
        # This is the skewness of Móri, Rohatgi and Székely (1993), less what chance gives.
        self._skewness = max(skew - 2 * (self._dof + 2) * chdtri(self._dof, 0.005) / n_rows, 0)
        self._peak = peak - 3.5 * np.sqrt(2 * (self._dof + 2) / n_rows)
        self._leans = lean > _LEAN + 3 * self._dof / n_rows
        points, errors = law.cutoffs(np.inf, 1 - _SHARES)[: len(tails)], []
        for tail, own in zip(tails, points, strict=True):
            for _ in range(2):  # The scale is the slowest part of a fit to settle.
                held = tail.shares_below(own[_EDGE]) / _SHARES[_EDGE]
                own = own * (tail.quantile(held / 2) / own[_MEDIAN])
            found = tail.shares_below(own)
            errors.append(found * _SHARES[_EDGE] / max(found[_EDGE], 1e-9) - _SHARES)
        self._errors = np.array(errors)
        # The rows just outside the core, beyond the normal's and chance, and the variance they add.
        due = _SHARES[_EDGE:] - _SHARES[_EDGE]
        self._crowd = self._errors[:, _EDGE:] - 3 * np.sqrt(due / n_rows)
        self._drag = (
            self._crowd
            * ((points.T - law.means[: len(tails)]) * law.shares[: len(tails)]).T[:, _EDGE:]
        )

    def is_normal(self) -> bool:
        """Say whether most rows are symmetric, with a tail that is no longer than the normal's."""
        misfit = (self._errors * np.sign(0.5 - _SHARES))[:, :_EDGE].max()
        # Many rows to one side, with no empty space before them, are a population of their own.
        runs_on = self._share < 0.7 and self._leans and self._crowd[:, -1].max() > 0.005
        is_skewed = self._skewness > _SKEW * self._dof or self._peak > _COLUMN_SKEW
        return not (
            is_skewed or runs_on or self._share < 0.45 or misfit > _MISFIT + 0.8 / self._n_rows**0.5
        )

    def tail_to_trim(self) -> float:
        """Return the share of normal rows to leave out of a fit: none, unless a cutoff is crowded.

        Outliers just within it would drag it outwards, step by step. A little skew crowds it too.
        """
        is_safe = (self._drag <= _DRAG + 2 * min(self._skewness, 0.1)).all(axis=0)
        return 0.0 if is_safe.all() else float(1 - _SHARES[_EDGE + max(is_safe.argmin() - 1, 0)])


def are_scattered(far: Floats, n_rows: float) -> bool:
    """Say whether far cells strike one at a time. `far` is their share in each column, then in any.

    The rest of such a row is sound. That of an outlying row, whose far cells come together or all
    in one column, is not.
    """
    columns, rows = far[:-1], far[-1]
    if rows < max(_MANY_ROWS, 20 / n_rows) or columns.mean() < _MANY_CELLS:
        return False
    return bool(rows > max(1.5 * columns.max(), 1 - np.prod(1 - columns) ** 0.8))


def cell_cutoffs(
    counts: Floats, n_rows: float, max_outliers: float, are_suspect: Flags
) -> tuple[Floats, bool]:
    """Return each column's limit, from histograms in which a far cell's size is over 1.

    In a column that is known to hold wrong cells a narrow gap will do. Also say whether most far
    cells lie within the limits, and so are an honest tail.
    """
    limits = np.array([cell_limit(one, n_rows, max_outliers) for one in counts]).clip(1)
    for column in np.flatnonzero(are_suspect):
        narrow, _ = cut(counts[column], DISTANCES, 1 - max_outliers)
        limits[column] = min(limits[column], max(narrow, 1))
    sizes = counts.sum(axis=1)
    n_wrong = sizes[limits[:, None] < SIZES].sum()
    return limits, bool(2 * n_wrong < sizes[:, SIZES > 1].sum())
