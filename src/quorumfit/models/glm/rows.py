"""Some rows' targets, and what an estimate predicts of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.models.glm.family import Likelihood


@dataclass(frozen=True)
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
        return replace(self, eta=self.eta + shifts)

    def take(self, chosen: Ints) -> "Rows":
        ratios, precisions = (a if a is None else a[chosen] for a in (self.ratios, self.precisions))
        y, eta = self.y.take(chosen, axis=0), self.eta.take(chosen, axis=1)
        return Rows(self.family, y, eta, self.extras, self.leverage[chosen], ratios, precisions)

    @cached_property
    def likelihood(self) -> Likelihood:
        own = self.family.likelihood(self.y, self.eta, self.extras)
        return own if self.precisions is None else own.times(self.precisions)

    @cached_property
    def residuals(self) -> Floats:
        own = self.family.residuals(self.y, self.eta[0])
        return own if self.precisions is None else own * np.sqrt(self.precisions)

    @cached_property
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
