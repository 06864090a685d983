"""The test of whether shards, or groups of batches, agree in their quadratic models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtri, ndtri

from quorumfit.contracts import Flags, Floats
from quorumfit.models.robust.bloc import FEWEST_SHARDS
from quorumfit.models.robust.homogeneity import FALSE_ALARM, Homogeneity
from quorumfit.models.robust.quadratics import Quadratics
from quorumfit.numerics.quantiles import NORMAL_MAD

_MOST_STARTS = 8
#: A shard can belong to a bloc if it has this much information a parameter, as some thirty labels
#: have on nine. With more, a classifier misses blocs of such shards.
_LEAST_INFORMATION = 0.5
#: Among sites that differ, a faulty one lies this many times as far out as the typical one. On the
#: benchmarks' real sites, less rejects honest ones and more keeps those in other units.
_APART = 4.5
#: Real rows are not independent, so only this many times what chance allows is clearly beyond it.
CLEAR = 4.0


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
        return (
            np.sum([q.chow(kept, accused) for q in self.models], axis=0) / self.variances[accused]
        )

    def test(self, weights: Floats, sound: Flags) -> Homogeneity:
        return Homogeneity(self.dof, self.sizes / self.variances, weights, sound)

    def are_alike(self, kept: Flags) -> bool:
        """Say whether some shards differ by no more than chance (Cochran's Q)."""
        statistics, dof = self.measure(kept)[kept], self.dof[kept]
        spare = max(dof.sum() - dof.max(), 1)
        return bool(statistics.sum() < 1.1 * chdtri(spare, FALSE_ALARM))


def agreeing(
    views: Sequence[View],
    weights: Floats,
    sound: Flags,
    before: Flags,
    seeks_bloc: bool,
    slack: float = CLEAR,
) -> Flags:
    """Return the shards that agree in every view.

    Among sites that honestly differ, only one that stands far apart is set aside. If the majority
    agrees as closely as chance allows, so is any shard or bloc that is beyond chance: by the
    factor `slack`, unless those beyond it are also alike among themselves.
    """

    # Among hundreds of honest sites, some lie that far out by chance.
    far = max(_APART, -float(ndtri(0.05 / len(weights))) / NORMAL_MAD)

    def passing(kept: Flags, slack: float | None) -> Flags:
        for view in views:
            test = view.test(weights, sound & kept)
            if slack is None:
                test = replace(test, negligible=view.material, far=far, spreads=0.0)
            else:
                test = replace(test, overdispersion=slack)
            if (view.measure(kept) > test.least_limits)[kept].any():
                passed = kept & test.agreeing(
                    view.measure, view.appeal, _starts(test, before & kept)
                )
                # Most fitting rows cannot be in the wrong. Slices sorted by y all pull apart.
                kept = passed if 2 * weights[passed & sound].sum() > weights[sound].sum() else kept
        return kept

    def are_alike(shards: Flags) -> bool:
        shards = shards & (weights > 0)
        return int(shards.sum()) > 1 and all(view.are_alike(shards) for view in views)

    sound = sound if (weights * sound).any() else weights > 0
    kept = passing(np.ones(len(weights), dtype=bool), None)
    clear = passing(kept, slack)
    strict = passing(clear, 1.0) if seeks_bloc else clear
    for view in views if seeks_bloc and len(weights) >= FEWEST_SHARDS else ():
        for one in view.models:
            voters = strict & (view.sizes > _LEAST_INFORMATION * view.dof * view.variances)
            strict = strict & ~one.bloc(voters, weights * sound, view.variances)
    if (strict != kept).any() and are_alike(strict):
        kept = strict if are_alike(clear & ~strict) else clear
    return kept


def _starts(test: Homogeneity, before: Flags) -> list[Flags]:
    """Return sets of shards from which to seek the majority: the last one, and some lone shards."""
    voters, shards = np.flatnonzero(test.votes), np.arange(len(before))
    lone = [shards == shard for shard in voters[:: -(-len(voters) // _MOST_STARTS)]]
    return [before, *lone] if before.any() else lone
