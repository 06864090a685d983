"""What a fit knows of cells: how to score them, and how to fill them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Block, Flags, Floats, Ints
from quorumfit.models.cells.faults import ColumnFault
from quorumfit.models.cells.margins import Margins
from quorumfit.models.cells.survey import cells_of
from quorumfit.numerics.cell_residuals import cell_residuals
from quorumfit.numerics.incomplete import fill

#: A chunk and its five temporaries stay in the second-level cache.
_CHUNK_CELLS = 40_000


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

    def values(self, z: Floats, gaps: Flags, margins: Margins) -> Floats:
        """Return the gaps' values in row order, as their columns would hold them."""
        rows = np.flatnonzero(gaps.any(axis=1))
        z, gaps = z[rows], gaps[rows]
        fill(z, gaps, *self.law)
        columns = gaps.nonzero()[1]
        with np.errstate(over="ignore", invalid="ignore"):
            values = z[gaps] * margins.scale[columns] + margins.center[columns]
            units = np.where(self.decimals < 0, np.nan, 10.0**self.decimals)[columns]
            rounded = np.round(values * units) / units
        values = np.where(np.isfinite(rounded), rounded, values)
        return values.clip(*self.bounds[:, columns]) + 0.0  # Adding zero removes the sign of −0.


class Repairs(NamedTuple):
    """Some cells of a block, in row order, and what to put in them."""

    rows: Ints
    columns: Ints
    values: Floats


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

    def scores(self, block: Block) -> Floats:
        """Return each cell's signed score."""
        scores = np.empty((len(block.rows), block.numbers.shape[1]))
        for some, cells in chunks(block):
            scores[some] = self.detector.scores(cells)
        return scores

    def flags(self, block: Block) -> Flags:
        """Flag the wrong cells."""
        flags = np.empty((len(block.rows), block.numbers.shape[1]), dtype=bool)
        for some, cells in chunks(block):
            flags[some] = self.detector.wrong_or_missing(cells)[1] & np.isfinite(cells)
        return flags

    def repairs(self, block: Block) -> Repairs:
        """Return the wrong and missing cells, except in columns of which nothing is known."""
        found = [Repairs(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
        for some, cells in chunks(block):
            z, gaps = self.detector.wrong_or_missing(cells)
            if len(places := np.flatnonzero(gaps)):
                values = self.filler.values(z, gaps, self.detector.margins)
                changes = ~np.isnan(values) & (values != cells.ravel()[places])
                rows, columns = np.divmod(places[changes], cells.shape[1])
                found.append(Repairs(some.start + rows, columns, values[changes]))
        return Repairs(*map(np.concatenate, zip(*found, strict=True)))


def chunks(block: Block) -> Iterator[tuple[slice, Floats]]:
    """Yield a block's numbers a few rows at a time, with their places among its rows."""
    size = max(_CHUNK_CELLS // block.numbers.shape[1], 64)
    for start in range(0, len(block.rows), size):
        some = slice(start, start + size)
        yield some, cells_of(block, block.rows[some])
