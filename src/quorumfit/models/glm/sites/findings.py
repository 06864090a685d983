"""Puts into words how sites differ: each rejected one, and the honest ones among themselves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Floats, SiteTallies, Tally
from quorumfit.models.glm.descent import Descent
from quorumfit.models.glm.findings import OTHER_COEFFICIENTS, mostly_outliers, shift_in_words
from quorumfit.models.glm.fit import GlmFit
from quorumfit.models.glm.tweedie import Tweedie
from quorumfit.models.robust.homogeneity import FALSE_ALARM
from quorumfit.models.robust.shrinkage import Population
from quorumfit.models.tally import SUMMED_TOGETHER, site_counts

#: Sites differ enough to mention once that makes the variance of a mean this many times as large,
#: and they differ by this many scales of the noise, which is 1% of its variance.
_DESIGN_EFFECT, _NOTICEABLE = 2.0, 0.1


def absurd_levels(descent: Descent, fit: GlmFit) -> dict[int, str]:
    """Say of each site that was rejected for its level how far out that lies."""
    reasons, effects = {}, fit.site_effects
    for site in np.flatnonzero(descent.sites.absurd & ~descent.sites.kept).tolist():
        offset = effects[np.abs(effects[:, site]).argmax(), site]
        reasons[site] = f"{shift_in_words(fit, offset)}, far beyond any other site's level"
    return reasons


def site_tallies(descent: Descent, tallies: Mapping[int, Tally], fit: GlmFit) -> SiteTallies:
    """Count each bundled site's rows, and give the reason for each one that was rejected."""
    sites, unit = descent.sites, fit.predictors[0].unit
    counts = site_counts(edges := sites.edges.tolist(), tallies)
    reasons = dict.fromkeys(
        np.flatnonzero(~sites.of_shards(descent.kept)).tolist(), SUMMED_TOGETHER
    )
    moments = sites.gathered(descent.targets[0], "moments")
    for site in np.flatnonzero(~sites.kept).tolist():
        is_simple = moments is not None and len(fit.predictors) == 1
        reasons[site] = _how(moments[site, 0], fit, unit) if is_simple else OTHER_COEFFICIENTS
    for site in np.flatnonzero(2 * counts[:, 2] > counts[:, 0]).tolist():
        reasons[site] = mostly_outliers(counts[site, 2], counts[site, 0])
    return SiteTallies(edges, counts, reasons | absurd_levels(descent, fit))


def _how(moments: Floats, fit: GlmFit, unit: float) -> str:
    """Name a shift or a change of steepness, if either explains most of a site's misfit."""
    n, (fitted, residual) = max(moments[0, 0], 1e-300), moments[0, -2:]
    spread, product = moments[-2, -2:] - fitted * moments[0, -2:] / n
    by_shift, by_slope = residual**2 / n, product**2 / max(spread, 1e-9 * moments[-2, -2] + 1e-99)
    if max(by_shift, by_slope) < chdtri(1, FALSE_ALARM):
        return OTHER_COEFFICIENTS
    if by_shift > by_slope:
        is_ratio = isinstance(fit.estimates[0].family, Tweedie)
        return shift_in_words(
            fit, np.log1p(max(residual / n, -0.999)) if is_ratio else residual / n * unit
        )
    return f"its slopes are {1 + by_slope / product:.2f} times the others'"


def variety(descent: Descent, fit: GlmFit) -> list[str]:
    """Say by how much the kept sites' levels differ, if that matters and the fit ignores it."""
    target, sites = descent.targets[0], descent.sites
    moments: Any = sites.gathered(target, "moments")
    n_rows, kept = target.each(lambda sums: sums.weight), descent.kept
    if moments is not None:
        kept, n_rows = sites.kept & sites.of_shards(kept), sites.gathered(target, "weights")[:, 2]
        precisions, scores = moments[:, 0, 0, 0], moments[:, 0, 0, -1]
    elif len(sites.kept) != len(kept):
        return []
    elif target.estimate.is_numeric:
        precisions = target.each(lambda sums: sums.calibration[0, 0])
        scores = target.each(lambda sums: sums.calibration[0, 2])
    else:
        precisions, scores = target.quadratics.informations[:, 0, 0], target.quadratics.scores[:, 0]
    kept = kept & (precisions > 0)
    if np.count_nonzero(kept) < 3 or fit.scale == 0:
        return []
    levels, precisions = scores[kept] / precisions[kept], precisions[kept]
    variance = Population.of(levels, precisions).variance
    per_row = precisions.sum() / n_rows[kept].sum()
    offsets = levels - np.average(levels, weights=precisions)
    is_certain = precisions @ offsets**2 > chdtri(len(levels) - 1, FALSE_ALARM)
    effect = 1 + variance * (precisions @ precisions) / precisions.sum()
    if not (is_certain and effect > _DESIGN_EFFECT and variance * per_row > _NOTICEABLE**2):
        return []
    size = f"{np.sqrt(variance) * fit.predictors[0].unit:.3g}{target.estimate.family.unit_words}"
    return [
        f"The shards differ in level by about {size} (a standard deviation), beyond what the "
        "features explain. Standard errors hold only with clustered=True, and site_effects=True "
        "gives each shard a level of its own."
    ]
