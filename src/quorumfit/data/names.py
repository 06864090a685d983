"""Match the column names that people type to the ones that a table has."""

import difflib
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

_MOST_LISTED = 12


@lru_cache(maxsize=2**17)
def fold_name(name: str) -> str:
    """Drop what a reader of a name does not notice: case, padding and the form of accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_name(
    name: str, names: Sequence[str], where: str, error: type[Exception] = ValueError
) -> int:
    """Return the position of `name`. An exact match wins over one that differs in case."""
    folded = fold_name(name)
    found = [at for at, other in enumerate(names) if other == name] or [
        at for at, other in enumerate(names) if fold_name(other) == folded
    ]
    if len(found) == 1:
        return found[0]
    if found:
        places = " and ".join(str(at + 1) for at in found[:_MOST_LISTED])
        raise error(f"{where} has several columns named {name!r} ({places}). Rename all but one.")
    spellings = {fold_name(other): other for other in names if other}
    if close := difflib.get_close_matches(folded, spellings, n=1):
        raise error(f"{where} has no column {name!r}. Did you mean {spellings[close[0]]!r}?")
    listed = ", ".join(map(repr, list(spellings.values())[:_MOST_LISTED]))
    more = ", ..." if len(spellings) > _MOST_LISTED else "."
    raise error(f"{where} has no column {name!r}. Its columns are {listed}{more}")
