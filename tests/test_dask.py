import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext, suppress

import numpy as np
import pandas as pd
import pytest
from faults import Garble, Strike, error, oracle_error, sabotage
from numpy.testing import assert_allclose

import quorumfit as qf
from quorumfit import datasets
from quorumfit.engines.connect import connect

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.filterwarnings("ignore::quorumfit.QuorumWarning")

K, ROWS, N_WORKERS, TIMEOUT = 20, 1000, 3, 1.5
CASE = datasets.regression(n=K * ROWS, p=20, k=K)
FRAME = pd.DataFrame(CASE.X).add_prefix("x").assign(y=CASE.y)


def arrays(case=CASE):
    rows = len(case.y) // K
    return da.from_array(case.X, chunks=(rows, -1)), da.from_array(case.y, chunks=rows)


class Cluster(ExitStack):
    client = None

    def at_full_strength(self):
        """Return the client. Dask may fail to restart a killed worker, so this can start anew."""
        if self.client:
            with suppress(TimeoutError):
                self.client.wait_for_workers(N_WORKERS, timeout=20)
                return self.client
        self.close()
        self.client = self.enter_context(connect(workers=N_WORKERS))
        return self.client


@pytest.fixture(scope="module")
def cluster():
    # Workers forked from a server that has imported everything restart in a moment.
    preload = ["quorumfit.estimators.regression", "quorumfit.data.partitions", "dask.dataframe"]
    settings = {"distributed.worker.multiprocessing-method": "forkserver"}
    with dask.config.set(settings):
        context = distributed.utils.get_mp_context()
        context.set_forkserver_preload(["distributed", *preload])
        with Cluster() as cluster:
            yield cluster


@pytest.fixture
def client(cluster):
    """The cluster at full strength, with its kernels loaded."""
    client = cluster.at_full_strength()
    qf.RobustRegression(engine=client).fit(*arrays())
    return client


@pytest.fixture(scope="module")
def expected():
    return qf.RobustRegression().fit(FRAME, "y", shards=CASE.shard)


def assert_same_fit(model, expected):
    assert_allclose(model.coef_, expected.coef_, rtol=0, atol=1e-8)
    assert_allclose([model.intercept_, model.scale_], [expected.intercept_, expected.scale_], 1e-8)
    assert list(model.shards_.status) == list(expected.shards_.status)
    assert list(model.shards_.outliers) == list(expected.shards_.outliers)


def test_every_engine_and_input_gives_the_same_answer(client, expected, tmp_path):
    for shard, rows in FRAME.groupby(CASE.shard):
        rows.to_parquet(tmp_path / f"{shard:02}.parquet")
    table = dd.from_pandas(FRAME, npartitions=K)
    X, y = arrays()
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver")) as pool:
        for engine in (None, pool, client):
            for data in (
                (CASE.X, CASE.y, None, CASE.shard),
                (tmp_path, "y"),
                (X.rechunk({1: 12}), CASE.y),
                (table, "y"),
            ):
                assert_same_fit(qf.RobustRegression(engine=engine).fit(*data), expected)
    held = client.persist(table)
    for data in (
        client.persist([X, y]),
        (held.drop(columns="y"), held.y),
        (X + (X.sum() - X.sum() * 1), y),  # Each partition depends on all the others.
    ):
        assert_same_fit(qf.RobustRegression(engine=client).fit(*data), expected)


def test_levels_weights_and_a_shard_column_work_on_dataframes(client):
    rows = FRAME.assign(site=CASE.shard // 4, w=1.0 + FRAME.index % 2)
    rows["kind"] = np.where(CASE.shard == 3, "rare", np.where(FRAME.index % 3, "pump", "fan"))
    rows["typed"] = np.random.default_rng(0).integers(0, 9999, len(rows)).astype(str)
    table = dd.from_pandas(rows, npartitions=7)
    model = qf.RobustRegression(engine=client).fit(table, "y", "w", "site")
    expected = qf.RobustRegression().fit(rows, "y", "w", "site")
    assert list(model.coef_names_) == list(expected.coef_names_)
    assert_same_fit(model, expected)
    assert_allclose(model.predict(table).compute(scheduler=client), expected.predict(rows), 1e-7)


@pytest.mark.parametrize(
    ("name", "case", "attribute"),
    [
        ("RobustLogisticRegression", datasets.classification, "coef_"),
        ("RobustPCA", datasets.pca, "components_"),
        ("RobustCovariance", datasets.covariance, "covariance_"),
    ],
)
def test_the_other_estimators_run_on_a_cluster_too(client, name, case, attribute):
    case = case(n=K * 500, p=8, k=K)
    model = getattr(qf, name)(*[5] * (name == "RobustPCA"))
    expected = getattr(model.fit(case.X, case.y, shards=case.shard), attribute)
    data = [da.from_array(case.X, chunks=(500, -1)), *([] if case.y is None else [case.y])]
    model.set_params(engine=client).fit(*data)
    assert_allclose(getattr(model, attribute), expected, rtol=0, atol=1e-8)
    assert case.outlier[model.flag_outliers(*data).compute(scheduler="sync")].mean() > 0.9


def test_many_small_partitions_are_grouped():
    X = da.from_array(CASE.X, chunks=(20, -1))
    model = qf.RobustRegression().fit(X, CASE.y)
    assert len(model.shards_) == 256
    assert model.n_rows_ == len(CASE.y)
    assert error(model, CASE) < 1.25 * oracle_error(CASE, range(K))


def test_predictions_are_lazy(expected):
    calls = []
    X = arrays()[0].map_blocks(lambda rows: calls.append(1) or rows, meta=CASE.X[:0])
    lazy = expected.predict(X)
    assert not calls
    assert lazy.chunks == X.chunks[:1]
    assert_allclose(lazy.compute(scheduler="sync"), expected.predict(FRAME))


def test_predictions_outlive_the_persisted_input_that_they_came_from(client, expected):
    for make in (lambda: arrays()[0], lambda: dd.from_pandas(FRAME, npartitions=3)):
        lazy = expected.predict(client.persist(make()))
        assert_allclose(lazy.compute(scheduler=client), expected.predict(FRAME))
    flags = expected.flag_outliers(client.persist(dd.from_pandas(FRAME, npartitions=3)), "y")
    assert (flags.compute(scheduler=client) == expected.outlier_mask_).all()


def test_a_fitted_model_pickles_without_its_client(client):
    model = qf.RobustRegression(engine=client).fit(*arrays())
    copy = pickle.loads(pickle.dumps(model))
    assert copy.engine is None
    assert (copy.predict(CASE.X) == model.predict(CASE.X)).all()


def test_traffic_does_not_grow_with_the_rows(client, monkeypatch):
    from distributed.comm import tcp

    sizes = []
    to_frames = tcp.to_frames

    async def measured(*arguments, **options):
        frames = await to_frames(*arguments, **options)
        sizes.append(sum(memoryview(frame).nbytes for frame in frames))
        return frames

    # The scheduler runs in this process, and relays all that passes between client and workers.
    monkeypatch.setattr(tcp, "to_frames", measured)
    reported, on_the_wire = [], []
    for rows in (2_000, 60_000):
        X = da.random.default_rng(0).normal(size=(K * rows, 6), chunks=(rows, -1))
        X = client.persist(X)
        sizes.clear()
        model = qf.RobustRegression(engine=client).fit(X[:, 1:], X[:, 0] + X[:, 1])
        assert model.n_rounds_ <= 10
        reported.append(model.bytes_sent_)
        on_the_wire.append(sum(sizes))
    assert reported[1] < 1.25 * reported[0]
    assert 0 < on_the_wire[1] < min(2 * on_the_wire[0], X.nbytes / 20)


@pytest.mark.parametrize("turn", range(1, 7))
def test_a_worker_killed_in_any_round_changes_nothing(
    client, expected, monkeypatch, tmp_path, turn
):
    data = client.persist([part + 0 for part in arrays()]) if turn % 2 else arrays()
    sabotage(monkeypatch, Strike("kill", 7, turn, tmp_path / "pid"))
    model = qf.RobustRegression(engine=client).fit(*data)
    assert (tmp_path / "pid").exists()
    assert_same_fit(model, expected)
    assert "1 worker died" in model.notes_[0]


def test_scattered_rows_lost_with_their_worker_are_failed_shards(client, monkeypatch, tmp_path):
    workers = list(client.nthreads())
    pieces = [
        client.scatter(rows, workers=[workers[shard % N_WORKERS]], hash=False)
        for shard, rows in FRAME.groupby(CASE.shard)
    ]
    sabotage(monkeypatch, Strike("kill", 0, 3, tmp_path / "pid"))
    model = qf.RobustRegression(engine=client).fit(dd.from_delayed(pieces, meta=FRAME[:0]), "y")
    assert list(model.shards_.query("status == 'failed'").index) == list(range(0, K, N_WORKERS))


def assert_fit_without(model, lost, status):
    assert list(model.shards_.query("status != 'ok'").index) == list(lost)
    assert set(model.shards_.status[list(lost)]) <= {status}
    assert error(model, CASE) < 1.25 * oracle_error(CASE, sorted(set(range(K)) - set(lost)))


@pytest.mark.parametrize(
    ("action", "status"), [("hang", "late"), ("kill", "failed"), ("unpicklable", "failed")]
)
def test_a_shard_that_always_misbehaves_costs_only_itself(client, monkeypatch, action, status):
    before = set(client.nthreads())
    sabotage(monkeypatch, Strike(action, 4))
    model = qf.RobustRegression(engine=client, timeout=TIMEOUT).fit(*arrays())
    assert_fit_without(model, [4], status)
    # The second worker that it kills may be the first one's successor.
    assert len(before - set(client.nthreads())) in ((1, 2) if action == "kill" else (0,))


@pytest.mark.parametrize("persisted", [False, True])
def test_a_frozen_worker_is_waited_for_once(client, monkeypatch, tmp_path, persisted):
    data, lost, workers = arrays(), [], list(client.nthreads())
    if persisted:
        pieces = [
            client.submit(pd.DataFrame.copy, rows, workers=[workers[shard % N_WORKERS]])
            for shard, rows in FRAME.groupby(CASE.shard)
        ]
        data, lost = (dd.from_delayed(pieces, meta=FRAME[:0]), "y"), range(1, K, N_WORKERS)
    sabotage(monkeypatch, Strike("freeze", 4, 3, tmp_path / "pid"))
    try:
        model = qf.RobustRegression(engine=client, timeout=TIMEOUT).fit(*data)
        monkeypatch.undo()
        again = qf.RobustRegression(engine=client, timeout=TIMEOUT).fit(*data)
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
    for fit in (model, again):
        assert_fit_without(fit, lost, "late")
    assert "1 worker stalled" in model.notes_[0]


@pytest.fixture
def short_grace(monkeypatch):
    for module in ("losses", "crew", "cluster"):
        monkeypatch.setattr(f"quorumfit.engines.{module}.GRACE_SECONDS", 0.4)


@pytest.mark.parametrize("persisted", [False, True])
def test_without_a_timeout_a_frozen_worker_changes_nothing(
    client, expected, monkeypatch, tmp_path, persisted, request
):
    data = arrays()
    if persisted:
        request.getfixturevalue("short_grace")
        data = client.persist([part + 0 for part in data])
    sabotage(monkeypatch, Strike("freeze", 4, 3, tmp_path / "pid"))
    start = time.monotonic()
    try:
        model = qf.RobustRegression(engine=client).fit(*data)
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
    assert time.monotonic() - start < 15
    assert_same_fit(model, expected)


@pytest.mark.usefixtures("short_grace")
def test_a_paused_worker_changes_nothing(client, expected):
    def set_status(name, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False  # Or it would resume by itself.
        dask_worker.status = distributed.core.Status[name]

    data = client.persist([part + 0 for part in arrays()])
    client.gather(distributed.futures_of(data))
    paused = list(client.nthreads())[:1]
    client.run(set_status, "paused", workers=paused)
    try:
        assert_same_fit(qf.RobustRegression(engine=client).fit(*data), expected)
    finally:
        client.run(set_status, "running", workers=paused)


@pytest.mark.usefixtures("short_grace")
def test_a_shard_that_is_slow_everywhere_is_waited_for(client, expected, monkeypatch):
    sabotage(monkeypatch, lambda run, key, turn: time.sleep((key, turn) == (3, 2)) or run())
    model = qf.RobustRegression(engine=client).fit(*arrays())
    assert_same_fit(model, expected)
    assert not [note for note in model.notes_ if "stalled" in note]


@pytest.mark.parametrize("kind", ["array", "frame", "whole fit"])
def test_rows_are_read_only_where_an_annotation_allows(client, kind):
    home = min(client.nthreads())

    def load(rows):
        assert distributed.get_worker().address == home
        return rows

    parts = [rows for _, rows in FRAME[:4_000].groupby(CASE.shard[:4_000])]
    with nullcontext() if kind == "whole fit" else dask.annotate(workers=[home]):
        X = da.from_array(CASE.X[:4_000], chunks=(1_000, -1)).map_blocks(load, meta=CASE.X[:0])
        loaded = [dask.delayed(load)(rows) for rows in parts]
    data = (dd.from_delayed(loaded, FRAME[:0]), "y") if kind == "frame" else (X, CASE.y[:4_000])
    with dask.annotate(workers=home) if kind == "whole fit" else nullcontext():
        model = qf.RobustRegression(engine=client, timeout=30).fit(*data)
    assert list(model.shards_.rows) == [1_000] * 4
    assert not model.shards_.reason.str.contains("Error").any()
    if kind != "whole fit":
        with dask.config.set(scheduler=client):
            assert_allclose(model.predict(data[0]).compute(), model.predict(CASE.X[:4_000]))


@pytest.mark.parametrize("method", [None, "p2p"])
def test_a_shuffle_of_few_partitions_runs_on_a_cluster(client, expected, method):
    table = dd.from_pandas(FRAME.assign(site=CASE.shard), npartitions=3)
    table = table.shuffle("x0", shuffle_method=method)
    model = qf.RobustRegression(engine=client).fit(
        table[list(FRAME)[:-1]], table.y, None, table.site
    )
    assert_allclose(model.coef_, expected.coef_, atol=1e-3)


def test_a_worker_of_another_version_is_named(client, tmp_path):
    (record := tmp_path / "quorumfit-0.0.1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: quorumfit\nVersion: 0.0.1\n")
    odd = list(client.nthreads())[:1]
    client.run(lambda: sys.path.insert(0, str(tmp_path)), workers=odd)
    try:
        with pytest.raises(qf.QuorumError, match=rf"{odd[0]}.*same version.*quorumfit 0\.0\.1"):
            qf.RobustRegression(engine=client).fit(*arrays())
    finally:
        client.run(lambda: sys.path.remove(str(tmp_path)), workers=odd)


def test_an_adaptive_cluster_grows_from_nothing_and_its_loss_is_named(expected):
    quiet = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=0, processes=False, protocol="tcp", **quiet) as cluster,
        distributed.Client(cluster.scheduler_address, set_as_default=False) as client,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=100)
        assert_same_fit(qf.RobustRegression(engine=client).fit(*arrays()), expected)
        cluster.close()
        with pytest.raises(qf.QuorumError, match="connection to the Dask scheduler"):
            qf.RobustRegression(engine=client).fit(*arrays())


def test_garbled_replies_from_workers_do_little_harm(client, expected, monkeypatch):
    sabotage(monkeypatch, Garble("any"))
    model = qf.RobustRegression(engine=client).fit(*arrays())
    assert error(model, CASE) < 2 * error(expected, CASE)


def test_an_error_on_all_workers_surfaces_as_itself(client):
    X, y = arrays()
    with pytest.raises(ZeroDivisionError):
        qf.RobustRegression(engine=client).fit(X.map_blocks(lambda _: 1 / 0, meta=CASE.X[:0]), y)


HANGING_SCRIPT = """
import time
import dask.array as da
import quorumfit as qf
from quorumfit.engines.connect import connect

def load(rows, block_id=None):
    if block_id[0] == 2:
        print("hanging", flush=True)
        time.sleep(600)
    return rows

if __name__ == "__main__":
    X = da.random.default_rng(0).normal(size=(5000, 3), chunks=(1000, 3))
    data = X[:, 1:].map_blocks(load, meta=X._meta), X[:, 0]
    with connect(workers=1) as client:
        qf.RobustRegression(engine=client).fit(X[:, 1:], X[:, 0])
        model = qf.RobustRegression(engine=client, timeout=2).fit(*data)
        print(model.shards_.status[2], flush=True)
        qf.RobustRegression(engine=client).fit(*data)
"""


def test_ctrl_c_ends_the_process_though_tasks_hang(tmp_path):
    (tmp_path / "fit.py").write_text(HANGING_SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [sys.executable, "fit.py"], cwd=tmp_path, start_new_session=True, **pipes
    )
    try:
        assert [process.stdout.readline() for _ in range(3)] == ["hanging\n", "late\n", "hanging\n"]
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r"pip install .dask\["), connect(workers=2):
        pass
