"""The coordinator's side of a PCA or covariance fit."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Check, Layout, Outcome, QuorumError, Tally
from quorumfit.models.gaps import GappedSampler, GappedSurvey
from quorumfit.models.sampling import credited
from quorumfit.models.scatter.bundles import BundledSites
from quorumfit.models.scatter.findings import CROWD, degeneracies, reasons
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.problem import Problem, Settings
from quorumfit.models.scatter.proposals import Proposal, Proposals, Propose
from quorumfit.models.scatter.refinement import Refinement
from quorumfit.models.scatter.sites import Stack
from quorumfit.models.scatter.sums import Audit, Summarize, Sums
from quorumfit.models.scatter.verdicts import Verdicts
from quorumfit.models.scatter.vote import Vote
from quorumfit.models.survey import Sketch


class ScatterModel:
    """Propose and vote on samples, then refine on the samples and on all rows."""

    def __init__(
        self,
        settings: Settings,
        names: Sequence[Hashable],
        layout: Layout,
        n_shards: int,
        seed: int,
    ) -> None:
        self._settings, self._names, self._n_shards = settings, names, n_shards
        self._sampler = GappedSampler(layout, settings.sample_size(layout, n_shards), seed)
        self._survey = GappedSurvey(self._sampler, n_shards)

    def survey(self) -> GappedSurvey:
        return self._survey

    def propose(self, surveys: Answers[Sketch]) -> Propose:
        surveys = self._survey.completed(surveys, self._names)
        self._problem = Problem.agree(self._settings, self._survey, surveys)
        self._verdicts = Verdicts(self._problem)
        return Propose(self._sampler, self._problem, self._n_shards > 1)

    def fuse(self, proposals: Answers[Proposal]) -> None:
        self._proposals = Proposals(proposals, self._problem, self._sampler)
        self._fit = self._proposals.fused()

    def nominate(self, proposals: Answers[Proposal]) -> Vote | Summarize:
        self._proposals = Proposals(proposals, self._problem, self._sampler)
        self._standing = self._proposals.candidates()
        if self._n_shards == 1:  # It needs no vote, so its first sums stand in for a ballot.
            return self._start()
        self._vote = Vote.on(self._standing, self._sampler, self._problem, self._n_shards)
        return self._vote

    def elect(self, ballots: Answers[Any]) -> Summarize:
        if self._n_shards == 1:
            return self.refine(ballots) or self._question()
        self._standing = self._vote.ranked(self._standing, ballots, self._proposals.n_sampled.sum())
        return self._start()

    def refine(self, summaries: Answers[Sums]) -> Summarize | None:
        question, weights = self._refinement.question, credited(summaries)
        if question.is_by_site and self._sites.update(question, summaries):
            self._verdicts = Verdicts(self._problem)
            return self._question()  # The same again, but without the sites that are now out.
        weights = weights * ~np.isin(summaries.shards, self._sites.whole_shards)
        if not weights.any():
            raise QuorumError("No shard that holds a usable row sent its sums. Fit again.")
        stack = Stack.of_shards(summaries.values, weights)
        weights = weights * self._verdicts.update(question, summaries.shards, stack)
        parts = [summaries.values[j] for j in np.flatnonzero(weights)]
        return self._question() if self._refinement.advance(parts, weights[weights > 0]) else None

    def audit(self, with_mask: bool) -> Audit:
        if self._settings.refine:
            self._fit = self._refinement.fit()
        return Audit(self._problem.frame, self._fit.gate, with_mask)

    def conclude(self, audits: Answers[Tally]) -> Outcome[ScatterFit]:
        fit, proposals, settings = self._fit, self._proposals, self._settings
        tallies = dict(zip(audits.shards, audits.values, strict=True))
        flagged = {shard: one.n_outliers / max(one.n_rows, 1) for shard, one in tallies.items()}
        notes, lost, check = degeneracies(fit, self._names), flagged, None
        if settings.refine and self._refinement.fills_far_cells:
            lost, n_flagged = self._verdicts.lost, sum(one.n_outliers for one in audits.values)
            if 10 * n_flagged > sum(one.n_rows for one in audits.values):
                notes.append(
                    "Wrong cells are scattered over the columns. A row with one is flagged, as "
                    f"{n_flagged:,} are, and its other cells still count."
                )
        if settings.refine:
            # A tally counts rows, and not their weights.
            shares = lost if self._sampler.layout.max_weight == 1 else self._verdicts.lost
            own = [shares.get(shard, 0.0) for shard in proposals.shards]
            self._share = float(np.average(own, weights=proposals.weights))
            is_finite = bool(np.isfinite(fit.estimate.eigenvalues).all())
            check = Check(is_finite, self._share, settings.max_outliers, r_squared=1.0)
        if self._sampler.layout.bundles:
            fills = self._refinement.fills_far_cells
            sites = self._sites.tallies(fit, self._names, tallies, self._verdicts, fills)
            return Outcome(fit, tallies, {}, notes, check, sites)
        may_show = (proposals.n_sampled >= 2 * CROWD) & proposals.variances.any(axis=1)
        centers = fit.in_user_units(proposals.centers[may_show])
        fit = replace(fit, shard_positions=proposals.shards[may_show], shard_centers=centers)
        why = reasons(fit, self._names, self._verdicts, proposals, lost, flagged)
        return Outcome(fit, tallies, why if self._n_shards > 1 else {}, notes, check)

    def resume(self) -> Summarize | None:
        """Widen the cutoffs if they flag more rows than the user allows."""
        is_too_strict = 0 < self._settings.max_outliers < min(self._share - 1e-9, 0.5)
        return self._question() if is_too_strict and self._refinement.widen() else None

    def start_anew(self) -> Summarize | None:
        return self._start() if self._standing else None

    def _start(self) -> Summarize:
        start = self._proposals.start(self._standing.pop(0))
        self._refinement = Refinement(self._problem, self._sampler, start)
        self._verdicts = Verdicts(self._problem)
        self._sites = BundledSites(self._problem, self._sampler.layout.bundles)
        return self._question()

    def _question(self) -> Summarize:
        sites = self._sites
        return replace(self._refinement.question, left_out=sites.left_out, tied=sites.tied)
