"""Pools and judges whole fits, for streams."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from quorumfit.contracts import Flags, Floats, Layout
from quorumfit.models.design import Design
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.fit import GlmFit, NoiseShape
from quorumfit.models.glm.multinomial import label_family
from quorumfit.models.glm.newton import NormalEquations
from quorumfit.models.glm.pool import Pool
from quorumfit.models.glm.result import Solution
from quorumfit.models.glm.weighting import ResidualWeighting
from quorumfit.models.robust.cut import normal_cutoff
from quorumfit.models.robust.leverage import TAIL, Limits
from quorumfit.models.robust.quadratics import Quadratics
from quorumfit.models.robust.residuals import NORMAL_SCORES, VarianceFunction, strata_of
from quorumfit.models.robust.views import View, agreeing
from quorumfit.numerics.quantiles import pooled_sketches, weighted_median

#: Beside a batch with this many times the typical leverage, rounding would lose all the others.
_LOUDEST = 1e4
#: Groups are made of batches that are alike, so they differ beyond chance without any fault.
_MATERIAL = 0.3


class GlmPooling:
    """The `Pooling` of regressions and classifiers whose columns have this layout."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def aligned(self, pools: Sequence[Pool]) -> list[Pool]:
        """Restate the pools in the frame of the most typical one."""
        weights = np.array([one.weight for one in pools])
        logs = np.log([np.append(one.frame.scale, one.frame.target_scale[0]) for one in pools])
        oddness = np.abs(logs - weighted_median(logs, weights)).max(axis=1)
        frame = pools[int(np.argmax(oddness <= oddness.min() + 1))].frame
        return [one.restated(frame) for one in pools]

    def judge(self, fits: Sequence[Pool], n_rows: Floats) -> tuple[Flags, Floats]:
        """Compare the intercepts and the numbers' slopes, given the levels' common effects."""
        if len(fits) == 1:
            return np.ones(1, dtype=bool), np.zeros((1, 1))
        pools = self.aligned(fits)
        size, width = len(pools[0].seen), 1 + self._layout.n_numbers
        numbers = np.flatnonzero(np.arange(pools[0].slopes.shape[1]) % size < width)
        common, models, points = self._consensus(pools, n_rows), [], []
        for at, theta in enumerate(common):
            rows = [one.informations[at][numbers] for one in pools]
            grams = np.array([own[:, numbers].toarray() for own in rows])
            scores = np.array([self._score(one, at, theta)[numbers] for one in pools])
            leverage = np.einsum("kii->k", grams) / n_rows
            damping = np.minimum(
                _LOUDEST * weighted_median(leverage, n_rows) / leverage.clip(1e-300), 1
            )
            models.append(Quadratics.of(grams * damping[:, None, None], scores * damping[:, None]))
            points.append(
                models[-1].steps
                * np.sqrt(weighted_median(np.einsum("kii->ki", grams) / n_rows[:, None], n_rows))
            )
        scales = np.array([one.scale for one in pools])
        least = getattr(pools[0].estimates[0].weighting, "resolution", 0.0)
        typical = max(float(weighted_median(scales, n_rows)), least, 1e-150)
        sizes = np.sum([one.informations[:, 0, 0] for one in models], axis=0)
        row_weights = np.array([one.weight for one in pools]) / n_rows
        view = View(
            models,
            sizes * typical**2,
            scales.clip(typical, 2 * typical) ** 2 * row_weights.clip(1),
            _MATERIAL,
        )
        everyone = np.ones(len(pools), dtype=bool)
        return agreeing([view], n_rows, everyone, everyone, seeks_bloc=False), np.hstack(points)

    def _consensus(self, pools: list[Pool], n_rows: Floats) -> Floats:
        """Return the slopes of the group that most others are near, or with levels, of those."""
        slopes, squares = np.array([one.slopes for one in pools]), np.zeros((len(pools),) * 2)
        for j, one in enumerate(pools):
            for at, information in enumerate(one.informations):
                offsets = (slopes[:, at] - slopes[j, at]).T
                squares[j] += np.einsum("ik,ik->k", offsets, information @ offsets) / n_rows[j]
        typical = weighted_median(squares, n_rows)
        best = int(typical.argmin())
        if not self._layout.n_levels:
            return slopes[best]
        is_near = squares[:, best] <= max(9 * typical[best], 0)
        # A group with levels that no near one has is far for that alone.
        known = np.any([one.seen for one, near in zip(pools, is_near, strict=True) if near], axis=0)
        chosen = [
            p for p, near in zip(pools, is_near, strict=True) if near or (p.seen > known).any()
        ]
        return self.pool(chosen).slopes

    def _score(self, pool: Pool, at: int, theta: Floats) -> Floats:
        """Return the score of a pool's rows at theta, without the ridge."""
        own = pool.estimates[at]
        logits = getattr(own.family, "logits", np.ones((1, 1)))
        shrinkage = (logits.T @ logits @ own.thetas * pool.ridges[at]).ravel()
        return pool.informations[at] @ (own.thetas.ravel() - theta) + shrinkage

    def pool(self, fits: Sequence[Pool]) -> Pool:
        pools = self.aligned(fits)
        weights = np.array([one.weight for one in pools])
        largest, seen = pools[int(weights.argmax())], np.any([one.seen for one in pools], axis=0)
        ridges = np.array([np.where(one.ridges > 0, one.ridges, np.inf) for one in pools]).min(
            axis=0
        )
        pooled = replace(
            largest,
            informations=tuple(
                reduce(add, own) for own in zip(*(p.informations for p in pools), strict=True)
            ),
            meats=tuple(reduce(add, own) for own in zip(*(p.meats for p in pools), strict=True)),
            ridges=np.where(ridges < np.inf, ridges, 0),
            seen=seen,
            dof=float(weights.sum() - seen.sum()),
        )
        estimates, between = [], 0.0
        for at, start in enumerate(largest.estimates):
            equations = self._equations(pooled, at)
            theta = np.ravel([equations.design.without_baselines(one) for one in start.thetas])
            score = reduce(add, (self._score(one, at, theta) for one in pools))
            theta = (
                theta
                + equations.step(theta, score, pooled.informations[at].toarray(), np.empty(0))[0]
            )
            between += sum(
                (d := one.slopes[at] - theta) @ (one.informations[at] @ d) for one in pools
            )
            family, extras = _pooled_noise([one.estimates[at] for one in pools], weights)
            estimates.append(replace(start, family=family, parameters=np.append(theta, extras)))
        pooled = replace(pooled, estimates=tuple(estimates))
        if isinstance(largest.estimates[0].weighting, ResidualWeighting):
            return _with_pooled_residuals(pooled, pools, weights, max(between, 0))
        return pooled

    def _equations(self, pool: Pool, at: int) -> NormalEquations:
        family: Any = pool.estimates[at].family
        family = label_family(family.n_classes) if family.n_extras else family
        return NormalEquations(
            Design.of(self._layout, pool.frame, pool.seen), family, pool.ridges[at]
        )

    def fit(self, pool: Pool) -> GlmFit:
        """Return the fit that the user sees."""
        predictors, estimates, informations = [], [], [one.toarray() for one in pool.informations]
        for at, (estimate, information) in enumerate(
            zip(pool.estimates, informations, strict=True)
        ):
            equations = self._equations(pool, at)
            plain = replace(estimate, family=equations.family, parameters=estimate.thetas.ravel())
            solution = Solution(equations, plain, information, pool.seen)
            inverse = solution.factor.inverse()
            covariance = inverse @ (pool.meats[at] @ inverse)
            predictors += solution.predictors(pool.frame, covariance, np.empty((0, 0)), pool.dof, 0)
            parameters = np.append(solution.estimate.parameters, estimate.extras)
            slopes = equations.slope_errors(equations.factor(information + equations.penalty))
            estimates.append(
                replace(estimate, parameters=parameters, slope_errors=slopes * pool.scale)
            )
        theta = estimates[0].thetas[0].copy()
        information = informations[0][: len(pool.seen), : len(pool.seen)]
        theta[0] -= pool.frame.centered * information[0] @ theta / max(information[0, 0], 1e-300)
        explained = theta @ information @ theta
        return GlmFit(
            layout=self._layout,
            frame=pool.frame,
            predictors=tuple(predictors),
            estimates=tuple(estimates),
            limits=replace(Limits.none(equations.design), tail=TAIL),
            informations=np.array(informations),
            ridges=pool.ridges,
            scale=float(pool.scale * pool.frame.target_scale[0]),
            r_squared=float(explained / (explained + pool.dof * pool.scale**2))
            if pool.scale
            else 1.0,
            noise_shape=pool.noise_shape,
            shard_thetas=np.empty((0, len(predictors), len(pool.seen))),
        )


def _pooled_noise(estimates: list[Estimate], weights: Floats) -> tuple[Any, Floats]:
    """Return the family of most rows, and the mean label noise of those that have it."""
    is_noisy = np.array([one.family.n_extras > 0 for one in estimates])
    if 2 * weights[is_noisy].sum() <= weights.sum():
        return estimates[int(is_noisy.argmin())].family, np.empty(0)
    noisy = [one for one in estimates if one.family.n_extras]
    return noisy[0].family, np.average([one.extras for one in noisy], 0, weights[is_noisy])


def _with_pooled_residuals(
    pooled: Pool, pools: list[Pool], weights: Floats, between: float
) -> Pool:
    """Pool the residuals' scale, variance function and shape."""
    weightings: list[Any] = [one.estimates[0].weighting for one in pools]
    resolution = float(weighted_median(np.array([one.resolution for one in weightings]), weights))
    scale = np.sqrt(
        (sum(one.dof * one.scale**2 for one in pools) + between) / max(pooled.dof, 1e-300)
    )
    shares = weights / weights.sum()
    variance = VarianceFunction.constant(max(scale, resolution))
    shape = None
    shapes = [one.noise_shape for one in pools]
    if scale > resolution and 2 * shares @ [one is not None for one in shapes] > 1:
        known = [np.empty(0) if one is None else one.fitted for one in shapes]
        fitted = strata_of(*pooled_sketches(known, shares), weights.sum())
        scales = np.array([one.variance(fitted) for one in weightings])
        mean = np.sqrt(shares @ scales**2)
        variance = VarianceFunction(fitted, mean) if np.ptp(mean) > 1e-9 * scale else variance
        tables = [
            np.tile(NORMAL_SCORES, (len(fitted), 1))
            if one is None
            else np.transpose([np.interp(fitted, one.fitted, column) for column in one.quantiles.T])
            for one in shapes
        ]
        shape = NoiseShape(
            fitted, np.einsum("k,kf,kfq->fq", shares, scales, tables) / variance(fitted)[:, None]
        )
    cutoff = float(weighted_median(np.array([one.cutoff for one in weightings]), weights))
    weighting = ResidualWeighting(
        variance, max(cutoff, normal_cutoff(pooled.dof)), resolution=resolution
    )
    estimates = (replace(pooled.estimates[0], weighting=weighting),)
    return replace(
        pooled, estimates=estimates, scale=float(scale * (scale > resolution)), noise_shape=shape
    )
