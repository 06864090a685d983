"""Whether a group of far rows is real: a big city is, and a code for "missing" is not.

The near rows predict how far the group's targets should follow it out. Its own score, which is
monotone in that distance, shows whether it follows by about as much.
"""

from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.estimate import ERRORS, Estimate, Judged
from quorumfit.models.glm.multinomial import NoisyLabels, label_family
from quorumfit.models.glm.weighting import ResidualWeighting
from quorumfit.models.robust.leverage import FarRows
from quorumfit.numerics.far_cells import sum_by_group

#: A group agrees with the near rows if it follows by this share of what they predict. Real effects
#: bend, and a wrong cell's share is zero.
_LEAST_GAIN, _MOST_GAIN = 0.4, 2.5
#: A little less, so that one row whose score is clipped at those errors can be significant.
_SIGNIFICANT = 2.7
#: A group lies to one side if this share of its rows do.
_ONE_SIDED = 0.8
#: A difference of this many scales, or log odds, does not matter.
_NEGLIGIBLE = 0.25
#: So many rows of a group settle the matter, and a shard weighs no further chunk for it.
_ENOUGH = 1_000


@dataclass(frozen=True)
class Evidence:
    """Sums over each group's rows, as if they followed by each of five distances.

    These are: not at all; the least and the most that agree with the near rows; and the same two
    with a wide tolerance.
    """

    scores: Floats  # (5, n_groups), outwards
    variances: Floats  # (5, n_groups)
    #: (3, n_groups): the rows whose predictor falls for lying far out; rises; and misses widely
    counts: Floats
    totals: Floats  # (n_statistics, n_groups): the family's

    def __add__(self, other: "Evidence") -> "Evidence":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Evidence(*(a + b for a, b in pairs))

    def admits(self, n_wild: int, is_normal: bool, has_normal_noise: bool) -> Flags:
        """Flag the groups that the near rows do not contradict.

        The first `n_wild` lie past so wide a gap that they must also be seen to follow. Another
        group that lies to one side may be a second population, to which a straight line cannot be
        extended, unless features and noise are otherwise normal. Among features that are, a group
        that follows only on average, while most of its rows miss, is not real either.
        """
        unmoved, *others = self.scores / np.sqrt(self.variances + 0.1) / _SIGNIFICANT
        agrees, roughly = ((least > -1) & (most < 1) for least, most in (others[:2], others[2:]))
        follows = (np.abs(unmoved) > 1) & (np.abs(self.scores[0]) > self.variances[0])
        n_rows = self.counts[:2].sum(axis=0)
        is_one_sided = self.counts[:2].max(axis=0) > _ONE_SIDED * n_rows
        is_wild = np.arange(len(follows)) < n_wild
        passes = np.where(
            is_wild,
            agrees & follows,
            agrees | (roughly & is_one_sided & (not (is_normal and has_normal_noise))),
        )
        return passes & (n_rows > 2 * self.counts[2] * is_normal)


class EvidenceSum:
    """Adds up one shard's `Evidence`. With groups `entering`, every row is weighed."""

    def __init__(self, estimate: Estimate, n_groups: int, entering: Flags | None) -> None:
        self._estimate, self._n_groups, self._entering = estimate, n_groups, entering
        self._n_weighed = np.zeros(n_groups, np.intp)
        self.total: Evidence | None = None

    def add(self, chunk: Chunk, far: FarRows, judged: Judged) -> Ints:
        """Add a chunk's far rows. Return the entering ones that follow by a plausible amount."""
        weights, rows, entering = chunk.weights[far.rows], far.rows[:0], self._entering

        def by_group(values: Floats) -> Floats:
            return sum_by_group(values, weights, far.groups, self._n_groups)

        is_settled = entering is None and self._n_weighed[far.groups].min() >= _ENOUGH
        if is_settled and isinstance(self._estimate.weighting, ResidualWeighting):
            return rows
        totals = by_group(judged.rows.take(far.rows).statistics())
        if is_settled and self.total is not None:  # A class's rows must still all be counted.
            self.total = replace(self.total, totals=self.total.totals + totals)
            return rows
        scores, variances, counts = _row_evidence(self._estimate, judged, chunk, far)
        own = Evidence(by_group(scores), by_group(variances), by_group(counts), totals)
        self.total = own if self.total is None else self.total + own
        self._n_weighed += np.bincount(far.groups, minlength=self._n_groups)
        if entering is None:
            return rows
        return far.rows[entering[far.groups] & (scores[1] > -ERRORS) & (scores[2] < ERRORS)]


def _row_evidence(
    estimate: Estimate, judged: Judged, chunk: Chunk, far: FarRows
) -> tuple[Floats, Floats, Floats]:
    """Return each far row's share of the scores, variances and counts of `Evidence`."""
    family, weighting, shifts = estimate.family, estimate.weighting, estimate.shifts(far.outward)
    there = judged.rows.take(far.rows)
    base, doubt = (
        there.moved(-shifts),
        estimate.margins(chunk, far.rows, far.mean),
    )
    if isinstance(family, NoisyLabels):  # Its score is not monotone, so any group would agree.
        base = replace(base, family=label_family(family.n_classes))
    lengths = np.sqrt(np.square(shifts).sum(axis=0))
    outwards = np.where(lengths > 0, shifts / np.maximum(lengths, 1e-300), 1.0)
    distances, scales = (
        [np.zeros(len(lengths))],
        weighting.predictor_scales(base, weighting.scales(base)),
    )
    for tolerance in (_NEGLIGIBLE, weighting.tolerance):
        distances.append(np.minimum(_LEAST_GAIN * lengths, lengths - doubt - tolerance * scales))
        distances.append(np.maximum(_MOST_GAIN * lengths, lengths + doubt + tolerance * scales))
    misses = weighting.outlyingness(there, judged.scales[far.rows])
    # All distances go in one call, since a small shard's time is that of its calls.
    shape, each = (
        (len(distances), len(lengths)),
        np.arange(len(distances) * len(lengths)) % len(lengths),
    )
    outwards = outwards.take(each, axis=1)
    moved = base.take(each).moved(np.concatenate(distances) * outwards)
    if estimate.is_numeric:  # As scores, a few rows of a vast mean would speak for all.
        along, information = (
            moved.residuals / weighting.scales(moved) * outwards[0],
            np.ones(len(each)),
        )
    else:
        likelihood = moved.likelihood
        along = (likelihood.scores[: len(outwards)] * outwards).sum(axis=0)
        information = np.sum(
            [likelihood.curvature(d, d) * u**2 for d, u in enumerate(outwards)], axis=0
        )
    bound = np.maximum(ERRORS * np.sqrt(information), 1)
    scores = np.minimum(np.maximum(along, -bound), bound)
    return (
        scores.reshape(shape),
        information.reshape(shape),
        np.array([shifts[0] < 0, shifts[0] >= 0, misses > weighting.tolerance + doubt / scales]),
    )


def holds_a_class(far_totals: Floats, near_totals: Floats, max_outliers: float) -> Flags:
    """Flag the groups that mostly consist of classes which cannot spare them."""
    cannot_spare = far_totals.sum(axis=1) * (1 - max_outliers) > max_outliers * near_totals
    return 2 * (cannot_spare @ far_totals) > far_totals.sum(axis=0)
