"""What all estimators share: running the driver, and reporting on the shards."""

from collections.abc import Callable, Sequence
from contextlib import closing
from copy import copy
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from quorumfit.contracts import Block, Floats, Layout, Model, Outcome, ParameterError
from quorumfit.data.encoding import Request, TargetKind
from quorumfit.data.schema import Schema
from quorumfit.data.source import Source, is_dask, map_rows, open_source, rows_to_score
from quorumfit.engines import open_engine
from quorumfit.engines.blas import single_threaded_blas
from quorumfit.engines.threads import ThreadEngine
from quorumfit.estimators.roll import COLUMNS, roll_call, roll_notes
from quorumfit.estimators.warning import warn
from quorumfit.rounds.driver import fit_by_quorum
from quorumfit.rounds.quorum import Quorum


class QuorumEstimator(BaseEstimator):
    """An estimator that the driver fits. A subclass supplies the model and adopts its fit."""

    _targets: ClassVar[TargetKind] = "none"

    n_shards: int | str
    fusion: str
    engine: Any
    timeout: float | None
    random_state: Any
    #: The notes on the last fit's cells. A stream passes these on, and no others.
    _input_notes: Sequence[str] = ()

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> Model[Any]:
        """Return the coordinator's side of a new fit."""
        raise NotImplementedError

    def _with_roles(
        self, schema: Schema, layout: Layout, source: Source, request: Request
    ) -> Schema:
        """Add any columns that predictions need beside the features."""
        return schema

    def _with_formula(
        self, schema: Schema, layout: Layout, source: Source, request: Request, quorum: Quorum
    ) -> tuple[Schema, Layout]:
        """Have the shards present the terms of the request's formula."""
        raise NotImplementedError

    def _check_size(self, schema: Schema, layout: Layout, n_rows: int, is_weighted: bool) -> None:
        """Refuse, before the first round, a table whose shape alone rules out a fit."""

    def _adopt(self, fit: Any) -> None:
        """Set the fitted attributes. `schema_` is already set."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, shards: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, Dask collection, path, list of paths or Files
            Of shape (n_rows, n_features). Each file or Dask partition is a shard.
            Rows with a missing or infinite value are left out and counted in `n_missing_`,
            except by PCA and covariance, which fit them too.
        y : array of shape (n_rows,) or column name, optional
            The target, for the estimators that have one. A formula finds its own in X.
        sample_weight : array of shape (n_rows,) or column name, optional
            How many rows each row stands for.
        shards : array of shape (n_rows,) or column name, optional
            The node that holds each row. Without it the rows are dealt out at random.
        """
        return self._fit_request(X, self._request(y, sample_weight, shards))

    def _request(self, y: Any, sample_weight: Any, shards: Any) -> Request:
        self._check_parameters()
        seed = self._seed()
        return Request(y, sample_weight, shards, self._targets, self.n_shards, seed, self.engine)

    def _fit_request(self, X: Any, request: Request) -> Self:
        source = open_source(X, request)
        with closing(open_engine(self.engine, is_dask(X))) as engine, single_threaded_blas():
            quorum = Quorum(engine, source.labels, self.timeout)
            schema, layout = source.open(quorum)
            quorum.verified |= engine.is_local
            quorum.in_process = isinstance(engine, ThreadEngine)
            schema = self._with_roles(schema, layout, source, request)
            if source.formula:
                schema, layout = self._with_formula(schema, layout, source, request, quorum)
            model = self._model(schema, layout, len(quorum.labels), request.seed)
            if quorum.n_rows:
                self._check_size(
                    schema, layout, sum(quorum.n_rows.values()), request.weights is not None
                )
            outcome = fit_by_quorum(
                model,
                quorum,
                refine=getattr(self, "refine", False),
                with_mask=source.in_memory,
            )
        if source.bundles and outcome.sites:  # A site that was never heard has only its size.
            counts = outcome.sites.counts
            counts[:, 0] = np.where(counts.any(axis=1), counts[:, 0], source.bundles.n_rows)
        self._forget()
        self._adopt_schema(schema)
        self._adopt(outcome.fit)
        if source.in_memory:
            self.outlier_mask_ = source.outlier_mask(outcome.tallies)
        if source.notes:
            self._input_notes = list(source.notes)
        self._report(source.labels, quorum, outcome, [*source.notes, *engine.notes])
        return self

    @property
    def shards_(self) -> pd.DataFrame:
        """One row a shard: its size, its share of outliers, its status and the reason."""
        self._require_fit()
        labels = pd.Index(self._labels, name="shard", tupleize_cols=False)
        return pd.DataFrame(self._roll, index=labels, columns=COLUMNS)

    def _check_parameters(self) -> None:
        n_shards, timeout = self.n_shards, self.timeout
        self._require(
            "n_shards",
            n_shards == "auto" or (isinstance(n_shards, Integral) and int(n_shards) > 0),
            '"auto" or a positive whole number',
        )
        self._require("fusion", self.fusion in ("median", "mean"), '"median" or "mean"')
        self._require(
            "timeout",
            timeout is None or (isinstance(timeout, Real) and timeout > 0),
            "None or a positive number of seconds",
        )
        share = getattr(self, "max_outliers", 0.5)
        self._require(
            "max_outliers", isinstance(share, Real) and 0 <= float(share) <= 0.5, "from 0 to 0.5"
        )

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ParameterError(name, wanted, getattr(self, name))

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state) % 2**32
        if isinstance(self.random_state, np.random.Generator):
            return int(self.random_state.integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self.__dict__.pop("_input_notes", None)

    def _adopt_schema(self, schema: Schema) -> None:
        self.schema_ = schema
        self.n_features_in_ = schema.n_inputs
        if schema.named and not (schema.expansion and schema.expansion.n_unnamed):
            self.feature_names_in_ = np.array([c.name for c in schema.features], dtype=object)

    def _report(
        self, labels: list[Any], quorum: Quorum, outcome: Outcome[Any], notes: list[str]
    ) -> None:
        self._labels = labels
        self._roll = roll_call(quorum, outcome)
        tallies = outcome.tallies.values()
        self.n_rows_ = sum(tally.n_rows for tally in tallies)
        self.n_missing_ = sum(tally.n_missing for tally in tallies)
        self.n_outliers_ = sum(tally.n_outliers for tally in tallies)
        self.n_rounds_ = quorum.n_rounds
        self.bytes_sent_ = quorum.bytes_sent
        self.notes_ = [*notes, *roll_notes(labels, self._roll), *outcome.notes]
        for note in self.notes_:
            warn(note)

    def _require_fit(self) -> None:
        if not hasattr(self, "schema_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _map_rows(
        self, function: Callable[[Block], NDArray[Any]], X: Any, y: Any = None, **beside: Any
    ) -> Any:
        """Apply a picklable function of a block to any kind of input. Check the fit first."""
        return map_rows(function, self.schema_, X, y, type(self).__name__, **beside)

    def _rows_to_score(
        self, function: Callable[[Block], Floats], X: Any, y: Any, weights: Any, **beside: Any
    ) -> tuple[Floats, Floats]:
        """Like `_map_rows`, but gather the complete rows' results, and their weights."""
        return rows_to_score(function, self.schema_, X, y, type(self).__name__, weights, **beside)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_clone__(self) -> Self:
        # An engine is a live connection: clones share it, since it cannot be copied.
        detached = copy(self)
        clone = BaseEstimator.__sklearn_clone__(detached)
        clone.engine = self.engine
        return clone

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if not isinstance(self.engine, int):
            state["engine"] = None
        return state
