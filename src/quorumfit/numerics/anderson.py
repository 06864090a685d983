"""Anderson's acceleration of a fixed-point iteration, for when each step costs a round."""

from collections import deque

import numpy as np

from quorumfit.contracts import Floats

_MEMORY = 4
#: An extrapolation may be this many times as long as the plain step.
_BOLDEST = 6.0


class Anderson:
    """Remembers the last few steps, and extrapolates to where they would end."""

    def __init__(self) -> None:
        self._past: deque[tuple[Floats, Floats]] = deque(maxlen=_MEMORY)

    def reset(self) -> None:
        self._past.clear()

    def improve(self, point: Floats, step: Floats, metric: Floats) -> Floats:
        """Return a better step from `point`. Lengths are those of the quadratic form `metric`."""
        length = step @ metric @ step
        if self._past and length > self._past[-1][1] @ metric @ self._past[-1][1]:
            self.reset()
        self._past.append((point + step, step))
        if len(self._past) == 1:
            return step
        past = np.array(self._past)
        ends, steps = (past[-1] - past[:-1]).swapaxes(0, 1)
        stretched = steps @ metric
        normal = stretched @ steps.T
        # The damping keeps the answer a smooth function of the data when steps are nearly parallel.
        normal.flat[:: len(normal) + 1] = normal.diagonal() * (1 + 1e-4) + 1e-300
        better = step - np.linalg.solve(normal, stretched @ step) @ ends
        # A step backwards would lead to a saddle, which plain steps run away from.
        is_safe = better @ metric @ step > 0 and better @ metric @ better <= _BOLDEST**2 * length
        return better if is_safe else step
