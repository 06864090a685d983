"""The loops over a chunk's residuals for which NumPy would make many temporaries."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH

#: Past this leverage, a billion scales out, a row is wild and its rounding excuses no more.
_FARTHEST_ROUNDING = 1e18


@kernel(fastmath=FAST_MATH)
def ramps(xs: Floats, knots: Floats, values: Floats, growth: float) -> Floats:
    """Interpolate between a few knots, and go on past the last at the rate `growth`.

    A sum of ramps vectorises, which the search of `np.interp` does not.
    """
    out = np.empty(len(xs))
    for i in range(len(xs)):
        out[i] = values[0] + growth * max(xs[i] - knots[-1], 0.0)
    for k in range(len(knots) - 1):
        start, width = knots[k], knots[k + 1] - knots[k]
        slope = (values[k + 1] - values[k]) / width if width > 0 else 0.0
        for i in range(len(xs)):
            out[i] += slope * min(max(xs[i] - start, 0.0), width)
    return out


@kernel(fastmath=FAST_MATH)
def raise_to_rounding(scales: Floats, leverage: Floats, resolution: float) -> None:
    """Raise each scale to the rounding error of its row, which is `resolution` at the centre."""
    for i in range(len(scales)):
        own = leverage[i] if leverage[i] < _FARTHEST_ROUNDING else _FARTHEST_ROUNDING
        scales[i] = max(scales[i], resolution * np.sqrt(1 + own))


@kernel(fastmath=FAST_MATH)
def add_weighted_sums(
    eligible: Floats, robust: Floats, losses: Floats, scores: Floats, scales: Floats, sums: Floats
) -> None:
    """Add the rows' loss, weight, count, squared scores, variance and its square to `sums`."""
    loss = total = count = squares = variances = fourth_powers = 0.0
    for i in range(len(eligible)):
        weight, variance = eligible[i] * robust[i], scales[i] ** 2
        loss, total = loss + weight * losses[i], total + weight
        count += eligible[i] if robust[i] > 0 else 0.0
        variances += weight * variance
        fourth_powers += weight * variance**2
    for own in scores:
        for i in range(len(eligible)):
            squares += eligible[i] * (robust[i] * own[i]) ** 2
    for at, value in enumerate((loss, total, count, squares, variances, fourth_powers)):
        sums[at] += value


@kernel(fastmath=FAST_MATH)
def calibration_sums(
    curvatures: Floats, fitted: Floats, residuals: Floats, weights: Floats, scales: Floats
) -> Floats:
    """Return the Gram matrix of √curvature, that times the fitted value, and the residual."""
    s00 = s10 = s11 = s20 = s21 = s22 = 0.0
    for i in range(len(fitted)):
        weight, one, residual = weights[i] / scales[i] ** 2, np.sqrt(curvatures[i]), residuals[i]
        along = one * fitted[i]
        s00, s10, s11 = s00 + weight * one**2, s10 + weight * one * along, s11 + weight * along**2
        pull = weight * residual
        s20, s21, s22 = s20 + pull * one, s21 + pull * along, s22 + pull * residual
    sums = np.empty((3, 3))
    for at, value in enumerate((s00, s10, s20, s10, s11, s21, s20, s21, s22)):
        sums[at // 3, at % 3] = value
    return sums
