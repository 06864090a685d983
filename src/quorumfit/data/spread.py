"""Rows that stay where they are, in files or Dask partitions, as shards."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from quorumfit.contracts import Answer, Block, Layout, Panel, Question, Tally
from quorumfit.data.batches import Batch, Plan, Portion, join, no_rows
from quorumfit.data.census import Census, Count, agree, in_order, refuse_many_groups
from quorumfit.data.options import AmbiguousError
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

    def relabel(self, labels: list[Any], moved: Mapping[int, int]) -> None:
        """Start again with other shards, keeping the faults of the old positions in `moved`."""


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

    def __call__(self, holding: Holding) -> "SpreadShard":
        return SpreadShard(holding, self.plan, self.schema)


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


class SpreadSource:
    """Input whose shards load their own rows."""

    in_memory = False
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
            n_rows = self._regroup(panel, plan)
        panel.seat(self._holdings, n_rows)
        panel.view = Encoding(plan, schema)
        return schema, layout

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

    def _regroup(self, panel: Roster, plan: Plan) -> dict[int, int]:
        """Make a shard of each group, and keep a place after them for each input that failed."""
        assert plan.group is not None
        homes: dict[Any, dict[int, int]] = defaultdict(dict)
        for at, count in self._counts.items():
            for group, n_rows in count.levels[-1].items():
                homes[group][at] = n_rows
        refuse_many_groups(plan.group, len(homes))
        groups, old = in_order(homes, plan.group.levels, plan.in_files), self._holdings
        failed = [at for at in range(len(self.labels)) if at not in old]
        self.labels = [*groups.values(), *(self.labels[at] for at in failed)]
        panel.relabel(self.labels, {at: len(groups) + i for i, at in enumerate(failed)})
        stash = next(iter(old.values())).stash
        self._holdings = {
            place: Holding([part for at in homes[group] for part in old[at].portions], stash, group)
            for place, group in enumerate(groups)
        }
        return {place: sum(homes[group].values()) for place, group in enumerate(groups)}
