"""What the PCA and the covariance benchmarks share."""

import warnings

import numpy as np

from benchmarks.harness import print_table
from quorumfit import QuorumWarning, datasets

PLACEMENTS = (("even", 0.2), ("even", 0.4), ("whole", 0.4), ("majority", 0.45))
SEEDS = range(5)

warnings.simplefilter("ignore", QuorumWarning)


def print_accuracy(make_case, estimate, oracle):
    """Print the RMS error of `estimate(X, shards)` over that of `oracle(clean rows)`."""

    def ratio(sort=False, **scenario):
        errors = np.zeros(2)
        for seed in SEEDS:
            case = make_case(seed=seed, **scenario)
            X = case.X[np.argsort(case.X[:, 0])] if sort else case.X
            estimates = (estimate(X, case.shard), oracle(case.X[~case.outlier]))
            errors += [np.square(one - case.truth).sum() for one in estimates]
        return f"{np.sqrt(errors[0] / errors[1]):.2f}"

    print_table(["No outliers", "Sorted"], [[ratio(fraction=0), ratio(fraction=0, sort=True)]])
    print_table(
        ["Outliers", *(f"{placement} {share:.0%}" for placement, share in PLACEMENTS)],
        (
            [kind, *(ratio(kind=kind, placement=a, fraction=b) for a, b in PLACEMENTS)]
            for kind in datasets.CLOUD_OUTLIERS
        ),
    )


def print_race(title, results, error_of):
    """Print each contestant's time beside that of the first, and `error_of(its value)`."""
    own = next(iter(results.values()))
    rows = [
        [name, result.failure, "", "", ""]
        if result.failure
        else [
            name,
            f"{result.seconds:.3g}",
            f"{result.seconds / own.seconds:.3g}",
            "" if np.isnan(result.extra_mb) else f"{result.extra_mb:.0f}",
            f"{error_of(np.array(result.values['value'])):.3g}",
        ]
        for name, result in results.items()
    ]
    print_table([title, "Seconds", "÷ quorumfit", "Extra MB", "Error ÷ oracle"], rows)
