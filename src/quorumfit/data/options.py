"""What a user can say about a file's spelling, and the errors that ask them to."""

from dataclasses import dataclass

from quorumfit.contracts import ParameterError


class ReadError(ValueError):
    """Input that cannot be read. A saved model keeps the message, so it quotes no row or folder."""


class AmbiguousError(ReadError):
    """Sound input that can be read in two ways. Only the user knows which is meant."""


class Doubt(Exception):
    """A cell with two readings, to be put to the user by whoever knows its column."""

    def __init__(self, cell: str, readings: str, name: str, choices: tuple[object, ...]) -> None:
        self._cell, self._readings = cell, readings
        self._remedy = " or ".join(option(name, choice) for choice in choices)

    def ask(self, column: object, file: str | None = None) -> AmbiguousError:
        """Word the question, for a column of a file or else of a DataFrame."""
        doubt = f"{self._cell!r} in column {column!r} may {self._readings}, and no other cell tells"
        if file is None:
            return AmbiguousError(f"{doubt}. Convert the column with pandas first.")
        return AmbiguousError(f"{file}: {doubt}. Pass {self._remedy}.")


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
    latest_year: int | None = None
    sheet: str | None = None
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._require("decimal", self.decimal in (".", ","), "'.' or ','")
        self._require("date_order", self.date_order in ("dmy", "mdy"), "'dmy' or 'mdy'")
        self._require("latest_year", self.latest_year in range(1_100, 10_000), "a four-digit year")
        self._require("separator", len(str(self.separator).encode()) == 1, "one ASCII character")
        self._require("header", (self.header or 0) >= 0, "a line number, or 0 for none")
        try:
            "a".encode(self.encoding or "ascii")
        except LookupError:
            self._require("encoding", False, "one that Python knows, such as utf-8 or cp1252")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds and (value := getattr(self, name)) is not None:
            raise ParameterError(name, wanted, value)
