"""`CellCleaner`."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from quorumfit.contracts import Block, Floats, Layout, Outcome
from quorumfit.data.cellwise import ByCell, Repairing, map_cells
from quorumfit.data.frames import as_table, column_labels, is_dask
from quorumfit.data.measured import measured
from quorumfit.data.schema import Schema
from quorumfit.data.source import is_files
from quorumfit.estimators.base import QuorumEstimator
from quorumfit.estimators.cells_summary import cell_notes, cell_summary, fault_reason
from quorumfit.estimators.summary import Summary
from quorumfit.models.cells.fit import CellFit
from quorumfit.models.cells.model import CellModel
from quorumfit.rounds.quorum import Quorum

#: A row's cost grows with the cube of its gaps, and a round's with the square of the columns.
MAX_COLUMNS = 500


class CellCleaner(OneToOneFeatureMixin, TransformerMixin, QuorumEstimator):
    """Finds wrong cells, and fills them and the missing ones from the rest of their row.

    A cell is wrong if it lies past a gap in its column, or past a gap in the residuals from its
    prediction by the row's other cells. Columns of text, categories, dates and flags pass through.
    The method follows cellMCD (Raymaekers and Rousseeuw 2024), but its cutoffs lie where a tail
    stops thinning, and not where a normal one would end.

    Parameters
    ----------
    n_shards : int or "auto", default "auto"
        How many shards to deal rows in memory into, when `fit` is given no `shards`.
    engine : int, Executor or Dask client, optional
        Where the shards run. The default is a thread for each core.
    timeout : float, optional
        The seconds that a shard may take in one round.
    random_state : int, default 0

    Attributes
    ----------
    limits_ : DataFrame
        For each column of numbers, the `low` and `high` values past which any cell is wrong.
    flagged_cells_, missing_cells_ : DataFrame
        The number of such cells in the fitted data, with a row a shard and a column a column.
    wrong_columns_ : DataFrame
        The `shard`, `column` and `reason` of each column that one shard has wrong throughout.
    cutoff_ : float
        1, since `cell_scores` are multiples of their cutoffs.
    outlier_mask_ : ndarray of shape (n_rows,)
        The rows with a wrong cell. Only for data in memory.
    shards_ : DataFrame
        Each shard's size, its share of rows with a wrong cell, and its status.
    notes_ : list of str
        What is wrong throughout, and what could not be checked or filled.
    """

    # The driver reads these. Shards make no fits of their own here, so neither is a choice.
    fusion, refine = "median", True

    def __init__(
        self,
        *,
        n_shards: int | str = "auto",
        engine: Any = None,
        timeout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_shards = n_shards
        self.engine = engine
        self.timeout = timeout
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, *, shards: Any = None) -> Self:  # type: ignore[override]
        """Learn where each column's honest cells end, and how the columns predict one another.

        Parameters
        ----------
        X : array, DataFrame, Dask collection, path, list of paths or Files
            Each file or Dask partition is a shard. A row counts whatever cells it lacks.
        y : ignored
        shards : array of shape (n_rows,) or column name, optional
            The node that holds each row. Without it the rows are dealt out at random.
        """
        self._input = measured(X, shards)
        try:
            return super().fit(self._input.X, shards=shards)
        finally:
            del self._input

    def cell_scores(self, X: Any) -> Any:
        """Return how far out each cell lies, in X's shape and with its labels.

        A score above 1 marks a wrong cell. It is NaN for a missing cell, and in a column that
        passes through.
        """
        self._check_width(X)
        return map_cells(
            ByCell(self.schema_, partial(_sizes, self._fit, self._n_threads(X)), np.nan), X
        )

    def flag_cells(self, X: Any) -> Any:
        """Return True for each wrong cell, in X's shape and with its labels."""
        self._check_width(X)
        flags = partial(self._fit.flags, n_threads=self._n_threads(X))
        return map_cells(ByCell(self.schema_, flags, False), X)

    def transform(self, X: Any) -> Any:
        """Return a copy of X in which wrong and missing cells are predicted from their row.

        Every other cell is exactly as it was, and a DataFrame's columns keep their types. A new
        value lies within its column's honest range, and has no more decimals than the column; in
        a column of few values, it is one of them.

        Dask collections stay lazy. Files come back as one DataFrame, indexed by file and row;
        `quorumfit.report.write_cleaned` repairs them in bounded memory.
        """
        self._check_width(X)
        repair = Repairing(self.schema_, partial(self._fit.repairs, n_threads=self._n_threads(X)))
        if is_files(X):
            cleaned = map_cells(repair, X)
            names = [name for name in self._fit.all_columns if name in cleaned]
            return cleaned[[*names, *cleaned.columns.difference(names, sort=False)]]
        return map_cells(repair, self._in_order(X))

    def summary(self) -> Summary:
        """Return each column's limits, and its numbers of wrong and missing cells."""
        self._require_fit()
        return cell_summary(self)

    @property
    def limits_(self) -> pd.DataFrame:
        self._require_fit()
        low, high = self._fit.detector.margins.ends
        return pd.DataFrame({"low": low, "high": high}, self._columns)

    @property
    def flagged_cells_(self) -> pd.DataFrame:
        return pd.DataFrame(
            index=self.shards_.index, columns=self._columns, data=self._fit.n_flagged
        )

    @property
    def missing_cells_(self) -> pd.DataFrame:
        return pd.DataFrame(
            index=self.shards_.index, columns=self._columns, data=self._fit.n_missing
        )

    @property
    def wrong_columns_(self) -> pd.DataFrame:
        self._require_fit()
        rows = [
            (self._labels[fault.shard], self._columns[fault.column], fault_reason(fault))
            for fault in self._fit.faults
        ]
        return pd.DataFrame(rows, columns=["shard", "column", "reason"])

    @property
    def _columns(self) -> pd.Index:
        return pd.Index([column.name for column in self.schema_.features], name="column")

    def _n_threads(self, X: Any) -> int:
        """Dask keeps the cores busy by itself."""
        if is_dask(X):
            return 1
        return effective_n_jobs(self.engine if isinstance(self.engine, int) else -1)

    def _check_width(self, X: Any) -> None:
        """Refuse an array of another width. Named columns are looked for when they are read."""
        self._require_fit()
        if is_files(X) or (self.schema_.named and hasattr(X, "columns")):
            return
        width = (X if is_dask(X) else as_table(X)).shape[-1]
        if width != self.n_features_in_:
            raise ValueError(
                f"X has {width} features, but CellCleaner is expecting {self.n_features_in_} "
                "features as input."
            )
        if width != len(self.schema_.features):
            raise ValueError("Some columns of the fit pass through, so X must name its columns.")

    def _in_order(self, X: Any) -> Any:
        """Order a frame's columns as `get_feature_names_out` does, lest they be misnamed."""
        if not (self.schema_.named and hasattr(X, "columns")):
            return X
        labels = list(getattr(X, "column_names", X.columns))
        names = list(map(str, column_labels(pd.Index(labels))))
        known = dict(zip(names, labels, strict=True))
        if absent := [name for name in self._fit.all_columns if name not in known]:
            raise ValueError(
                f"X lacks columns that the cleaner was fitted on: {absent[:20]}. Add them."
            )
        ordered = [known.pop(name) for name in self._fit.all_columns]
        if known:
            raise ValueError(
                f"X has columns that the cleaner was not fitted on: {[*known][:20]}. Leave them "
                "out, or fit on them too."
            )
        if ordered == labels:
            return X
        return X.select(ordered) if hasattr(type(X), "select") else X[ordered]

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> Any:
        if not 0 < layout.n_numbers <= MAX_COLUMNS:
            raise ValueError(
                f"CellCleaner was given {layout.n_numbers:,} columns of numbers, and takes from 1 "
                f"to {MAX_COLUMNS}. Clean related columns together, a group at a time."
            )
        return CellModel(layout, n_shards, seed)

    def _adopt_schema(self, schema: Schema) -> None:
        # A file's column may have begun as numbers and proved to be levels.
        super()._adopt_schema(replace(schema, features=tuple(schema.numbers)))

    def _adopt(self, fit: CellFit) -> None:
        if hasattr(self, "_input") and self.schema_.named:
            fit = replace(fit, all_columns=tuple(self._input.all_columns))
        self._fit, self.cutoff_ = fit, 1.0
        if fit.all_columns:
            self.n_features_in_ = len(fit.all_columns)
            self.feature_names_in_ = np.array(fit.all_columns, dtype=object)

    def _report(
        self, labels: list[Any], quorum: Quorum, outcome: Outcome[Any], notes: list[str]
    ) -> None:
        notes = [*self._input.notes, *notes, *cell_notes(self._fit, labels, list(self._columns))]
        super()._report(labels, quorum, outcome, notes)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _sizes(fit: CellFit, n_threads: int, block: Block) -> Floats:
    scores = fit.scores(block, n_threads)
    return np.abs(scores, out=scores)
