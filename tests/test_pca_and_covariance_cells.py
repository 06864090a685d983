"""Rows with missing or wrong cells."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import rms

import quorumfit as qf

pytestmark = pytest.mark.filterwarnings("ignore::quorumfit.QuorumWarning")


def correlated(n_rows, n_columns, seed=0):
    """Return rows with three factors and noise, their covariance, and a generator."""
    rng = np.random.default_rng(seed)
    loadings = 1.5 * rng.standard_normal((n_columns, 3))
    X = rng.standard_normal((n_rows, 3)) @ loadings.T + rng.standard_normal((n_rows, n_columns))
    return X, loadings @ loadings.T + np.eye(n_columns), rng


def with_gaps(X, share, rng):
    return np.where(rng.random(X.shape) < share, np.nan, X)


def subspace(covariance):
    axes = np.linalg.eigh(covariance)[1][:, -3:]
    return axes @ axes.T


@pytest.mark.parametrize("n_shards", [1, 5])
def test_one_column_with_gaps_gets_andersons_maximum_likelihood_estimate(n_shards):
    X = correlated(20_000, 2)[0]
    seen = X[:, 0] < 0.5  # The complete rows are no fair sample.
    slope, intercept = np.polyfit(X[seen, 0], X[seen, 1], 1)
    variance, left = X[:, 0].var(), np.var(X[seen, 1] - slope * X[seen, 0])
    mean = X[:, 0].mean() * np.array([1, slope]) + [0, intercept]
    covariance = variance * np.outer([1, slope], [1, slope]) + np.diag([0, left])
    X[~seen, 1] = np.nan
    model = qf.RobustCovariance(max_outliers=0, n_shards=n_shards).fit(X)
    assert (model.n_rows_, model.n_missing_) == (20_000, 0)
    assert_allclose(model.location_, mean, atol=0.01)  # Its standard error is 0.03.
    assert_allclose(model.covariance_, covariance, atol=0.02)


def test_an_incomplete_row_has_the_distance_of_its_other_cells():
    X, _, rng = correlated(2_000, 5)
    X = with_gaps(X, 0.2, rng)
    X[:100, 0] += 40 * rng.choice([-1, 1], 100)
    model = qf.RobustCovariance().fit(X)
    for row, distance in zip(X[90:130], model.mahalanobis(X[90:130]), strict=True):
        seen = ~np.isnan(row)
        offset, own = (row - model.location_)[seen], model.covariance_[seen][:, seen]
        assert distance == pytest.approx(offset @ np.linalg.solve(own, offset), rel=1e-5)
    assert_array_equal(model.outlier_mask_[:100], ~np.isnan(X[:100, 0]))
    assert_array_equal(model.flag_outliers(X), model.outlier_mask_)


@pytest.mark.parametrize(("n_rows", "n_columns"), [(3_000, 12), (3_000, 60), (600, 500)])
def test_incomplete_rows_get_nearly_the_scores_of_the_whole_ones(n_rows, n_columns):
    X, truth, rng = correlated(n_rows, n_columns)
    gapped = with_gaps(X, 0.15, rng)
    gapped[:50] = 10 * rng.permuted(gapped[:50], axis=1)
    model, whole = qf.RobustPCA(3).fit(gapped), np.cov(X[50:].T)
    found = model.components_.T @ model.components_
    assert rms(found - subspace(truth)) < 1.3 * rms(subspace(whole) - subspace(truth))
    assert_allclose(model.explained_variance_, np.linalg.eigvalsh(whole)[:-4:-1], rtol=0.03)
    assert rms(model.transform(gapped[50:]) - model.transform(X[50:])) < 0.7  # The noise is 1.
    assert model.outlier_mask_[:50].all()
    assert model.outlier_mask_[50:].mean() < 0.01


def test_shards_that_each_lack_a_column_count_though_no_row_is_complete():
    X, _, _ = correlated(8_000, 4)
    gapped, shard = X.copy(), np.arange(8_000) % 4
    gapped[np.arange(8_000), shard] = np.nan
    model = qf.RobustCovariance().fit(gapped, shards=shard)
    assert (model.shards_.status == "ok").all()
    assert_allclose(model.covariance_, np.cov(X.T), atol=0.15)


@pytest.mark.parametrize(("n_rows", "n_seen"), [(200, 40), (3_000, 150)])
def test_a_column_that_is_mostly_missing_keeps_its_variance(n_rows, n_seen):
    ratios = []
    for seed in range(10):
        X = np.random.default_rng(seed).standard_normal((n_rows, 3))
        X[n_seen:, 0] = np.nan
        ratios.append(qf.RobustCovariance().fit(X).covariance_[0, 0] / np.nanvar(X[:, 0], ddof=1))
    assert np.mean(ratios) == pytest.approx(1, abs=0.05)


def test_an_empty_column_is_refused_by_name():
    table = pd.DataFrame(correlated(100, 3)[0], columns=["a", "b", "c"]).assign(b=np.nan)
    with pytest.raises(ValueError, match=r"\['b'\] is missing.*Leave out"):
        qf.RobustPCA().fit(table)


def test_a_hospital_that_codes_its_gaps_is_named_and_counts_once_they_are_marked(shared_data):
    paths = sorted((shared_data / "heart").glob("*.csv"))
    table = pd.concat([pd.read_csv(path, na_values="?").assign(site=path.stem) for path in paths])
    reasons = qf.RobustCovariance().fit(table, shards="site").shards_.reason
    assert reasons[reasons != ""].to_dict() == {"zurich": "its chol stays near 0"}
    table["chol"] = table.chol.replace(0, np.nan)
    model = qf.RobustCovariance().fit(table, shards="site")
    assert (model.shards_.status == "ok").all()
    assert (model.n_rows_, model.rank_) == (len(table), table.shape[1] - 1)
    assert model.outlier_mask_.mean() < 0.02
    variances = table[~model.outlier_mask_].var(numeric_only=True)
    assert_allclose(model.covariance_.diagonal(), variances, rtol=0.15)


@pytest.mark.parametrize("fault", ["code", "slip", "shift"])
def test_scattered_wrong_cells_and_gaps_cost_little(fault, tmp_path):
    X, truth, rng = correlated(20_000, 20)
    is_wrong = rng.random(X.shape) < 0.1
    wrong = {"code": 9_999, "slip": 100 * X, "shift": X + 10 * X.std(axis=0)}[fault]
    spoiled = with_gaps(np.where(is_wrong, wrong, X), 0.05, rng)
    with pytest.warns(qf.QuorumWarning, match="other cells still count"):
        model = qf.RobustCovariance().fit(spoiled)
    assert (model.shards_.status == "ok").all()
    assert rms(model.covariance_ - truth) < 1.5 * rms(np.cov(X.T) - truth)
    assert model.outlier_mask_[~is_wrong.any(axis=1)].mean() < 0.005
    assert model.outlier_mask_[(is_wrong & ~np.isnan(spoiled)).any(axis=1)].mean() > 0.95
    axes, best = qf.RobustPCA(3).fit(spoiled).components_, subspace(np.cov(X.T))
    assert rms(axes.T @ axes - subspace(truth)) < 1.5 * rms(best - subspace(truth))
    qf.save(model, tmp_path / "model.qf")
    assert_array_equal(qf.load(tmp_path / "model.qf").flag_outliers(spoiled), model.outlier_mask_)


def test_among_scattered_wrong_cells_a_shard_with_a_wrong_column_is_named():
    X, _, rng = correlated(6_000, 10)
    shard = np.arange(6_000) % 6
    X[rng.random(X.shape) < 0.08], X[shard == 2, 3] = 999, -999
    reasons = qf.RobustCovariance().fit(X, shards=shard).shards_.reason
    assert reasons.str.contains("x3 is wrong throughout").tolist() == [j == 2 for j in range(6)]


@pytest.mark.parametrize("dof", [3, 5])
def test_long_tails_in_many_columns_are_not_taken_for_wrong_cells(dof):
    X = np.random.default_rng(0).standard_t(dof, (3_000, 80))
    model = qf.RobustCovariance().fit(X)
    assert model.outlier_mask_.mean() < 0.01
    assert np.median(model.covariance_.diagonal() / X.var(axis=0)) == pytest.approx(1, abs=0.01)


def test_the_rest_of_a_cluster_that_is_far_in_one_column_does_not_count():
    X = np.random.default_rng(0).standard_normal((5_000, 4))
    X[:2_000] = 0.1 * X[:2_000] + [0, 0, 0, 500]
    assert_allclose(qf.RobustCovariance().fit(X).covariance_, np.cov(X[2_000:].T), atol=0.02)


def test_a_stream_learns_from_incomplete_batches():
    X, _, rng = correlated(6_000, 6)
    model = qf.RobustCovariance()
    for batch in np.split(with_gaps(X, 0.2, rng), 10):
        model.partial_fit(batch)
    assert model.n_rows_ > 5_990
    assert rms(model.covariance_ - np.cov(X.T)) < 0.1
