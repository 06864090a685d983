"""Keeps the fits of an endless stream of batches in bounded memory.

No batch is judged for good when it arrives, since the first ones may be the bad ones. Fits are
kept apart, in a few groups of similar ones, and the groups are judged afresh after every batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol

import numpy as np
from scipy.spatial.distance import pdist, squareform

from quorumfit.contracts import Fit, Flags, Floats

MAX_GROUPS = 24


class Pooling(Protocol[Fit]):
    """What a model must know in order to learn from a stream."""

    def pool(self, fits: Sequence[Fit]) -> Fit:
        """Return the fit to the inliers of all these fits together."""

    def judge(self, fits: Sequence[Fit], n_rows: Floats) -> tuple[Flags, Floats]:
        """Return which fits agree with the majority of the rows, and a point for each.

        Points that lie close together mean fits that are alike.
        """


@dataclass(frozen=True)
class Group(Generic[Fit]):
    """The pooled fit of some batches."""

    name: int  # the number of one of its batches
    fit: Fit
    n_rows: int


@dataclass(frozen=True)
class Stream(Generic[Fit]):
    """At most `MAX_GROUPS` groups, and the verdict on each. Adding to it makes a new one."""

    groups: tuple[Group[Fit], ...] = ()
    kept: tuple[bool, ...] = ()
    merged: tuple[int, int] | None = None  # the latest addition folded the second into the first

    def add(self, group: Group[Fit], pooling: Pooling[Fit]) -> "Stream[Fit]":
        groups = [*self.groups, group]
        n_rows = np.array([one.n_rows for one in groups], dtype=np.float64)
        flags, points = pooling.judge([one.fit for one in groups], n_rows)
        kept, merged = flags.tolist(), None
        if len(groups) > MAX_GROUPS:
            a, b = _cheapest_pair(points, n_rows, flags)
            fit = pooling.pool([groups[a].fit, groups[b].fit])
            merged = (groups[a].name, groups[b].name)
            groups[a] = replace(groups[a], fit=fit, n_rows=groups[a].n_rows + groups[b].n_rows)
            del groups[b], kept[b]
        return Stream(tuple(groups), tuple(kept), merged)

    def fit(self, pooling: Pooling[Fit]) -> Fit:
        """Return the fit of the groups that agree."""
        fits = [group.fit for group, kept in zip(self.groups, self.kept, strict=True) if kept]
        return fits[0] if len(fits) == 1 else pooling.pool(fits)


def _cheapest_pair(points: Floats, n_rows: Floats, kept: Flags) -> tuple[int, int]:
    """Return the two groups with the same verdict whose merger loses least (Ward's criterion)."""
    squares = squareform(pdist(points.clip(-1e50, 1e50), "sqeuclidean"))
    costs = (squares + 1e-300) / np.add.outer(1 / n_rows, 1 / n_rows)
    costs[np.not_equal.outer(kept, kept) | np.tri(len(kept), dtype=bool)] = np.inf
    a, b = np.unravel_index(costs.argmin(), costs.shape)
    return int(a), int(b)
