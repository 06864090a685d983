"""The passes over all of a shard's rows: one for each refinement, and the closing audit."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Floats, Ints, Shard, Tally
from quorumfit.models.frame import Chunk
from quorumfit.models.linear.shells import Guard
from quorumfit.models.logistic.head import Derivatives, Head
from quorumfit.models.logistic.orphans import Strays
from quorumfit.models.logistic.problem import PerHead, Problem, wrong_label_chance
from quorumfit.models.screens import (
    require,
    require_finite,
    require_gram,
    require_tally,
    require_weight,
)
from quorumfit.models.tally import Tallier

#: Labels are flagged as if at least this share were drawn at random, though the fit found none.
_LEAST_SUSPICION = 0.01


@dataclass(frozen=True)
class Estimate:
    """Parameters, and the rule by which rows are weighted."""

    parameters: PerHead
    shares: PerHead  # of the classes: the forecast that knows nothing
    class_weights: PerHead
    guard: Guard
    trust: Floats  # 0 or 1 for each of the guard's shells

    def row_weights(self, head: Head, chunk: Chunk) -> Floats:
        weights = self.class_weights[head.column]
        return (
            chunk.weights if (weights == 1).all() else chunk.weights * weights[head.labels(chunk)]
        )

    def doubts(
        self, head: Head, labels: Ints, truth: Floats, shells: Ints
    ) -> tuple[Floats, Floats]:
        """Return the chance that each label is wrong: as the fit has it, and in a suspect source.

        `truth` is the model's chance of the label's class. In a rejected shard or a distrusted
        shell, a label is no evidence of the class at all.
        """
        parameters = self.parameters[head.column]
        noise = np.maximum(head.noise(parameters), _LEAST_SUSPICION * self.shares[head.column])
        usual = wrong_label_chance(truth, noise[labels], min(noise.sum(), 1.0))
        return np.where(self.trust[shells] > 0, usual, 1 - truth), 1 - truth


@dataclass(frozen=True)
class Summary:
    """One shard's sums at an estimate."""

    scores: PerHead
    informations: PerHead
    class_totals: PerHead  # of the trusted rows
    shell_weights: Floats
    gains: Floats  # (n_heads, n_shells): the log-likelihood beyond that of the class shares
    n_rows: int  # complete, with a positive weight
    strays: Strays | None


@dataclass(frozen=True)
class Summarize:
    """Asks each shard for a `Summary`."""

    problem: Problem
    estimate: Estimate
    with_strays: bool

    def __call__(self, shard: Shard) -> Summary:
        problem, estimate, n_shells = self.problem, self.estimate, len(self.estimate.trust)
        sums = _derivatives(problem, estimate, observed=False)
        totals = tuple(np.zeros(head.n_classes) for head in problem.heads)
        shell_weights, gains, n_rows = np.zeros(n_shells), np.zeros((len(sums), n_shells)), 0
        strays = Strays.none(problem) if self.with_strays else None
        for chunk in problem.frame.chunks(shard):
            shells = estimate.guard.shells(problem.terms, chunk)
            trust = estimate.trust[shells]
            if strays:
                strays.add(problem, estimate.parameters, chunk, trust)
            n_rows += int(np.count_nonzero(chunk.weights > 0))
            shell_weights += np.bincount(shells, chunk.weights, n_shells)
            for h, head in enumerate(problem.heads):
                weights, labels = estimate.row_weights(head, chunk), head.labels(chunk)
                odds = sums[h].add(chunk, weights * trust) / estimate.shares[h][labels]
                gains[h] += np.bincount(shells, weights * np.log(odds), n_shells)
                totals[h][:] += np.bincount(labels, chunk.weights * trust, head.n_classes)
        scores, informations = zip(*((one.score(), one.information()) for one in sums), strict=True)
        return Summary(scores, informations, totals, shell_weights, gains, n_rows, strays)

    def screen(self, answer: Summary, n_rows: int | None) -> None:
        heads, estimate, weights = self.problem.heads, self.estimate, answer.shell_weights
        require_finite(weights, estimate.trust.shape, "count of rows")
        require_finite(answer.gains, (len(heads), len(weights)), "likelihood")
        require(weights.min() >= 0, "it has a negative count")
        require_weight(weights.sum(), answer.n_rows, n_rows, self.problem.sampler.layout)
        _screen_derivatives(heads, answer.scores, answer.informations)
        if self.with_strays:
            assert answer.strays is not None
            answer.strays.screen(self.problem, weights.sum())
        for h, totals in enumerate(answer.class_totals):
            trusted, heaviest = weights @ estimate.trust, estimate.class_weights[h].max()
            adds_up = totals.min() >= 0 and abs(totals.sum() - trusted) <= 1e-9 * trusted
            require(
                adds_up and totals.shape == estimate.shares[h].shape, "its counts do not add up"
            )
            most = -np.log(estimate.shares[h].min()) * heaviest * weights * (1 + 1e-9)
            require((answer.gains[h] <= most).all(), "its likelihood is impossibly high")
            require(abs(answer.scores[h][0]) <= 2 * heaviest * trusted, "its score is impossible")


@dataclass(frozen=True)
class Account:
    """One shard's sums at the final estimate."""

    tally: Tally
    tally_if_rejected: Tally
    scores: PerHead
    meats: PerHead
    totals: Floats  # the design summed over all complete rows; the first is their weight


@dataclass(frozen=True)
class Audit:
    """Asks each shard for an `Account`."""

    problem: Problem
    estimate: Estimate
    with_mask: bool

    def __call__(self, shard: Shard) -> Account:
        problem, estimate, terms = self.problem, self.estimate, self.problem.terms
        sums = _derivatives(problem, estimate, observed=True)
        talliers, totals = (Tallier(self.with_mask), Tallier(self.with_mask)), np.zeros(len(terms))
        for chunk in problem.frame.chunks(shard):
            shells = estimate.guard.shells(problem.terms, chunk)
            terms.add_transposed(chunk, chunk.weights, totals)
            doubts = np.zeros((2, len(shells)))
            for head, one in zip(problem.heads, sums, strict=True):
                weights = estimate.row_weights(head, chunk) * estimate.trust[shells]
                labels, noise = head.labels(chunk), head.noise(estimate.parameters[head.column])
                likelihood = one.add(chunk, weights, repeats=chunk.weights)
                truth = (likelihood - noise[labels]) / (1 - noise.sum())
                np.maximum(doubts, estimate.doubts(head, labels, truth, shells), out=doubts)
            for tallier, doubt in zip(talliers, doubts, strict=True):
                tallier.add(chunk, (doubt > 0.5) & (problem.max_outliers > 0))
        scores, meats = zip(*((one.score(), one.information()) for one in sums), strict=True)
        return Account(talliers[0].tally(), talliers[1].tally(), scores, meats, totals)

    def screen(self, answer: Account, n_rows: int | None) -> None:
        heads = self.problem.heads
        require_tally(answer.tally, n_rows, self.with_mask)
        require_tally(answer.tally_if_rejected, n_rows, self.with_mask)
        require_finite(answer.totals, (len(heads[0].terms),), "totals")
        require_weight(answer.totals[0], answer.tally.n_rows, n_rows, self.problem.sampler.layout)
        _screen_derivatives(heads, answer.scores, answer.meats)


def _derivatives(problem: Problem, estimate: Estimate, observed: bool) -> list[Derivatives]:
    sums = []
    for head, own in zip(problem.heads, estimate.parameters, strict=True):
        # Noise that the fit left at its floor has no part in the standard errors.
        is_fixed = observed and head.noise(own).max() < 2 * problem.least_noise
        sums.append(Derivatives(head, own, problem.can_fit_noise(head) and not is_fixed, observed))
    return sums


def _screen_derivatives(heads: tuple[Head, ...], scores: PerHead, matrices: PerHead) -> None:
    for head, score, matrix in zip(heads, scores, matrices, strict=True):
        require_finite(score, (head.size,), "score")
        require_gram(matrix, head.size, "information")
