"""Cholesky factors of semidefinite matrices, in which the first of several aliases is kept.

Inner loops have unsigned indices, which need no test for wrapping, and no slices, whose reference
counts would cost more than a short row's arithmetic.
"""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH, LARGEST

#: A column is an alias when the earlier ones leave no more than this share of its squared length.
ALIAS_TOLERANCE = 1e-12


@kernel(fastmath=FAST_MATH)
def factor(
    gram: Floats, ridge: Floats, floor: Floats, order: NDArray[np.intp], root: Floats
) -> int:
    """Factor (gram + diag(ridge))[order][:, order] as rootᵀ root, and return its rank.

    Only the lower triangle of `gram` is read. The row of an alias, or of a column whose pivot is
    below its `floor`, is zero. Zeros are skipped, so levels cost little when they come first.
    """
    size, rank = np.uintp(len(order)), 0
    for a in range(len(order)):
        for b in range(np.uintp(a), size):
            root[a, b] = gram[np.uintp(max(order[a], order[b])), np.uintp(min(order[a], order[b]))]
        root[a, a] += ridge[order[a]]
    for a in range(len(order)):
        term = order[a]
        usable = root[a, a] > ALIAS_TOLERANCE * gram[term, term] + floor[term] + LARGEST**-2
        scale = 1 / np.sqrt(root[a, a]) if usable else 0.0
        rank += usable
        for b in range(np.uintp(a), size):
            root[a, b] *= scale
        for b in range(np.uintp(a + 1), size):
            share = root[a, b]
            if share != 0:
                for c in range(np.uintp(b), size):
                    root[b, c] -= share * root[a, c]
    return rank


@kernel(fastmath=FAST_MATH)
def solve(root: Floats, order: NDArray[np.intp], right: Floats, answer: Floats) -> None:
    """Solve with `factor`'s root. Aliases, and terms outside `order`, come out as zero."""
    size, work = np.uintp(len(order)), np.empty(len(order))
    for a in range(len(order)):
        work[a] = right[order[a]]
    for a in range(len(order)):
        work[a] = value = work[a] / root[a, a] if root[a, a] > 0 else 0.0
        for b in range(np.uintp(a + 1), size):
            work[b] -= value * root[a, b]
    for term in range(len(answer)):
        answer[term] = 0.0
    for a in range(len(order) - 1, -1, -1):
        value = work[a]
        for b in range(np.uintp(a + 1), size):
            value -= root[a, b] * work[b]
        work[a] = answer[order[a]] = value / root[a, a] if root[a, a] > 0 else 0.0


@kernel()
def solve_each(
    grams: Floats,
    ridge: Floats,
    rounding: Floats,
    order: NDArray[np.intp],
    rights: Floats,
    answers: Floats,
    ranks: Floats,
) -> None:
    """Factor and solve a stack of systems. `rounding` is the floor of each, per row behind it."""
    root, floor = np.zeros((len(order), len(order))), np.empty(len(rounding))
    for at in range(len(grams)):
        for term in range(len(floor)):
            floor[term] = (grams[at, 0, 0] + ridge[0]) * rounding[term]
        ranks[at] = factor(grams[at], ridge, floor, order, root)
        solve(root, order, rights[at], answers[at])
