"""What the model must know of a target's distribution. A family has no state."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

from quorumfit.contracts import Flags, Floats


class Likelihood(NamedTuple):
    """Each row's loss and its derivatives: by the predictors, and then by any extra parameters."""

    loss: Floats  # half the deviance
    scores: Floats  # (n_predictors + n_extras, n_rows), of minus the loss
    curvature: Callable[[int, int], Floats]  # one entry of each row's Fisher information
    observed: Callable[[int, int], Floats] | None = None  # the loss's own curvature, if it differs

    def times(self, weights: Floats) -> "Likelihood":
        loss, scores, expected, observed = self
        return Likelihood(
            loss * weights,
            scores * weights,
            lambda a, b: expected(a, b) * weights,
            observed and (lambda a, b: observed(a, b) * weights),
        )


class Family(Protocol):
    """`y` has a row for each row of data: its target comes first.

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

    @property
    def prior_score(self) -> float:
        """What Jeffreys' prior adds to the score of a site's level, if that is a constant."""

    @property
    def unit_words(self) -> str:
        """What follows a difference between two predictors, in a message."""

    def likelihood(self, y: Floats, eta: Floats, extras: Floats) -> Likelihood: ...

    def statistics(self, y: Floats, offsets: Floats | None = None) -> Floats:
        """Return, as rows, the values whose sums tell how well a constant would fit."""

    def null_loss(self, totals: Floats, has_intercept: bool) -> float:
        """Return the loss of the model without features, from the sums of `statistics`."""


@runtime_checkable
class NumericFamily(Family, Protocol):
    """A family of one predictor whose rows are judged by their residuals."""

    def admits(self, y: Floats) -> Flags:
        """Flag the targets that the family can have."""

    def adapted(self, y: Floats, shares: Floats) -> "NumericFamily":
        """Return the family for a weighted sample of targets, or refuse them."""

    def mean(self, eta: Floats) -> Floats: ...

    def deviations(self, eta: Floats) -> Floats | float:
        """Return the change of the target that changes a residual by one."""

    def residuals(self, y: Floats, eta: Floats) -> Floats:
        """Return residuals of about one variance. `eta` may hold several fits, one a row."""

    def linearized(self, y: Floats) -> Floats:
        """Return the predictor that would fit each row, or a finite value near it."""
