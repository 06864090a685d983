"""One target column: its classes, its parameters, and their sums over a chunk of rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import helmert

from quorumfit.contracts import Flags, Floats
from quorumfit.models.frame import Chunk
from quorumfit.models.linear.terms import Factor, Terms, mirror
from quorumfit.numerics.softmax import score_labels


def class_basis(n_classes: int) -> Floats:
    """Return the logit of each class per unit of each predictor.

    Two classes have one predictor, their log odds. More have orthonormal contrasts, on which a
    ridge is the same as on one vector a class.
    """
    return np.array([[-0.5], [0.5]]) if n_classes == 2 else helmert(n_classes).T.copy()


@dataclass(frozen=True)
class Head:
    """A softmax over one target's classes.

    Its parameters are one vector: a theta for each predictor, then the *noise*, which for each
    class is the chance that a row is given that label whatever its features.
    """

    column: int
    n_classes: int
    terms: Terms

    @cached_property
    def basis(self) -> Floats:
        return class_basis(self.n_classes)

    @property
    def shown(self) -> Floats:
        """The logits that the user sees, per unit of each predictor."""
        return np.ones((1, 1)) if self.n_classes == 2 else self.basis

    @property
    def size(self) -> int:
        return (self.n_classes - 1) * len(self.terms) + self.n_classes

    def thetas(self, parameters: Floats) -> Floats:
        return parameters[: -self.n_classes].reshape(self.n_classes - 1, -1)

    def noise(self, parameters: Floats) -> Floats:
        return parameters[-self.n_classes :]

    def predictors(self, chunk: Chunk, parameters: Floats) -> Floats:
        return self.terms.multiply_many(chunk, self.thetas(parameters))

    def labels(self, chunk: Chunk) -> np.ndarray:
        return chunk.targets[:, self.column].astype(np.intp)

    def constant(self, shares: Floats) -> Floats:
        """Return the parameters that predict these class shares for every row, without noise."""
        parameters = np.zeros(self.size)
        if 0 in self.terms.natural:
            self.thetas(parameters)[:, 0] = self.predictors_for(shares)
        return parameters

    def predictors_for(self, shares: Floats) -> Floats:
        return np.log(shares) @ self.basis / (self.basis[:, 0] @ self.basis[:, 0])

    @cached_property
    def whole(self) -> Terms:
        """The terms of the whole vector of parameters, with the noise held fixed."""
        terms, offsets = self.terms, len(self.terms) * np.arange(self.n_classes - 1)

        def repeated(values: Floats) -> Floats:
            return np.append(np.tile(values, len(offsets)), np.zeros(self.n_classes))

        order = np.add.outer(terms.sparse, offsets).ravel()
        ridge, rounding = repeated(terms.ridge), repeated(terms.rounding)
        return replace(terms, sparse=order, ridge=ridge, rounding=rounding)

    def factor(self, information: Floats, penalty: float, loose: Flags | None = None) -> Factor:
        """Factor the penalised information of the thetas, and of the noise that is `loose`."""
        if loose is None or not loose.any():
            return self.whole.factor(information, penalty)
        order = np.append(self.whole.sparse, self.size - self.n_classes + np.flatnonzero(loose))
        return replace(self.whole, sparse=order).factor(information, penalty)

    def probabilities(self, predictors: Floats) -> Floats:
        """Return the chance of each true class, with shape (..., n_classes, n_rows)."""
        odds = self.basis @ predictors
        odds -= odds.max(axis=-2, keepdims=True)
        np.exp(np.maximum(odds, -200, out=odds), out=odds)
        odds /= odds.sum(axis=-2, keepdims=True)
        return odds


class Derivatives:
    """Adds up a head's score and information, chunk by chunk."""

    def __init__(self, head: Head, parameters: Floats, with_noise: bool, observed: bool) -> None:
        self._head, self._parameters = head, parameters
        self._with_noise, self._observed = with_noise, observed
        n_classes, n_terms = head.n_classes, len(head.terms)
        self._columns = np.zeros(((n_classes - 1) * (1 + n_classes * with_noise), n_terms))
        self._grams = np.zeros((n_classes * (n_classes - 1) // 2, n_terms, n_terms))
        self._noise_sums = np.zeros((1 + n_classes, n_classes))

    def add(self, chunk: Chunk, weights: Floats, repeats: Floats | None = None) -> Floats:
        """Add rows with these weights, and return each one's likelihood.

        A row that stands for several `repeats` has its squared score counted that many times.
        """
        head, n_rows = self._head, len(weights)
        roots = 1 if repeats is None else np.sqrt(np.maximum(repeats, 1e-300))
        likelihood = np.zeros(n_rows)
        columns, curvature = (np.zeros((len(a), n_rows)) for a in (self._columns, self._grams))
        score_labels(
            head.probabilities(head.predictors(chunk, self._parameters)),
            chunk.targets[:, head.column].copy(),
            weights / roots,
            head.basis.copy(),
            head.noise(self._parameters).copy(),
            self._with_noise,
            self._observed,
            likelihood,
            columns,
            curvature,
            self._noise_sums,
        )
        columns[: head.n_classes - 1] *= roots
        head.terms.add_transposed_many(chunk, columns, self._columns)
        for row_weights, gram in zip(curvature, self._grams, strict=True):
            head.terms.add_gram(chunk, row_weights, gram)
            if head.n_classes > 2:  # Between two predictors, the curvature has either sign.
                gram *= -1
                head.terms.add_gram(chunk, -row_weights, gram)
                gram *= -1
        return likelihood

    def score(self) -> Floats:
        return np.append(self._columns[: self._head.n_classes - 1], self._noise_sums[0])

    def information(self) -> Floats:
        n_classes, n_terms, size = self._head.n_classes, len(self._head.terms), self._head.size
        lower, grams = np.zeros((size, size)), iter(self._grams)
        spans = [slice(d * n_terms, (d + 1) * n_terms) for d in range(n_classes - 1)]
        for d, rows in enumerate(spans):
            for columns in spans[:d]:
                lower[rows, columns] = mirror(next(grams))
            lower[rows, rows] = next(grams)
        if self._with_noise:
            cross = self._columns[n_classes - 1 :].reshape(n_classes - 1, n_classes, n_terms)
            lower[-n_classes:] = np.hstack([*cross, self._noise_sums[1:]])
        return mirror(lower)
