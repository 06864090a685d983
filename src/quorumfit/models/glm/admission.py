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
from quorumfit.models.robust.leverage import FarRows
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.by_group import evenly_by_group, sum_by_group
from quorumfit.numerics.compiling import kernel

#: A group agrees with the near rows if it follows by this share of what they predict. Real effects
#: bend, and a wrong cell's share is zero.
_LEAST_GAIN, _MOST_GAIN = 0.4, 2.5
#: A little less, so that one row whose score is clipped at those errors can be significant.
_SIGNIFICANT = 2.7
#: A group lies to one side if this share of its rows do.
_ONE_SIDED = 0.8
#: A difference of this many scales, or log odds, does not matter.
_NEGLIGIBLE = 0.25
#: So many rows of a group settle the matter, and a shard weighs no more.
_ENOUGH = 1_000
_N_SUMS, _SCORES, _VARIANCES, _COUNTS = 13, slice(5), slice(5, 10), slice(10, 13)


@dataclass(frozen=True)
class Evidence:
    """Sums over each group's rows, as if they followed by each of five distances.

    These are: not at all; the least and the most that agree with the near rows; and the same two
    with a wide tolerance.
    """

    #: (13, n_groups): five scores, outwards, and their variances. Then the rows whose predictor
    #: falls for lying far out; those whose predictor rises; and those that miss widely.
    sums: Floats
    totals: Floats  # (n_classes, n_groups), if the rows have labels

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(self.sums + other.sums, self.totals + other.totals)

    def screen(self, n_groups: int, n_classes: int) -> None:
        require_finite(self.sums, (_N_SUMS, n_groups), "evidence")
        require_finite(self.totals, (n_classes, n_groups), "evidence")
        require(self.sums[_VARIANCES].min() >= 0, "it has a negative variance")

    def admits(self, n_wild: int, is_normal: bool, has_normal_noise: bool) -> Flags:
        """Flag the groups that the near rows do not contradict.

        The first `n_wild` lie past so wide a gap that they must also be seen to follow. Another
        group that lies to one side may be a second population, to which a straight line cannot be
        extended, unless features and noise are otherwise normal. Among features that are, a group
        that follows only on average, while most of its rows miss, is not real either.
        """
        scores, variances, counts = self.sums[_SCORES], self.sums[_VARIANCES], self.sums[_COUNTS]
        unmoved, *others = scores / np.sqrt(variances + 0.1) / _SIGNIFICANT
        agrees, roughly = ((least > -1) & (most < 1) for least, most in (others[:2], others[2:]))
        follows = (np.abs(unmoved) > 1) & (np.abs(scores[0]) > variances[0])
        n_rows = counts[:2].sum(axis=0)
        is_one_sided = counts[:2].max(axis=0) > _ONE_SIDED * n_rows
        is_wild = np.arange(len(follows)) < n_wild
        passes = np.where(
            is_wild,
            agrees & follows,
            agrees | (roughly & is_one_sided & (not (is_normal and has_normal_noise))),
        )
        return passes & (n_rows > 2 * counts[2] * is_normal)


class EvidenceSum:
    """Adds up one shard's `Evidence`. With groups `entering`, every row is weighed."""

    def __init__(self, estimate: Estimate, n_groups: int, entering: Flags | None) -> None:
        self._estimate, self._n_groups, self._entering = estimate, n_groups, entering
        self._n_wanted = np.full(n_groups, _ENOUGH)
        self.total: Evidence | None = None

    def add(self, chunk: Chunk, far: FarRows, judged: Judged) -> Ints:
        """Add a chunk's far rows. Return the entering ones that follow by a plausible amount."""
        entering, totals = self._entering, np.empty((0, self._n_groups))

        def by_group(values: Floats) -> Floats:
            return sum_by_group(values, chunk.weights[far.rows], far.groups, self._n_groups)

        if not self._estimate.is_numeric:  # A class's rows must all be counted.
            totals = by_group(judged.rows.take(far.rows).statistics())
        if entering is None:
            picks = evenly_by_group(far.groups, self._n_wanted)
            far = far if len(picks) == len(far.rows) else far.take(picks)
        parts = np.empty((_N_SUMS, len(far.rows)))
        if len(far.rows):
            _set_evidence(self._estimate, judged, chunk, far, parts)
        own = Evidence(by_group(parts), totals)
        self.total = own if self.total is None else self.total + own
        if entering is None:
            return far.rows[:0]
        return far.rows[entering[far.groups] & (parts[1] > -ERRORS) & (parts[2] < ERRORS)]


def _set_evidence(
    estimate: Estimate, judged: Judged, chunk: Chunk, far: FarRows, parts: Floats
) -> None:
    """Set a column of `parts` to each far row's share of the sums of `Evidence`."""
    family, weighting, shifts = estimate.family, estimate.weighting, estimate.shifts(far.outward)
    there, doubt = judged.rows.take(far.rows), estimate.margins(chunk, far.rows, far.mean)
    base = there.moved(-shifts)
    if isinstance(family, NoisyLabels):  # Its score is not monotone, so any group would agree.
        base = replace(base, family=label_family(family.n_classes))
    scales = weighting.predictor_scales(base, weighting.scales(base))
    outwards, moves = _trial_moves(shifts, doubt, scales, float(weighting.tolerance))
    # All distances go in one call, since a small shard's time is that of its calls.
    moved = base.take(np.tile(np.arange(len(doubt)), 5)).moved(moves)
    if estimate.is_numeric:  # As scores, a few rows of a vast mean would speak for all.
        along, information = moved.residuals / weighting.scales(moved) * outwards[0], 1.0
    else:
        likelihood = moved.likelihood
        along = (likelihood.scores[: len(outwards)] * outwards).sum(axis=0)
        information = sum(likelihood.curvature(d, d) * u**2 for d, u in enumerate(outwards))
    bound = np.maximum(ERRORS * np.sqrt(information), 1)
    parts[_SCORES].ravel()[:] = np.minimum(np.maximum(along, -bound), bound)
    parts[_VARIANCES].ravel()[:] = information
    misses = weighting.outlyingness(there, judged.scales[far.rows])
    parts[_COUNTS] = shifts[0] < 0, shifts[0] >= 0, misses > weighting.tolerance + doubt / scales


@kernel()
def _trial_moves(
    shifts: Floats, doubts: Floats, scales: Floats, tolerance: float
) -> tuple[Floats, Floats]:
    """Return the rows' outward directions and their moves, for each of the distances in turn."""
    n_predictors, n_rows = shifts.shape
    outwards, moves = np.empty((n_predictors, 5 * n_rows)), np.empty((n_predictors, 5 * n_rows))
    for i in range(n_rows):
        length = 0.0
        for a in range(n_predictors):
            length += shifts[a, i] ** 2
        length = np.sqrt(length)
        narrow, wide = doubts[i] + _NEGLIGIBLE * scales[i], doubts[i] + tolerance * scales[i]
        distances = (
            0.0,
            min(_LEAST_GAIN * length, length - narrow),
            max(_MOST_GAIN * length, length + narrow),
            min(_LEAST_GAIN * length, length - wide),
            max(_MOST_GAIN * length, length + wide),
        )
        for a in range(n_predictors):
            outward = shifts[a, i] / length if length > 0 else 1.0
            for at in range(5):
                outwards[a, at * n_rows + i] = outward
                moves[a, at * n_rows + i] = outward * distances[at]
    return outwards, moves


def holds_a_class(far_totals: Floats, near_totals: Floats, max_outliers: float) -> Flags:
    """Flag the groups that mostly consist of classes which cannot spare them."""
    cannot_spare = far_totals.sum(axis=1) * (1 - max_outliers) > max_outliers * near_totals
    return 2 * (cannot_spare @ far_totals) > far_totals.sum(axis=0)
