"""Newton's method for one fit, over the shards that agree.

Between two changes of the weighting or of the kept shards the objective is fixed, and each step
lowers it.
"""

from dataclasses import replace

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.newton import NormalEquations
from quorumfit.models.glm.prior import relaxed
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.sites.verdicts import Sites
from quorumfit.models.glm.sums import Sums
from quorumfit.models.glm.target import Sizes, Target, Trial
from quorumfit.models.glm.tuning import Tuner, rows_cut, rows_moved
from quorumfit.models.glm.verdicts import MOST_REJECTIONS, judge_labels, judge_residuals
from quorumfit.models.glm.weighting import LabelWeighting, ResidualWeighting
from quorumfit.models.robust.residuals import strata_of
from quorumfit.numerics.quantiles import pooled_sketches

#: A weighting is replaced only if that moves the fit by this many standard errors. The bar doubles
#: with each replacement, so the objective is soon fixed for good.
_WORTH_RETUNING = 0.03
#: Reweighted least squares still descends if its step is stretched by less than two.
_MOST_STRETCH = 1.8
#: But a step of more standard errors fits a few far rows, and a stretch would lose them again.
_LONGEST_STRETCHED = 20.0
#: A step moves a typical row's predictor by no more than this, or than the predictor's own size.
_LONGEST_STEP = 3.0
#: The information is summed anew once the predictors have moved by this many scales.
_STALE = 0.15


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
        self.kept = np.ones(n_shards, dtype=bool)
        self.sites = Sites(problem, n_shards)
        self._age = np.full(n_shards, np.inf)  # rounds since each shard's last usable reply
        self._n_rejections, self._n_retunings = np.zeros(n_shards), 0
        self.size = self.remaining = np.inf  # of the last step and the next, in standard errors
        self.wants_information, self._has_lost_a_gap = True, False

    @property
    def heard(self) -> Flags:
        return self._age <= 1

    def restart(self, basis: Floats | None) -> None:
        for target in self.targets:
            family, ridge = target.estimate.family, target.equations.ridge
            target.restart(NormalEquations(self._problem.design, family, ridge, basis))
        self._age[:], self._n_rejections[:], self._n_retunings = np.inf, 0, 0
        self.size = self.remaining = np.inf
        self.wants_information = True

    def absorb(self, replies: dict[int, tuple[Sums, ...]], void: Ints) -> None:
        """Take in a round's sums. A shard that missed one round is stood in for by its last.

        That is, unless its earlier sums are `void`.
        """
        had_sums, self._age[void] = self.heard, np.inf
        was_heard, self._age = self.heard, self._age + 1
        fresh = [j for j, own in replies.items() if was_heard[j] or own[0].information is not None]
        self._age[fresh], self.wants_information = 0, len(fresh) < len(replies)
        lost = np.flatnonzero(had_sums & ~self.heard).tolist()
        for at, target in enumerate(self.targets):
            quadratics = target.quadratics
            target.asked = target.estimate.weighting
            for shard in fresh:
                target.sums[shard] = sums = replies[shard][at]
                quadratics.scores[shard] = sums.score
                if sums.information is not None:
                    quadratics.informations[shard], target.drift = sums.information, 0.0
                    target.sums[shard] = replace(sums, information=None)  # One copy is enough.
            for shard in lost:
                target.sums.pop(shard, None)
                quadratics.informations[shard] = quadratics.scores[shard] = 0
            if self._tests_shards:
                quadratics.solve(slice(None) if len(fresh) == len(self.kept) else fresh + lost)

    @property
    def _tests_shards(self) -> bool:
        settings = self._problem.settings
        return len(self.kept) > 1 and settings.max_outliers > 0 and settings.refine

    def advance(self, sizes: Sizes) -> None:
        """Judge the shards, then step and retune."""
        before, settings = self.kept, self._problem.settings
        moved = self.sites.judge(self.targets) if settings.max_outliers and settings.refine else 0.0
        if self._tests_shards:
            self._judge(sizes)
        steps = [self._step(target, sizes) for target in self.targets]
        self.size = max(target.size for target in self.targets)
        self.remaining = max(steps) + max(self._retune(target, sizes) for target in self.targets)
        if (self.kept != before).any():
            self.remaining = max(self.remaining, self.size)
        if moved:  # Bundles leave out sites only from the next round on.
            self.size, self.remaining = self.size + moved, self.remaining + moved
            self.wants_information = True

    def _judge(self, sizes: Sizes) -> None:
        if self._problem.settings.is_numeric:
            kept = judge_residuals(self._problem, self.targets[0], sizes, self.heard, self.kept)
        else:
            kept = judge_labels(self._problem, self.targets, sizes, self.heard, self.kept)
        kept[self.sites.rejected_shards] = False
        self._n_rejections += self.kept & ~kept & self.heard
        if (kept & self.heard & (self._n_rejections < MOST_REJECTIONS)).any():
            kept = kept & (self._n_rejections < MOST_REJECTIONS)
        kept = np.where(self.heard, kept, self.kept)
        self.kept = kept if (kept & self.heard).any() else np.ones(len(kept), dtype=bool)

    def _step(self, target: Target, sizes: Sizes) -> float:
        """Move one target's estimate. Return the likely size of the step after this one."""
        estimate, problem = target.estimate, self._problem
        family, parameters = estimate.family, estimate.parameters
        shares = target.quadratics.shares(self.kept, sizes.to_whole)
        score, information = target.quadratics.pooled(shares)
        # A doubted row costs what one on the border of doubt does.
        objective, total, weight, slope, variances, pearson = target.pooled(
            lambda s: np.array(
                [
                    s.loss + s.doubted_loss,
                    s.weight + s.n_doubted,
                    s.weight,
                    s.slope,
                    s.variances,
                    s.pearson,
                ]
            ),
            shares * self.kept,
        ).tolist()
        if target.backtracks(objective, total):
            self.wants_information = True
            return np.inf
        if problem.settings.alpha is None and sizes.fraction == 1:
            target.equations = relaxed(
                target.equations, problem.frame, parameters, score, information
            )
        equations, most_noise = target.equations, self._most_noise(target, shares)
        step, target.factor = equations.step(parameters, score, information, most_noise)
        dispersion = variances / weight if variances else 1.0
        if pearson and not family.is_quadratic:  # The variance function leaves out the zeros.
            dispersion = min(dispersion, max(pearson / weight, 1e-3 * dispersion))
        squares = max(float(step @ (information + equations.penalty) @ step), 0) * sizes.fraction
        previous, is_reweighted = target.size, slope != weight
        target.size = np.sqrt(squares / dispersion / max(target.factor.rank, 1))
        if is_reweighted and target.size < _LONGEST_STRETCHED:
            stretch = weight / max(slope, weight / _MOST_STRETCH, 1e-300)
            step, target.size = step * stretch, target.size * stretch
        if problem.settings.screens_leverage:
            errors = equations.slope_errors(target.factor) * np.sqrt(dispersion / sizes.fraction)
            if not problem.settings.site_effects:  # Those absorb what is constant within sites.
                errors = np.hstack([errors, equations.unseen(target.factor, information)])
            target.estimate = replace(estimate, slope_errors=errors)
        move, rate = self._length(estimate, equations.in_frame(step)), 0.0
        if not family.is_quadratic:
            rate = min(target.drift + move, 1.0)
            step *= min(
                max(_LONGEST_STEP, self._length(estimate, parameters)) / max(move, 1e-300), 1
            )
        if is_reweighted or not family.is_quadratic:
            target.drift += move / np.sqrt(dispersion if family.is_quadratic else 1)
        self.wants_information |= target.drift > _STALE
        if is_reweighted or family.n_extras:  # These converge only linearly.
            rate = max(rate, min(target.size / previous, 1.0) if 0 < previous < np.inf else 0.3)
            step = target.accelerated(step, information / dispersion)
        fall = float(step @ (score - equations.shrinkage(parameters)))
        target.trial = Trial(parameters, step, objective, total, fall)
        target.move(step)
        return float(target.size * rate)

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

    def table(self, sizes: Sizes, kept: Flags, at: int = 0) -> Floats:
        """Return the pooled histogram of the latest round, in effective rows."""
        return self.targets[at].table(sizes.to_whole * sizes.fraction * kept * (self._age == 0))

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
        self._has_lost_a_gap |= old.has_collapsed and not new.has_collapsed
        if self._has_lost_a_gap and target.trial and rows_cut(old, new, table) > 0.5:
            # The step has fitted the rows that are now cut, and would hide their gap once more.
            target.move(-target.trial.step)
            target.trial, moved = None, max(moved, target.size)
            self.wants_information = True
        self._n_retunings += 1
        self.wants_information |= moved**2 * rank > 0.01 * n_rows
        sketches = [sums.fitted for sums in target.sums.values()]
        fitted, weights = pooled_sketches(sketches, (shares * sizes.n_rows)[list(target.sums)])
        if len(fitted):
            new = replace(new, strata=strata_of(fitted, weights, table[0].sum()))
        target.estimate = replace(target.estimate, weighting=new)
        return float(moved)

    def _balance(
        self, target: Target, old: LabelWeighting, shares: Floats, fraction: float
    ) -> float:
        if not isinstance(self._problem.settings.class_weights, str):
            return 0.0
        totals = target.pooled(lambda sums: sums.totals, shares) / old.class_weights
        weights = np.where(totals > 0, totals.mean() / np.maximum(totals, 1e-300), 1.0)
        change = float(np.abs(np.log(weights / old.class_weights)).max())
        target.estimate = replace(target.estimate, weighting=replace(old, class_weights=weights))
        self.wants_information |= change > 0.05
        return change * np.sqrt(totals.min() * fraction + 1)
