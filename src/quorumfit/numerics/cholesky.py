"""Cholesky factors of semidefinite matrices, in which the first of several aliases is kept."""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH, LARGEST

#: A column is an alias when the earlier ones leave no more than this share of its squared length.
ALIAS_TOLERANCE = 1e-12


@kernel(fastmath=FAST_MATH, error_model="numpy")
def factor(
    gram: Floats, ridge: Floats, floor: Floats, order: NDArray[np.intp], root: Floats
) -> int:
    """Factor (gram + diag(ridge))[order][:, order] as rootᵀ root, and return its rank.

    Only the lower triangle of `gram` is read. The row of an alias, or of a column whose pivot is
    below its `floor`, is zero. Zeros are skipped, so levels cost little when they come first.
    """
    size = len(order)
    for a in range(size):
        for b in range(a, size):
            root[a, b] = gram[max(order[a], order[b]), min(order[a], order[b])]
        root[a, a] += ridge[order[a]]
    rank = 0
    for a in range(size):
        row, term = root[a, a:], order[a]
        usable = row[0] > ALIAS_TOLERANCE * gram[term, term] + floor[term] + LARGEST**-2
        scale = 1 / np.sqrt(row[0]) if usable else 0.0
        rank += usable
        for b in range(len(row)):
            row[b] *= scale
        for b in range(1, len(row)):
            if row[b] != 0:
                share, source, target = row[b], row[b:], root[a + b, a + b :]
                for c in range(len(source)):
                    target[c] -= share * source[c]
    return rank


@kernel(fastmath=FAST_MATH, error_model="numpy")
def solve(root: Floats, order: NDArray[np.intp], right: Floats, answer: Floats) -> None:
    """Solve with `factor`'s root. Aliases, and terms outside `order`, come out as zero."""
    size = len(order)
    work = np.empty(size)
    for a in range(size):
        work[a] = right[order[a]]
    for a in range(size):
        row, rest = root[a, a + 1 :], work[a + 1 :]
        value = work[a] / root[a, a] if root[a, a] > 0 else 0.0
        work[a] = value
        for b in range(len(row)):
            rest[b] -= value * row[b]
    for a in range(len(answer)):
        answer[a] = 0.0
    for a in range(size - 1, -1, -1):
        row, rest = root[a, a + 1 :], work[a + 1 :]
        value = work[a]
        for b in range(len(row)):
            value -= row[b] * rest[b]
        work[a] = value / root[a, a] if root[a, a] > 0 else 0.0
        answer[order[a]] = work[a]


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
