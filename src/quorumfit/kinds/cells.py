"""`CellCleaner`, as it is saved and shown."""

from functools import cached_property
from typing import Any

import numpy as np

from quorumfit.contracts import Block, Floats
from quorumfit.estimators.summary import Summary
from quorumfit.kinds.base import (
    ROW_NUMBER,
    Columns,
    Estimates,
    Kind,
    Measure,
    NothingToPlot,
    ShardGaps,
    floats,
)
from quorumfit.kinds.words import counted, listed
from quorumfit.models.cells.fit import CellFit, Repairs
from quorumfit.records import CellRecord


class Cells(Kind):
    name = "cells"
    estimator = "CellCleaner"
    fit_record = CellRecord
    plain_name = ""
    sets_rows_aside = False

    @cached_property
    def _fit(self) -> CellFit:
        assert isinstance(self.record.fit, CellRecord)
        return self.record.fit.restored(self.model.schema_)

    def cell_scores(self, outliers: Block) -> Floats:
        return self._fit.scores(outliers)

    def repairs(self, block: Block) -> Repairs:
        """Return the cells that `transform` would change, and their new values."""
        return self._fit.repairs(block)

    def outlier_scores(self, block: Block) -> Floats:
        return np.fmax.reduce(np.abs(self._fit.scores(block)), axis=1, initial=0)

    def predictions(self, block: Block) -> Columns:
        cells, (rows, columns, values) = block.numbers.astype(np.float64), self.repairs(block)
        cells[rows, columns] = values
        return list(zip(map(str, self.feature_names), map(floats, cells.T), strict=True))

    def outlier_map(self, usual: Block) -> tuple[Measure, Measure]:
        return ROW_NUMBER, Measure("Score of the row's worst cell", lambda rows: rows.scores, [1])

    def shard_gaps(self) -> ShardGaps:
        raise NothingToPlot("A cleaner's shards have no estimates of their own.")

    def headline(self) -> str:
        return f"Checked the cells of {listed(self.feature_names)}."

    def quality(self) -> str:
        missing = counted(int(self._fit.n_missing.sum()), "missing cell")
        return f"It has {missing}, and a row counts whatever cells it lacks."

    def rule(self, outliers: Block) -> str:
        return (
            "Each has a cell that lies past a gap in its column, or that the rest of the row rules "
            "out. Its other cells count."
        )

    def estimates(self, summary: Summary, plain: Any | None, max_columns: int) -> Estimates:
        return Estimates(summary.formatted())

    def json_keys(self, summary: Summary) -> dict[str, Any]:
        return {
            "columns": summary.table.to_dict("index"),
            "wrong_columns": self.model.wrong_columns_.to_dict("records"),
        }
