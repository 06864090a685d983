"""Candidates, and the vote in which every shard's rows choose between them."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Answers, Flags, Floats, Shard
from quorumfit.models.linear.fusion import Estimates
from quorumfit.models.linear.shells import N_INNER, Guard
from quorumfit.models.regression.problem import Majority, Problem
from quorumfit.models.regression.propose import Proposal
from quorumfit.models.sampling import capped
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.quantiles import sketch

_N_FUSED, _N_OWN_FITS, _N_RIVALS = 3, 8, 3
#: The vote is too coarse to show that a fused estimate is the more precise, so that gets a start.
_FUSED_HANDICAP = 0.97
#: With half of the rows lost, a right fit's loss is still less than this many times any other's.
_OUTVOTED = 2.0


def nominate(estimates: Estimates, proposals: list[Proposal], fusion: str) -> Floats:
    """Return the fused estimates, then some shards' own fits and rivals, from near to far."""
    if len(proposals) == 1:
        return np.vstack([proposals[0].theta, proposals[0].rivals])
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
class Poll:
    """How closely each candidate fits some of one shard's rows."""

    sizes: Floats  # (n_candidates, count): quantiles of the absolute residuals
    density: float


@dataclass(frozen=True)
class Ballot:
    near: Poll  # of the rows within the leverage guard
    far: Poll


@dataclass(frozen=True)
class Vote:
    """Asks each shard for a `Ballot`."""

    problem: Problem
    candidates: Floats
    guard: Guard
    n_quantiles: int

    def __call__(self, shard: Shard) -> Ballot:
        sample, density = self.problem.sampler.draw(shard, self.problem.frame)
        fitted = self.problem.terms.multiply_many(sample, self.candidates)
        sizes = np.abs(sample.targets[:, 0] - fitted)
        near = self.guard.shells(self.problem.terms, sample) < N_INNER

        def poll(rows: Flags) -> Poll:
            ordered = np.sort(sizes[:, rows])
            share = ordered.shape[1] / max(len(rows), 1)
            return Poll(sketch(ordered.T, self.n_quantiles).T, density * share)

        return Ballot(poll(near), poll(~near))

    def screen(self, answer: Ballot, n_rows: int | None) -> None:
        self.problem.sampler.screen(answer.near.density + answer.far.density)
        for poll in (answer.near, answer.far):
            sizes, count = poll.sizes, min(poll.sizes.shape[1], self.n_quantiles)
            require_finite(sizes, (len(self.candidates), count), "vote")
            require(poll.density == 0 or (count and poll.density > 0), "its weight is impossible")
            is_ordered = (sizes[:, 1:] >= sizes[:, :-1]).all() and sizes.min(initial=0) >= 0
            require(is_ordered, "its losses are out of order")


@dataclass(frozen=True)
class Result:
    """The winner of a vote."""

    theta: Floats
    loss: float
    scale: float
    s_scale: float  # the least of any candidate


class _Count:
    """Polls pooled into one distribution of residual sizes for each candidate."""

    def __init__(
        self, polls: list[Poll], voices: Floats, majority: Majority, floors: Floats
    ) -> None:
        sizes = np.concatenate([poll.sizes for poll in polls], axis=1)
        counts = np.array([poll.sizes.shape[1] for poll in polls])
        shares = voices * (majority.n_rows / voices.sum()) / np.maximum(counts, 1)
        order = np.argsort(sizes)
        ordered, weights = (
            np.take_along_axis(sizes, order, axis=1),
            np.repeat(shares, counts)[order],
        )
        self.samples = list(zip(ordered, weights, strict=True))
        losses = np.array([majority.loss(*sample) for sample in self.samples])
        self.losses = np.where(losses > floors, losses, floors.min())


def count(vote: Vote, ballots: Answers[Ballot], majority: Majority) -> Result:
    """Pool the ballots by rows, and elect the candidate with the least loss."""
    floors = np.array([vote.problem.resolution(theta) for theta in vote.candidates])
    near, far = [one.near for one in ballots.values], [one.far for one in ballots.values]
    densities = np.array([[poll.density for poll in polls] for polls in (near, far)])

    def tally(voices: Floats) -> tuple[Floats, list[tuple[Floats, Floats]]]:
        guarded = _Count(near, voices[0], majority, floors)
        losses, samples = guarded.losses, guarded.samples
        if voices[1].any():
            # A tight cluster can make the good rows look far out, and so win among the near ones.
            overall = _Count(near + far, voices.ravel(), majority, floors)
            for c in np.flatnonzero(_OUTVOTED * overall.losses < losses):
                losses[c], samples[c] = overall.losses[c], overall.samples[c]
            losses[overall.losses > _OUTVOTED * overall.losses.min()] = np.inf
        losses[: 1 if len(near) == 1 else _N_FUSED] *= _FUSED_HANDICAP
        return losses, samples

    voices = densities * ballots.n_rows
    losses, samples = tally(voices)
    if not ballots.verified:
        # Shards that overstate their size can carry the vote by rows, but not the one by shards.
        totals = voices.sum(axis=0)
        by_shards, recounted = tally(voices * capped(totals) / np.maximum(totals, 1e-300))
        if by_shards[losses.argmin()] > 1.2 * by_shards.min():
            losses, samples = by_shards, recounted
    best = int(losses.argmin())
    s_scale = min(majority.s_scale(*sample) for sample in samples) if majority.plenty < 1 else 1.0
    return Result(
        vote.candidates[best], float(losses[best]), majority.scale(*samples[best]), s_scale
    )
