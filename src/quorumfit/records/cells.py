"""The record of a cleaner of cells, and its conversions to and from `CellFit`."""

from typing import Literal, Self

import numpy as np

from quorumfit.data.schema import Schema
from quorumfit.models.cells.faults import ColumnFault
from quorumfit.models.cells.fit import CellFit, Detector, Filler, Normal
from quorumfit.models.cells.margins import Margins
from quorumfit.records.parts import Array, Count, Record, require


class Law(Record, frozen=True):
    """A normal law of standardised rows."""

    mean: Array
    precision: Array

    def restored(self) -> Normal:
        return Normal(self.mean, self.precision)

    def check(self, p: int) -> None:
        self.require_shapes(mean=(p,), precision=(p, p))


class WrongColumn(Record, frozen=True):
    """A column that one shard has wrong throughout. Both are given by position."""

    shard: Count
    column: Count
    cause: Literal["code", "unit"]
    value: float  # the code, or the factor by which its cells exceed those of the other shards


class CellRecord(Record, frozen=True, tag="cells"):
    """A fitted `CellCleaner`. A standardised cell is (x − center) / scale."""

    center: Array
    scale: Array
    limits: Array  # how far a standardised cell may lie below zero, and above
    atoms: Array  # each column's shared values, such as 0 or a cap, padded with NaN
    core: Law  # from which residuals are measured
    trims: Array  # a cell whose residual is past this is not used to judge others
    cutoffs: Array  # a cell is wrong if its residual is past the first, or an atom the second
    plain: Law  # from which gaps are filled
    bounds: Array  # the least and the greatest fill, in the columns' own units
    decimals: Array  # to which a fill is rounded; -1 for none
    levels: Array  # the only fills of a discrete column, padded with NaN
    n_flagged: Array  # by shard and column
    n_missing: Array
    wrong_columns: list[WrongColumn]
    all_columns: list[str]  # the input's names, with the columns that pass through

    @classmethod
    def of(cls, fit: CellFit) -> Self:
        detector, filler = fit.detector, fit.filler
        return cls(
            **vars(detector.margins),
            core=Law(*detector.core),
            trims=detector.trims,
            cutoffs=detector.cutoffs,
            plain=Law(*filler.law),
            bounds=filler.bounds,
            decimals=filler.decimals,
            levels=filler.levels,
            n_flagged=fit.n_flagged,
            n_missing=fit.n_missing,
            wrong_columns=[WrongColumn(**vars(fault)) for fault in fit.faults],
            all_columns=list(fit.all_columns),
        )

    def restored(self, schema: Schema) -> CellFit:
        margins = Margins(self.center, self.scale, self.limits, self.atoms)
        return CellFit(
            detector=Detector(margins, self.core.restored(), self.trims, self.cutoffs),
            filler=Filler(self.plain.restored(), self.bounds, self.decimals, self.levels),
            n_flagged=self.n_flagged,
            n_missing=self.n_missing,
            faults=tuple(
                ColumnFault(c.shard, c.column, c.cause, c.value) for c in self.wrong_columns
            ),
            all_columns=tuple(self.all_columns),
        )

    def check(self, schema: Schema, n_shards: int) -> None:
        """Refuse arrays that do not suit the columns, or one another."""
        require(not schema.targets and not schema.categories, "its columns are not all numbers")
        p, names = len(schema.features), {column.name for column in schema.features}
        self.require_shapes(center=(p,), scale=(p,), trims=(p,), cutoffs=(2, p))
        self.require_shapes(limits=(2, p), bounds=(2, p), atoms=(p, self.atoms.shape[-1]))
        self.require_shapes(
            np.int64, decimals=(p,), n_flagged=(n_shards, p), n_missing=(n_shards, p)
        )
        self.require_shapes(levels=(p, self.levels.shape[-1]))
        self.core.check(p)
        self.plain.check(p)
        require((self.trims > 0).all(), "a trim is not positive")
        are_listed = all(one.shard < n_shards and one.column < p for one in self.wrong_columns)
        require(are_listed, "it faults a shard or a column that it does not list")
        require(names <= set(self.all_columns) or not schema.named, "its names disagree")
