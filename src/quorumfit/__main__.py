"""The command line as a process of its own, which can start and end faster than a library may."""

import atexit
import gc
import os
import sys

from quorumfit.cli import main

#: Imports make a few hundred thousand lasting objects. At Python's own threshold, searching them
#: for garbage over and over takes a third of the start.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


def launch() -> None:
    """Run the command line, and end the process without taking its modules apart."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status = 1
    atexit.register(lambda: os._exit(status))  # Registered first, it runs after Dask's handlers.
    try:
        main()
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        else:
            status = ending.code or 0


if __name__ == "__main__":
    launch()
