"""Sums over rows of a family's scores and curvatures, parameter by parameter."""

from collections.abc import Callable

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.design import Design, mirror
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.family import Family


def score_of(design: Design, chunk: Chunk, family: Family, scores: Floats) -> Floats:
    """Return the sum over rows of their `scores` times the design, parameter by parameter."""
    slopes = [design.rmatvec(chunk, one) for one in scores[: family.n_predictors]]
    return np.concatenate([*slopes, scores[family.n_predictors :].sum(axis=1)])


class MatrixSum:
    """Adds up a matrix with a row and a column for each parameter, such as the information."""

    def __init__(self, design: Design, family: Family) -> None:
        self._design, self._last, self._n_extras = design, family.n_predictors, family.n_extras
        self._blocks = np.zeros((self._last * (self._last + 1) // 2, len(design), len(design)))
        self._border = np.zeros((self._n_extras, self._last * len(design) + self._n_extras))

    def add(self, chunk: Chunk, entry: Callable[[int, int], Floats], weights: Floats) -> None:
        """Add rows whose own matrix, by predictors and extras, has `entry(a, b)` for a ≥ b."""
        design, last, blocks = self._design, self._last, iter(self._blocks)
        for a in range(last):
            for b in range(a + 1):
                design.add_gram(chunk, weights * entry(a, b), next(blocks))
        for j, row in enumerate(self._border):
            sums = [design.rmatvec(chunk, weights * entry(last + j, b)) for b in range(last)]
            sums.append(np.array([weights @ entry(last + j, last + k) for k in range(j + 1)]))
            row[: last * len(design) + j + 1] += np.concatenate(sums)

    def total(self) -> Floats:
        if self._last == 1 and not self._n_extras:
            return mirror(self._blocks[0])
        size, blocks = len(self._design), iter(self._blocks)
        lower = np.zeros((self._border.shape[1],) * 2)
        for a in range(self._last):
            for b in range(a + 1):
                block = next(blocks) if a == b else mirror(next(blocks))
                lower[a * size : (a + 1) * size, b * size : (b + 1) * size] = block
        lower[self._last * size :] = self._border
        return mirror(lower)
