"""Shards whose replies are well formed and false."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from faults import Garble, sabotage
from support import parameters, rms

import quorumfit as qf
from quorumfit import datasets

K, LIARS = 25, 10


def error(estimator, cases):
    fits = ((estimator.fit(case.X, case.y, shards=case.shard), case) for case in cases)
    return rms([parameters(model) - np.append(0, case.truth) for model, case in fits])


@pytest.fixture(scope="module")
def cases():
    cases = [datasets.regression(50_000, 10, K, seed=seed) for seed in range(4)]
    return cases, error(qf.RobustRegression(), cases)


# A lie of four standard errors a shard is the worst: it matters, yet can pass for honest variety.
@pytest.mark.parametrize(("size", "limit"), [(0.05, 2), (0.1, 2.5), (0.15, 2), (1, 2), (1e6, 2)])
@pytest.mark.parametrize("way", ["offset", "slope"])
def test_two_shards_in_five_that_tell_one_story_do_little_harm(cases, way, size, limit):
    cases, fault_free = cases

    def told(case):
        lie = size * (1 if way == "offset" else case.X[:, 0])
        return replace(case, y=case.y + lie * (case.shard < LIARS))

    assert error(qf.RobustRegression(), map(told, cases)) <= limit * fault_free


@dataclass
class Pull:
    """Adds to the fields that no screen can check, as far as the shard's own Gram matrix allows."""

    size: float

    def __call__(self, compute, key, turn):
        answer = compute()
        if key >= LIARS:
            return answer
        if hasattr(answer, "rivals"):
            return replace(answer, theta=answer.theta + self.size, rivals=answer.rivals + self.size)
        if hasattr(answer, "census"):
            return replace(answer, gradient=answer.gradient + self.size * answer.weight)
        return answer


@pytest.mark.parametrize("size", [0.003, 0.01, 0.1, 1e6])
def test_forged_gradients_at_most_double_the_error(cases, monkeypatch, size):
    cases, fault_free = cases
    sabotage(monkeypatch, Pull(size))
    assert error(qf.RobustRegression(), cases) <= 2 * fault_free


def test_classification_survives_garbled_replies(monkeypatch):
    cases = [
        datasets.classification(20_000, 5, 20, 0.4, "flip", "whole", seed) for seed in range(3)
    ]
    fault_free = error(qf.RobustLogisticRegression(), cases)
    sabotage(monkeypatch, Garble("any"))
    assert error(qf.RobustLogisticRegression(), cases) <= 2 * fault_free
