"""Fisher scoring for one head, in which label noise is fitted only once the data show it."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.linear.terms import Factor
from quorumfit.models.logistic.head import Head

#: The chi-square with which noise enters the model, and that below which it leaves. Where the
#: signal is weak, noise and steepness cannot be told apart, and a plain fit is the right one.
_ENTERS, _LEAVES = 20.0, 12.0
_MAX_SWITCHES = 3
_MOST_NOISE = 0.9


class Ascent:
    """Takes one head's steps. `least` is the noise that bounds any one row's loss."""

    def __init__(self, head: Head, start: Floats, max_outliers: float, least: Floats) -> None:
        self._head, self._max_outliers, self._least = head, max_outliers, least
        self._is_noisy = bool(head.noise(start).any())
        self._n_switches = 0 if max_outliers else _MAX_SWITCHES
        self.factor: Factor | None = None  # of the latest step

    def floored(self, parameters: Floats) -> Floats:
        parameters = parameters.copy()
        noise = self._head.noise(parameters)
        np.maximum(noise, self._least, out=noise)
        return parameters

    def step(
        self, parameters: Floats, score: Floats, information: Floats, shares: Floats, unit: float
    ) -> Floats:
        """Return the next step. `unit` is the weight of one row."""
        score = score - self._head.whole.ridge * parameters
        noise = self._head.noise(parameters)
        plain, plain_factor = self._bounded(noise, score, information, self._least)
        if not self._is_noisy and self._n_switches >= _MAX_SWITCHES:
            self.factor = plain_factor
            return plain
        # No more than max_outliers of the labels of a class may be wrong, however rare it is.
        most = np.minimum(self._max_outliers * shares / (1 - shares + 1e-12), _MOST_NOISE * shares)
        noisy, noisy_factor = self._bounded(
            noise, score, information, np.maximum(most, self._least)
        )
        gap = noisy - plain
        penalised = gap @ information @ gap + self._head.whole.ridge @ gap**2
        is_shown = penalised / unit > (_LEAVES if self._is_noisy else _ENTERS)
        if is_shown != self._is_noisy and self._n_switches < _MAX_SWITCHES:
            self._is_noisy, self._n_switches = is_shown, self._n_switches + 1
        step, self.factor = (noisy, noisy_factor) if self._is_noisy else (plain, plain_factor)
        return step

    def _bounded(
        self, noise: Floats, score: Floats, information: Floats, most: Floats
    ) -> tuple[Floats, Factor]:
        """Solve for the step, pinning each class's noise that would leave its bounds."""
        head, loose = self._head, most > self._least
        target = self._least.copy()
        while True:
            pinned = np.zeros(head.size)
            head.noise(pinned)[~loose] = (target - noise)[~loose]
            factor = head.factor(information, 1.0, loose)
            step = pinned + factor.solve(score - information @ pinned)
            wanted = noise + head.noise(step)
            outside = loose & ((wanted < self._least) | (wanted > most))
            if not outside.any():
                return step, factor
            target[outside] = wanted.clip(self._least, most)[outside]
            loose = loose & ~outside
