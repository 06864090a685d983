"""What a shard says of each of its sites, beside its pooled sums."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.estimate import Estimate, Judged
from quorumfit.models.glm.family import Likelihood
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.sites.elimination import Elimination, cross_sums
from quorumfit.models.glm.sites.levels import Levels, solved
from quorumfit.models.runs import Runs, SiteArrays
from quorumfit.models.screens import require, require_finite, require_gram

Entry = Callable[[int, int], Floats]


@dataclass(frozen=True)
class SiteSums:
    """Arrays whose first axis is by site. A rejected site is described like any other."""

    weights: Floats  # (n_sites, 4): of its rows, of those that fit, the robust one, and off atoms
    #: If there are bundles. For each predictor, the products of 1, the numbers that sites are
    #: compared on, the fitted value and the residual, all in scales of the noise.
    moments: Floats | None
    levels: Floats | None  # (n_sites, n_predictors), with site effects
    precisions: Floats | None  # of those
    means: Floats | None  # (n_sites, n_terms), of the rows that count, in an audit
    clusters: Floats | None  # the sum of the products of the kept sites' scores, in an audit
    n_clusters: int

    def screen(self, problem: Problem, estimate: Estimate, weight: float, is_audit: bool) -> None:
        n_sites, count, size = len(self.weights), estimate.family.n_predictors, problem.n_moments
        has_levels = problem.settings.site_effects
        for array, is_wanted, shape in (
            (self.weights, True, (4,)),
            (self.moments, size > 0, (count, size, size)),
            (self.levels, has_levels, (count,)),
            (self.precisions, has_levels, (count,)),
            (self.means, has_levels and is_audit, (len(problem.design),)),
        ):
            require((array is not None) == is_wanted, "it is incomplete")
            if array is not None:
                require_finite(array, (n_sites, *shape), "account of its sites")
        adds_up = self.weights.min() >= 0 and self.weights[:, 0].sum() <= weight
        require(adds_up and 0 <= self.n_clusters <= n_sites, "its sites do not add up")
        require(self.precisions is None or self.precisions.min() >= 0, "it has a negative variance")
        require((self.clusters is not None) == is_audit, "it is incomplete")
        if self.clusters is not None:
            require_gram(self.clusters, len(estimate.parameters), "information")


class SiteAdder:
    """Builds the `SiteSums` of one estimate, and eliminates any levels from the pooled sums."""

    def __init__(
        self, problem: Problem, estimate: Estimate, is_wanted: bool, is_audit: bool
    ) -> None:
        self._problem, self._estimate = problem, estimate
        self._is_wanted, self._is_audit = is_wanted, is_audit
        self._arrays = SiteArrays()

    def add(
        self,
        chunk: Chunk,
        rebased: Chunk,
        runs: Runs,
        judged: Judged,
        likelihood: Likelihood,
        weights: Floats,
        shares: Floats,
        levels: Levels | None,
    ) -> None:
        """`weights` are the rows' robust ones, and `shares` what each site's count for."""
        design, family, add = self._problem.design, self._estimate.family, self._arrays.add
        pulls, last = likelihood.scores * weights, family.n_predictors
        totals = runs.sum(weights)
        # A lone site's chunks are added up, so what is not a sum is kept with a count of them.
        add(chunk, count=np.ones(len(runs)), shares=shares, n_counted=runs.sum(weights > 0))
        if levels is not None:
            values = levels.values.T - levels.origins @ self._estimate.thetas[:, : design.width].T
            add(chunk, scores=runs.sum(pulls[:last]).T, levels=values)
        if not self._is_wanted:
            return
        fitting = totals
        if self._problem.settings.is_numeric:
            weighting = self._estimate.weighting
            fits = weighting.outlyingness(judged.rows, judged.allowed) <= weighting.cutoff
            fitting = runs.sum(chunk.weights * fits)
        n_others = n_rows = runs.sum(chunk.weights)
        if len(atoms := self._problem.ties.atoms):
            n_others = runs.sum(chunk.weights * ~np.isin(judged.rows.y[:, 0], atoms))
        add(chunk, weights=np.column_stack([n_rows, fitting, totals, n_others]))
        if self._problem.n_moments:
            moments = [
                self._moments(rebased, runs, judged, likelihood, weights, a) for a in range(last)
            ]
            add(chunk, moments=np.stack(moments, axis=1))
        if levels is not None:
            spreads = weights * judged.scales**2
            add(
                chunk,
                spreads=np.column_stack(
                    [runs.sum(spreads * likelihood.curvature(a, a)) for a in range(last)]
                ),
            )
        if self._is_audit:
            slopes = [runs.rmatvec(design, rebased, one) for one in pulls[:last]]
            add(chunk, pulls=np.hstack([*slopes, runs.sum(pulls[last:]).T]))
            if levels is not None:
                sums = runs.rmatvec(design, chunk, weights)
                sums[:, : design.width] += totals[:, None] * levels.origins
                add(chunk, means=sums)

    def add_matrix(
        self, name: str, rebased: Chunk, runs: Runs, entry: Entry, weights: Floats
    ) -> None:
        """Keep what the elimination needs of one of the pooled matrices."""
        sums = cross_sums(
            self._problem.design, self._estimate.family, rebased, runs, entry, weights
        )
        self._arrays.add(rebased, **{name: sums})

    def _moments(
        self,
        chunk: Chunk,
        runs: Runs,
        judged: Judged,
        likelihood: Likelihood,
        weights: Floats,
        at: int,
    ) -> Floats:
        columns = np.empty((len(weights), self._problem.n_moments))
        curvatures = likelihood.curvature(at, at)
        columns[:, :-2], columns[:, -2] = chunk.z[:, : columns.shape[1] - 2], judged.rows.eta[at]
        curvatures = np.maximum(curvatures, 1e-12)
        columns[:, -1] = likelihood.scores[at] / curvatures
        return runs.grams(columns, weights * curvatures / judged.allowed**2)

    def total(
        self, score: Floats, matrices: dict[str, Any]
    ) -> tuple[Floats, float, SiteSums | None]:
        """Return the pooled score, how many levels were fitted, and the sums by site.

        With site effects, the score and the pooled `matrices` become those within the sites.
        """
        get, family = self._arrays.get, self._estimate.family
        if (count := get("count")) is None:
            return score, 0.0, None
        shares, pulls, n_counted = get("shares") / count, get("pulls"), get("n_counted")
        levels = precisions = means = clusters = None
        has_levels = self._problem.settings.site_effects
        if has_levels:
            elimination = Elimination(get("information"), len(self._problem.design))
            scores = get("scores")
            lost = elimination.pulls(scores)
            score, pulls = score - shares @ lost, None if pulls is None else pulls - lost
            score[elimination.intercepts] = 0
            for name, matrix in matrices.items():
                matrices[name] = None if matrix is None else elimination.matrix(matrix, get(name))
        n_levels = float(np.sum((n_counted > 0) & (shares == 1))) * has_levels
        if not self._is_wanted:
            return score, n_levels, None
        if has_levels:
            own = elimination.own / shares[:, None, None]
            steps = solved(own, scores[:, :, None] + family.prior_score)[:, :, 0]
            levels = get("levels") / count[:, None] + steps * (n_counted > 0)[:, None]
            precisions = np.einsum("sii->si", own) ** 2 / np.maximum(get("spreads"), 1e-300)
        is_cluster = (n_counted > has_levels) & (shares == 1)
        if self._is_audit:
            clusters = (own_pulls := pulls[is_cluster]).T @ own_pulls
            means = (
                get("means") / np.maximum(get("weights")[:, 2:3], 1e-300) if has_levels else None
            )
        sums = SiteSums(
            get("weights"),
            get("moments"),
            levels,
            precisions,
            means,
            clusters,
            int(is_cluster.sum()),
        )
        return score, n_levels, sums
