"""Counts and amounts: `python -m benchmarks.glm [speed] [accuracy] [inference]`."""

import sys
import warnings

import numpy as np
import pandas as pd

import quorumfit as qf
from benchmarks.harness import print_table, run_python, run_r
from quorumfit.datasets import place

#: The family, the mean of a typical row, and how targets are drawn.
NOISES = {
    "Poisson": ("poisson", 8, lambda rng, mean: rng.poisson(mean)),
    "overdispersed": ("poisson", 8, lambda rng, m: rng.poisson(m * rng.gamma(2, 0.5, len(m)))),
    "Gamma": ("gamma", 500, lambda rng, mean: rng.gamma(3, mean / 3)),
    "Tweedie, half zeros": ("tweedie", 400, lambda rng, mean: claims(rng, mean)),
}
FAULTS = ("shifted", "wrong units", "far out")
PLACEMENTS = [("even", 0.2), ("even", 0.4), ("whole", 0.4), ("majority", 0.4)]


def claims(rng, mean):
    count = rng.poisson(np.sqrt(mean) / 30)
    return rng.gamma(count + 1e-300, 30 * np.sqrt(mean)) * (count > 0)


def make_rows(noise, n_rows, n_features, fault="", placement="even", share=0.0, seed=0):
    """Return X, y, the true slopes, which rows are bad, and each row's shard."""
    rng, (_, level, draw) = np.random.default_rng(seed), NOISES[noise]
    X, truth = rng.normal(size=(n_rows, n_features)), rng.normal(size=n_features)
    truth *= 0.6 / np.linalg.norm(truth)
    y = draw(rng, level * np.exp(X @ truth)).astype(float)
    bad, shards = place(n_rows, 20, share, placement, rng)
    if fault == "far out":
        X[bad] = rng.uniform(-10, 10, X[bad].shape)
    else:
        y[bad] = y[bad] * 1_000 if fault == "wrong units" else y[bad] + 100 * level
    return X, y, truth, bad, shards


def timed_fit(name, n_rows, share):
    X, y, *_ = make_rows("Poisson", n_rows, 20, "shifted", share=share)
    if name == "glum":
        from glum import GeneralizedLinearRegressor

    def fit():
        model = (
            GeneralizedLinearRegressor(family="poisson", alpha=0)
            if name == "glum"
            else qf.RobustGLM()
        )
        return {"value": model.fit(X, y).coef_}

    return fit


def speed():
    rows = []
    for n_rows, share, peer in [
        (1_000_000, 0, "glum"),
        (1_000_000, 0.1, "glum"),
        (100_000, 0.1, "glmrob"),
    ]:
        X, y, truth, bad, _ = make_rows("Poisson", n_rows, 20, "shifted", share=share)
        oracle = np.linalg.norm(qf.RobustGLM(max_outliers=0).fit(X[~bad], y[~bad]).coef_ - truth)
        ours = run_python(timed_fit, "quorumfit", n_rows, share)
        if peer == "glum":
            theirs = run_python(timed_fit, peer, n_rows, share)
        else:
            theirs = run_r(
                ["robustbase"], "glmrob(y ~ X, poisson)", {"X": X, "y": y}, "coef(fit)[-1]"
            )
        cells = [
            one.failure
            or f"{one.seconds:.3g} s, {np.linalg.norm(one.values['value'] - truth) / oracle:.2f}"
            for one in (ours, theirs)
        ]
        lead = f"{theirs.seconds / ours.seconds:.1f}"
        rows.append([f"{n_rows:,} × 20, {share:.0%}", cells[0], f"{peer}: {cells[1]}", lead])
    print_table(["Poisson rows, shifted", "quorumfit", "Peer", "Lead"], rows)


def error_ratio(noise, fault, placement, share, seeds=range(100, 110)):
    squares, family = np.zeros(2), NOISES[noise][0]
    for seed in seeds:
        X, y, truth, bad, shards = make_rows(noise, 10_000, 10, fault, placement, share, seed)
        ours = qf.RobustGLM(family).fit(X, y, shards=shards)
        oracle = qf.RobustGLM(family, max_outliers=0).fit(X[~bad], y[~bad])
        level = np.log(NOISES[noise][1])
        squares += [
            np.sum((m.coef_ - truth) ** 2) + (m.intercept_ - level) ** 2 for m in (ours, oracle)
        ]
    return np.sqrt(squares[0] / squares[1])


def accuracy():
    rows = [
        [noise]
        + [", ".join(f"{error_ratio(noise, f, *how):.2f}" for how in PLACEMENTS) for f in FAULTS]
        for noise in NOISES
    ]
    print_table(["Error ÷ oracle's", *FAULTS], rows)


def coverage_and_size(noise, share, n_trials=1_000):
    """Test a factor of five levels that has no effect."""
    covered, rejected = [], []
    for seed in range(n_trials):
        drawn = noise if noise in NOISES else "Poisson"
        X, y, truth, bad, _ = make_rows(drawn, 1_000, 3, "shifted", share=share, seed=seed)
        rng, model = np.random.default_rng([seed, 1]), qf.RobustGLM(NOISES[drawn][0])
        if noise == "regression":
            model, y = qf.RobustRegression(), X @ truth + rng.normal(size=len(y)) + 20 * bad
        elif noise == "classification":
            model, y = qf.RobustLogisticRegression(), X @ truth + rng.logistic(size=len(y)) > 0
            X[bad, 0] = 9_999
        table = pd.DataFrame(X).add_prefix("x").assign(kind=rng.choice(list("abcde"), len(y)))
        limits = model.fit(table, y).conf_int()[1:4]
        covered.append((limits.lower < truth) & (truth < limits.upper))
        rejected.append(model.wald_test("kind").p_value < 0.05)
    return f"{np.mean(covered):.1%}, {np.mean(rejected):.1%}"


def inference():
    jobs = ["regression", "classification", *NOISES]
    rows = [[job, *(coverage_and_size(job, share) for share in (0, 0.2))] for job in jobs]
    print_table(["Coverage, and size of the test", "clean", "20% bad rows"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", qf.QuorumWarning)
    for part in sys.argv[1:] or ["speed", "accuracy", "inference"]:
        {"speed": speed, "accuracy": accuracy, "inference": inference}[part]()
