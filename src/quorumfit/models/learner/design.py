"""Turns encoded rows into the plain arrays that a learner expects."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Block, Floats, Layout


@dataclass(frozen=True)
class Design:
    """The numbers come first, then a dummy for each level of a category but its first."""

    n_levels: tuple[int, ...]
    classes: NDArray[Any] | None = None  # the labels, for a classifier
    flat_target: bool = True  # False keeps a lone target as a column

    def features(self, numbers: NDArray[Any], codes: NDArray[np.int32]) -> Floats:
        dummies = [codes[:, [j]] == np.arange(1, n) for j, n in enumerate(self.n_levels)]
        return np.asarray(np.hstack([numbers, *dummies]) if dummies else numbers, dtype=np.float64)

    def n_features(self, layout: Layout) -> int:
        return layout.n_numbers + sum(max(n - 1, 0) for n in self.n_levels)

    def target(self, targets: Floats) -> NDArray[Any] | None:
        if targets.shape[1] == 0:
            return None
        if self.classes is not None:
            return self.classes[targets[:, 0].astype(np.intp)]
        return targets[:, 0] if self.flat_target and targets.shape[1] == 1 else targets

    def rows(self, block: Block) -> Floats:
        """Return the features of a block's rows. An incomplete row holds a NaN or an infinity."""
        whole = len(block.rows) == len(block.numbers) and (np.diff(block.rows) > 0).all()
        rows = slice(None) if whole else block.rows
        features = self.features(block.numbers[rows], block.codes[rows])
        if self.n_levels:
            features[(block.codes[rows] < 0).any(axis=1)] = np.nan
        return features

    def rows_and_targets(self, block: Block) -> Floats:
        return np.hstack([self.rows(block), block.targets[block.rows]])


@dataclass(frozen=True)
class Apply:
    """Calls one of a fitted learner's methods on a block. An incomplete row gets NaN or None."""

    learner: Any
    method: str
    design: Design

    def __call__(self, block: Block) -> NDArray[Any]:
        method, X = getattr(self.learner, self.method), self.design.rows(block)
        if len(X) and np.isfinite(X).all():
            return np.asarray(method(X))
        complete = np.isfinite(X).all(axis=1)
        # Learners refuse an empty array, so a spare row supplies the result's shape and type.
        results = np.asarray(method(np.vstack([X[complete], np.zeros(X.shape[1])])))[:-1]
        gap = np.nan if results.dtype.kind in "fiu" else None
        filled = np.full((len(X), *results.shape[1:]), gap) if len(X) else results
        filled[complete] = results
        return filled
