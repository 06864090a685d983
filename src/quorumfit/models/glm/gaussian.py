"""Least squares."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.glm.family import Likelihood


@dataclass(frozen=True)
class Gaussian:
    n_predictors = 1
    n_extras = 0
    is_quadratic = True

    def likelihood(self, y: Floats, eta: Floats, extras: Floats) -> Likelihood:
        residuals = self.residuals(y, eta)
        return Likelihood(residuals[0] ** 2 / 2, residuals, lambda a, b: np.ones(len(y)))

    def residuals(self, y: Floats, eta: Floats) -> Floats:
        return y[:, 0] - eta

    def linearized(self, y: Floats) -> Floats:
        return y[:, 0]

    def statistics(self, y: Floats) -> Floats:
        return np.array([np.ones(len(y)), y[:, 0], y[:, 0] ** 2])

    def null_loss(self, totals: Floats, has_intercept: bool) -> float:
        weight, total, squares = totals
        return (squares - has_intercept * total**2 / max(weight, 1e-300)) / 2
