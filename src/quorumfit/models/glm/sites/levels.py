"""Each site's own level, which its shard fits anew at every estimate of the slopes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quorumfit.contracts import Floats, Shard
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.family import Likelihood
from quorumfit.models.glm.multinomial import Multinomial
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.rows import Rows
from quorumfit.models.robust.leverage import FarRows, Limits
from quorumfit.models.runs import Runs

#: A large site's level is first found on so many rows. The elimination then corrects it.
_LEVEL_ROWS = 10_000
#: Steps of a level, in the log odds or the log mean: the longest, and the last worth taking.
_LONGEST_STEP, _SETTLED = 2.0, 0.02
#: The penalty holds a site's variance of labels near a half, so less shows an unsettled level.
_LEAST_VARIANCE = 1e-3
_MOST_STEPS, _BIWEIGHT_STEPS = 15, 3


class Levels(NamedTuple):
    """The levels of a chunk's sites, beyond the intercept."""

    values: Floats  # (n_predictors, n_sites)
    origins: Floats  # (n_sites, 1 + n_numbers), from which the chunk's numbers are measured
    n_fitted: Floats  # the rows behind each
    variances: Floats | None  # (n_classes, n_sites), of the labels about their chances
    weights: Floats

    def stretch(self) -> Floats:
        """Return the deviation of a residual about each level, in scales of the noise."""
        return np.sqrt(np.where(self.n_fitted > 1, 1 - 1 / self.n_fitted.clip(1), 2))


class Leveled(NamedTuple):
    """A chunk, and what each of some estimates predicts of it."""

    chunk: Chunk
    far: FarRows
    runs: Runs | None  # if its sites matter
    rows: list[Rows]
    levels: Sequence[Levels | None]


def leveled_chunks(
    problem: Problem,
    shard: Shard,
    estimates: Sequence[Estimate],
    limits: Limits,
    on_sample: bool = False,
) -> Iterator[Leveled]:
    """Yield a shard's rows. With site effects, their numbers are measured from their site's.

    So a row lies far out only if it does within its site, and no digits are lost to large offsets.
    """
    design, has_levels = problem.design, problem.settings.site_effects

    def plain(chunk: Chunk, runs: Runs | None) -> Leveled:
        rows = [estimate.rows(design, chunk) for estimate in estimates]
        return Leveled(chunk, limits.far_rows(design, chunk), runs, rows, [None] * len(rows))

    def fitted(chunk: Chunk) -> Leveled:
        origins = (runs := Runs(chunk)).center(chunk)
        own = plain(chunk, runs)
        pairs = zip(estimates, own.rows, strict=True)
        return own._replace(levels=[_fitted(one, rows, own, origins) for one, rows in pairs])

    lone: Any = None
    for chunk in problem.chunks(shard, on_sample):
        if len(chunk.z) == 0:
            continue
        if not has_levels:
            yield plain(chunk, Runs(chunk) if problem.sampler.layout.bundles else None)
            continue
        if chunk.sites is not None or on_sample:
            own: Any = fitted(chunk)
        else:
            larger = replace(problem, sampler=replace(problem.sampler, size=_LEVEL_ROWS))
            lone = lone or fitted(next(larger.chunks(shard, on_sample=True))).levels
            (runs := Runs(chunk)).center(chunk, lone[0].origins)
            own = plain(chunk, runs)._replace(levels=lone)
        pairs = zip(own.rows, own.levels, strict=True)
        yield own._replace(rows=[rows.moved(own.runs.spread(a.values)) for rows, a in pairs])


def _fitted(estimate: Estimate, rows: Rows, basis: Leveled, origins: Floats) -> Levels:
    """Start a numeric level at the median, so that outliers need a majority of the site."""
    chunk, family, weighting = basis.chunk, rows.family, estimate.weighting
    runs: Any = basis.runs
    weights = chunk.weights * (family.admits(rows.y[:, 0]) if estimate.is_numeric else 1)
    if len(basis.far.rows):
        near = weights.copy()
        near[basis.far.rows] = 0
        weights = np.where(runs.spread(runs.sum(near) > 0), near, weights)
    has_labels, usable = isinstance(family, Multinomial), weights > 0
    misses = chunk.leverage if has_labels else family.linearized(rows.y) - rows.eta[0]
    pivots, values = runs.medians(misses, usable), np.zeros((len(rows.eta), len(runs)))
    n_steps, stretch = _MOST_STEPS, np.ones(len(runs))
    if not has_labels:
        middle = rows.take(pivots).moved(misses[pivots])
        scales = weighting.predictor_scales(middle, weighting.scales(middle))
        pivots = runs.modes(misses, usable, pivots, scales)
        # A median of n rows has about 1.5 / n of the variance of one.
        values[0], stretch = misses[pivots], np.sqrt(1 + 1.5 / runs.sum(usable).clip(1))
    if family.is_quadratic:
        n_steps = _BIWEIGHT_STEPS if estimate.is_trimmed else 1
    for _ in range(n_steps):
        moved = rows.moved(runs.spread(values))
        robust = weights * weighting.weights(moved, weighting.scales(moved) * runs.spread(stretch))
        levels = Levels(values, origins, runs.sum(robust > 0), None, runs.sum(robust))
        likelihood = moved.likelihood
        if has_labels:
            chances = family.probabilities(moved.eta)
            levels = levels._replace(variances=runs.sum(chances * (1 - chances) * robust))
            likelihood = penalized(likelihood, moved, levels, runs)
        step = _newton_step(family, likelihood, robust, runs)
        if has_labels:  # The penalty has about one row's curvature.
            step *= 1 - 1 / (1 + levels.weights.clip(1))
        longest = np.abs(step).max(axis=0)
        values += step if family.is_quadratic else step / np.maximum(longest / _LONGEST_STEP, 1)
        if not family.is_quadratic and longest.max() < _SETTLED:
            break
    return levels


def _newton_step(family: Any, likelihood: Likelihood, weights: Floats, runs: Runs) -> Floats:
    count = family.n_predictors
    scores, own = runs.sum(likelihood.scores[:count] * weights), np.empty((len(runs), count, count))
    for a in range(count):
        for b in range(a + 1):
            own[:, a, b] = own[:, b, a] = runs.sum(likelihood.curvature(a, b) * weights)
    return solved(own, (scores + family.prior_score).T[:, :, None])[:, :, 0].T * own.any(
        axis=(1, 2)
    )


def solved(matrices: Floats, rights: Floats) -> Floats:
    """Solve each site's equations for its levels. A site without rows has zeros on both sides."""
    lift = 1e-13 * np.einsum("sii->s", matrices)[:, None, None] + 1e-200
    if matrices.shape[1] == 1:
        return rights / np.maximum(matrices, lift)
    return np.linalg.solve(matrices + lift * np.eye(matrices.shape[1]), rights)


def penalized(likelihood: Likelihood, rows: Rows, levels: Levels, runs: Runs) -> Likelihood:
    """Add Firth's (1993) penalty on the levels, if the rows have labels.

    It keeps the level of a site of one class finite. It also removes the bias of the slopes, which
    for sites of n rows is about 1 / n of their size (Kunz, Staub and Winkelmann, 2021).
    """
    if levels.variances is None:
        return likelihood
    weights = np.where(levels.weights > 0, levels.weights, np.inf)  # An empty site has no penalty.
    variances = np.maximum(levels.variances, _LEAST_VARIANCE * np.minimum(weights, 1))
    chances = rows.family.probabilities(rows.eta)
    # Over all classes, so that none is special. With two it is half the log of the information.
    share = (1 - 1 / len(chances)) / 2
    divisors = runs.spread(np.where(levels.weights > 0, variances, np.inf))
    pulls = share * (1 - 2 * chances) * chances / divisors
    scores = likelihood.scores.copy()
    scores[: len(rows.eta)] += (pulls - chances * pulls.sum(axis=0))[1:]
    cost = share * np.log(np.maximum(levels.weights / 4 / variances, 1)).sum(axis=0) / weights
    return Likelihood(likelihood.loss + runs.spread(cost), scores, likelihood.curvature)
