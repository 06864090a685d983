"""A high-breakdown start for slopes, when each site has a level of its own."""

from dataclasses import replace

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.design import Design
from quorumfit.models.frame import Chunk
from quorumfit.models.runs import Runs

#: Of the size of a normal residual. With 45% outliers it gives under twice the true scale.
_NORMAL_QUARTILE = 0.3186


def _pivots(runs: Runs, residuals: Floats, usable: Flags) -> Ints:
    """Return the row that gives each site its level, while the scale of the noise is unknown."""
    medians, others = runs.medians(residuals, usable), usable.copy()
    others[medians] = False
    if not others.any():
        return medians
    sizes = np.abs(residuals - runs.spread(residuals[medians]))[others]
    scale = np.partition(sizes, len(sizes) // 4)[len(sizes) // 4] / _NORMAL_QUARTILE
    return runs.modes(residuals, usable, medians, np.full(len(runs), scale))


def differences(design: Design, sample: Chunk, theta: Floats) -> Chunk:
    """Take one row of each site from its others, which leaves no level to fit.

    That row has the central residual under `theta`. Codes cannot be subtracted, so the
    effects of its levels of categories are taken from `theta`.
    """
    runs, y = Runs(sample), sample.targets[:, 0]
    residuals = y - design.matvec(sample, theta[None])[0]
    pivots = _pivots(runs, residuals, np.ones(len(y), dtype=bool))
    z = sample.z - runs.spread(sample.z[pivots], axis=0)
    z[:, 0] = 1
    known = theta[design.starts + sample.codes[pivots]].sum(axis=1)
    others = np.ones(len(y), dtype=bool)
    others[pivots] = False
    targets = (y - runs.spread(y[pivots] - known))[:, None]
    leverage = np.einsum("ij,ij->i", z, z) - 1
    return replace(sample, z=z, targets=targets, leverage=leverage).take(others)


def median_levels(sample: Chunk, misses: Floats, usable: Flags) -> tuple[Floats, Flags]:
    """Return each row's level under each fit whose `misses` are given, and flag the other rows.

    Those are the usable rows but for the one that gives a site its level, and so fits exactly.
    """
    runs, levels, others = Runs(sample), np.empty(misses.shape), np.tile(usable, (len(misses), 1))
    for own, level, flags in zip(misses, levels, others, strict=True):
        pivots = _pivots(runs, own, usable)
        level[:], flags[pivots] = runs.spread(own[pivots]), False
    return levels, others
