"""`partial_fit`, for any estimator whose model can pool and judge whole fits."""

import warnings
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from quorumfit.contracts import QuorumWarning, TooFewRows
from quorumfit.data.encoding import one_a_row
from quorumfit.data.frames import as_table, to_pandas
from quorumfit.data.schema import Column, Schema
from quorumfit.data.sparse import SparseRows
from quorumfit.engines.blas import single_threaded_blas
from quorumfit.estimators.base import QuorumEstimator
from quorumfit.estimators.roll import Entry, roll_notes
from quorumfit.estimators.warning import warn
from quorumfit.models.robust.stream import Group, Pooling, Stream

#: `shards_` lists this many of the latest batches.
_MAX_LISTED = 1_000
#: `notes_` keeps this many of the latest notes on the batches' cells.
_MAX_NOTES = 10
ROWS_A_FEATURE = 10
_MEASURES = ("sample_weight", "exposure")

Batch = tuple[Any, ...]  # a table, its targets, its weights, and any exposures


@dataclass
class _History:
    """What an estimator remembers between calls of `partial_fit`."""

    stream: Stream[Any] = field(default_factory=Stream)
    n_batches: int = 0
    totals: tuple[int, int, int] = (0, 0, 0)  # rows, missing rows and outliers
    #: The number, the group and the entry in `shards_` of each recent batch.
    listed: deque[tuple[int, int, Entry]] = field(default_factory=lambda: deque(maxlen=_MAX_LISTED))
    notes: tuple[str, ...] = ()
    level_rows: Counter[tuple[int, Any]] = field(default_factory=Counter)  # by feature and level
    held: Batch | None = None  # rows that are too few for a fit of their own

    def including(self, batch: Any, fit: Any, pooling: Pooling[Any]) -> "_History":
        """Return the history with one more fitted estimator's rows."""
        number, counts = self.n_batches, (batch.n_rows_, batch.n_missing_, batch.n_outliers_)
        stream = self.stream.add(Group(number, fit, batch.n_rows_), pooling)
        listed = self.listed.copy()
        listed.append((number, number, Entry(*counts, counts[2] / counts[0], "ok", "")))
        if stream.merged:
            into, gone = stream.merged
            moved = [(n, into if group == gone else group, entry) for n, group, entry in listed]
            listed = deque(moved, maxlen=_MAX_LISTED)
        totals = tuple(a + b for a, b in zip(self.totals, counts, strict=True))
        notes = (*self.notes, *(f"Batch {number}: {note}" for note in batch._input_notes))
        level_rows = self.level_rows.copy()
        for at, column in enumerate(batch.schema_.features):
            level_rows.update(
                {(at, a): n for a, n in zip(column.levels, column.counts, strict=False)}
            )
        return _History(stream, number + 1, totals, listed, notes[-_MAX_NOTES:], level_rows)

    def counted(self, schema: Schema) -> Schema:
        """Give each level its rows in all batches."""
        features = (
            replace(c, counts=tuple(self.level_rows[at, a] for a in c.levels)) if c.levels else c
            for at, c in enumerate(schema.features)
        )
        return replace(schema, features=tuple(features))

    def roll(self) -> list[Entry]:
        pairs = zip(self.stream.groups, self.stream.kept, strict=True)
        rejected = {group.name for group, kept in pairs if not kept}
        verdict = {"status": "rejected", "reason": "it disagrees with most batches"}
        return [e._replace(**verdict) if g in rejected else e for _, g, e in self.listed]  # type: ignore[arg-type]


class StreamingEstimator(QuorumEstimator):
    """Adds `partial_fit`. A subclass keeps its fit in `_fit`, and supplies `_pooling`."""

    _fit: Any
    _most_rows_held: ClassVar[int] = 2_000

    def _pooling(self, schema: Schema) -> Pooling[Any]:
        """Return the rules for pooling and judging fits that have this schema."""
        raise NotImplementedError

    def _reduced(self) -> Any:
        """Return what the pooling needs of the adopted fit."""
        return self._fit

    def _expanded(self, pooled: Any, pooling: Any) -> Any:
        """Undo `_reduced`."""
        return pooled

    def _widen(self, pooled: Any, old: Schema, new: Schema) -> Any:
        """Restate a reduced fit for a schema with more levels, if the model has categories."""
        return pooled

    def _fit_batch(self, rows: Batch) -> Self:
        return self._for_batch().fit(*rows)

    def _for_batch(self) -> Self:
        return clone(self)

    def _enough_rows(self, rows: Batch) -> int:
        return ROWS_A_FEATURE * (rows[0].shape[1] + 1)

    def _is_small(self, rows: Batch) -> bool:
        """Say whether a batch should be held until later ones have added to it."""
        return len(rows[0]) < min(self._enough_rows(rows), self._most_rows_held)

    def _degeneracies(self) -> list[str]:
        """Return the notes that `fit` would give on the adopted fit and the counts of rows."""
        return []

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch, which counts as a shard and is never needed again.

        Each batch gets a robust fit of its own, and the model pools the fits that agree with the
        majority of all rows so far. A batch with under ten rows a feature is held until later
        ones have made up the number. After `fit`, the earlier rows count as one batch.
        `shards_` lists the latest 1,000 batches.
        """
        return self._learn_batch(X, y, sample_weight)

    def _learn_batch(self, X: Any, *roles: Any) -> Self:
        history = self._resume()
        rows = _joined(history.held, self._aligned(X, *roles), self._most_rows_held)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", QuorumWarning)
                batch = self._fit_batch(rows)
        except TooFewRows:
            self.history_ = replace(
                history, held=rows if len(rows[0]) < self._most_rows_held else None
            )
            return self
        with single_threaded_blas():
            schema, history = self._widened(history, batch.schema_)
            pooling = self._pooling(schema)
            latest = history.including(
                batch, self._widen(batch._reduced(), batch.schema_, schema), pooling
            )
            fit = self._expanded(latest.stream.fit(pooling), pooling)
        self._publish(schema, fit, latest, batch)
        self.history_ = replace(history, held=rows) if self._is_small(rows) else latest
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "schema_")

    def _resume(self) -> _History:
        if hasattr(self, "history_"):
            return self.history_
        if hasattr(self, "schema_"):
            return _History().including(self, self._reduced(), self._pooling(self.schema_))
        return _History()

    def _aligned(self, X: Any, *roles: Any) -> Batch:
        """Return a batch whose columns are those of the earlier ones, in their order."""
        table = as_table(X)
        if isinstance(table, pd.DataFrame):
            names = [role for role in roles if isinstance(role, str)]
            roles = tuple(table[role] if isinstance(role, str) else role for role in roles)
            table = table.drop(columns=names)
            if hasattr(self, "feature_names_in_"):
                absent = [name for name in self.feature_names_in_ if name not in table.columns]
                if absent:
                    raise ValueError(f"This batch lacks the columns {absent}. Add or rename them.")
                table = table[self.feature_names_in_]
        if table.shape[1] != getattr(self, "n_features_in_", table.shape[1]):
            raise ValueError(
                f"X has {table.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return table, *roles

    def _widened(self, history: _History, batch: Schema) -> tuple[Schema, _History]:
        old = getattr(self, "schema_", batch)
        new = batch  # A formula's batch is fitted with all the levels so far.
        if not batch.expansion:
            new = replace(old, features=tuple(map(Column.joined, old.features, batch.features)))
        if new != old:
            groups = [replace(g, fit=self._widen(g.fit, old, new)) for g in history.stream.groups]
            history = replace(history, stream=replace(history.stream, groups=tuple(groups)))
        return new, history

    def _publish(self, schema: Schema, fit: Any, history: _History, batch: Any) -> None:
        self._forget()
        self._adopt_schema(history.counted(schema))
        self._adopt(fit)
        self._labels, self._roll = [number for number, _, _ in history.listed], history.roll()
        self.n_rows_, self.n_missing_, self.n_outliers_ = history.totals
        self.n_rounds_, self.bytes_sent_ = batch.n_rounds_, batch.bytes_sent_
        self.notes_ = [*history.notes, *roll_notes(self._labels, self._roll), *self._degeneracies()]
        for note in batch._input_notes:
            warn(note)
        if self._roll[-1].status == "rejected":
            # One fixed text, so that Python shows it once and not for every batch.
            message = "A batch disagrees with most batches so far, and is left out: see shards_."
            warn(message)


def _joined(held: Batch | None, batch: Batch, most: int) -> Batch:
    """Put a batch after the held rows. Small ones are copied: the caller may reuse its arrays."""
    parts = [batch] if held is None else [held, batch]
    if held is None and len(batch[0]) >= most:
        return batch
    tables, targets, *measures = zip(*parts, strict=True)

    def filled(pieces: Sequence[Any], role: str) -> Any:
        if all(one is None for one in pieces):
            return None
        pairs = zip(pieces, tables, strict=True)
        return _stacked(
            [one_a_row(1 if one is None else one, len(rows), role) for one, rows in pairs]
        )

    y = None if batch[1] is None else _stacked(targets)
    return (
        _stacked(tables),
        y,
        *(filled(own, role) for own, role in zip(measures, _MEASURES, strict=False)),
    )


def _stacked(parts: Sequence[Any]) -> Any:
    """Copy arrays or pandas objects end to end. Names, row labels and missing cells survive."""
    if any(isinstance(part, SparseRows) for part in parts):
        return SparseRows.stacked(parts)
    parts = [to_pandas(part) for part in parts]
    if {type(part) for part in parts} in ({pd.Series}, {pd.DataFrame}):
        return pd.concat(parts)
    return np.concatenate([np.asarray(part) for part in parts])
