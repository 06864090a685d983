"""Which shards, or groups of batches, a fit keeps, judged by the moments of their kept rows.

Most faults strike one column, and a test of just that is the more powerful. So each column's means
and spreads are compared first, and then the whitened means and covariances, by the shared test.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.robust.means import Means
from quorumfit.models.robust.views import View, agreeing
from quorumfit.models.scatter.problem import Problem
from quorumfit.models.scatter.sites import Stack
from quorumfit.models.scatter.sums import Summarize, centered
from quorumfit.numerics.quantiles import weighted_median

#: The offsets that matter among sites that hardly differ, in whitened means and covariances.
_MATERIAL = 1.5, 1.5
#: A column of so many rows stands apart if its deviation is off by this factor, or its mean by this
#: many deviations, and by these multiples of the shards' variety. With these, under 1% of the
#: benchmarks' honest real sites are rejected.
_LEAST_ROWS, _OTHER_UNIT, _SHIFTED, _APART = 10, 2.5, 1.5, np.array([[7.0], [5.0]])
#: No variety explains a deviation below this share of the others'.
STUCK = 1e-3
#: Unless it is shrunk, it also lies this many times as far out as any shard that stays.
_CLEAR_GAP = 2.0
#: The moments of fewer rows than this are far from normal, so they are heard less sharply.
_FEW_ROWS = 30
#: So few shards can have the same means by chance, though sites differ.
_FEW_SHARDS = 6
#: No shard adds more than this many times the typical one to the scatter that judges them all.
_LOUDEST = 100.0
#: A shard is credited with up to this many times the typical noise, and no less than typical.
_NOISIEST = 2.0


class Moments(NamedTuple):
    """What is known of each shard's kept rows, one shard a row."""

    axes: Floats  # (n_columns, n_axes), the same for all
    means: Floats
    covariances: Floats  # along the axes
    variances: Floats  # of the columns
    counts: Floats
    kurtoses: Floats  # Mardia's, as multiples of the normal's

    @classmethod
    def of(cls, question: Summarize, stack: Stack, heard: Ints, counts: Floats) -> "Moments":
        """`counts` are of the rows that were summed, kept or not."""
        axes, dofs = question.gate.estimate.axes, question.law.dofs
        moments = stack.moments[heard]
        means, products, variances = centered(moments, stack.squares[heard])
        kept, (first, second) = moments[:, :1, 0], stack.distances[heard].swapaxes(0, 1)
        kurtoses = (kept * second / (first**2 + 1e-200) * dofs / (dofs + 2)).max(axis=1)
        counts = counts * kept[:, 0]
        unbiased = (counts / np.maximum(counts - 1, 1)).clip(1)[:, None]
        covariances = axes.T @ (products @ axes if question.probe is None else products)
        covariances *= unbiased[:, None]
        return cls(axes, means, covariances, variances * unbiased, counts, kurtoses)


class Verdicts:
    """Which shards, or sites of bundles, are rejected from round to round."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.lost: dict[int, float] = {}  # the share of each one's weight that was not kept
        #: For each rejected shard: its means, its variances, the others', and its rows.
        self.rejected: dict[int, tuple[Floats, Floats, Floats, float]] = {}

    def update(self, question: Summarize, shards: Sequence[int], stack: Stack) -> Flags:
        """Return the shards that stay. One that kept no row still adds to the histograms."""
        kept, weights, is_whole = stack.moments[:, 0, 0], stack.weights, question.powers is None
        if is_whole:
            self.lost.update(zip(shards, (1 - kept) * (weights > 0), strict=True))
        elif self.lost:  # The samples cannot overrule what all rows have shown.
            return np.array([shard not in self.rejected for shard in shards])
        heard, before, self.rejected = np.flatnonzero(weights * kept), self.rejected, {}
        if not may_judge(self.problem, len(heard)):
            return weights >= 0
        counts = weights[heard] / self.problem.row_weight
        counts = counts if is_whole else counts.clip(max=question.sampler.size)
        moments = Moments.of(question, stack, heard, counts)
        # Once a shard is out, the gate cuts its rows down to those that look like the others'.
        is_cut = kept < 0.9 * weighted_median(kept[heard], weights[heard])
        stay = ~(still_out := is_cut & [shard in before for shard in shards])
        stay[heard] = judge(self.problem, moments, (weights * kept)[heard], stay[heard], is_whole)
        # A tight minority passes any gate whole, and must not outvote the others by that.
        if stay.all() or 2 * (weights @ stay) <= weights.sum():
            return weights >= 0
        usual = weighted_median(moments.variances, moments.counts * stay[heard] + 1e-300)
        for j in np.flatnonzero(~stay).tolist():
            shard, at = shards[j], heard.searchsorted(j)
            self.rejected[shard] = (
                before[shard]
                if still_out[j]
                else (moments.means[at], moments.variances[at], usual, moments.counts[at])
            )
        return stay


def may_judge(problem: Problem, n_shards: int) -> bool:
    """Of two shards that differ, neither is the wrong one."""
    return n_shards > 2 and problem.settings.max_outliers > 0


def judge(
    problem: Problem,
    moments: Moments,
    weights: Floats,
    may_stay: Flags,
    seeks_bloc: bool,
    material: tuple[float, float] = _MATERIAL,
) -> Flags:
    """Return the shards that stay."""
    measured = problem.continuous | (problem.ties == 0)
    stand_apart, variety = _compare_columns(moments, measured, weights)
    sound = may_stay & ~stand_apart
    sound |= 2 * (weights @ sound) <= weights.sum()
    excuse = (1 + variety) ** 2 * max(np.median(moments.kurtoses), 1) ** 0.5
    views = _views(problem, moments, weights * sound, excuse * np.array(material))
    if not views:
        return sound
    stay = sound & agreeing(views, weights, sound, sound, seeks_bloc)
    # A bare majority of them is no consensus, unless the covariances say so too.
    if stay.sum() <= min(2 * (sound & ~stay).sum(), _FEW_SHARDS):
        stay = sound & agreeing(views[1:], weights, sound, sound, seeks_bloc)
    return stay if 2 * (weights @ stay) > weights.sum() else sound


def _compare_columns(moments: Moments, columns: Flags, weights: Floats) -> tuple[Flags, float]:
    """Flag the shards that stand apart in a column, and return the largest variety of the means."""
    means, variances = moments.means[:, columns], moments.variances[:, columns]
    usual, counts = weighted_median(variances, weights) + 1e-12, moments.counts
    ratios = np.sqrt(variances / usual + 1e-8)
    # A large site lies far out and spreads widely, so its own spread excuses part of its mean.
    shifts = (means - weighted_median(means, weights)) / np.sqrt(usual * ratios.clip(1))
    gaps = np.stack([np.log(ratios) / np.log(_OTHER_UNIT), shifts], axis=1)
    # This is half the length of the shortest half, which a faulty minority cannot stretch far.
    ordered, half = np.sort(gaps, axis=0), len(gaps) // 2
    variety = (ordered[half:] - ordered[: len(gaps) - half]).min(axis=0) / 2
    # Where sites differ much, their sizes have long tails. Few sites show their variety poorly.
    limits = _APART * variety * (1 + variety) * (1 + (10 / len(gaps)) ** 3)
    sizes = np.abs(gaps) / np.sqrt(np.median(counts) / counts).clip(1)[:, None, None]
    ends = limits
    for _ in range(3):  # The largest of honest sites has others leading up to it.
        ends = np.maximum(ends, _CLEAR_GAP * (sizes * (sizes <= ends)).max(axis=0))
    are_far = sizes > ends
    are_far[:, 0] |= (ratios < 1) & (sizes[:, 0] > limits[0]) | (ratios < STUCK)
    are_far &= np.abs(gaps) > np.array([[1], [_SHIFTED]])
    # Under long tails, a few rows decide a deviation. This is four errors of its logarithm.
    are_far[:, 0] &= np.log(ratios) ** 2 > 12 * np.median(moments.kurtoses) / counts[:, None]
    # The last slice of sorted rows is far wider than the others, and yet narrow beside them all.
    are_far[:, 0] &= (ratios < 1) | (ratios > variety[1])
    return are_far.any(axis=(1, 2)) & (counts >= _LEAST_ROWS), float(variety[1].max(initial=0))


def _views(problem: Problem, moments: Moments, weights: Floats, material: Floats) -> list[View]:
    """Return the views of the means and of the covariances, whitened by those of all shards."""
    axes, means, covariances, variances, counts, kurtoses = moments
    loudness = variances.sum(axis=1) + np.vecdot(means, means) + 1e-100
    shares = weights * (_LOUDEST * weighted_median(loudness, weights) / loudness).clip(max=1)
    shares /= shares.sum()
    offsets = means - shares @ means
    along = offsets @ axes
    pooled = np.tensordot(shares, covariances, 1) + (along.T * shares) @ along
    floor = 1e-13 * (shares @ loudness) + problem.rounding.max()
    eigenvalues, turn = np.linalg.eigh(pooled + (axes.T * problem.ties) @ axes)
    whitener = turn[:, eigenvalues > floor] / np.sqrt(eigenvalues[eigenvalues > floor])
    if (rank := whitener.shape[1]) == 0:
        return []
    points, shapes = along @ whitener, whitener.T @ covariances @ whitener
    sizes = (
        np.einsum("kii->k", shapes).clip(0) / (np.vdot(whitener, pooled @ whitener) + 1e-100) + 1e-6
    )
    # To first order this is the whitened covariance, but a few far rows cannot blow it up.
    shapes = shapes / sizes[:, None, None] + np.log(sizes)[:, None, None] * np.eye(rank)
    n_left = axes.shape[0] - axes.shape[1]
    if n_left and (left := shares @ (variances + offsets**2).sum(axis=1) - pooled.trace()) > floor:
        off = (offsets - along @ axes.T) / np.sqrt((left + problem.ties.sum()) / n_left)
        points = np.hstack([points, off])
    sharpness = np.maximum(counts - 1, 1e-3) ** 2 / (counts + _FEW_ROWS)
    models = (
        Means(points, sharpness, min(points.shape[1], rank + n_left), rank),
        Means(shapes.reshape(len(counts), -1) / 2**0.5, sharpness, rank * (rank + 1) / 2),
    )
    views = []
    for model, noise, offset in zip(models, (sizes, kurtoses), material, strict=True):
        typical = max(float(weighted_median(noise, weights)), 1.0)
        views.append(View([model], sharpness, noise.clip(typical, _NOISIEST * typical), offset))
    return views
