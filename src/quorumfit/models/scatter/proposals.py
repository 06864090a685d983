"""The shards' own fits, and what the coordinator makes of them."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Answers, Floats, Ints, QuorumError, Shard
from quorumfit.models.frame import Chunk
from quorumfit.models.robust.clusters import MOST_CLUSTERS
from quorumfit.models.sampling import Sampler, credited
from quorumfit.models.scatter.cutoffs import are_scattered
from quorumfit.models.scatter.estimate import Estimate, fuse, pool
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.local import majority
from quorumfit.models.scatter.metric import whitened
from quorumfit.models.scatter.problem import FAR, Problem
from quorumfit.models.scatter.refinement import Refinement, Start
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.quantiles import weighted_median
from quorumfit.numerics.standardize import LARGEST

#: Candidates only have to be near, so this many proposals stand for any number, and so many alone.
_MOST_HEARD, _N_OWN = 32, 5
#: A cluster is watched if it would double the variance in its direction. No shard's word adds more
#: than so many times that, or it would drown the others'.
_LEAST_EXCESS, _LOUDEST = 1.0, 100.0
#: A column with this share of gaps can hold half of a sample on one value, once they are filled.
_SPARSE = 0.3


@dataclass(frozen=True)
class Proposal:
    """One shard's own fit. A shard without a usable row has none."""

    estimate: Estimate | None
    clusters: Floats  # the offset of each one's mean, times the root of its share of the rows
    far: Floats  # the shares of rows with a far cell: in each column, and last in any
    reach: Floats  # as in `ScatterFit`, from a fit of all its rows
    density: float


@dataclass(frozen=True)
class Propose:
    """Asks for a high-breakdown fit of a shard's sample, or for Algorithm 1 of all its rows."""

    sampler: Sampler
    problem: Problem
    is_one_of_many: bool

    @property
    def is_poll(self) -> bool:
        return self.problem.settings.refine

    def __call__(self, shard: Shard) -> Proposal:
        problem, size = self.problem, self.problem.n_columns
        sample, density = self.sampler.draw(shard, problem.frame)
        if density == 0:
            return Proposal(None, np.empty((0, size)), np.zeros(size + 1), np.zeros(2), 0.0)
        sample, far = starting_rows(sample, problem)
        rows = np.ascontiguousarray(sample.z[:, 1:])
        kept, clusters = majority(rows, problem, self.is_one_of_many and problem.settings.refine)
        estimate = Estimate.of_rows(rows[kept], problem.n_axes, problem.seed)
        offsets = np.empty((min(len(clusters), MOST_CLUSTERS), size))
        for offset, members in zip(offsets, clusters, strict=False):
            offset[:] = (rows[members].mean(axis=0) - estimate.center) * members.mean() ** 0.5
        if problem.settings.refine:
            return Proposal(estimate, offsets, far, np.zeros(2), density)
        start = Start(estimate, _to_watch(problem, estimate, offsets, 1.0), len(rows), far)
        refinement = Refinement(problem, self.sampler, start)
        weight = np.array([density * sum(len(block.rows) for block in shard.blocks())])
        while refinement.advance([refinement.question(shard)], weight):
            pass
        fit = refinement.fit()
        return Proposal(fit.estimate, offsets, far, fit.reach, density)

    def screen(self, answer: Proposal, n_rows: int | None) -> None:
        size, clusters = self.problem.n_columns, answer.clusters
        self.sampler.screen(answer.density)
        require((answer.estimate is None) == (answer.density == 0), "it has no fit")
        require_finite(clusters, (min(len(clusters), MOST_CLUSTERS), size), "clusters")
        require(np.abs(clusters).max(initial=0) <= 2 * LARGEST, "its clusters are absurd")
        require_finite(answer.far, (size + 1,), "share of far cells")
        require(0 <= answer.far.min() <= answer.far.max() <= 1, "its shares do not add up")
        require_finite(answer.reach, (2,), "cutoff")
        if answer.estimate is not None:
            answer.estimate.screen(size, self.problem.n_axes)


def starting_rows(sample: Chunk, problem: Problem) -> tuple[Chunk, Floats]:
    """Return complete rows, and the shares of far cells, which if scattered count as gaps.

    Where complete rows are few, each gap gets its column's median, with noise if they are many.
    """
    z, far = sample.z, np.zeros(problem.n_columns + 1)
    if (are_far := np.abs(z[:, 1:]) > problem.far_cells).any():
        far = np.append(are_far.sum(axis=0), np.count_nonzero(are_far.any(axis=1))) / len(z)
        if are_scattered(far, len(z)):
            z[:, 1:][are_far], sample.leverage[are_far.any(axis=1)] = np.nan, np.nan
    n_complete = np.count_nonzero(are_complete := ~np.isnan(sample.leverage))
    if n_complete < len(z):
        if n_complete >= min(0.8 * len(z), max(10 * z.shape[1], 0.2 * len(z))):
            return sample.take(are_complete), far
        gaps = np.isnan(z[:, 1:])
        # So many equal cells would pass for a constant column, which EM could never leave.
        deviations = problem.far_cells / FAR * (gaps.mean(axis=0) > _SPARSE)
        noise = np.random.default_rng(problem.seed).standard_normal(gaps.shape) * deviations
        np.copyto(z[:, 1:], noise, where=gaps)
        sample.leverage[:] = np.vecdot(z[:, 1:], z[:, 1:])
    return sample, far


class Proposals:
    """Those of the shards that have rows."""

    def __init__(self, answers: Answers[Proposal], problem: Problem, sampler: Sampler) -> None:
        if not (weights := credited(answers)).any():
            raise QuorumError("No shard that holds a usable row proposed a fit. Fit again.")
        self._problem, self._heard = problem, [answers.values[j] for j in np.flatnonzero(weights)]
        self._estimates = [one.estimate for one in self._heard if one.estimate]
        self.shards = np.array(answers.shards, np.int64)[weights > 0]
        self.weights = weights[weights > 0]
        self.n_sampled = (self.weights / problem.row_weight).clip(1, sampler.size)
        self.centers = np.array([one.center for one in self._estimates])
        self.variances = np.array([one.variances for one in self._estimates])
        self.far = np.array([one.far for one in self._heard])

    def fused(self) -> ScatterFit:
        """Return the result of Algorithm 1."""
        problem, weight = self._problem, float(self.weights.sum())
        estimate = fuse(self._estimates, problem.settings.n_components, problem.settings.fusion)
        reach = weighted_median(np.array([one.reach for one in self._heard]), self.weights)
        return ScatterFit.combined(problem, estimate, weight / problem.row_weight, weight, reach)

    def candidates(self) -> list[Estimate]:
        """Return the pools of all and of the typical half, then fits as diverse as can be."""
        problem, weights, heard = self._problem, self.weights, np.arange(len(self.weights))
        if len(heard) == 1:
            return self._estimates.copy()
        if len(heard) > _MOST_HEARD:
            weights = np.bincount(_evenly(weights, _MOST_HEARD)).astype(np.float64)
            heard = np.flatnonzero(weights)
        outlines = np.hstack([self.centers, np.sqrt(self.variances)])

        def nearest(outline: Floats) -> Ints:
            squares = np.square(outlines[heard] - outline).sum(axis=1)
            # Rounding must not break a tie.
            return heard[np.argsort(np.log(squares + 1e-24).round(7), kind="stable")]

        order = nearest(np.median(outlines[heard], axis=0))
        # All together are right for sorted rows, of which each shard is a slice.
        groups = [order, order[: len(order) // 2 + 1]]
        for j in np.unique(order[_evenly(weights[order], _N_OWN)]):
            # A shard with too few rows for a fit borrows from those most like it.
            size = min(np.ceil(5 * problem.n_axes / self.n_sampled[j]), len(order) // 4 + 1)
            groups.append(nearest(outlines[j])[: int(size)])
        pools = [pool([self._estimates[j] for j in g], weights[g], problem.seed) for g in groups]
        # The first wins a tie, and must not have been shrunk by a tight minority.
        whole, half = (np.log(one.variances + 1e-100).mean() for one in pools[:2])
        return [pools[1], pools[0], *pools[2:]] if half > whole + 0.1 else pools

    def start(self, estimate: Estimate) -> Start:
        shares, offsets = self.weights / self.weights.sum(), [one.clusters for one in self._heard]
        own = np.repeat(shares, [len(one) for one in offsets])
        clusters = _to_watch(self._problem, estimate, np.concatenate(offsets), own)
        return Start(estimate, clusters, float(self.n_sampled.sum()), shares @ self.far)


def _evenly(weights: Floats, count: int) -> Ints:
    """Return the positions at the middles of `count` equal shares of the weight."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends, (np.arange(count) + 0.5 + 1e-6) * (ends[-1] / count))


def _to_watch(
    problem: Problem, estimate: Estimate, offsets: Floats, shares: Floats | float
) -> Floats:
    """Pool shards' clusters, and return as columns the directions that they would stretch."""
    if len(offsets) == 0:
        return offsets.T
    white = whitened(problem, estimate, offsets.T)
    factors = np.sqrt(shares / np.maximum(np.square(white).sum(axis=0) / _LOUDEST, 1))
    _, lengths, mixes = np.linalg.svd(white * factors, full_matrices=False)
    return offsets.T * factors @ mixes[lengths**2 > _LEAST_EXCESS][:MOST_CLUSTERS].T
