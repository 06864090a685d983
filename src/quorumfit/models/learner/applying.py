"""Applies a fitted learner to encoded rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.linear_model import LinearRegression

from quorumfit.contracts import Block, Floats
from quorumfit.models.learner.design import Design

#: Rows that must be converted or expanded come this many cells at a time.
_PIECE_CELLS = 2**18


@dataclass(frozen=True)
class Apply:
    """Calls one of a fitted learner's methods on a block. An incomplete row gets NaN or None."""

    learner: Any
    method: str
    design: Design

    def __call__(self, block: Block) -> NDArray[Any]:
        design, n_rows = self.design, len(block.rows)
        is_product = getattr(type(self.learner), self.method, None) is LinearRegression.predict
        apply = self._multiply if is_product else self._delegate
        size = max(_PIECE_CELLS // (block.numbers.shape[1] + sum(design.n_levels)), 256)
        if n_rows <= size or (block.numbers.dtype == np.float64 and not design.n_levels):
            return apply(design.rows(block))
        pieces = (slice(start, start + size) for start in range(0, n_rows, size))
        return np.concatenate([apply(design.rows(block, some)) for some in pieces])

    def _multiply(self, X: Floats) -> Floats:
        """Predict as most linear models do. A gap shows in the result, so X needs no check."""
        with np.errstate(over="ignore", invalid="ignore"):
            values = X @ self.learner.coef_.T
            values += self.learner.intercept_
        values[np.isinf(values)] = np.nan
        return values

    def _delegate(self, X: Floats) -> NDArray[Any]:
        method = getattr(self.learner, self.method)
        if len(X) and _is_surely_finite(X):
            with config_context(assume_finite=True):  # or the learner would look again
                return np.asarray(method(X))
        complete = np.isfinite(X).all(axis=1)
        # Learners refuse an empty array, so a spare row supplies the result's shape and type.
        results = np.asarray(method(np.vstack([X[complete], np.zeros(X.shape[1])])))[:-1]
        if complete.all():
            return results
        gap = np.nan if results.dtype.kind in "fiu" else None
        filled = np.full((len(X), *results.shape[1:]), gap)
        filled[complete] = results
        return filled


def _is_surely_finite(X: Floats) -> bool:
    """One BLAS product, several times as fast as `isfinite`. Huge cells also make it say no."""
    cells = X.ravel("K")
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(cells @ cells))
