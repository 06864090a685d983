"""The coordinator's side of refinement: quasi-Newton steps on the shards' pooled sums."""

from dataclasses import replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Floats
from quorumfit.models.linear.pool import Pool
from quorumfit.models.linear.shells import GUARDED, SHELL_EDGES
from quorumfit.models.regression.census import Noise, outlier_cutoff, shell_trust, weights_of_bins
from quorumfit.models.regression.ledger import Ledger
from quorumfit.models.regression.problem import STANDARD_REACH, Majority, Problem
from quorumfit.models.regression.rescue import Rescue
from quorumfit.models.regression.sums import Estimate, Summarize, Summary

#: The reach, in scales, with which a doubtful start is pulled towards the majority first.
_TIGHT_REACH = 2.0
#: A far row is admitted while it lies within about three standard errors of the near rows' fit.
_ADMISSION = 0.4
_MAX_RESCUES = 4
#: From this round on a rejected shard stays so, or one on the border could flip for ever.
_VERDICT_ROUND = 5


class Refinement:
    """Improves an estimate round by round, and knows what to ask next."""

    def __init__(
        self,
        problem: Problem,
        majority: Majority,
        start: Estimate,
        *,
        s_scale: float,
        n_shards: int,
        doubtful: bool,
    ) -> None:
        self._problem, self._majority, self._s_scale = problem, majority, s_scale
        self._ledger = Ledger(problem.terms, n_shards)
        self._is_alone = n_shards == 1
        self._is_robust = majority.lost > 0
        self._is_tight = doubtful and self._is_robust
        self._is_admitting = self._is_robust
        self._n_steps = self._n_rescues = 0
        self._tried: set[int] = set()
        self._last_move = np.nan
        self.n_rows = majority.n_rows
        self.kept = np.ones(n_shards, dtype=bool)
        self.offsets = np.zeros(n_shards)
        self.weights = np.ones(n_shards)
        self.estimate = start
        if self._is_robust:
            reach = _TIGHT_REACH if self._is_tight else STANDARD_REACH
            self.estimate = self._floored(replace(start, reach=reach, trust=GUARDED * 1.0))
        self.question: Summarize | Rescue = Summarize(problem, self.estimate, with_gram=True)

    def advance(self, answers: Answers[Any]) -> bool:
        """Read the answers to `question`. Return whether there is a next one."""
        if isinstance(self.question, Rescue):
            theta = self.question.apply(answers, outlier_cutoff(self.n_rows) * self.estimate.scale)
            if (theta != self.estimate.theta).any():
                self._ledger.forget()
                self._last_move = np.nan
            self.estimate = replace(self.estimate, theta=theta)
            self.question = Summarize(self._problem, self.estimate, with_gram=True)
            return True
        return self._step(answers, self.question.with_gram)

    def _step(self, summaries: Answers[Summary], had_gram: bool) -> bool:
        old, ledger = self.estimate, self._ledger
        ledger.enter(summaries, old)
        pool = ledger.pool(old.theta, _normal_slope(old.reach))
        self._judge(pool)
        step, factor, gram = pool.step(self.kept)
        ledger.moved(step)
        self.weights = pool.weights(self.kept)
        census = ledger.census[self.kept & ledger.fresh].sum(axis=0)
        was_tight, was_admitting = self._is_tight, self._is_admitting
        self.estimate = new = self._retune(replace(old, theta=old.theta + step), census)
        if was_tight:
            self.question = Summarize(self._problem, new, with_gram=True)
            return True
        self._n_steps += 1
        if had_gram and (rescue := self._rescue(gram)):
            self.question = rescue
            return True
        shift = np.sqrt(max(step @ gram @ step, 0) / max(gram[0, 0], 1e-300)) / old.scale
        regrouped = _information_share(new.trust - old.trust, census, new)
        retuned = abs(np.log(new.scale / old.scale)) + abs(np.log(new.reach / old.reach))
        move = shift + 0.03 * (retuned + regrouped)
        ratio = min(move / self._last_move, 1.0) if self._last_move > 0 else 1.0
        self._last_move = move
        if move * ratio <= self._tolerance(factor.rank, old) and not was_admitting:
            return False
        leap = np.abs(step).max() / old.scale
        stale = shift > 0.15 or leap > 0.5 or regrouped > 0.02 or (ratio > 0.3 and not had_gram)
        self.question = Summarize(self._problem, new, stale or ledger.lacks_gram or self._is_alone)
        return True

    def _tolerance(self, rank: int, estimate: Estimate) -> float:
        """Return the error, in scales, at which to stop: 1% of the standard error.

        A lone shard's rounds are cheap, so it goes on for as long as rounding allows.
        """
        rounding = 1e-4 * self._problem.resolution(estimate.theta) / estimate.scale
        return max(1e-9 if self._is_alone else 0.01 * np.sqrt(rank / self.n_rows), rounding)

    def _judge(self, pool: Pool) -> None:
        is_exact = self.estimate.scale <= self._problem.resolution(self.estimate.theta) * 2
        if self._is_alone or self._is_tight or is_exact or not self._is_robust:
            return
        kept, self.offsets = pool.judge(*self._ledger.jury(self.estimate))
        if self._n_steps >= _VERDICT_ROUND and (kept & self.kept & self._ledger.fresh).any():
            kept &= self.kept
        self.kept = np.where(self._ledger.heard, kept, self.kept)

    def _retune(self, estimate: Estimate, census: Floats) -> Estimate:
        """Update the scale, the reach and the shells' trust from the census."""
        n_counted = self._ledger.n_rows[self.kept & self._ledger.fresh].sum()
        if not self._is_robust or n_counted == 0:
            return estimate
        self.n_rows = max(census.sum(), n_counted)
        trust = (
            estimate.trust if self._is_tight else shell_trust(census, census.sum() / self.n_rows)
        )
        noise, majority = Noise.of(census, trust), self._majority
        n_inliers = self.n_rows * noise.within(STANDARD_REACH) / noise.below[-1]
        shrinkage = max(1 - majority.n_free / max(n_inliers, 1), 0.25)
        # No more than max_outliers of the rows may end beyond the cutoff.
        least = noise.quantile(1 - majority.max_outliers) / outlier_cutoff(self.n_rows)
        change = max(noise.scale() / np.sqrt(shrinkage), least)
        scale = (change * estimate.scale) ** majority.plenty * self._s_scale ** (
            1 - majority.plenty
        )
        reach = noise.reach(scale / estimate.scale, self.n_rows)
        if self._is_tight:
            self._is_tight = not 0.97 * estimate.scale < scale or self._last_move != 0
            self._last_move = 0.0 if self._is_tight else np.nan
            reach = _TIGHT_REACH if self._is_tight else STANDARD_REACH
        elif self._is_admitting:
            # Far rows need two rounds: one to show that they fit, and one to pull.
            matters = np.append(SHELL_EDGES, np.inf) * estimate.limit > self.n_rows / 4
            fitting = census[matters] @ weights_of_bins(reach)[0]
            self._is_admitting = self._n_steps == 0 and bool(fitting.any())
        return self._floored(replace(estimate, scale=scale, reach=reach, trust=trust))

    def _floored(self, estimate: Estimate) -> Estimate:
        resolution = self._problem.resolution(estimate.theta)
        scale = max(estimate.scale, resolution)
        admitting = self._is_admitting and not self._is_tight
        doubt = resolution**2 + admitting * _ADMISSION * scale**2 / self.n_rows
        return replace(estimate, scale=scale, doubt=doubt)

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
            factor = terms.factor(gram)
            new = [alias not in self._tried for alias in factor.aliases]
            if not any(new) or (terms.ridge.any() and factor.rank >= self._majority.n_kept):
                return None
            suspects, directions = list(factor.aliases), factor.blind_directions(gram)[new]
            limits = np.full(len(directions), np.inf)
        self._tried.update(suspects)
        self._n_rescues += 1
        return Rescue(problem, self.estimate.theta, np.array(levels, np.intp), directions, limits)


def _normal_slope(reach: float) -> float:
    """Return the mean of ψ′ at the normal, by which the ridge is scaled to mean what it does in
    least squares."""
    return max(1 - 6 / reach**2 + 15 / reach**4 if reach > 3 else 0.3, 0.3)


def _information_share(change: Floats, census: Floats, estimate: Estimate) -> float:
    """Return roughly what share of the fit's information a change of trust lets in or out."""
    information = (census @ weights_of_bins(estimate.reach)[0]) * np.append(SHELL_EDGES, 1e4)
    return float(np.abs(change) @ information / max(information.sum(), 1e-300))
