"""The command line as a process of its own, which can start and end faster than a library may."""

import atexit
import codecs
import gc
import io
import os
import sys
import unicodedata

from quorumfit.cli import main

#: Imports make a few hundred thousand lasting objects. At Python's own threshold, searching them
#: for garbage over and over takes a third of the start.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


def launch() -> None:
    """Run the command line, and end the process without taking its modules apart."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    codecs.register_error("nearest", _nearest_ascii)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="nearest")
    status = 1
    atexit.register(lambda: os._exit(status))  # Registered first, it runs after Dask's handlers.
    try:
        main()
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        else:
            status = ending.code or 0


def _nearest_ascii(error: UnicodeError) -> tuple[str, int]:
    """Spell what the terminal's encoding lacks: ² as 2, ö as o, and the rest as escapes."""
    assert isinstance(error, UnicodeEncodeError)
    parts = unicodedata.normalize("NFKD", error.object[error.start : error.end])
    letters = "".join(part for part in parts if not unicodedata.combining(part))
    return letters.encode("ascii", "backslashreplace").decode(), error.end


if __name__ == "__main__":
    launch()
