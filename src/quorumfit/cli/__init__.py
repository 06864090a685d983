"""The command line. Its modules import NumPy and the rest only when a command runs."""

import os
import sys
from contextlib import suppress


def main() -> None:
    """Run the command line, and show an error as a message, not a traceback."""
    from quorumfit.cli.app import app

    try:
        try:
            app(prog_name="quorumfit")
        finally:
            _flush()
    except MemoryError:
        sys.exit("error: out of memory. Use fewer columns, or split the file into several.")
    except Exception as error:
        if os.environ.get("QUORUMFIT_TRACEBACK"):
            raise
        from quorumfit.cli.terminal import printable
        from quorumfit.cli.wording import in_options

        sys.exit(f"error: {printable(in_options(_describe(error)))}")


def _flush() -> None:
    """A full disk is an error. A reader that has seen enough, as `head` does, is none."""
    with suppress(BrokenPipeError):
        if sys.stdout:
            sys.stdout.flush()


def _describe(error: Exception) -> str:
    from quorumfit.cli.wording import for_option
    from quorumfit.contracts import ParameterError

    if isinstance(error, ParameterError):
        return for_option(*error.args)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ValueError | TypeError | OSError | RuntimeError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error}. Set QUORUMFIT_TRACEBACK=1 to see where."
