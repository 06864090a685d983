"""The smallest share of outliers with which an attack ruins each method."""

from bisect import bisect_left
from functools import partial

import numpy as np
from matplotlib.ticker import PercentFormatter

from benchmarks.harness import print_table
from benchmarks.paper import problems
from benchmarks.paper.drawing import line, panels
from benchmarks.paper.problems import PROBLEMS
from quorumfit import theory

METHODS = (problems.AVERAGE, problems.MEDIAN, problems.DEFAULT)
SHARD_COUNTS = (5, 10, 20, 40)
ROWS_A_SHARD = 1_000
BASE_BREAKDOWN = 0.5
# The attacker spoils this share of the rows in as few shards as will do.
SHARES_IN_A_SHARD = (0.52, 0.6, 1.0, 0.48, 0.44, 0.4, 0.3)
RUINED = 0.5  # relative error


def is_ruined(problem, method, k, share, n_attacked):
    case = problem.make(n=k * ROWS_A_SHARD, k=k, fraction=0)
    in_front = np.arange(k * ROWS_A_SHARD) % ROWS_A_SHARD < share * ROWS_A_SHARD
    problem.spoil(case, in_front & (case.shard < n_attacked))
    return problem.error(problem.fit(method, case), case) > RUINED


def measured_breakdown(problem, method, k):
    cheapest = 1.0
    for share in SHARES_IN_A_SHARD:
        ruins = partial(is_ruined, problem, method, k, share)
        cheaper = [n for n in range(1, k + 1) if share * n / k < cheapest]
        if cheaper and ruins(cheaper[-1]):
            cheapest = share * cheaper[bisect_left(cheaper[:-1], True, key=ruins)] / k
    return cheapest


def run():
    figure, (row,) = panels(1, len(PROBLEMS), sharey=True)
    proved = {
        "λ*/k": [theory.breakdown_of_mean(BASE_BREAKDOWN, k) for k in SHARD_COUNTS],
        "λ*/2": [theory.breakdown_of_median(BASE_BREAKDOWN)] * len(SHARD_COUNTS),
    }
    table = dict(proved)
    for problem, axes in zip(PROBLEMS, row, strict=True):
        for method in METHODS:
            shares = [measured_breakdown(problem, method, k) for k in SHARD_COUNTS]
            table[f"{problem.name}, {method}"] = shares
            line(axes, SHARD_COUNTS, shares, method)
        for (name, shares), dashes in zip(proved.items(), (":", "--"), strict=True):
            line(axes, SHARD_COUNTS, shares, name, color="black", linestyle=dashes, linewidth=1)
        axes.set(xscale="log", title=problem.name, xlabel="shards, k", ylim=(0, 0.56))
        axes.set_xticks(SHARD_COUNTS, SHARD_COUNTS)
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    row[0].set_ylabel("outliers that ruin the fit")
    rows = [[name, *(f"{share:.1%}" for share in shares)] for name, shares in table.items()]
    print_table(["", *(f"k = {k}" for k in SHARD_COUNTS)], rows)
    return figure
