"""Adapts the rule by which rows are weighted, from one round of refinement to the next."""

from dataclasses import replace
from enum import Enum, auto

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.linear.shells import N_INNER
from quorumfit.models.regression.census import (
    Noise,
    outlier_cutoff,
    shell_tightness,
    shell_trust,
    weights_of_bins,
)
from quorumfit.models.regression.ledger import Ledger
from quorumfit.models.regression.problem import STANDARD_REACH, Majority, Problem, plentiful
from quorumfit.models.regression.sums import Estimate

_TIGHT_REACH = 2.0
#: With few rows, far ones wait until a step is shorter than this many scales.
_FEW_ROWS, _STILL = 1_000, 0.15
#: After this many rounds the reach and trust only fall, or they could chase the fit in circles.
_PATIENCE = 12


class Phase(Enum):
    """Refinement lets rows in by stages."""

    TIGHT = auto()  # a doubtful start is drawn to the majority by a short reach
    NEAR = auto()  # only rows within the leverage guard pull
    SETTLE = auto()


class Tuner:
    """Sets each estimate's scale, reach and trust. Tiny data keeps the S-estimator's `s_scale`."""

    def __init__(
        self, problem: Problem, majority: Majority, s_scale: float, doubtful: bool
    ) -> None:
        self._problem, self._majority, self._s_scale = problem, majority, s_scale
        self._n_rounds = 0
        self.least_scale = 0.0
        self.n_rows = majority.n_rows
        self.phase = (Phase.TIGHT if doubtful else Phase.NEAR) if majority.lost else Phase.SETTLE

    def first(self, start: Estimate) -> Estimate:
        """Return the rule for the first round."""
        return self._rule(start, start.scale, STANDARD_REACH, start.trust)

    def next(
        self, estimate: Estimate, ledger: Ledger, kept: Flags, shift: float, ceiling: Floats | float
    ) -> Estimate:
        """Return the rule after a step of `shift` scales, with no more trust than `ceiling`."""
        counted = kept & ledger.fresh
        census, n_counted = ledger.census[counted].sum(axis=0), ledger.n_rows[counted].sum()
        if not self._majority.lost or n_counted == 0:
            return estimate
        self.n_rows = max(census.sum(), n_counted)
        # Rejected shards count here, or their far rows would be trusted as soon as they were out.
        everyone, guard = ledger.census[ledger.fresh].sum(axis=0), estimate.guard
        trust = shell_trust(everyone, guard.tops, census.sum() / self.n_rows)
        trust = np.minimum(trust, shell_tightness(everyone, guard, self.n_rows))
        trust = np.minimum(trust, ceiling)
        noise = Noise.of(census, trust)
        scale = self._scale(noise, estimate.scale)
        reach = noise.reach(scale / estimate.scale, self.n_rows)
        self._n_rounds += 1
        if self._n_rounds > _PATIENCE and self.phase is Phase.SETTLE:
            reach, trust = min(reach, estimate.reach), np.minimum(trust, estimate.trust)
        if self.phase is Phase.TIGHT:
            if self._n_rounds > 1 and scale > 0.97 * estimate.scale:
                self.phase = Phase.NEAR
        elif shift < _STILL or not (census[2 * N_INNER :].any() and self.n_rows < _FEW_ROWS):
            self.phase = Phase.SETTLE
        return self._rule(estimate, scale, reach, trust)

    def _scale(self, noise: Noise, counted_at: float) -> float:
        majority = self._majority
        plenty = plentiful(max(self.n_rows, majority.n_rows), majority.n_free)
        if plenty == 0:
            return self._s_scale
        n_inliers = self.n_rows * noise.within(STANDARD_REACH) / max(noise.below[-1], 1e-300)
        shrinkage = max(1 - majority.n_free / max(n_inliers, 1), 0.25)
        # No more than max_outliers of the rows may end beyond the cutoff.
        least = noise.quantile(1 - majority.max_outliers) / outlier_cutoff(self.n_rows)
        own = counted_at * max(noise.scale() / np.sqrt(shrinkage), least)
        return own**plenty * self._s_scale ** (1 - plenty)

    def _rule(self, estimate: Estimate, scale: float, reach: float, trust: Floats) -> Estimate:
        if not self._majority.lost:
            return estimate
        scale = max(scale, self.least_scale, self._problem.resolution(estimate.theta))
        if self.phase is Phase.TIGHT:
            reach = _TIGHT_REACH
        if self.phase in (Phase.TIGHT, Phase.NEAR):
            trust = trust * estimate.guard.inner.repeat(2)
        return replace(estimate, scale=scale, reach=reach, trust=trust)


def regrouped(old: Estimate, new: Estimate, census: Floats) -> float:
    """Return roughly what share of the fit's information a change of trust lets in or out."""
    if not np.count_nonzero(new.trust != old.trust):
        return 0.0
    information = (census @ weights_of_bins(new.reach)[0]) * new.guard.tops.repeat(2)
    return float(np.abs(new.trust - old.trust) @ information / max(information.sum(), 1e-300))
