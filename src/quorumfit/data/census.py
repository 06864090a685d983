"""The shards count their rows and list their levels, and the coordinator merges the lists."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quorumfit.contracts import BadReply, Layout
from quorumfit.data.batches import Batch, Plan
from quorumfit.data.encoding import heaviest, layout_of
from quorumfit.data.kinds import FEW_NUMBERS, kind_of_levels
from quorumfit.data.options import option
from quorumfit.data.schema import (
    MAX_LEVELS,
    Column,
    Kind,
    Schema,
    fold_level,
    refuse_identifier,
    refuse_many_levels,
    sorted_levels,
    spell,
)
from quorumfit.data.strays import StraysByColumn, added, refuse_many, stray_notes


@dataclass(frozen=True)
class Count:
    """What one shard holds."""

    n_rows: int
    levels: list[dict[Any, int]]  # rows a level, for each of `Plan.others`; empty for numbers
    single_precision: bool
    max_weight: float
    strays: StraysByColumn


@dataclass(frozen=True)
class Census:
    """Asks each shard for a `Count`."""

    plan: Plan
    is_final: bool  # no column of numbers can still prove to be levels

    def __call__(self, shard: Any) -> Count:
        plan = self.plan
        if not plan.weight and not any(coded for _, coded in plan.others):
            known = [portion.peek(plan) for portion in shard.portions]
            if all(known):
                n_rows, singles = zip(*known, strict=True)
                return Count(sum(n_rows), [{} for _ in plan.others], all(singles), 1.0, {})
        return self.count(shard.batches(plan))

    def count(self, batches: Iterable[Batch]) -> Count:
        """Count rows that are at hand."""
        plan, columns = self.plan, self.plan.others
        levels: list[Counter[Any]] = [Counter() for _ in columns]
        strays: StraysByColumn = {}
        n_rows, single_precision, max_weight = 0, False, 0.0
        for batch in batches:
            n_rows += len(batch)
            strays = added([strays, batch.strays])
            single_precision |= batch.numbers.dtype == np.float32
            max_weight = max(max_weight, heaviest(batch.weights(plan)))
            for (column, coded), cells, seen in zip(columns, batch.others, levels, strict=True):
                # Past the limit, what has been seen is enough to tell numbers from identifiers.
                limit = plan.most_groups if column is plan.group else MAX_LEVELS
                if coded and len(seen) <= limit:
                    seen.update(cells.counts())
                    if len(seen) > limit and not _hidden_kind(plan, column, seen):
                        _refuse_many_levels(plan, column, len(seen))
        undecided = () if self.is_final else _perhaps_levels(plan, strays)
        decided = {name: some for name, some in strays.items() if name not in undecided}
        refuse_many(decided, n_rows, plan.in_files)
        kept = [dict(seen.most_common(plan.most_groups)) for seen in levels]
        return Count(n_rows, kept, bool(single_precision), max_weight, strays)

    def screen(self, answer: Count, n_rows: int | None) -> None:
        counts = [answer.n_rows, *(n for seen in answer.levels for n in seen.values())]
        counts += [some.count for some in answer.strays.values()]
        if not all(type(count) is int and 0 <= count <= answer.n_rows for count in counts):
            raise BadReply("its counts are not counts")
        if n_rows not in (None, answer.n_rows):
            raise BadReply(f"it claims {answer.n_rows:,} rows, but holds {n_rows:,}")
        if len(answer.levels) != len(self.plan.others):
            raise BadReply("it lists the levels of other columns")
        if not 0 <= answer.max_weight <= (np.finfo(float).max if self.plan.weight else 1):
            raise BadReply("it claims an impossible weight")


def agree(
    plan: Plan, ask: Callable[[Census], Sequence[Count]], notes: list[str]
) -> tuple[Plan, Schema, Layout]:
    """Settle the columns and their levels."""
    plan, counts = _settle_kinds(plan, ask)
    n_rows = sum(count.n_rows for count in counts)
    if n_rows == 0:
        raise ValueError("The input has column names but no rows. Check the export that made it.")
    merged = _merge(plan, counts)
    notes += stray_notes(added(count.strays for count in counts))

    def category(column: Column, is_target: bool) -> Column:
        seen = merged[column]
        if column.kind == "text" and plan.in_files:
            notes.extend(_merge_spellings(column, seen))
        if column.kind == "text" and not (is_target or column.is_to_be_levels):
            refuse_identifier(column.name, len(seen), n_rows)
        refuse_many_levels(column.name, len(seen))
        # Classes are sorted whatever their declared order, since scikit-learn takes them to be.
        declared = () if is_target or column.is_to_be_levels else column.levels
        levels = in_order(seen, declared, plan.in_files)
        counts = tuple(seen[level] for level in levels)
        return Column(column.name, "category", tuple(levels.values()), counts)

    schema = Schema(
        tuple(category(c, False) if c.is_words else c.settled() for c in plan.features),
        tuple(category(c, True) if plan.labelled else c.settled() for c in plan.targets),
        plan.named,
    )
    # A minority of shards cannot coarsen the precision at which all are fitted.
    filled = [count for count in counts if count.n_rows]
    single_precision = 2 * sum(count.single_precision for count in filled) >= len(filled)
    return plan, schema, layout_of(schema, single_precision, max(c.max_weight for c in counts))


def in_order(levels: Iterable[Any], declared: Sequence[Any], in_files: bool) -> dict[Any, Any]:
    """Order levels as a DataFrame would, each with its name: a file's codes become integers."""
    levels = set(levels)
    if in_files and not declared and all(map(_is_whole, levels)):
        return {level: int(level) for level in sorted(levels, key=int)}
    listed = [level for level in declared if level in levels]
    return {level: level for level in (*listed, *sorted_levels(levels.difference(listed)))}


def _settle_kinds(
    plan: Plan, ask: Callable[[Census], Sequence[Count]]
) -> tuple[Plan, Sequence[Count]]:
    """Count the rows, and again if they show that their first few misled about a column's kind."""
    counts = ask(Census(plan, is_final=False))
    on_trial = _perhaps_levels(plan, added(count.strays for count in counts))
    if on_trial:
        plan = plan.retyped(dict.fromkeys(on_trial, "text"))
        counts = ask(Census(plan, is_final=True))
    kinds: dict[Hashable, Kind] = {}
    for column, seen in _merge(plan, counts).items():
        is_varied = column.name in on_trial and len(seen) > 2 * FEW_NUMBERS
        if kind := "number" if is_varied else _hidden_kind(plan, column, seen, on_trial):
            kinds[column.name] = kind
    if kinds:
        plan = plan.retyped(kinds)
        counts = ask(Census(plan, is_final=True))
    return plan, counts


def _perhaps_levels(plan: Plan, strays: StraysByColumn) -> list[Hashable]:
    columns = (*plan.features, *plan.targets * plan.labelled) if strays else ()
    return [c.name for c in columns if c.name in strays and strays[c.name].may_be_levels]


def _hidden_kind(
    plan: Plan, column: Column, seen: Counter[Any], on_trial: Sequence[Hashable] = ()
) -> Kind | None:
    """Return the kind of the values that a feature read as text proves to hold, if any."""
    is_open = column.kind == "text" and not column.is_to_be_levels
    if not is_open or not (column in plan.features or column.name in on_trial):
        return None
    kind = kind_of_levels(seen, list(seen.values()))
    return None if kind == "text" else kind


def _merge(plan: Plan, counts: Sequence[Count]) -> dict[Column, Counter[Any]]:
    merged: dict[Column, Counter[Any]] = {column: Counter() for column, _ in plan.others}
    for count in counts:
        for (column, _), seen in zip(plan.others, count.levels, strict=True):
            merged[column].update(seen)
    return merged


def _merge_spellings(column: Column, counts: Counter[Any]) -> list[str]:
    """Keep only the commonest spelling of each level, and say so."""
    usual: dict[str, Any] = {}
    merges = []
    for level in sorted(counts, key=lambda level: (-counts[level], level)):
        if (kept := usual.setdefault(fold_level(level), level)) != level:
            merges.append(f"{level!r} as {kept!r}")
            del counts[level]
    note = (
        f"In column {column.name!r}, read {', '.join(merges[:3])}{' and so on' * (len(merges) > 3)}"
        f". To keep them apart, pass {option('categorical', [column.name])}."
    )
    return [note] if merges else []


def _is_whole(level: Any) -> bool:
    digits = spell(level).removeprefix("-")
    return digits.isascii() and digits.isdigit() and spell(level) == str(int(level))


def _refuse_many_levels(plan: Plan, column: Column, n_levels: int) -> None:
    if column is not plan.group:
        refuse_many_levels(column.name, n_levels)
    refuse_many_groups(plan, n_levels)


def refuse_many_groups(plan: Plan, n_groups: int) -> None:
    """Refuse a shard column past the limit."""
    if plan.group and n_groups > plan.most_groups:
        raise ValueError(
            f"Column {plan.group.name!r} names at least {n_groups:,} shards, and the limit is "
            f"{plan.most_groups:,}. Shard by a coarser column."
        )
