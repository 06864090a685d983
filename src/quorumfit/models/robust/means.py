"""Shards' quadratic models in the simplest case: each has a mean of whitened values."""

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.robust.bloc import find_bloc, widest_direction
from quorumfit.models.robust.quadratics import Quadratics


class Means(Quadratics):
    """Each information is a count times the identity, so that no matrix is stored or factored.

    A bloc is sought in the first `n_searched` coordinates.
    """

    def __init__(self, means: Floats, counts: Floats, rank: float, n_searched: int = 0) -> None:
        self.steps, self.ranks = means, np.full(len(counts), rank)
        self._counts, self._n_searched = counts, n_searched

    def offsets(self, kept: Flags | None) -> Floats:
        if kept is None:
            return self.steps
        weights = self._counts * kept
        return self.steps - weights @ self.steps / max(weights.sum(), 1e-300)

    def statistics(self, offsets: Floats) -> Floats:
        return self._counts * np.vecdot(offsets, offsets)

    def chow(self, kept: Flags, shards: Flags) -> Floats:
        pooled = self._counts @ kept
        return (self.statistics(self.offsets(kept)) * pooled / (pooled + self._counts))[shards]

    def bloc(self, kept: Flags, votes: Floats, variances: Floats) -> Flags:
        bloc, errors = np.zeros(len(kept), dtype=bool), (variances / self._counts)[kept]
        offsets = self.offsets(kept)[kept, : self._n_searched]
        if (direction := widest_direction(offsets / np.sqrt(errors)[:, None])) is not None:
            bloc[kept] = find_bloc(offsets @ direction, errors, votes[kept])
        return bloc
