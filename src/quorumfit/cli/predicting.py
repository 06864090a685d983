"""`quorumfit predict`."""

import sys
from typing import Any

import quorumfit as qf
from quorumfit.cli.options import Reading
from quorumfit.cli.terminal import printable, showing_notes
from quorumfit.outputs import check_outputs
from quorumfit.report import write_predictions


class _Screen:
    """Standard output when it is a terminal, which cells must not be able to command."""

    def write(self, text: bytes) -> None:
        sys.stdout.write(printable(text.decode()))


@showing_notes()
def predict_files(model_path: str, reading: Reading, output: str | None, **options: Any) -> None:
    """Write the predictions to a file, or else print them as CSV."""
    model, files = qf.load(model_path), reading.open()
    check_outputs([output or "/dev/stdout"], [model_path, *files.paths])
    if output is None:
        stream: Any = _Screen() if sys.stdout.isatty() else sys.stdout.buffer
        write_predictions(model, stream, files, **options)
        return
    count = write_predictions(model, output, files, **options)
    print(printable(f"Wrote {count:,} rows to {output}"), file=sys.stderr)
