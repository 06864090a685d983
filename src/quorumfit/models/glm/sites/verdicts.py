"""Which sites a fit keeps, where they are bundled or have levels of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.sites.elimination import centered
from quorumfit.models.glm.target import Target
from quorumfit.models.glm.verdicts import (
    MOST_REJECTIONS,
    Moments,
    agreeing_labels,
    agreeing_residuals,
    label_slack,
    leaves_only_atoms,
)
from quorumfit.models.robust.quadratics import Quadratics
from quorumfit.models.robust.shrinkage import Population
from quorumfit.models.runs import FEWEST_ROWS


class Sites:
    """The coordinator's record of the sites. Without bundles, each shard is one."""

    def __init__(self, problem: Problem, n_shards: int) -> None:
        self._problem = problem
        self.edges = np.array(problem.sampler.layout.bundles or range(n_shards + 1))
        self.kept = np.ones(self.edges[-1], dtype=bool)
        self.absurd = ~self.kept
        self._n_rejections = np.zeros(len(self.kept))

    def gathered(self, target: Target, name: str) -> Any:
        """Return one of the shards' `SiteSums` for all sites: zeros where they are unheard."""
        whole = None
        for shard, sums in target.sums.items():
            own, (start, stop) = getattr(sums.sites, name, None), self.edges[shard : shard + 2]
            if own is not None and len(own) == stop - start:
                whole = np.zeros((len(self.kept), *own.shape[1:])) if whole is None else whole
                whole[start:stop] = own
        return whole

    def of_shards(self, values: Any) -> Any:
        """Give each site its shard's value."""
        return np.repeat(values[: len(self.edges) - 1], np.diff(self.edges))

    @property
    def rejected_shards(self) -> Ints:
        """Those that are one site, which is rejected. A bundle leaves out its own."""
        return np.flatnonzero((np.diff(self.edges) == 1) & ~self.kept[self.edges[:-1]])

    def judge(self, targets: Sequence[Target]) -> float:
        """Update the verdicts. Return about how far that moves the fit, in standard errors."""
        if (weights := self.gathered(targets[0], "weights")) is None:
            return 0.0
        n_rows, before, kept = weights[:, 0], self.kept, np.ones(len(self.kept), dtype=bool)
        if self._problem.settings.site_effects:
            self.absurd = np.any([self._absurd(one, weights[:, 2]) for one in targets], axis=0)
        is_tested = (n_rows >= FEWEST_ROWS) & ~self.absurd
        if self._problem.n_moments and np.count_nonzero(is_tested) > 1:
            moments = np.hstack([self.gathered(one, "moments")[is_tested] for one in targets])
            kept[is_tested] = self._agreeing(
                moments, weights[is_tested], before[is_tested], targets[0]
            )
        kept &= ~self.absurd
        kept |= leaves_only_atoms(self._problem, weights[:, 3], kept)
        self._n_rejections += before & ~kept
        kept = np.where(n_rows > 0, kept & (self._n_rejections < MOST_REJECTIONS), before)
        self.kept = kept if n_rows[kept].any() else np.ones(len(kept), dtype=bool)
        return float(weights[self.kept != before, 2].sum() / np.sqrt(max(n_rows.sum(), 1)))

    def _absurd(self, target: Target, weights: Floats) -> Flags:
        flags = np.zeros(len(weights), dtype=bool)
        for levels, precisions in zip(
            *(self.gathered(target, n).T for n in ("levels", "precisions")), strict=True
        ):
            if (known := precisions > 0).any():
                noise = np.sqrt(np.median(weights[known] / precisions[known]))
                flags |= Population.of(levels, precisions).absurd(levels, precisions, noise / 2)
        return flags

    def _agreeing(self, moments: Floats, weights: Floats, before: Flags, first: Target) -> Flags:
        """Compare sites as shards are compared, but on the numbers alone, and class by class."""
        settings, size = self._problem.settings, moments.shape[-1]
        own_ridge = float(not settings.is_numeric)
        stacks = [centered(one) if settings.site_effects else one for one in moments.swapaxes(0, 1)]
        views = [[0, size - 2], list(range(size - 2))][: 1 + (size > 3)]
        models = [
            [Quadratics.of(one[:, terms][:, :, terms], one[:, -1, terms], ridge) for one in stacks]
            for terms, ridge in zip(views, (own_ridge / 4, own_ridge), strict=False)
        ]
        n_rows, n_fitting, counts, _ = weights.T
        seeks_bloc = not first.has_long_tails
        if settings.is_numeric:
            parts = [Moments(own[0], stacks[0][:, -1, -1], counts) for own in models]
            return agreeing_residuals(
                parts,
                settings.has_log_link,
                n_rows,
                n_rows,
                2 * n_fitting > n_rows,
                before,
                seeks_bloc,
            )
        # A site's own slope along the fit is negative if its labels run against most rows'.
        spreads = np.array([centered(one.informations)[:, 1, 1] for one in models[0]])
        slopes = np.array([1 + one.steps[:, 1] for one in models[0]])
        sound = (slopes * spreads).sum(axis=0) >= -2 * np.sqrt(spreads.sum(axis=0))
        sizes = np.sum([one[:, 0, 0] for one in stacks], axis=0)
        return agreeing_labels(models, sizes, n_rows, sound, before, seeks_bloc, label_slack(first))
