"""What a kind of model must say of itself. It reads the record and the public methods alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

import quorumfit as qf
from quorumfit.contracts import Block, Floats, Ints
from quorumfit.data.pieces import compact
from quorumfit.estimators.summary import Summary
from quorumfit.kinds.suspects import LinearSuspects, Suspects, suspects_of
from quorumfit.records.model import FitRecord, ModelRecord
from quorumfit.records.parts import require

#: Named columns, with a cell for each row of a block.
Columns = list[tuple[str, Any]]


class ScoredRows(Protocol):
    """Some rows of the input."""

    @property
    def block(self) -> Block: ...

    @property
    def scores(self) -> Floats: ...

    @property
    def positions(self) -> Ints: ...


class Measure(NamedTuple):
    """One axis of a plot of rows."""

    label: str
    of: Callable[[ScoredRows], Any]
    cutoffs: Sequence[float] = ()
    is_even_to_cutoffs: bool = True  # else they may lie where the axis is compressed


ROW_NUMBER = Measure("Row", lambda rows: rows.positions + 1.0)


class ShardGaps(NamedTuple):
    """How far each shard's own estimate lies from the fused one."""

    label: str
    terms: list[Any]
    shards: Ints  # their positions
    gaps: Floats  # (len(shards), len(terms)); NaN where a shard has no estimate


class Estimates(NamedTuple):
    """The report's table of estimates."""

    cells: pd.DataFrame
    words: Sequence[int] = ()  # the columns that hold words
    spell: Callable[[Any], str] = str


class Blame(NamedTuple):
    """The cells that make some rows outliers, among `Kind.cell_names`."""

    signs: Ints  # (n_rows, n_columns): 1 for a bad cell, or -1 if it is too low; else 0
    suspects: Ints  # the column of each row's worst cell


class NothingToPlot(ValueError):
    """The model lacks what this plot shows."""


class Kind(ABC):
    """A view of one fitted model."""

    name: ClassVar[str]  # in a model file
    estimator: ClassVar[str]  # the public name of its class
    fit_record: ClassVar[type[FitRecord]]
    plain_name: ClassVar[str]  # of the fit that trusts every row, to begin a sentence; if any
    sets_rows_aside: ClassVar[bool] = True  # else an outlier's other cells count
    own_plots: ClassVar[tuple[str, ...]] = ()  # of `quorumfit.plots`, beyond those for any kind

    def __init__(self, model: Any) -> None:
        self.model = model

    @cached_property
    def record(self) -> ModelRecord:
        return ModelRecord.of(self.model, self.name, self.fit_record)

    @classmethod
    def restored(cls, record: ModelRecord) -> Any:
        """Return the fitted estimator, unless the record contradicts itself."""
        require(isinstance(record.fit, cls.fit_record), f"its fit is not of a {cls.name} model")
        record.check()
        require(cls.suits(record), f"its columns do not suit a {cls.name} model")
        return record.restored(getattr(qf, cls.estimator))

    @classmethod
    def suits(cls, record: Any) -> bool:
        """Tell this kind from others that have the same type of fit."""
        return True

    @property
    def feature_names(self) -> list[Any]:
        return [column.name for column in self.record.schema.features]

    @abstractmethod
    def outlier_scores(self, block: Block) -> Floats:
        """Return one score a row; NaN for an incomplete one."""

    @property
    def cell_names(self) -> list[Any]:
        """The columns that can be to blame for an outlier: the numbers, and then the targets."""
        schema = self.model.schema_
        return [column.name for column in (*schema.numbers, *schema.targets)]

    def cell_scores(self, outliers: Block) -> Floats:
        """Return a signed score for each of those cells, past ±1 if it is to blame."""
        return self._suspects.scores(outliers)

    def blame(self, block: Block, outliers: NDArray[np.intp]) -> Blame:
        """Find the bad cells in some rows of a block. Each has one at least: its suspect."""
        if not len(outliers):
            return Blame(np.empty((0, len(self.cell_names)), np.int8), np.empty(0, np.intp))
        scores = np.nan_to_num(self.cell_scores(compact(replace(block, rows=outliers))))
        suspects, is_bad = np.abs(scores).argmax(axis=1), np.abs(scores) > 1
        is_bad[np.arange(len(scores)), suspects] = True
        return Blame(np.where(scores < 0, -1, 1).astype(np.int8) * is_bad, suspects)

    def wild_cells(self, block: Block) -> tuple[Ints, Ints]:
        """Return the rows whose input lies past the fit's limits, and the column of each."""
        if not self.model.schema_.targets:
            rows = np.flatnonzero(self.outlier_scores(block) > self.model.cutoff_)
            return rows, self.blame(block, rows).suspects
        assert isinstance(self._suspects, LinearSuspects)
        sizes = np.nan_to_num(np.abs(self._suspects.wildness(block)))
        rows = np.flatnonzero((sizes > 1).any(axis=1))
        return rows, sizes[rows].argmax(axis=1) if len(rows) else rows

    @cached_property
    def _suspects(self) -> Suspects:
        return suspects_of(self.model, self.record.fit)

    @abstractmethod
    def predictions(self, block: Block) -> Columns:
        """Return what `quorumfit predict` writes, as Arrow arrays."""

    def fitted_values(self, block: Block) -> Columns:
        """Return any numbers that the report shows beside an outlier's own cells."""
        return []

    @abstractmethod
    def outlier_map(self, usual: Block) -> tuple[Measure, Measure]:
        """Return how far out a row lies, and how badly it fits, given some usual rows."""

    @abstractmethod
    def shard_gaps(self) -> ShardGaps:
        """Compare the shards' own estimates with the fused one."""

    @abstractmethod
    def headline(self) -> str:
        """Say what was fitted."""

    def quality(self) -> str:
        """Say how well it fits."""
        return ""

    @abstractmethod
    def rule(self, outliers: Block) -> str:
        """Say what made these rows outliers."""

    def compare(self, plain: Any, inliers: Block) -> tuple[bool, str]:
        """Say whether the plain fit is nearly the same, and put the difference into words."""
        raise NotImplementedError(f"A {self.estimator} has no plain fit.")

    @abstractmethod
    def estimates(self, summary: Summary, plain: Any | None, max_columns: int) -> Estimates:
        """Return the table to show on a page that has room for `max_columns`."""

    @abstractmethod
    def json_keys(self, summary: Summary) -> dict[str, Any]:
        """Return its own part of `--json`."""


def floats(values: Any) -> pa.Array:
    """Return a column in which NaN is null."""
    return pa.array(np.asarray(values, np.float64), from_pandas=True)
