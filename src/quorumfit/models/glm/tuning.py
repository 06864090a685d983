"""Updates the weighting of residuals from their pooled histogram."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from quorumfit.contracts import Floats
from quorumfit.models.glm.weighting import ResidualWeighting, biweight
from quorumfit.models.robust.cut import RESIDUALS, SIZES, cut, normal_cutoff, quantile, within
from quorumfit.models.robust.majority import Majority
from quorumfit.models.robust.residuals import Residuals, VarianceFunction
from quorumfit.models.robust.trimming import has_normal_core
from quorumfit.numerics.histograms import count_residuals
from quorumfit.numerics.quantiles import median

#: The biweight's tuning constant that is 95% efficient at the normal.
STANDARD_TUNING = 4.685
#: The share of rows from 3 to 12 scales out, and the tuning constant for it: 99% efficient where
#: there is none beyond the normal's, and 81% where outliers run through the inliers.
_NEAR_MISSES, _TUNINGS = (0.004, 0.02, 0.05), (7.0, STANDARD_TUNING, 3.2)
#: With few rows, the first cutoff is at least this many scales.
_CLEAR_FOR_FEW = 25.0
#: Amid even, normal noise, a stratum of this many times the others' scale is full of far errors.
_LEAP = 2.0
#: No honest tail of counts was seen to leave this share of the positive ones past a gap.
_MANY_ERRORS = 0.1
#: Beyond a family's own variance, no stratum's scale differs from the typical one by more than this
#: factor. Without a bound, errors fill the stratum where they lie nearest, and spread from there.
_MOST_UNEVEN = 1.4


@dataclass(frozen=True)
class Tuner:
    """`s_scale` is the S-estimate's scale, where that was found on all the rows."""

    majority: Majority
    s_scale: float | None
    is_classical: bool
    has_own_variance: bool  # the family says how the variance grows with the mean

    def updated(
        self, old: ResidualWeighting, table: Floats, resolution: float
    ) -> ResidualWeighting:
        """Return the weighting that suits a histogram."""
        everyone, free = old.residuals(table.sum(axis=0)), old.residuals(table[0])
        if not self.majority.lost or everyone.n_rows == 0:
            return replace(old, resolution=resolution)
        free = free if free.below(old.cutoff).n_rows >= 2 else everyone
        is_plain = old.tuning == np.inf
        variance, tuning = self._plain(free, old) if is_plain else self._trimmed(free, old)
        least = max(resolution, old.ties.least_scale)
        variance = VarianceFunction(variance.fitted, np.maximum(variance.scales, least))
        restated = everyone.in_scales(variance)
        sizes = restated.sizes
        keep = 1 - self.majority.max_outliers
        cutoff = min(normal_cutoff(self.majority.n_rows), tuning)
        if is_plain:
            own = (restated if len(table) == 1 else free.in_scales(variance)).counts.sum(axis=0)
            own_keep = max(1 - (1 - keep) * sizes.sum() / own.sum(), 0.25)
            limit, has_collapsed = cut(own, RESIDUALS, own_keep)
            if len(table) == 1 and not self.majority.has_few_rows and has_normal_core(restated):
                if not restated.has_long_tail():
                    # In normal noise, a new row is an outlier long before it leaves a gap.
                    rare = -float(ndtri(0.5 / self.majority.n_rows**2))
                    limit = min(limit, max(rare, quantile(sizes, 1.0)))
                elif not has_collapsed and old.has_collapsed:
                    limit, has_collapsed = old.cutoff, True  # What lay past a gap is still error.
            elif self.has_own_variance and old.has_collapsed and not has_collapsed:
                # Errors at many means blur their gap, which one round can therefore miss.
                has_collapsed = free.below(old.cutoff).n_rows < (1 - _MANY_ERRORS) * free.n_rows
                limit = old.cutoff if has_collapsed else limit
            cutoff, old = max(cutoff, limit), replace(old, has_collapsed=has_collapsed)
        cutoff = max(cutoff, 1.11 * quantile(sizes, keep))
        return replace(
            old, variance=variance, cutoff=cutoff, tuning=max(tuning, cutoff), resolution=resolution
        )

    def first_plain(
        self, trimmed: ResidualWeighting, residuals: Floats, shares: Floats, n_rows: int
    ) -> ResidualWeighting:
        """Return the cut for a start, from the sizes of its residuals among a sample's rows."""
        table, scales = np.zeros(trimmed.table_shape), trimmed.variance(residuals)
        weights, step = shares * min(n_rows, len(residuals)), trimmed.ties.blur
        count_residuals(residuals, scales, weights, residuals, np.empty(0), step, table[0])
        plain = self.updated(replace(trimmed, tuning=np.inf), table, trimmed.resolution)
        if self.majority.has_few_rows:
            # A start hugs a few rows so closely that the others seem to lie past a gap.
            return replace(plain, cutoff=max(plain.cutoff, _CLEAR_FOR_FEW))
        return plain

    def _plain(self, free: Residuals, old: ResidualWeighting) -> tuple[VarianceFunction, float]:
        variance = free.variance(old.cutoff)
        if self.has_own_variance:
            typical = median(variance.scales)
            scales = variance.scales.clip(typical / _MOST_UNEVEN, typical * _MOST_UNEVEN)
            variance = VarianceFunction(variance.fitted, scales)
        return variance, np.inf

    def _trimmed(self, free: Residuals, old: ResidualWeighting) -> tuple[VarianceFunction, float]:
        majority = self.majority
        if self.is_classical or majority.has_few_rows:
            scale = self.s_scale
            if scale is None:
                scale = old.variance.scales[0] * majority.s_scale(SIZES, free.sizes / free.n_rows)
            return VarianceFunction.constant(scale), STANDARD_TUNING
        variance = free.variance(STANDARD_TUNING, is_trend=True)
        ordered = np.sort(variance.scales)
        if len(ordered) > 2 and _LEAP * ordered[0] > ordered[-2] < ordered[-1] / _LEAP:
            flat = VarianceFunction.constant(median(ordered))
            variance = flat if has_normal_core(free.in_scales(flat)) else variance
        shrinkage = max(1 - majority.n_free / majority.n_rows, 0.25)
        variance = variance.times(free.in_scales(variance).core_scale() / np.sqrt(shrinkage))
        sizes = free.in_scales(variance).sizes
        near_misses = sizes @ (within(12) - within(3)) / free.n_rows
        return variance, float(np.interp(near_misses, _NEAR_MISSES, _TUNINGS))


def rows_cut(old: ResidualWeighting, new: ResidualWeighting, table: Floats) -> float:
    """Count the rows that counted in full, and that lie past a gap under the new weighting."""
    if not new.has_collapsed or new.tuning < np.inf:
        return 0.0
    counted = old.residuals(table.sum(axis=0)).below(old.cutoff)
    return counted.n_rows - counted.in_scales(new.variance).below(new.cutoff).n_rows


def rows_moved(old: ResidualWeighting, new: ResidualWeighting, table: Floats) -> float:
    """Return by how many rows' worth two weightings differ, on a histogram made under the old."""
    strata = old.strata
    assert strata is not None
    sizes = np.outer(old.variance(strata), SIZES)

    def weights(weighting: ResidualWeighting) -> Floats:
        scaled = sizes / weighting.variance(strata)[:, None]
        if weighting.tuning == np.inf:
            return (0.5 + 10 * np.log(weighting.cutoff / scaled)).clip(0, 1)
        return biweight(scaled / weighting.tuning)

    return float(
        np.vdot(
            table.sum(axis=(0, 2)),
            np.square(weights(new) - weights(old)) * np.minimum(SIZES, old.tuning) ** 2,
        )
    )
