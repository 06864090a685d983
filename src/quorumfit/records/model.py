"""The record of a whole model, and its conversions to and from an estimator."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from quorumfit.data.formula.binding import Formula
from quorumfit.data.formula.expansion import Expansion
from quorumfit.data.schema import Column, Schema
from quorumfit.estimators.formula import expansion_of
from quorumfit.estimators.roll import Entry
from quorumfit.records.cells import CellRecord
from quorumfit.records.linear import LinearRecord
from quorumfit.records.parts import Count, Record, require
from quorumfit.records.scatter import ScatterRecord

FitRecord = LinearRecord | ScatterRecord | CellRecord


class Variable(Record, frozen=True):
    """A column. A date counts as seconds since 1970."""

    name: Any
    kind: Literal["number", "date", "category"]
    levels: list[Any]
    counts: tuple[Count, ...] = ()  # each level's rows in the fit, if they are known


class Terms(Record, frozen=True):
    """A formula as its fit has fixed it. Each factor is text, which is checked and never run."""

    text: str
    targets: tuple[str, ...]
    terms: tuple[tuple[str, ...], ...]
    has_intercept: bool
    has_classes: bool
    flags: tuple[str, ...]
    numerals: tuple[str, ...]
    n_unnamed: Count
    states: dict[str, tuple[float, ...]]  # the knots and centres, by the text of their basis

    @classmethod
    def of(cls, expansion: Expansion) -> Self:
        own = {name: getattr(expansion.formula, name) for name in cls.__struct_fields__[:-1]}
        return cls(**own, states=dict(expansion.states))

    def restored(self, schema: Schema) -> Expansion:
        own = {name: getattr(self, name) for name in self.__struct_fields__[:-1]}
        expansion = Expansion(
            Formula(**own, is_bound=True), schema.features, schema.targets, self.states
        )
        expansion.check()
        return expansion


class Variables(Record, frozen=True):
    """The columns of a model."""

    features: list[Variable]
    targets: list[Variable]
    named: bool  # input is matched by name, and not by position
    #: With site effects, the first so many shards are the sites, which this column may have named.
    n_sites: Count = 0
    site: str | None = None
    has_exposure: bool = False
    exposure: str | None = None
    formula: Terms | None = None

    @classmethod
    def of(cls, schema: Schema) -> Self:
        features, targets = (
            [Variable(c.name, c.kind, list(c.levels), c.counts) for c in columns]  # type: ignore[arg-type]
            for columns in (schema.features, schema.targets)
        )
        site, exposure = schema.site or Column(None), schema.exposure or Column(None)
        beside: Any = len(site.levels), site.name, schema.exposure is not None, exposure.name
        expansion = expansion_of(schema)
        beside += (Terms.of(expansion) if expansion else None,)
        return cls(features, targets, schema.named, *beside)

    def restored(self, shards: list["Shard"]) -> Schema:
        features, targets = (
            tuple(Column(c.name, c.kind, tuple(c.levels), c.counts) for c in columns)
            for columns in (self.features, self.targets)
        )
        sites = tuple(shard.label for shard in shards[: self.n_sites])
        site = Column(self.site, "category", sites) if sites else None
        exposure = Column(self.exposure) if self.has_exposure else None
        schema = Schema(features, targets, self.named, site, exposure)
        return replace(schema, expansion=self.formula.restored(schema)) if self.formula else schema

    def check(self) -> None:
        require(self.features, "it has no features")
        require(len({c.name for c in self.features}) == len(self.features), "a column is repeated")
        for column in (*self.features, *self.targets):
            hash(column.name)  # A name that is a list raises.
            is_category = column.kind == "category"
            require(is_category == bool(column.levels), "a column's levels do not suit its kind")
            require(len(set(column.levels)) == len(column.levels), "a level is repeated")
            require(len(column.counts) in (0, len(column.levels)), "its levels are miscounted")


class Shard(Record, frozen=True):
    """A row of `shards_`."""

    label: Any
    rows: Count
    missing: Count
    outliers: Count
    outlier_share: float
    status: Literal["ok", "rejected", "failed", "late"]
    reason: str

    def restored(self) -> Entry:
        counts = self.rows, self.missing, self.outliers
        return Entry(*counts, self.outlier_share, self.status, self.reason)


class Counts(Record, frozen=True):
    """The estimator's attributes of these names."""

    n_rows: Count
    n_missing: Count
    n_outliers: Count
    n_rounds: Count
    bytes_sent: Count


class ModelRecord(Record, frozen=True):
    """All that a fitted model knows. It holds no training row."""

    kind: str
    parameters: dict[str, Any]  # one that is absent has its default
    schema: Variables
    shards: list[Shard]
    counts: Counts
    notes: list[str]
    fit: FitRecord

    @classmethod
    def of(cls, model: Any, kind: str, fit_record: type[FitRecord]) -> Self:
        """Describe a fitted estimator. The record shares its arrays."""
        parameters = model.get_params(deep=False)
        parameters.pop("engine", None)
        if hasattr(parameters.get("random_state"), "random"):  # A generator's state is no setting.
            parameters["random_state"] = None
        pairs = zip(model._labels, model._roll, strict=True)
        return cls(
            kind=kind,
            parameters=parameters,
            schema=Variables.of(model.schema_),
            shards=[Shard(label, **entry._asdict()) for label, entry in pairs],
            counts=Counts(*(getattr(model, f"{name}_") for name in Counts.__struct_fields__)),
            notes=list(model.notes_),
            fit=fit_record.of(model._fit),
        )

    def restored(self, estimator: type) -> Any:
        """Return the fitted estimator. A record from outside must have passed `check`."""
        model, schema = estimator(**self.parameters, engine=None), self.schema.restored(self.shards)
        model._check_parameters()
        model._adopt_schema(schema)
        with np.errstate(all="ignore"):
            model._adopt(self.fit.restored(schema))
        model._labels = [shard.label for shard in self.shards]
        model._roll = [shard.restored() for shard in self.shards]
        model.notes_ = list(self.notes)
        for name in Counts.__struct_fields__:
            setattr(model, f"{name}_", getattr(self.counts, name))
        return model

    def check(self) -> None:
        """Refuse a record that contradicts itself."""
        require(self.shards and self.counts.n_rows, "it has no shard or no row")
        self.schema.check()
        require(isinstance(self.fit, LinearRecord) or not self.schema.formula, "it has a formula")
        self.fit.check(self.schema.restored(self.shards), len(self.shards))
