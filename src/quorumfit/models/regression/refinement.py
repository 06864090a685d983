"""The coordinator's side of refinement: quasi-Newton steps on the shards' pooled sums."""

from dataclasses import replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Floats
from quorumfit.models.linear.pool import Pool
from quorumfit.models.regression.census import outlier_cutoff
from quorumfit.models.regression.ledger import Ledger
from quorumfit.models.regression.problem import Problem, normal_slope
from quorumfit.models.regression.rescue import Rescue
from quorumfit.models.regression.sums import Estimate, Summarize, Summary
from quorumfit.models.regression.tuning import Phase, Tuner, regrouped
from quorumfit.numerics.anderson import Anderson

_MAX_RESCUES = 4
#: From this round on a rejected shard stays so, or one on the border could flip for ever.
_VERDICT_ROUND = 5
#: About how far, in scales, the fit follows when its scale or reach changes by a factor of e.
_FOLLOWS_TUNING = 0.03


class Refinement:
    """Improves an estimate round by round, and knows what to ask next."""

    def __init__(self, problem: Problem, tuner: Tuner, start: Estimate, n_shards: int) -> None:
        self._problem, self._tuner = problem, tuner
        self._ledger = Ledger(problem.terms, n_shards)
        self._anderson = Anderson()
        self._is_alone = n_shards == 1
        self._is_robust = tuner.phase is not Phase.SETTLE
        self._n_steps = self._n_rescues = 0
        self._tried: set[int] = set()
        self._last_move = 0.0
        self.kept = np.ones(n_shards, dtype=bool)
        self.offsets = np.zeros(n_shards)  # from the consensus, in scales
        self.weights = np.ones(n_shards)
        self.estimate = tuner.first(start)
        self.question: Summarize | Rescue = Summarize(problem, self.estimate, with_gram=True)

    @property
    def n_rows(self) -> float:
        return self._tuner.n_rows

    def advance(self, answers: Answers[Any]) -> bool:
        """Read the answers to `question`. Return whether there is a next one."""
        if not isinstance(self.question, Rescue):
            return self._step(answers, self.question.with_gram)
        theta = self.question.apply(answers, outlier_cutoff(self.n_rows) * self.estimate.scale)
        if (theta != self.estimate.theta).any():
            self._ledger.forget()
            self._anderson.reset()
            self._last_move = 0.0
        self.estimate = replace(self.estimate, theta=theta)
        return self._ask(with_gram=True)

    def _ask(self, with_gram: bool) -> bool:
        self.question = Summarize(self._problem, self.estimate, with_gram)
        return True

    def _step(self, summaries: Answers[Summary], had_gram: bool) -> bool:
        old, phase, ledger = self.estimate, self._tuner.phase, self._ledger
        kept_before = self.kept
        ledger.enter(summaries, old)
        pool = ledger.pool(old.theta, normal_slope(old.reach))
        if phase is not Phase.TIGHT:
            self._judge(pool)
        step, factor, gram = pool.step(self.kept)
        self.weights = pool.weights(self.kept)
        shift = np.sqrt(max(step @ gram @ step, 0) / max(gram[0, 0], 1e-300)) / old.scale

        counted = self.kept & ledger.fresh
        census, moved = ledger.census[counted].sum(axis=0), replace(old, theta=old.theta + step)
        self.estimate = new = self._tuner.next(moved, census, ledger.n_rows[counted].sum(), shift)
        if phase is Phase.SETTLE and shift < 0.15 and (self.kept == kept_before).all():
            self.estimate = self._accelerated(old, new, gram)
        else:
            self._anderson.reset()
        ledger.moved(self.estimate.theta - old.theta)
        if phase is Phase.TIGHT:
            return self._ask(with_gram=True)
        self._n_steps += 1
        if had_gram and (rescue := self._rescue(gram)):
            self.question = rescue
            return True

        let_in = regrouped(old, new, census)
        retuned = abs(np.log(new.scale / old.scale)) + abs(np.log(new.reach / old.reach))
        move = shift + _FOLLOWS_TUNING * (retuned + let_in)
        ratio = min(move / self._last_move, 1.0) if self._last_move else 1.0
        self._last_move = move
        if phase is Phase.SETTLE and move * ratio <= self._tolerance(factor.rank):
            return False
        leap = np.abs(step).max() / old.scale
        stale = shift > 0.15 or leap > 0.5 or let_in > 0.02 or (ratio > 0.6 and not had_gram)
        return self._ask(with_gram=stale or ledger.lacks_gram or self._is_alone)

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
        return max(3e-8 if self._is_alone else 0.01 * np.sqrt(rank / self.n_rows), rounding)

    def _judge(self, pool: Pool) -> None:
        is_exact = self._problem.is_exact(self.estimate.theta, self.estimate.scale)
        if self._is_alone or is_exact or not self._is_robust:
            return
        kept, self.offsets = pool.judge(*self._ledger.jury(self.estimate), seeks_bloc=True)
        if self._n_steps >= _VERDICT_ROUND and (kept & self.kept & self._ledger.fresh).any():
            kept &= self.kept
        self.kept = np.where(self._ledger.heard, kept, self.kept)

    def _rescue(self, gram: Floats) -> Rescue | None:
        """Ask about the terms whose rows are mostly rejected, or that no fitting row informs."""
        problem, terms = self._problem, self._problem.terms
        if self._n_rescues >= _MAX_RESCUES or not self._is_robust:
            return None
        first_level = 1 + len(problem.frame.center)
        starved = [t for t in self._ledger.starved(self.kept, gram) if t not in self._tried]
        levels = [t for t in starved if t >= first_level]
        dummies = [t for t in starved if 0 < t < first_level and problem.frame.tied[t - 1]]
        if levels or dummies:
            suspects, directions = levels + dummies, np.eye(len(terms))[dummies]
            limits = np.full(len(dummies), self.estimate.limit)
        else:
            factor = terms.factor(gram, 1.0)
            untried = [alias not in self._tried for alias in factor.aliases]
            if not any(untried):
                return None
            suspects, directions = list(factor.aliases), factor.blind_directions(gram)[untried]
            limits = np.full(len(directions), np.inf)
        self._tried.update(suspects)
        self._n_rescues += 1
        return Rescue(problem, self.estimate.theta, np.array(levels, np.intp), directions, limits)
