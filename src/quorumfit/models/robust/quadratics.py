"""What each shard last said about one estimate."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.design import Factor, stretch, weighted_sum
from quorumfit.models.robust.bloc import find_bloc, widest_direction
from quorumfit.numerics import cholesky

#: A shard that is set aside keeps this much weight, which decides only what no other shard sees.
RESIDUAL_WEIGHT = 1e-8


class _Plain:
    """The equations of a few parameters that have no structure."""

    def __init__(self, size: int) -> None:
        self.size, self.order, self.rounding = size, np.arange(size), np.zeros(size)

    def factor(self, matrix: Floats) -> Factor:
        return Factor.of(matrix, self.order, self.rounding)


class Quadratics:
    """Each shard's quadratic model of its loss: its information, and the step it would take alone.

    `own_ridge` keeps that step short where a shard has next to no information, as labels can.
    """

    def __init__(self, equations: Any, n_shards: int, own_ridge: float) -> None:
        size = equations.size
        self.equations, self._own_ridge = equations, own_ridge
        self.informations = np.zeros((n_shards, size, size))
        self.scores, self.steps = np.zeros((2, n_shards, size))
        self.ranks = np.zeros(n_shards)

    def solve(self, shards: Sequence[int] | slice) -> None:
        """Find some shards' own steps."""
        informations = self.informations[shards]
        self.steps[shards], self.ranks[shards] = self._solved(
            informations, self.scores[shards], self._own_ridge
        )
        if not self._own_ridge:
            # Through its own information, a shard cannot pull on what it claims not to see.
            self.scores[shards] = stretch(informations, self.steps[shards])

    def _solved(self, matrices: Floats, rights: Floats, ridge: float) -> tuple[Floats, Floats]:
        """Return each system's solution and rank."""
        answers, ranks, equations = np.empty(rights.shape), np.empty(len(rights)), self.equations
        terms = np.full(equations.size, float(ridge)), equations.rounding, equations.order
        matrices, rights = np.ascontiguousarray(matrices), np.ascontiguousarray(rights)
        cholesky.solve_each(matrices, *terms, rights, answers, ranks)
        return answers, ranks

    @classmethod
    def of(cls, informations: Floats, scores: Floats, own_ridge: float = 0.0) -> "Quadratics":
        """Return models of a few parameters."""
        small = cls(_Plain(scores.shape[1]), len(scores), own_ridge)
        small.informations, small.scores = np.ascontiguousarray(informations), scores
        small.solve(slice(None))
        return small

    def along_the_fit(self, parameters: Floats) -> "Quadratics":
        """Return the models in which only the fit's intercepts and steepness can change."""
        axes = self.equations.calibration_axes(parameters)
        return self.of(axes @ self.informations @ axes.T, self.scores @ axes.T, self._own_ridge / 4)

    def moved(self, step: Floats) -> None:
        """Restate the scores from a new estimate, for the shards that miss the next round."""
        self.scores -= self.informations @ step

    def shares(self, kept: Flags, weights: Floats) -> Floats:
        """Return how much each shard's sums count."""
        if kept.all():
            return weights
        traces = np.einsum("kii->k", self.informations)
        loudest = max(traces[kept].max(), 1e-300)
        # Neither far-out rows nor a far-out step may make such a shard heard.
        with np.errstate(over="ignore"):
            volume = np.maximum(traces / loudest, 1) * np.maximum(np.abs(self.steps).max(axis=1), 1)
        return weights * np.where(kept, 1.0, RESIDUAL_WEIGHT / volume)

    def pooled(self, shares: Floats) -> tuple[Floats, Floats]:
        return shares @ self.scores, weighted_sum(shares, self.informations)

    def offsets(self, kept: Flags | None) -> Floats:
        """Return each shard's step beyond that of some shards together, or of none."""
        if kept is None:
            return self.steps
        # The ridge shrinks every shard's fit alike, which is no disagreement between them.
        score, information = self.pooled(self.shares(kept, np.ones(len(kept))))
        ridge = self._own_ridge and self._own_ridge * np.eye(len(score))
        return self.steps - self.equations.factor(information + ridge).solve(score)

    def statistics(self, offsets: Floats) -> Floats:
        """Return twice the loss that each shard would save alone: its part of Cochran's Q."""
        squares = np.einsum("ki,ki->k", offsets, stretch(self.informations, offsets))
        return squares + self._own_ridge * np.einsum("ki,ki->k", self.steps, self.steps)

    def chow(self, kept: Flags, shards: Flags) -> Floats:
        """Return what is left of the statistics once the pooled shards give way (Chow's test)."""
        information = self.pooled(self.shares(kept, np.ones(len(kept))))[1]
        own, offsets = self.informations[shards], self.offsets(kept)[shards]
        joint = self._solved(own + information, offsets @ information, 0.0)[0]
        return np.einsum("ki,ki->k", offsets, stretch(own, joint))

    def bloc(self, kept: Flags, votes: Floats, variances: Floats) -> Flags:
        """Flag a minority of the kept shards that pull one way."""
        bloc = np.zeros(len(kept), dtype=bool)
        if not (kept := kept & (self.informations[:, 0, 0] > 0)).any():
            return bloc
        shares = kept.astype(np.float64)
        information = self.pooled(shares)[1]
        pulls = stretch(self.informations, self.offsets(kept))[kept]
        whitener = self.equations.factor(information).whitener()
        units = np.sqrt(variances[kept] * self.informations[kept, 0, 0] / information[0, 0])
        direction = widest_direction(pulls @ whitener / units[:, None])
        if direction is not None:
            along = whitener @ direction
            stiffness = np.maximum((self.informations @ along)[kept] @ along, 1e-12)
            bloc[kept] = find_bloc(
                pulls @ along / stiffness, variances[kept] / stiffness, votes[kept]
            )
        return bloc
