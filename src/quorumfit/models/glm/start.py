"""The rounds on samples: each shard's own fit, and the vote between the candidates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quorumfit.contracts import Flags, Floats, Shard
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.fusion import Estimates
from quorumfit.models.glm.matrices import MatrixSum, score_of
from quorumfit.models.glm.newton import NormalEquations
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.search import high_breakdown_fit
from quorumfit.models.glm.sites.start import median_levels
from quorumfit.models.robust.leverage import Limits, Outskirts
from quorumfit.models.robust.spread import Spread, cell_limit, central_rows
from quorumfit.models.robust.vote import Ballot
from quorumfit.models.screens import require, require_finite, require_gram
from quorumfit.numerics.histograms import N_BINS, count_cells
from quorumfit.numerics.quantiles import sketch

#: The candidates are these fused estimates, and so many of the shards' own and of their rivals.
N_FUSED, _N_OWN_FITS, _N_RIVALS = 3, 8, 3
_MOST_NEWTON_STEPS, _N_FITTED = 30, 40
#: Keeps a start from swinging wildly where it has kept few of a spline's rows. Without it, one fit
#: in a hundred to the benchmarks' spoiled tables is lost; 1e-3 spoils one to an unspoiled table.
_SPLINE_RIDGE = 1e-5


@dataclass(frozen=True)
class Proposal:
    """One shard's fit."""

    thetas: Floats  # (n_fits, n_predictors of all targets, n_terms): its estimate, then any rivals
    gram: Floats  # of its inliers, per sampled row
    totals: Floats  # (n_targets, n_statistics), per sampled row
    scale: float
    spread: Spread | None
    n_sampled: int
    density: float


@dataclass(frozen=True)
class Propose:
    """Asks each shard for a `Proposal`."""

    problem: Problem
    ridge: Floats
    n_shards: int
    search_size: int  # rows on which to compare starts

    @property
    def is_poll(self) -> bool:
        return self.problem.settings.refine

    def __call__(self, shard: Shard) -> Proposal:
        problem, settings, design = self.problem, self.problem.settings, self.problem.design
        sample, density = problem.sampler.draw(shard, problem.frame)
        n_sampled, spread = len(sample.z), None
        columns = [sample.targets[:, at:] for at in range(settings.n_targets)]
        totals = np.array([settings.family.statistics(y).sum(axis=1) for y in columns])
        if settings.max_outliers:
            sample, spread = self._central_rows(sample)
        # The shards' penalties add up to the whole one, but a start from labels needs it all.
        share = min(len(sample.z) / problem.n_rows, 1e12)
        if len(sample.z) == 0:
            thetas, gram, scale = np.zeros(self._shape), np.zeros((len(design),) * 2), 0.0
        elif settings.is_numeric:
            ridge = share * self.ridge
            ridge[1 + np.array(design.derivation.splines, np.intp)] += _SPLINE_RIDGE
            thetas, gram, scale = high_breakdown_fit(
                problem, sample, ridge, self.n_shards, self.search_size
            )
            thetas[:, :, 0] *= not settings.site_effects  # Levels are no matter for a vote.
        else:
            equations = NormalEquations(
                design, settings.family, self.ridge * (1 if settings.refine else share)
            )
            fits = [self._plain_fit(equations, sample, at) for at in range(settings.n_targets)]
            thetas, scale = np.reshape(fits, self._shape), 1.0
            gram = design.gram(sample, np.ones(len(sample.z)))
        per_row = 1 / max(n_sampled, 1)
        return Proposal(thetas, gram * per_row, totals * per_row, scale, spread, n_sampled, density)

    def _central_rows(self, sample: Chunk) -> tuple[Chunk, Spread]:
        """A curve cannot be extended past the rows of its start, so it needs all but wild cells."""
        design, tied = self.problem.design, self.problem.frame.tied
        if not (derivation := design.derivation).sources:
            return central_rows(sample, design, tied)
        sample = sample.centred(derivation.hidden, design.middle)
        counts = np.zeros((len(tied), 2, N_BINS))
        count_cells(np.ascontiguousarray(sample.z[:, 1:]), design.middle[1:].copy(), counts)
        is_honest, most = np.ones(len(sample.z), dtype=bool), self.problem.settings.max_outliers
        for at in derivation.bent:
            limit = cell_limit(counts[at], len(sample.z), most)
            is_honest &= np.abs(sample.z[:, 1 + at] - design.middle[1 + at]) <= limit
        sample = sample.take(is_honest).centred(derivation.bent, design.middle)
        sample, spread = central_rows(sample, design, tied)
        z = sample.z if sample.whole_z is None else sample.whole_z
        return replace(sample, z=z, whole_z=None), replace(spread, cells=counts.astype(np.float32))

    @property
    def _shape(self) -> tuple[int, int, int]:
        settings = self.problem.settings
        n_predictors = settings.n_targets * settings.family.n_predictors
        return 3 if settings.is_numeric else 1, n_predictors, len(self.problem.design)

    def _plain_fit(self, equations: NormalEquations, sample: Chunk, column: int) -> Floats:
        """Return the maximum of the penalised likelihood, roughly if it is only a start."""
        design, family, none = self.problem.design, equations.family, np.empty(0)
        parameters = step = np.zeros(equations.n_slopes)
        least, tolerance = np.inf, 2.0 if self.problem.settings.refine else 1e-10
        for _ in range(_MOST_NEWTON_STEPS):
            trial = parameters + step
            eta = design.matvec(sample, trial.reshape(family.n_predictors, -1))
            likelihood = family.likelihood(sample.targets[:, column:], eta, none)
            if (loss := likelihood.loss.sum() + equations.cost(trial)) > least:
                step = step / 2
                continue
            parameters, least, information = trial, loss, MatrixSum(design, family)
            information.add(sample, likelihood.curvature, np.ones(len(sample.z)))
            score = score_of(design, sample, family, likelihood.scores)
            step = equations.step(parameters, score, information.total(), none)[0]
            if step @ (score - equations.shrinkage(parameters)) < tolerance:
                return parameters + step
        return parameters

    def screen(self, answer: Proposal, n_rows: int | None) -> None:
        problem = self.problem
        problem.sampler.screen(answer.density)
        require(answer.n_sampled > 0 or not answer.density, "it claims weight without rows")
        require_finite(answer.thetas, self._shape, "estimate")
        require_finite(
            answer.totals, (problem.settings.n_targets, answer.totals.shape[1]), "totals"
        )
        require(np.abs(answer.thetas).max() < 1e140, "it is absurd")
        require_gram(answer.gram, len(problem.design))
        require(answer.gram[0, 0] <= 1 + 1e-9, "its Gram matrix counts too many rows")
        require(0 <= answer.scale < np.inf, "its scale is impossible")
        if problem.settings.max_outliers:
            assert answer.spread is not None
            answer.spread.screen(problem.design, answer.n_sampled)


def candidates(estimates: Estimates, proposals: list[Proposal], fusion: str) -> Floats:
    """Return the fused estimates, then some shards' own fits and rivals, from near to far."""
    if len(proposals) == 1:
        return proposals[0].thetas
    median = estimates.median()
    informed = estimates.informed_median(median)
    order = np.argsort(estimates.distances(informed), kind="stable")
    reached = np.cumsum(estimates.weights[order]) / estimates.weights.sum()

    def spread(count: int) -> list[int]:
        # Offsets that are no simple fraction never land on a boundary between equal shards.
        shares = (np.arange(count) + 0.4142) / count
        return list(dict.fromkeys(order[np.searchsorted(reached, shares)].tolist()))

    own = [(j, proposals[j].thetas[0]) for j in spread(_N_OWN_FITS)]
    own += [(j, theta) for j in spread(_N_RIVALS) for theta in proposals[j].thetas[2:]]
    plain = median if fusion == "median" else estimates.mean()
    fused = [informed, plain, estimates.pooled(estimates.bounded_weights, informed)]
    return np.array(fused + [estimates.completed(j, theta, informed) for j, theta in own])


@dataclass(frozen=True)
class Opinion:
    """What one shard's sample shows of the candidates, and of the rows' distances."""

    near: Ballot
    everyone: Ballot  # all rows but those with wild cells
    fitted: Floats  # (count, n_candidates): quantiles of their fitted values
    outskirts: tuple[Outskirts, ...]  # for each of the limits


@dataclass(frozen=True)
class Vote:
    """Asks each shard for an `Opinion`. Only rows within the limits vote."""

    problem: Problem
    candidates: Floats
    limits: tuple[Limits, ...]  # the agreed ones and, if they have clusters, some that have none
    n_shards: int
    is_poll = True

    def __call__(self, shard: Shard) -> Opinion:
        problem, limits = self.problem, self.limits[0]
        sample, density = problem.sampler.draw(shard, problem.frame)
        far, voters = limits.far_rows(problem.design, sample), problem.thinned(sample)
        eta = problem.design.matvec(sample, self.candidates.reshape(-1, len(problem.design)))
        eta, is_near = eta if sample.offsets is None else eta + sample.offsets, voters.copy()
        is_near[far.rows] = voters[far.rows[far.groups < len(limits.cells)]] = False
        near_rows = is_near
        if problem.settings.site_effects and problem.settings.is_numeric and is_near.any():
            linear = problem.settings.family.linearized(sample.targets)  # type: ignore[attr-defined]
            levels, near_rows = median_levels(sample, linear - eta, is_near)
            eta, voters = eta + levels, is_near
        misses = self._misses(sample, eta)

        def ballot(rows: Flags) -> Ballot:
            own = misses[:, rows] if rows.ndim == 1 else misses[rows].reshape(len(misses), -1)
            return Ballot.of(own, density * own.shape[1] / max(len(sample.z), 1), self.n_shards)

        near = ballot(near_rows)
        everyone = near if (voters == is_near).all() else ballot(voters)
        fitted = sketch(np.sort(eta[: len(self.candidates), is_near]).T, _N_FITTED)
        fars = [far, *(one.far_rows(problem.design, sample) for one in self.limits[1:])]
        seen = (
            a.outskirts(problem.design, sample, b) for a, b in zip(self.limits, fars, strict=True)
        )
        return Opinion(near, everyone, fitted, tuple(seen))

    def _misses(self, sample: Chunk, eta: Floats) -> Floats:
        """Return the size of each row's residual under each candidate."""
        family: Any = self.problem.settings.family
        n_targets = self.problem.settings.n_targets
        if self.problem.settings.is_numeric:
            roots = 1 if sample.precisions is None else np.sqrt(sample.precisions)
            return family.residuals(sample.targets, eta) * roots
        etas = eta.reshape(len(self.candidates), n_targets, family.n_predictors, -1)
        squares = np.zeros((len(self.candidates), len(sample.z)))
        for at in range(n_targets):
            is_label = family.statistics(sample.targets[:, at:])[:, None]
            misses = is_label - family.probabilities(etas[:, at].swapaxes(0, 1))
            squares += np.square(misses).sum(axis=0)
        return np.sqrt(squares)

    def screen(self, answer: Opinion, n_rows: int | None) -> None:
        for ballot in (answer.near, answer.everyone):
            self.problem.sampler.screen(ballot.density)
            ballot.screen(len(self.candidates), self.n_shards)
        require_finite(
            answer.fitted,
            (min(len(answer.fitted), _N_FITTED), len(self.candidates)),
            "fitted values",
        )
        for seen, limits in zip(answer.outskirts, self.limits, strict=True):
            seen.screen(limits)
