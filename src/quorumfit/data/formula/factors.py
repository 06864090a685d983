"""The factors that are categories, and which of their levels each term needs."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from quorumfit.contracts import UNSEEN, Floats, Ints
from quorumfit.data.formula.expressions import Contrast, FormulaError, Node
from quorumfit.data.schema import Column, first_few, spell

FLAG = Column("", "category", (False, True))


@dataclass(frozen=True, eq=False)
class Category:
    """A factor with levels. A reduced coding leaves out the reference, and a full one does not."""

    label: str
    levels: tuple[Any, ...]
    counts: Ints  # each level's rows in the fit, where those are known
    reference: int
    places: Ints  # of the column's own levels among these

    @classmethod
    def of(cls, node: Node, column: Column) -> "Category":
        reference, declared = node.value if node.kind == "category" else Contrast()
        levels = list(column.levels)
        if declared:
            own = {spell(level): level for level in levels}
            levels = [*{spell(one): own.pop(spell(one), one) for one in declared[::-1]}.values()]
            levels.reverse()
            if own:
                raise FormulaError(f"{node.label} lacks the levels {first_few([*own.values()])}.")
        spellings = {spell(level): at for at, level in enumerate(levels)}
        at = 0 if reference is None else spellings.get(spell(reference))
        if at is None:
            raise FormulaError(
                f"{node.label} names a reference that is none of the levels: {first_few(levels)}. "
                "If it comes in a later batch, list them all in C(), as levels=[...]."
            )
        places = np.array([spellings[spell(one)] for one in column.levels] if declared else [], int)
        places = places if declared else np.arange(len(levels))
        counts = np.zeros(len(levels), np.int64)
        counts[places] = column.counts or 1
        return cls(node.label, tuple(levels), counts, at, places)

    def _coded(self, is_full: bool) -> list[int]:
        return [at for at in range(len(self.levels)) if is_full or at != self.reference]

    def n_columns(self, is_full: bool) -> int:
        return len(self.levels) - (not is_full)

    def names(self, is_full: bool) -> list[str]:
        mark = "" if is_full else "T."
        return [f"{self.label}[{mark}{self.levels[at]}]" for at in self._coded(is_full)]

    def dummies(self, codes: Ints, is_full: bool) -> Floats:
        """Return a row for each column. An unseen level is a mix of all, by their rows."""
        table = np.eye(len(self.levels), len(self.levels) + 2)[:, [*self.places, UNSEEN, -1]]
        table[:, UNSEEN], table[:, -1] = self.counts / max(self.counts.sum(), 1), np.nan
        return table[self._coded(is_full)].take(codes, axis=1)

    def as_codes(self, is_full: bool) -> tuple[Column, Ints]:
        """Return a column whose first level is any baseline, and the table that recodes to it."""
        order = [self.reference] * (not is_full) + self._coded(is_full)
        names = [f"{self.label}[T.{self.levels[self.reference]}]"] * (not is_full)
        counts = tuple(self.counts[order].tolist())
        column = Column(self.label, "category", (*names, *self.names(is_full)), counts)
        return column, np.append(np.argsort(order)[self.places], [UNSEEN, -1]).astype(np.int32)


def codings(
    categories: Sequence[Hashable], spanned: set[frozenset[Any]]
) -> Iterator[dict[Any, bool]]:
    """Yield the parts of a term that earlier ones leave, and add them to what those have `spanned`.

    A part says of some categories whether they are coded in full. A product of categories spans
    the reduced product of each subset of them, and a part joins one that has just one factor more
    by coding that factor in full. This is the rule of patsy and formulaic.
    """
    subsets = (c for n in range(len(categories) + 1) for c in combinations(categories, n))
    parts = [dict.fromkeys(one, False) for one in subsets if frozenset(one) not in spanned]
    spanned.update(map(frozenset, parts))
    while pair := next((p for p in combinations(parts, 2) if _joins(*p)), None):
        short, long = pair
        long.update(dict.fromkeys(long.keys() - short.keys(), True))
        parts.remove(short)
    yield from parts


def _joins(short: dict[Any, bool], long: dict[Any, bool]) -> bool:
    return len(long) == len(short) + 1 and short.items() <= long.items()
