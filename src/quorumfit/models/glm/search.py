"""A shard's own high-breakdown fit: an S-estimate from several starts, then a few M-steps."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.models.design import mirror
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.sites.start import differences
from quorumfit.models.glm.tuning import STANDARD_TUNING
from quorumfit.models.glm.weighting import biweight
from quorumfit.models.robust.majority import Majority
from quorumfit.numerics.concentration import concentrate
from quorumfit.numerics.quantiles import middle

_SCOUTING_STEPS, _MOST_STEPS = 2, 200
#: S-steps end when the scale changes by less than this share.
_ROUGH, _FINE = 1.5e-2, 1e-9
# Random subsets of as many rows as terms are seldom clean beyond this many terms.
_MAX_TERMS_FOR_SUBSETS = 12
_MAX_SUBSETS = 500
_SUBSET_BUDGET = 30_000  # rows times subsets, over all shards


def high_breakdown_fit(
    problem: Problem, sample: Chunk, ridge: Floats, n_shards: int, search_size: int
) -> tuple[Floats, Floats, float]:
    """Return three fits, and the Gram matrix and scale of the first one's inliers.

    They are the MM-estimate, the S-estimate, and a fit to the rows that the S-estimate rejects.
    """
    family: Any = problem.settings.family
    chosen = problem.thinned(sample)
    rows = sample if chosen.all() or not chosen.any() else sample.take(chosen)
    targets = family.linearized(rows.targets) - (0 if rows.offsets is None else rows.offsets)
    rows = replace(rows, targets=targets[:, None])
    if not problem.settings.site_effects or rows.sites is None:
        return _fit(problem, rows, ridge, n_shards, search_size)
    design, size = problem.design, len(problem.design)
    fit = np.zeros((3, 1, size)), np.zeros((size, size)), 0.0
    for _ in range(2 + bool(design.levels)):  # Each fit chooses better rows to subtract.
        if len((within := differences(design, rows, fit[0][0, 0])).z):
            fit = _fit(problem, within, ridge, n_shards, search_size)
    return fit


def _fit(problem: Problem, rows: Chunk, ridge: Floats, n_shards: int, search_size: int) -> Any:
    whole = search = _Search(problem, rows, ridge, n_shards)
    if len(rows.z) > 2 * search_size:
        rng = np.random.default_rng(problem.sampler.seed)
        chosen = rng.choice(len(rows.z), search_size, replace=False)
        search = _Search(problem, rows.take(chosen), ridge * search_size / len(rows.z), n_shards)
    rivals = search.best_two()
    theta, gram, scale = whole.polish(rivals[0], 2 if search is whole else 4)
    return np.vstack([theta, rivals])[:, None], gram, scale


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

    def __init__(self, problem: Problem, sample: Chunk, ridge: Floats, n_shards: int) -> None:
        self._problem, self._sample, self._n_shards = problem, sample, n_shards
        self._is_whole = n_shards == 1 and problem.n_rows <= problem.sampler.size
        self._y = sample.targets.ravel()
        n_rows, n_terms = len(self._y), len(problem.design)
        self._ones = np.ones(n_rows)
        self._shares = self._ones / n_rows
        self._ridge, self._floor = ridge, n_rows * problem.design.rounding
        self._gram = np.zeros((n_terms, n_terms))
        self._least_squares = self._start(self._ones[None])
        self._step(self._least_squares, 1, radius=np.inf)
        n_free = problem.design.freedom(self._gram, ridge)
        self._n_free = n_free
        if n_shards > 1:
            # Sparing a row for each parameter would cost a small shard its breakdown point. It
            # may overfit instead, since other shards' rows will judge the result.
            n_free = max(2.6 * n_free - n_rows, 0)
        self._majority = Majority(n_rows, n_free, problem.settings.max_outliers)

    def best_two(self) -> Floats:
        """Return the best S-estimate and its rival."""
        if not self._majority.lost:
            return self._least_squares.thetas[[0, 0]]
        # A tiny table's S-scale is the final one, so more starts go on, and to more digits.
        is_final = self._is_whole and (
            self._majority.has_few_rows or self._problem.settings.always_trim
        )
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
            best, rival = rival, best
        if is_final:
            self._step(best, _MOST_STEPS, _FINE)
        return np.concatenate([best.thetas, rival.thetas])

    def polish(self, theta: Floats, n_steps: int) -> tuple[Floats, Floats, float]:
        """Regain efficiency with a few M-steps. Also return the inliers' Gram matrix and scale."""
        residuals = self._y - self._problem.design.matvec(self._sample, theta[None])[0]
        scale = self._majority.scale(np.sort(np.abs(residuals)), self._shares)
        radius = STANDARD_TUNING * max(scale, self._problem.resolution(theta))
        radius = radius if self._majority.lost else np.inf
        weights = biweight(np.abs(residuals) / radius)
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
        thetas = np.zeros((count, len(self._problem.design)))
        return _Fits(thetas, self._y[None].repeat(count, 0), weights.copy())

    def _losses(self, fits: _Fits) -> Floats:
        ordered = np.sort(np.abs(fits.residuals))
        return np.array([self._majority.loss(sizes, self._shares) for sizes in ordered])

    def _step(
        self, fits: _Fits, n_steps: int, tolerance: float = 0.0, radius: float | None = None
    ) -> Floats:
        """Advance the fits in place: by S-steps, or by M-steps if a radius is given."""
        design, radii = self._problem.design, np.empty(len(fits.thetas))
        n_kept, lost = (0, 0.0) if radius else (self._majority.n_kept, self._majority.lost)
        concentrate(
            self._sample.z,
            self._sample.codes,
            design.starts,
            self._y,
            design.sparse,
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
