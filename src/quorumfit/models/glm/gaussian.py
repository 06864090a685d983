"""Least squares."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.glm.family import Likelihood


@dataclass(frozen=True)
class Gaussian:
    n_predictors = 1
    n_extras = 0
    is_quadratic = True
    prior_score = 0.0
    unit_words = ""

    def likelihood(self, y: Floats, eta: Floats, extras: Floats) -> Likelihood:
        residuals = self.residuals(y, eta)
        return Likelihood(residuals[0] ** 2 / 2, residuals, lambda a, b: np.ones(len(y)))

    def admits(self, y: Floats) -> Flags:
        return np.ones(len(y), dtype=bool)

    def adapted(self, y: Floats, shares: Floats) -> "Gaussian":
        return self

    def mean(self, eta: Floats) -> Floats:
        return eta

    def deviations(self, eta: Floats) -> float:
        return 1.0

    def residuals(self, y: Floats, eta: Floats) -> Floats:
        return y[:, 0] - eta

    def linearized(self, y: Floats) -> Floats:
        return y[:, 0]

    def statistics(self, y: Floats, offsets: Floats | None = None) -> Floats:
        return np.array([np.ones(len(y)), y[:, 0], y[:, 0] ** 2])

    def null_loss(self, totals: Floats, has_intercept: bool) -> float:
        weight, total, squares = totals
        return (squares - has_intercept * total**2 / max(weight, 1e-300)) / 2
