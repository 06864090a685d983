"""Time against the number of rows and the number of shards."""

import time
from concurrent.futures import Executor, Future

from benchmarks.harness import print_table
from benchmarks.paper import problems
from benchmarks.paper.drawing import line, panels, plain_ticks
from benchmarks.paper.problems import N_SHARDS, PROBLEMS

METHODS = tuple(method for method in problems.METHODS if method != problems.PERMUTED)
ROW_COUNTS = (10_000, 50_000, 200_000, 1_000_000)
SHARD_COUNTS = (1, 5, 25, 125)
N_ROWS = 400_000
PATIENCE_S = 0.5


class Stopwatch(Executor):
    """Runs tasks in turn, and adds up the time that a machine for each would have saved."""

    def __init__(self):
        self._rounds = []
        self._task = None

    def submit(self, task, shard):
        if task is not self._task:
            self._task = task
            self._rounds.append([])
        future, start = Future(), time.perf_counter()
        future.set_result(task(shard))
        self._rounds[-1].append(time.perf_counter() - start)
        return future

    @property
    def saved(self):
        return sum(sum(times) - max(times) for times in self._rounds)


def seconds(problem, method, case, projected=False):
    """Return the best of up to three fits."""
    times, begun = [], time.perf_counter()
    while len(times) < 3 and time.perf_counter() - begun < PATIENCE_S:
        stopwatch, start = Stopwatch(), time.perf_counter()
        problem.fit(method, case, engine=stopwatch if projected else None)
        times.append(time.perf_counter() - start - stopwatch.saved)
    return min(times)


def draw(axes, name, counts, times):
    for method in METHODS:
        line(axes, counts, [row[method] for row in times], method)
    axes.set(xscale="log", yscale="log", xlabel=name)
    plain_ticks(axes.xaxis)
    plain_ticks(axes.yaxis)
    rows = [
        [f"{n:,}", *(f"{row[m]:.3f}" for m in METHODS)]
        for n, row in zip(counts, times, strict=True)
    ]
    print_table([f"{axes.get_title()}; {name}", *METHODS], rows)


def run():
    figure, grid = panels(len(PROBLEMS), 3, sharey="row")
    for problem, (by_rows, by_shards, projected) in zip(PROBLEMS, grid, strict=True):
        for method in METHODS:  # loads the compiled kernels
            problem.fit(method, problem.make())
        cases = (problem.make(n=n) for n in ROW_COUNTS)
        by_rows.set(title=f"{problem.name}, k = {N_SHARDS}", ylabel="seconds")
        draw(
            by_rows,
            "rows, n",
            ROW_COUNTS,
            [{m: seconds(problem, m, c) for m in METHODS} for c in cases],
        )
        by_shards.set_title(f"n = {N_ROWS:,}, this machine")
        projected.set_title("a machine a shard (projected)")
        for axes in (by_shards, projected):
            cases = (problem.make(n=N_ROWS, k=k) for k in SHARD_COUNTS)
            times = [{m: seconds(problem, m, c, axes is projected) for m in METHODS} for c in cases]
            draw(axes, "shards, k", SHARD_COUNTS, times)
    return figure
