"""Kernels over rows that each belong to one of a few groups, in any order."""

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.numerics.compiling import kernel


@kernel()
def sum_by_group(values: Floats, weights: Floats, groups: Ints, n_groups: int) -> Floats:
    """Return the weighted sums of each row of `values`, with a column for each group."""
    sums = np.zeros((len(values), n_groups))
    for i in range(len(groups)):
        for at in range(len(values)):
            sums[at, groups[i]] += weights[i] * values[at, i]
    return sums


@kernel()
def evenly_by_group(groups: Ints, wanted: Ints) -> Ints:
    """Pick as many of each group's rows as are `wanted`, evenly spread. Count those down."""
    sizes, credits = np.zeros(len(wanted), np.intp), np.zeros(len(wanted), np.intp)
    for group in groups:
        sizes[group] += 1
    picks, count = np.empty(len(groups), np.intp), 0
    for i in range(len(groups)):
        group = groups[i]
        credits[group] += wanted[group]
        if credits[group] >= sizes[group]:
            credits[group] -= sizes[group]
            picks[count], count = i, count + 1
    for group in range(len(wanted)):
        wanted[group] = max(wanted[group] - sizes[group], 0)
    return picks[:count]
