"""One pass over the rows, which leaves exact counts and a sample that is small enough to draw."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Floats, Ints
from quorumfit.data.batches import join
from quorumfit.data.pieces import applied, compact
from quorumfit.data.schema import Schema
from quorumfit.estimators.coefficients import term_owners
from quorumfit.estimators.summary import set_aside_with_shards
from quorumfit.kinds import kind_of
from quorumfit.plots.rows import Run, in_rejected_shards, outlier_scores

#: Inliers and outliers are sampled apart, so that rare outliers are all there.
_MOST_ROWS, _MOST_CELLS = 10_000, 2_000_000
_N_WORST = 100


@dataclass(frozen=True)
class Sample:
    """Some rows, with their scores and where they came from."""

    block: Block
    scores: Floats
    sources: NDArray[np.object_]
    rows: Ints  # within the source
    positions: Ints  # within the whole input
    keys: Floats  # the rows with the lowest are kept

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, chosen: Any) -> "Sample":
        block = compact(replace(self.block, rows=self.block.rows[chosen]))
        return Sample(block, *(cells[chosen] for cells in self._columns))

    def __add__(self, other: "Sample") -> "Sample":
        pairs = zip(self._columns, other._columns, strict=True)
        return Sample(join([self.block, other.block]), *map(np.concatenate, pairs))

    @property
    def _columns(self) -> tuple[Any, ...]:
        return self.scores, self.sources, self.rows, self.positions, self.keys


@dataclass(frozen=True)
class Digest:
    """What the plots and the report know of the rows."""

    inliers: Sample  # drawn at random, and in random order
    outliers: Sample  # likewise
    set_aside: Sample  # likewise: not flagged, but of a shard that was rejected whole
    worst: Sample  # the outliers with the highest scores, highest first
    n_inliers: int
    n_outliers: int
    n_set_aside: int
    is_mixed: bool  # the rows' shards are unknown, so `inliers` may hold rows that were set aside
    gaps: Counter[Hashable]  # for each column, the rows in which it is missing or infinite
    bad_cells: Ints  # on request, their number by shard, then an unknown one, and by `cell_names`

    @property
    def n_rows(self) -> int:
        return self.n_inliers + self.n_outliers + self.n_set_aside

    @property
    def usual(self) -> Block:
        """The inliers or, if there is none, the nearest thing."""
        return (self.inliers or self.set_aside or self.outliers).block

    @property
    def shown_outliers(self) -> Sample:
        """The random outliers and the worst ones, each once."""
        return self.outliers + self.worst.take(
            ~np.isin(self.worst.positions, self.outliers.positions)
        )


class _Lowest:
    """Keeps the rows with the lowest keys."""

    def __init__(self, size: int) -> None:
        self._size, self._bar = size, np.inf
        self.kept: Any = None

    def offer(self, rows: Sample, eligible: Flags) -> None:
        chosen = np.flatnonzero(eligible & (rows.keys < self._bar))
        if len(chosen) > self._size:
            chosen = np.sort(chosen[np.argpartition(rows.keys[chosen], self._size)[: self._size]])
        if self.kept is not None and not len(chosen):
            return
        pool = rows.take(chosen) if self.kept is None else self.kept + rows.take(chosen)
        self.kept = pool.take(np.argsort(pool.keys, kind="stable")[: self._size])
        if len(self.kept) == self._size:
            self._bar = self.kept.keys[-1]


def digest(model: Any, runs: Iterable[Run], with_cells: bool = False) -> Digest:
    """Score every row, in memory that does not grow with their number."""
    kind, rng = kind_of(model), np.random.default_rng(0)
    width = max(model.n_features_in_, len(model.schema_.design.features))
    size = int(np.clip(_MOST_CELLS // width, 200, _MOST_ROWS))
    samples, worst = [_Lowest(size) for _ in range(3)], _Lowest(_N_WORST)
    n_seen, counts = 0, np.zeros(3, np.int64)
    gaps: Counter[Hashable] = Counter()
    is_rejected = in_rejected_shards(model)
    bad_cells = np.zeros((len(is_rejected), len(kind.cell_names)), np.int64)
    for run in runs:
        scores = outlier_scores(kind, run.block)
        at = np.arange(len(scores))
        sources = np.broadcast_to(np.array(run.source, dtype=object), len(at))
        keys = rng.random(len(at))
        rows = Sample(run.block, scores, sources, run.first_row + at, n_seen + at, keys)
        within, beyond = scores <= model.cutoff_, scores > model.cutoff_
        rejected = is_rejected[run.shards]
        groups = within & ~rejected, beyond, within & rejected
        for sample, group in zip(samples, groups, strict=True):
            sample.offer(rows, group)
        worst.offer(replace(rows, keys=-scores), beyond)
        gaps.update(_gaps(model.schema_, run.block, np.flatnonzero(np.isnan(scores))))
        if with_cells:
            flagged, columns = kind.blame(run.block, at[beyond]).signs.nonzero()
            np.add.at(
                bad_cells, (np.broadcast_to(run.shards, len(at))[beyond][flagged], columns), 1
            )
        n_seen += len(at)
        counts += np.count_nonzero(groups, axis=1)
    if not counts.any():
        raise ValueError("The input has no complete row. Pass the data that the model is for.")
    inliers, outliers, set_aside = (sample.kept for sample in samples)
    n_inliers, n_outliers, n_set_aside = counts.tolist()
    is_mixed = not n_set_aside and set_aside_with_shards(model.shards_) > 0
    return Digest(
        inliers,
        outliers,
        set_aside,
        worst.kept,
        n_inliers,
        n_outliers,
        n_set_aside,
        is_mixed,
        +gaps,
        bad_cells,
    )


def _gaps(schema: Schema, block: Block, incomplete: NDArray[np.intp]) -> Counter[Hashable]:
    absent = np.hstack(
        [
            ~np.isfinite(block.numbers[incomplete]),
            block.codes[incomplete] < 0,
            ~np.isfinite(block.targets[incomplete]),
        ]
    )
    names = [column.name for column in (*schema.numbers, *schema.categories, *schema.targets)]
    gaps = Counter(dict(zip(names, absent.sum(axis=0).tolist(), strict=True)))
    if schema.expansion:  # In a whole row, the gap is a term that cannot be computed.
        whole = compact(replace(block, rows=incomplete[~absent.any(axis=1)]))
        terms = [
            *term_owners(schema)[1 : 1 + len(schema.design.numbers)],
            schema.design.targets[0].name,
        ]
        causes = np.bincount(applied(_first_gap, schema, whole), minlength=len(terms))
        for term, count in zip(terms, causes.tolist(), strict=False):
            gaps[term] += count
    return gaps


def _first_gap(block: Block) -> Ints:
    cells = np.column_stack([block.numbers, block.targets[:, 0], np.full(len(block.rows), np.nan)])
    return np.isfinite(cells).argmin(axis=1)
