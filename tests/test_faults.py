import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from faults import GARBLES, Garble, Strike, Together, error, oracle_error, sabotage
from numpy.testing import assert_allclose

import quorumfit as qf
from quorumfit import datasets
from quorumfit.data.census import Count
from quorumfit.engines.threads import ThreadEngine

K = 20
CASE = datasets.regression(n=20_000, p=20, k=K)


def fit(case=CASE, **parameters):
    return qf.RobustRegression(**parameters).fit(case.X, case.y, shards=case.shard)


@pytest.fixture(scope="module")
def expected():
    return fit()


@pytest.fixture
def pool():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["quorumfit.estimators.regression"])
    with ProcessPoolExecutor(2, context) as executor:
        fit(engine=executor)
        yield executor


def test_a_passing_error_is_retried(expected, monkeypatch, tmp_path):
    sabotage(monkeypatch, Strike("raise", 3, 2, tmp_path / "struck"))
    assert (fit().coef_ == expected.coef_).all()
    assert (tmp_path / "struck").exists()


def test_a_shard_that_keeps_failing_is_dropped_and_named(monkeypatch):
    asked, strike = [], Strike("raise", 3)
    sabotage(
        monkeypatch, lambda compute, key, turn: asked.append(key) or strike(compute, key, turn)
    )
    with pytest.warns(qf.QuorumWarning, match=r"3 \(OSError: the disk is on fire"):
        model = fit()
    assert model.shards_.status[3] == "failed"
    assert asked.count(3) == 6 < 2 * model.n_rounds_


@pytest.mark.parametrize("engine", ["threads", "thread pool", "process pool"])
def test_a_hung_task_is_late_and_leaves_nothing_to_wait_for(engine, monkeypatch, request, expected):
    with ThreadPoolExecutor(1) as threads:
        engine = request.getfixturevalue("pool") if engine == "process pool" else engine
        sabotage(monkeypatch, Strike("hang", 3))
        with pytest.warns(qf.QuorumWarning, match="late"):
            model = fit(
                engine={"threads": 1, "thread pool": threads}.get(engine, engine), timeout=1
            )
    assert list(model.shards_.query("status != 'ok'").index) == [3]
    assert error(model, CASE) < 1.25 * oracle_error(CASE, np.delete(range(K), 3))


def test_a_shard_that_kills_each_child_costs_only_itself(pool, monkeypatch):
    sabotage(monkeypatch, Strike("kill", 3))
    with pytest.warns(qf.QuorumWarning):
        model = fit(engine=pool)
    assert list(model.shards_.query("status == 'failed'").index) == [3]


def test_a_frozen_child_changes_nothing(pool, expected, monkeypatch, tmp_path):
    sabotage(monkeypatch, Strike("freeze", 3, 2, tmp_path / "pid"))
    try:
        with pytest.warns(qf.QuorumWarning, match="1 worker stalled"):
            model = fit(engine=pool, timeout=1.5)
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
    assert_allclose(model.coef_, expected.coef_, rtol=0, atol=1e-8)


def test_a_killed_child_and_its_slow_successor_change_nothing(
    pool, expected, monkeypatch, tmp_path
):
    kill, slow = Strike("kill", 3, 2, tmp_path / "killed"), Strike("hang", 5, 3, tmp_path / "slow")
    sabotage(monkeypatch, Together(kill, slow))
    with pytest.warns(qf.QuorumWarning, match="1 worker died"):
        assert_allclose(fit(engine=pool, timeout=1.5).coef_, expected.coef_, rtol=0, atol=1e-8)
    assert (tmp_path / "slow").exists()


def test_without_a_majority_the_causes_are_listed(monkeypatch):
    sabotage(monkeypatch, lambda compute, key, turn: compute() if key < 10 else [][key])
    with pytest.raises(qf.QuorumError, match=r"(?s)Only 10 of 20.*19: IndexError"):
        fit()


def test_an_error_common_to_all_shards_surfaces_as_itself(monkeypatch):
    sabotage(monkeypatch, lambda compute, key, turn: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit()


def test_no_task_starts_after_ctrl_c():
    started, release = [], threading.Event()

    def task(shard):
        started.append(shard)
        if shard == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(60)

    with pytest.raises(KeyboardInterrupt):
        ThreadEngine(1).map(task, dict(enumerate(range(9))), timeout=60)
    release.set()
    time.sleep(0.05)
    assert started == [0]


def rms_error(cases):
    return np.sqrt(np.mean([error(fit(case), case) ** 2 for case in cases]))


@pytest.fixture(scope="module")
def cases():
    cases = [datasets.regression(n=20_000, p=10, k=K, seed=seed) for seed in range(4)]
    return cases, rms_error(cases)


@pytest.mark.filterwarnings("ignore::quorumfit.QuorumWarning")
@pytest.mark.parametrize("how", GARBLES)
def test_garbling_three_replies_in_ten_at_most_doubles_the_error(cases, monkeypatch, how):
    cases, fault_free = cases
    sabotage(monkeypatch, Garble(how))
    assert rms_error(cases) < 2 * fault_free


@pytest.mark.filterwarnings("ignore::quorumfit.QuorumWarning")
def test_shards_that_claim_huge_sizes_cannot_outvote_the_rest(monkeypatch, tmp_path, expected):
    rows = pd.DataFrame(CASE.X).add_prefix("x")
    rows["y"] = np.where(CASE.shard < 8, CASE.y + CASE.X.sum(axis=1), CASE.y)
    for shard, some in rows.groupby(CASE.shard):
        some.to_parquet(tmp_path / f"{shard:02}.parquet")

    def boast(compute, key, turn):
        answer = compute()
        return replace(answer, n_rows=10**9) if key < 8 and isinstance(answer, Count) else answer

    sabotage(monkeypatch, boast)
    monkeypatch.setattr(ThreadEngine, "is_local", False)
    model = qf.RobustRegression().fit(tmp_path, "y")
    assert error(model, CASE) < 2 * error(expected, CASE)
    assert (model.shards_.status[:8] != "ok").all()
