"""Shards whose replies are well formed and false."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pytest
from faults import Garble, sabotage
from support import parameters, rms

import quorumfit as qf
from benchmarks import attacks
from quorumfit import datasets
from quorumfit.contracts import BadReply
from quorumfit.estimators import base
from quorumfit.models.glm.start import Opinion, Proposal
from quorumfit.models.glm.sums import Counts, Summary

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
    """Adds to the fields that no screen can check, and counts the replies that it forged."""

    size: float
    forged: Counter = field(default_factory=Counter)

    def __call__(self, compute, key, turn):
        answer = compute()
        if key >= LIARS or not isinstance(answer, Proposal | Opinion | Summary):
            return answer
        self.forged[type(answer)] += 1
        if isinstance(answer, Proposal):
            return replace(answer, thetas=answer.thetas + self.size)
        if isinstance(answer, Opinion):
            return replace(answer, near=perverse(answer.near), everyone=perverse(answer.everyone))
        sums = (replace(one, score=one.score + self.size * one.weight) for one in answer.sums)
        return replace(answer, sums=tuple(sums))


def perverse(ballot):
    """Give the worst candidate the residuals of the best, and so on."""
    ranking = np.argsort(np.median(np.abs(ballot.residuals), axis=0))
    return replace(ballot, residuals=ballot.residuals[:, ranking[::-1][ranking.argsort()]])


@pytest.mark.parametrize("size", [0.003, 0.01, 0.1, 1e6])
def test_forged_fits_votes_and_scores_at_most_double_the_error(cases, monkeypatch, size):
    cases, fault_free = cases
    sabotage(monkeypatch, pull := Pull(size))
    assert error(qf.RobustRegression(), cases) <= 2 * fault_free
    assert min(pull.forged[kind] for kind in (Proposal, Opinion, Summary)) >= LIARS * len(cases)


def test_classification_survives_garbled_replies(monkeypatch):
    cases = [
        datasets.classification(20_000, 5, 20, 0.4, "flip", "whole", seed) for seed in range(3)
    ]
    fault_free = error(qf.RobustLogisticRegression(), cases)
    sabotage(monkeypatch, Garble("any"))
    assert error(qf.RobustLogisticRegression(), cases) <= 2 * fault_free


def test_reversed_scores_cannot_drive_the_rounds_uphill_among_sites_that_differ(monkeypatch):
    for seed in range(4):
        trial, engine = attacks.make_trial(seed, 0.2), attacks.LyingEngine(partial(attacks.ipm, 2))
        monkeypatch.setattr(base, "open_engine", lambda *_, engine=engine: engine)
        model = qf.RobustRegression().fit(trial.case.X, trial.case.y, shards=trial.case.shard)
        # No rule can promise less than this on all data.
        variety = rms(np.linalg.norm(trial.estimates[LIARS:] - trial.goal, axis=1))
        bound = variety * np.sqrt(LIARS / (K - 2 * LIARS))
        assert np.linalg.norm(parameters(model) - trial.goal) < bound


def test_a_histogram_cannot_hide_rows_among_bins_out_of_order():
    table = np.array([[1.0, 0, 90], [2, 3, 4]])
    honest = Counts.of(table)
    honest.screen(table.shape, weight=91)
    order = [0, 2, 3, 4, 1]
    with pytest.raises(BadReply):
        Counts(honest.bins[order], honest.values[order]).screen(table.shape, weight=5)
