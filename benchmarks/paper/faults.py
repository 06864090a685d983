"""One machine in twenty is broken, late or garbled."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import print_table
from benchmarks.paper import problems
from benchmarks.paper.drawing import STYLES, panels, plain_ticks
from benchmarks.paper.problems import PROBLEMS, SEEDS, figures, machines, rms

METHODS = (problems.AVERAGE, problems.PERMUTED, problems.MEDIAN, problems.DEFAULT)
FAULTS = ("no fault", "broken", "late", "garbled")
OUTLIER_SHARE = 0.1
TIMEOUT_S = 0.5


class Stalled:
    """A shard whose rows take too long to come."""

    def __getattr__(self, name):
        time.sleep(2 * TIMEOUT_S)


class OneBadMachine(ThreadPoolExecutor):
    """Threads, among which the machine that holds `rows` answers late or wrongly."""

    def __init__(self, rows, fault):
        super().__init__(max_workers=1)
        self._rows, self._fault = rows, fault

    def submit(self, task, shard):
        if not self._rows[shard.sample(1, 0).rows[0]]:
            return super().submit(task, shard)
        if self._fault == "late":
            return super().submit(task, Stalled())
        return super().submit(lambda: self._garble(task(shard)))

    def _garble(self, reply):
        """Make the reply's arrays 100 times as large.

        Symmetric matrices and histograms, the arrays in single precision, are spared. Screening
        would catch those and drop the whole reply.
        """
        if dataclasses.is_dataclass(reply):
            fields = {
                f.name: self._garble(getattr(reply, f.name)) for f in dataclasses.fields(reply)
            }
            return dataclasses.replace(reply, **fields)
        is_floats = isinstance(reply, np.ndarray) and reply.dtype == np.float64
        if not is_floats or (reply.ndim == 2 and np.array_equal(reply, reply.T)):
            return reply
        return 100 * reply


def error_ratio(problem, method, fault):
    errors, oracle = [], []
    for seed in SEEDS:
        case = problem.make(fraction=OUTLIER_SHARE, seed=seed)
        oracle.append(problem.oracle_error(case))
        shards = machines(method, case)
        if fault == "broken":  # after any permutation, so that shuffling cannot dilute it
            problem.spoil(case, shards == 0)
        with OneBadMachine(shards == 0, fault) as pool:
            engine = pool if fault in ("late", "garbled") else None
            timeout = TIMEOUT_S if fault == "late" else None
            model = problem.fit(method, case, shards, engine=engine, timeout=timeout)
        errors.append(problem.error(model, case))
    return rms(errors) / rms(oracle)


def run():
    figure, (row,) = panels(1, len(PROBLEMS))
    table = []
    for problem, axes in zip(PROBLEMS, row, strict=True):
        ratios = np.array([[error_ratio(problem, m, fault) for m in METHODS] for fault in FAULTS])
        for j, method in enumerate(METHODS):
            places = np.arange(len(FAULTS)) + 0.2 * (j - (len(METHODS) - 1) / 2)
            axes.bar(places, ratios[:, j], 0.18, label=method, color=STYLES[method]["color"])
        axes.set(yscale="log", title=problem.name, ylim=(0.5, max(2 * ratios.max(), 12)))
        axes.set_xticks(range(len(FAULTS)), FAULTS)
        plain_ticks(axes.yaxis)
        table += [
            [f"{problem.name}, {f}", *figures(r)] for f, r in zip(FAULTS, ratios, strict=True)
        ]
    row[0].set_ylabel("error ÷ the oracle's")
    print_table(["", *METHODS], table)
    return figure
