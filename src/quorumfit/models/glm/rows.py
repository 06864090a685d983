"""Some rows' targets, and what an estimate predicts of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.models.glm.family import Likelihood

Value = TypeVar("Value")


class _cached(Generic[Value]):
    """A `cached_property` without Python 3.11's lock, under which the shards would take turns."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, owner: Any, _: Any = None) -> Value:
        value = vars(owner)[self._compute.__name__] = self._compute(owner)
        return value


@dataclass
class Rows:
    """The family's functions of these rows, which allow for any `precisions`."""

    family: Any
    y: Floats
    eta: Floats
    extras: Floats
    leverage: Floats
    ratios: Floats | None = None  # of each row's noise to that of other levels
    precisions: Floats | None = None

    def moved(self, shifts: Floats) -> "Rows":
        eta = self.eta + shifts
        return Rows(
            self.family, self.y, eta, self.extras, self.leverage, self.ratios, self.precisions
        )

    def take(self, chosen: Ints) -> "Rows":
        ratios, precisions = (a if a is None else a[chosen] for a in (self.ratios, self.precisions))
        y, eta = self.y.take(chosen, axis=0), self.eta.take(chosen, axis=1)
        return Rows(self.family, y, eta, self.extras, self.leverage[chosen], ratios, precisions)

    @_cached
    def likelihood(self) -> Likelihood:
        own = self.family.likelihood(self.y, self.eta, self.extras)
        return own if self.precisions is None else own.times(self.precisions)

    @_cached
    def residuals(self) -> Floats:
        own = self.family.residuals(self.y, self.eta[0])
        return own if self.precisions is None else own * np.sqrt(self.precisions)

    @_cached
    def pearson(self) -> Floats:
        """The scores, in their standard deviations at unit dispersion."""
        if self.family.is_quadratic:
            return self.residuals
        return self.likelihood.scores[0] / np.sqrt(self.likelihood.curvature(0, 0))

    def deviations(self) -> Any:
        own = self.family.deviations(self.eta[0])
        return own if self.precisions is None else own / np.sqrt(self.precisions)

    def statistics(self, offsets: Floats | None = None) -> Floats:
        own = self.family.statistics(self.y, offsets)
        return own if self.precisions is None else own * self.precisions
