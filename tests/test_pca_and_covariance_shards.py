"""What both estimators do with garbled replies, lying shards, files and streams."""

import pickle
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from faults import GARBLES, Garble, sabotage
from numpy.testing import assert_allclose
from support import rms

import quorumfit as qf
from quorumfit import datasets
from quorumfit.data.census import Count
from quorumfit.engines.threads import ThreadEngine
from quorumfit.models.scatter.sums import Sums

pytestmark = pytest.mark.filterwarnings("ignore::quorumfit.QuorumWarning")

K = 20


class Covariance:
    def make(self, **parameters):
        return qf.RobustCovariance(**parameters)

    def case(self, n=20_000, k=K, **parameters):
        return datasets.covariance(n, 10, k, **parameters)

    def estimate(self, model):
        return model.covariance_

    def center(self, model):
        return model.location_

    def plain(self, X):
        return np.cov(X.T)


class Components:
    def make(self, **parameters):
        return qf.RobustPCA(3, **parameters)

    def case(self, n=20_000, k=K, **parameters):
        return datasets.pca(n, 15, 3, k, **parameters)

    def estimate(self, model):
        return model.components_.T @ model.components_

    def center(self, model):
        return model.mean_

    def plain(self, X):
        axes = np.linalg.eigh(np.cov(X.T))[1][:, -3:]
        return axes @ axes.T


@pytest.fixture(params=[Covariance(), Components()], ids=["covariance", "pca"])
def job(request):
    return request.param


def error(job, model, case):
    return rms(job.estimate(model) - case.truth)


def fitted(job, case, **parameters):
    return job.make(**parameters).fit(case.X, shards=case.shard)


@pytest.mark.parametrize("how", GARBLES)
def test_garbled_replies_cost_little(job, how, monkeypatch):
    case = job.case(kind="cluster")
    fault_free = error(job, fitted(job, case), case)
    sabotage(monkeypatch, Garble(how, n_shards=K))
    assert error(job, fitted(job, case), case) < 1.5 * fault_free


def test_garbled_replies_of_wide_shards_cost_little(monkeypatch):
    job, case = Components(), datasets.pca(4_000, 420, 3, K)
    fault_free = error(job, fitted(job, case), case)
    sabotage(monkeypatch, Garble("any", n_shards=K))
    assert error(job, fitted(job, case), case) < 1.5 * fault_free


@pytest.mark.parametrize(
    ("shift", "factor", "complaint"),
    [
        (1, 1, r"mean of x4 is (0.9|1)\S* above"),
        (0, 2.5, "spread of x4 is 2"),
        (1e3, 1, r"outliers; its mean of x4 is 1e\+03 above"),
        (0, 1e3, "outliers; its spread of x4"),
    ],
)
def test_shards_that_all_pull_one_way_are_named_with_the_column(job, shift, factor, complaint):
    case = job.case(fraction=0)
    fault_free, lying = error(job, fitted(job, case), case), case.shard % 5 < 2
    case.X[lying, 4] = factor * case.X[lying, 4] + shift
    model = fitted(job, case)
    rejected = model.shards_.query("status == 'rejected'")
    assert rejected.index.tolist() == np.unique(case.shard[lying]).tolist()
    assert all(re.search(complaint, reason) for reason in rejected.reason)
    assert error(job, model, case) < 2 * fault_free


@pytest.mark.parametrize("shift", [0.15, 0.2, 0.3])
def test_shards_that_shift_too_little_to_be_caught_alone_are_caught_as_a_bloc(job, shift):
    case = job.case(fraction=0)
    lying = case.shard % 5 < 2
    case.X[lying, 4] += shift * case.X[:, 4].std()
    model = fitted(job, case)
    assert (model.shards_.status == "rejected").tolist() == (np.arange(K) % 5 < 2).tolist()
    assert_allclose(job.center(model), case.X[~lying].mean(axis=0), atol=0.005)


@pytest.mark.parametrize("factor", [0, 0.1, 0.7])
def test_a_tight_minority_of_shards_does_not_take_over(job, factor):
    case = job.case(fraction=0)
    lying = case.shard % 5 < 2
    case.X[lying] *= factor
    model = fitted(job, case)
    assert (model.shards_.status == "rejected").tolist() == (np.arange(K) % 5 < 2).tolist()
    assert_allclose(job.estimate(model), job.plain(case.X[~lying]), atol=0.02)


@pytest.mark.parametrize(("n_rows", "n_bad"), [(40, 6), (40, 9), (1_000, 9)])
@pytest.mark.parametrize(("factor", "shift"), [(0.1, 10), (0.1, 3), (0, 1.5)])
def test_tight_or_stuck_shards_lose_on_every_seed(n_rows, n_bad, factor, shift):
    shard = np.arange(K).repeat(n_rows)
    for seed in range(3):
        X = np.random.default_rng(seed).normal(size=(len(shard), 3)) * [3, 2, 1]
        X[shard < n_bad] = factor * X[shard < n_bad] + [0, 0, shift]
        for job, model in ((Covariance(), qf.RobustCovariance()), (Components(), qf.RobustPCA())):
            model.fit(X, shards=shard)
            assert (model.shards_.status != "ok").tolist() == [j < n_bad for j in range(K)]
            assert_allclose(job.center(model), X[shard >= n_bad].mean(axis=0), atol=0.06)


def sites(seed=0):
    """Skewed rows from sites that honestly differ in their levels and their spreads."""
    rng, shard = np.random.default_rng(seed), np.arange(K).repeat(300)
    spreads, levels = rng.lognormal(0, 0.1, (K, 5)), rng.normal(20, 0.3, (K, 5))
    cells = rng.gamma(2, size=(len(shard), 5)) * spreads[shard] + levels[shard]
    return pd.DataFrame(cells, columns=["age", "height", "pulse", "dose", "rest"]), shard


def test_sites_that_honestly_differ_all_stay(job):
    for seed in range(5):
        table, shard = sites(seed)
        assert (job.make().fit(table, shards=shard).shards_.status == "ok").all()


@pytest.mark.parametrize(
    ("factor", "shift", "reason"),
    [
        (0, 21.5, "its height stays near 21.5"),
        (0.01, 0, r"its height is 0\.0(09|1)\d* times the others'"),
        (3.28, 0, r"its height is 3\.[23]\d* times the others'"),
        (0.1, 19.8, r"its spread of height is 0\.(0[89]|1)\d* times the others'"),
        (1, -5, r"its mean of height is [45]\.\d* below the others'"),
    ],
)
def test_a_faulty_site_among_them_is_named_in_the_users_units(job, factor, shift, reason):
    table, shard = sites()
    table.loc[shard == 7, "height"] = factor * table.height + shift
    shards = job.make().fit(table, shards=shard).shards_
    assert shards.query("status != 'ok'").index.tolist() == [7]
    assert re.search(reason, shards.reason[7])


def test_shards_that_claim_huge_weights_gain_nothing(job, monkeypatch):
    case, forged = job.case(fraction=0), []
    fault_free = error(job, fitted(job, case), case)
    case.X[case.shard < 8] += 3

    def boast(compute, key, turn):
        answer = compute()
        if key < 8 and hasattr(answer, "density"):
            forged.append(key)
            return replace(answer, density=answer.density * 10**9)
        return answer

    sabotage(monkeypatch, boast)
    assert error(job, fitted(job, case), case) < 2 * fault_free
    assert forged


@pytest.mark.parametrize(("shift", "factor"), [(0.3, 1), (3, 1), (1e6, 1), (0, 0.5), (0, 1e4)])
def test_shards_whose_sums_lie_by_any_amount_cost_little(job, shift, factor, monkeypatch):
    case, forged = job.case(fraction=0.1), []
    fault_free = error(job, fitted(job, case), case)

    def lie(compute, key, turn):
        answer = compute()
        if key >= 8 or not isinstance(answer, Sums):
            return answer
        forged.append(key)
        change = np.diag(np.append(1.0, np.full(len(answer.squares), factor)))
        change[0, 1:] = shift
        moments = change.T @ answer.moments @ change
        moments = (moments + moments.T) / 2
        return replace(answer, moments=moments, squares=moments.diagonal()[1:].copy())

    sabotage(monkeypatch, lie)
    model = fitted(job, case)
    assert error(job, model, case) < 2 * fault_free
    assert (model.shards_.status == "rejected").tolist() == [j < 8 for j in range(K)]
    assert forged


@pytest.mark.parametrize(("shift", "factor"), [(0.5, 1), (30, 1), (0, 0.1), (0, 3)])
def test_files_that_claim_huge_sizes_cannot_outvote_the_rest(
    job, shift, factor, monkeypatch, tmp_path
):
    case = job.case(kind="cluster", fraction=0.1)
    fault_free, lying = error(job, fitted(job, case), case), case.shard < 8
    case.X[lying] = factor * case.X[lying] + shift
    for shard, rows in pd.DataFrame(case.X).add_prefix("x").groupby(case.shard):
        rows.to_parquet(tmp_path / f"{shard:02}.parquet")

    def boast(compute, key, turn):
        answer = compute()
        if key < 8 and isinstance(answer, Count):
            return replace(answer, n_rows=10**9)
        return answer

    sabotage(monkeypatch, boast)
    monkeypatch.setattr(ThreadEngine, "is_local", False)
    model = job.make().fit(tmp_path)
    assert error(job, model, case) < 2 * fault_free
    assert (model.shards_.status != "ok").tolist() == [shard < 8 for shard in range(K)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("n", "p", "k", "rank", "n_components", "refine"),
    [
        (20_000, 10, 20, 10, 5, True),  # a shard's leading axes leave nothing out
        (2_000, 30, 2, 30, 2, True),
        (200, 20, 20, 20, 8, False),  # shards have fewer rows than components
        (200, 20, 20, 20, 8, True),
        (1_500, 12, 3, 4, 6, True),  # some components are flat
        (1_500, 12, 3, 4, None, True),
        (60, 6, 1, 5, None, False),
        (4_000, 10, 8, 10, None, True),
    ],
)
def test_memory_order_and_rounding_do_not_change_the_fit(n, p, k, rank, n_components, refine, seed):
    rng = np.random.default_rng(seed)
    case = datasets.pca(n, p, p // 2, k, kind=["box", "cluster", "subspace"][seed], seed=seed)
    X = case.X if rank == p else case.X[:, :rank] @ rng.standard_normal((rank, p))
    nudged = X * (1 + 1e-15 * rng.standard_normal(X.shape))
    model = qf.RobustPCA(n_components) if n_components else qf.RobustCovariance()
    names = ["components_", "mean_"] if n_components else ["covariance_", "location_"]
    model.set_params(refine=refine).fit(X, shards=case.shard)
    expected = {name: getattr(model, name) for name in [*names, "outlier_mask_"]}
    for same in (np.asfortranarray(X), pd.DataFrame(X), nudged):
        model.fit(same, shards=case.shard)
        for name, value in expected.items():
            assert_allclose(getattr(model, name), value, rtol=0, atol=1e-8)


def test_a_stream_notes_what_is_degenerate_in_the_pooled_batches(job):
    X = job.case(3_000, fraction=0).X
    X[:1_000, 2], X[:, 4] = 0, 7
    model = job.make().partial_fit(X[:1_000])
    assert model.notes_ == job.make().fit(X[:1_000]).notes_
    assert "x2, x4" in model.notes_[0]
    for batch in np.split(X[1_000:], 2):
        model.partial_fit(batch)
    assert model.notes_[-1] == "Constant in the fitted rows, with a variance of 0: x4."


def test_traffic_does_not_grow_with_the_rows(job, tmp_path):
    sent = []
    for n_rows in (40_000, 400_000):
        X = job.case(n_rows, fraction=0).X
        paths = [tmp_path / f"{n_rows}-{j}.parquet" for j in range(4)]
        for path, rows in zip(paths, np.split(X, 4), strict=True):
            pd.DataFrame(rows).add_prefix("x").to_parquet(path)
        model = job.make().fit(paths)
        sent.append(model.bytes_sent_ / model.n_rounds_)
    assert sent[1] < 1.2 * sent[0]


def test_files_and_any_number_of_threads_give_the_same_answer(job, tmp_path):
    case = job.case(k=4, kind="subspace")
    for j in range(4):
        pd.DataFrame(case.X[case.shard == j]).add_prefix("x").to_parquet(tmp_path / f"{j}.parquet")
    expected = job.estimate(fitted(job, case, engine=1))
    assert (job.estimate(fitted(job, case, engine=3)) == expected).all()
    assert_allclose(job.estimate(job.make().fit(tmp_path)), expected, atol=1e-10)


def test_no_honest_station_of_beijing_is_rejected(shared_data):
    table = pd.read_parquet(shared_data / "beijing_air.parquet")
    table = (
        table[["station", "PM2.5", "PM10", "NO2", "O3", "TEMP", "RAIN", "WSPM"]].iloc[::3].copy()
    )
    assert (qf.RobustCovariance().fit(table, shards="station").shards_.status == "ok").all()
    table.loc[table.station == "Dongsi", "PM2.5"] *= 1_000
    shards = qf.RobustCovariance().fit(table, shards="station").shards_
    assert shards.query("status != 'ok'").index.tolist() == ["Dongsi"]
    assert "PM2.5" in shards.reason["Dongsi"]


@pytest.mark.parametrize("kind", ["cluster", "shifted"])
def test_a_stream_recovers_from_bad_first_batches_in_bounded_memory(job, kind):
    case = job.case(30_000, 100, fraction=0)
    bad = case.shard < 30
    case.X[bad] = case.X[bad] * (0.1 if kind == "cluster" else 1) + (20 if kind == "cluster" else 1)
    model, sizes = job.make(), []
    for j, batch in enumerate(np.split(case.X, 100)):
        model.partial_fit(batch)
        if j in (49, 99):
            sizes.append(len(pickle.dumps(model.history_.stream)))
    assert error(job, model, case) < 1.25 * rms(job.plain(case.X[~bad]) - case.truth)
    assert (model.shards_.status == "rejected").tolist() == [j < 30 for j in range(100)]
    assert model.flag_outliers(case.X[~bad]).mean() < 0.002
    assert sizes[1] < 1.05 * sizes[0]


def test_a_stream_of_clean_batches_pools_to_the_plain_covariance():
    X = np.random.default_rng(0).standard_normal((3_000, 3)) + np.linspace(0, 50, 3_000)[:, None]
    model = qf.RobustCovariance(max_outliers=0)
    for batch in np.split(X, [100, 500, 2_000, 2_900]):
        model.partial_fit(batch)
    assert_allclose(model.covariance_, np.cov(X.T), rtol=1e-9)
