"""Hundreds of named shards, which are summed in bundles and still judged one by one."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from faults import Strike, sabotage
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from support import least_squares, line, parameters

import quorumfit as qf

N_SITES = 600


@pytest.fixture
def fleet():
    X, y = line(36_000)
    return X, y, np.random.default_rng(1).integers(N_SITES, size=len(y))


def rejected(model):
    return model.shards_.index[model.shards_.status == "rejected"].tolist()


def test_each_site_has_its_own_counts_and_is_its_own_cluster(fleet):
    X, y, site = fleet
    bad, missing = np.arange(len(y)) % 10 == 0, np.arange(len(y)) % 10 == 1
    y[bad], X[missing, 0] = 99, np.nan

    model = qf.RobustRegression().fit(X, y, shards=site)

    assert_array_equal(model.outlier_mask_, bad)
    for name, rows in (("rows", ~missing), ("missing", missing), ("outliers", bad)):
        assert_array_equal(model.shards_[name], np.bincount(site, rows))
    good = ~bad & ~missing
    Z, theta = np.column_stack([np.ones(good.sum()), X[good]]), least_squares(X[good], y[good])
    scores = pd.DataFrame(Z * (y[good] - Z @ theta)[:, None]).groupby(site[good]).sum().to_numpy()
    errors = np.linalg.norm(scores @ np.linalg.inv(Z.T @ Z), axis=0)
    assert_allclose(model.summary(clustered=True).table.stderr, errors, rtol=0.002)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda X, y: y + 1.5, "above the others'"),
        (lambda X, y: y + 1.5 * X[:, 0] + 3 * X[:, 1], "other coefficients"),
        (lambda X, y: 1 + 0 * y, "outliers|slopes are -?0.0"),
    ],
)
@pytest.mark.parametrize("is_run", [False, True])
def test_a_large_minority_of_faulty_sites_is_rejected(fleet, fault, words, is_run):
    X, y, site = fleet
    is_faulty = np.arange(N_SITES) < 240 if is_run else np.arange(N_SITES) % 5 < 2
    bad = is_faulty[site]
    y[bad] = fault(X, y)[bad]

    model = qf.RobustRegression().fit(X, y, shards=site)

    assert rejected(model) == np.flatnonzero(is_faulty).tolist()
    assert model.shards_.reason.str.contains(words).any()
    assert_allclose(parameters(model), least_squares(X[~bad], y[~bad]), atol=0.01)


def test_sites_with_reversed_labels_are_rejected(fleet):
    X, _, site = fleet
    y = np.random.default_rng(2).random(len(X)) < expit(X @ [2, -1])
    bad = site % 3 == 0

    model = qf.RobustLogisticRegression().fit(X, y ^ bad, shards=site)

    assert rejected(model) == list(range(0, N_SITES, 3))
    assert_allclose(model.coef_[0], [2, -1], atol=0.06)


def test_a_site_that_dwarfs_the_others_is_a_shard_of_its_own_and_is_still_judged(fleet):
    X, y, site = fleet
    site[:11_000] = 300

    honest = qf.RobustRegression().fit(X, y, shards=site)
    shifted = qf.RobustRegression().fit(X, y + 2 * (site == 300), shards=site)

    assert_allclose(parameters(honest), least_squares(X, y))
    assert rejected(shifted) == [300]
    assert_allclose(parameters(shifted), least_squares(X[site != 300], y[site != 300]), atol=1e-3)


def test_a_failure_costs_the_sites_that_were_summed_together_and_names_them(fleet, monkeypatch):
    X, y, site = fleet
    sabotage(monkeypatch, Strike("raise", 1))

    model = qf.RobustRegression().fit(X, y, shards=site)

    failed = (model.shards_.status == "failed").to_numpy()
    assert 0.2 < failed.mean() < 0.3
    assert_array_equal(model.shards_.rows, np.bincount(site))
    assert_allclose(parameters(model), least_squares(X[~failed[site]], y[~failed[site]]))


@pytest.fixture
def cloud():
    rng = np.random.default_rng(0)
    covariance = 0.8 ** np.abs(np.subtract.outer(range(4), range(4)))
    return rng.multivariate_normal(np.zeros(4), covariance, 36_000), rng.integers(300, size=36_000)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda X: X + 2, "above the others'"),
        (lambda X: X * [1, 1, 0, 1], "stays near 0"),
        (lambda X: X + 20, "100% of its rows are outliers"),
    ],
)
@pytest.mark.parametrize("is_run", [False, True])
def test_a_scatter_leaves_out_a_large_minority_of_faulty_sites(cloud, fault, words, is_run):
    X, site = cloud
    is_faulty = np.arange(300) < 120 if is_run else np.arange(300) % 5 < 2
    bad = is_faulty[site]
    X[bad] = fault(X[bad])

    covariance = qf.RobustCovariance().fit(X, shards=site)
    pca = qf.RobustPCA(2).fit(X, shards=site)

    assert rejected(covariance) == rejected(pca) == np.flatnonzero(is_faulty).tolist()
    assert covariance.shards_.reason[is_faulty].str.contains(words).all()
    assert_allclose(covariance.covariance_, np.cov(X[~bad].T), atol=0.01)


def test_a_scatter_keeps_sites_that_lack_a_column_or_have_only_zeros_in_a_sparse_one(cloud):
    X, site = cloud
    X[site % 10 == 0, 1] = np.nan
    X[:, 3] = np.abs(X[:, 3]) * (np.arange(len(X)) % 3 == 0) * (site % 10 != 1)
    X[:100] = np.nan

    model = qf.RobustCovariance().fit(X, shards=site)

    assert rejected(model) == []
    assert_array_equal(model.shards_.missing, np.bincount(site[:100], minlength=300))
    assert_array_equal(model.shards_.outliers, np.bincount(site, model.outlier_mask_))


def test_a_scatter_of_files_or_dask_names_the_site_and_is_saved(cloud, tmp_path):
    X, site = cloud
    table = pd.DataFrame(X + 3 * (site == 7)[:, None], columns=list("abcd")).assign(site=site)
    table.to_parquet(tmp_path / "t.parquet")
    for source in (table, tmp_path / "t.parquet", dd.from_pandas(table, npartitions=3)):
        qf.save(qf.RobustCovariance().fit(source, shards="site"), tmp_path / "model.qf")
        assert [int(name) for name in rejected(qf.load(tmp_path / "model.qf"))] == [7]


@pytest.mark.parametrize("share", [0.6, 0.8])
@pytest.mark.parametrize(("n_sites", "site_rows"), [(12, 400), (1_000, 30)])
@pytest.mark.parametrize("estimator", [qf.RobustGLM, qf.RobustRegression])
def test_sites_of_nothing_but_zeros_do_not_outvote_the_only_ones_that_vary(
    estimator, n_sites, site_rows, share
):
    rng, site = np.random.default_rng(0), np.arange(n_sites).repeat(site_rows)
    X = rng.normal(size=(len(site), 3))
    y = rng.poisson(2 * np.exp(0.3 * X[:, 0])) * (site >= share * n_sites)
    model = estimator().fit(X, y, shards=site)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.01)
