"""How widely sites' levels truly differ, given each one's precision; and what follows from that."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from quorumfit.contracts import Flags, Floats
from quorumfit.numerics.quantiles import NORMAL_MAD

#: A level counts towards the spread, and is shrunk in full, up to this many deviations out.
_USUAL = 3.0
#: An absurd level lies this many times as far out as the last one before it.
_GAP = 3.0
_N_STEPS = 6


class Population(NamedTuple):
    """The random-effects model of some levels, without those that lie far out."""

    center: float
    variance: float  # between the sites
    center_variance: float

    @classmethod
    def of(cls, levels: Floats, precisions: Floats) -> "Population":
        """Start from the median and its absolute deviation, and go on by Fisher scoring."""
        levels, errors = levels[precisions > 0], 1 / precisions[precisions > 0]
        if len(levels) == 0:
            return cls(0.0, 0.0, 0.0)
        center = float(np.median(levels))
        variance = float(np.median(np.abs(levels - center)) / NORMAL_MAD) ** 2
        for _ in range(_N_STEPS):
            totals = variance + errors
            weights = ((levels - center) ** 2 <= _USUAL**2 * totals) * (totals.min() / totals)
            if not weights.any():
                break
            center = float(weights @ levels / weights.sum())
            spare = np.maximum(1 - weights / weights.sum(), 1e-9)  # The centre leans to each one.
            squares = np.where(weights > 0, (levels - center) ** 2 / spare - errors, 0)
            variance = max(float(weights**2 @ squares / (weights @ weights)), 0.0)
        return cls(center, variance, float(1 / np.sum(1 / (variance + errors))))

    def shrunk(self, levels: Floats, precisions: Floats) -> tuple[Floats, Floats]:
        """Return each level's best offset from the centre, and the variance of that.

        A far level is moved no further than a usual one could be (Efron and Morris, 1971).
        """
        errors = 1 / np.maximum(precisions, 1e-200)
        totals, offsets = self.variance + errors, (levels - self.center) * (precisions > 0)
        most = _USUAL * np.sqrt(totals)
        shrinkage = errors / totals
        return offsets - shrinkage * offsets.clip(-most, most), self.variance * shrinkage

    def absurd(self, levels: Floats, precisions: Floats, negligible: float) -> Flags:
        """Flag the levels that lie past a gap, taking all to differ by `negligible` at least."""
        totals = self.variance + negligible**2 + 1 / np.maximum(precisions, 1e-200)
        sizes, count = np.abs(levels - self.center) / np.sqrt(totals), np.count_nonzero(precisions)
        # A median absolute deviation is worth about half of its sites.
        usual = float(stdtrit(max(count / 2, 1), 0.995))
        ordered = np.append(usual, np.sort(sizes[sizes > usual]))
        gaps = np.flatnonzero(ordered[1:] > _GAP * ordered[:-1])
        return sizes > (ordered[gaps[0]] if len(gaps) else np.inf)
