"""Robust regression as the driver sees it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Flags, Floats, Layout, Outcome, Question, Tally, TooFewRows
from quorumfit.models.linear.fusion import Estimates
from quorumfit.models.linear.shells import agreed_guard
from quorumfit.models.linear.terms import Terms
from quorumfit.models.regression import result, vote
from quorumfit.models.regression.census import outlier_cutoff
from quorumfit.models.regression.findings import Profiles, degeneracies
from quorumfit.models.regression.problem import STANDARD_REACH, Majority, Problem
from quorumfit.models.regression.propose import Proposal, Propose
from quorumfit.models.regression.refinement import Refinement
from quorumfit.models.regression.result import RegressionFit
from quorumfit.models.regression.sums import Account, Audit, Estimate
from quorumfit.models.regression.tuning import Tuner
from quorumfit.models.sampling import Sampler, credited, sample_size
from quorumfit.models.survey import Sketch, Survey
from quorumfit.numerics.quantiles import weighted_median

_ENDLESS_REACH = 1e60  # With it, the biweight is least squares.
_FAR_CELL = 5.0  # scales from the centre; nearer groups need no rescue


@dataclass(frozen=True)
class Settings:
    """The estimator's parameters."""

    fit_intercept: bool
    alpha: float
    max_outliers: float
    fusion: str
    refine: bool


class RegressionModel:
    """The coordinator's side of one regression. `names` has one entry a term."""

    def __init__(
        self, settings: Settings, layout: Layout, names: list[str], n_shards: int, seed: int
    ) -> None:
        self._settings, self._layout, self._names = settings, layout, names
        self._n_shards = n_shards
        size = sample_size(layout, n_shards, whole=not settings.refine)
        self._survey = Survey(Sampler(layout, size, seed), n_shards)
        self._refinement: Refinement | None = None

    def survey(self) -> Survey:
        return self._survey

    def propose(self, surveys: Answers[Sketch]) -> Propose:
        settings = self._settings
        frame = self._survey.agree(surveys, centered=settings.fit_intercept)
        terms = Terms.of(self._layout, frame, settings.alpha)
        total_weight = float(credited(surveys).sum())
        self._problem = Problem(
            frame, terms, self._survey.sampler, settings.max_outliers, total_weight
        )
        return Propose(self._problem, self._n_shards, sample_size(self._layout, self._n_shards))

    def fuse(self, proposals: Answers[Proposal]) -> None:
        estimates, heard = self._read(proposals)
        able = self._able(heard)
        if able.any():
            estimates = estimates.among(able)
        theta = estimates.median() if self._settings.fusion == "median" else estimates.mean()
        scales = np.array([proposal.scale for proposal in heard])[able if able.any() else ...]
        self._estimate = self._plain(theta, float(weighted_median(scales, estimates.say)))

    def nominate(self, proposals: Answers[Proposal]) -> vote.Vote:
        estimates, heard = self._read(proposals)
        losses = np.array([proposal.loss for proposal in heard]) * self._able(heard)
        self._own_loss = float(weighted_median(losses, estimates.say))
        candidates = vote.nominate(estimates, heard, self._settings.fusion)
        n_quantiles = 2 * max(8, 1_000 // self._n_shards)
        self._vote = vote.Vote(self._problem, candidates, self._guard, n_quantiles)
        return self._vote

    def elect(self, ballots: Answers[vote.Ballot]) -> Question[Any]:
        winner = vote.count(self._vote, ballots, self._majority)
        # Shards too small to fit alone, or sorted by y, have no high-breakdown fit to offer.
        doubtful = self._n_shards > 1 and winner.loss > 3 * self._own_loss
        tuner = Tuner(self._problem, self._majority, winner.s_scale, doubtful)
        start = self._plain(winner.theta, winner.scale)
        self._refinement = Refinement(self._problem, tuner, start, self._n_shards)
        return self._refinement.question

    def refine(self, summaries: Answers[Any]) -> Question[Any] | None:
        assert self._refinement is not None
        unsettled = self._refinement.advance(summaries)
        self._estimate = self._refinement.estimate
        return self._refinement.question if unsettled else None

    def audit(self, with_mask: bool) -> Audit:
        n_rows = (self._refinement or self._majority).n_rows
        self._cutoff = outlier_cutoff(n_rows) if self._majority.lost else np.inf
        return Audit(self._problem, self._estimate, self._cutoff, with_mask)

    def conclude(self, audits: Answers[Account]) -> Outcome[RegressionFit]:
        weights = self._refinement.weights if self._refinement else np.ones(self._n_shards)
        fit = result.conclude(
            self._problem,
            self._estimate,
            audits.values,
            weights[audits.shards],
            alpha=self._settings.alpha,
            cutoff=self._cutoff,
            shard_thetas=self._shard_thetas,
        )
        tallies = {j: one.tally for j, one in zip(audits.shards, audits.values, strict=True)}
        reasons = {j: self._reason(j, tally, fit) for j, tally in tallies.items()}
        rejected = {j: reason for j, reason in reasons.items() if reason}
        n_rows = sum(tally.n_rows for tally in tallies.values())
        n_off = sum(tally.n_outliers for tally in tallies.values())
        return Outcome(fit, tallies, rejected, degeneracies(fit, self._names, n_rows, n_off))

    def _read(self, proposals: Answers[Proposal]) -> tuple[Estimates, list[Proposal]]:
        """Learn from the proposals what the later rounds need, and return those with rows."""
        problem, terms, say = self._problem, self._problem.terms, credited(proposals)
        heard = [proposals.values[j] for j in np.flatnonzero(say)]
        shards, say = np.array(proposals.shards)[say > 0], say[say > 0]
        n_sampled = sum(proposal.n_sampled for proposal in heard)
        if n_sampled < len(terms.natural) and not self._settings.alpha:
            raise TooFewRows(
                f"There are {len(terms.natural)} coefficients but fewer complete rows "
                f"(n_samples={n_sampled}), so no fit is determined. Use fewer features, or a "
                "ridge penalty: alpha > 0."
            )
        thetas = np.array([proposal.theta for proposal in heard])
        grams = np.array([proposal.gram for proposal in heard])
        estimates = Estimates(terms, thetas, grams, say, 1 / problem.total_weight)
        n_rows = max(n_sampled, min(say.sum(), proposals.n_rows.sum()))
        n_free = terms.freedom(estimates.metric, estimates.penalty)
        self._majority = Majority(n_sampled, n_free, problem.max_outliers)
        outskirts = [proposal.outskirts for proposal in heard]
        self._guard = agreed_guard(outskirts, say, estimates.metric, self._layout.n_numbers)
        if not problem.max_outliers:
            self._guard = replace(self._guard, limit=np.inf, cell_limit=np.inf)
        # A slope's error is about 1 / √n scales a scale, or several times that.
        self._distant = max(_FAR_CELL**2, n_rows / 100)
        self._shard_thetas = np.full((self._n_shards, len(terms)), np.nan)
        able = self._able(heard)
        self._shard_thetas[shards[able]] = thetas[able]
        self._profiles = Profiles(self._n_shards, shards, grams)
        return estimates, heard

    def _able(self, proposals: list[Proposal]) -> Flags:
        """Flag the shards with enough rows for a robust fit of their own."""
        least = 1 + min(2 * self._majority.n_free, 9 * (1 + self._layout.n_numbers))
        return np.array([proposal.n_sampled > least for proposal in proposals])

    def _plain(self, theta: Floats, scale: float) -> Estimate:
        scale = max(scale, self._problem.resolution(theta))
        reach = STANDARD_REACH if self._majority.lost else _ENDLESS_REACH
        trust = np.ones(2 * self._guard.n_shells)
        return Estimate(theta, scale, reach, self._guard, self._distant, trust)

    def _reason(self, shard: int, tally: Tally, fit: RegressionFit) -> str:
        """Say why a shard is rejected and on which coefficient it disagrees, or nothing."""
        refinement = self._refinement
        if 2 * tally.n_outliers > tally.n_rows and self._n_shards > 1:
            reason = f"{tally.n_outliers / tally.n_rows:.0%} of its rows are outliers"
        elif refinement and not refinement.kept[shard]:
            reason = f"it pulls the fit {refinement.offsets[shard]:.2g} scales away"
        else:
            return ""
        return reason + self._profiles.disagreement(shard, fit, self._names)
