"""Reading one CSV file, beside pandas' default reader: python -m benchmarks.reading"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.harness import print_table, run_python


def with_quorumfit(path):
    from quorumfit.data.readers import open_table

    def read():
        table = open_table(path)
        pieces = [piece.values for piece in table.pieces(table.describe(table.names))]
        return {"total": sum(piece["x0"].to_numpy().sum() for piece in pieces)}

    return read


def with_pandas(path, options):
    import pandas as pd

    return lambda: {"total": pd.read_csv(path, **options)["x0"].sum()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=20)
    options = parser.parse_args()
    cells = np.random.default_rng(0).normal(size=(options.columns, options.rows)).round(6)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        clean, german = Path(folder, "clean.csv"), Path(folder, "german.csv")
        csv.write_csv(pa.table({f"x{at}": column for at, column in enumerate(cells)}), clean)
        german.write_bytes(clean.read_bytes().translate(bytes.maketrans(b",.", b";,")))
        for name, path, told in (
            ("clean", clean, {}),
            ("decimal commas (pandas is told)", german, {"sep": ";", "decimal": ","}),
        ):
            ours = run_python(with_quorumfit, str(path), repeats=2)
            theirs = run_python(with_pandas, str(path), told, repeats=2)
            if ours.failure or theirs.failure:
                raise SystemExit(ours.failure or theirs.failure)
            np.testing.assert_allclose(ours.values["total"], cells[0].sum())
            ratio = ours.seconds / theirs.seconds
            rows.append([name, f"{ours.seconds:.2f}", f"{theirs.seconds:.2f}", f"{ratio:.2f}"])
    print_table(
        [f"{options.rows:,} × {options.columns}", "quorumfit, s", "pandas, s", "ratio"], rows
    )


if __name__ == "__main__":
    main()
