"""What the model must know of a target's distribution. A family has no state."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

from quorumfit.contracts import Floats


class Likelihood(NamedTuple):
    """Each row's loss and its derivatives: by the predictors, and then by any extra parameters."""

    loss: Floats  # half the deviance
    scores: Floats  # (n_predictors + n_extras, n_rows), of minus the loss
    curvature: Callable[[int, int], Floats]  # one entry of each row's Fisher information


class Family(Protocol):
    """`y` has a row for each row of data: its target, and then an offset if the family has one.

    `eta` has a row for each linear predictor. Nothing here depends on a dispersion, which is the
    variance function's business.
    """

    @property
    def n_predictors(self) -> int: ...

    @property
    def n_extras(self) -> int:
        """The number of further parameters, which no feature moves."""

    @property
    def is_quadratic(self) -> bool:
        """Whether the loss is a square, so that a Newton step is exact and y may be rescaled."""

    def likelihood(self, y: Floats, eta: Floats, extras: Floats) -> Likelihood: ...

    def statistics(self, y: Floats) -> Floats:
        """Return, as rows, the values whose sums tell how well a constant would fit."""

    def null_loss(self, totals: Floats, has_intercept: bool) -> float:
        """Return the loss of the model without features, from the sums of `statistics`."""


@runtime_checkable
class NumericFamily(Family, Protocol):
    """A family of one predictor whose rows are judged by their residuals."""

    def residuals(self, y: Floats, eta: Floats) -> Floats:
        """Return Pearson residuals. `eta` may hold several fits, one a row."""

    def linearized(self, y: Floats) -> Floats:
        """Return the predictor that would fit each row, or a finite value near it."""
