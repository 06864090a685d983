"""Which rows lie far out in their features. They count only once their targets vouch for them.

A far row belongs to one *group*: that of its wildest cell, else that of a cluster, else that of
the rows whose Mahalanobis distance is too large.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import rq
from scipy.special import chdtri

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.design import Design
from quorumfit.models.frame import Chunk
from quorumfit.models.robust.clusters import HALFWAY, has_valley, valley_counts
from quorumfit.models.robust.cut import DISTANCES, N_BINS, cut, histogram, quantile, within
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.far_cells import (
    IN_A_TAIL,
    far_and_tail_rows,
    find_distant,
    find_far_cells,
    outward_parts,
)
from quorumfit.numerics.products import lengths

#: No normal cell lies this many scales out.
TAIL = 5.0
#: With few rows, only a cell this many scales out is taken for an error.
_ABSURD = 100.0
#: No level excuses a row that lies this many times as far out as a limit.
MOST_EXCESS = 10.0


class FarRows(NamedTuple):
    """The rows of a chunk that lie past a limit."""

    rows: Ints
    groups: Ints
    excess: Floats  # over the limit, as a ratio
    outward: Floats  # (n_rows, 1 + n_numbers): the part of each row that makes it far
    tail_rows: Ints  # within the limits, but with a cell in a long tail
    tail_outward: Floats
    mean: Floats  # of the near rows

    def take(self, chosen: Ints) -> "FarRows":
        own = self.rows[chosen], self.groups[chosen], self.excess[chosen], self.outward[chosen]
        return FarRows(*own, self.tail_rows, self.tail_outward, self.mean)


class _Geometry(NamedTuple):
    """`Limits` in the form that the kernels take: with a place for a chunk's leading ones."""

    cells: Floats
    tails: Floats
    mean: Floats
    spans: Floats  # one for each column that the distance measures
    maps: Floats  # a triangle, whose rows centre and whiten
    stretch: float  # no offset is whitened to more than this many times its length


@dataclass(frozen=True)
class Limits:
    """How far out a row may lie. The groups are numbered: cells, clusters, then the distance."""

    cells: Floats  # from each column's centre
    tail: float  # a cell beyond this counts only until its target contradicts it
    axes: Floats  # (n_clusters, n_terms)
    directions: Floats  # (n_clusters, 1 + n_numbers), from the other rows to each cluster
    mean: Floats  # (1 + n_numbers,)
    whitener: Floats  # (1 + n_numbers, rank)
    distance: float
    exempt: Floats  # an axis of the levels whose rows all lie far out, and are none the worse
    is_normal: bool = False  # the features of the near rows

    @classmethod
    def none(cls, design: Design) -> "Limits":
        """Return limits that every row passes."""
        width, n_terms = design.width, len(design)
        return cls(
            cells=np.full(width - 1, np.inf),
            tail=np.inf,
            axes=np.empty((0, n_terms)),
            directions=np.empty((0, width)),
            mean=design.middle,
            whitener=np.empty((width, 0)),
            distance=np.inf,
            exempt=np.zeros(n_terms),
        )

    @property
    def n_groups(self) -> int:
        return len(self.cells) + len(self.axes) + 1

    def distances(self, z: Floats) -> Floats:
        """Return Mahalanobis distances, as multiples of a typical one."""
        return lengths(z, np.arange(len(z)), self._geometry.maps)

    def far_rows(self, design: Design, chunk: Chunk) -> FarRows:
        """Judge the user's own columns. What a formula makes of a far cell lies far out too."""
        far = self._far_rows(design, chunk.centred(design.derivation.hidden, design.middle))
        if not design.derivation.sources:
            return far
        for rows, outward in ((far.rows, far.outward), (far.tail_rows, far.tail_outward)):
            if len(rows):
                is_moved = (outward != 0) @ design.sources > 0
                np.copyto(outward, chunk.z.take(rows, axis=0) - self.mean, where=is_moved)
        return far

    def _far_rows(self, design: Design, chunk: Chunk) -> FarRows:
        z, n_cells, own = chunk.z, len(self.cells), self._geometry
        groups, excess = np.empty(len(z), np.intp), np.empty(len(z))
        find_far_cells(z, chunk.leverage, design.middle, own.cells, self.tail, groups, excess)
        if self.distance < np.inf:
            off_center = math.hypot(*own.maps @ design.middle)
            safe = max((self.distance - off_center) / own.stretch, 0) ** 2
            mix = np.full((1, len(own.maps)), self.distance**-2)
            find_distant(z, chunk.leverage, safe, own.maps, mix, self.n_groups - 1, groups, excess)
        along = design.matvec(chunk, self.axes) if len(self.axes) else ()
        for group, position in enumerate(along, start=n_cells):
            rows = np.flatnonzero((position > HALFWAY) & (groups < 0) & (chunk.leverage >= 0))
            groups[rows], excess[rows] = group, position[rows] / HALFWAY
        is_exempt = None
        if np.count_nonzero(self.exempt):
            is_exempt = design.matvec(chunk, self.exempt[None])[0] > HALFWAY
            is_exempt &= excess < MOST_EXCESS
            groups[is_exempt & (groups >= 0)] = IN_A_TAIL
        rows, tail_rows = far_and_tail_rows(groups)
        outward, tail_outward = (
            outward_parts(
                z, chosen, groups, design.middle, own.cells, own.tails, own.mean, own.spans
            )
            for chosen in (rows, tail_rows)
        )
        groups, excess = groups[rows], excess[rows]
        for group, direction in enumerate(self.directions, start=n_cells):
            outward[groups == group] = np.outer(HALFWAY * excess[groups == group], direction)
        if is_exempt is not None:
            tail_outward[is_exempt[tail_rows]] = 0
        return FarRows(rows, groups, excess, outward, tail_rows, tail_outward, self.mean)

    @cached_property
    def _geometry(self) -> _Geometry:
        centred = self.whitener.copy()
        centred[0] -= self.mean @ self.whitener
        # Any rotation of the whitener gives the same distances, and this one is half zeros.
        triangle = rq(centred, mode="r", check_finite=False) if centred.size else centred
        return _Geometry(
            cells=np.append(np.inf, self.cells),
            tails=np.full(len(self.mean), self.tail),
            mean=self.mean.copy(),
            spans=np.where(self.whitener.any(axis=1), 1.0, 0.0),
            maps=triangle.T.copy(),
            stretch=float(np.linalg.norm(self.whitener, 2)) if self.distance < np.inf else np.inf,
        )

    def admitting(self, groups: Flags) -> "Limits":
        """Return the limits without those of some groups."""
        cells, stay = groups[: len(self.cells)], ~groups[len(self.cells) : -1]
        return replace(
            self,
            cells=np.where(cells, np.inf, self.cells),
            axes=self.axes[stay],
            directions=self.directions[stay],
            distance=np.inf if groups[-1] else self.distance,
        )

    def without_clusters(self) -> "Limits":
        return replace(self, axes=self.axes[:0], directions=self.directions[:0])

    def for_few_rows(self) -> "Limits":
        """Few rows cannot vouch for far ones, so only absurd cells are set aside."""
        return replace(
            self.without_clusters(), cells=self.cells.clip(_ABSURD), tail=np.inf, distance=np.inf
        )

    def outskirts(self, design: Design, sample: Chunk, far: FarRows) -> "Outskirts":
        has_distance = np.ones(len(sample.z), dtype=bool)
        has_distance[far.rows] = far.groups == self.n_groups - 1
        along = design.matvec(sample, self.axes) if len(self.axes) else np.empty((0, 0))
        distances = histogram(self.distances(sample.z)[has_distance])
        return Outskirts(
            distances,
            np.array([valley_counts(one) for one in along], float).reshape(-1, 2),
            len(sample.z),
        )

    def confirmed(
        self, seen: list["Outskirts"], weights: Floats, max_outliers: float
    ) -> tuple["Limits", float]:
        """Keep the clusters, and the limit of the distance, at which all samples show a gap.

        Also return how many rows lie past those gaps.
        """
        counts = weights @ [one.distances for one in seen]
        between, members = np.tensordot(weights, [one.valleys for one in seen], 1).T
        limit, has_collapsed = cut(counts, DISTANCES, 1 - max_outliers)
        n_rows = weights @ [one.n_rows for one in seen]
        are_real = has_valley(between, members, n_rows) & (members < max_outliers * n_rows)
        # If most rows were taken for a cluster, the distances are those within the true one.
        has_collapsed &= not (2 * members > n_rows).any()
        no_gaps = np.concatenate([np.zeros(len(self.cells), bool), ~are_real, [not has_collapsed]])
        is_normal = _are_normal(counts * within(limit), self.whitener.shape[1])
        limits = replace(
            self, distance=limit if self.distance < np.inf else np.inf, is_normal=is_normal
        )
        n_far = members @ are_real + has_collapsed * counts @ (1 - within(limit))
        return limits.admitting(no_gaps), n_far


@dataclass(frozen=True)
class Outskirts:
    """What one shard's sample shows of the agreed limits."""

    distances: Floats  # a histogram
    valleys: Floats  # (n_clusters, 2)
    n_rows: int

    def screen(self, limits: Limits) -> None:
        require_finite(self.distances, (N_BINS,), "histogram")
        require_finite(self.valleys, (len(limits.axes), 2), "histogram")
        counts = np.append(self.valleys, [self.distances.sum(), self.distances.min()])
        require(
            counts.min() >= 0 and counts.max() <= 1.001 * self.n_rows, "its counts do not add up"
        )


def _are_normal(distances: Floats, rank: int) -> bool:
    """Say whether a histogram of distances has the tail that normal features would give it."""
    if not rank or not distances.any():
        return False
    ratio = quantile(distances, 0.98) / quantile(distances, 0.5)
    normal = np.sqrt(chdtri(rank, 0.02) / chdtri(rank, 0.5))
    return bool(abs(np.log(ratio / normal)) < 0.08 + 4 / np.sqrt(rank * distances.sum()))
