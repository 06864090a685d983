"""The command line as a process of its own, which may set what a library must leave alone."""

import codecs
import gc
import io
import sys
import unicodedata

from quorumfit.cli import main

#: Imports make a few hundred thousand lasting objects. At Python's own threshold, searching them
#: for garbage over and over takes a third of the start.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


def launch() -> None:
    """Run the command line, with the garbage collector set for a short life."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    codecs.register_error("nearest", _nearest_ascii)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="nearest")
    try:
        main()
    finally:
        gc.freeze()  # Or the interpreter's last collection would search them all again.


def _nearest_ascii(error: UnicodeError) -> tuple[str, int]:
    """Spell what the terminal's encoding lacks: ² as 2, ö as o, and the rest as escapes."""
    assert isinstance(error, UnicodeEncodeError)
    parts = unicodedata.normalize("NFKD", error.object[error.start : error.end])
    letters = "".join(part for part in parts if not unicodedata.combining(part))
    return letters.encode("ascii", "backslashreplace").decode(), error.end


if __name__ == "__main__":
    launch()
