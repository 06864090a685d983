"""Whether to trim a tail that leaves no gap.

An honest tail must count, or the fit would find the mode and not the mean. So the biweight's fit is
taken only where the tail is shown to be error. The limits below gave the fewest wrong fits on the
benchmarks' real tables, at 250 rows and whole, among those that catch textbook outliers.
"""

import numpy as np
from scipy.special import betainc, comb

from quorumfit.models.robust.cut import SIZES, Gap, cut, quantile, within
from quorumfit.models.robust.majority import Majority
from quorumfit.models.robust.residuals import Residuals, VarianceFunction
from quorumfit.numerics.quantiles import median

#: In scales: the core, the shoulder from there, and where a tail is counted.
_CORE, _SHOULDER, _TAIL, _FAR = 2.5, 4.5, 3.0, 12.0
_CORE_KURTOSIS = 2.62  # of the normal, within the core
#: The share of the rows that lie in each tail of a balanced one.
_BALANCED = 0.025
#: The plain fit has been pulled if the biweight's typical residual is below this share of its own.
_PULLED, _AS_TIGHT = 0.75, 0.9
#: A core of log-normal or gamma noise has a skewness above this if its tail is as wide as errors'.
_SKEWED = 0.45
#: A fall of the hazard rate that log-normal, gamma and Pareto tails do not show by chance.
_PAUSE = Gap(3, 0.8)


def should_trim(tight: Residuals, plain: Residuals, n_cut: float, majority: Majority) -> bool:
    """Compare the residuals of the biweight with those of the plain fit, which cut `n_cut` rows.

    Few rows cannot show the shape of a tail, so there the burden of proof turns round.
    """
    beyond = tight.sizes @ (within(_FAR) - within(_SHOULDER))
    if n_cut > 0.5:
        tight = tight.below(quantile(tight.sizes, 1 - n_cut / tight.n_rows))
    has_few_rows = majority.has_few_rows
    if not (
        _saves_enough(tight, plain, majority.n_free)
        if majority.n_rows < 5 * majority.n_free
        else tight.has_long_tail()
    ):
        return False
    unit = VarianceFunction.constant(median(tight.scales))
    ours, theirs = (quantile(one.in_scales(unit).sizes, 0.5) for one in (tight, plain))
    if (
        ours > _AS_TIGHT * theirs
        and tight.n_rows - plain.n_rows < 2  # No rows lie just past its cutoff.
        and not has_few_rows
        and has_normal_core(plain)
        and not plain.has_long_tail()
    ):
        return False  # The plain fit holds the rows that the biweight lost, at no cost.
    # An honest tail thins out quickly past the shoulder, and errors are spread widely.
    beyond = max(beyond, tight.sizes @ (1 - within(_SHOULDER)))
    spread = beyond / max(float(tight.sizes @ (within(_SHOULDER) - within(_CORE))), 1e-9)
    if (has_few_rows or spread > 0.3) and has_normal_core(tight):
        return True
    # A bad join, or a mirrored model, errs to both sides. Honest skew has one long side.
    lesser = (tight.counts.sum(axis=0) @ (1 - within(_TAIL))).min()
    if spread > 0.5 and lesser > _BALANCED * tight.n_rows + 0.1 * np.sqrt(tight.n_rows):
        return True
    if not (spread > 1.3 and ours < _PULLED * theirs):
        return False
    # Amounts can spread as widely to one side. But their core leans that way too, and their tail
    # thins without a pause.
    skewness, _, error = _core_shape(tight)
    has_hump = cut(tight.counts.sum(axis=0), _PAUSE, 1 - majority.max_outliers)[1]
    return has_few_rows or abs(skewness) < _SKEWED + error or has_hump


def _saves_enough(tight: Residuals, plain: Residuals, n_free: float) -> bool:
    """Say whether trimming lowers the sum of squares by more than the best choice of rows would.

    This is the F test for outliers, with Bonferroni's allowance for all sets of as many rows.
    """
    core = tight.below(_CORE)
    n_rows, n_out = round(plain.n_rows), round(plain.n_rows - core.n_rows)
    if n_out < 1 or (spare := n_rows - n_out - n_free) < 1:
        return False
    kept, whole = (one.scales**2 @ one.counts.sum(axis=1) @ SIZES**2 for one in (core, plain))
    chance = comb(n_rows, n_out) * betainc(spare / 2, n_out / 2, min(kept / whole, 1))
    return bool(chance < (0.3 if n_rows >= 3 * n_free else 0.01))


def has_normal_core(residuals: Residuals) -> bool:
    """Say whether small residuals are normal and of one variance, as far as their number tells."""
    if np.ptp(residuals.scales) > 0:
        return False
    skewness, kurtosis, error = _core_shape(residuals)
    return abs(skewness) < 0.04 + 3 * error and kurtosis < _CORE_KURTOSIS + 0.13 + 7 * error


def _core_shape(residuals: Residuals) -> tuple[float, float, float]:
    """Return the skewness and kurtosis of the core, and one over the root of its rows."""
    counts = (residuals.counts.sum(axis=0) * within(_CORE)).ravel()
    values = np.append(-SIZES, SIZES)
    if (n_rows := float(counts.sum())) < 1:
        return np.inf, np.inf, 0.0
    offsets = values - counts @ values / n_rows
    squares = offsets * offsets
    second, third, fourth = (
        float(counts @ (squares * one)) / n_rows for one in (1, offsets, squares)
    )
    return third / (second**1.5 + 1e-300), fourth / (second**2 + 1e-300), n_rows**-0.5
