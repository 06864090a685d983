"""Which shards a fit keeps, judged by their sums after their rows have been judged.

Most faults shift or stretch a shard's targets, and a test of just that is the more powerful. So
shards are compared in two views: along the fit, and in all its parameters.
"""

from typing import Any

import numpy as np

from quorumfit.contracts import Flags
from quorumfit.models.glm.label_noise import slope_signs
from quorumfit.models.glm.target import Sizes, Target
from quorumfit.models.robust.quadratics import Quadratics
from quorumfit.models.robust.views import CLEAR, View, agreeing
from quorumfit.numerics.quantiles import weighted_median

#: The offsets that matter in the two views, in noise scales and in log odds. With these, about 1%
#: of the benchmarks' honest real sites are rejected.
_MATERIAL_RESIDUALS, _MATERIAL_LABELS = (1.0, 2.0), (1.5, 3.0)
#: Where features have long tails, a few labels decide a shard's score, and chance is that wide.
_CLEAR_WITH_TAILS = 12.0
#: A shard is credited with up to this many times the typical variance, and no less than typical.
_NOISIEST = 2.0
#: A target is stuck, or shrunk, if so many rows have under this share of the typical scatter. A
#: target in hundredths of its unit has less.
_STUCK_ROWS, _STUCK = 10, 1 / 30
#: The log likelihood ratio from which a shard's slopes are taken for the usual ones, reversed.
_REVERSED = 4.0


def judge_residuals(target: Target, sizes: Sizes, heard: Flags, before: Flags) -> Flags:
    """Return the shards of a regression that stay."""
    sums = np.zeros((len(heard), 3, 3))
    sums[list(target.sums)] = [one.calibration for one in target.sums.values()]
    along, whole = Quadratics.of(sums[:, :2, :2].copy(), sums[:, 2, :2].copy()), target.quadratics
    expected = target.each(lambda s: s.variances / s.weight if s.variances else 1.0)
    # The noisiest rows tend to have the most leverage, so chance goes by their variance.
    loudest = target.each(lambda s: s.fourth_powers / s.variances if s.variances else 1.0)
    expected, loudest = (np.where(one > 0, one, 1.0) for one in (expected, loudest))
    counts = target.each(lambda s: s.weight)
    parts: tuple[Any, ...] = (
        (along, sums[:, 2, 2], counts, 1.0, 1.0),
        (whole, target.each(lambda s: s.squares), whole.informations[:, 0, 0], expected, loudest),
    )
    views, is_stuck = [], np.zeros(len(heard), dtype=bool)
    for (model, squares, n, usual, most), material in zip(parts, _MATERIAL_RESIDUALS, strict=True):
        left = np.maximum(squares - model.statistics(model.steps), 0)
        spare = (1 - model.ranks / np.maximum(sizes.n_rows, 1)).clip(0.2)
        observed = left / np.maximum(n * spare, 1e-300)
        typical = float(weighted_median(observed / usual, sizes.credited * (n > 0) + 1e-300))
        if model is along:
            is_stuck = (observed < _STUCK**2 * typical) & (n >= _STUCK_ROWS) & (squares > n / 4)
        # A noisy site pulls harder by chance, and is not for that reason wrong.
        least = most * max(typical, 0.5)
        views.append(View([model], n * usual, observed.clip(least, _NOISIEST * least), material))
    weighting: Any = target.estimate.weighting
    sound = 2 * target.each(lambda sums: weighting.n_fitting(sums.table)) > sizes.n_rows
    seeks_bloc = sizes.fraction == 1 and not target.has_long_tails
    kept = agreeing(views, sizes.credited * heard, sound & ~is_stuck, before, seeks_bloc)
    return kept & ~is_stuck


def judge_labels(targets: list[Target], sizes: Sizes, heard: Flags, before: Flags) -> Flags:
    """Return the shards of a classifier that stay."""
    whole = [target.quadratics for target in targets]
    along = [one.quadratics.along_the_fit(one.estimate.parameters) for one in targets]
    traces = np.sum([np.einsum("kii->k", one.informations[:, :-1, :-1]) for one in along], axis=0)
    pairs = zip((along, whole), _MATERIAL_LABELS, strict=True)
    views = [View(models, traces, np.ones(len(heard)), material) for models, material in pairs]
    sound, is_reversed = _follow_the_fit(targets, len(heard))
    has_long_tails = targets[0].has_long_tails
    seeks_bloc = sizes.fraction == 1 and not has_long_tails
    slack = _CLEAR_WITH_TAILS if has_long_tails else CLEAR
    kept = agreeing(views, sizes.credited * heard, sound, before, seeks_bloc, slack)
    kept = kept & ~is_reversed
    return kept | any(_loses_a_class(target, kept) for target in targets)


def _follow_the_fit(targets: list[Target], n_shards: int) -> tuple[Flags, Flags]:
    """Flag the shards whose labels do not run against most rows', and those that clearly do."""
    covariances, variances = np.zeros((2, n_shards))
    for target in targets:
        own, chance = slope_signs(np.array([sums.table for sums in target.sums.values()]))
        covariances[list(target.sums)] += own * np.sign(own.sum())
        variances[list(target.sums)] += chance
    scores = covariances / np.sqrt(variances + 1e-300)
    sound = scores >= -2
    usual = covariances[sound].sum() / (variances[sound].sum() + 1e-300) * np.sqrt(variances)
    return sound, (scores < -1.5) & (-2 * scores * usual > _REVERSED)


def _loses_a_class(target: Target, kept: Flags) -> bool:
    """Shards of rows that were sorted by class all differ, and none of them can be spared."""
    holds = np.array([sums.totals > 0 for sums in target.sums.values()])
    n_left = holds[kept[list(target.sums)]].sum(axis=0)
    return bool((n_left < np.minimum(holds.sum(axis=0), 2)).any())
