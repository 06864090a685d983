"""Spoil each table of a folder in several ways, and count each method's right fits.

The folder holds NAME.parquet for each table, and an index.json such as
{"NAME": {"target": "price", "site": "city"}}. The site is optional.
"""

import argparse
from pathlib import Path

from benchmarks.arena.methods import METHODS
from benchmarks.arena.plot import draw
from benchmarks.arena.scoring import compete, count_right
from benchmarks.arena.speed import compare_speed
from benchmarks.arena.tables import read_tables
from benchmarks.harness import find_rscript, print_table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arena", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seed", type=int, default=0, help="chooses what is spoiled")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the shares")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every fit's regret")
    parser.add_argument("--speed", action="store_true", help="only time the fits, beside lmrob")
    options = parser.parse_args()
    if not (options.folder / "index.json").is_file():
        parser.error(f"{options.folder} has no index.json; --help shows its form")
    if options.speed:
        compare_speed(read_tables(options.folder))
        return
    if "lmrob" in options.methods and find_rscript() is None:
        print("lmrob is left out: put Rscript on the PATH or in RSCRIPT.\n")
        options.methods.remove("lmrob")
    fits = compete(read_tables(options.folder), options.methods, options.seed)
    if fits.empty:
        parser.error("nothing was fitted: there is no regression table, or no method")

    right, n_fits = count_right(fits)
    rows = [
        [kind, total, *(f"{count} ({count / total:.0%})" for count in right.loc[kind])]
        for kind, total in n_fits.items()
    ]
    print_table(["Kind", "Fits", *right], rows)
    listed = fits[(fits.failure != "") | (~fits.is_right & (fits.method == "quorumfit"))]
    rows = [
        [f.method, f.table, f.kind, f.failure or f"{f.regret:.3g}"] for f in listed.itertuples()
    ]
    print("The misses of quorumfit, and the fits of any method that failed:\n")
    print_table(["Method", "Table", "Kind", "Regret"], rows)
    if options.csv:
        fits.to_csv(options.csv, index=False)
    if options.plot:
        draw(right, n_fits, options.plot)


if __name__ == "__main__":
    main()
