"""What --report and --flagged add to a fit of the flights, as a user runs it.

Run `python -m benchmarks.report PATH/TO/flights.parquet`.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import print_table

FEATURES = "dep_delay,distance,air_time,carrier,origin"
OUTPUTS = [("--report", "report.html"), ("--flagged", "rows.csv"), ("--save", "model.qf")]
REPEATS = 5


def seconds(flights, *options):
    command = [sys.executable, "-m", "quorumfit", "regress", flights, "--target", "arr_delay"]
    start = time.perf_counter()
    subprocess.run([*command, "--features", FEATURES, *options], check=True, capture_output=True)
    return time.perf_counter() - start


def main(flights):
    with tempfile.TemporaryDirectory() as folder:
        cases = [(), *((option, Path(folder, name)) for option, name in OUTPUTS)]
        # In turns, so that a busy moment falls on all alike. The best time leaves out compiling.
        turns = [[seconds(flights, *case) for case in cases] for _ in range(REPEATS)]
        alone, *others = map(min, zip(*turns, strict=True))
        rows = [
            [
                f"`{option}`",
                f"{took:.2f}",
                f"{took - alone:+.2f}",
                f"{path.stat().st_size / 1e3:,.0f}",
            ]
            for (option, path), took in zip(cases[1:], others, strict=True)
        ]
    header = ["`quorumfit regress`", "Seconds", "Added", "Size, kB"]
    print_table(header, [["the fit alone", f"{alone:.2f}", "", ""], *rows])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
