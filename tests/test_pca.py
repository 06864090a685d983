import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import rms

import quorumfit as qf
from benchmarks.wide import cases
from quorumfit import datasets
from quorumfit.contracts import TooFewRows

pytestmark = pytest.mark.filterwarnings("ignore::quorumfit.QuorumWarning")

PLACEMENTS = [("even", 0.2), ("even", 0.4), ("whole", 0.4), ("majority", 0.45)]


def projector(model):
    return model.components_.T @ model.components_


def error_ratio(model, case):
    oracle = PCA(model.n_components_, random_state=0).fit(case.X[~case.outlier])
    return rms(projector(model) - case.truth) / rms(projector(oracle) - case.truth)


@parametrize_with_checks([qf.RobustPCA(), qf.RobustPCA(1, scale=True)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", datasets.CLOUD_OUTLIERS)
@pytest.mark.parametrize(("placement", "fraction"), PLACEMENTS)
def test_outliers_cost_little_beside_an_oracle(kind, placement, fraction):
    case = datasets.pca(20_000, 50, 5, 20, fraction, kind, placement, seed=1)
    model = qf.RobustPCA(5).fit(case.X, shards=case.shard)
    assert error_ratio(model, case) < 1.1
    assert model.outlier_mask_[case.outlier].mean() > 0.98
    assert model.n_rounds_ <= 10


@pytest.mark.parametrize("decay", [1.0, 0.7, 0.2])
def test_clean_rows_are_seldom_flagged_whatever_the_spectrum(decay):
    X = np.random.default_rng(0).standard_normal((60_000, 20)) * decay ** np.arange(20)
    X[:, :3] *= [5, 4, 3]
    model, plain = qf.RobustPCA(3).fit(X), PCA(3).fit(X)
    assert model.outlier_mask_.mean() < 1e-3
    assert_allclose(model.components_, plain.components_, atol=0.005)
    assert_allclose(model.explained_variance_, plain.explained_variance_, rtol=0.005)


@pytest.mark.parametrize("n_shards", [1, 10])
@pytest.mark.parametrize("share", [0.05, 0.3])
def test_a_bunch_that_is_within_both_cutoffs_does_not_bend_the_components(share, n_shards):
    deviations = np.array([8, 6, 4, 2, 2, 2, *[0.5] * 10])
    X, count = np.random.default_rng(0).standard_normal((20_000, 16)), int(share * 20_000)
    X[:count] *= 0.3
    X[:count, [2, 15]] += [2, 11]
    model = qf.RobustPCA(3, n_shards=n_shards).fit(X * deviations)
    assert_allclose(model.components_, np.eye(3, 16), atol=0.04)
    assert model.outlier_mask_[:count].all()
    assert model.outlier_mask_[count:].mean() < 0.002


@pytest.mark.parametrize("n_columns", [2, 3])
def test_few_skewed_columns_with_wide_outliers_settle_soon_on_their_axes(n_columns):
    rng = np.random.default_rng(0)
    Z = rng.standard_normal((100_000, n_columns))
    Z[:, 1] = (rng.standard_gamma(9, len(Z)) - 9) / 3
    Z[:5_000] *= 5
    turn = np.linalg.qr(rng.standard_normal((2, n_columns, n_columns)))[0]
    deviations = [1.2, 1.15, 1]
    model = qf.RobustPCA(n_columns - 1).fit(Z @ turn[0] * deviations[-n_columns:] @ turn[1])
    assert np.abs(model.components_ @ turn[1, -1]).max() < 0.06
    assert model.n_rounds_ <= 10


def test_sorted_rows_fit_as_well_as_shuffled_ones():
    case = datasets.pca(20_000, 20, 3, 40, 0)
    model = qf.RobustPCA(3).fit(case.X[np.argsort(case.X[:, 0])], shards=case.shard)
    assert error_ratio(model, case) < 1.05
    assert (model.shards_.status == "ok").all()


@pytest.mark.parametrize(("n_rows", "n_columns"), [(3_000, 12), (40, 600)])
def test_no_outliers_allowed_gives_plain_pca(n_rows, n_columns):
    X = datasets.pca(n_rows, n_columns, 3, 1, 0).X * np.linspace(1, 3, n_columns) + 100
    model, plain = qf.RobustPCA(3, max_outliers=0).fit(X), PCA(3, svd_solver="full").fit(X)
    for name in ("components_", "mean_", "explained_variance_", "explained_variance_ratio_"):
        assert_allclose(getattr(model, name), getattr(plain, name), rtol=1e-7, atol=1e-9)
    assert_allclose(model.transform(X), plain.transform(X), atol=1e-7)


@pytest.mark.parametrize("kind", ["box", "cluster"])
@pytest.mark.parametrize("n_shards", [1, 4])
def test_wide_data_is_fitted_as_well_as_by_an_oracle(kind, n_shards):
    # Here the cluster is nearer to the true components than the clean rows are.
    case = datasets.pca(1_000, 1_200, 3, n_shards, 0.3, kind)
    model = qf.RobustPCA(3).fit(case.X, shards=case.shard)
    assert error_ratio(model, case) < 1.05
    assert model.outlier_mask_[case.outlier].all()
    assert model.outlier_mask_[~case.outlier].mean() < 0.01


def test_wide_data_never_needs_a_matrix_of_columns_by_columns():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 20_000))
    X += rng.standard_normal(X.shape)
    X[:10] *= 5
    qf.RobustPCA(2).fit(X[:, :100])  # Loads the kernels.
    tracemalloc.start()
    model = qf.RobustPCA(2).fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000**2 * 8 / 20
    assert (model.outlier_mask_ == (np.arange(60) < 10)).all()


def test_octane_flags_just_the_samples_with_alcohol(shared_data):
    spectra = pd.read_csv(shared_data / "classic" / "octane.csv").drop(columns="y")
    flagged = np.flatnonzero(qf.RobustPCA(2).fit(spectra).outlier_mask_) + 1
    assert flagged.tolist() == [25, 26, 36, 37, 38, 39]


@pytest.mark.parametrize("scale", [False, True])
def test_distances_and_scores_agree_with_their_definitions(scale):
    X = datasets.pca(2_000, 10, 2, 1).X * np.arange(1, 11) + 1e6
    model = qf.RobustPCA(2, scale=scale).fit(X)
    scores = model.transform(X)
    along = np.linalg.norm(scores / np.sqrt(model.explained_variance_), axis=1)
    off = np.linalg.norm((X - model.inverse_transform(scores)) / model.scale_, axis=1)
    assert_allclose(model.score_distances(X), along, rtol=1e-6)
    assert_allclose(model.orthogonal_distances(X), off, rtol=1e-6)
    worst = np.maximum(along / model.score_cutoff_, off / model.orthogonal_cutoff_)
    assert_allclose(model.outlier_scores(X), worst, rtol=1e-6)
    assert (model.flag_outliers(X) == (worst > model.cutoff_)).all()
    assert (model.flag_outliers(X) == model.outlier_mask_).all()


def test_scaling_frees_the_fit_from_the_units():
    X = datasets.pca(3_000, 8, 2, 1).X
    units = np.geomspace(1e-6, 1e6, 8)
    plain, scaled = (qf.RobustPCA(2, scale=True).fit(table) for table in (X, X * units))
    assert_allclose(scaled.components_, plain.components_, atol=1e-9)
    assert_allclose(scaled.scale_, plain.scale_ * units)
    with pytest.warns(qf.QuorumWarning, match="scale=True"):
        qf.RobustPCA(2).fit(X * units)


def test_works_as_a_pandas_transformer():
    table = pd.DataFrame(datasets.pca(300, 4, 2, 1).X, columns=list("abcd"), index=range(5, 305))
    table.iloc[0] = table.iloc[1, 0] = np.nan
    model = qf.RobustPCA(2).set_output(transform="pandas")
    scores = model.fit_transform(table)
    assert scores.columns.tolist() == ["robustpca0", "robustpca1"]
    assert (scores.index == table.index).all()
    assert scores.isna().sum().tolist() == [1, 1]
    assert_allclose(model.transform(table[list("dcba")]), scores)


def test_all_components_lose_nothing():
    X = datasets.pca(500, 6, 2, 1).X
    model = qf.RobustPCA(None).fit(X)
    assert_allclose(model.inverse_transform(model.transform(X)), X, atol=1e-10)
    assert model.explained_variance_ratio_.sum() == pytest.approx(1)


@pytest.mark.parametrize("n_components", [0, 5, 0.9, "mle"])
def test_an_impossible_number_of_components_is_refused(n_components):
    with pytest.raises(ValueError, match="whole number from 1 to n_features=4"):
        qf.RobustPCA(n_components).fit(np.eye(4))


def test_data_of_exactly_low_rank_is_recovered_exactly():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((30, 3)))[0]
    X = rng.standard_normal((2_000, 3)) @ basis.T
    X[:600] += 0.1 * rng.standard_normal((600, 30))
    with pytest.warns(qf.QuorumWarning, match="span 3 dimensions"):
        model = qf.RobustPCA(3).fit(X)
    assert_allclose(projector(model), basis @ basis.T, atol=1e-10)
    assert model.outlier_mask_[:600].all()
    assert model.outlier_mask_[600:].mean() < 0.005


def test_a_dummy_off_the_components_is_not_an_outlier():
    X = np.random.default_rng(0).standard_normal((5_000, 4))
    X[:, 0], X[:, 1] = np.arange(5_000) % 10 == 0, 7
    model = qf.RobustPCA(2).fit(X)
    assert_allclose(model.mean_[:2], [0.1, 7], atol=0.002)
    assert model.outlier_mask_.mean() < 0.002


@given(
    arrays(
        np.float64,
        array_shapes(min_dims=2, max_dims=2, max_side=12),
        elements=st.floats(-1e150, 1e150) | st.integers(-2, 2).map(float),
    ),
    st.integers(1, 4),
    st.booleans(),
)
def test_any_finite_table_gives_orthonormal_components(X, n_shards, scale):
    count = min(2, X.shape[1])
    try:
        model = qf.RobustPCA(count, scale=scale, n_shards=n_shards).fit(X)
    except TooFewRows:  # Right only if every row has a cell that is absurdly far out.
        gaps = np.abs(X - np.median(X, axis=0))
        assert (gaps > 1e25 * np.median(gaps, axis=0)).any(axis=1).all()
        reject()
    assert_allclose(model.components_ @ model.components_.T, np.eye(count), atol=1e-9)
    assert np.isfinite([*model.mean_, *model.explained_variance_ratio_]).all()
    assert not np.isnan(model.outlier_scores(X)).any()


@pytest.mark.parametrize("n_columns", [30, 450])
def test_algorithm_1_fuses_projectors_and_survives_bad_shards(n_columns):
    case = datasets.pca(7_000, n_columns, 3, 7, 0.3, "subspace", "whole")
    median, mean = (
        qf.RobustPCA(3, refine=False, fusion=fusion).fit(case.X, shards=case.shard)
        for fusion in ("median", "mean")
    )
    assert error_ratio(median, case) < 1.2
    assert median.explained_variance_ == pytest.approx([10] * 3, rel=0.15)
    assert mean.explained_variance_.max() < 8.5  # The average is dragged towards the decoys.


def test_a_little_skew_does_not_let_in_a_far_cluster():
    case = cases.components(cases.Shape(5_000, 20))
    assert qf.RobustPCA(3).fit(case.X).outlier_mask_[case.outlier].all()


@pytest.mark.parametrize("n_columns", [8, 20])
def test_a_far_cluster_among_wide_outliers_is_seldom_missed(n_columns, monkeypatch):
    n_missed = 0
    for seed in range(100):
        monkeypatch.setattr(cases, "SEED", seed)
        case = cases.components(cases.Shape(5_000, n_columns))
        n_missed += qf.RobustPCA(3).fit(case.X).outlier_mask_[case.outlier].mean() < 0.9
    assert n_missed <= 4


def test_normal_rows_with_an_uneven_remainder_get_the_classical_cutoffs():
    """The law of the orthogonal distance is then far from a chi-square near zero."""
    X = np.random.default_rng(0).normal(size=(20_000, 8)) * [9, 7, 5, 2, 1, 0.6, 0.5, 0.4]
    X[:1_500] *= 5
    flags = qf.RobustPCA(3).fit(X).outlier_mask_
    assert flags[:1_500].mean() > 0.95
    assert flags[1_500:].mean() < 0.002
