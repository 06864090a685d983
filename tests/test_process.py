"""What a fit shares with its process and machine: BLAS, children, compiled kernels, the locale."""

import gc
import importlib.util
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numba
import numpy as np
import pandas as pd
import pytest
from faults import Strike, sabotage
from sklearn.linear_model import LinearRegression
from support import line
from threadpoolctl import threadpool_info, threadpool_limits

import quorumfit as qf
from quorumfit.numerics import tiles


def blas_threads():
    return {one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"}


def limited_threads():
    with threadpool_limits(1, "blas"):
        return blas_threads()


def test_overlapping_fits_leave_blas_as_they_found_it():
    begun, second_begun, ended = (threading.Event() for _ in range(3))
    during = []

    def fit(announce, wait_for):
        class Waiting(LinearRegression):
            def fit(self, X, y):
                announce.set()
                assert wait_for.wait(30)
                during.append(blas_threads())
                return super().fit(X, y)

        qf.DistributedRobust(Waiting(), n_shards=1).fit(*line(50))

    before = blas_threads()
    if before == {1}:
        pytest.skip("BLAS has one thread here anyway")
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(fit, begun, second_begun)
        assert begun.wait(30)
        second = pool.submit(fit, second_begun, ended)
        first.result()
        ended.set()
        second.result()
        assert during == [{1}, {1}]
        assert blas_threads() == before
        assert limited_threads() == {1}
        qf.RobustRegression().fit(*line(50))
        assert pool.submit(limited_threads).result() == {1}


def test_without_a_timeout_a_pools_frozen_child_changes_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr("quorumfit.engines.losses.GRACE_SECONDS", 0.3)
    expected = qf.RobustRegression(n_shards=4).fit(*line(400))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["quorumfit.estimators.regression"])
    sabotage(monkeypatch, Strike("freeze", 1, 3, tmp_path / "pid"))
    with ProcessPoolExecutor(2, context) as pool:
        try:
            model = qf.RobustRegression(n_shards=4, engine=pool).fit(*line(400))
        finally:
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
    assert model.coef_ == pytest.approx(expected.coef_, abs=1e-10)


KERNEL = """
from quorumfit.numerics.compiling import kernel

@kernel()
def double(x):
    return 2 * x
"""


@pytest.fixture
def load(tmp_path):
    """Import a kernel afresh, as a new process would."""
    (tmp_path / "doubling.py").write_text(KERNEL)

    def load():
        spec = importlib.util.spec_from_file_location("doubling", tmp_path / "doubling.py")
        sys.modules["doubling"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.double

    yield load
    del sys.modules["doubling"]


def entries(compiled):
    return [entry.path for entry in os.scandir(compiled.stats.cache_path) if ".nb" in entry.name]


@pytest.mark.parametrize("size", [0, 300])
def test_a_damaged_cache_is_compiled_over(load, size):
    assert load()(2) == 4
    for path in entries(load()):
        os.truncate(path, size)
    for n_hits in (0, 1):
        double = load()
        assert (double(2), double.stats.cache_hits.total()) == (4, n_hits)


@pytest.mark.parametrize("is_collecting", [True, False])
def test_compiling_leaves_the_garbage_collector_as_it_found_it(is_collecting):
    padded = numba.njit(tiles.padded.py_func)
    (gc.enable if is_collecting else gc.disable)()
    try:
        assert padded(9) == 16
        assert gc.isenabled() == is_collecting
        with pytest.raises(numba.TypingError):
            padded("text")
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()


def test_a_users_generated_function_still_compiles():
    generated = eval("lambda x: 2 * x", {})
    assert generated.__module__ is None
    assert numba.njit(generated)(2) == 4


def test_a_cache_that_cannot_be_written_stops_nothing(load):
    double = load()
    shutil.rmtree(double.stats.cache_path)
    os.mkfifo(double.stats.cache_path)
    assert double(2) == 4


def test_signatures_share_no_file_that_two_compilers_could_race_for(load):
    load()(2)
    (first,) = entries(load())
    written = os.stat(first)  # noqa: PTH116
    load()(0.25)
    assert len(entries(load())) == 2
    assert os.stat(first) == written  # noqa: PTH116
    double = load()
    assert (double(2), double(0.25), double.stats.cache_hits.total()) == (4, 0.5, 2)


def test_an_edited_kernel_is_compiled_again(load, tmp_path):
    assert load()(2) == 4
    (tmp_path / "doubling.py").write_text(KERNEL.replace("2 *", "20 *"))
    assert load()(2) == 40


def test_a_summary_prints_in_an_ascii_locale(tmp_path):
    X, y = line(60)
    table = pd.DataFrame({"höhe": X[:, 0], "水": X[:, 1], "y": np.round(y, 2)})
    table.to_csv(tmp_path / "t.csv", index=False)
    command = [sys.executable, "-m", "quorumfit", "regress", tmp_path / "t.csv", "--target", "y"]
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    shown = subprocess.run(command, capture_output=True, env=plain, check=True).stdout
    assert b"hohe" in shown
    assert b"\\u6c34" in shown


def test_only_the_fit_that_compiles_says_why_it_waits(tmp_path):
    program = "import quorumfit as qf; qf.RobustRegression().fit([[0], [1], [3], [4]], range(4))"
    cold = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    said = [
        subprocess.run([sys.executable, "-c", program], capture_output=True, env=cold, check=True)
        for _ in range(2)
    ]
    assert [one.stderr.count(b"compiling") for one in said] == [1, 0]
