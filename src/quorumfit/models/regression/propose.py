"""A shard's own high-breakdown fit: an S-estimate from several starts, then a few M-steps."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Floats, Ints, Shard
from quorumfit.models.frame import Chunk
from quorumfit.models.linear.shells import Outskirts, inner_rows
from quorumfit.models.linear.terms import mirror
from quorumfit.models.regression.problem import STANDARD_REACH, Majority, Problem
from quorumfit.models.screens import require, require_finite, require_gram
from quorumfit.numerics.concentration import concentrate
from quorumfit.numerics.quantiles import middle

_SCOUTING_STEPS, _MOST_STEPS = 2, 200
#: S-steps end when the scale changes by less than this share.
_ROUGH, _FINE = 1.5e-2, 1e-9
# Random subsets of as many rows as terms are seldom clean beyond this many terms.
_MAX_TERMS_FOR_SUBSETS = 12
_MAX_SUBSETS = 500
#: In a table of no more rows than this, a few good rows often look like a bunch.
_TINY_TABLE = 80
_SUBSET_BUDGET = 30_000  # rows times subsets, over all shards


@dataclass(frozen=True)
class Proposal:
    """One shard's fit."""

    theta: Floats
    gram: Floats  # of its inliers, per sampled row
    rivals: Floats  # (2, n_terms): the best S-estimate, and a fit to the rows that it rejects
    loss: float
    scale: float
    outskirts: Outskirts
    n_sampled: int
    density: float


@dataclass(frozen=True)
class Propose:
    """Asks each shard for a `Proposal`."""

    problem: Problem
    n_shards: int
    search_size: int  # rows on which to compare starts; the M-steps use the whole sample

    def __call__(self, shard: Shard) -> Proposal:
        problem, n_terms = self.problem, len(self.problem.terms)
        sample, density = problem.sampler.draw(shard, problem.frame)
        n_sampled = len(sample.z)
        sample, outskirts = inner_rows(
            sample,
            problem.terms,
            problem.frame.tied,
            problem.n_rows,
            enforce=problem.max_outliers > 0,
            seek_bunches=problem.n_rows > _TINY_TABLE,
        )
        if n_sampled == 0:
            nothing = np.zeros((n_terms + 2, n_terms))
            return Proposal(nothing[0], nothing[2:], nothing[:2], 0.0, 0.0, outskirts, 0, 0.0)
        whole = search = _Search(problem, sample, self.n_shards)
        if len(sample.z) > 2 * self.search_size:
            rng = np.random.default_rng(problem.sampler.seed)
            rows = rng.choice(len(sample.z), self.search_size, replace=False)
            search = _Search(problem, sample.take(rows), self.n_shards)
        rivals, loss = search.best_two()
        theta, gram, scale = whole.polish(rivals[0], 2 if search is whole else 4)
        return Proposal(theta, gram / n_sampled, rivals, loss, scale, outskirts, n_sampled, density)

    def screen(self, answer: Proposal, n_rows: int | None) -> None:
        n_terms = len(self.problem.terms)
        self.problem.sampler.screen(answer.density)
        require_finite(answer.theta, (n_terms,), "estimate")
        require_finite(answer.rivals, (2, n_terms), "estimate")
        answer.outskirts.screen(n_terms, answer.n_sampled, answer.density)
        require_gram(answer.gram, n_terms)
        require(max(abs(answer.theta).max(), abs(answer.rivals).max()) < 1e140, "it is absurd")
        require(answer.gram[0, 0] <= 1 + 1e-9, "its Gram matrix counts too many rows")
        sizes = (answer.loss, answer.scale)
        require(all(0 <= size < np.inf for size in sizes), "its loss is impossible")


class _Fits(NamedTuple):
    """Several fits to one sample, one a row."""

    thetas: Floats
    residuals: Floats
    weights: Floats

    def best(self, losses: Floats, count: int) -> "_Fits":
        if count >= len(losses):
            return self
        rows = losses.argsort(kind="stable")[:count]
        return _Fits(*(array.take(rows, axis=0) for array in self))


class _Search:
    """Concentration steps on one sample."""

    def __init__(self, problem: Problem, sample: Chunk, n_shards: int) -> None:
        self._problem, self._sample, self._n_shards = problem, sample, n_shards
        self._is_whole = n_shards == 1 and problem.n_rows <= problem.sampler.size
        self._y = sample.targets.ravel()
        n_rows, n_terms = len(self._y), len(problem.terms)
        self._ones = np.ones(n_rows)
        penalty = min(n_rows / problem.total_weight, 1e12)
        self._ridge, self._floor = penalty * problem.terms.ridge, n_rows * problem.terms.rounding
        self._gram = np.zeros((n_terms, n_terms))
        self._least_squares = self._start(self._ones[None])
        self._step(self._least_squares, 1, radius=np.inf)
        n_free = problem.terms.freedom(self._gram, penalty)
        self._n_free = n_free
        if n_shards > 1:
            # Sparing a row for each parameter would cost a small shard its breakdown point. It
            # may overfit instead, since other shards' rows will judge the result.
            n_free = max(2.6 * n_free - n_rows, 0)
        self._majority = Majority(n_rows, n_free, problem.max_outliers)

    def best_two(self) -> tuple[Floats, float]:
        """Return the best S-estimate and its rival, and the loss of the first."""
        if not self._majority.lost:
            return self._least_squares.thetas[[0, 0]], float(self._losses(self._least_squares)[0])
        # A tiny table's S-scale is the final one, so more starts go on, and to more digits.
        is_final = self._is_whole and self._majority.plenty < 1
        n_finalists, rough = (5, _ROUGH / 10) if is_final else (1, _ROUGH)
        scouts = self._start(self._halves())
        if len(subsets := self._subsets()):
            drawn = self._start(subsets)
            promising = drawn.best(self._step(drawn, 1), len(subsets) // 6 + 1)
            scouts = self._start(np.concatenate([scouts.weights, promising.weights]))
        best = scouts.best(self._step(scouts, _SCOUTING_STEPS), n_finalists)
        self._step(best, _MOST_STEPS, rough)
        losses = self._losses(best)
        best, loss = best.best(losses, 1), losses.min()
        # A fit that outliers have captured rejects good rows only, so those make a clean start.
        rival = self._start(_lower_halves(-np.abs(best.residuals)))
        self._step(rival, _SCOUTING_STEPS)
        rival_loss = self._losses(rival)[0]
        if rival_loss < (1.5 if is_final else 1.1) * loss:
            self._step(rival, _MOST_STEPS, rough)
            rival_loss = self._losses(rival)[0]
        if rival_loss < loss:
            best, rival, loss = rival, best, rival_loss
        if is_final:
            self._step(best, _MOST_STEPS, _FINE)
            loss = self._losses(best)[0]
        return np.concatenate([best.thetas, rival.thetas]), float(loss)

    def polish(self, theta: Floats, n_steps: int) -> tuple[Floats, Floats, float]:
        """Regain efficiency with a few M-steps. Also return the inliers' Gram matrix and scale."""
        residuals = self._problem.residuals(self._sample, theta)
        scale = self._majority.scale(np.sort(np.abs(residuals)), self._ones)
        radius = STANDARD_REACH * max(scale, self._problem.resolution(theta))
        radius = radius if self._majority.lost else np.inf
        weights = (1 - np.minimum(np.abs(residuals) / radius, 1) ** 2) ** 2
        fit = _Fits(theta[None].copy(), residuals[None], weights[None])
        self._step(fit, n_steps, radius=radius)
        return fit.thetas[0], mirror(self._gram), scale

    def _halves(self) -> Floats:
        """Starts that need no luck: each is clean for some way in which outliers can lie."""
        y, residuals = self._y, self._least_squares.residuals[0]
        central_y = np.abs(y - middle(np.sort(y)))
        orders = [np.zeros(len(y)), central_y, self._sample.leverage + central_y**2]
        return _lower_halves(np.array([*orders, residuals, -residuals]))

    def _subsets(self) -> Floats:
        """Random starts of as many rows as parameters, which tiny data needs."""
        n_rows, size = len(self._y), int(np.ceil(self._n_free))
        if size > _MAX_TERMS_FOR_SUBSETS or size == 0:
            return np.empty((0, n_rows))
        # Seven times 2^size subsets miss a clean one once in a thousand, at half outliers.
        count = min(7 * 2**size, _MAX_SUBSETS, _SUBSET_BUDGET // n_rows) // self._n_shards
        if count == 0:
            return np.empty((0, n_rows))
        # Lots go by rank, so that the subsets do not depend on the order of the rows.
        by_rank = np.lexsort([self._sample.leverage, self._y])
        chosen = by_rank[_random_ranks(count, size, n_rows, self._problem.sampler.seed)]
        subsets = np.zeros((count, n_rows))
        subsets[np.arange(count)[:, None], chosen] = 1
        return subsets

    def _start(self, weights: Floats) -> _Fits:
        count = len(weights)
        thetas = np.zeros((count, len(self._problem.terms)))
        return _Fits(thetas, self._y[None].repeat(count, 0), weights.copy())

    def _losses(self, fits: _Fits) -> Floats:
        ordered = np.sort(np.abs(fits.residuals))
        return np.array([self._majority.loss(sizes, self._ones) for sizes in ordered])

    def _step(
        self, fits: _Fits, n_steps: int, tolerance: float = 0.0, radius: float | None = None
    ) -> Floats:
        """Advance the fits in place: by S-steps, or by M-steps if a radius is given."""
        terms, radii = self._problem.terms, np.empty(len(fits.thetas))
        n_kept, lost = (0, 0.0) if radius else (self._majority.n_kept, self._majority.lost)
        concentrate(
            self._sample.z,
            self._sample.codes,
            terms.starts,
            self._y,
            terms.sparse,
            self._ridge,
            self._floor,
            n_kept,
            lost,
            radius or 1e-11,
            n_steps,
            tolerance,
            fits.weights,
            fits.thetas,
            fits.residuals,
            radii,
            self._gram,
        )
        return radii


@lru_cache(maxsize=8)
def _random_ranks(count: int, size: int, n_rows: int, seed: int) -> Ints:
    lots = np.random.default_rng(seed).random((count, n_rows))
    return lots.argpartition(size - 1)[:, :size].copy()


def _lower_halves(values: Floats) -> Floats:
    """Flag each row's values up to its median, with those that only rounding sets apart from it."""
    ordered = np.sort(values)
    median, low = (ordered[:, values.shape[1] // parts, None] for parts in (2, 8))
    return (values <= median + 1e-5 * (median - low) + 1e-9).astype(np.float64)
