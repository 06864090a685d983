"""Which shards a fit keeps, judged by their sums after their rows have been judged.

Most faults shift or stretch a shard's targets, and a test of just that is the more powerful. So
shards are compared in two views: along the fit, and in all its parameters.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.glm.label_noise import slope_signs
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.sites.elimination import centered
from quorumfit.models.glm.target import Sizes, Target
from quorumfit.models.robust.quadratics import Quadratics
from quorumfit.models.robust.views import CLEAR, View, agreeing
from quorumfit.numerics.quantiles import weighted_median

#: A shard that is rejected this many times stays so, or one on the border could flip for ever.
MOST_REJECTIONS = 4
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
#: The kept shards hold this share of the rows at no atom. It is small, as faults can make most.
_FEWEST_OTHERS = 0.2


class Moments(NamedTuple):
    """One view of the shards' residuals."""

    model: Quadratics
    squares: Floats
    counts: Floats
    usual: Any = 1.0  # the variance that the squares are expected to have
    loudest: Any = 1.0  # and that by which chance goes


def judge_residuals(
    problem: Problem, target: Target, sizes: Sizes, heard: Flags, before: Flags
) -> Flags:
    """Return the shards of a regression that stay."""
    sums, whole = np.zeros((len(heard), 3, 3)), target.quadratics
    sums[list(target.sums)] = [one.calibration for one in target.sums.values()]
    sums = centered(sums) if problem.settings.site_effects else sums
    along = Quadratics.of(sums[:, :2, :2], sums[:, 2, :2].copy())
    expected = target.each(lambda s: s.variances / s.weight if s.variances else 1.0)
    # The noisiest rows tend to have the most leverage, so chance goes by their variance.
    loudest = target.each(lambda s: s.fourth_powers / s.variances if s.variances else 1.0)
    expected, loudest = (np.where(one > 0, one, 1.0) for one in (expected, loudest))
    parts = (
        Moments(along, sums[:, 2, 2], target.each(lambda s: s.weight)),
        Moments(
            whole, target.each(lambda s: s.squares), whole.informations[:, 0, 0], expected, loudest
        ),
    )
    weighting: Any = target.asked
    n_fitting = target.each(lambda sums: weighting.n_fitting(sums.table.bins, sums.table.values))
    sound = 2 * n_fitting > sizes.n_rows
    rules = _rules(problem, target, sizes, CLEAR)
    kept = agreeing_residuals(
        parts,
        problem.settings.has_log_link,
        sizes.n_rows,
        sizes.credited * heard,
        sound,
        before,
        *rules,
    )
    n_others = target.each(lambda sums: sums.table.first_layer(weighting.table_shape))
    return kept | leaves_only_atoms(problem, n_others, kept)


def leaves_only_atoms(problem: Problem, n_others: Floats, kept: Flags) -> bool:
    """Shards whose targets are all zero agree perfectly, and know nothing of the other rows."""
    return bool(len(problem.ties.atoms) and n_others @ kept < _FEWEST_OTHERS * n_others.sum())


def _rules(problem: Problem, target: Target, sizes: Sizes, slack: float) -> tuple[bool, float]:
    """Say whether to seek a bloc, and how far beyond chance a shard must be among like ones."""
    if problem.sampler.layout.bundles:
        return False, np.inf  # Their sites are tested one by one, so this test is for lies alone.
    return sizes.fraction == 1 and not target.has_long_tails, slack


def agreeing_residuals(
    parts: Sequence[Moments],
    has_log_link: bool,
    n_rows: Floats,
    weights: Floats,
    sound: Flags,
    before: Flags,
    seeks_bloc: bool,
    slack: float = CLEAR,
) -> Flags:
    """Test shards or sites along the fit and then, if that view is given, in all parameters."""
    views: list[View] = []
    for (model, squares, n, usual, most), material in zip(parts, _MATERIAL_RESIDUALS, strict=False):
        left = np.maximum(squares - model.statistics(model.steps), 0)
        spare = (1 - model.ranks / np.maximum(n_rows, 1)).clip(0.2)
        observed = left / np.maximum(n * spare, 1e-300)
        typical = float(weighted_median(observed / usual, weights * (n > 0) + 1e-300))
        if not views:
            is_stuck = (observed < _STUCK**2 * typical) & (n >= _STUCK_ROWS) & (squares > n / 4)
            # If most shards are flat, rounding would choose. Bundles are tested for lies alone.
            is_stuck &= typical > _STUCK**2 and slack < np.inf
        # A noisy site pulls harder by chance, and is not for that reason wrong.
        least = most * max(typical, 0.5)
        sizes = n * usual
        if has_log_link:  # However noisy counts are, a site with twice the rate differs materially.
            sizes = np.minimum(sizes, model.informations[:, 0, 0] * np.log(2) ** 2)
        views.append(View([model], sizes, observed.clip(least, _NOISIEST * least), material))
    return agreeing(views, weights, sound & ~is_stuck, before, seeks_bloc, slack) & ~is_stuck


def judge_labels(
    problem: Problem, targets: list[Target], sizes: Sizes, heard: Flags, before: Flags
) -> Flags:
    """Return the shards of a classifier that stay."""
    whole = [target.quadratics for target in targets]
    along = [one.quadratics.along_the_fit(one.estimate.parameters) for one in targets]
    traces = np.sum([np.einsum("kii->k", one.informations[:, :-1, :-1]) for one in along], axis=0)
    sound, is_reversed = _follow_the_fit(targets, len(heard))
    rules = _rules(problem, targets[0], sizes, label_slack(targets[0]))
    kept = agreeing_labels((along, whole), traces, sizes.credited * heard, sound, before, *rules)
    kept = kept & ~is_reversed
    return kept | any(_loses_a_class(target, kept) for target in targets)


def label_slack(target: Target) -> float:
    return _CLEAR_WITH_TAILS if target.has_long_tails else CLEAR


def agreeing_labels(models: Sequence[Sequence[Quadratics]], sizes: Floats, *others: Any) -> Flags:
    """Like `agreeing_residuals`. The `others` are the arguments of `agreeing`."""
    pairs = zip(models, _MATERIAL_LABELS, strict=False)
    return agreeing(
        [View(own, sizes, np.ones(len(sizes)), material) for own, material in pairs], *others
    )


def _follow_the_fit(targets: list[Target], n_shards: int) -> tuple[Flags, Flags]:
    """Flag the shards whose labels do not run against most rows', and those that clearly do."""
    covariances, variances = np.zeros((2, n_shards))
    for target in targets:
        own, chance = slope_signs(target.tables())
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
