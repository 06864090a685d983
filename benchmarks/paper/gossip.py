"""Bytes sent for equal accuracy: a coordinator, against gossip between neighbours on a ring."""

import numpy as np

from benchmarks.harness import print_table
from benchmarks.paper import problems
from benchmarks.paper.drawing import line, panels, plain_ticks
from benchmarks.paper.problems import PROBLEMS, rows_of
from quorumfit import geometric_median

SHARD_COUNTS = (10, 20, 40)
ROWS_A_SHARD = 2_000
SCENARIO = {"fraction": 0.2, "placement": "whole"}
CLOSE_ENOUGH = 1.1  # times the error of the exact median
MAX_WEISZFELD_STEPS = 30


def exchange(values):
    """Each node averages its value with its two neighbours'."""
    return (np.roll(values, 1, axis=0) + values + np.roll(values, -1, axis=0)) / 3


def gossip_median(estimates, n_exchanges):
    """Yield every node's view after each Weiszfeld step, whose sums are found by gossip."""
    weights = np.ones((len(estimates), 1))
    for _ in range(MAX_WEISZFELD_STEPS):
        sums = np.hstack([weights * estimates, weights])
        for _ in range(n_exchanges):
            sums = exchange(sums)
        views = sums[:, :-1] / sums[:, -1:]
        yield views
        weights = 1 / np.linalg.norm(estimates - views, axis=1, keepdims=True).clip(1e-12)


def numbers_in_estimate(problem):
    p = problem.n_features
    return p + 1 if problem is problems.REGRESSION else p * (p + 1) // 2  # half of a projector


def gossip_curve(problem, case, estimates, n_exchanges):
    """Return (bytes so far, error at the worst node) after each step."""
    step_bytes = n_exchanges * 2 * len(estimates) * 8 * (numbers_in_estimate(problem) + 1)
    errors = [
        max(problem.distance(view, case) for view in views)
        for views in gossip_median(estimates, n_exchanges)
    ]
    return step_bytes * np.arange(1, len(errors) + 1), np.array(errors)


def compare(problem, k):
    """Return gossip's best curve, the bytes at which it is close enough, and the other points."""
    case = problem.make(n=k * ROWS_A_SHARD, k=k, **SCENARIO)
    fits = [problem.robust(n_shards=1).fit(*rows_of(case, case.shard == j)) for j in range(k)]
    estimates = np.array([problem.parameters(fit) for fit in fits])
    oracle, exact = problem.oracle_error(case), problem.distance(geometric_median(estimates), case)

    def cost(curve):
        return curve[0][curve[1] <= CLOSE_ENOUGH * exact].min(initial=np.iinfo(np.int64).max)

    # Gossip is given the number of exchanges a step that suits it best, with hindsight.
    counts = np.unique(np.geomspace(k / 2, k * k, 8).astype(int))
    sent, errors = min((gossip_curve(problem, case, estimates, n) for n in counts), key=cost)
    points = {"the estimates alone": (8 * k * numbers_in_estimate(problem), exact / oracle)}
    for method in (problems.MEDIAN, problems.DEFAULT):
        model = problem.fit(method, case)
        points[method] = model.bytes_sent_, problem.error(model, case) / oracle
    first = np.flatnonzero(errors <= CLOSE_ENOUGH * exact)[0]
    points["gossip"] = sent[first], errors[first] / oracle
    return (sent, errors / oracle), points


def run():
    figure, (row,) = panels(1, len(PROBLEMS))
    table = []
    for problem, axes in zip(PROBLEMS, row, strict=True):
        for k in SHARD_COUNTS:
            (sent, errors), points = compare(problem, k)
            cells = [f"{size / 1e3:,.0f} kB ({ratio:.1f})" for size, ratio in points.values()]
            table.append([f"{problem.name}, k = {k}", *cells])
        line(axes, sent / 1e3, errors, "gossip", color="black", marker=".")
        for name, (size, ratio) in list(points.items())[:-1]:
            look = (
                {} if name in problems.METHODS else {"marker": "D", "color": "#009E73", "mfc": "w"}
            )
            line(axes, size / 1e3, ratio, name, linestyle="", markersize=8, **look)
        axes.set(xscale="log", yscale="log", title=f"{problem.name}, k = {k}", xlabel="kB sent")
        axes.set_ylim(0.6, max(12, 1.5 * errors.max()))
        plain_ticks(axes.xaxis)
        plain_ticks(axes.yaxis)
    row[0].set_ylabel("error ÷ the oracle's")
    print_table(["sent (error ÷ the oracle's)", *points], table)
    return figure
