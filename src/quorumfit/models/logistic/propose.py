"""A shard's own logistic fit, on the rows within the leverage guard."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Floats, Shard
from quorumfit.models.frame import Chunk
from quorumfit.models.linear.shells import Outskirts, inner_rows
from quorumfit.models.linear.terms import mirror
from quorumfit.models.logistic.head import Derivatives, Head
from quorumfit.models.logistic.problem import PerHead, Problem, shares_of
from quorumfit.models.screens import require, require_finite, require_gram

_MAX_STEPS = 25
#: A shard's few rows may be separable, so its ridge is at least this, in the frame's units.
_LEAST_RIDGE = 0.1


@dataclass(frozen=True)
class Proposal:
    """One shard's fits, and the moments from which shards of one class can be pooled."""

    parameters: PerHead
    class_sums: PerHead  # (n_classes, n_terms): the design summed by class, per sampled row
    gram: Floats  # per sampled row
    outskirts: Outskirts
    n_sampled: int
    density: float


@dataclass(frozen=True)
class Propose:
    """Asks each shard for a `Proposal`."""

    problem: Problem
    tolerance: float  # the squared step, in standard errors, at which a shard stops

    def __call__(self, shard: Shard) -> Proposal:
        problem, terms = self.problem, self.problem.terms
        sample, density = problem.sampler.draw(shard, problem.frame)
        n_sampled = len(sample.z)
        sample, outskirts = inner_rows(
            sample,
            terms,
            problem.frame.tied,
            problem.n_rows,
            enforce=problem.max_outliers > 0,
            seek_bunches=True,
        )
        per_row = np.full(len(sample.z), 1 / max(n_sampled, 1))
        gram = np.zeros((len(terms), len(terms)))
        terms.add_gram(sample, per_row, gram)
        class_sums = tuple(np.zeros((head.n_classes, len(terms))) for head in problem.heads)
        for head, sums in zip(problem.heads, class_sums, strict=True):
            members = np.arange(head.n_classes)[:, None] == head.labels(sample)
            terms.add_transposed_many(sample, members * per_row, sums)
        gram = mirror(gram)
        parameters = tuple(self._fit(head, sample) for head in problem.with_prior(gram).heads)
        return Proposal(parameters, class_sums, gram, outskirts, n_sampled, density)

    def _fit(self, head: Head, sample: Chunk) -> Floats:
        """Take Newton steps, each halved until it gains."""
        ones = np.ones(len(sample.z))
        totals = np.bincount(head.labels(sample), minlength=head.n_classes).astype(np.float64)
        parameters, step = head.constant(shares_of(totals, 0.5)), np.zeros(head.size)
        if np.count_nonzero(totals) < 2:
            return parameters
        ridge = head.whole.ridge
        extra = np.diag(np.maximum(_LEAST_RIDGE - ridge, 0) * (np.arange(head.size) > 0))
        best = -np.inf
        for _ in range(_MAX_STEPS):
            derivatives = Derivatives(head, parameters, with_noise=False, observed=False)
            shrinking = (ridge + extra.diagonal()) * parameters
            objective = np.log(derivatives.add(sample, ones)).sum() - shrinking @ parameters / 2
            if objective < best:
                step /= 2
                parameters = parameters - step
                continue
            best, score = objective, derivatives.score() - shrinking
            step = head.factor(derivatives.information() + extra, 1.0).solve(score)
            parameters = parameters + step
            if step @ score < self.tolerance:
                break
        return parameters

    def screen(self, answer: Proposal, n_rows: int | None) -> None:
        heads = self.problem.heads
        self.problem.sampler.screen(answer.density)
        answer.outskirts.screen(len(heads[0].terms), answer.n_sampled, answer.density)
        require_gram(answer.gram, len(heads[0].terms))
        require(answer.gram[0, 0] <= 1 + 1e-9, "its Gram matrix counts too many rows")
        for head, parameters, sums in zip(heads, answer.parameters, answer.class_sums, strict=True):
            require_finite(parameters, (head.size,), "estimate")
            require(abs(parameters).max() < 1e40, "its estimate is absurd")
            require_finite(sums, (head.n_classes, len(head.terms)), "class sums")
            adds_up = np.allclose(sums.sum(axis=0), answer.gram[0], atol=1e-6 * abs(sums).max())
            require(adds_up and sums[:, 0].min() >= 0, "its class sums do not add up")
