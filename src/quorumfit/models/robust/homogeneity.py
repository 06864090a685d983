"""Decides which shards to set aside because they disagree with the rest.

Honest shards differ too: seasons, sites, a sort order. So a shard is rejected only when its
disagreement is beyond chance, large enough to matter, and far beyond that of a typical shard.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Flags, Floats
from quorumfit.numerics.quantiles import weighted_median

#: The chance, in one fit, that noise alone takes some shard past the test.
FALSE_ALARM = 1e-3
#: A rejected shard lies this many times as far from the consensus as the typical shard does.
_FAR = 5.0
#: It is also beyond this many standard deviations of the shards that agree.
_SPREADS = 4.0
#: Offsets below this many noise scales never count, and with few peers the bar is higher.
_NEGLIGIBLE = 0.1
_NEGLIGIBLE_FOR_ONE_PEER = 0.7
_MAX_PASSES = 6


@dataclass(frozen=True)
class Homogeneity:
    """What is known of each shard, apart from its disagreement.

    A shard's *statistic* is chi-square with `dof` degrees of freedom if it agrees with the
    estimate, and grows by `size` times its squared offset, in noise scales, if it does not.
    """

    dof: Floats
    size: Floats  # the rows behind the statistic
    weights: Floats
    sound: Flags  # most of its rows fit, so it has a vote
    overdispersion: float = 1.0  # of the statistics, beyond chi-square
    far: float = _FAR
    spreads: float = _SPREADS
    negligible: float = _NEGLIGIBLE

    def agreeing(
        self,
        measure: Callable[[Flags | None], Floats],
        appeal: Callable[[Flags, Flags], Floats] | None = None,
        starts: Sequence[Flags] = (),
    ) -> Flags:
        """Return the shards that stay.

        `measure(kept)` gives every shard's statistic against the pooled estimate of the kept
        shards, or against the current estimate for None. `appeal(kept, accused)` gives those of
        the accused again, allowing for what the kept shards cannot know.
        """
        statistics = min(map(measure, [None, *starts]), key=self._typical_excess)
        # Start from the half that pulls least, or a drifting minority sets the standard.
        kept = None
        for _ in range(2):
            half = self._quiet_half(statistics)
            if kept is None or (half != kept).any():
                kept, statistics = half, measure(half)
        assert kept is not None
        for _ in range(_MAX_PASSES):
            limits = self.limits(statistics)
            passed = statistics <= limits
            if appeal is not None and not passed.all():
                accused = ~passed
                passed[accused] = appeal(kept, accused) <= limits[accused]
            if passed.all() or (passed == kept).all():
                return passed
            kept, statistics = passed, measure(passed)
        return kept

    @cached_property
    def least_limits(self) -> Floats:
        """The statistics up to which shards agree, however alike the others are."""
        votes = self.votes
        n_peers = max(votes.sum() ** 2 / (votes @ votes) / 2, 1.0)
        negligible = max(self.negligible, _NEGLIGIBLE_FOR_ONE_PEER / n_peers)
        dofs, at = np.unique(np.maximum(self.dof, 1), return_inverse=True)
        by_chance = chdtri(dofs, FALSE_ALARM / len(votes))[at]
        return self.overdispersion * by_chance + self.size * negligible**2

    def _typical_excess(self, statistics: Floats) -> float:
        return float(
            weighted_median((statistics - self.dof) / np.maximum(self.size, 1), self.votes)
        )

    def limits(self, statistics: Floats) -> Floats:
        """Return the largest statistic with which each shard still agrees."""
        votes = self.votes
        typical = max(float(weighted_median(self._excess(statistics), votes)), 0.0)
        tolerated = self.far**2 * typical
        # The median was chosen to err low. Those who pass show how widely honest shards differ.
        for _ in range(_MAX_PASSES):
            limits = self.least_limits + self.size * tolerated
            wider = self.spreads**2 * self._heterogeneity(
                statistics, votes * (statistics <= limits)
            )
            if not wider > tolerated:
                break
            tolerated = wider
        return limits

    @cached_property
    def votes(self) -> Floats:
        """The weights of the sound shards."""
        votes = self.weights * self.sound
        return votes if votes.any() else self.weights

    def _excess(self, statistics: Floats) -> Floats:
        noise = self.dof + 2 * np.sqrt(2 * self.dof)
        return (statistics - noise) / np.maximum(self.size, 1)

    def _heterogeneity(self, statistics: Floats, votes: Floats) -> float:
        """Return the mean squared offset, less twice the error with which noise lets us know it."""
        weights = votes / max(votes.sum(), 1e-300) / np.maximum(self.size, 1)
        excess = np.where(votes > 0, statistics - self.dof, 0)
        return float(weights @ excess - 2 * np.sqrt(2 * self.dof @ weights**2))

    def _quiet_half(self, statistics: Floats) -> Flags:
        votes, loudness = self.votes, (statistics - self.dof) / np.maximum(self.size, 1)
        order = np.argsort(loudness, kind="stable")
        before = np.cumsum(votes[order]) - votes[order]
        half = np.zeros(len(votes), dtype=bool)
        half[order[before <= votes.sum() * (0.5 + 1e-9)]] = True
        return half & (votes > 0)
