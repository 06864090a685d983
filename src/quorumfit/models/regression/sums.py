"""The passes over all of a shard's rows: one for each refinement, and the closing audit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Floats, Ints, Shard, Tally
from quorumfit.models.frame import Chunk
from quorumfit.models.linear.shells import N_INNER, Guard
from quorumfit.models.linear.terms import mirror
from quorumfit.models.regression.problem import Problem, rounding_growth
from quorumfit.models.screens import (
    require,
    require_finite,
    require_gram,
    require_tally,
    require_weight,
)
from quorumfit.models.tally import Tallier
from quorumfit.numerics.biweight import N_BINS, Rule, add_stranded, weigh


class Weighed(NamedTuple):
    """A chunk's residuals and what the biweight makes of them, with weights and trust applied."""

    chunk: Chunk
    shells: Ints
    residuals: Floats
    soft: Floats  # ψ(r) / r
    pulls: Floats  # ψ(r)
    slope: Floats  # ψ′(r)
    curvature: Floats  # ψ′(r), raised so that the Gram matrix is semidefinite


@dataclass(frozen=True)
class Estimate:
    """Coefficients, and the rule by which rows are weighted around them."""

    theta: Floats
    scale: float
    reach: float
    guard: Guard
    distant: float  # the squared cell past which a slope's error can make a good row miss
    trust: Floats  # for each shell, in its rows with a far fitted value and then in the others

    def blank_census(self) -> Floats:
        return np.zeros((len(self.trust), N_BINS + 1))

    def weighed(self, problem: Problem, shard: Shard, census: Floats) -> Iterator[Weighed]:
        """Weigh a shard's rows, and add them to the census."""
        terms, trust = problem.terms, self.trust.copy()
        rule = Rule(self.scale, problem.resolution(self.theta), self.reach, problem.target_center)
        for chunk in problem.frame.chunks(shard):
            fitted, shells = terms.multiply(chunk, self.theta), self.guard.shells(terms, chunk)
            y, rows = chunk.targets.ravel(), np.empty((5, len(fitted)))
            weigh(fitted, y, chunk.leverage, chunk.weights, shells, rule, trust, rows, census)
            yield Weighed(chunk, shells, *rows)


@dataclass(frozen=True)
class Summary:
    """One shard's sums at an estimate."""

    gradient: Floats
    census: Floats
    n_rows: int  # complete, with a positive weight
    weight: float
    gram: Floats | None
    #: The design summed over the rows that are within the guard but rejected, and below it the two
    #: rows of `add_stranded`.
    misfits: Floats | None


@dataclass(frozen=True)
class Summarize:
    """Asks each shard for a `Summary`. The Gram matrix is most of the cost, so it is optional."""

    problem: Problem
    estimate: Estimate
    with_gram: bool

    def __call__(self, shard: Shard) -> Summary:
        problem, estimate, terms = self.problem, self.estimate, self.problem.terms
        gradient, misfits = np.zeros(len(terms)), np.zeros((3, len(terms)))
        gram = np.zeros((len(terms), len(terms)) if self.with_gram else 0)
        census, n_rows = estimate.blank_census(), 0
        far = (estimate.distant, estimate.reach * estimate.scale / 2)
        for rows in estimate.weighed(problem, shard, census):
            chunk, weights = rows.chunk, rows.chunk.weights
            n_rows += int(np.count_nonzero(weights > 0))
            terms.add_transposed(chunk, rows.pulls, gradient)
            if self.with_gram:
                terms.add_gram(chunk, rows.curvature, gram)
                add_stranded(chunk.z, chunk.leverage, weights, rows.residuals, *far, misfits[1:])
            if self.with_gram and terms.has_rare(problem.frame):
                rejected = (rows.soft == 0) & (rows.shells < N_INNER)
                terms.add_transposed(chunk, weights * rejected, misfits[0])
        extras = (mirror(gram), misfits) if self.with_gram else (None, None)
        return Summary(gradient, census, n_rows, float(census.sum()), *extras)

    def screen(self, answer: Summary, n_rows: int | None) -> None:
        n_terms, weight, estimate = len(self.problem.terms), answer.weight, self.estimate
        require_finite(answer.gradient, (n_terms,), "gradient")
        require(answer.census.shape == (len(estimate.trust), N_BINS + 1), "its census is misshapen")
        require(answer.census.min() >= 0, "its census has a negative count")
        require(abs(answer.census.sum() - weight) <= 1e-9 * weight, "its census does not add up")
        require_weight(weight, answer.n_rows, n_rows, self.problem.sampler.layout)
        # No row pulls harder than the biweight's peak, which is under a third of its reach.
        if abs(answer.gradient[0]) > weight * estimate.reach * estimate.scale:
            is_rounding = self.problem.is_exact(estimate.theta, estimate.scale / 1e3)
            require(is_rounding, "it pulls harder than its rows can")
        if self.with_gram:
            assert answer.gram is not None
            assert answer.misfits is not None
            require_gram(answer.gram, n_terms)
            require_finite(answer.misfits, (3, n_terms), "count of rejected rows")
            require(answer.gram[0, 0] <= weight * (1 + 1e-9), "its Gram matrix has too many rows")


@dataclass(frozen=True)
class Account:
    """One shard's sums at the final estimate: what standard errors and R² need."""

    tally: Tally
    gradient: Floats
    gram: Floats
    excess: Floats  # what the Gram matrix has beyond Σ ψ′xxᵀ
    meat: Floats  # Σ ψ²xxᵀ
    totals: Floats  # the design summed over all complete rows; the first is their weight
    moments: Floats  # Σ w, Σ wy, Σ wy² and Σ wr², with w = ψ(r) / r


@dataclass(frozen=True)
class Audit:
    """Asks each shard for an `Account`."""

    problem: Problem
    estimate: Estimate
    cutoff: float
    with_mask: bool

    def __call__(self, shard: Shard) -> Account:
        terms, n_terms = self.problem.terms, len(self.problem.terms)
        gradient, totals, moments = np.zeros(n_terms), np.zeros(n_terms), np.zeros(4)
        gram, excess, meat = np.zeros((3, n_terms, n_terms))
        tallier, scale = Tallier(self.with_mask), self.estimate.scale
        is_exact = self.problem.is_exact(self.estimate.theta, scale)
        for rows in self.estimate.weighed(self.problem, shard, self.estimate.blank_census()):
            chunk, residuals, curvature = rows.chunk, rows.residuals, rows.curvature
            y, pulls = chunk.targets[:, 0], rows.pulls
            spreads = rounding_growth(chunk.leverage) * scale if is_exact else scale
            tallier.add(chunk, np.abs(residuals) > self.cutoff * spreads)
            terms.add_transposed(chunk, pulls, gradient)
            terms.add_transposed(chunk, chunk.weights, totals)
            terms.add_gram(chunk, curvature, gram)
            terms.add_gram(chunk, curvature - rows.slope, excess)
            terms.add_gram(chunk, pulls * pulls / np.maximum(chunk.weights, 1e-300), meat)
            moments += rows.soft.sum(), rows.soft @ y, (rows.soft * y) @ y, pulls @ residuals
        gram, excess, meat = map(mirror, (gram, excess, meat))
        return Account(tallier.tally(), gradient, gram, excess, meat, totals, moments)

    def screen(self, answer: Account, n_rows: int | None) -> None:
        n_terms = len(self.problem.terms)
        require_tally(answer.tally, n_rows, self.with_mask)
        require_finite(answer.gradient, (n_terms,), "gradient")
        require_finite(answer.totals, (n_terms,), "totals")
        require_finite(answer.moments, (4,), "moments")
        for matrix in (answer.gram, answer.excess, answer.meat):
            require_gram(matrix, n_terms)
        weight = answer.totals[0]
        require_weight(weight, answer.tally.n_rows, n_rows, self.problem.sampler.layout)
        fitted = max(answer.gram[0, 0], answer.moments[0])
        require(0 <= fitted <= weight * (1 + 1e-9), "it fits more rows than it has")
