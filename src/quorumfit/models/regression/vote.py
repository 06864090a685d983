"""Candidates, and the vote in which every shard's rows choose between them."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Answers, Floats, Shard
from quorumfit.models.linear.fusion import Estimates
from quorumfit.models.regression.problem import Majority, Problem
from quorumfit.models.regression.propose import Proposal
from quorumfit.models.sampling import capped, say
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.quantiles import sketch

_N_OWN_FITS = 8
_N_RIVALS = 3
#: The vote is too coarse to show that a fused estimate is the more precise, so that gets a start.
_FUSED_HANDICAP = 0.97
_N_FUSED = 3


def nominate(estimates: Estimates, proposals: list[Proposal], fusion: str) -> Floats:
    """Return the fused estimates, then some shards' own fits and rivals, from near to far."""
    if len(proposals) == 1:
        return np.vstack([proposals[0].theta] * _N_FUSED + [proposals[0].rivals])
    median = estimates.median()
    informed = estimates.informed_median(median)
    plain = median if fusion == "median" else estimates.mean()
    order = np.argsort(estimates.distances(informed), kind="stable")
    reached = np.cumsum(estimates.say[order]) / estimates.say.sum()

    def spread(count: int) -> list[int]:
        # Offsets that are no simple fraction never land on a boundary between equal shards.
        shares = (np.arange(count) + 0.4142) / count
        return list(dict.fromkeys(order[np.searchsorted(reached, shares)].tolist()))

    own = [(j, proposals[j].theta) for j in spread(_N_OWN_FITS)]
    own += [(j, proposals[j].rivals[1]) for j in spread(_N_RIVALS)]
    fused = [informed, plain, estimates.pooled(estimates.voice, informed)]
    return np.array(fused + [estimates.completed(j, theta, informed) for j, theta in own])


@dataclass(frozen=True)
class Ballot:
    """How closely each candidate fits one shard's rows within the guard."""

    sizes: Floats  # (n_candidates, count): quantiles of the absolute residuals
    density: float


@dataclass(frozen=True)
class Vote:
    """Asks each shard for a `Ballot`."""

    problem: Problem
    candidates: Floats
    limit: float  # of leverage
    n_quantiles: int

    def __call__(self, shard: Shard) -> Ballot:
        sample, density = self.problem.sampler.draw(shard, self.problem.frame)
        near = sample.leverage <= self.limit
        residuals = np.array([self.problem.residuals(sample, theta) for theta in self.candidates])
        sizes = np.sort(np.abs(residuals[:, near]))
        share = float(near.mean()) if len(near) else 0.0
        return Ballot(sketch(sizes.T, self.n_quantiles).T, density * share)

    def screen(self, answer: Ballot, n_rows: int | None) -> None:
        sizes = answer.sizes
        self.problem.sampler.screen(answer.density)
        require_finite(sizes, (len(self.candidates), min(sizes.shape[1], self.n_quantiles)), "vote")
        require((np.diff(sizes, prepend=0.0) >= 0).all(), "its losses are out of order")
        require(sizes.size or not answer.density, "it claims weight without rows")


@dataclass(frozen=True)
class Result:
    """The winner of a vote."""

    theta: Floats
    loss: float
    scale: float
    s_scale: float  # the least of any candidate


def count(vote: Vote, ballots: Answers[Ballot], majority: Majority) -> Result:
    """Pool the ballots by rows, and elect the candidate with the least loss."""
    sizes = np.concatenate([ballot.sizes for ballot in ballots.values], axis=1)
    counts = np.array([ballot.sizes.shape[1] for ballot in ballots.values])
    order = np.argsort(sizes)
    ordered = np.take_along_axis(sizes, order, axis=1)
    floors = np.array([vote.problem.resolution(theta) for theta in vote.candidates])

    def tally(voices: Floats) -> tuple[Floats, Floats]:
        shares = voices * (majority.n_rows / voices.sum()) / np.maximum(counts, 1)
        weights = np.repeat(shares, counts)[order]
        losses = np.array([majority.loss(*pair) for pair in zip(ordered, weights, strict=True)])
        losses = np.where(losses > floors, losses, floors.min())
        losses[:_N_FUSED] *= _FUSED_HANDICAP
        return losses, weights

    losses, weights = tally(say(ballots))
    if not ballots.verified:
        # Shards that overstate their size can carry the vote by rows, but not the one by shards.
        by_shards, capped_weights = tally(capped(say(ballots)))
        if by_shards[losses.argmin()] > 1.2 * by_shards.min():
            losses, weights = by_shards, capped_weights
    best = int(losses.argmin())
    pairs = zip(ordered, weights, strict=True)
    s_scale = min(majority.s_scale(*pair) for pair in pairs) if majority.plenty < 1 else 1.0
    scale = majority.scale(ordered[best], weights[best])
    return Result(vote.candidates[best], float(losses[best]), scale, s_scale)
