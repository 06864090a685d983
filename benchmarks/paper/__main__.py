"""Reruns the paper's claims, prints their tables, and draws them for docs/experiments.md."""

import argparse
import warnings
from pathlib import Path

from benchmarks.paper import breakdown, faults, gossip, outliers, timing
from benchmarks.paper.drawing import save
from quorumfit import QuorumWarning

EXPERIMENTS = {
    "outliers": outliers.run,
    "losses": outliers.print_losses,
    "faults": faults.run,
    "breakdown": breakdown.run,
    "gossip": gossip.run,
    "timing": timing.run,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}; default: all")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "docs" / "images")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in EXPERIMENTS]:
        parser.error(f"no experiment {unknown[0]!r}; choose from {', '.join(EXPERIMENTS)}")
    warnings.simplefilter("ignore", QuorumWarning)  # bad shards are the point here
    for name in arguments.names or EXPERIMENTS:
        print(f"## {name}\n", flush=True)
        if (figure := EXPERIMENTS[name]()) is not None:
            save(figure, arguments.out / f"paper-{name}.png")


if __name__ == "__main__":
    main()
