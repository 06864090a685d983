"""The coordinator's side of a PCA or covariance fit."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Floats, Layout, Outcome, QuorumError, TooFewRows
from quorumfit.models.cloud import vote
from quorumfit.models.cloud.dissent import FEWEST_WITNESSES, Objection, Testimony
from quorumfit.models.cloud.fit import CloudFit, degeneracies
from quorumfit.models.cloud.gate import FLAG, Calibration
from quorumfit.models.cloud.metric import Ruler
from quorumfit.models.cloud.questions import Audit, Finding, Proposal, Propose, Vote
from quorumfit.models.cloud.refinement import Refinement
from quorumfit.models.cloud.shapes import fuse
from quorumfit.models.cloud.space import Space
from quorumfit.models.cloud.sums import Summarize, Sums, combine
from quorumfit.models.cloud.suspects import Leads
from quorumfit.models.sampling import Sampler, capped, credited
from quorumfit.models.survey import Sketch, Survey

#: All samples together hold about this many rows, which gives the vote's shares to 0.4%.
_SAMPLED_ROWS = 16_000
_MOST_SAMPLED_ROWS = 4_000
_MOST_SAMPLED_CELLS = 4_000_000
#: A mean of fewer rows than this could give one of them away.
_CROWD = 10
_MAX_WIDENINGS = 12


@dataclass(frozen=True)
class Settings:
    """What the user chose."""

    n_components: int
    own_scales: bool  # each column is divided by its own scale, not all by one
    max_outliers: float
    fusion: str
    refine: bool

    def least_rows(self, layout: Layout) -> int:
        """Return enough rows for the dimensions in which a shard makes its own fit."""
        n_dimensions = min(layout.n_numbers, 2 * self.n_components + 10)
        affordable = _MOST_SAMPLED_CELLS // layout.n_numbers
        return max(min(15 * n_dimensions, affordable), 4 * n_dimensions, 200)

    def sampler(self, layout: Layout, n_shards: int, seed: int) -> Sampler:
        affordable = _MOST_SAMPLED_CELLS // layout.n_numbers
        size = min(_SAMPLED_ROWS // n_shards, _MOST_SAMPLED_ROWS, affordable)
        return Sampler(layout, max(size, self.least_rows(layout)), seed)


class CloudModel:
    """Propose on samples, vote by duels, and refine on the samples and then on all rows."""

    def __init__(
        self,
        settings: Settings,
        names: Sequence[Hashable],
        layout: Layout,
        n_shards: int,
        seed: int,
    ) -> None:
        self._settings, self._names = settings, names
        self._sampler = settings.sampler(layout, n_shards, seed)
        self._survey = Survey(self._sampler, n_shards)
        self._is_alone = n_shards == 1
        self._n_widenings = 0
        self._strikes: Counter[int] = Counter()
        self._objections: dict[int, Objection] = {}
        self._centers: dict[int, Floats] = {}

    def survey(self) -> Survey:
        return self._survey

    def propose(self, surveys: Answers[Sketch]) -> Propose:
        settings, sampler = self._settings, self._sampler
        self._space = Space.agree(
            self._survey.agree(surveys),
            np.concatenate([sketch.quantiles for sketch in surveys.values]),
            n_components=settings.n_components,
            n_rows=surveys.n_rows.sum(),
            own_scales=settings.own_scales,
            precision=sampler.layout.precision,
            max_outliers=settings.max_outliers,
            seed=sampler.seed,
        )
        # Rounds on samples save passes over the rows only if most rows are not in the samples.
        self._whole = surveys.n_rows.sum() <= 2 * np.minimum(surveys.n_rows, sampler.size).sum()
        n_shards = self._survey.n_shards
        # A proposal only has to be near, but wide rows need numbers to show any direction at all.
        size = sampler.size if self._space.wide else settings.least_rows(sampler.layout)
        size = max(size, _MOST_SAMPLED_ROWS // n_shards)
        return Propose(sampler, self._space, size, not settings.refine, not self._is_alone)

    def fuse(self, proposals: Answers[Proposal]) -> None:
        proposals = self._believed(proposals)
        space, clouds = self._space, [one.cloud for one in proposals.values if one.cloud]
        self._hear(proposals)
        self._weight = float(credited(proposals).sum())
        cloud = fuse(clouds, space.n_components, self._settings.fusion)
        self._refinement = Refinement.of_leads(space, Leads(cloud, None, self._n_heard))

    def nominate(self, proposals: Answers[Proposal]) -> Vote | Summarize:
        proposals = self._believed(proposals)
        self._hear(proposals)
        if self._is_alone:  # It has held its own duels, so its first sums stand in for a ballot.
            (own,) = proposals.values
            assert own.cloud is not None
            leads = Leads(own.cloud, own.suspects, own.count)
            self._refinement = Refinement.of_leads(self._space, leads)
            return self._ask()
        space, (heard, weights) = self._space, vote.representatives(proposals)
        clouds = vote.candidates(space, heard, weights, self._settings.fusion)
        self._standing = [*map(space.metric, clouds), vote.frame_candidate(space)]
        self._leads = vote.leads(space, heard, weights, clouds)
        rulers = Ruler.stack([metric.ruler() for metric in self._standing])
        noises = np.array([metric.noise for metric in self._standing])
        return Vote(self._sampler, space.frame, rulers, noises)

    def elect(self, ballots: Answers[Any]) -> Summarize:
        if self._is_alone:
            return self.refine(ballots) or self._ask()
        metric = vote.winner(self._standing, ballots, self._settings.max_outliers)
        self._refinement = Refinement(self._space, metric, Calibration(self._n_heard), self._leads)
        return self._ask()

    def refine(self, summaries: Answers[Sums]) -> Summarize | None:
        summaries = self._believed(summaries)
        weights = credited(summaries)
        if self._flags_too_many(summaries.values, weights):
            self._n_widenings += 1
            self._refinement.widen(1.15**self._n_widenings)
            return self._ask()
        agreeing = self._agreeing(summaries, weights)
        sums = combine([summaries.values[j] for j in agreeing], weights[agreeing])
        self._weight = sums.kept * float(weights[agreeing].sum())
        n_rows = float(max(sums.count, self._whole * self._weight))
        if self._refinement.step(sums, n_rows, self._whole):
            if self._whole:
                return None
            self._whole = True
        return self._ask()

    def audit(self, with_mask: bool) -> Audit:
        refinement = self._refinement
        return Audit(self._space.frame, refinement.gate, refinement.metric, with_mask)

    def conclude(self, audits: Answers[Finding]) -> Outcome[CloudFit]:
        findings = dict(zip(audits.shards, audits.values, strict=True))
        rejected = {
            shard: objection.complaint.format(self._names[objection.column])
            for shard, objection in self._objections.items()
        }
        for shard, finding in findings.items():
            if finding.column is not None and not self._is_alone:
                share = finding.tally.n_outliers / max(finding.tally.n_rows, 1)
                rest = "" if shard in rejected or share == 1 else "; only the rest count"
                rejected[shard] = (
                    f"{share:.0%} of its rows are outliers, most of all in "
                    f"{self._names[finding.column]}{rest}"
                )
        fit = self._refinement.finish(self._weight, self._centers)
        tallies = {shard: finding.tally for shard, finding in findings.items()}
        return Outcome(fit, tallies, rejected, degeneracies(fit, self._names))

    def _ask(self) -> Summarize:
        return self._refinement.question(self._sampler, self._whole)

    def _believed(self, answers: Answers[Any]) -> Answers[Any]:
        """Cap the counts of rows, like the weights, where sizes rest on the shards' own word."""
        if answers.verified or not answers.n_rows.any():
            return answers
        most = max(int(capped(answers.n_rows).max()), self._sampler.size)
        values = [replace(one, count=min(one.count, most)) for one in answers.values]
        return replace(answers, values=values)

    def _hear(self, proposals: Answers[Proposal]) -> None:
        self._n_heard = sum(proposal.count for proposal in proposals.values)
        if self._n_heard == 0:
            raise QuorumError("No shard that holds a usable row proposed a fit. Fit again.")
        self._centers = {
            shard: proposal.cloud.center
            for shard, proposal in zip(proposals.shards, proposals.values, strict=True)
            if proposal.cloud and proposal.count >= _CROWD and proposal.cloud.spreads.any()
        }

    def _flags_too_many(self, parts: list[Sums], weights: Floats) -> bool:
        may_widen = self._n_widenings < _MAX_WIDENINGS
        if not any(part.count for part, weight in zip(parts, weights, strict=True) if weight):
            if may_widen:
                return True
            raise TooFewRows(
                "No row can be fitted: each has a cell that is absurdly far from the rest of its "
                "column. Look for a code that stands for a missing value, and make it NaN."
            )
        most = self._settings.max_outliers
        # At one half the vote has counted already, and a lost shard could tip a second count.
        if not (0 < most < 0.5 and may_widen):
            return False
        return weights @ [part.shares[FLAG] for part in parts] / weights.sum() > most + 1e-9

    def _agreeing(self, summaries: Answers[Sums], weights: Floats) -> list[int]:
        """Return the answers to pool. A shard that dissents twice on all its rows stays out."""
        barred = {s: why for s, why in self._objections.items() if self._strikes[s] >= 2}
        heard = [j for j, part in enumerate(summaries.values) if part.count and weights[j]]
        heard = [j for j in heard if summaries.shards[j] not in barred] or heard
        parts, found = [summaries.values[j] for j in heard], {}
        if len(parts) >= FEWEST_WITNESSES:
            metric, wide = self._refinement.metric, self._space.wide
            testimony = Testimony.of_sums(metric, parts, weights[heard], wide)
            found = testimony.objections(seeks_bloc=self._whole and not wide)
        objections = {summaries.shards[heard[i]]: why for i, why in found.items()}
        if self._whole:
            self._strikes.update(objections.keys())
        self._objections = barred | objections
        return [j for i, j in enumerate(heard) if i not in found]
