"""The coordinator's side of refinement: scoring steps on the sums of the shards that agree."""

from dataclasses import replace
from functools import partial, reduce
from operator import is_not

import numpy as np

from quorumfit.contracts import Answers, Floats
from quorumfit.models.linear.shells import N_RADIAL
from quorumfit.models.logistic import verdict
from quorumfit.models.logistic.ascent import Ascent
from quorumfit.models.logistic.orphans import adopt
from quorumfit.models.logistic.problem import PerHead, Problem, shares_of
from quorumfit.models.logistic.sums import Estimate, Summarize, Summary
from quorumfit.models.sampling import capped

#: From this round on, what is set aside stays so, or a borderline case could flip for ever.
_VERDICT_ROUND = 5
#: The vote may side with a clean minority of the shards, but not with one smaller than this.
_LEAST_SAY = 0.3
_MAX_RETREATS = 6
#: The prior settles in the first steps, or separable classes would weaken it without end.
_RELAXING_STEPS = 2
#: The log-likelihood that a step may lose when it drops noise that was not shown.
_GIVEN_UP_WITH_NOISE = 10.0


class Refinement:
    """Improves an estimate round by round. `class_weights` of None balances the classes."""

    def __init__(
        self, problem: Problem, start: Estimate, class_weights: PerHead | None, n_shards: int
    ) -> None:
        self.problem, self._class_weights, self._n_shards = problem, class_weights, n_shards
        self._is_robust = problem.max_outliers > 0
        self.ascents = list(map(partial(Ascent, problem), problem.heads, start.parameters))
        pairs = zip(self.ascents, start.parameters, strict=True)
        parameters = tuple(ascent.floored(own) for ascent, own in pairs)
        self.estimate = self._weighted(replace(start, parameters=parameters), start.shares)
        self.reasons: dict[int, str] = {}
        self._n_steps = self._n_retreats = 0
        self._last_move = 0.0
        self._seeks_orphans = self._are_on_trial = False
        self._unit = problem.row_weight
        self._before: tuple[Estimate, dict[int, Summary]] | None = None

    @property
    def question(self) -> Summarize:
        return Summarize(self.problem, self.estimate, self._seeks_orphans)

    def advance(self, answers: Answers[Summary]) -> bool:
        """Take a step, or take half of the last one back. Return whether to go on."""
        old, heard = self.estimate, dict(zip(answers.shards, answers.values, strict=True))
        if self._tried_orphans(heard) or self._retreated(heard):
            return True
        self._n_steps += 1
        weights = np.array([summary.shell_weights.sum() for summary in answers.values])
        unit = self._unit = min(weights.sum() / max(sum(s.n_rows for s in answers.values), 1), 1.0)
        rejected = set(self.reasons)
        if self._is_robust and self._n_shards > 1:
            self._judge(answers, weights if answers.verified else capped(weights), unit)
        kept = [summary for shard, summary in heard.items() if shard not in self.reasons]
        parameters, shares, move = self._step(kept + self._bridged(heard), unit)
        trust = verdict.shell_trust(kept, old.guard, unit) if self._is_robust else old.trust
        if move > 1:  # A bunch that was let in is not judged by a fit that is still on its way.
            trust[N_RADIAL:] = np.maximum(trust, old.trust)[N_RADIAL:]
        if self._n_steps > _VERDICT_ROUND:
            trust = np.minimum(trust, old.trust)
        self.estimate = self._weighted(replace(old, parameters=parameters, trust=trust), shares)
        self._before = old, heard
        self.problem = replace(self.problem, heads=tuple(one.head for one in self.ascents))
        shell_weights = np.sum([summary.shell_weights for summary in kept], axis=0)
        if self._n_steps == 1 and self.problem.terms.has_rare(self.problem.frame):
            self._seeks_orphans = bool(shell_weights @ (1 - trust))
        information = shell_weights * old.guard.tops
        is_regrouped = np.abs(trust - old.trust) @ information > 0.003 * old.trust @ information
        ratio = min(move / self._last_move, 1.0) if self._last_move else 1.0
        is_newton = not any(ascent.is_noisy for ascent in self.ascents)
        if is_newton:
            ratio *= min(2 * ratio, 1.0)  # Each step squares the error.
        self._last_move = 0.0 if is_regrouped or rejected != set(self.reasons) else move
        # A thirtieth of a standard error; a lone shard's rounds are cheap, so it goes further.
        tolerance = 0.033 if self._n_shards > 1 else 1e-6 if is_newton else 0.003
        return bool(is_regrouped or self._n_steps == 1 or move * ratio > tolerance)

    def _step(self, kept: list[Summary], unit: float) -> tuple[PerHead, PerHead, float]:
        """Return the new parameters and class shares, and the step's size in standard errors."""
        parameters, shares, squares, n_free = [], [], 0.0, 0
        for h, (ascent, own) in enumerate(zip(self.ascents, self.estimate.parameters, strict=True)):
            score, information, totals = (
                reduce(np.add, (getattr(summary, name)[h] for summary in kept))
                for name in ("scores", "informations", "class_totals")
            )
            shares.append(shares_of(totals, 1e-9 * unit))
            weighted = shares_of(shares[h] * self.estimate.class_weights[h], 1e-12)
            if self._n_steps <= _RELAXING_STEPS:
                ascent.head = self.problem.relaxed(ascent.head, own, score, information)
            is_steady = self._n_steps > _RELAXING_STEPS and 0 < self._last_move < 1
            step = ascent.step(own, score, information, weighted, unit, is_steady)
            parameters.append(own + step)
            squares += float(step @ information @ step + ascent.head.whole.ridge @ step**2)
            n_free += len(step)
        return tuple(parameters), tuple(shares), float(np.sqrt(max(squares, 0) / n_free / unit))

    def _weighted(self, estimate: Estimate, shares: PerHead) -> Estimate:
        """Set the class weights, and the shares of the classes under them."""
        weights = self._class_weights or tuple(1 / (len(s) * s.clip(1e-9)) for s in shares)
        shares = tuple(shares_of(s * w, 1e-12) for s, w in zip(shares, weights, strict=True))
        return replace(estimate, shares=shares, class_weights=weights)

    def _bridged(self, heard: dict[int, Summary]) -> list[Summary]:
        """Restate, at today's estimate, the last word of the shards that missed this round."""
        if self._before is None:
            return []
        then, summaries = self._before
        steps = [a - b for a, b in zip(self.estimate.parameters, then.parameters, strict=True)]
        return [
            replace(s, scores=tuple(map(_moved, s.scores, s.informations, steps)))
            for shard, s in summaries.items()
            if shard not in heard and shard not in self.reasons and self._last_move < 3
        ]

    def _tried_orphans(self, heard: dict[int, Summary]) -> bool:
        """Put any orphans on trial, or turn them out again. Return whether either happened."""
        old = self.estimate
        kept = [one for shard, one in heard.items() if shard not in self.reasons]
        seeks, are_on_trial = self._seeks_orphans, self._are_on_trial
        self._seeks_orphans = self._are_on_trial = False
        if are_on_trial and kept and not verdict.shell_trust(kept, old.guard, self._unit)[-1]:
            self.estimate = replace(old, trust=np.append(old.trust[:-1], 0))
            return True
        strays = [one.strays for one in kept if one.strays]
        if not (seeks and strays and (adopted := adopt(self.problem, old.parameters, strays))):
            return False
        bunches = np.vstack([old.guard.bunches, adopted[1]])
        guard = replace(old.guard, bunches=bunches, has_orphans=True)
        trust = np.append(old.trust, 1)
        self.estimate = replace(old, parameters=adopted[0], guard=guard, trust=trust)
        self._before, self._last_move, self._are_on_trial = None, 0.0, True
        return True

    def _retreated(self, heard: dict[int, Summary]) -> bool:
        """Take back half of the last step of each head that lost likelihood by it, if any did."""
        if self._before is None or 0 < self._last_move < 0.03 or self._n_retreats >= _MAX_RETREATS:
            self._n_retreats = 0
            return False
        (then, summaries), now = self._before, self.estimate
        common = [shard for shard in summaries if shard in heard and shard not in self.reasons]
        parameters = list(now.parameters)
        for h, head in enumerate(self.problem.heads if common else ()):
            totals = sum(summaries[j].class_totals[h] for j in common) * then.class_weights[h]
            before, after = (
                sum(sums[j].gains[h] for j in common) @ then.trust
                + totals @ np.log(estimate.shares[h])
                - head.whole.ridge @ estimate.parameters[h] ** 2 / 2
                for estimate, sums in ((then, summaries), (now, heard))
            )
            is_comparable = np.allclose(then.class_weights[h], now.class_weights[h], rtol=1e-6)
            slack = (_GIVEN_UP_WITH_NOISE if self.ascents[h].may_lose else 0.01) * self._unit
            if is_comparable and after < before - slack:
                parameters[h] = (then.parameters[h] + now.parameters[h]) / 2
        retreated = any(map(is_not, parameters, now.parameters))
        self._n_retreats = self._n_retreats + 1 if retreated else 0
        self.estimate = replace(now, parameters=tuple(parameters))
        return retreated

    def _judge(self, answers: Answers[Summary], say: Floats, unit: float) -> None:
        summaries, estimate = answers.values, self.estimate
        worse = verdict.worse_than_chance(summaries, estimate.trust, unit)
        if say @ ~worse < _LEAST_SAY * say.sum():
            worse[:] = False
        pulls = [verdict.Pulls(head, estimate, summaries) for head in self.problem.heads]
        row_weight = say.sum() / max(sum(summary.n_rows for summary in summaries), 1)
        kept = verdict.agreeing(pulls, say, ~worse, max(row_weight, unit))
        for shard, is_worse, is_kept in zip(answers.shards, worse, kept, strict=True):
            if is_worse:
                self.reasons[shard] = "the fit foretells its labels worse than chance"
            elif not is_kept:
                self.reasons[shard] = "it pulls the fit away from the other shards"
            elif self._n_steps <= _VERDICT_ROUND:
                self.reasons.pop(shard, None)
        if all(shard in self.reasons for shard in answers.shards):
            self.reasons.clear()


def _moved(score: Floats, information: Floats, step: Floats) -> Floats:
    return score - information @ step
