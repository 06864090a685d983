"""Time every estimator and operation through every interface, and rank the gaps.

Results are kept between runs. Ours are measured again, and the peers' are reused unless --fresh
is given. The peers in R need robustbase and rrcov, and Rscript on the PATH or in RSCRIPT.
"""

import argparse
import os
import platform
import warnings
from pathlib import Path

import psutil

from benchmarks.wide import plot, tables
from benchmarks.wide.cases import Shape
from benchmarks.wide.interfaces import CLUSTER, COMMAND_LINE, INTERFACES
from benchmarks.wide.jobs import JOBS
from benchmarks.wide.runs import Results, fits_in_memory, run

HERE = Path(__file__).parent
SHAPES = {
    "sizes": [
        *(Shape(rows, 20) for rows in (50, 5_000, 50_000, 500_000, 5_000_000)),
        *(Shape(rows, 2) for rows in (50, 5_000, 500_000, 5_000_000)),
        *(Shape(rows, 300) for rows in (5_000, 50_000, 500_000, 5_000_000)),
        Shape(50_000, 20, 1_000),
    ],
    "interfaces": [Shape(5_000, 20), Shape(500_000, 20), Shape(500_000, 20, 12)],
}
#: Interfaces that start processes are timed only where there is work for them to do.
MANY_ROWS = 100_000
WITH_CATEGORIES = ("C array", "pandas", "Polars", "Parquet")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="*", choices=SHAPES, default=list(SHAPES), help="none: print kept results")
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--interfaces", nargs="+", choices=INTERFACES, help="timed beside the C array")
    add("--shapes", nargs="+", type=Shape.parse, metavar="ROWSxFEATURES[xLEVELS]")
    add("--fresh", action="store_true", help="forget all kept results")
    add("--results", type=Path, default=HERE / "results.json", metavar="FILE")
    add("--plot", type=Path, default=HERE / "speed.png", metavar="FILE")
    return parser.parse_args()


def interfaces_for(shape, chosen):
    if chosen:
        return list(dict.fromkeys([tables.ARRAY, *chosen]))
    if shape.levels:
        return list(WITH_CATEGORIES)
    skipped = () if shape.rows >= MANY_ROWS else (COMMAND_LINE, CLUSTER)
    return [name for name in INTERFACES if name not in skipped]


def measure_all(results, options):
    shapes = {part: options.shapes or SHAPES[part] for part in options.parts}
    for shape in sorted({shape for part in shapes.values() for shape in part}):
        if not fits_in_memory(shape):
            print(f"{shape} is left out: with the peers' copies it does not fit in memory.\n")
            continue
        raced, in_full = (shape in shapes.get(part, ()) for part in SHAPES)
        interfaces = (
            interfaces_for(shape, options.interfaces) if in_full else [tables.native(shape)]
        )
        for name in options.jobs:
            job = JOBS[name]
            is_wanted = in_full or job.peers or options.shapes
            if is_wanted and (job.takes_levels or not shape.levels):
                run(results, name, shape, interfaces, in_full=in_full, with_peers=raced)


def main():
    options = parse_arguments()
    warnings.simplefilter("ignore")
    if options.fresh:
        options.results.unlink(missing_ok=True)
    results = Results(options.results)
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, {memory:.0f} GiB, Python {platform.python_version()}.\n")
    measure_all(results, options)
    tables.print_all(results)
    plot.draw(results, options.plot)


if __name__ == "__main__":
    main()
