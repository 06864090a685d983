"""Tukey's biweight on a chunk of rows, and the census of residuals that tunes it."""

from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH

#: A residual of u scales falls at N_BINS·u / (u + KNEE): finely near zero, and finite for any u.
N_BINS = 48
KNEE = 3.0
#: Past this leverage, a billion scales out, a row is wild and its rounding excuses no more.
FARTHEST_ROUNDING = 1e18
#: A fitted value within this many of the target's own scales of its centre is an ordinary one.
ORDINARY = 3.5


class Rule(NamedTuple):
    """How residuals are weighed."""

    scale: float
    resolution: float  # the rounding error of a residual at the centre
    reach: float  # in scales, beyond which a residual does not count
    target_center: float


@kernel(fastmath=FAST_MATH, error_model="numpy")
def weigh(
    fitted: Floats,
    y: Floats,
    leverage: Floats,
    weights: Floats,
    shells: Ints,
    rule: Rule,
    trust: Floats,
    rows: Floats,
    census: Floats,
) -> None:
    """Fill `rows` with each row's r, ψ(r)/r, ψ(r), ψ′(r) and curvature, and add to the census.

    The curvature is ψ′, raised to where a Newton step is sure to descend. A residual counts in
    scales, or in its rounding error if that is larger. Each shell has two entries in `trust` and
    two rows of the census, the second for rows whose fitted value is ordinary. A row is shared
    between its two nearest bins, so the census is continuous in the data.
    """
    residuals, soft, pulls, slopes, curvatures = rows[0], rows[1], rows[2], rows[3], rows[4]
    scale, resolution, reach, center = rule
    for i in range(len(y)):
        residuals[i] = y[i] - fitted[i]
        rounding = resolution**2 * min(leverage[i], FARTHEST_ROUNDING) if weights[i] > 0 else 0.0
        size = abs(residuals[i]) / np.sqrt(max(rounding, scale**2))
        slopes[i] = min(size / reach, 1.0) ** 2
        curvatures[i] = N_BINS - N_BINS * KNEE / (size + KNEE)
    for i in range(len(y)):
        far, beyond = np.uintp(2 * shells[i]), abs(fitted[i] - center) - ORDINARY
        group = far + np.uintp(beyond < 0)
        lower = np.uintp(min(curvatures[i], N_BINS - 1))
        above = weights[i] * (curvatures[i] - lower)
        census[group, lower] += weights[i] - above
        census[group, lower + np.uintp(1)] += above
        # Trust changes gradually, or a row on the border could hop to and fro for ever.
        ordinary = trust[far + np.uintp(1)]
        soft[i] = weights[i] * (ordinary + (trust[far] - ordinary) * min(max(beyond, 0.0), 1.0))
    for i in range(len(y)):
        t, weight = slopes[i], soft[i]
        soft[i], slopes[i] = weight * (1 - t) ** 2, weight * (1 - t) * (1 - 5 * t)
        pulls[i], curvatures[i] = soft[i] * residuals[i], max(slopes[i], soft[i] / 2)


@kernel(fastmath=FAST_MATH)
def add_stranded(
    z: Floats,
    leverage: Floats,
    weights: Floats,
    residuals: Floats,
    distant: float,
    tolerance: float,
    stranded: Floats,
) -> None:
    """Count the rows that have a squared cell above `distant`, and miss by more than `tolerance`.

    For each column, `stranded[0]` gains the weight of such rows, less that of the distant ones
    that fit. `stranded[1]` gains the rows themselves.
    """
    for i in range(len(z)):
        if leverage[i] > distant:
            weight = weights[i] if abs(residuals[i]) > tolerance else -weights[i]
            is_distant = False
            for j in range(z.shape[1]):
                stranded[0, j] += weight * (z[i, j] ** 2 > distant)
                is_distant |= z[i, j] ** 2 > distant
            for j in range(z.shape[1] * (is_distant and weight > 0)):
                stranded[1, j] += weight * z[i, j]
