"""Fisher scoring for one head, in which label noise is fitted only once the data show it."""

from functools import partial

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.linear.terms import Factor
from quorumfit.models.logistic.head import Head
from quorumfit.models.logistic.problem import Problem
from quorumfit.numerics.anderson import Anderson

#: The chi-square with which noise enters the model, and that below which it leaves. Where the
#: signal is weak, noise and steepness cannot be told apart, and a plain fit is the right one.
_ENTERS, _LEAVES = 13.0, 6.0
_MAX_SWITCHES = 3
_MOST_NOISE = 0.9


class Ascent:
    """Takes one head's steps."""

    def __init__(self, problem: Problem, head: Head, start: Floats) -> None:
        self.head, self._max_outliers = head, problem.max_outliers
        self._least = np.full(head.n_classes, problem.least_noise)
        self.is_noisy = bool(head.noise(start).any())
        self._n_switches = 0 if problem.can_fit_noise(head) else _MAX_SWITCHES
        self.may_lose = False  # whether the latest step gave up noise, and so some likelihood
        self.factor: Factor | None = None  # of the latest step
        self._anderson = Anderson()

    def floored(self, parameters: Floats) -> Floats:
        parameters = parameters.copy()
        noise = self.head.noise(parameters)
        np.maximum(noise, self._least, out=noise)
        return parameters

    def step(
        self,
        parameters: Floats,
        score: Floats,
        information: Floats,
        shares: Floats,
        unit: float,
        is_steady: bool,
    ) -> Floats:
        """Return the next step.

        `unit` is the weight of one row. `is_steady` says that the last step was a short one, on
        the same rows.
        """
        ridge, noise = self.head.whole.ridge, self.head.noise(parameters)
        solve = partial(self._bounded, noise, score - ridge * parameters, information)
        # No more than max_outliers of the labels of a class may be wrong, however rare it is.
        most = np.minimum(self._max_outliers * shares / (1 - shares + 1e-12), _MOST_NOISE * shares)
        if self._n_switches < _MAX_SWITCHES:
            gap = solve(most)[0] - solve(self._least)[0]
            chi_square = (gap @ information @ gap + ridge @ gap**2) / unit
            if self.is_noisy != (chi_square > (_LEAVES if self.is_noisy else _ENTERS)):
                self.is_noisy, self._n_switches = not self.is_noisy, self._n_switches + 1
        # Near zero noise, a few very unlikely labels ask for far too much of it.
        most = np.minimum(most, 2 * noise + 0.05 * shares) * self.is_noisy
        self.may_lose = bool((noise > np.maximum(most, self._least)).any())
        step, self.factor = solve(most)
        if not (self.is_noisy and is_steady):
            self._anderson.reset()
            return step
        # Unless the noise is just as the model has it, scoring zigzags in noise and steepness.
        step = self._anderson.improve(parameters, step, information + np.diag(ridge))
        ahead = self.head.noise(step)
        ahead[:] = np.clip(noise + ahead, self._least, np.maximum(most, self._least)) - noise
        return step

    def _bounded(
        self, noise: Floats, score: Floats, information: Floats, most: Floats
    ) -> tuple[Floats, Factor]:
        """Solve for the step, pinning each class's noise that would leave its bounds."""
        head, loose, most = self.head, most > self._least, np.maximum(most, self._least)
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
