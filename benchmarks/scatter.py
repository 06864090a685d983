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


def print_wrong_cells(estimate, oracle, truth_of):
    """Print the RMS error with 10% wrong cells and 5% gaps, over that of the whole clean sample."""
    faults = {
        "9999": lambda X: 9_999,
        "100 times too large": lambda X: 100 * X,
        "6 deviations too high": lambda X: X + 6 * X.std(axis=0),
    }
    ratios = []
    for fault in faults.values():
        errors = np.zeros(2)
        for seed in SEEDS:
            rng = np.random.default_rng(seed)
            loadings = 1.5 * rng.standard_normal((20, 5))
            clean = rng.standard_normal((20_000, 25)) @ np.hstack([loadings, np.eye(20)]).T
            X = np.where(rng.random(clean.shape) < 0.1, fault(clean), clean)
            X[rng.random(X.shape) < 0.05] = np.nan
            truth = truth_of(loadings @ loadings.T + np.eye(20))
            errors += [np.square(one - truth).sum() for one in (estimate(X, None), oracle(clean))]
        ratios.append(f"{np.sqrt(errors[0] / errors[1]):.2f}")
    print_table(["Wrong cells", *faults], [["Error ÷ the clean sample's", *ratios]])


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
