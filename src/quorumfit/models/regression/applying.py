"""What a fitted regression says of a block of rows. Workers run these without scikit-learn."""

from typing import Any

import numpy as np

from quorumfit.contracts import Block, Floats, Ints
from quorumfit.models.regression.problem import rounding_growth
from quorumfit.models.regression.result import RegressionFit

_PIECE_CELLS = 200_000


def pairs(fit: RegressionFit, starts: Ints, block: Block) -> Floats:
    """Return each row's response and prediction."""
    return np.column_stack([block.targets[block.rows, 0], fit.linear.predict(starts, block)])


def scores(fit: RegressionFit, starts: Ints, block: Block) -> Floats:
    """Return the size of each row's residual, in scales."""
    observed, predicted = block.targets[block.rows, 0], fit.linear.predict(starts, block)
    spread: Any = fit.scale
    with np.errstate(over="ignore", invalid="ignore"):
        if not fit.scale:  # Rounding is all that is left, and it grows with a row's leverage.
            z = (block.numbers[block.rows] - fit.center) / fit.linear.scale
            spread = fit.resolution * rounding_growth(np.einsum("ij,ij->i", z, z))
        return np.where(np.isinf(observed), np.nan, np.abs(observed - predicted) / spread)


def intervals(fit: RegressionFit, starts: Ints, width: float, block: Block) -> Floats:
    """Return limits that lie `width` errors of prediction to either side."""
    linear, predicted = fit.linear, fit.linear.predict(starts, block)
    variances = np.empty(len(predicted))
    size = max(_PIECE_CELLS // ((1 + len(linear.scale)) * (1 + len(starts))), 1)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(predicted), size):
            rows = block.rows[start : start + size]
            levels = block.codes[rows].clip(0) + starts
            variances[start : start + size] = linear.variances(block.numbers[rows], levels)
        noise = np.square(fit.scale / linear.unit)
        margin = width * linear.unit * np.sqrt(variances.clip(0) + noise)
        return np.column_stack([predicted - margin, predicted + margin])
