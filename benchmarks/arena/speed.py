"""The time to fit each unspoiled table of a folder, beside that of lmrob."""

import warnings
from collections.abc import Iterable

import quorumfit as qf
from benchmarks.arena.tables import Table
from benchmarks.harness import measure, print_table, run_r


def compare_speed(tables: Iterable[Table]) -> None:
    """Sum the times over the tables on which lmrob finishes."""
    times = []
    for table in tables:
        arrays = {"X": table.design, "y": table.y}
        theirs = run_r(["robustbase"], "lmrob(y ~ X)", arrays, repeats=1, memory_gb=4)
        if not theirs.failure:
            with warnings.catch_warnings(action="ignore"):
                ours, _ = measure(lambda t=table: qf.RobustRegression().fit(t.X, t.y), repeats=3)
            times.append((ours.seconds, theirs.seconds))
    ours, theirs = map(sum, zip(*times, strict=True))
    row = [len(times), f"{ours:.2f}", f"{theirs:.1f}", f"{theirs / ours:.0f}"]
    print_table(["Tables", "quorumfit, s", "lmrob, s", "Lead"], [row])
