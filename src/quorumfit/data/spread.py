"""Rows that stay where they are, in files or Dask partitions, as shards."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd

from quorumfit.contracts import Answer, Block, Layout, Panel, Question, Shard, Tally
from quorumfit.data.batches import Batch, Plan, Portion, join, no_rows
from quorumfit.data.bundles import Bundles, order_by_site
from quorumfit.data.census import Census, Count, agree, in_order, refuse_many_groups
from quorumfit.data.formula.binding import Formula
from quorumfit.data.memory import MemoryShard
from quorumfit.data.options import AmbiguousError
from quorumfit.data.pieces import ConvertedShard, compact
from quorumfit.data.sampling import sample_positions
from quorumfit.data.schema import Schema
from quorumfit.data.stash import Stash

#: Two fifths of the shards, each overstating its size by this much, still hold a minority of rows.
_CREDIBLE_EXCESS = 1.25


class Roster(Panel, Protocol):
    """A panel whose shards are still being found out."""

    verified: bool
    view: Callable[[Any], Any] | None

    def errors(self) -> list[BaseException]:
        """Return what the shards that failed last raised."""


@dataclass(frozen=True)
class Holding:
    """The rows of one shard, wherever it is sent: some portions, or one group's rows in them."""

    portions: Sequence[Portion]
    stash: Stash
    group: Any = None

    @property
    def inputs(self) -> list[dict[Hashable, Any]]:
        """The slots that an engine fills with the values of Dask futures."""
        return [portion.inputs for portion in self.portions if portion.inputs]

    def batches(self, plan: Plan) -> Iterator[Batch]:
        for portion in self.portions:
            yield from self.stash.batches(portion, plan, self.group)


@dataclass(frozen=True)
class Encoding:
    """What the shards agreed. It travels with each question, and makes a holding a `Shard`."""

    plan: Plan
    schema: Schema
    conversion: tuple[Callable[[Block], Block], int] | None = None  # of a `ConvertedShard`

    def __call__(self, holding: Holding) -> Shard:
        bundles, at = self.plan.bundles, holding.group
        is_bundle = bundles and bundles.edges[at + 1] - bundles.edges[at] > 1
        shard = (SpreadBundle if is_bundle else SpreadShard)(holding, self.plan, self.schema)

        def keep(key: Hashable, make: Callable[[], Block]) -> Block:
            return holding.stash.sample((holding.portions[0].key, at, key), make)

        return ConvertedShard(shard, *self.conversion, keep) if self.conversion else shard


@dataclass(frozen=True)
class SpreadShard:
    """A holding, encoded."""

    holding: Holding
    plan: Plan
    schema: Schema

    def blocks(self) -> Iterator[Block]:
        for batch in self.holding.batches(self.plan):
            yield batch.encode(self.plan, self.schema)

    def sample(self, size: int, seed: int) -> Block:
        holding = self.holding
        key = (holding.portions[0].key, holding.group, size, seed)
        return holding.stash.sample(key, lambda: self._draw(size, seed))

    def _draw(self, size: int, seed: int) -> Block:
        holding, plan = self.holding, self.plan
        n_rows = sum(holding.stash.count(part, plan, holding.group) for part in holding.portions)
        positions, start, taken = sample_positions(n_rows, size, seed), 0, []
        for batch in holding.batches(plan):
            first, last = np.searchsorted(positions, [start, start + len(batch)])
            taken.append(batch.take(positions[first:last] - start))
            start += len(batch)
        return join([batch.encode(plan, self.schema) for batch in taken or [no_rows(plan)]])


class SpreadBundle(SpreadShard):
    """A holding of several sites, whose rows are gathered into one block."""

    def blocks(self) -> Iterator[Block]:
        batches = list(self.holding.batches(self.plan))
        sites = np.concatenate([batch.others[-1] for batch in batches])
        block = join([batch.encode(self.plan, self.schema) for batch in batches])
        yield replace(block, rows=order_by_site(sites), sites=sites)

    def _draw(self, size: int, seed: int) -> Block:
        return compact(MemoryShard(next(self.blocks())).sample(size, seed))


class SpreadSource:
    """Input whose shards load their own rows."""

    in_memory = False
    bundles: Bundles | None = None
    is_dealt = False
    site_name: Any = None
    formula: Formula | None = None
    held: Any = None  # Dask frees a persisted collection once nothing refers to it

    def __init__(
        self,
        labels: list[Any],
        portions: Sequence[Sequence[Portion]],
        plan: Callable[["SpreadSource", Roster], Plan],
        *,
        n_rows: Sequence[int] | None = None,
        extents: Sequence[float] | None = None,
    ) -> None:
        """`n_rows` are the shards' sizes if known, and `extents` anything in proportion to them."""
        self.labels = labels
        self.notes: list[str] = []
        stash = Stash()
        self._holdings = {at: Holding(some, stash) for at, some in enumerate(portions)}
        self._plan = plan
        self._n_rows = None if n_rows is None else dict(enumerate(n_rows))
        self._extents = n_rows or extents or [1] * len(labels)
        self._counts: dict[int, Count] = {}

    def open(self, panel: Roster) -> tuple[Schema, Layout]:
        def take(census: Census) -> list[Count]:
            self._counts = self.canvass(panel, census, "count")
            return list(self._counts.values())

        plan, schema, layout = agree(self._plan(self, panel), take, self.notes)
        n_rows = {at: count.n_rows for at, count in self._counts.items()}
        densities = np.array([n / max(self._extents[at], 1) for at, n in n_rows.items() if n])
        panel.verified = bool(densities.max() <= _CREDIBLE_EXCESS * np.median(densities))
        if plan.group:
            n_rows, self.site_name = self._regroup(panel, plan, schema.n_terms), plan.group.name
        if self.bundles:
            plan = replace(plan, bundles=self.bundles)
            layout = replace(layout, bundles=self.bundles.edges)
        panel.seat(self._holdings, n_rows)
        self._encoding = panel.view = Encoding(plan, schema)
        self.formula = plan.formula
        return schema, replace(layout, is_dealt=self.is_dealt and not plan.group)

    def convert(self, panel: Roster, function: Callable[[Block], Block], n_columns: int) -> None:
        panel.view = replace(self._encoding, conversion=(function, n_columns))

    def canvass(self, panel: Roster, question: Question[Answer], stage: str) -> dict[int, Answer]:
        """Ask something that every later round builds on, and so drop whoever gives no answer."""
        panel.seat(self._holdings, self._n_rows)
        try:
            answers = panel.ask(question, stage)
        finally:
            # Nothing is wrong with such a file, so leaving it out would lose good rows.
            for error in panel.errors():
                if isinstance(error, AmbiguousError):
                    raise error from None
        self._holdings = {at: self._holdings[at] for at in answers.shards}
        return dict(zip(answers.shards, answers.values, strict=True))

    def outlier_mask(self, tallies: Mapping[int, Tally]) -> None:
        """Flags would grow with the rows, so they stay where the rows are."""

    def _regroup(self, panel: Roster, plan: Plan, n_terms: int) -> dict[int, int]:
        """Make a shard of each group or bundle, and keep a place for each input that failed."""
        assert plan.group is not None
        seen = {at: count.levels[-1] for at, count in self._counts.items()}
        refuse_many_groups(plan, len(keys := set().union(*seen.values())))
        groups, old = in_order(keys, plan.group.levels, plan.in_files), self._holdings
        index = pd.Index(list(groups), object, tupleize_cols=False)
        sites = {
            at: index.get_indexer(pd.Index(list(own), object, tupleize_cols=False))
            for at, own in seen.items()
        }
        n_rows = np.zeros(len(groups), np.intp)
        for at, own in seen.items():
            n_rows[sites[at]] += np.fromiter(own.values(), np.intp)
        names = list(groups.values())
        failed = [at for at in range(len(self.labels)) if at not in old]
        lost = [self.labels[at] for at in failed]
        self.labels = [*names, *lost]
        held, edges = list(groups), np.arange(len(groups) + 1)
        if bundles := Bundles.of(held, n_rows, n_terms, plan.bundling):
            self.bundles, names, edges = bundles, bundles.named(names), np.array(bundles.edges)
            held = list(range(len(names)))
        panel.relabel([*names, *lost], {at: len(names) + i for i, at in enumerate(failed)})
        portions: list[list[Portion]] = [[] for _ in held]
        for at, own in sites.items():
            for place in np.unique(np.searchsorted(edges[1:], own, "right")):
                portions[place] += old[at].portions
        stash = next(iter(old.values())).stash
        self._holdings = {at: Holding(portions[at], stash, one) for at, one in enumerate(held)}
        return dict(enumerate(np.add.reduceat(n_rows, edges[:-1]).tolist()))
