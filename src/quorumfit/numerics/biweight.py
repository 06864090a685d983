"""Tukey's biweight on a chunk of residuals, and the census of them that tunes it."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel

#: A residual of u scales falls at N_BINS·u / (u + KNEE): finely near zero, and finite for any u.
N_BINS = 48
KNEE = 3.0
#: Past this leverage, a billion scales out, a row is wild and its rounding excuses no more.
FARTHEST_ROUNDING = 1e18


@kernel(error_model="numpy")
def weigh(
    residuals: Floats,
    leverage: Floats,
    weights: Floats,
    scale: float,
    resolution: float,
    reach: float,
    edges: Floats,
    trust: Floats,
    soft: Floats,
    slope: Floats,
    census: Floats,
) -> None:
    """Set each row's weight ψ(r)/r and slope ψ′(r), and add it to the census.

    A residual counts in units of `scale`, or of its rounding error, which is `resolution` at the
    centre, and not at all beyond `reach`.
    `edges` divide the rows into shells by leverage, each with its `trust` and its row of the
    census. A row is shared between its two nearest bins, so the census is continuous in the data.
    """
    for i in range(len(residuals)):
        rounding = resolution**2 * min(leverage[i], FARTHEST_ROUNDING) if weights[i] > 0 else 0.0
        spread = np.sqrt(rounding) if rounding > scale**2 else scale
        size = abs(residuals[i]) / spread
        t = min(size / reach, 1.0) ** 2
        soft[i] = weights[i] * (1 - t) ** 2
        slope[i] = weights[i] * (1 - t) * (1 - 5 * t)
        residual_bin = N_BINS - N_BINS * KNEE / (size + KNEE)
        lower = min(int(residual_bin), N_BINS - 1)
        shell = 0
        while shell < len(edges) and leverage[i] > edges[shell]:
            shell += 1
        census[shell, lower] += weights[i] * (lower + 1 - residual_bin)
        census[shell, lower + 1] += weights[i] * (residual_bin - lower)
        soft[i] *= trust[shell]
        slope[i] *= trust[shell]
