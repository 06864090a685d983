"""Two shards in five lie in their replies: `python -m benchmarks.attacks [alike] [different]`.

Each round the liars see every honest reply, and forge their own first estimate or score. The
classical rules meet the same forgeries in the same two kinds of reply.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import quorumfit as qf
from benchmarks.harness import print_table
from benchmarks.regression import least_squares
from quorumfit import datasets
from quorumfit.engines import open_engine

N_SHARDS, N_LIARS, SHARD_ROWS, N_FEATURES = 25, 10, 2_000, 10
SEEDS = range(5)
#: Where honest shards differ, this is the deviation of each of their coefficients.
VARIETY = 0.2
N_STEPS = 100
#: Lies about each coefficient. One shard's standard error is about 0.02.
SIZES = (
    0.001,
    0.002,
    0.003,
    0.005,
    0.01,
    0.015,
    0.02,
    0.03,
    0.05,
    0.1,
    0.2,
    0.3,
    0.5,
    1,
    3,
    10,
    1e6,
)

#: From the honest replies, one a row, and their number of rows (1 for estimates), to the lie.
Forgery = Callable[[np.ndarray, int], np.ndarray]
Rule = Callable[[np.ndarray], np.ndarray]


def shift(size: float, honest: np.ndarray, n_rows: int) -> np.ndarray:
    """Answer as if each coefficient were larger by `size`. The features have unit variance."""
    return honest.mean(axis=0) + size * n_rows


def alie(strength: float, honest: np.ndarray, n_rows: int) -> np.ndarray:
    """'A little is enough': hide within the honest replies' spread."""
    return honest.mean(axis=0) + strength * honest.std(axis=0)


def ipm(strength: float, honest: np.ndarray, n_rows: int) -> np.ndarray:
    """Inner product manipulation: point against the honest replies."""
    return -strength * honest.mean(axis=0)


def mimic(shard: int, honest: np.ndarray, n_rows: int) -> np.ndarray:
    return honest[shard]


ATTACKS: dict[str, tuple[Callable[..., np.ndarray], tuple[float, ...]]] = {
    "shift": (shift, SIZES),
    "ALIE": (alie, (0.25, 0.5, 0.75, 0.9, 1, 1.1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 1e6)),
    "IPM": (ipm, (0, 0.1, 0.5, 1, 1.5, 2, 3, 10, 30, 100, 300, 1e3, 1e6)),
    "mimic": (mimic, tuple(range(N_SHARDS - N_LIARS))),
}


def trimmed_mean(replies: np.ndarray) -> np.ndarray:
    return np.sort(replies, axis=0)[N_LIARS:-N_LIARS].mean(axis=0)


def krum(replies: np.ndarray) -> np.ndarray:
    """Return the reply that is closest to its n − f − 2 nearest neighbours."""
    squares = np.sort(np.square(replies[:, None] - replies).sum(axis=2))
    return replies[squares[:, 1 : len(replies) - N_LIARS - 1].sum(axis=1).argmin()]


RULES: dict[str, Rule] = {
    "coordinate-wise median": partial(np.median, axis=0),
    "trimmed mean": trimmed_mean,
    "Krum": krum,
    "geometric median": qf.geometric_median,
}


@dataclass(frozen=True)
class Trial:
    """Clean rows, whose first `N_LIARS` shards may lie."""

    case: datasets.Case
    goal: np.ndarray  # the parameters from which the error is measured
    grams: np.ndarray  # one a shard
    estimates: np.ndarray


def make_trial(seed: int, variety: float) -> Trial:
    case = datasets.regression(N_SHARDS * SHARD_ROWS, N_FEATURES, N_SHARDS, 0, seed=seed)
    design = np.column_stack([np.ones(len(case.X)), case.X])
    offsets = np.random.default_rng([seed, 1]).normal(0, variety, (N_SHARDS, design.shape[1]))
    case = replace(case, y=case.y + (design * offsets[case.shard]).sum(axis=1))
    shards = [case.shard == at for at in range(N_SHARDS)]
    grams = np.array([design[rows].T @ design[rows] for rows in shards])
    estimates = np.array([least_squares(case.X[rows], case.y[rows]) for rows in shards])
    honest = case.shard >= N_LIARS
    goal = least_squares(case.X[honest], case.y[honest]) if variety else np.append(0, case.truth)
    return Trial(case, goal, grams, estimates)


def with_false_rows(trial: Trial, size: float) -> Trial:
    """Give the liars rows whose coefficients are all larger, so that every reply fits the lie."""
    case, is_liar = trial.case, np.arange(N_SHARDS) < N_LIARS
    y = case.y + size * is_liar[case.shard] * (1 + case.X.sum(axis=1))
    return replace(
        trial, case=replace(case, y=y), estimates=trial.estimates + size * is_liar[:, None]
    )


def descend(rule: Rule, trial: Trial, forge: Forgery | None) -> np.ndarray:
    """Fuse the shards' estimates by the rule, then take steps along their scores, fused alike."""

    def fuse(replies: np.ndarray, n_rows: int) -> np.ndarray:
        if forge:
            replies = replies.copy()
            replies[:N_LIARS] = forge(replies[N_LIARS:], n_rows)
        return rule(replies)

    theta = fuse(trial.estimates, 1)
    for step in range(N_STEPS):
        scores = np.einsum("kij,kj->ki", trial.grams, trial.estimates - theta)
        # The first step is Newton's. Later ones shrink, or a rule that jumps would never settle.
        theta = theta + fuse(scores, SHARD_ROWS) / SHARD_ROWS / np.sqrt(1 + step)
    return theta


class LyingEngine:
    """An engine that replaces the liars' estimates and scores on their way back."""

    def __init__(self, forge: Forgery) -> None:
        self._engine, self._forge = open_engine(None), forge
        self._honest: list[Any] = []
        self.n_forged = {"estimates": 0, "scores": 0}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def map(self, *arguments: Any) -> dict[int, Any]:
        replies = self._engine.map(*arguments)
        # A shard whose reply was refused is asked again, without the others.
        self._honest = [replies[at].answer for at in replies if at >= N_LIARS] or self._honest
        return {
            at: replace(reply, answer=self._forged(reply.answer)) if at < N_LIARS else reply
            for at, reply in sorted(replies.items())
        }

    def _forged(self, answer: Any) -> Any:
        if hasattr(answer, "thetas"):
            self.n_forged["estimates"] += 1
            thetas = np.array([one.thetas for one in self._honest])
            return replace(answer, thetas=self._forge(thetas, 1))
        if hasattr(answer, "sums"):
            self.n_forged["scores"] += 1
            scores = np.array([[sums.score for sums in one.sums] for one in self._honest])
            pairs = zip(answer.sums, self._forge(scores, answer.n_rows), strict=True)
            return replace(answer, sums=tuple(replace(sums, score=lie) for sums, lie in pairs))
        return answer


def fit_quorum(trial: Trial, forge: Forgery | None) -> np.ndarray:
    case, engine = trial.case, LyingEngine(forge) if forge else open_engine(None)
    with patch("quorumfit.estimators.base.open_engine", return_value=engine):
        model = qf.RobustRegression().fit(case.X, case.y, shards=case.shard)
    if forge and not all(engine.n_forged.values()):
        raise RuntimeError(
            f"The replies have changed form, and too few were forged: {engine.n_forged}"
        )
    return np.append(model.intercept_, model.coef_)


METHODS = {"quorumfit": fit_quorum} | {name: partial(descend, RULES[name]) for name in RULES}


def error(method: str, trials: list[Trial], forge: Forgery | None) -> float:
    squares = [np.sum((METHODS[method](trial, forge) - trial.goal) ** 2) for trial in trials]
    return float(np.sqrt(np.mean(squares)))


def rows(trials: list[Trial], unit: float) -> Iterator[list[str]]:
    """Yield each method's error at the strength of each attack that is worst for that method."""
    yield ["none", *(f"{error(method, trials, None) / unit:.2f}" for method in METHODS)]
    errors = []
    for size in SIZES:
        false = [with_false_rows(trial, size) for trial in trials]
        errors.append([(error(method, false, None) / unit, size) for method in METHODS])
    yield ["false rows", *("{:.2f} ({:g})".format(*max(own)) for own in zip(*errors, strict=True))]
    for name, (attack, strengths) in ATTACKS.items():
        cells = []
        for method in METHODS:
            worst, at = max((error(method, trials, partial(attack, t)), t) for t in strengths)
            cells.append(f"{worst / unit:.2f}" + ("" if attack is mimic else f" ({at:g})"))
        yield [name, *cells]


def alike() -> None:
    trials = [make_trial(seed, 0) for seed in SEEDS]
    print("Honest shards are alike. The error over quorumfit's without a fault (worst strength):\n")
    print_table(["Attack", *METHODS], rows(trials, error("quorumfit", trials, None)))


def different() -> None:
    trials = [make_trial(seed, VARIETY) for seed in SEEDS]
    squares = [np.square(trial.estimates[N_LIARS:] - trial.goal).sum(axis=1) for trial in trials]
    bound = np.sqrt(np.mean(squares) * N_LIARS / (N_SHARDS - 2 * N_LIARS))
    print("Honest shards differ. The error over the bound G·√(f / (n − 2f)) (worst strength):\n")
    print_table(["Attack", *METHODS], rows(trials, bound))


if __name__ == "__main__":
    warnings.simplefilter("ignore", qf.QuorumWarning)
    for part in sys.argv[1:] or ["alike", "different"]:
        {"alike": alike, "different": different}[part]()
