"""Keeps far rows from drawing the fit to where the rows within the guard do not allow it.

A shell can mix good rows with wrong cells. Given a little trust, the wrong ones flatten their
slopes, fit better for it, and so earn more trust. Good rows alone would only move the fit within
the error of the near rows' own, so this is a Hausman test.
"""

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Floats
from quorumfit.models.linear.shells import N_INNER, N_RADIAL
from quorumfit.models.regression.census import WHISPER
from quorumfit.models.regression.sums import Estimate

_FALSE_ALARMS = 0.01
#: A shell that gets less trust than this holds wrong cells.
_DOUBT = 0.6
#: No model is exact, so with many rows any far ones differ. A drift of this many scales is allowed.
_HARMLESS = 0.05


class Anchor:
    """Holds the near rows' fit, and the most trust that each shell may have."""

    def __init__(self, near: Estimate, gram: Floats, rank: int, row_weight: float) -> None:
        self.theta, self._gram = near.theta, gram
        by_chance = chdtri(max(rank, 1), _FALSE_ALARMS) * row_weight
        self._allowed = max(by_chance, _HARMLESS**2 * gram[0, 0])
        self._least = WHISPER / near.guard.tops.repeat(2)
        shells = np.arange(near.guard.n_shells).repeat(2)
        self._is_far = (shells >= N_INNER) & (shells < N_RADIAL)
        self._is_doubted = self._is_far & (near.trust < _DOUBT)
        self._has_moved = False
        self.ceiling = np.ones(len(shells))

    def recalls(self, estimate: Estimate, census: Floats) -> bool:
        """Say whether the estimate has drifted so far that it must return.

        The shells that were ever doubted then lose their trust and, the next time, all far ones.
        """
        has_rows, drift = census.any(axis=1), estimate.theta - self.theta
        self._is_doubted |= self._is_far & has_rows & (estimate.trust < _DOUBT)
        is_allowed = drift @ self._gram @ drift <= self._allowed * estimate.scale**2
        if is_allowed or not (self._is_doubted & has_rows).any():
            return False
        pulling = has_rows & (estimate.trust > self._least)
        for suspects in (self._is_doubted, self._is_far):
            if (suspects & pulling).any():
                self.ceiling = np.where(suspects, self._least, self.ceiling)
                return True
        if not self._has_moved:  # The far rows were not the cause: perhaps a bunch was let in.
            self.theta, self._has_moved = estimate.theta, True
            self.ceiling = np.ones_like(self.ceiling)
        return False
