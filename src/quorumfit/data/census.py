"""The shards count their rows and list their levels, and the coordinator merges the lists."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quorumfit.contracts import BadReply, Layout
from quorumfit.data.batches import Batch, Field, Plan
from quorumfit.data.encoding import heaviest, layout_of
from quorumfit.data.readers.base import option
from quorumfit.data.schema import (
    MAX_LEVELS,
    Column,
    Schema,
    fold_level,
    mostly_numbers,
    refuse_identifier,
    refuse_many_levels,
    spell,
)

MAX_GROUPS = 10_000


@dataclass(frozen=True)
class Count:
    """What one shard holds."""

    n_rows: int
    levels: list[dict[Any, int]]  # rows a level, for each of `Plan.others`; empty for numbers
    single_precision: bool
    max_weight: float


@dataclass(frozen=True)
class Census:
    """Asks each shard for a `Count`."""

    plan: Plan

    def __call__(self, shard: Any) -> Count:
        plan = self.plan
        if not plan.weight and not any(coded for _, coded in plan.others):
            known = [portion.peek(plan) for portion in shard.portions]
            if all(known):
                n_rows, singles = zip(*known, strict=True)
                return Count(sum(n_rows), [{} for _ in plan.others], all(singles), 1.0)
        return self.count(shard.batches(plan))

    def count(self, batches: Iterable[Batch]) -> Count:
        """Count rows that are at hand."""
        fields = self.plan.others
        levels: list[Counter[Any]] = [Counter() for _ in fields]
        n_rows, single_precision, max_weight = 0, False, 0.0
        for batch in batches:
            n_rows += len(batch)
            single_precision |= batch.numbers.dtype == np.float32
            max_weight = max(max_weight, heaviest(batch.weights(self.plan)))
            for (field, coded), cells, seen in zip(fields, batch.others, levels, strict=True):
                # Past the limit, what has been seen is enough to tell numbers from identifiers.
                if coded and len(seen) <= self._limit(field):
                    seen.update(cells.counts())
                    if len(seen) > self._limit(field) and not _hides_numbers(
                        self.plan, field, seen
                    ):
                        _refuse_many(self.plan, field, len(seen))
        kept = [dict(seen.most_common(MAX_GROUPS)) for seen in levels]
        return Count(n_rows, kept, bool(single_precision), max_weight)

    def _limit(self, field: Field) -> int:
        return MAX_GROUPS if field is self.plan.group else MAX_LEVELS

    def screen(self, answer: Count, n_rows: int | None) -> None:
        counts = [answer.n_rows, *(n for seen in answer.levels for n in seen.values())]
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
    """Settle the columns and their levels. Text that proves to be numbers is read again as such."""
    counts = ask(Census(plan))
    n_rows = sum(count.n_rows for count in counts)
    if n_rows == 0:
        raise ValueError("The input has column names but no rows. Check the export that made it.")
    merged: dict[Field, Counter[Any]] = {field: Counter() for field, _ in plan.others}
    for count in counts:
        for (field, _), seen in zip(plan.others, count.levels, strict=True):
            merged[field].update(seen)
    features = tuple(
        Field(field.name) if _hides_numbers(plan, field, merged.get(field)) else field
        for field in plan.features
    )
    if features != plan.features:
        return agree(replace(plan, features=features), ask, notes)

    def column(field: Field, coded: bool) -> Column:
        if not coded:
            return Column(field.name, "date" if field.kind == "date" else "number")
        if field.kind == "text" and plan.typed:
            notes.extend(_merge_spellings(field, merged[field]))
        if field.kind == "text" and field in plan.features:
            refuse_identifier(field.name, len(merged[field]), n_rows)
        refuse_many_levels(field.name, len(merged[field]))
        return Column(field.name, "category", tuple(in_order(field, merged[field]).values()))

    schema = Schema(
        tuple(column(field, field.is_words) for field in plan.features),
        tuple(column(field, plan.labelled) for field in plan.targets),
        plan.named,
    )
    # A minority of shards cannot coarsen the precision at which all are fitted.
    filled = [count for count in counts if count.n_rows]
    single_precision = 2 * sum(count.single_precision for count in filled) >= len(filled)
    return plan, schema, layout_of(schema, single_precision, max(c.max_weight for c in counts))


def in_order(field: Field, levels: Iterable[Any]) -> dict[Any, Any]:
    """Sort levels as a DataFrame would, each mapped to what it is called: codes become integers."""
    levels = set(levels)
    if field.order:
        return {level: level for level in field.order if level in levels}
    whole = all(map(_is_whole, levels))
    called = {level: int(level) if whole else level for level in levels}
    return dict(sorted(called.items(), key=lambda pair: (isinstance(pair[1], str), pair[1])))


def _merge_spellings(field: Field, counts: Counter[Any]) -> list[str]:
    """Keep only the commonest spelling of each level, and say so."""
    usual: dict[str, Any] = {}
    merges = []
    for level in sorted(counts, key=lambda level: (-counts[level], level)):
        if (kept := usual.setdefault(fold_level(level), level)) != level:
            merges.append(f"{level!r} as {kept!r}")
            del counts[level]
    note = (
        f"In column {field.name!r}, read {', '.join(merges[:3])}{' and so on' * (len(merges) > 3)}."
        f" To keep them apart, pass {option('categorical', [field.name])}."
    )
    return [note] if merges else []


def _is_whole(level: Any) -> bool:
    digits = spell(level).removeprefix("-")
    return digits.isascii() and digits.isdigit() and spell(level) == str(int(level))


def _hides_numbers(plan: Plan, field: Field, seen: Counter[Any] | None) -> bool:
    if not seen or field.kind != "text" or field not in plan.features:
        return False
    return mostly_numbers(list(seen), np.array(list(seen.values())))


def _refuse_many(plan: Plan, field: Field, n_levels: int) -> None:
    if field is not plan.group:
        refuse_many_levels(field.name, n_levels)
    refuse_many_groups(field, n_levels)


def refuse_many_groups(field: Field, n_groups: int) -> None:
    """Refuse a shard column past the limit."""
    if n_groups > MAX_GROUPS:
        raise ValueError(
            f"Column {field.name!r} names at least {n_groups:,} shards, and the limit is "
            f"{MAX_GROUPS:,}. Shard by a coarser column."
        )
