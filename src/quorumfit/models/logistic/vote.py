"""Candidates, and the vote that chooses one, with its steepness and its share of wrong labels.

Random wrong labels flatten a plain fit but leave its direction, so each candidate is tried on a
grid of steepnesses and noise levels.
"""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Answers, Floats, Shard
from quorumfit.models.linear.fusion import Estimates
from quorumfit.models.linear.shells import N_INNER, Guard
from quorumfit.models.linear.terms import weighted_sum
from quorumfit.models.logistic.head import Head
from quorumfit.models.logistic.problem import PerHead, Problem, shares_of
from quorumfit.models.logistic.propose import Proposal
from quorumfit.models.sampling import credited
from quorumfit.models.screens import require, require_finite

_STEEPNESS = 0.5 * 2 ** (np.arange(8) / 2)
#: The chance that a label is drawn at random. Half of such labels are wrong, given two classes.
_NOISE = np.array([0.0, 0.04, 0.12, 0.25, 0.4, 0.6])
_LEAST_CHANCE = 1e-4  # Bounds each row's loss.
_N_OWN_FITS = 2
#: The log-likelihood, on the sample, that noise must add before the fit starts with it.
_WORTH_NOISE = 8.0


class Proposals:
    """The shards' proposals, with the weight of each."""

    def __init__(self, problem: Problem, heard: list[Proposal], say: Floats) -> None:
        self._problem, self._heard, self._say = problem, heard, say
        self._grams = np.array([proposal.gram for proposal in heard])
        self.n_sampled = sum(proposal.n_sampled for proposal in heard)
        totals = [say @ self._sums(head)[:, :, 0] / say.sum() for head in problem.heads]
        self.shares: PerHead = tuple(shares_of(total, 0.5 / self.n_sampled) for total in totals)

    def fused(self, fusion: str) -> PerHead:
        """Return the median or mean of the fits of the shards that have several classes."""
        fused = []
        for head in self._problem.heads:
            able = self._able(head)
            parameters = self._pooled(head)
            if able.any():
                own = [head.thetas(p.parameters[head.column]) for p in self._heard]
                for theta, thetas in zip(
                    head.thetas(parameters), np.swapaxes(own, 0, 1), strict=True
                ):
                    estimates = self._estimates(head, thetas).among(able)
                    theta[:] = estimates.median() if fusion == "median" else estimates.mean()
            fused.append(parameters)
        return tuple(fused)

    def candidates(self, fusion: str) -> list[PerHead]:
        """Return the fused fit, the pooled one, and shards' own fits from opposite sides."""
        heads, fused = self._problem.heads, self.fused(fusion)
        able = np.flatnonzero(self._able(heads[0]))
        if len(self._heard) == 1 and len(able):
            return [fused]
        own = np.array([np.concatenate(proposal.parameters) for proposal in self._heard])
        order = able[np.argsort(own[able] @ np.concatenate(fused), kind="stable")]
        reached = np.cumsum(self._say[order])
        shares = (np.arange(_N_OWN_FITS * bool(len(able))) + 0.4142) / _N_OWN_FITS
        chosen = dict.fromkeys(order[np.searchsorted(reached, shares * reached[-1:].sum())])
        return [
            fused,
            tuple(map(self._pooled, heads)),
            *(self._heard[j].parameters for j in chosen),
        ]

    def own_logits(self) -> Floats:
        """Return each shard's thetas as the user sees them; NaN where it has one class only."""
        logits = []
        for head in self._problem.heads:
            thetas = np.array([head.thetas(own.parameters[head.column]) for own in self._heard])
            logits.append(np.where(self._able(head)[:, None, None], head.shown @ thetas, np.nan))
        return np.concatenate(logits, axis=1)

    def _sums(self, head: Head) -> Floats:
        return np.array([proposal.class_sums[head.column] for proposal in self._heard])

    def _able(self, head: Head) -> np.ndarray:
        return np.count_nonzero(self._sums(head)[:, :, 0], axis=1) > 1

    def _estimates(self, head: Head, thetas: Floats) -> Estimates:
        return Estimates(head.terms, thetas, self._grams, self._say, 1 / self._problem.total_weight)

    def _pooled(self, head: Head) -> Floats:
        """Return Newton's first step from the class shares, which needs no shard to mix classes."""
        estimates = self._estimates(head, np.empty(0))
        sums = weighted_sum(estimates.voice / estimates.voice.sum(), self._sums(head))
        shares = self.shares[head.column]
        penalty = estimates.penalty / (shares * (1 - shares))
        pulls = sums - np.outer(shares, sums.sum(axis=0))
        pairs = zip(pulls, penalty, strict=True)
        logits = np.array([head.terms.factor(estimates.metric, c).solve(pull) for pull, c in pairs])
        parameters = head.constant(shares)
        head.thetas(parameters)[:] += np.linalg.pinv(head.basis) @ (logits / shares[:, None])
        return parameters


@dataclass(frozen=True)
class Ballot:
    """How well each candidate foretells one shard's labels."""

    losses: Floats  # (n_candidates, n_steepnesses, n_noises): mean −log likelihood
    baseline: float  # the same for the class shares alone
    leads: Floats  # (n_candidates,): the share of labels made likelier, less that made less likely
    density: float


@dataclass(frozen=True)
class Vote:
    """Asks each shard for a `Ballot`."""

    problem: Problem
    candidates: list[PerHead]
    shares: PerHead
    guard: Guard

    def __call__(self, shard: Shard) -> Ballot:
        sample, density = self.problem.sampler.draw(shard, self.problem.frame)
        shells = self.guard.shells(self.problem.terms, sample)
        n_sampled, sample = len(shells), sample.take(shells < N_INNER)
        n_rows, n_heads = len(sample.z), len(self.problem.heads)
        losses = np.zeros((len(self.candidates), len(_STEEPNESS), len(_NOISE)))
        baseline, leads = 0.0, np.zeros(len(self.candidates))
        for head, shares in zip(self.problem.heads, self.shares, strict=True):
            labels, flat = head.labels(sample), head.predictors(sample, head.constant(shares))
            chance = shares[labels]
            baseline -= np.log(np.maximum(chance, _LEAST_CHANCE)).sum()
            for c, candidate in enumerate(self.candidates):
                tilt = head.predictors(sample, candidate[head.column]) - flat
                truths = head.probabilities(flat + _STEEPNESS[:, None, None] * tilt)
                truths = truths[:, None, labels, np.arange(n_rows)].astype(np.float32)
                noise = _NOISE[:, None].astype(np.float32)
                mixed = truths + noise * (chance.astype(np.float32) - truths)
                losses[c] -= np.log(np.maximum(mixed, _LEAST_CHANCE)).sum(axis=2, dtype=np.float64)
                leads[c] += np.sign(truths[0, 0] - chance) @ (1 - chance)
        count = max(n_rows * n_heads, 1)
        share = n_rows / max(n_sampled, 1)
        return Ballot(losses / count, float(baseline) / count, leads / count, density * share)

    def screen(self, answer: Ballot, n_rows: int | None) -> None:
        self.problem.sampler.screen(answer.density)
        require_finite(answer.losses, (len(self.candidates), len(_STEEPNESS), len(_NOISE)), "vote")
        require_finite(answer.leads, (len(self.candidates),), "vote")
        losses = np.append(answer.losses, answer.baseline)
        within = losses.min() >= -1e-6 and losses.max() <= 1e-3 - np.log(_LEAST_CHANCE)
        require(within and abs(answer.leads).max() <= 1, "its losses are out of bounds")

    def count(self, ballots: Answers[Ballot], n_sampled: int) -> PerHead:
        """Return the winner, at its best steepness and noise."""
        say = credited(ballots) / credited(ballots).sum()
        # A shard that a candidate does not suit counts as no worse than chance, and no better.
        gains = np.array([np.maximum(one.baseline - one.losses, 0) for one in ballots.values])
        gains = np.tensordot(say, gains, 1)
        can_fit_noise = all(map(self.problem.can_fit_noise, self.problem.heads))
        gains[:, :, 1:] -= _WORTH_NOISE / n_sampled if can_fit_noise else np.inf
        ridge = np.concatenate([head.whole.ridge for head in self.problem.heads])
        penalties = np.array([ridge @ np.concatenate(own) ** 2 / 2 for own in self.candidates])
        per_row = penalties / self.problem.total_weight / len(self.problem.heads)
        gains -= np.outer(per_row, _STEEPNESS**2)[:, :, None]
        # A clean minority can gain more than a noisy majority, but cannot win more of the rows.
        leads = say @ np.array([one.leads for one in ballots.values])
        gains[leads < min(leads.max(), 0)] = -np.inf
        winner, steepness, noise = np.unravel_index(gains.argmax(), gains.shape)
        elected = []
        for head, shares in zip(self.problem.heads, self.shares, strict=True):
            flat, own = head.constant(shares), self.candidates[winner][head.column]
            parameters = flat + _STEEPNESS[steepness] * (own - flat)
            head.noise(parameters)[:] = _NOISE[noise] * shares
            elected.append(parameters)
        return tuple(elected)
