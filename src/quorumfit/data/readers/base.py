"""What every reader offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from json import JSONDecodeError
from pathlib import Path
from typing import Literal, TypeAlias

import pyarrow as pa

from quorumfit.data.names import find_name

#: Pieces hold these as floats, booleans, timestamps in UTC and dictionary-encoded values.
#: A category is text that the file itself declares to be levels; ask for it as text.
Kind: TypeAlias = Literal["number", "flag", "date", "text", "category"]

MAX_FILE_COLUMNS = 100_000


class ReadError(ValueError):
    """A file that cannot be read."""


class AmbiguousError(ReadError):
    """A sound file that can be read in two ways. Only the user knows which is meant."""


def option(name: str, value: object) -> str:
    """Spell an option for a message, as Python and as the command line take it."""
    typed = value[0] if isinstance(value, list) else value
    return f"{name}={value!r} (--{name.replace('_', '-')} {typed!r})"


@dataclass(frozen=True)
class ReadOptions:
    """What settles a file's spelling where the file itself does not. See `Files`."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None
    date_order: str | None = None
    sheet: str | None = None
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.date_order not in (None, "dmy", "mdy"):
            raise ValueError(f"date_order must be 'dmy' or 'mdy', not {self.date_order!r}.")
        if self.separator is not None and len(self.separator.encode()) != 1:
            raise ValueError(f"separator must be one ASCII character, not {self.separator!r}.")
        if self.header is not None and self.header < 0:
            raise ValueError(f"header must be a line number, or 0 for none, not {self.header}.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError:
                raise ValueError(
                    f"encoding {self.encoding!r} is unknown. Usual ones are utf-8 and cp1252."
                ) from None


@dataclass(frozen=True)
class Part:
    """A stretch of a file that can be read alone: bytes of text, or Parquet's row groups."""

    start: int = 0
    stop: int | None = None


WHOLE = Part()


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a file."""

    values: pa.Table  # the wanted columns, under the names by which they were asked for
    original: pa.Table | None = None  # on request, every column as the file has it


class Table(ABC):
    """A file whose header has been read. It pickles, and holds no open handle."""

    names: tuple[str, ...]  # stripped of padding; an unnamed column is ""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.options = options
        with self._reading():
            if path.is_fifo():
                raise ReadError(f"{path} is a pipe, which can be read only once. Save it first.")
            self.names = self._read_header()
        if len(self.names) > MAX_FILE_COLUMNS:
            raise ReadError(
                f"{path} has {len(self.names):,} columns, and the limit is {MAX_FILE_COLUMNS:,}. "
                "If each column is an observation, transpose the table."
            )

    def find(self, names: Sequence[str]) -> list[int]:
        """Return the columns' positions, forgiving case and padding."""
        positions = {name: at for at, name in enumerate(self.names)}
        repeats = len(positions) < len(self.names)
        return [
            positions[name]
            if name in positions and not repeats
            else find_name(name, self.names, str(self.path), ReadError)
            for name in names
        ]

    def kinds(self, names: Sequence[str]) -> dict[str, Kind | None]:
        """Say what each column holds: None if it has no value at all."""
        with self._reading():
            return dict(zip(names, self._kinds(self.find(names)), strict=True))

    def pieces(
        self, columns: Mapping[str, Kind], part: Part = WHOLE, *, original: bool = False
    ) -> Iterator[Piece]:
        """Yield the rows in order, a bounded number at a time, each column as the given kind."""
        wanted = dict(zip(self.find(list(columns)), columns.values(), strict=True))
        if len(wanted) < len(columns):
            raise ReadError(f"Two of the names {list(columns)} mean one column of {self.path}.")
        with self._reading():
            for values, cells in self._pieces(wanted, part, original):
                yield Piece(pa.table(values, names=list(columns)), cells)

    def split(self, n_parts: int) -> list[Part]:
        """Cut the file into at most `n_parts` stretches of about one size."""
        with self._reading():
            return self._split(n_parts) if n_parts > 1 else [WHOLE]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise ReadError(f"{self.path} does not exist.") from None
        except PermissionError:
            raise ReadError(f"{self.path} cannot be read: permission denied.") from None
        except (OSError, EOFError, UnicodeError, JSONDecodeError, pa.ArrowInvalid) as error:
            raise ReadError(
                f"{self.path} cannot be read; it may be cut short or damaged ({error})."
            ) from error

    def count_rows(self, part: Part) -> int | None:
        """Return the number of rows, if the format states it."""
        return None

    def is_single_precision(self, names: Sequence[str]) -> bool:
        """Say whether all of these columns are stored as float32."""
        return False

    @abstractmethod
    def estimate_rows(self) -> int:
        """Guess the number of rows without reading them."""

    @abstractmethod
    def _read_header(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _kinds(self, positions: list[int]) -> list[Kind | None]: ...

    @abstractmethod
    def _pieces(
        self, wanted: dict[int, Kind], part: Part, original: bool
    ) -> Iterator[tuple[list[pa.Array], pa.Table | None]]: ...

    @abstractmethod
    def _split(self, n_parts: int) -> list[Part]: ...
