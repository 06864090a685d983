"""The design matrix of a linear model, and the linear algebra that knows its structure."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dtrtrs

from quorumfit.contracts import Derivation, Flags, Floats, Layout
from quorumfit.models.frame import Chunk, Frame
from quorumfit.numerics import cholesky, products

Positions = NDArray[np.intp]


@dataclass(frozen=True)
class Design:
    """The terms: the intercept, the numbers, then every level of each category.

    Dummies are never formed. A category's first level is its baseline, whose term stays at zero.
    """

    levels: tuple[slice, ...]  # each category's terms
    starts: Positions  # each category's first term
    natural: Positions  # the free terms in the user's order, which decides between aliases
    sparse: Positions  # the same, with the many levels first, which is faster to factor
    baselines: Positions
    middle: Floats  # a chunk's row at the centre of the numbers
    rounding: Floats  # the squared rounding error of a cell of each term
    indicators: Positions  # the levels, and the numbers that are tied like a dummy
    derivation: Derivation

    @classmethod
    def of(cls, layout: Layout, frame: Frame, seen: Flags | None = None) -> "Design":
        """Lay out the terms. A level that is not `seen` cannot be a baseline."""
        edges = [*accumulate([1 + layout.n_numbers, *layout.n_levels])]
        levels = tuple(slice(start, end) for start, end in pairwise(edges))
        # Without an intercept, the first category keeps all its levels and stands in for it.
        baselines = [
            span.start + (0 if seen is None else int(seen[span].argmax()))
            for span in levels[0 if frame.centered else 1 :]
        ]
        free = [[t for t in range(span.start, span.stop) if t not in baselines] for span in levels]
        numbers = range(0 if frame.centered else 1, edges[0] - layout.derivation.n_unfitted)
        rounding = np.zeros(edges[-1])
        rounding[1 : edges[0]] = (layout.precision * frame.center / frame.scale) ** 2
        # The zeros of a spline, or of a slope within one level, do not make it a dummy.
        tied = frame.tied.copy()
        tied[[at for at, own in layout.derivation.sources if own]] = False
        tied[layout.n_numbers - layout.derivation.n_unfitted :] = False
        return cls(
            levels=levels,
            starts=np.array(edges[:-1], np.intp),
            natural=np.array([*chain(numbers, *free)], np.intp),
            sparse=np.array([*chain(*sorted(free, key=len, reverse=True), numbers)], np.intp),
            baselines=np.array(baselines, np.intp),
            middle=np.append(1, (frame.center - frame.origin) / frame.scale),
            rounding=rounding,
            indicators=np.append(1 + np.flatnonzero(tied), np.arange(edges[0], edges[-1])),
            derivation=layout.derivation,
        )

    def __len__(self) -> int:
        return len(self.rounding)

    @property
    def width(self) -> int:
        """The number of terms that are not levels."""
        return len(self.middle)

    @cached_property
    def sources(self) -> Floats:
        """Of shape (width, width): 1 where a formula made the column's number from the row's."""
        sources = np.zeros((self.width, self.width))
        for number, own in self.derivation.sources:
            sources[1 + np.array(own, np.intp), 1 + number] = 1
        return sources

    def matvec(self, chunk: Chunk, thetas: Floats) -> Floats:
        """Return design @ theta for each row of `thetas`."""
        if len(thetas) == 1:
            values = np.empty((1, len(chunk.z)))
            products.multiply(chunk.z, chunk.codes, self.starts, thetas[0].copy(), values[0])
            return values
        values = thetas[:, : self.width] @ chunk.z.T
        for start, codes in zip(self.starts, chunk.codes.T, strict=True):
            values += thetas[:, start + codes]
        return values

    def rmatvec(self, chunk: Chunk, values: Floats) -> Floats:
        """Return designᵀ @ values."""
        sums = np.zeros(len(self))
        products.add_transposed(chunk.z, chunk.codes, self.starts, values, sums)
        return sums

    def add_gram(self, chunk: Chunk, weights: Floats, lower: Floats) -> None:
        """Add designᵀ diag(weights) design to a lower triangle, which `mirror` completes."""
        products.add_gram(chunk.z, chunk.codes, self.starts, weights, 1.0, lower)
        if weights.min(initial=0) < 0:
            products.add_gram(chunk.z, chunk.codes, self.starts, weights, -1.0, lower)

    def gram(self, chunk: Chunk, weights: Floats) -> Floats:
        lower = np.zeros((len(self), len(self)))
        self.add_gram(chunk, weights, lower)
        return mirror(lower)

    def factor(self, gram: Floats, order: Positions | None = None) -> "Factor":
        """Factor a Gram matrix of the free terms, or of those in `order`."""
        return Factor.of(gram, self.sparse if order is None else order, self.rounding)

    def freedom(self, gram: Floats, ridge: Floats) -> float:
        penalty = np.diag(ridge) if ridge.any() else 0.0
        return self.factor(gram + penalty).freedom(penalty)

    def rebased(self, basis: Floats) -> "Design":
        """Return the design whose numbers are those of this one times `basis`."""
        rounding = self.rounding.copy()
        rounding[: self.width] = self.rounding[: self.width] @ basis**2
        return replace(self, rounding=rounding)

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

    @classmethod
    def of(cls, gram: Floats, order: Positions, rounding: Floats) -> "Factor":
        """Factor the terms in `order`. One that varies by no more than its rounding is an alias."""
        root = np.zeros((len(order), len(order)))
        gram = gram if gram.flags.carray else gram.copy()  # Or Numba would compile again.
        rank = cholesky.factor(gram, np.zeros(len(gram)), gram[0, 0] * rounding, order, root)
        return cls(root, order, rank, len(gram))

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

    def solve_each(self, rows: Floats) -> Floats:
        return np.array([self.solve(row) for row in rows])

    def freedom(self, penalty: Floats | float) -> float:
        """Return how many parameters a fit with this penalty has: the trace of its hat matrix."""
        if np.ndim(penalty) == 0:
            return self.rank
        return float(self.rank - np.vdot(penalty, self.inverse()))

    def whitener(self, last: int | None = None, whole: bool = False) -> Floats:
        """Return the W, of shape (n_terms, rank), for which W Wᵀ is the inverse.

        With `last`, return only the columns of the last terms in the order. Their rows for the
        earlier terms are left at zero, which is much faster, unless the `whole` is asked for.
        """
        kept = np.flatnonzero(self._kept)
        wanted = kept if last is None else kept[kept >= len(self.order) - last]
        rows, whitener = kept if whole else wanted, np.zeros((self.n_terms, len(wanted)))
        if len(wanted):
            root = self.root if len(rows) == len(self.root) else self.root[np.ix_(rows, rows)]
            units = np.eye(len(rows), len(wanted), len(wanted) - len(rows))
            whitener[self.order[rows]] = dtrtrs(root.T, units, lower=True, trans=1)[0]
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
