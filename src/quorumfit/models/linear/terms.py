"""The terms of a linear model, and the linear algebra that knows their structure."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dtrtri

from quorumfit.contracts import Flags, Floats, Layout
from quorumfit.models.frame import Chunk, Frame
from quorumfit.numerics import cholesky, design

Positions = NDArray[np.intp]


@dataclass(frozen=True)
class Terms:
    """The intercept, the numbers, then every level of each category, in a frame's units.

    A category's first level is its baseline: it has a term, which stays at zero.
    """

    levels: tuple[slice, ...]  # each category's terms
    starts: Positions  # each category's first term
    natural: Positions  # the free terms in the user's order, which decides between aliases
    sparse: Positions  # the same, with the many levels first, which is faster to factor
    baselines: Positions
    middle: Floats  # the row of a chunk from which leverage is measured
    ridge: Floats  # the penalty on each term
    rounding: Floats  # the squared rounding error of a cell of each term

    @classmethod
    def of(cls, layout: Layout, frame: Frame, alpha: float, seen: Flags | None = None) -> "Terms":
        """Lay out the terms. A level that is not `seen` cannot be a baseline."""
        edges = [*accumulate([1 + layout.n_numbers, *layout.n_levels])]
        levels = tuple(slice(start, end) for start, end in pairwise(edges))
        # Without an intercept, the first category keeps all its levels and stands in for it.
        baselines = [
            span.start + (0 if seen is None else int(seen[span].argmax()))
            for span in levels[0 if frame.centered else 1 :]
        ]
        free = [[t for t in range(span.start, span.stop) if t not in baselines] for span in levels]
        numbers = range(0 if frame.centered else 1, edges[0])
        ridge, rounding = np.full(edges[-1], float(alpha)), np.zeros(edges[-1])
        ridge[0] = 0
        ridge[1 : edges[0]] = alpha / frame.scale.clip(1e-100, 1e100) ** 2
        rounding[1 : edges[0]] = (layout.precision * frame.center / frame.scale) ** 2
        return cls(
            levels=levels,
            starts=np.array(edges[:-1], np.intp),
            natural=np.array([*chain(numbers, *free)], np.intp),
            sparse=np.array([*chain(*sorted(free, key=len, reverse=True), numbers)], np.intp),
            baselines=np.array(baselines, np.intp),
            middle=np.append(1, (frame.center - frame.origin) / frame.scale),
            ridge=ridge,
            rounding=rounding,
        )

    def __len__(self) -> int:
        return len(self.ridge)

    @cached_property
    def has_ridge(self) -> bool:
        return bool(np.count_nonzero(self.ridge))

    def has_rare(self, frame: Frame) -> bool:
        """Say whether there are levels or dummies, whose rows can all be set aside together."""
        return bool(self.levels or np.count_nonzero(frame.tied))

    def multiply(self, chunk: Chunk, theta: Floats) -> Floats:
        """Return design @ theta."""
        out = np.empty(len(chunk.z))
        design.multiply(chunk.z, chunk.codes, self.starts, theta.copy(), out)
        return out

    def multiply_many(self, chunk: Chunk, thetas: Floats) -> Floats:
        """Like `multiply`, for each row of `thetas`."""
        products = thetas[:, : chunk.z.shape[1]] @ chunk.z.T
        for start, codes in zip(self.starts, chunk.codes.T, strict=True):
            products += thetas[:, start + codes]
        return products

    def add_transposed(self, chunk: Chunk, values: Floats, out: Floats) -> None:
        """Add designᵀ @ values to out."""
        design.add_transposed(chunk.z, chunk.codes, self.starts, values, out)

    def add_transposed_many(self, chunk: Chunk, values: Floats, out: Floats) -> None:
        """Like `add_transposed`, for each row of `values` and of `out`."""
        width = chunk.z.shape[1]
        out[:, :width] += values @ chunk.z
        for span, codes in zip(self.levels, chunk.codes.T, strict=True):
            out[:, span] += [np.bincount(codes, one, span.stop - span.start) for one in values]

    def add_gram(self, chunk: Chunk, weights: Floats, gram: Floats) -> None:
        """Add the rows of positive weight to gram's lower triangle; `mirror` completes it."""
        design.add_gram(chunk.z, chunk.codes, self.starts, weights, gram)

    def factor(self, gram: Floats, penalty: float = 0.0, natural: bool = False) -> "Factor":
        """Factor a Gram matrix plus `penalty` times the ridge."""
        order = self.natural if natural else self.sparse
        root = np.zeros((len(order), len(order)))
        gram = gram if gram.flags.carray else gram.copy()  # Or Numba would compile again.
        rank = cholesky.factor(gram, penalty * self.ridge, gram[0, 0] * self.rounding, order, root)
        return Factor(root, order, rank, len(self))

    def freedom(self, gram: Floats, penalty: float) -> float:
        """Return how many parameters a fit really has: the trace of its hat matrix."""
        factor = self.factor(gram, penalty)
        if not self.has_ridge:
            return factor.rank
        return float(factor.rank - penalty * self.ridge @ np.square(factor.whitener()).sum(axis=1))

    def identify(self, theta: Floats, gram: Floats) -> tuple[Floats, "Factor", Flags, Flags]:
        """Restate theta with baselines and aliases at zero, which changes no fitted value.

        Also return the Gram matrix's factor, and which terms are free and which estimable.
        """
        factor = self.factor(gram, 1.0, natural=True)
        theta = self.without_baselines(theta)
        theta -= theta[factor.aliases] @ factor.blind_directions(gram)
        free = np.zeros(len(self), dtype=bool)
        free[self.natural] = True
        estimable = free.copy()
        estimable[factor.aliases] = False
        return theta, factor, free, estimable

    def without_baselines(self, theta: Floats) -> Floats:
        """Return the same predictions with each baseline's term moved into the free ones."""
        theta = theta.copy()
        n_whole = len(self.levels) - len(self.baselines)
        constant = self.levels[0] if n_whole else slice(1)
        for span, baseline in zip(self.levels[n_whole:], self.baselines, strict=True):
            shift = theta[baseline]
            theta[span] -= shift
            theta[constant] += shift
        return theta


class Factor(NamedTuple):
    """A factored Gram matrix. It treats aliased terms as absent."""

    root: Floats
    order: Positions
    rank: int
    n_terms: int

    @property
    def aliases(self) -> Positions:
        return self.order[:0] if self.rank == len(self.order) else self.order[~self._kept]

    @property
    def _kept(self) -> Flags:
        return self.root.diagonal() > 0

    def solve(self, right: Floats) -> Floats:
        answer = np.empty(self.n_terms)
        cholesky.solve(self.root, self.order, right.copy(), answer)
        return answer

    def whitener(self) -> Floats:
        """Return the W, of shape (n_terms, rank), for which W Wᵀ is the inverse."""
        kept, whitener = self._kept, np.zeros((self.n_terms, self.rank))
        if self.rank:
            root = self.root if self.rank == len(kept) else self.root[kept][:, kept]
            whitener[self.order[kept]] = dtrtri(root.T, lower=True)[0].T
        return whitener

    def inverse(self) -> Floats:
        whitener = self.whitener()
        return whitener @ whitener.T

    def blind_directions(self, gram: Floats) -> Floats:
        """Return, for each alias, the change of theta that the Gram matrix's rows cannot see."""
        directions = np.empty((len(self.order) - self.rank, self.n_terms))
        if len(directions) == 0:
            return directions
        for direction, alias in zip(directions, self.aliases, strict=True):
            direction[:] = -self.solve(gram[alias])
            direction[alias] = 1
        # Rounding leaves traces of terms that take no part in an alias.
        parts = np.abs(directions) * np.sqrt(gram.diagonal())
        directions[parts < 1e-9 * parts.max(axis=1, keepdims=True, initial=0)] = 0
        return directions


def mirror(lower: Floats) -> Floats:
    """Complete a symmetric matrix from its lower triangle, with zeros above."""
    full = lower + lower.T
    full.flat[:: len(full) + 1] = lower.diagonal()
    return full


def weighted_sum(weights: Floats, grams: Floats) -> Floats:
    return (weights @ grams.reshape(len(grams), -1)).reshape(grams.shape[1:])


def stretch(grams: Floats, vectors: Floats) -> Floats:
    """Multiply each vector by its own matrix."""
    return (grams @ vectors[:, :, None])[:, :, 0]
