"""The passes over all of a shard's rows: one for each refinement, and the closing audit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Floats, Shard, Tally
from quorumfit.models.frame import Chunk
from quorumfit.models.linear.shells import SHELL_EDGES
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
from quorumfit.numerics.biweight import N_BINS, weigh

CENSUS_SHAPE = (len(SHELL_EDGES) + 1, N_BINS + 1)


@dataclass(frozen=True)
class Weighed:
    """A chunk's residuals and what the biweight makes of them, with weights and trust applied."""

    chunk: Chunk
    residuals: Floats
    soft: Floats  # ψ(r) / r
    slope: Floats  # ψ′(r)

    @property
    def curvature(self) -> Floats:
        """ψ′, raised to where a Newton step is sure to descend and the Gram is semidefinite."""
        return np.maximum(self.slope, self.soft / 2)


@dataclass(frozen=True)
class Estimate:
    """Coefficients, and the rule by which rows are weighted around them."""

    theta: Floats
    scale: float
    reach: float
    limit: float  # of the leverage guard
    distant: float  # the squared cell past which a slope's error can make a good row miss
    trust: Floats  # in each shell of leverage

    def weighed(self, problem: Problem, shard: Shard, census: Floats) -> Iterator[Weighed]:
        """Weigh a shard's rows, and add them to the census."""
        edges, trust = SHELL_EDGES * self.limit, self.trust.copy()
        for chunk in problem.frame.chunks(shard):
            residuals = problem.residuals(chunk, self.theta)
            soft, slope = np.empty((2, len(residuals)))
            rule = (self.scale, problem.resolution(self.theta), self.reach, edges, trust)
            weigh(residuals, chunk.leverage, chunk.weights, *rule, soft, slope, census)
            yield Weighed(chunk, residuals, soft, slope)


@dataclass(frozen=True)
class Summary:
    """One shard's sums at an estimate."""

    gradient: Floats
    census: Floats
    n_rows: int  # complete, with a positive weight
    weight: float
    gram: Floats | None
    missed: Floats | None  # the design summed over rows that are within the guard but rejected
    #: For each term, the weight of the rows that are distant in it and miss the fit, less that of
    #: those that do not; and below, the design summed over the distant rows that miss.
    stranded: Floats | None


@dataclass(frozen=True)
class Summarize:
    """Asks each shard for a `Summary`. The Gram matrix is most of the cost, so it is optional."""

    problem: Problem
    estimate: Estimate
    with_gram: bool

    def __call__(self, shard: Shard) -> Summary:
        terms, n_terms = self.problem.terms, len(self.problem.terms)
        gradient, missed, census = np.zeros(n_terms), np.zeros(n_terms), np.zeros(CENSUS_SHAPE)
        stranded = np.zeros((2, n_terms))
        gram = np.zeros((n_terms, n_terms) if self.with_gram else 0)
        has_rare_terms = len(terms.starts) > 0 or self.problem.frame.tied.any()
        n_rows = 0
        for rows in self.estimate.weighed(self.problem, shard, census):
            chunk = rows.chunk
            n_rows += int(np.count_nonzero(chunk.weights > 0))
            terms.add_transposed(chunk, rows.soft * rows.residuals, gradient)
            if self.with_gram:
                terms.add_gram(chunk, rows.curvature, gram)
                self._add_stranded(rows, stranded)
            if self.with_gram and has_rare_terms:
                rejected = (rows.soft == 0) & (chunk.leverage <= self.estimate.limit)
                terms.add_transposed(chunk, chunk.weights * rejected, missed)
        extras = (mirror(gram), missed, stranded) if self.with_gram else (None, None, None)
        return Summary(gradient, census, n_rows, float(census.sum()), *extras)

    def _add_stranded(self, rows: Weighed, stranded: Floats) -> None:
        chunk, estimate = rows.chunk, self.estimate
        far = np.flatnonzero(chunk.leverage > estimate.distant)
        z, weights = chunk.z[far], chunk.weights[far]
        misses = np.abs(rows.residuals[far]) > estimate.reach * estimate.scale / 2
        is_distant = z * z > estimate.distant
        stranded[0, : z.shape[1]] += np.where(misses, weights, -weights) @ is_distant
        stranded[1, : z.shape[1]] += (weights * misses * is_distant.any(axis=1)) @ z

    def screen(self, answer: Summary, n_rows: int | None) -> None:
        n_terms, weight = len(self.problem.terms), answer.weight
        require_finite(answer.gradient, (n_terms,), "gradient")
        require(answer.census.shape == CENSUS_SHAPE, "its census has the wrong shape")
        require(answer.census.min() >= 0, "its census has a negative count")
        require(abs(answer.census.sum() - weight) <= 1e-9 * weight, "its census does not add up")
        require_weight(weight, answer.n_rows, n_rows, self.problem.sampler.layout)
        estimate = self.estimate
        if not self.problem.is_exact(estimate.theta, estimate.scale / 1e3):
            # No row pulls harder than the biweight's peak, which is under a third of its reach.
            most = weight * estimate.reach * estimate.scale
            require(abs(answer.gradient[0]) <= most, "it pulls harder than its rows can")
        if self.with_gram:
            assert answer.gram is not None
            require_gram(answer.gram, n_terms)
            counts = np.vstack([np.asarray(answer.missed), np.asarray(answer.stranded)])
            require_finite(counts, (3, n_terms), "count of rejected rows")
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
        for rows in self.estimate.weighed(self.problem, shard, np.zeros(CENSUS_SHAPE)):
            chunk, residuals, curvature = rows.chunk, rows.residuals, rows.curvature
            y, pulls = chunk.targets[:, 0], rows.soft * residuals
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
