"""Rows as one node can encode them alone, before the shards have agreed on levels."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.contracts import Block
from quorumfit.data.bundles import Bundles, Bundling, order_by_site
from quorumfit.data.encoding import check_weights
from quorumfit.data.formula.binding import Formula
from quorumfit.data.schema import (
    MAX_GROUPS,
    MAX_SITES,
    Column,
    Kind,
    Schema,
    Unseen,
    recode,
    site_codes,
)
from quorumfit.data.series import factorize
from quorumfit.data.strays import StraysByColumn


@dataclass(frozen=True)
class Plan:
    """The columns to read, and their roles."""

    features: tuple[Column, ...]
    targets: tuple[Column, ...] = ()
    labelled: bool = False  # the targets are classes, whatever they are stored as
    weight: Column | None = None
    group: Column | None = None  # names each row's shard
    named: bool = True
    in_files: bool = False  # people may have typed the text, so its levels are matched loosely
    exposure: Column | None = None
    bundling: Bundling = "never"
    bundles: Bundles | None = None  # of the groups, once they are counted
    formula: Formula | None = field(default=None, compare=False)  # which chose the features

    @property
    def most_groups(self) -> int:
        return MAX_GROUPS if self.bundling in ("never", "narrow") else MAX_SITES

    @property
    def numbers(self) -> list[Column]:
        return [column for column in self.features if not column.is_words]

    @property
    def others(self) -> list[tuple[Column, bool]]:
        """The columns of `Batch.others`, each with whether it is held as levels."""
        return [
            *((column, True) for column in self.features if column.is_words),
            *((column, self.labelled) for column in self.targets),
            *([(self.exposure, False)] if self.exposure else []),
            *([(self.weight, False)] if self.weight else []),
            *([(self.group, True)] if self.group else []),
        ]

    def retyped(self, kinds: Mapping[Hashable, Kind]) -> "Plan":
        """Read some features or classes as other kinds."""

        def some(columns: tuple[Column, ...]) -> tuple[Column, ...]:
            return tuple(Column(c.name, kinds[c.name]) if c.name in kinds else c for c in columns)

        targets = some(self.targets) if self.labelled else self.targets
        return replace(self, features=some(self.features), targets=targets)


class Coded(NamedTuple):
    """A column as positions among its own levels, -1 where missing."""

    codes: NDArray[np.int32]
    levels: list[Any]

    @classmethod
    def of(cls, cells: Any) -> "Coded":
        """Encode any column."""
        codes, levels = factorize(pd.Series(cells, copy=False))
        return cls(codes.astype(np.int32), levels)

    def counts(self) -> dict[Any, int]:
        """Count the rows of each level that occurs."""
        counts = np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:].tolist()
        return {level: count for level, count in zip(self.levels, counts, strict=True) if count}


@dataclass(frozen=True)
class Batch:
    """A bounded run of rows."""

    numbers: NDArray[Any]  # the numeric features, side by side
    others: list[Any]  # an array or a `Coded` for each of `Plan.others`
    strays: StraysByColumn = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def n_bytes(self) -> int:
        sizes = (c.codes.nbytes if isinstance(c, Coded) else c.nbytes for c in self.others)
        return self.numbers.nbytes + sum(sizes)

    def take(self, rows: NDArray[np.intp]) -> "Batch":
        """Copy some rows."""
        others = [
            Coded(cells.codes[rows], cells.levels) if isinstance(cells, Coded) else cells[rows]
            for cells in self.others
        ]
        return Batch(self.numbers[rows], others)

    def groups(self, plan: Plan) -> Coded:
        """Return the shard that each row names."""
        assert plan.group is not None
        if strays := self.strays.get(plan.group.name):
            raise strays.refusal(plan.group.name, len(self), plan.in_files)
        if (self.others[-1].codes < 0).any():
            raise ValueError(
                f"Column {plan.group.name!r} names the shards, but some of its cells are empty. "
                "Name the shard of every row."
            )
        return self.others[-1]

    def by_group(self, plan: Plan) -> Iterator[tuple[Any, "Batch"]]:
        """Divide the rows by the shard that they name, keeping their order.

        In a bundle's rows, the column of groups becomes an array of their sites.
        """
        if plan.group is None:
            yield None, self
            return
        codes, labels = self.groups(plan)
        whole, labels = self, list(labels)
        if plan.bundles:
            sites, edges = plan.bundles.sites_of(labels), plan.bundles.edges
            whole = replace(self, others=[*self.others[:-1], sites[codes]])
            codes = np.searchsorted(edges[1:], sites, "right").astype(np.int32)[codes]
            labels = list(range(len(edges) - 1))
        ends = np.bincount(codes, minlength=len(labels)).cumsum()
        uncounted = self.strays
        for label, rows in zip(labels, np.split(order_by_site(codes), ends), strict=False):
            if len(rows):
                some = whole if len(rows) == len(self) else whole.take(rows)
                yield label, replace(some, strays=uncounted)
                uncounted = {}

    def encode(self, plan: Plan, schema: Schema, unseen: Unseen | None = None) -> Block:
        """Give the levels the codes that all shards share."""
        cells = iter(self.others)
        codes = np.empty((len(self), len(schema.categories)), np.int32)
        for at, column in enumerate(schema.categories):
            own, levels = next(cells)
            codes[:, at] = recode(column, own, levels, unseen)
        targets = np.empty((len(self), len(plan.targets)))
        for at, column in enumerate(schema.targets[: len(plan.targets)]):
            targets[:, at] = recode(column, *next(cells)) if plan.labelled else next(cells)
        if plan.labelled:
            targets[targets < 0] = np.nan
        exposures, sites = np.asarray(next(cells), np.float64) if plan.exposure else None, None
        if plan.group and schema.site:
            sites = site_codes(schema.site, *self.others[-1])
        rows = np.arange(len(self))
        return Block(self.numbers, codes, targets, self.weights(plan), rows, sites, exposures)

    def weights(self, plan: Plan) -> NDArray[np.float64] | None:
        """Return the rows' weights, if they have any."""
        cells = plan.weight and self.others[-2 if plan.group else -1]
        return check_weights(cells, len(self))


class Portion(Protocol):
    """Rows that can be loaded again anywhere: a stretch of a file, or a Dask partition."""

    key: Any  # hashable, and unique within a fit
    #: By key, the Dask futures that it is made from. An engine fills in their values.
    inputs: dict[Hashable, Any]

    @property
    def is_costly(self) -> bool:
        """Whether loading it takes much longer than reading it back from a scratch file."""

    def batches(self, plan: Plan) -> Iterator[Batch]:
        """Load the rows in order."""

    def peek(self, plan: Plan) -> tuple[int, bool] | None:
        """Return the number of rows and whether they are float32, if that needs no loading."""


def side_by_side(columns: Sequence[NDArray[Any]], n_rows: int) -> NDArray[Any]:
    """Join columns into a matrix, each of them contiguous."""
    return np.stack(columns).T if columns else np.empty((n_rows, 0))


def join(blocks: Sequence[Block]) -> Block:
    """Put whole blocks end to end."""
    if len(blocks) == 1:
        return blocks[0]
    parts = {
        name: [vars(one)[name] for one in blocks] for name in vars(blocks[0]) if name != "rows"
    }
    cells: Any = {
        name: None if own[0] is None else np.concatenate(own) for name, own in parts.items()
    }
    return Block(**cells, rows=np.arange(len(cells["numbers"])))


def no_rows(plan: Plan) -> Batch:
    """Return an empty batch."""
    others = [
        Coded(np.empty(0, np.int32), []) if coded else np.empty(0) for _, coded in plan.others
    ]
    return Batch(np.empty((0, len(plan.numbers))), others)
