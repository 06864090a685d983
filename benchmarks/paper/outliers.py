"""Error against the share of outliers, for each way of placing them on the machines."""

from matplotlib.ticker import PercentFormatter

from benchmarks.harness import print_table
from benchmarks.paper.drawing import line, panels, plain_ticks
from benchmarks.paper.problems import METHODS, PROBLEMS, REGRESSION, SEEDS, SUBSPACE, figures, rms
from quorumfit.datasets import PLACEMENTS

SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.45)
TITLES = {"even": "on every shard", "whole": "filling whole shards", "majority": "on 60% of shards"}
HARD_CASES = (
    (REGRESSION, "no outliers", {"fraction": 0}),
    (REGRESSION, "mirror, even 40%", {"kind": "mirror", "fraction": 0.4}),
    (REGRESSION, "drift, even 20%", {"kind": "drift", "fraction": 0.2}),
    (
        REGRESSION,
        "drift, majority 45%",
        {"kind": "drift", "fraction": 0.45, "placement": "majority"},
    ),
    (REGRESSION, "leverage, even 55%", {"fraction": 0.55}),
    (SUBSPACE, "no outliers", {"fraction": 0}),
    (SUBSPACE, "subspace, even 55%", {"fraction": 0.55}),
)


def error_ratios(problem, **scenario):
    """Return each method's RMS error over the seeds, divided by the oracle's."""
    cases = [problem.make(seed=seed, **scenario) for seed in SEEDS]
    oracle = rms([problem.oracle_error(case) for case in cases])
    return {
        method: rms([problem.error(problem.fit(method, case), case) for case in cases]) / oracle
        for method in METHODS
    }


def run():
    figure, grid = panels(len(PROBLEMS), len(PLACEMENTS), sharex=True, sharey="row")
    table = []
    for problem, row in zip(PROBLEMS, grid, strict=True):
        for placement, axes in zip(PLACEMENTS, row, strict=True):
            ratios = [error_ratios(problem, fraction=s, placement=placement) for s in SHARES]
            for method in METHODS:
                line(axes, SHARES, [ratio[method] for ratio in ratios], method)
            axes.set(yscale="log", title=f"{problem.name}: {TITLES[placement]}")
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            plain_ticks(axes.yaxis)
            table.append([f"{problem.name}, {placement}", *figures(ratios[-2].values())])
        row[0].set_ylabel("error ÷ the oracle's")
    figure.supxlabel("share of all rows that are outliers", fontsize="medium")
    print_table([f"{SHARES[-2]:.0%} outliers", *METHODS], table)
    return figure


def print_losses():
    table = [
        [f"{problem.name}: {name}", *figures(error_ratios(problem, **scenario).values())]
        for problem, name, scenario in HARD_CASES
    ]
    print_table(["", *METHODS], table)
