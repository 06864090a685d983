"""What a fit knows of cells: how to score them, and how to fill them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Answer, Block, Flags, Floats, Ints
from quorumfit.models.cells.faults import ColumnFault
from quorumfit.models.cells.margins import Margins
from quorumfit.models.cells.survey import cells_of
from quorumfit.numerics.cell_residuals import cell_residuals
from quorumfit.numerics.incomplete import fill_rows

#: With fewer cells in a chunk, threads spend their time handing over the interpreter's lock.
_CHUNK_CELLS = 120_000


class Normal(NamedTuple):
    """A law of standardised rows."""

    mean: Floats
    precision: Floats


class Judged(NamedTuple):
    """Standardised rows, and how their cells fit."""

    z: Floats
    unusable: Flags  # missing, or past a limit of their column
    aside: Flags  # those, and the cells that were not used to judge the others
    residuals: Floats


@dataclass(frozen=True)
class Detector:
    """Judges a cell by its column's limits, and by the rest of its row."""

    margins: Margins
    core: Normal  # fitted to the cells within their trims
    trims: Floats  # a cell whose residual is past this is not used to judge others
    cutoffs: Floats  # (2, n_columns): a cell is wrong past the first, or an atom past the second

    @cached_property
    def _reach(self) -> Floats:
        """The trims, for a cell that has no other to be predicted from."""
        return self.trims * np.sqrt(np.linalg.inv(self.core.precision).diagonal())

    def judge(self, cells: Floats) -> Judged:
        z = self.margins.standardized(cells)
        unusable = self.margins.unusable(z)
        aside, residuals = np.empty_like(unusable), np.empty_like(z)
        cell_residuals(z, unusable, *self.core, self.trims, self._reach, aside, residuals)
        return Judged(z, unusable, aside, residuals)

    def scores(self, cells: Floats) -> Floats:
        """Return multiples of the cutoffs, negative for a cell that is too low; NaN if missing."""
        z, _, _, residuals = self.judge(cells)
        with np.errstate(invalid="ignore"):  # An absurd cell in a column that has no cutoff.
            alone, beside = self.margins.excess(z), residuals / self._cutoffs_of(cells)
        scores = np.where(np.abs(beside) > np.abs(alone), beside, alone)
        scores[~np.isfinite(cells)] = np.nan
        return scores

    def wrong_or_missing(self, cells: Floats) -> tuple[Floats, Flags]:
        """Return the standardised rows, and flag the cells without a score of at most 1."""
        z, unusable, _, residuals = self.judge(cells)
        return z, unusable | (np.abs(residuals, out=residuals) > self._cutoffs_of(cells))

    def _cutoffs_of(self, cells: Floats) -> Floats:
        if not self.margins.atoms.size:
            return self.cutoffs[0]
        return np.where(self.margins.are_atoms(cells), self.cutoffs[1], self.cutoffs[0])


@dataclass(frozen=True)
class Filler:
    """Predicts cells from the rest of their row."""

    law: Normal  # fitted to all cells that are not wrong
    bounds: Floats  # (2, n_columns): the least and greatest of those cells; NaN if there is none
    decimals: Ints  # to which each column is written; -1 if they are many
    levels: Floats  # (n_columns, k), padded with NaN: the only values of a discrete column

    def values(self, z: Floats, gaps: Flags, places: Ints, margins: Margins) -> Floats:
        """Fill `z`, and return the gaps' values as their columns would hold them.

        `places` are the gaps' positions among all cells.
        """
        fill_rows(z, gaps, *self.law, np.zeros(len(z)), np.empty((0, 0)))
        columns, (low, high) = places % z.shape[1], self.bounds
        with np.errstate(over="ignore", invalid="ignore"):
            values = z.take(places) * margins.scale[columns] + margins.center[columns]
            units = np.where(self.decimals < 0, np.nan, 10.0**self.decimals)[columns]
            rounded = np.round(values * units) / units
        rounded = np.where(np.isfinite(rounded), rounded, values)
        if len(discrete := np.flatnonzero(np.isfinite(self.levels).sum(axis=1)[columns])):
            levels = self.levels[columns[discrete]]
            nearest = np.nan_to_num(np.abs(levels - values[discrete, None]), nan=np.inf).argmin(1)
            rounded[discrete] = levels[np.arange(len(levels)), nearest]
        return rounded.clip(low[columns], high[columns]) + 0.0  # Zero removes the sign of −0.


class Repairs(NamedTuple):
    """Some cells of a block, in row order, and what to put in them."""

    rows: Ints
    columns: Ints
    values: Floats


_NO_REPAIRS = Repairs(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))


@dataclass(frozen=True)
class CellFit:
    """A fitted cleaner."""

    detector: Detector
    filler: Filler
    n_flagged: Ints  # (n_shards, n_columns)
    n_missing: Ints
    faults: tuple[ColumnFault, ...]
    #: The input's names, if it has any. The schema lacks those of the columns that pass through.
    all_columns: tuple[str, ...] = ()

    def scores(self, block: Block, n_threads: int = 1) -> Floats:
        """Return each cell's signed score."""
        scores = np.empty((len(block.rows), block.numbers.shape[1]))

        def score(some: slice, cells: Floats) -> None:
            scores[some] = self.detector.scores(cells)

        by_chunk(score, block, n_threads)
        return scores

    def flags(self, block: Block, n_threads: int = 1) -> Flags:
        """Flag the wrong cells."""
        flags = np.empty((len(block.rows), block.numbers.shape[1]), dtype=bool)

        def flag(some: slice, cells: Floats) -> None:
            flags[some] = self.detector.wrong_or_missing(cells)[1] & np.isfinite(cells)

        by_chunk(flag, block, n_threads)
        return flags

    def repairs(self, block: Block, n_threads: int = 1) -> Repairs:
        """Return the wrong and missing cells, except in columns of which nothing is known."""
        found = [_NO_REPAIRS, *by_chunk(self._repairs, block, n_threads)]
        return Repairs(*map(np.concatenate, zip(*found, strict=True)))

    def _repairs(self, some: slice, cells: Floats) -> Repairs:
        z, gaps = self.detector.wrong_or_missing(cells)
        if not len(places := np.flatnonzero(gaps)):
            return _NO_REPAIRS
        values = self.filler.values(z, gaps, places, self.detector.margins)
        changes = ~np.isnan(values) & (values != cells.take(places))
        rows, columns = np.divmod(places[changes], cells.shape[1])
        return Repairs(some.start + rows, columns, values[changes])


def by_chunk(
    function: Callable[[slice, Floats], Answer], block: Block, n_threads: int = 1
) -> list[Answer]:
    """Give a function a block's numbers a few rows at a time, after their places among its rows."""
    size = max(_CHUNK_CELLS // block.numbers.shape[1], 64)
    slices = [slice(start, start + size) for start in range(0, len(block.rows), size)]

    def apply(some: slice) -> Answer:
        return function(some, cells_of(block, block.rows[some]))

    if min(n_threads, len(slices)) < 2:
        return list(map(apply, slices))
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(apply, slices))
