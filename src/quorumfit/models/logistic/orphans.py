"""Gives a fair trial to the levels and dummies whose rows all lie in distrusted shells.

The other rows know nothing of such a term, so they cannot foretell its labels, and it would stay
distrusted for ever. It gets an effect from its own rows, and a shell in which to prove itself.
"""

from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.frame import Chunk
from quorumfit.models.logistic.problem import PerHead, Problem, shares_of
from quorumfit.models.screens import require, require_finite

_DISTRUSTED_SHARE = 0.8
_FEWEST_ROWS = 5


@dataclass(frozen=True)
class Strays:
    """Sums over the distrusted rows of each level and dummy."""

    totals: Floats  # (n_terms,): the weight of all its rows, trusted or not
    classes: PerHead  # (n_classes, n_terms): the weight of each label
    predictors: PerHead  # (n_classes - 1, n_terms)

    @classmethod
    def none(cls, problem: Problem) -> "Strays":
        n_terms = len(problem.terms)
        classes = tuple(np.zeros((head.n_classes, n_terms)) for head in problem.heads)
        return cls(np.zeros(n_terms), classes, tuple(one[1:].copy() for one in classes))

    def add(self, problem: Problem, parameters: PerHead, chunk: Chunk, trust: Floats) -> None:
        """Add a chunk, given the trust in each of its rows."""
        is_set = np.isclose(chunk.z, 1) & np.append(False, problem.frame.tied)
        members, weights = replace(chunk, z=is_set * 1.0), chunk.weights * (trust == 0)
        problem.terms.add_transposed(members, chunk.weights, self.totals)
        for h, head in enumerate(problem.heads):
            labels = np.arange(head.n_classes)[:, None] == head.labels(chunk)
            predictors = head.predictors(chunk, parameters[h])
            problem.terms.add_transposed_many(members, labels * weights, self.classes[h])
            problem.terms.add_transposed_many(members, predictors * weights, self.predictors[h])

    def screen(self, problem: Problem, weight: float) -> None:
        blank = Strays.none(problem)
        for own, like in zip(self._arrays(), blank._arrays(), strict=True):
            require_finite(own, like.shape, "count of far rows")
        counts = np.vstack([self.totals, *self.classes])
        require(
            0 <= counts.min() <= counts.max() <= weight * (1 + 1e-9), "it has too many far rows"
        )

    def _arrays(self) -> list[Floats]:
        return [self.totals, *self.classes, *self.predictors]


def adopt(
    problem: Problem, parameters: PerHead, strays: list[Strays]
) -> tuple[PerHead, Floats] | None:
    """Return parameters that centre each orphan on its own labels, and the axis of their rows."""
    totals = np.sum([one.totals for one in strays], axis=0)
    weights = np.sum([one.classes[0] for one in strays], axis=(0, 1))
    is_orphan = weights >= np.maximum(_DISTRUSTED_SHARE * totals, _FEWEST_ROWS * problem.row_weight)
    # The same rows can be orphans of several columns, and must not be moved twice.
    dummies = slice(1, 1 + len(problem.frame.tied))
    span = max([dummies, *problem.terms.levels], key=lambda span: weights[span] @ is_orphan[span])
    orphans = span.start + np.flatnonzero(is_orphan[span])
    if len(orphans) == 0:
        return None
    adopted = tuple(own.copy() for own in parameters)
    for h, head in enumerate(problem.heads):
        classes = np.sum([one.classes[h][:, orphans] for one in strays], axis=0)
        means = np.sum([one.predictors[h][:, orphans] for one in strays], axis=0) / weights[orphans]
        wanted = head.predictors_for(shares_of(classes.T, problem.row_weight / 2)).T
        for theta, shift in zip(head.thetas(adopted[h]), wanted - means, strict=True):
            theta[orphans] += shift
            theta[:] = problem.terms.without_baselines(theta)
    axis = np.zeros(len(problem.terms))
    axis[orphans] = 1
    return adopted, axis
