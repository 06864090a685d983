"""Takes the sites' levels out of a shard's sums, so that those speak of the slopes alone.

With H a site's information on its levels and B that between them and all parameters, the levels
move by −H⁻¹B for each unit of the parameters. Sums over rows that allow for that are those of the
within estimator (Frisch and Waugh). The intercepts keep their information, with no score.
"""

from collections.abc import Callable

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.design import Design
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.family import Family
from quorumfit.models.glm.sites.levels import solved
from quorumfit.models.runs import Runs

#: A term is constant within the sites if they leave less than this share of its square. With
#: less, rounding could leave a matrix indefinite.
_CONSTANT = 1e-7


def cross_sums(
    design: Design,
    family: Family,
    chunk: Chunk,
    runs: Runs,
    entry: Callable[[int, int], Floats],
    weights: Floats,
) -> Floats:
    """Return each site's part of the intercepts' rows of a `MatrixSum`."""
    last, rows = family.n_predictors, []
    for a in range(last):
        sums = [
            runs.rmatvec(design, chunk, weights * entry(max(a, b), min(a, b))) for b in range(last)
        ]
        sums += [runs.sum(weights * entry(last + j, a))[:, None] for j in range(family.n_extras)]
        rows.append(np.hstack(sums))
    return np.stack(rows, axis=1)


class Elimination:
    """`cross` is the `cross_sums` of the information, of shape (n_sites, n_predictors, size)."""

    def __init__(self, cross: Floats, n_terms: int) -> None:
        self.intercepts = n_terms * np.arange(cross.shape[1])
        self.own = cross[:, :, self.intercepts]
        self._moves = solved(self.own, cross)

    def pulls(self, scores: Floats) -> Floats:
        """Return what each site's score loses when its levels follow their `scores`."""
        return np.einsum("sk,skp->sp", scores, self._moves)

    def matrix(self, whole: Floats, cross: Floats) -> Floats:
        """Restate a sum of products over the rows, given its `cross_sums`."""
        moves, own, size = self._moves, cross[:, :, self.intercepts], len(whole)
        half = moves.reshape(-1, size).T @ (cross - own @ moves / 2).reshape(-1, size)
        within = whole - (half + half.T)
        varies = within.diagonal() > _CONSTANT * whole.diagonal()
        within *= np.outer(varies, varies)
        block = np.ix_(self.intercepts, self.intercepts)
        within[block] = whole[block]
        return within


def centered(grams: Floats) -> Floats:
    """Eliminate the level from each of some matrices of products, whose first term is 1."""
    means = grams[:, 0] / np.maximum(grams[:, :1, 0], 1e-300)
    within = grams - means[:, :, None] * grams[:, None, 0]
    varies = np.einsum("sii->si", within) > _CONSTANT * np.einsum("sii->si", grams)
    within *= varies[:, :, None] & varies[:, None]
    within[:, 0, 0] = grams[:, 0, 0]
    return within
