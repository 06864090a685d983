"""A small command beside a plain script, and the first one: `python -m benchmarks.startup`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.harness import print_table
from quorumfit import datasets

SCRIPT = """
import sys, pandas
from sklearn.linear_model import LinearRegression
table = pandas.read_csv(sys.argv[1])
print(LinearRegression().fit(table.drop(columns="y"), table.y).coef_)
"""


def seconds(words, **variables):
    environment = os.environ | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installation has its bytecode.
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    case = datasets.regression(2_000, 10, 1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.csv")
        pd.DataFrame(case.X).add_prefix("x").assign(y=case.y).to_csv(path, index=False)
        command = ["-m", "quorumfit", "regress", path, "--target", "y"]
        script = ["-c", SCRIPT, path]
        ours, theirs = map(
            min, zip(*((seconds(command), seconds(script)) for _ in range(10)), strict=True)
        )
        first = seconds(command, NUMBA_CACHE_DIR=folder)
    row = [f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}", f"{first - ours:.1f}"]
    print_table(["The command, s", "The script, s", "Ratio", "Compiling, the first time, s"], [row])


if __name__ == "__main__":
    main()
