"""Adapts the rule by which rows are weighted, from one round of refinement to the next."""

from dataclasses import replace
from enum import Enum, auto

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.linear.shells import GUARDED, SHELL_EDGES
from quorumfit.models.regression.census import Noise, outlier_cutoff, shell_trust, weights_of_bins
from quorumfit.models.regression.problem import STANDARD_REACH, Majority, Problem
from quorumfit.models.regression.sums import Estimate

_TIGHT_REACH = 2.0
#: With this share of its variance, a far row is admitted within three errors of extrapolation.
_ADMISSION = 0.4
#: A phase ends with a step shorter than this many scales.
_STILL = 0.15
#: After this many rounds the reach and trust only fall, or they could chase the fit in circles.
_PATIENCE = 12
_SHELL_TOPS = np.append(SHELL_EDGES, 1e12)


class Phase(Enum):
    """Refinement lets rows in by stages."""

    TIGHT = auto()  # a doubtful start is drawn to the majority by a short reach
    NEAR = auto()  # only rows within the leverage guard pull
    ADMIT = auto()  # far rows may miss by as much as the near rows leave uncertain
    SETTLE = auto()


class Tuner:
    """Sets the scale, reach, trust and doubt of each estimate.

    `s_scale` is the S-estimator's scale, which tiny data keeps, and `vagueness` the variance that
    a unit of leverage adds to a prediction from the near rows, per unit of noise.
    """

    def __init__(
        self, problem: Problem, majority: Majority, s_scale: float, vagueness: float, doubtful: bool
    ) -> None:
        self._problem, self._majority = problem, majority
        self._s_scale, self._vagueness = s_scale, vagueness
        self._n_rounds = 0
        self.n_rows = majority.n_rows
        self.phase = (Phase.TIGHT if doubtful else Phase.NEAR) if majority.lost else Phase.SETTLE

    def first(self, start: Estimate) -> Estimate:
        """Return the rule for the first round."""
        return self._rule(start, start.scale, STANDARD_REACH, start.trust)

    def next(self, estimate: Estimate, census: Floats, n_counted: float, shift: float) -> Estimate:
        """Return the rule after a round that gave this census, and a step of `shift` scales."""
        if not self._majority.lost or n_counted == 0:
            return estimate
        self.n_rows = max(census.sum(), n_counted)
        trust = shell_trust(census, census.sum() / self.n_rows)
        noise = Noise.of(census, trust * GUARDED if self.phase is Phase.ADMIT else trust)
        scale = self._scale(noise, estimate.scale)
        reach = noise.reach(scale / estimate.scale, self.n_rows)
        self._n_rounds += 1
        if self._n_rounds > _PATIENCE and self.phase is Phase.SETTLE:
            reach, trust = min(reach, estimate.reach), np.minimum(trust, estimate.trust)
        if self.phase is Phase.TIGHT:
            if self._n_rounds > 1 and scale > 0.97 * estimate.scale:
                self.phase = Phase.NEAR
        elif self.phase is Phase.NEAR and not self._has_far_misfits(census, estimate.limit):
            self.phase = Phase.SETTLE
        elif shift < _STILL:
            self.phase = Phase.ADMIT if self.phase is Phase.NEAR else Phase.SETTLE
        return self._rule(estimate, scale, reach, trust)

    def _has_far_misfits(self, census: Floats, limit: float) -> bool:
        """Say whether many rows miss the fit in a shell so far out that its error matters there."""
        far = census[~GUARDED & (_SHELL_TOPS * limit * self._vagueness > 0.25)]
        return bool((far @ weights_of_bins(STANDARD_REACH)[0] < 0.5 * far.sum(axis=1)).any())

    def _scale(self, noise: Noise, counted_at: float) -> float:
        majority = self._majority
        n_inliers = self.n_rows * noise.within(STANDARD_REACH) / max(noise.below[-1], 1e-300)
        shrinkage = max(1 - majority.n_free / max(n_inliers, 1), 0.25)
        # No more than max_outliers of the rows may end beyond the cutoff.
        least = noise.quantile(1 - majority.max_outliers) / outlier_cutoff(self.n_rows)
        own = counted_at * max(noise.scale() / np.sqrt(shrinkage), least)
        return own**majority.plenty * self._s_scale ** (1 - majority.plenty)

    def _rule(self, estimate: Estimate, scale: float, reach: float, trust: Floats) -> Estimate:
        if not self._majority.lost:
            return estimate
        resolution = self._problem.resolution(estimate.theta)
        scale, doubt = max(scale, resolution), resolution**2
        if self.phase is Phase.TIGHT:
            reach = _TIGHT_REACH
        if self.phase in (Phase.TIGHT, Phase.NEAR):
            trust = trust * GUARDED
        if self.phase is Phase.ADMIT:
            doubt += _ADMISSION * self._vagueness * scale**2
        return replace(estimate, scale=scale, doubt=doubt, reach=reach, trust=trust)


def regrouped(old: Estimate, new: Estimate, census: Floats) -> float:
    """Return roughly what share of the fit's information a change of trust lets in or out."""
    information = (census @ weights_of_bins(new.reach)[0]) * _SHELL_TOPS
    return float(np.abs(new.trust - old.trust) @ information / max(information.sum(), 1e-300))
