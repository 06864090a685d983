"""What each column shows alone: its centre, its shared values, and where its honest cells end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.robust.cut import N_BINS
from quorumfit.numerics.histograms import count_cells
from quorumfit.numerics.standardize import LARGEST


@dataclass(frozen=True)
class Margins:
    """A standardised cell is (x − center) / scale."""

    center: Floats
    scale: Floats
    limits: Floats  # (2, n_columns): how far a standardised cell may lie below zero, and above
    atoms: (
        Floats  # (n_columns, k), padded with NaN: values that many rows share, such as 0 or a cap
    )

    @classmethod
    def unlimited(cls, center: Floats, scale: Floats, atoms: Sequence[Floats]) -> Self:
        """Return margins within which lies every cell whose square can be summed."""
        return cls(center, scale, np.full((2, len(center)), LARGEST), padded(atoms))

    def limited(self, limits: Floats) -> Self:
        """Adopt some limits. A shared value that lies past them is a code, and no atom."""
        margins = replace(self, limits=np.minimum(limits, self.limits))
        are_codes = margins.unusable(margins.standardized(self.atoms.T)).T
        atoms = [own[~codes] for own, codes in zip(self.atoms, are_codes, strict=True)]
        return replace(margins, atoms=padded(atoms))

    @property
    def ends(self) -> Floats:
        """The lower and upper limits in the columns' own units; infinite where there is none."""
        limits = np.where(self.limits < LARGEST, self.limits, np.inf)
        with np.errstate(over="ignore"):
            return self.center + self.scale * limits * [[-1], [1]]

    def standardized(self, cells: Floats) -> Floats:
        with np.errstate(over="ignore"):
            z = cells - self.center
            z /= self.scale
        return z

    def unusable(self, z: Floats) -> Flags:
        """Flag the cells that are missing, or past a limit."""
        return ~((z >= -self.limits[0]) & (z <= self.limits[1]))

    def excess(self, z: Floats) -> Floats:
        """Return standardised cells as multiples of the limit on their side."""
        with np.errstate(over="ignore"):
            return z / np.where(z > 0, self.limits[1], self.limits[0])

    def are_atoms(self, cells: Floats) -> Flags:
        shared = np.zeros(cells.shape, dtype=bool)
        for values in self.atoms.T:
            shared |= cells == values
        return shared


def padded(rows: Sequence[Floats]) -> Floats:
    """Return rows of any lengths as a matrix, with NaN after the end of each."""
    matrix = np.full((len(rows), max(map(len, rows), default=0)), np.nan)
    for row, own in zip(matrix, rows, strict=True):
        row[: len(own)] = own
    return matrix


def side_counts(sizes: Floats, left_out: Flags) -> Floats:
    """Return histograms of each column's negative and positive cells, without the zeros."""
    counts = np.zeros((sizes.shape[1], 2, N_BINS))
    count_cells(np.where(left_out, 0.0, sizes), np.zeros(sizes.shape[1]), counts)
    return counts
