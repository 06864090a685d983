"""What all readers share. A reader yields cells as they are stored, and this makes them values."""

import lzma
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from json import JSONDecodeError
from pathlib import Path
from typing import BinaryIO, ClassVar
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from quorumfit.contracts import Floats, Ints
from quorumfit.data.cells import EVIDENCE, MISSING, MISSING_VALUE, Cells, doubt_about, tidy
from quorumfit.data.kinds import kind_of_text
from quorumfit.data.names import find_name
from quorumfit.data.options import Doubt, ReadError, ReadOptions
from quorumfit.data.readers.edits import Edit, EditedPiece, as_typed, replaced
from quorumfit.data.schema import Column, Kind
from quorumfit.data.strays import Strays, StraysByColumn

MAX_FILE_COLUMNS = 100_000

_DAMAGE = (
    *(OSError, EOFError, UnicodeError, OverflowError, JSONDecodeError),
    *(pa.ArrowInvalid, lzma.LZMAError, zipfile.BadZipFile, zlib.error),
)
_VALUES = ("number", "date", "flag")
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Part:
    """A stretch of a file that can be read alone: bytes of text, or groups of rows."""

    start: int = 0
    stop: int | None = None


WHOLE = Part()


@dataclass(frozen=True)
class Stored:
    """Consecutive rows as the file has them."""

    cells: list[Cells]  # the wanted columns
    place: Callable[[int], str]  # names one of the rows, as in "line 7"
    original: list[pa.Array] | None  # on request, every column


@dataclass(frozen=True)
class Piece:
    """Consecutive rows as floats, booleans, timestamps in UTC and dictionary-encoded text."""

    values: pa.Table  # the wanted columns, under the names by which they were asked for
    strays: StraysByColumn
    original: pa.Table | None


class Table(ABC):
    """A file whose header has been read. It pickles, and holds no open handle."""

    #: What means no value among words. A format with nulls of its own needs no NA.
    _missing_words: ClassVar[Sequence[str]] = MISSING
    #: Whether 1.234 is a little over one, if nothing else tells.
    _prefers_point = True
    #: Whether it is so unless its own column's first cells say otherwise.
    _assumes_point = False

    def __init__(self, path: Path, options: ReadOptions, label: str) -> None:
        self.path, self.options, self.label = path, options, label
        self.index: tuple[str, ...] = ()  # the columns that label the rows of a stored DataFrame
        self._conventions: dict[tuple[int, Kind], str | None] = {}
        self._columns: dict[int, Column] = {}
        self._wordy: set[int] = set()  # the columns of values in which words have been met
        with self._reading():
            if path.is_fifo():
                raise ReadError(f"{label} is a pipe, which can be read only once. Save it first.")
            own = self._read_header()
        if len(own) > MAX_FILE_COLUMNS:
            raise ReadError(
                f"{label} has {len(own):,} columns, and the limit is {MAX_FILE_COLUMNS:,}. "
                "If each column is an observation, transpose the table."
            )
        self._width = len(own)
        self.keys = {name: value for name, value in _folder_keys(path) if name not in own}
        self.names = (*own, *self.keys)  # stripped of padding; an unnamed column is ""

    @property
    def implied(self) -> list[str]:
        """The columns that are features only if they are asked for by name."""
        return [*self.index, *(key for key in self.keys if f"{key}=" not in unquote(self.label))]

    def find(self, names: Sequence[object]) -> list[int]:
        """Return the columns' positions, forgiving case and padding."""
        positions = {name: at for at, name in enumerate(self.names)}
        repeats = len(positions) < len(self.names)
        return [
            positions[name]
            if name in positions and not repeats
            else find_name(name, self.names, self.label, ReadError)
            for name in map(str, names)
        ]

    def describe(self, names: Sequence[object]) -> list[Column]:
        """Say what each column holds, going by its type or else by its first cells."""
        positions = self.find(names)
        new = [at for at in positions if at not in self._columns]
        with self._reading():
            own = [at for at in new if at < self._width]
            columns = dict(zip(own, self._declared(own), strict=True))
            text = [at for at in own if columns[at].kind == "text"]
            columns |= {at: Column("", kind) for at, kind in self._kinds(text).items()}
        for at in set(new) - set(own):
            columns[at] = Column("", kind_of_text(self._tidy([self._key(at, 1)])[0]))
        self._columns |= columns
        return [replace(self._columns[at], name=n) for at, n in zip(positions, names, strict=True)]

    def zero_padded(self) -> list[str]:
        """Name the columns whose first cells show a code such as 01234, which no quantity is."""
        with self._reading():
            text, head = self._text_head()
        has_zeros = (pc.match_substring_regex(cells, r"^0\d{3,}$").true_count for cells in head)
        return [self.names[at] for at, found in zip(text, has_zeros, strict=True) if found]

    def pieces(
        self, columns: Sequence[Column], part: Part = WHOLE, *, original: bool = False
    ) -> Iterator[Piece]:
        """Yield the rows in order, a bounded number at a time, each column as its given kind."""
        names = [str(column.name) for column in columns]
        wanted = dict(zip(self.find(names), columns, strict=True))
        if len(wanted) < len(columns):
            raise ReadError(f"Two of the names {names} mean one column of {self.label}.")
        own = {at: c.kind for at, c in wanted.items() if at < self._width} or {0: "text"}
        latest: StraysByColumn = {}
        with self._reading():
            for stored in self._stored(own, part, original):
                n_rows, strays = len(stored.cells[0].array), {}
                keys = {at: self._key(at, n_rows) for at in range(self._width, len(self.names))}
                cells = dict(zip(own, stored.cells, strict=True))
                cells |= {at: Cells(key) for at, key in keys.items()}
                values = []
                for at, column in wanted.items():
                    converted, words = self._convert(at, column, cells[at])
                    values.append(converted)
                    if words is not None:
                        self._wordy.add(at)
                        place, earlier = partial(self._place, stored), latest.get(column.name)
                        strays[column.name] = Strays.of(column, cells[at], words, place, earlier)
                latest |= strays
                whole = stored.original and pa.table([*stored.original, *keys.values()], self.names)
                yield Piece(pa.table(values, names), strays, whole)

    def split(self, n_parts: int) -> list[Part]:
        """Cut the file into at most `n_parts` stretches of about one size."""
        with self._reading():
            return self._split(n_parts) if n_parts > 1 else [WHOLE]

    def original_types(self) -> list[pa.DataType]:
        """Return the types of the columns in `Piece.original`."""
        return [pa.string()] * len(self.names)

    def count_rows(self, part: Part) -> int | None:
        """Return the number of rows, if the format states it."""
        return None

    def edit(self, position: int, rows: Ints, values: Floats) -> Edit:
        """Return an edit with the nearest numbers that the column can hold."""
        return Edit(position, rows, values)

    def edited(self, piece: EditedPiece) -> pa.Table:
        """Return a piece's original cells, with the new ones in their places."""
        columns = piece.original.columns
        for edit in piece.edits:
            columns[edit.position] = self._with_edit(columns[edit.position], edit)
        return pa.table(columns, piece.original.column_names)

    def rewrite(self, pieces: Iterable[EditedPiece], stream: BinaryIO) -> None:
        """Write the file again, given all its rows in order. Only the edited cells differ."""
        raise NotImplementedError(f"{self.label} is of a format that cannot be written.")

    @abstractmethod
    def estimate_rows(self) -> int:
        """Guess the number of rows without reading them."""

    @abstractmethod
    def _read_header(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _stored(self, wanted: dict[int, Kind], part: Part, original: bool) -> Iterator[Stored]: ...

    @abstractmethod
    def _scan(self, positions: list[int], numbers: bool) -> Iterator[list[pa.Array]]:
        """Yield columns as text, from the top, for a caller who may need only the first rows.

        Cells that are stored as true numbers are spelt only on request.
        """

    def _declared(self, positions: list[int]) -> list[Column]:
        """Describe columns by their stored types."""
        return [Column(self.names[at], "text") for at in positions]

    def _split(self, n_parts: int) -> list[Part]:
        return [WHOLE]

    def _with_edit(self, column: pa.ChunkedArray, edit: Edit) -> pa.ChunkedArray:
        return replaced(column, edit.rows, self._typed(column, edit))

    def _typed(self, column: pa.ChunkedArray, edit: Edit) -> pa.Array:
        """Spell new numbers so that they are read as the column's others are."""
        # Learning that a column of whole numbers has no decimal mark takes a pass over the file.
        has_fractions = (edit.values != edit.values.round()).any()
        return as_typed(
            edit.values, column, self._decimal_mark(edit.position) if has_fractions else "."
        )

    def _decimal_mark(self, at: int) -> str:
        return self._convention(at, "number") or self._usual_convention("number") or "."

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise ReadError(f"{self.label} does not exist.") from None
        except PermissionError:
            raise ReadError(f"{self.label} cannot be read: permission denied.") from None
        except _DAMAGE as error:
            cause = str(error).replace(str(self.path), self.label)
            raise ReadError(
                f"{self.label} cannot be read; it may be cut short or damaged ({cause})."
            ) from error

    def _place(self, stored: Stored, row: int) -> str:
        return f"{stored.place(row)} of {self.label}"

    def _key(self, at: int, n_rows: int) -> pa.Array:
        return pa.repeat(pa.scalar(self.keys[self.names[at]], pa.string()), n_rows)

    def _convert(self, at: int, column: Column, cells: Cells) -> tuple[pa.Array, pa.Array | None]:
        if pa.types.is_nested(cells.array.type):
            raise self._nested(column.name)
        if column.kind in ("text", "category"):
            return cells.levels(self._missing_among(column)), None
        try:
            return cells.values(
                column.kind, self.options, partial(self._convention, at, column.kind)
            )
        except Doubt as doubt:
            raise doubt.ask(column.name, self.label) from None

    def _nested(self, name: object) -> ReadError:
        return ReadError(
            f"{self.label}: column {name!r} holds lists or records, not single values. Name the "
            "columns to use with features= (--features)."
        )

    def _missing_among(self, column: Column) -> list[str]:
        """NA is a level among words declared to be categories, and for a model that knows it."""
        usual = self._missing_words
        if column.kind == "category" and self.describe([column.name])[0].kind not in _VALUES:
            usual = ("",)
        return [*(word for word in usual if word not in column.levels), *self.options.missing]

    def _tidy(self, columns: list[pa.Array]) -> list[pa.Array]:
        # End to end, since each call to Arrow costs more than a short column does.
        tidied = tidy(pa.concat_arrays(columns), (*MISSING_VALUE, *self.options.missing))
        n_rows = len(columns[0])
        return [tidied.slice(at * n_rows, n_rows) for at in range(len(columns))]

    def _kinds(self, positions: list[int]) -> dict[int, Kind]:
        kinds: dict[int, Kind] = dict.fromkeys(positions, "empty")
        unknown = list(kinds)  # The scan reads no column that has left this list.
        for columns in self._scan(unknown, numbers=True) if unknown else ():
            kinds.update(zip(unknown, map(kind_of_text, self._tidy(columns)), strict=True))
            unknown[:] = [at for at in unknown if kinds[at] == "empty"]
            if not unknown:
                break
        return kinds

    def _convention(self, at: int, kind: Kind) -> str | None:
        """Return a column's decimal mark or order of day and month."""
        given = self.options.decimal if kind == "number" else self.options.date_order
        if not given and (at, kind) not in self._conventions:
            self._conventions[at, kind] = self._settle(at, kind)
        return given or self._conventions[at, kind]

    def _text_head(self) -> tuple[list[int], list[pa.Array]]:
        """Return the positions and the first cells of the columns that are stored as text."""
        declared = self._declared(list(range(self._width)))
        text = [at for at, column in enumerate(declared) if column.kind == "text"]
        head = next(self._scan(text, numbers=False), None) if text else None
        return (text, self._tidy(head)) if head else ([], [])

    def _usual_convention(self, kind: Kind) -> str | None:
        """Return the convention on which all columns that show one agree."""
        head = self._text_head()[1]
        verdicts = {EVIDENCE[kind](c).verdict for c in head if kind_of_text(c) == kind} - {None}
        return verdicts.pop() if len(verdicts) == 1 else None

    def _settle(self, at: int, kind: Kind) -> str | None:
        """Ask the column, then its neighbours, and refuse to guess."""
        doubtful, is_key = None, at >= self._width
        for columns in [[self._key(at, 1)]] if is_key else self._scan([at], numbers=False):
            evidence = EVIDENCE[kind](self._tidy(columns)[0])
            if evidence.verdict:
                return evidence.verdict
            doubtful = doubtful or evidence.doubtful
            if kind == "number" and self._assumes_point and "." in (doubtful or ""):
                return "."
        if doubtful is None:
            return None
        if usual := self._usual_convention(kind):
            return usual
        if kind == "number" and self._prefers_point and "." in doubtful:
            return "."
        raise doubt_about(kind, doubtful)


def _folder_keys(path: Path) -> list[tuple[str, str | None]]:
    """Return the columns that Hive's layout keeps in the names of folders, as in year=2024."""
    folders = takewhile(lambda name: "=" in name[1:], reversed(path.parent.parts))
    pairs = [[unquote(side) for side in folder.split("=", 1)] for folder in folders]
    return [(name, None if value == _NULL_KEY else value) for name, value in reversed(pairs)]
