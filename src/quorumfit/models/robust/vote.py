"""The vote: every shard's rows say how far they lie from each candidate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.sampling import capped
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.quantiles import pooled_sketches, sketch

#: The vote is too coarse to show that a fused estimate is the more precise, so that gets a start.
_HANDICAP = 0.97
#: A winner by rows is overruled if it loses by this factor when no shard weighs more than most.
_OVERRULED = 1.2


@dataclass(frozen=True)
class Ballot:
    """How closely each candidate fits one shard's sample."""

    residuals: Floats  # (count, n_candidates): quantiles of the rows' distances, with any sign
    density: float  # the weight of the rows that vote, per row of the shard

    @classmethod
    def of(cls, residuals: Floats, density: float, n_shards: int) -> "Ballot":
        """Summarise residuals of shape (n_candidates, n_rows)."""
        return cls(sketch(np.sort(residuals).T, _n_quantiles(n_shards)), density)

    def screen(self, n_candidates: int, n_shards: int) -> None:
        sizes, count = self.residuals, min(len(self.residuals), _n_quantiles(n_shards))
        require_finite(sizes, (count, n_candidates), "vote")
        require(count or not self.density, "it claims weight without rows")
        require((sizes[1:] >= sizes[:-1]).all(), "its losses are out of order")


def _n_quantiles(n_shards: int) -> int:
    return 2 * max(8, 1_000 // n_shards)


class Standing(NamedTuple):
    """A candidate, and the pooled sizes of its residuals."""

    candidate: int
    loss: float
    ordered: Floats
    shares: Floats  # of the rows, at each size
    residuals: Floats  # the same sizes with their signs


def count(
    ballots: Sequence[Ballot],
    n_rows: Floats,
    loss: Callable[[Floats, Floats], float],
    n_fused: int,
    verified: bool,
) -> list[Standing]:
    """Rank the candidates, best first, by a `loss` of their sizes. The fused ones lead the list.

    Rows vote, not shards, so the right candidate wins even if most shards are spoiled.
    """

    def ranking(weights: Floats) -> list[Standing]:
        sizes, shares = pooled_sketches([one.residuals for one in ballots], weights / weights.sum())
        standings = []
        for at, own in enumerate(sizes.T):
            order = np.abs(own).argsort(kind="stable")
            pooled = np.abs(own[order]), shares[order]
            own_loss = loss(*pooled) * _HANDICAP ** (at < n_fused)
            standings.append(Standing(at, own_loss, *pooled, own[order]))
        return sorted(standings, key=lambda standing: standing.loss)

    weights = n_rows * np.array([one.density for one in ballots])
    by_rows = ranking(weights)
    if verified:
        return by_rows
    # Shards that overstate their size can carry the vote by rows, but not the one by shards.
    return overruled(by_rows, ranking(capped(weights)), _OVERRULED)


def overruled(first: list[Standing], second: list[Standing], factor: float) -> list[Standing]:
    """Return the first ranking, unless its winner loses the second by this factor."""
    winner = next(one for one in second if one.candidate == first[0].candidate)
    return second if winner.loss > factor * second[0].loss else first
