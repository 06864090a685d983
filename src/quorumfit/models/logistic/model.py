"""Robust classification as the driver sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Answers, Layout, Outcome
from quorumfit.models.linear.fusion import voices
from quorumfit.models.linear.shells import agreed_guard
from quorumfit.models.linear.terms import Terms, weighted_sum
from quorumfit.models.logistic import result
from quorumfit.models.logistic.head import Head
from quorumfit.models.logistic.problem import PerHead, Problem
from quorumfit.models.logistic.propose import Proposal, Propose
from quorumfit.models.logistic.refinement import Refinement
from quorumfit.models.logistic.result import LogisticFit
from quorumfit.models.logistic.sums import Account, Audit, Estimate, Summarize, Summary
from quorumfit.models.logistic.vote import Ballot, Proposals, Vote
from quorumfit.models.sampling import Sampler, credited, sample_size
from quorumfit.models.survey import Sketch, Survey

#: The default ridge is a prior under which all features together move the log odds by about 3.
_PRIOR_VARIANCE = 9.0


@dataclass(frozen=True)
class Settings:
    """The estimator's parameters."""

    fit_intercept: bool
    alpha: float | None  # None is the default prior, which is free of units
    class_weights: PerHead | None  # None balances the classes
    max_outliers: float
    fusion: str
    refine: bool


class LogisticModel:
    """The coordinator's side of one classification, with `n_classes` for each target."""

    def __init__(
        self, settings: Settings, layout: Layout, n_classes: Sequence[int], n_shards: int, seed: int
    ) -> None:
        self._settings, self._layout, self._n_classes = settings, layout, n_classes
        self._n_shards = n_shards
        size = sample_size(layout, n_shards, whole=not settings.refine)
        self._survey = Survey(Sampler(layout, size, seed), n_shards)
        self._refinement: Refinement | None = None

    def survey(self) -> Survey:
        return self._survey

    def propose(self, surveys: Answers[Sketch]) -> Propose:
        settings, layout = self._settings, self._layout
        frame = self._survey.agree(surveys, centered=settings.fit_intercept).with_raw_targets()
        terms = Terms.of(layout, frame, settings.alpha or 0.0)
        total_weight = float(credited(surveys).sum())
        prior = 0.0
        if settings.alpha is None:
            prior = (layout.n_numbers + len(layout.n_levels)) / _PRIOR_VARIANCE
            prior *= min(layout.max_weight, 1)  # Or it would swamp weights that add up to one.
        heads = tuple(Head(h, count, terms) for h, count in enumerate(self._n_classes))
        sampler = self._survey.sampler
        self._problem = Problem(frame, heads, sampler, settings.max_outliers, total_weight, prior)
        return Propose(self._problem, tolerance=4.0 if settings.refine else 1e-6)

    def fuse(self, proposals: Answers[Proposal]) -> None:
        self._read(proposals)
        estimate = self._start(self._proposals.fused(self._settings.fusion), guarded=False)
        # Shards fit without class weights, whose effect on a logistic fit is to move its intercept.
        weights = self._settings.class_weights or tuple(1 / shares for shares in estimate.shares)
        heads = zip(self._problem.heads, estimate.parameters, weights, strict=True)
        parameters = tuple(own + head.constant(w.clip(1e-12)) for head, own, w in heads)
        self._estimate = replace(estimate, parameters=parameters)

    def nominate(self, proposals: Answers[Proposal]) -> Vote:
        self._read(proposals)
        candidates = self._proposals.candidates(self._settings.fusion)
        self._vote = Vote(self._problem, candidates, self._proposals.shares, self._guard)
        return self._vote

    def elect(self, ballots: Answers[Ballot]) -> Summarize:
        winner = self._vote.count(ballots, self._proposals.n_sampled)
        start = self._start(winner, guarded=self._settings.max_outliers > 0)
        self._refinement = Refinement(
            self._problem, start, self._settings.class_weights, self._n_shards
        )
        return self._refinement.question

    def refine(self, summaries: Answers[Summary]) -> Summarize | None:
        assert self._refinement is not None
        unsettled = self._refinement.advance(summaries)
        self._estimate = self._refinement.estimate
        self._problem = self._refinement.problem
        return self._refinement.question if unsettled else None

    def audit(self, with_mask: bool) -> Audit:
        return Audit(self._problem, self._estimate, with_mask)

    def conclude(self, audits: Answers[Account]) -> Outcome[LogisticFit]:
        refinement, accounts = (
            self._refinement,
            dict(zip(audits.shards, audits.values, strict=True)),
        )
        reasons = refinement.reasons if refinement else {}
        factors = (
            [a.factor for a in refinement.ascents] if refinement else [None] * len(self._n_classes)
        )
        kept = [account for shard, account in accounts.items() if shard not in reasons]
        fit = result.conclude(
            self._problem, self._estimate, kept or audits.values, factors, self._shard_thetas
        )
        tallies = {j: a.tally_if_rejected if j in reasons else a.tally for j, a in accounts.items()}
        return Outcome(fit, tallies, reasons)

    def _read(self, proposals: Answers[Proposal]) -> None:
        say = credited(proposals)
        shards = np.array(proposals.shards)[say > 0]
        heard, say = [proposals.values[j] for j in np.flatnonzero(say)], say[say > 0]
        grams = np.array([proposal.gram for proposal in heard])
        gram = weighted_sum(voices(grams, say), grams)
        self._problem = self._problem.with_prior(gram)
        self._proposals = Proposals(self._problem, heard, say)
        own = self._proposals.own_logits()
        self._shard_thetas = np.full((self._n_shards, *own.shape[1:]), np.nan)
        self._shard_thetas[shards] = own
        outskirts = [proposal.outskirts for proposal in heard]
        self._guard = agreed_guard(outskirts, say, gram, self._layout.n_numbers)

    def _start(self, parameters: PerHead, guarded: bool) -> Estimate:
        shares, guard = self._proposals.shares, self._guard
        trust = np.where(guard.inner | (not guarded), 1.0, 0.0)
        return Estimate(parameters, shares, tuple(map(np.ones_like, shares)), guard, trust)
