"""What each shard last said about one estimate, and the test of whether the shards agree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Flags, Floats
from quorumfit.models.design import Factor, stretch, weighted_sum
from quorumfit.models.glm.newton import NormalEquations
from quorumfit.models.robust.bloc import find_bloc, widest_direction
from quorumfit.models.robust.homogeneity import Homogeneity

#: A shard that is set aside keeps this much weight, which decides only what no other shard sees.
_RESIDUAL_WEIGHT = 1e-8
_MOST_STARTS = 8
from quorumfit.models.glm.weighting import P


class _Plain:
    def __init__(self, size: int) -> None:
        self.size, self._order, self._rounding = size, np.arange(size), np.zeros(size)

    def factor(self, matrix: Floats) -> Factor:
        return Factor.of(matrix, self._order, self._rounding)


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

    def solve(self, shards: Sequence[int]) -> None:
        """Find some shards' own steps."""
        ridge = self._own_ridge and self._own_ridge * np.eye(self.scores.shape[1])
        for shard in shards:
            information = self.informations[shard] + ridge
            factor = self.equations.factor(information)
            self.steps[shard] = step = factor.solve(self.scores[shard])
            self.ranks[shard] = factor.rank
            if not self._own_ridge:
                # Through its own information, a shard cannot pull on what it claims not to see.
                self.scores[shard] = information @ step

    @classmethod
    def of(cls, informations: Floats, scores: Floats, own_ridge: float = 0.0) -> "Quadratics":
        """Return models of a few parameters."""
        small = cls(_Plain(scores.shape[1]), len(scores), own_ridge)
        small.informations, small.scores = informations, scores
        small.solve(range(len(scores)))
        return small

    def along_the_fit(self, parameters: Floats) -> "Quadratics":
        """Return the models in which only the intercepts and the steepness of the fit can change."""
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
        volume = np.maximum(traces / loudest, 1) * np.maximum(np.abs(self.steps).max(axis=1), 1)
        return weights * np.where(kept, 1.0, _RESIDUAL_WEIGHT / volume)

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
        """Return the loss that each shard would save on its own, doubled: its part of Cochran's Q."""
        squares = np.einsum("ki,ki->k", offsets, stretch(self.informations, offsets))
        return squares + self._own_ridge * np.einsum("ki,ki->k", self.steps, self.steps)

    def chow(self, kept: Flags, shards: Flags) -> Floats:
        """Return what is left of the statistics when the pooled shards give way as far as they can."""
        information, offsets, left = self.pooled(self.shares(kept, np.ones(len(kept))))[1], self.offsets(kept), []
        for shard in np.flatnonzero(shards):
            own, offset = self.informations[shard], offsets[shard]
            joint = self.equations.factor(information + own)
            left.append(offset @ own @ joint.solve(information @ offset))
        return np.array(left)

    def bloc(self, kept: Flags, voice: Floats, variances: Floats) -> Flags:
        """Flag a minority of the kept shards that pull one way."""
        bloc = np.zeros(len(kept), dtype=bool)
        if not kept.any():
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
            bloc[kept] = find_bloc(pulls @ along / stiffness, variances[kept] / stiffness, voice[kept])
        return bloc


@dataclass(frozen=True)
class View:
    """One way to compare the shards."""

    models: Sequence[Quadratics]  # one a target
    sizes: Floats  # the information on a shift of all rows by one noise scale
    variances: Floats  # by which chance goes
    material: float  # the offset that matters among sites that honestly differ

    @cached_property
    def dof(self) -> Floats:
        return np.sum([one.ranks for one in self.models], axis=0)

    def measure(self, kept: Flags | None) -> Floats:
        """Return each shard's statistic against the fit of some shards, or the current estimate."""
        key = None if kept is None else kept.tobytes()
        if key not in self._known:
            parts = [q.statistics(q.offsets(kept)) for q in self.models]
            self._known[key] = np.sum(parts, axis=0) / self.variances
        return self._known[key]

    @cached_property
    def _known(self) -> dict[bytes | None, Floats]:
        return {}

    def appeal(self, kept: Flags, accused: Flags) -> Floats:
        return np.sum([q.chow(kept, accused) for q in self.models], axis=0) / self.variances[accused]

    def test(self, weights: Floats, sound: Flags) -> Homogeneity:
        return Homogeneity(self.dof, self.sizes / self.variances, weights, sound)

    def are_alike(self, kept: Flags) -> bool:
        """Say whether some shards differ by no more than chance (Cochran's Q)."""
        statistics, dof = self.measure(kept)[kept], self.dof[kept]
        spare = max(dof.sum() - dof.max(), 1)
        return bool(statistics.sum() < P.get("A", 1.1) * chdtri(spare, P.get("B", 1e-3)))


def agreeing(
    views: Sequence[View], weights: Floats, sound: Flags, before: Flags, seeks_bloc: bool, slack: float = 4.0
) -> tuple[Flags, Floats]:
    """Return the shards that agree in every view, and each one's offset in noise scales.

    Among sites that honestly differ, only one that stands far apart is set aside. If the majority
    agrees as closely as chance allows, so is any shard or bloc that is beyond chance.
    """

    def passing(kept: Flags, slack: float | None) -> Flags:
        for view in views:
            test = view.test(weights, sound & kept)
            if slack is None:
                test = replace(test, negligible=view.material, far=P.get("F", 4.5), spreads=0.0)
            else:
                test = replace(test, variances_slack=slack)
            if (view.measure(kept) > test.least_limits)[kept].any():
                passed = kept & test.agreeing(view.measure, view.appeal, _starts(test, before & kept))
                # Most fitting rows cannot be in the wrong. Slices sorted by y all pull apart.
                kept = passed if 2 * weights[passed & sound].sum() > weights[sound].sum() else kept
        return kept

    def are_alike(shards: Flags) -> bool:
        shards = shards & (weights > 0)
        return np.count_nonzero(shards) > 1 and all(view.are_alike(shards) for view in views)

    sound = sound if (weights * sound).any() else weights > 0
    kept = passing(np.ones(len(weights), dtype=bool), None)
    clear = passing(kept, slack)
    strict = passing(clear, 1.0) if seeks_bloc else clear
    for view in views if seeks_bloc and len(weights) >= 8 else ():
        for one in view.models:
            voters = strict & (view.sizes > 5 * view.dof * view.variances)
            strict = strict & ~one.bloc(voters, weights * sound, view.variances)
    if (strict != kept).any() and are_alike(strict):
        kept = strict if are_alike(clear & ~strict) else clear
    offsets = [view.test(weights, sound).offsets(view.measure(kept)) for view in views]
    return kept, np.max(offsets, axis=0)


def _starts(test: Homogeneity, before: Flags) -> list[Flags]:
    """Return sets of shards from which to seek the majority: the last one, and some lone shards."""
    witnesses, shards = np.flatnonzero(test.voice), np.arange(len(before))
    lone = [shards == shard for shard in witnesses[:: -(-len(witnesses) // _MOST_STARTS)]]
    return [before, *lone] if before.any() else lone
