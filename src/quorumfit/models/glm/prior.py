"""The ridge on each term: the user's, or a classifier's default prior."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.design import Design
from quorumfit.models.frame import Frame
from quorumfit.models.glm.newton import NormalEquations

#: Under the default prior all features together move the log odds by about 3.
_PRIOR_VARIANCE = 9.0
#: Slopes are plausible while their mean square is below this many times the prior's variance.
_PLAUSIBLE, _MOST_RELAXATIONS = 1.3, 4


def ridge_of(
    design: Design, frame: Frame, alpha: float | None, gram: Floats | None = None
) -> Floats:
    """Return the penalty on each term. The default one goes by the variances in `gram`."""
    measured, numbers = 1 + np.flatnonzero(~frame.tied), slice(1, design.width)
    if alpha is not None:
        ridge = np.full(len(design), alpha)
        ridge[numbers] /= frame.scale.clip(1e-100, 1e100) ** 2
    else:
        precision = (design.width - 1 + len(design.levels)) / _PRIOR_VARIANCE
        # However many columns there are, a level or a dummy may move the log odds by about one.
        ridge = np.full(len(design), min(precision, 1.0))
        ridge[measured] = precision
        if gram is not None:
            moments = gram / max(gram[0, 0], 1e-300)
            ridge[measured] *= (moments[measured, measured] - moments[0, measured] ** 2).clip(0.1)
    ridge[0] = 0
    return ridge


def relaxed(
    equations: NormalEquations, frame: Frame, parameters: Floats, score: Floats, information: Floats
) -> NormalEquations:
    """Weaken the default prior until the slopes that the data ask for are plausible under it.

    Correlated columns can need large slopes that nearly cancel.
    """
    measured, n_predictors = 1 + np.flatnonzero(~frame.tied), equations.family.n_predictors
    for _ in range(_MOST_RELAXATIONS if len(measured) else 0):
        factor, ridge = equations.factor(information + equations.penalty), equations.ridge.copy()
        step = equations.in_frame(factor.solve(score - equations.shrinkage(parameters)))
        thetas = (parameters + step)[: equations.n_slopes].reshape(n_predictors, -1)
        slopes = equations.family.logits @ thetas[:, measured]  # type: ignore[attr-defined]
        variances = np.square(equations.slope_errors(factor)).sum(axis=1)[measured]
        variances /= min(n_predictors, 2)
        # MacKay's (1992) count of the slopes that the data determine, and not the prior.
        n_determined = np.sum((n_predictors - ridge[measured] * variances).clip(0))
        surprise = np.sum(ridge[measured] * slopes**2) / (n_determined + 2)
        if surprise < _PLAUSIBLE:
            break
        ridge[measured] /= surprise
        equations = equations.with_ridge(ridge)
    return equations
