"""Newton's method for one fit, over the shards that agree.

Between two changes of the weighting or of the kept shards the objective is fixed, and each step
lowers it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.design import Factor
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.label_noise import slope_signs
from quorumfit.models.glm.newton import NormalEquations
from quorumfit.models.glm.prior import relaxed
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.quadratics import Quadratics, View, agreeing
from quorumfit.models.glm.sums import Sums
from quorumfit.models.glm.tuning import Tuner, rows_moved
from quorumfit.models.glm.weighting import P, LabelWeighting, ResidualWeighting
from quorumfit.models.robust.residuals import strata_of
from quorumfit.numerics.anderson import Anderson
from quorumfit.numerics.quantiles import pooled_sketches, weighted_median

#: A shard that is rejected this many times stays so, or one on the border could flip for ever.
_MOST_REJECTIONS = 4
#: A weighting is replaced only if that moves the fit by this many standard errors. The bar doubles
#: with each replacement, so the objective is soon fixed for good.
_WORTH_RETUNING = 0.03
#: Reweighted least squares still descends if its step is stretched by less than two.
_MOST_STRETCH = 1.8
#: A step moves a typical row's predictor by no more than this, or than the predictor's own size.
_LONGEST_STEP = 3.0


@dataclass(frozen=True)
class Sizes:
    """How much each shard's latest sums stand for."""

    n_rows: Floats  # the weight of the rows behind them
    to_whole: Floats  # the factor that makes a sample stand for its shard
    fraction: float  # and the further one that gives all samples their effective size
    credited: Floats  # its weight in the test of homogeneity


class _Trial(NamedTuple):
    """Where a step began."""

    parameters: Floats
    step: Floats
    loss: float
    weight: float
    slope: float  # by which the objective would fall, if it were straight


class Target:
    """One target's estimate, and what the shards last said about it."""

    def __init__(self, estimate: Estimate, equations: NormalEquations, n_shards: int) -> None:
        self.estimate, self._n_shards = estimate, n_shards
        self.drift = 0.0  # of the predictor, since the information was summed
        self.restart(equations)

    def restart(self, equations: NormalEquations) -> None:
        """Forget the shards' sums, which no longer bear on the estimate."""
        own_ridge = float(isinstance(self.estimate.weighting, LabelWeighting))
        self.equations, self.quadratics = equations, Quadratics(equations, self._n_shards, own_ridge)
        self.sums: dict[int, Sums] = {}
        self.anderson, self._place = Anderson(), np.zeros(len(self.estimate.parameters))
        self.trial: _Trial | None = None
        self.factor: Factor | None = None
        self.size = np.inf  # of the last step, in standard errors

    def accelerated(self, step: Floats, metric: Floats) -> Floats:
        """Extrapolate from the last steps, where those converge only linearly."""
        if self.size > 1:
            self.anderson.reset()
            return step
        improved = self.anderson.improve(self._place, step, metric)
        extras = self.estimate.extras + improved[self.equations.n_slopes :]
        step = improved if (extras >= 0).all() else step
        self._place = self._place + step
        return step

    def each(self, part: Callable[[Sums], float]) -> Floats:
        """Return one number a shard; 0 for one that has not been heard."""
        values = np.zeros(self._n_shards)
        values[list(self.sums)] = [part(sums) for sums in self.sums.values()]
        return values

    def pooled(self, part: Callable[[Sums], Any], shares: Floats) -> Any:
        return reduce(add, (shares[shard] * part(sums) for shard, sums in self.sums.items()))


class Descent:
    """`metric` is the rows' mean Gram matrix, in which steps are measured."""

    def __init__(
        self,
        problem: Problem,
        estimates: list[Estimate],
        ridge: Floats,
        metric: Floats,
        tuner: Tuner | None,
        n_shards: int,
    ) -> None:
        self._problem, self._metric, self.tuner = problem, metric, tuner
        self.targets = [
            Target(one, NormalEquations(problem.design, one.family, ridge), n_shards)
            for one in estimates
        ]
        self.kept, self.offsets = np.ones(n_shards, dtype=bool), np.zeros(n_shards)
        self._age = np.full(n_shards, np.inf)  # rounds since each shard's last usable reply
        self._n_rejections, self._n_retunings = np.zeros(n_shards), 0
        self.size = self.remaining = np.inf  # of the last step and the next, in standard errors
        self.wants_information = True

    @property
    def heard(self) -> Flags:
        return self._age <= 1

    @property
    def has_long_tails(self) -> bool:
        """Whether some features do. Then a few rows carry much of every sum."""
        sums = self.targets[0].sums.values()
        return sum(one.n_in_tails for one in sums) > 0.003 * sum(one.n_counted for one in sums)

    def restart(self, basis: Floats | None) -> None:
        for target in self.targets:
            family, ridge = target.estimate.family, target.equations.ridge
            target.restart(NormalEquations(self._problem.design, family, ridge, basis))
        self._age[:], self._n_rejections[:], self._n_retunings = np.inf, 0, 0
        self.size = self.remaining = np.inf
        self.wants_information = True

    def absorb(self, replies: dict[int, tuple[Sums, ...]]) -> None:
        """Take in a round's sums. A shard that missed one round is stood in for by its last."""
        was_heard, self._age = self.heard, self._age + 1
        fresh = [j for j, own in replies.items() if was_heard[j] or own[0].information is not None]
        self._age[fresh], self.wants_information = 0, len(fresh) < len(replies)
        lost = np.flatnonzero(was_heard & ~self.heard).tolist()
        for at, target in enumerate(self.targets):
            quadratics = target.quadratics
            for shard in fresh:
                target.sums[shard] = sums = replies[shard][at]
                quadratics.scores[shard] = sums.score
                if sums.information is not None:
                    quadratics.informations[shard], target.drift = sums.information, 0.0
            for shard in lost:
                del target.sums[shard]
                quadratics.informations[shard] = quadratics.scores[shard] = 0
            if self._tests_shards:
                quadratics.solve(fresh + lost)

    @property
    def _tests_shards(self) -> bool:
        settings = self._problem.settings
        return len(self.kept) > 1 and settings.max_outliers > 0 and settings.refine

    def advance(self, sizes: Sizes) -> None:
        """Judge the shards, then step and retune."""
        before = self.kept
        if self._tests_shards:
            self._judge(sizes)
        steps = [self._step(target, sizes) for target in self.targets]
        self.size = max(target.size for target in self.targets)
        self.remaining = max(steps) + max(self._retune(target, sizes) for target in self.targets)
        if (self.kept != before).any():
            self.remaining = max(self.remaining, self.size)

    def _judge(self, sizes: Sizes) -> None:
        first, settings = self.targets[0], self._problem.settings
        if settings.is_numeric:
            views = self._views_of_residuals(first, sizes)
            weighting = first.estimate.weighting
            sound = 2 * first.each(lambda sums: weighting.n_fitting(sums.table)) > sizes.n_rows
        else:
            views, (sound, is_reversed) = self._views_of_labels(), self._follow_the_fit()
        weights = sizes.credited * self.heard
        kept, self.offsets = agreeing(views, weights, sound, self.kept, sizes.fraction == 1 and not self.has_long_tails, 4.0 if settings.is_numeric or not self.has_long_tails else P.get('H', 12))
        if not settings.is_numeric:
            kept = kept & ~is_reversed
            kept |= self._loses_a_class(kept)
        self._n_rejections += self.kept & ~kept & self.heard
        if (kept & self.heard & (self._n_rejections < _MOST_REJECTIONS)).any():
            kept = kept & (self._n_rejections < _MOST_REJECTIONS)
        kept = np.where(self.heard, kept, self.kept)
        self.kept = kept if (kept & self.heard).any() else np.ones(len(kept), dtype=bool)

    def _views_of_labels(self) -> list[View]:
        whole = [target.quadratics for target in self.targets]
        along = [t.quadratics.along_the_fit(t.estimate.parameters) for t in self.targets]
        sizes = np.sum([np.einsum("kii->k", one.informations[:, :-1, :-1]) for one in along], axis=0)
        return [View(along, sizes, np.ones(len(sizes)), P.get("X", 1.5)), View(whole, sizes, np.ones(len(sizes)), P.get("Y", 3))]

    @staticmethod
    def _views_of_residuals(target: Target, sizes: Sizes) -> list[View]:
        """Most faults shift or stretch a shard's targets, and a test of just that is the more powerful."""
        sums = np.zeros((len(sizes.n_rows), 3, 3))
        sums[list(target.sums)] = [one.calibration for one in target.sums.values()]
        along = Quadratics.of(sums[:, :2, :2].copy(), sums[:, 2, :2].copy())
        weights, whole = target.each(lambda s: s.weight), target.quadratics
        expected = target.each(lambda s: s.variances / s.weight if s.weight else 0.0)
        # The noisiest rows tend to have the most leverage, so chance goes by their variance.
        loudest = target.each(lambda s: s.fourth_powers / s.variances if s.variances else 0.0)
        expected, loudest = (np.where(one > 0, one, 1.0) for one in (expected, loudest))
        views = []
        for model, squares, n, usual, most, far in (
            (along, sums[:, 2, 2], weights, 1.0, 1.0, P.get("X", 1.0)),
            (whole, target.each(lambda s: s.squares), whole.informations[:, 0, 0], expected, loudest, P.get("Y", 2)),
        ):
            left = np.maximum(squares - model.statistics(model.steps), 0)
            spare = (1 - model.ranks / np.maximum(sizes.n_rows, 1)).clip(0.2)
            observed = left / np.maximum(n * spare, 1e-300)
            ratio = max(float(weighted_median(observed / usual, sizes.credited * (n > 0) + 1e-300)), P.get("M", 0.5))
            # A noisy site pulls harder by chance, and is not for that reason wrong.
            views.append(View([model], n * usual, np.clip(observed, most * ratio, P.get('O', 2) * most * ratio), far))
        return views

    def _follow_the_fit(self) -> tuple[Flags, Flags]:
        """Flag the shards whose labels do not run against most rows', and those that clearly do."""
        covariances, variances = np.zeros((2, len(self.kept)))
        for target in self.targets:
            own, chance = slope_signs(np.array([sums.table for sums in target.sums.values()]))
            covariances[list(target.sums)] += own * np.sign(own.sum())
            variances[list(target.sums)] += chance
        scores = covariances / np.sqrt(variances + 1e-300)
        sound = scores >= -2
        usual = covariances[sound].sum() / (variances[sound].sum() + 1e-300) * np.sqrt(variances)
        # The log likelihood ratio of slopes that are the usual ones reversed.
        return sound, (scores < -1.5) & (-2 * scores * usual > P.get("V", 4))

    def _loses_a_class(self, kept: Flags) -> bool:
        """Shards of rows that were sorted by class all differ, and none of them can be spared."""
        for target in self.targets:
            holds = np.array([sums.totals > 0 for sums in target.sums.values()])
            if (holds[kept[list(target.sums)]].sum(axis=0) < np.minimum(holds.sum(axis=0), 2)).any():
                return True
        return False

    def _step(self, target: Target, sizes: Sizes) -> float:
        """Move one target's estimate. Return the likely size of the step after this one."""
        estimate, quadratics = target.estimate, target.quadratics
        family, parameters = estimate.family, estimate.parameters
        shares = quadratics.shares(self.kept, sizes.to_whole)
        score, information = quadratics.pooled(shares)
        scalars = target.pooled(lambda s: np.array([s.loss, s.weight, s.slope, s.variances, s.n_doubted, s.doubted_loss]), shares * self.kept)
        loss, weight, slope, variances, n_doubted, doubted_loss = scalars.tolist()
        # A doubted row costs what one on the border of doubt does, at least.
        objective, total = loss + doubted_loss, weight + n_doubted
        if (rise := self._rise(target, objective, total)) > 0:
            assert target.trial is not None
            trial = target.trial
            share = min(max(trial.slope / (2 * (trial.slope + rise)), 0.1), 0.5)  # A parabola's least.
            target.trial = trial._replace(step=share * trial.step, slope=share * trial.slope)
            self._move(target, (share - 1) * trial.step)
            self.wants_information = True
            target.anderson.reset()
            return np.inf
        if self._problem.settings.alpha is None and sizes.fraction == 1:
            target.equations = relaxed(target.equations, self._problem.frame, parameters, score, information)
        equations = target.equations
        step, target.factor = equations.step(parameters, score, information, self._most_noise(target, shares))
        is_reweighted = slope != weight
        if is_reweighted:
            step *= weight / max(slope, weight / _MOST_STRETCH, 1e-300)
        dispersion = variances / weight if variances else 1.0
        squares = max(step @ (information + equations.penalty) @ step, 0) * sizes.fraction
        previous, target.size = target.size, np.sqrt(squares / dispersion / max(target.factor.rank, 1))
        if self._problem.settings.screens_leverage:
            errors = equations.slope_errors(target.factor) * np.sqrt(dispersion / sizes.fraction)
            errors = np.hstack([errors, equations.unseen(target.factor, information)])
            target.estimate = replace(estimate, slope_errors=errors)
        move = self._length(estimate, equations.in_frame(step))
        rate = 0.0 if family.is_quadratic else min(target.drift + move, 1.0)
        if not family.is_quadratic:
            step *= min(max(_LONGEST_STEP, self._length(estimate, parameters)) / max(move, 1e-300), 1)
        if is_reweighted or family.n_extras or previous < np.inf:
            observed = target.size / previous if 0 < previous < np.inf else 0.3
            rate = max(rate, min(observed, 1.0)) if is_reweighted or family.n_extras else rate
        if is_reweighted or not family.is_quadratic:
            target.drift += move / np.sqrt(dispersion)
        self.wants_information |= target.drift > 0.15
        if is_reweighted or family.n_extras:
            step = target.accelerated(step, information / dispersion)
        target.trial = _Trial(parameters, step, objective, total, float(step @ (score - equations.shrinkage(parameters))))
        self._move(target, step)
        return float(target.size * rate)

    @staticmethod
    def _rise(target: Target, loss: float, weight: float) -> float:
        """Return by how much the last step raised the objective. Other weights make it another one."""
        trial, cost = target.trial, target.equations.cost
        if trial is None or trial.slope < 1e-4 or target.estimate.family.is_quadratic or abs(weight - trial.weight) > 1e-9 * weight:
            return 0.0
        return loss + cost(target.estimate.parameters) - (trial.loss + cost(trial.parameters)) * (1 + 1e-9)

    def _length(self, estimate: Estimate, change: Floats) -> float:
        """Return by how much a change of the parameters moves a typical row's predictors."""
        thetas = replace(estimate, parameters=change).thetas
        return float(np.sqrt(max(np.vdot(thetas @ self._metric, thetas) / len(thetas), 0)))

    def _most_noise(self, target: Target, shares: Floats) -> Floats:
        """No more than `max_outliers` of a class's labels may be wrong."""
        if not target.estimate.family.n_extras:
            return np.empty(0)
        totals = target.pooled(lambda sums: sums.totals, shares)
        own = totals / totals.sum()
        return own * np.minimum(self._problem.settings.max_outliers / (1 - own + 1e-12), 0.95)

    @staticmethod
    def _move(target: Target, step: Floats) -> None:
        parameters = target.estimate.parameters + target.equations.in_frame(step)
        target.estimate = replace(target.estimate, parameters=parameters)
        target.quadratics.moved(step)

    def table(self, sizes: Sizes, kept: Flags, at: int = 0) -> Floats:
        """Return the pooled histogram of the latest round, in effective rows."""
        target, shares = self.targets[at], sizes.to_whole * sizes.fraction * kept
        fresh = np.flatnonzero(self._age == 0).tolist()
        return reduce(add, (shares[shard] * target.sums[shard].table for shard in fresh))

    def _retune(self, target: Target, sizes: Sizes) -> float:
        """Update a target's weighting. Return about how far that will move the fit."""
        old = target.estimate.weighting
        shares = sizes.to_whole * self.kept * (self._age == 0)
        if not shares.any():
            return 0.0
        if isinstance(old, LabelWeighting):
            return self._balance(target, old, shares, sizes.fraction)
        assert self.tuner is not None
        table, n_rows = self.table(sizes, self.kept), shares @ sizes.n_rows * sizes.fraction
        resolution = self._problem.resolution(target.estimate.parameters)
        new: ResidualWeighting = self.tuner.updated(old, table, resolution)
        rank = target.factor.rank if target.factor else 1
        moved = np.sqrt(rows_moved(old, new, table) / max(rank, 1))
        if 1e-3 < moved < _WORTH_RETUNING * 2**self._n_retunings:
            new, moved = old, 0.0
        elif moved > 0.05:
            target.anderson.reset()
        self._n_retunings += 1
        self.wants_information |= moved**2 * rank > 0.01 * n_rows
        sketches = [sums.fitted for sums in target.sums.values()]
        fitted, weights = pooled_sketches(sketches, (shares * sizes.n_rows)[list(target.sums)])
        if len(fitted):
            new = replace(new, strata=strata_of(fitted, weights, table[0].sum()))
        target.estimate = replace(target.estimate, weighting=new)
        return float(moved)

    def _balance(self, target: Target, old: LabelWeighting, shares: Floats, fraction: float) -> float:
        if not isinstance(self._problem.settings.class_weights, str):
            return 0.0
        totals = target.pooled(lambda sums: sums.totals, shares) / old.class_weights
        weights = np.where(totals > 0, totals.mean() / np.maximum(totals, 1e-300), 1.0)
        change = float(np.abs(np.log(weights / old.class_weights)).max())
        target.estimate = replace(target.estimate, weighting=replace(old, class_weights=weights))
        self.wants_information |= change > 0.05
        return change * np.sqrt(totals.min() * fraction + 1)
