"""Words among numbers or dates. A few count as missing cells, and more are an error."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from quorumfit.contracts import QuorumWarning
from quorumfit.data.cells import Cells, tidy
from quorumfit.data.kinds import are_few, kind_of_text
from quorumfit.data.numerals import is_number
from quorumfit.data.options import ReadError, option
from quorumfit.data.schema import Column, Kind

_MOST_NAMED = 3
_LONGEST_WORD = 24  # A saved model keeps the notes, and a shifted cell may hold anything.


class StrayWarning(QuorumWarning):
    """Rows given to a fitted model have words in place of some values."""


@dataclass(frozen=True)
class Strays:
    """The cells of one column that are not of its kind."""

    kind: Kind
    count: int
    places: Mapping[str, str]  # the first few words, each with where it first occurs
    may_be_levels: bool

    @classmethod
    def of(
        cls,
        column: Column,
        cells: Cells,
        words: pa.Array,
        place: Callable[[int], str],
        earlier: "Strays | None" = None,
    ) -> "Strays":
        """Record `words`, as `Cells.values` gives them. `place` names a row.

        That is slow in a text file, so it is spared the words that `earlier` rows have named.
        """

        def first(some: pa.Array, known: Mapping[str, str]) -> dict[str, str]:
            places = dict(known)
            for word in some.drop_null().unique()[:_MOST_NAMED].to_pylist():
                if len(places) < _MOST_NAMED and word[:_LONGEST_WORD] not in places:
                    places[word[:_LONGEST_WORD]] = place(pc.index(words, word).as_py())
            return places

        if column.kind == "date" and (serials := first(words.filter(is_number(words)), {})):
            raise ReadError(
                f"Column {column.name!r} holds dates, but also numbers: {_listed(serials)}. If "
                "they are a spreadsheet's serial numbers, format the cells as dates there."
            )
        may_be_levels = column.kind != "date" and kind_of_text(tidy(cells.array)) == "text"
        places = first(words, earlier.places if earlier else {})
        return cls(column.kind, len(words) - words.null_count, places, may_be_levels)

    def __add__(self, later: "Strays") -> "Strays":
        words = [*dict.fromkeys([*self.places, *later.places])][:_MOST_NAMED]
        return replace(
            self,
            count=self.count + later.count,
            places={word: self.places.get(word) or later.places[word] for word in words},
            may_be_levels=self.may_be_levels or later.may_be_levels,
        )

    def refusal(self, name: Hashable, n_rows: int, in_files: bool) -> ReadError:
        """Say that these are too many to pass over."""
        if self.kind == "number" and self.count == n_rows:
            remedy = "Use RobustLogisticRegression if it is a target of classes, or else correct it"
        elif in_files:
            remedy = (
                f"Correct those cells, or pass {option('missing', [*self.places][:1])} to leave "
                f"their rows out, or {option('categorical', [name])} if the values are categories"
            )
        else:
            remedy = "Correct or empty those cells, or make the column a category"
        return ReadError(
            f"Column {name!r} should hold {self.kind}s, but {self.count:,} of its {n_rows:,} cells "
            f"do not: {_listed(self.places)}. {remedy}."
        )


#: By the name of their column.
StraysByColumn: TypeAlias = dict[Hashable, Strays]


def added(tallies: Iterable[StraysByColumn]) -> StraysByColumn:
    """Sum the strays of consecutive rows."""
    total: StraysByColumn = {}
    for tally in tallies:
        total |= {
            name: total[name] + more if name in total else more for name, more in tally.items()
        }
    return total


def refuse_many(strays: StraysByColumn, n_rows: int, in_files: bool) -> None:
    """Refuse a column whose words cannot pass for accidents."""
    for name, some in strays.items():
        if not are_few(some.count, n_rows):
            raise some.refusal(name, n_rows, in_files)


def stray_notes(strays: StraysByColumn) -> list[str]:
    """Count and name the cells that were taken for missing."""
    return [
        f"Column {name!r} holds {some.kind}s, so {some.count:,} other "
        f"{'cell counts' if some.count == 1 else 'cells count'} as missing: {_listed(some.places)}."
        for name, some in strays.items()
    ]


def _listed(places: Mapping[str, str]) -> str:
    return ", ".join(f"{word!r} ({place})" for word, place in places.items())
