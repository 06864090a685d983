"""Which rows of standardised numbers lie about as near to their centre as normal rows would."""

from functools import cache

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Flags, Floats
from quorumfit.numerics.quantiles import median


def are_usual(squares: Floats, rare: float, typical: float) -> Flags:
    """Flag the squares within twice the normal's `rare` one, or more if their median is more."""
    return squares <= 2 * rare * max(1.0, median(squares) / typical)


@cache
def normal_limits(n_numbers: int) -> tuple[list[float], list[float]]:
    """Return the 99.9% and 50% points of a normal row's sum of squares, and of its largest."""
    shares = np.array([1 - 1e-3, 0.5])
    return chdtri(n_numbers, 1 - shares).tolist(), chdtri(1, 1 - shares ** (1 / n_numbers)).tolist()
