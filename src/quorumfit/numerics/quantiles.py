"""Order statistics that treat a column and its negative alike."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from quorumfit.contracts import Floats, Ints

#: The median absolute deviation of a standard normal.
NORMAL_MAD = 0.6744897501960817


def sketch(ordered: Floats, count: int) -> Floats:
    """Stand in for sorted rows by `count` of them, each the middle of an equal share."""
    n_rows = len(ordered)
    if n_rows <= count:
        return ordered
    return ordered[_middles(n_rows, count)]


def pooled_sketches(sketches: Sequence[Floats], weights: Floats) -> tuple[Floats, Floats]:
    """Return the rows of several sketches, and each row's share of its sketch's weight."""
    counts = np.array([len(one) for one in sketches])
    return np.concatenate(sketches), np.repeat(weights / np.maximum(counts, 1), counts)


@lru_cache(maxsize=256)
def _middles(n_rows: int, count: int) -> Ints:
    lower = ((np.arange(count // 2) + 0.5) * n_rows / count).astype(np.intp)
    return np.concatenate([lower, n_rows - 1 - lower[::-1]])


def weighted_median(values: Floats, weights: Floats) -> Floats:
    """Return the median along the first axis; at an exact split, the middle of the gap."""
    if len(weights) == 1:
        return values[0].copy()
    if not np.count_nonzero(weights != weights[0]):
        return middle(np.sort(values, axis=0))
    order = values.argsort(axis=0)
    below, half = weights[order].cumsum(axis=0), weights.sum() / 2
    others = np.indices(values.shape[1:], sparse=True)
    lower, upper = (
        values[order[(below < half * slack).sum(axis=0), *others], *others]
        for slack in (1 - 1e-12, 1 + 1e-12)
    )
    return lower / 2 + upper / 2


def median(values: Floats) -> float:
    """Return the median of a few values, in a tenth of the time of NumPy's."""
    return float(middle(np.sort(values)))


def middle(ordered: Floats) -> Floats:
    """Return the median of values that are sorted along the first axis."""
    return ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2
