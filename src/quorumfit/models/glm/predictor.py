"""A fitted linear predictor with its uncertainty, and the way back to the user's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Floats, Ints

_FLOAT32_CELLS = 200_000


@dataclass(frozen=True)
class Predictor:
    """Coefficients on the terms 1, (x − origin) / scale and the levels, in the target's units.

    The uncertainty stays in these coordinates, where a large origin costs it no digits.
    """

    origin: Floats
    scale: Floats
    theta: Floats
    covariance: Floats  # of theta / unit, treating rows as independent
    cluster_covariance: Floats  # the same, treating only shards as independent; or empty
    unit: float  # the target's scale, kept apart so that its square cannot overflow
    free: Flags  # the terms that are reported: neither a baseline nor an absent intercept
    estimable: Flags
    seen: Flags  # False for a level without a complete row
    dof: float  # of the residuals
    n_clusters: int

    def coefficients(self, theta: Floats | None = None) -> Floats:
        """Return the coefficients on 1, x and the levels: of this fit, or of other thetas."""
        theta = (self.theta if theta is None else theta).copy()
        numbers = slice(1, 1 + len(self.scale))
        theta[..., 0] -= theta[..., numbers] @ (self.origin / self.scale)
        theta[..., numbers] /= self.scale
        return theta

    def predict(self, levels: Sequence[slice], shares: Floats, block: Block) -> Floats:
        """Return one value a row: NaN for an incomplete one, or for a level that had no rows.

        A level that is `UNSEEN` has the mean effect of its category's `levels`, by their `shares`.
        """
        coefficients = np.where(self.seen, self.coefficients(), np.nan)
        numbers, slopes = block.numbers, coefficients[1 : 1 + len(self.scale)]
        values = np.empty(len(numbers))
        # In one product, NumPy would copy all of a float32 array to float64.
        size = max(_FLOAT32_CELLS // max(len(slopes), 1), 1) if numbers.itemsize == 4 else 2**62
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, len(numbers), size):
                np.matmul(numbers[start : start + size], slopes, out=values[start : start + size])
        values += coefficients[0]
        for codes, span in zip(block.codes.T, levels, strict=True):
            negative: Any = [shares[span] @ self.theta[span], np.nan]  # The codes `UNSEEN` and -1.
            values += np.append(coefficients[span], negative)[codes]
        values[np.isinf(values)] = np.nan
        return values if len(block.rows) == len(values) else values[block.rows]

    def variances(self, numbers: NDArray[Any], levels: Ints) -> Floats:
        """Return each row's variance of prediction, in squared units, given its levels' terms."""
        z = np.column_stack([np.ones(len(numbers)), (numbers - self.origin) / self.scale])
        width = z.shape[1]
        spread = z @ self.covariance[:width, :width] + 2 * self.covariance[levels, :width].sum(1)
        between = self.covariance[levels[:, :, None], levels[:, None, :]].sum(axis=(1, 2))
        return np.einsum("ij,ij->i", z, spread) + between

    def in_units(self, covariance: Floats) -> Floats:
        """Restate a covariance of thetas as one of `coefficients`."""
        own = self.coefficients(self.coefficients(covariance * self.unit).T * self.unit).T
        return np.where(np.outer(self.estimable, self.estimable), own, np.nan)

    def standard_errors(self, clustered: bool = False) -> Floats:
        """Return one for each of `coefficients`; NaN for a term that was not estimated."""
        covariance = self.cluster_covariance if clustered else self.covariance
        n_numbers = len(self.scale)
        at_zero = np.append(1, -self.origin / self.scale)
        variances = covariance.diagonal().copy()
        variances[0] = at_zero @ covariance[: 1 + n_numbers, : 1 + n_numbers] @ at_zero
        errors = np.sqrt(variances.clip(0)) * self.unit
        errors[1 : 1 + n_numbers] /= self.scale
        return np.where(self.estimable, errors, np.nan)
