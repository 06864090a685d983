"""Counts and amounts: a log link, and a variance that is a power of the mean.

The power is 1 for Poisson's family and 2 for the Gamma. Between them, amounts can be zero.
"""

from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Flags, Floats, TooFewRows
from quorumfit.models.glm.family import Likelihood

_FARTHEST = 100.0  # in the log mean, so that squares stay finite


@dataclass(frozen=True)
class Tweedie:
    power: float
    quantum: float = 1.0  # the least target that is not zero

    n_predictors = 1
    n_extras = 0
    is_quadratic = False
    unit_words = " in the log mean"

    @property
    def prior_score(self) -> float:
        return (2 - self.power) / 2 * self.quantum ** (2 - self.power)

    def admits(self, y: Floats) -> Flags:
        return y > 0 if self.power == 2 else y >= 0

    def adapted(self, y: Floats, shares: Floats) -> "Tweedie":
        for is_wrong, what, remedy in (
            (y < 0, "negative", 'RobustRegression (family "gaussian")'),
            (~self.admits(y), "zero or negative", 'the family "tweedie" or "poisson"'),
        ):
            if 2 * shares @ is_wrong > shares.sum():
                raise ValueError(
                    f"Most targets are {what}, which this family cannot fit. Use {remedy}."
                )
        positive = y[y > 0]
        is_whole = 2 * np.count_nonzero(positive % 1) <= len(positive)
        return replace(self, quantum=1.0 if is_whole else float(positive.min()))

    def mean(self, eta: Floats) -> Floats:
        return np.exp(np.clip(eta, -_FARTHEST, _FARTHEST))

    def likelihood(self, y: Floats, eta: Floats, extras: Floats) -> Likelihood:
        mean, power = self.mean(eta[0]), self.power
        ratios, weights = np.maximum(y[:, 0], 0) / mean, mean ** (2 - power)
        return Likelihood(
            weights * self._unit_loss(ratios),
            (weights * (ratios - 1))[None],
            lambda a, b: weights,
            lambda a, b: weights * (2 - power + (power - 1) * ratios),
        )

    def _unit_loss(self, ratios: Floats) -> Floats:
        """Return half the deviance of these targets from a mean of one."""
        logs = np.log(np.maximum(ratios, 1e-200))
        loss = ratios * _box_cox(ratios, logs, 1 - self.power)
        loss -= _box_cox(ratios, logs, 2 - self.power)
        return np.maximum(loss, 0)

    def deviations(self, eta: Floats) -> Floats:
        return self._deviations(self.mean(eta))

    def _deviations(self, mean: Floats) -> Floats:
        """The quantum keeps one rare event from being a large residual."""
        return (mean + self.quantum) ** (self.power / 2)

    def residuals(self, y: Floats, eta: Floats) -> Floats:
        """Pearson's residual is bounded below the mean, so there the deviance's is taken."""
        mean = self.mean(eta)
        ratios = np.maximum(y[:, 0], 0) / mean
        below = np.minimum(ratios, 1)
        relative = ratios - below - np.sqrt(2 * self._unit_loss(below))
        return np.where(self.admits(y[:, 0]), relative * mean / self._deviations(mean), -np.inf)

    def linearized(self, y: Floats) -> Floats:
        return np.log(np.maximum(y[:, 0], 0) + self.quantum / 2)

    def statistics(self, y: Floats, offsets: Floats | None = None) -> Floats:
        eta = np.zeros(len(y)) if offsets is None else offsets
        loss, _, curvature, _ = self.likelihood(y, eta[None], np.empty(0))
        return np.array(
            [curvature(0, 0), curvature(0, 0) * np.maximum(y[:, 0], 0) / self.mean(eta), loss]
        )

    def null_loss(self, totals: Floats, has_intercept: bool) -> float:
        weight, total, loss = totals
        if not total > 0:
            raise TooFewRows("Every target that counts is zero, so no rate can be estimated.")
        return float(loss - has_intercept * weight * self._unit_loss(total / weight))


def _box_cox(values: Floats, logs: Floats, power: float) -> Floats:
    if power == 1:
        return values - 1
    return np.expm1(power * logs) / power if power else logs
