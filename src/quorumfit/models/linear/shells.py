"""The leverage guard: how far out a row's numbers may lie before it must prove itself."""

import numpy as np
from scipy.special import chdtri

#: The edges of the shells into which rows are sorted by leverage, in units of the guard's limit.
SHELL_EDGES = np.array([0.25, 0.5, 1, 2, 4, 16, 256])
#: Which shells lie within the guard.
GUARDED = np.append(SHELL_EDGES <= 1, False)


def guard_limit(median_leverage: float, n_numbers: int) -> float:
    """Return the leverage beyond which a row neither proposes nor votes.

    It is twice what one normal row in a thousand exceeds, and wider for features with long tails.
    A dummy adds at most one to a row's leverage, so dummies are spared.
    """
    dof = max(n_numbers, 1)
    return float(2 * chdtri(dof, 1e-3) * max(1, median_leverage / chdtri(dof, 0.5)))
