"""The coordinator's side of refinement: quasi-Newton steps on the shards' pooled sums."""

from dataclasses import replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Floats
from quorumfit.models.linear.pool import Pool
from quorumfit.models.regression.anchor import Anchor
from quorumfit.models.regression.census import outlier_cutoff
from quorumfit.models.regression.ledger import Ledger
from quorumfit.models.regression.problem import Problem, normal_slope
from quorumfit.models.regression.rescue import Rescue
from quorumfit.models.regression.sums import Estimate, Summarize, Summary
from quorumfit.models.regression.suspicion import Suspicion
from quorumfit.models.regression.tuning import Phase, Tuner, regrouped
from quorumfit.numerics.anderson import Anderson

#: After a step of this many scales, the curvature is no longer what it was.
_LONG_STEP = 0.15
#: From this round on a rejected shard stays so, or one on the border could flip for ever.
_VERDICT_ROUND = 5
#: About how far, in scales, the fit follows when its scale or reach changes by a factor of e.
_FOLLOWS_TUNING = 0.03


class Refinement:
    """Improves an estimate round by round, and knows what to ask next."""

    def __init__(self, problem: Problem, tuner: Tuner, start: Estimate, n_shards: int) -> None:
        self._problem, self._tuner = problem, tuner
        self._ledger = Ledger(problem.terms, start, n_shards)
        self._anderson = Anderson()
        self._is_alone = n_shards == 1
        self._is_robust = tuner.phase is not Phase.SETTLE
        self._suspicion = Suspicion(problem)
        self._anchor: Anchor | None = None
        self._n_steps = 0
        self._last_move = 0.0
        self._last_step = np.zeros_like(start.theta)
        self.kept = np.ones(n_shards, dtype=bool)
        self.offsets = np.zeros(n_shards)  # from the consensus, in scales
        self.weights = np.ones(n_shards)
        self.estimate = tuner.first(start)
        self.question: Summarize | Rescue = Summarize(problem, self.estimate, with_gram=True)

    @property
    def n_rows(self) -> float:
        return self._tuner.n_rows

    @property
    def _ceiling(self) -> Floats | float:
        return self._anchor.ceiling if self._anchor else 1.0

    def advance(self, answers: Answers[Any]) -> bool:
        """Read the answers to `question`. Return whether there is a next one."""
        if not isinstance(self.question, Rescue):
            return self._step(answers, self.question.with_gram)
        theta = self.question.apply(answers, outlier_cutoff(self.n_rows) * self.estimate.scale)
        if (theta != self.estimate.theta).any():
            self._suspicion.succeeded()
            if self._anchor:
                self._anchor.theta = self._anchor.theta + theta - self.estimate.theta
            # The rescued rows must pull at once, or the others would undo the shift.
            self._jump(theta, np.ones_like(self.estimate.trust))
        return self._ask(with_gram=True)

    def _jump(self, theta: Floats, trust: Floats) -> None:
        self._ledger.forget()
        self._anderson.reset()
        self._last_move, self._n_steps = 0.0, 0
        self.estimate = replace(self.estimate, theta=theta, trust=np.minimum(trust, self._ceiling))

    def _ask(self, with_gram: bool) -> bool:
        self.question = Summarize(self._problem, self.estimate, with_gram)
        return True

    def _step(self, summaries: Answers[Summary], had_gram: bool) -> bool:
        old, phase, ledger, kept_before = self.estimate, self._tuner.phase, self._ledger, self.kept
        ledger.enter(summaries, old)
        pool = ledger.pool(old.theta, normal_slope(old.reach))
        if phase is not Phase.TIGHT:
            self._judge(pool)
        step, factor, gram = pool.step(self.kept)
        shift = np.sqrt(max(float(step @ gram @ step), 0) / max(gram[0, 0], 1e-300)) / old.scale
        if shift > _LONG_STEP and not had_gram:
            # Rows that the old Gram matrix lacks are pulling, so it says nothing of how far to go.
            self.kept = kept_before
            return self._ask(with_gram=True)
        self.weights = pool.weights(self.kept)
        tuned = self._take(step, shift, gram, is_steady=bool((self.kept == kept_before).all()))
        if phase is Phase.TIGHT:
            return self._ask(with_gram=True)
        self._n_steps += 1
        if phase is Phase.NEAR:
            self._suspicion.near_gram = gram
            self._anchor = Anchor(tuned, gram, factor.rank, ledger.row_weight)
        elif self._anchor and self._anchor.recalls(self.estimate, ledger.census.sum(axis=0)):
            self._jump(self._anchor.theta, self.estimate.trust)
            return self._ask(with_gram=True)
        is_ready = had_gram and self._is_robust and self._tuner.phase is Phase.SETTLE
        if is_ready and (rescue := self._suspicion.rescue(self.estimate, gram, *ledger.misfits())):
            self.question = rescue
            return True
        remaining, is_stale = self._progress(old, tuned, shift, had_gram)
        if phase is Phase.SETTLE and remaining <= self._tolerance(factor.rank):
            return False
        is_near = self._tuner.phase is Phase.NEAR
        return self._ask(with_gram=is_stale or is_near or self._is_alone or ledger.lacks_gram)

    def _take(self, step: Floats, shift: float, gram: Floats, is_steady: bool) -> Estimate:
        """Move the estimate by a step of `shift` scales. Return it as before any acceleration."""
        old, was_settling = self.estimate, self._tuner.phase is Phase.SETTLE
        grows = self._last_move and shift > max(2 * _LONG_STEP, 0.9 * self._last_move)
        # A term of a few rows can be thrown past them, and then back, however short the whole step.
        bounces = (step * self._last_step).min() < -(old.scale**2)
        if self._n_steps > _VERDICT_ROUND:
            pull = gram @ self._last_step
            bounces |= step @ pull < -0.8 * self._last_step @ pull
        self._last_step = step
        if grows or bounces:
            # Half a step is about that of reweighted least squares, which never diverges.
            step = step / 2
        if shift > old.reach and self._problem.terms.has_ridge:
            # A ridge pulls even an exact fit off its rows, which are no outliers for that.
            self._tuner.least_scale = shift * old.scale
        moved = replace(old, theta=old.theta + step)
        self.estimate = tuned = self._tuner.next(
            moved, self._ledger, self.kept, shift, self._ceiling
        )
        if was_settling and is_steady and shift < _LONG_STEP:
            self.estimate = self._accelerated(old, tuned, gram)
        else:
            self._anderson.reset()
        self._ledger.moved(self.estimate.theta - old.theta)
        return tuned

    def _progress(
        self, old: Estimate, new: Estimate, shift: float, had_gram: bool
    ) -> tuple[float, bool]:
        """Return the error that likely remains, in scales, and whether the curvature is stale."""
        census = self._ledger.census[self.kept & self._ledger.fresh].sum(axis=0)
        let_in = regrouped(old, new, census)
        retuned = abs(np.log(new.scale / old.scale)) + abs(np.log(new.reach / old.reach))
        move = shift + _FOLLOWS_TUNING * (retuned + let_in)
        ratio = min(move / self._last_move, 1.0) if self._last_move else 1.0
        self._last_move = move
        rare_term_leapt = np.abs(new.theta - old.theta).max() > 0.5 * old.scale
        is_slow = ratio > 0.6 and (not had_gram or self._n_steps > _VERDICT_ROUND)
        return move * ratio, bool(shift > _LONG_STEP or let_in > 0.02 or rare_term_leapt or is_slow)

    def _accelerated(self, old: Estimate, new: Estimate, gram: Floats) -> Estimate:
        """Extrapolate the fit, its scale and its reach together, since each chases the others."""
        before, after = (np.append(e.theta, np.log([e.scale, e.reach])) for e in (old, new))
        metric = np.zeros((len(before),) * 2)
        metric[:-2, :-2] = gram / (max(gram[0, 0], 1e-300) * old.scale**2)
        metric[-2, -2] = metric[-1, -1] = (3 * _FOLLOWS_TUNING) ** 2
        ahead = before + self._anderson.improve(before, after - before, metric)
        scale, reach = np.exp(after[-2:] + (ahead - after)[-2:].clip(-0.1, 0.1))
        if self._problem.is_exact(new.theta, new.scale):
            scale = new.scale
        return replace(new, theta=ahead[:-2], scale=float(scale), reach=float(reach))

    def _tolerance(self, rank: int) -> float:
        """Return the error, in scales, at which to stop: 1% of the standard error.

        A lone shard's rounds are cheap, so it goes on to many more digits.
        """
        rounding = 1e-4 * self._problem.resolution(self.estimate.theta) / self.estimate.scale
        # A narrowed reach means outliers that cross the fit, whose bias dwarfs the last steps.
        share = 0.01 if self.estimate.reach > 4 else 0.1
        return max(1e-7 if self._is_alone else share * (rank / self.n_rows) ** 0.5, rounding)

    def _judge(self, pool: Pool) -> None:
        is_exact = self._problem.is_exact(self.estimate.theta, self.estimate.scale)
        if self._is_alone or is_exact or not self._is_robust:
            return
        kept, self.offsets = pool.judge(*self._ledger.jury(self.estimate), seeks_bloc=True)
        if self._n_steps >= _VERDICT_ROUND and (kept & self.kept & self._ledger.fresh).any():
            kept &= self.kept
        self.kept = np.where(self._ledger.heard, kept, self.kept)
