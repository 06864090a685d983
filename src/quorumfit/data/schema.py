"""The columns of a table, and the codes of their levels."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import UNSEEN, Block, Layout
from quorumfit.data.names import fold_name

#: Every round handles matrices with one row and one column a level.
MAX_LEVELS = 2_000
#: Values of the column that names the shards: as shards of their own, and in bundles.
MAX_GROUPS, MAX_SITES = 10_000, 200_000
# Text is taken for an identifier when it has this many levels and few rows share each, or none do.
_IDENTIFIER_LEVELS, _UNIQUE_LEVELS = 50, 15
_IDENTIFIER_ROWS_A_LEVEL = 2
_SHORTEST_WORD = 4

#: A model knows the first three. Input may also hold flags, which become numbers; text, which
#: unlike a category was not declared to be levels; or no value at all.
Kind: TypeAlias = Literal["number", "date", "category", "flag", "text", "empty"]

#: As a column's last level, it stands for all those that the column does not list.
ANY_OTHER = ...
#: By column, the levels in some rows that a fitted model never saw.
Unseen: TypeAlias = dict[Hashable, dict[Any, None]]


@dataclass(frozen=True)
class Column:
    """One input column. A date counts as seconds since 1970, and a duration as seconds."""

    name: Hashable
    kind: Kind = "number"
    levels: tuple[Any, ...] = ()  # in a model, all of them; in the input, any declared order
    counts: tuple[int, ...] = field(default=(), compare=False)  # each level's rows in the fit

    @property
    def is_words(self) -> bool:
        """Whether it is read as levels, whatever those are stored as."""
        return self.kind in ("text", "category") or bool(self.levels)

    @cached_property
    def spellings(self) -> dict[str, int]:
        """Each level's position, under the text that a file would have for it."""
        return {spell(level): at for at, level in enumerate(self.levels)}

    @property
    def is_to_be_levels(self) -> bool:
        """Whether its values are read as they are stored, and each is then taken for a level."""
        return self.levels == (ANY_OTHER,)

    def joined(self, later: "Column") -> "Column":
        """Add the new levels of a stream's later batch, and take that batch's counts."""
        if self.kind != later.kind:
            raise ValueError(
                f"Column {self.name!r} was a {self.kind} in earlier batches, but is a {later.kind} "
                "in this one. Give it one type throughout."
            )
        levels = tuple(dict.fromkeys(self.levels + later.levels))
        counts = dict(zip(later.levels, later.counts, strict=False))
        return replace(self, levels=levels, counts=tuple(counts.get(one, 0) for one in levels))

    def settled(self) -> "Column":
        """Return a column of values as a model knows it."""
        return Column(self.name, "date" if self.kind == "date" else "number")


class Expanding(Protocol):
    """Makes a formula's terms from the user's columns. `formula.expansion.Expansion` is one."""

    @property
    def design(self) -> "Schema": ...

    @property
    def n_unnamed(self) -> int: ...

    def laid_out(self, layout: Layout) -> Layout: ...

    def __call__(self, block: Block) -> Block: ...


@dataclass(frozen=True)
class Schema:
    """The columns that a model is fitted on, the same for all shards."""

    features: tuple[Column, ...]
    targets: tuple[Column, ...] = ()
    named: bool = False  # the names are the user's, so later input is matched by name
    #: The sites, if each has its own level, and the exposure. A name of None says that the fit was
    #: given the values, and no column.
    site: Column | None = None
    exposure: Column | None = None
    averages_unseen: bool = False  # a feature's new level is `UNSEEN`, and no error
    expansion: Expanding | None = None

    @property
    def design(self) -> "Schema":
        """The features and targets that the model sees, which a formula makes from these."""
        return self.expansion.design if self.expansion else self

    @property
    def n_inputs(self) -> int:
        """The width of an array that holds the features."""
        return (self.expansion and self.expansion.n_unnamed) or len(self.features)

    @property
    def n_terms(self) -> int:
        return sum(len(column.levels) or 1 for column in self.features)

    def __post_init__(self) -> None:
        kinds = {column.kind for column in (*self.features, *self.targets)}
        if not kinds <= {"number", "date", "category"}:
            raise ValueError("a model's columns must be numbers, dates or categories")

    @property
    def numbers(self) -> list[Column]:
        return [column for column in self.features if column.kind != "category"]

    @property
    def categories(self) -> list[Column]:
        return [column for column in self.features if column.kind == "category"]


def sorted_levels(levels: Iterable[Any]) -> list[Any]:
    """Sort as scikit-learn sorts classes, with any numbers before any words."""
    return sorted(levels, key=lambda level: (isinstance(level, str), level))


def recode(
    column: Column, codes: NDArray[Any], seen: Sequence[Any], unseen: Unseen | None = None
) -> NDArray[np.int32]:
    """Turn positions among the levels `seen` into positions among the column's levels.

    A level that the column lacks is an error, unless it can be added to `unseen`.
    """
    known = {level: at for at, level in enumerate(column.levels)}
    positions = [known.get(level) for level in seen]
    if None in positions:
        other = known.get(ANY_OTHER)
        alike = Counter(map(fold_level, known))
        near = {fold_level(one): at for one, at in known.items() if alike[fold_level(one)] == 1}
        positions = [known.get(level, near.get(fold_level(level), other)) for level in seen]
    if None in positions:
        unknown = [level for level, at in zip(seen, positions, strict=True) if at is None]
        if unseen is None:
            raise ValueError(
                f"Column {column.name!r} has levels that were never seen in the fit: "
                f"{first_few(unknown)}. The model knows {first_few(column.levels)}. "
                "Drop those rows, or refit with them."
            )
        named = unseen.setdefault(column.name, {})
        named.update(dict.fromkeys(unknown[: max(MAX_LEVELS - len(named), 0)]))
        positions = [UNSEEN if at is None else at for at in positions]
    return np.array([*positions, -1], dtype=np.int32).take(codes)


def unseen_notes(unseen: Unseen) -> list[str]:
    """Name the new levels, and say what becomes of their rows."""
    return [
        f"Column {name!r} has levels that were never seen in the fit: {first_few(list(levels))}. "
        "Their rows are predicted with the column's average effect, and have no outlier score."
        for name, levels in unseen.items()
    ]


def site_codes(site: Column, codes: NDArray[Any], seen: Sequence[Any]) -> NDArray[np.int32]:
    """Like `recode`, but a site that the fit never saw is as one that is missing."""
    positions = [site.spellings.get(spell(label), -1) for label in seen]
    return np.array([*positions, -1], dtype=np.int32).take(codes)


def spell(level: Any) -> str:
    """Write a level as a text file would, so that the code 7 matches "7" and 7.0."""
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def fold_level(level: Any) -> str:
    """Drop what typing does to a word: its case and a full stop. In a short code they count."""
    text = spell(level)
    return fold_name(text).rstrip(".") if sum(map(str.isalpha, text)) >= _SHORTEST_WORD else text


def refuse_many_levels(name: Hashable, n_levels: int) -> None:
    """Refuse a category column past the limit."""
    if n_levels > MAX_LEVELS:
        raise ValueError(
            f"Column {name!r} has at least {n_levels:,} levels, and the limit is {MAX_LEVELS:,}. "
            "Leave it out if it is an identifier or free text, or else merge its rare levels."
        )


def refuse_identifier(name: Hashable, n_levels: int, n_rows: int) -> None:
    """Refuse text whose values hardly repeat."""
    most = _UNIQUE_LEVELS if n_levels == n_rows else _IDENTIFIER_LEVELS
    if n_levels > most and n_rows < _IDENTIFIER_ROWS_A_LEVEL * n_levels:
        raise ValueError(
            f"Column {name!r} has {n_levels:,} different values in {n_rows:,} rows, so it looks "
            "like an identifier or free text. Leave it out of the features."
        )


def first_few(values: Sequence[Any], limit: int = 8) -> str:
    """List some values for a message."""
    more = f" and {len(values) - limit:,} more" if len(values) > limit else ""
    return ", ".join(map(repr, values[:limit])) + more
