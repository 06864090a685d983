"""Turns encoded rows into the plain arrays that a learner expects."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import UNSEEN, Block, Floats, Layout


@dataclass(frozen=True)
class Design:
    """The numbers come first, then a dummy for each level of a category but its first."""

    n_levels: tuple[int, ...]
    classes: NDArray[Any] | None = None  # the labels, for a classifier
    flat_target: bool = True  # False keeps a lone target as a column
    shares: tuple[Floats, ...] = ()  # of each category's rows, by level

    def features(self, numbers: NDArray[Any], codes: NDArray[np.int32]) -> Floats:
        if not self.n_levels:
            return np.asarray(numbers, dtype=np.float64)
        dummies = [codes[:, [j]] == np.arange(1, n) for j, n in enumerate(self.n_levels)]
        for j in np.flatnonzero((codes == UNSEEN).any(axis=0)):
            dummies[j] = np.where(codes[:, [j]] == UNSEEN, self.shares[j][1:], dummies[j])
        return np.hstack([numbers, *dummies], dtype=np.float64)

    def n_features(self, layout: Layout) -> int:
        return layout.n_numbers + sum(max(n - 1, 0) for n in self.n_levels)

    def target(self, targets: Floats) -> NDArray[Any] | None:
        if targets.shape[1] == 0:
            return None
        if self.classes is not None:
            return self.classes[targets[:, 0].astype(np.intp)]
        return targets[:, 0] if self.flat_target and targets.shape[1] == 1 else targets

    def rows(self, block: Block, some: slice = slice(None)) -> Floats:
        """Return the features of a block's rows. An incomplete row holds a NaN or an infinity."""
        rows = some if len(block.rows) == len(block.numbers) else block.rows[some]
        features = self.features(block.numbers[rows], block.codes[rows])
        if self.n_levels:
            features[(block.codes[rows] == -1).any(axis=1)] = np.nan
        return features

    def rows_and_targets(self, block: Block) -> Floats:
        return np.hstack([self.rows(block), block.targets[block.rows]])
