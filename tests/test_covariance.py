import json
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.stats import chi2
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import rms

import quorumfit as qf
from quorumfit import datasets
from quorumfit.cli import main
from quorumfit.contracts import TooFewRows

pytestmark = pytest.mark.filterwarnings("ignore::quorumfit.QuorumWarning")

PLACEMENTS = [("even", 0.2), ("even", 0.4), ("whole", 0.4), ("majority", 0.45)]


def fit(X, sample_weight=None, shards=None, **parameters):
    return qf.RobustCovariance(**parameters).fit(X, sample_weight=sample_weight, shards=shards)


def normal(n_rows, n_columns=4, seed=0):
    return np.random.default_rng(seed).standard_normal((n_rows, n_columns))


def error_ratio(model, case):
    oracle = np.cov(case.X[~case.outlier].T)
    return rms(model.covariance_ - case.truth) / rms(oracle - case.truth)


@parametrize_with_checks([qf.RobustCovariance()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", datasets.CLOUD_OUTLIERS)
@pytest.mark.parametrize(("placement", "fraction"), PLACEMENTS)
def test_outliers_cost_little_beside_an_oracle(kind, placement, fraction):
    case = datasets.covariance(30_000, 20, 20, fraction, kind, placement, seed=1)
    model = fit(case.X, shards=case.shard)
    assert error_ratio(model, case) < 1.1
    assert model.outlier_mask_[case.outlier].mean() > 0.995
    assert model.n_rounds_ <= 10


@pytest.mark.parametrize("n_columns", [1, 3, 20])
def test_clean_data_is_fitted_without_bias_and_seldom_flagged(n_columns):
    X = normal(100_000, n_columns)
    model = fit(X)
    assert_allclose(model.covariance_, np.atleast_2d(np.cov(X.T)), atol=0.004)
    assert 1e-4 < model.outlier_mask_.mean() < 1e-3


def test_small_clean_samples_are_nearly_unbiased():
    fits = [fit(normal(40, 3, seed)) for seed in range(100)]
    assert np.mean([model.covariance_.diagonal() for model in fits]) == pytest.approx(1, abs=0.06)
    assert np.mean([model.outlier_mask_ for model in fits]) < 0.03


def test_a_cluster_that_hides_in_a_thin_direction_is_found():
    X = normal(2_000, 10) @ np.linalg.cholesky(0.99 + 0.01 * np.eye(10)).T
    X[:600] = 0.02 * X[:600] + 0.7 * np.resize([1, -1], 10)  # Ordinary in every column.
    flags = fit(X).outlier_mask_
    assert flags[:600].all()
    assert flags[600:].mean() < 0.005


@pytest.mark.parametrize(("n_columns", "seed"), [(40, 7), (100, 0), (100, 1)])
def test_a_small_bunch_is_found_behind_scattered_outliers(n_columns, seed):
    rng = np.random.default_rng(seed)
    Z, direction = normal(4_000, n_columns, seed), rng.standard_normal(n_columns)
    Z[:200] = 0.3 * Z[:200] + (6 + n_columns**0.5) * direction / np.linalg.norm(direction)
    Z[200:400] *= 5
    factors = rng.standard_normal((3, n_columns))
    flags = fit(Z @ np.linalg.cholesky(4 * factors.T @ factors + np.eye(n_columns)).T).outlier_mask_
    assert flags[:400].all()
    assert flags[400:].mean() < 0.005


@pytest.mark.parametrize("n_shards", [3, 40, 300])
def test_sorted_rows_fit_as_well_as_shuffled_ones(n_shards):
    case = datasets.covariance(24_000, 8, n_shards, 0)
    model = fit(case.X[np.argsort(case.X[:, 0])], shards=case.shard)
    assert error_ratio(model, case) < 1.05
    assert (model.shards_.status == "ok").all()


def test_shards_too_small_to_fit_alone_still_count():
    case = datasets.covariance(3_000, 12, 250, 0.45, "cluster", "majority")
    assert error_ratio(fit(case.X, shards=case.shard), case) < 1.1


def test_unequal_shards_are_weighed_by_their_rows():
    case = datasets.covariance(10_000, 6, 1, 0.3, "cluster")
    shards = np.searchsorted([1, 3, 10, 100, 2_000], np.arange(10_000), side="right")
    assert error_ratio(fit(case.X, shards=shards), case) < 1.1


@given(st.integers(0, 1_000), st.sampled_from([60, 5_000]))
def test_the_fit_follows_a_change_of_units(seed, n_rows):
    rng = np.random.default_rng(seed)
    case = datasets.covariance(n_rows, 4, 3, 0.2, "cluster", seed=seed)
    units = rng.choice([-1, 1], 4) * 10.0 ** rng.uniform(-9, 9, 4)
    origin = 100 * units * rng.standard_normal(4)
    plain, moved = fit(case.X, shards=case.shard), fit(case.X * units + origin, shards=case.shard)
    assert_allclose(moved.covariance_ / np.outer(units, units), plain.covariance_, atol=1e-9)
    assert_allclose((moved.location_ - origin) / units, plain.location_, atol=1e-9)
    assert (moved.outlier_mask_ == plain.outlier_mask_).all()


@pytest.mark.parametrize(
    ("name", "known"), [("hbk", range(1, 15)), ("bushfire", [*range(7, 12), *range(31, 39)])]
)
def test_known_outliers_are_flagged_and_none_that_covmcd_spares(shared_data, name, known):
    reference = json.loads((shared_data / "reference.json").read_text())["sets"][name]["covMcd"]
    table = pd.read_csv(shared_data / "classic" / f"{name}.csv")[reference["columns"]]
    flagged = set(np.flatnonzero(fit(table).outlier_mask_) + 1)
    assert set(known) <= flagged <= set(reference["flagged_rows"])


def test_no_outliers_allowed_gives_the_plain_estimate():
    X = np.exp(normal(5_000))
    model = fit(X, max_outliers=0, n_shards=2)
    assert_allclose(model.covariance_, np.cov(X.T), rtol=1e-10)
    assert_allclose(model.location_, X.mean(axis=0))
    assert not model.outlier_mask_.any()


@pytest.mark.parametrize("n_shards", [1, 8])
def test_a_long_tail_is_fitted_and_a_bunch_beyond_it_flagged(n_shards):
    X = np.random.default_rng(0).standard_exponential((20_000, 3))
    X[:2_000] = 0.5 * X[:2_000] + [7, -5, 1]
    model = fit(X, n_shards=n_shards)
    assert model.outlier_mask_[:2_000].mean() > 0.999  # Its fringe lies among honest rows.
    assert model.outlier_mask_[2_000:].mean() < 0.005
    assert_allclose(model.covariance_, np.eye(3), atol=0.08)


@pytest.mark.parametrize(("n_columns", "factor", "limit"), [(2, 3, 1.3), (10, 2, 1.1)])
def test_a_wider_cloud_all_around_is_not_taken_for_a_long_tail(n_columns, factor, limit):
    X = normal(20_000, n_columns)
    X[:6_000] *= factor
    assert fit(X).covariance_.diagonal().mean() < limit


@pytest.mark.parametrize("n_columns", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_the_most_skewed_columns_do_not_shrink_the_fit_to_a_minority(n_columns, seed):
    assert fit(np.exp(3 * normal(700, n_columns, seed))).outlier_mask_.mean() < 0.5


def test_a_few_wide_outliers_do_not_cost_a_skewed_column_its_tail():
    X = normal(100_000, 2)
    X[:, 1] = (np.random.default_rng(1).standard_gamma(9, len(X)) - 9) / 3
    X[:5_000] *= 5
    assert_allclose(fit(X).covariance_, np.eye(2), atol=0.04)


@pytest.mark.parametrize("share", [0.02, 0.05, 0.2])
def test_a_bunch_at_the_cutoff_does_not_drag_it_outwards(share):
    X, count = normal(20_000, 2), int(share * 20_000)
    X[:count] = 0.5 * X[:count] + [4.5, 0]
    assert_allclose(fit(X).covariance_, np.eye(2), atol=0.04)


def test_max_outliers_bounds_the_share_flagged():
    X = np.exp(normal(10_000))
    assert fit(X, trim="always").outlier_mask_.mean() > 0.05
    assert 0.005 < fit(X, trim="always", max_outliers=0.03).outlier_mask_.mean() <= 0.03


@pytest.mark.parametrize("law", ["lognormal", "exponential", "student", "uniform"])
@pytest.mark.parametrize("n_shards", [1, 6])
def test_rows_that_are_not_normal_get_the_plain_estimate(law, n_shards):
    rng, shape = np.random.default_rng(0), (3_000, 5)
    X = {
        "lognormal": rng.lognormal(size=shape),
        "exponential": rng.exponential(size=shape),
        "student": rng.normal(size=shape) / np.sqrt(rng.chisquare(4, (3_000, 1))),
        "uniform": rng.uniform(size=shape),
    }[law] @ np.triu(np.ones((5, 5)))
    model = fit(X, n_shards=n_shards)
    assert not model.outlier_mask_.any()
    assert_allclose(model.covariance_, np.cov(X.T), rtol=0.005)


@pytest.mark.parametrize("share", [0.02, 0.3])
def test_codes_in_a_skewed_column_are_flagged_and_its_tail_is_not(share):
    X, count = np.exp(normal(5_000)), int(share * 5_000)
    X[:count, 1] = 9_999
    model = fit(X)
    assert model.outlier_mask_[:count].all()
    assert model.outlier_mask_[count:].mean() < 0.001
    assert_allclose(model.covariance_, np.cov(X[~model.outlier_mask_].T), atol=1e-9)
    assert (model.flag_outliers(X) == (model.outlier_scores(X) > model.cutoff_)).all()


def test_trimming_always_keeps_the_classical_cutoff():
    X = np.exp(normal(20_000) / 2)
    assert fit(X, trim="always").cutoff_ ** 2 == pytest.approx(chi2.isf(5e-4, 4), rel=0.01)
    assert fit(X).cutoff_ ** 2 > 5 * chi2.isf(5e-4, 4)
    with pytest.raises(ValueError, match='trim must be "auto" or "always"'):
        fit(X, trim="never")


def test_real_anomalies_rank_high_and_few_normal_rows_are_flagged(shared_data):
    areas, flagged = [], []
    for path in sorted((shared_data / "anomalies").glob("*.parquet")):
        table = pd.read_parquet(path)
        is_anomaly, model = table.pop("anomaly").to_numpy(bool), fit(table)
        areas.append(roc_auc_score(is_anomaly, model.outlier_scores(table)))
        flagged.append(model.outlier_mask_[~is_anomaly].mean())
    assert np.mean(areas) > 0.76  # scikit-learn's IsolationForest has 0.746.
    assert np.mean(flagged) < 0.04


def test_a_minority_of_rows_with_most_of_the_weight_is_the_majority():
    X = normal(20_000)
    X[:14_000] += 50
    model = fit(X, np.where(np.arange(20_000) < 14_000, 0.01, 0.1))
    assert_allclose(model.location_, 0, atol=0.05)


def test_empty_rows_are_left_out_and_absurd_ones_flagged():
    X = normal(2_000)
    X[:100], X[100:110, 1], X[110:300, 2], X[300:400] = np.nan, np.inf, 1e300, -1e308
    model = fit(X, shards=np.arange(2_000) // 100)
    assert model.n_missing_ == 100
    assert not model.outlier_mask_[:110].any()
    assert model.outlier_mask_[110:400].all()
    assert_allclose(model.covariance_, np.cov(X[400:].T), atol=0.02)
    assert (np.isnan(model.outlier_scores(X)) == (np.arange(2_000) < 100)).all()


def test_scores_flags_and_distances_agree_with_their_definitions():
    X = datasets.covariance(3_000, 5, 1).X
    model = fit(X.astype(np.float32))
    inverse = np.linalg.inv(model.covariance_)
    distances = cdist(X, model.location_[None], "mahalanobis", VI=inverse)[:, 0]
    assert_allclose(model.precision_, inverse, atol=1e-9)
    assert_allclose(model.mahalanobis(X), distances**2)
    assert_allclose(model.outlier_scores(X), distances)
    assert (model.flag_outliers(X) == (distances > model.cutoff_)).all()
    assert (model.flag_outliers(X) == model.outlier_mask_).all()


def test_text_is_refused_by_name():
    table = pd.DataFrame({"height": normal(30)[:, 0], "town": list("abc") * 10})
    with pytest.raises(ValueError, match=r"needs numbers.*'town'"):
        fit(table)


@pytest.mark.parametrize("share", [0.002, 0.1, 0.5])
def test_a_dummy_keeps_its_mean_and_variance(share):
    X = normal(20_000)
    X[:, 0] = np.random.default_rng(1).random(20_000) < share
    X[:2_000, 1:] += 30
    model = fit(X)
    assert model.location_[0] == pytest.approx(X[2_000:, 0].mean(), rel=0.03)
    assert model.covariance_[0, 0] == pytest.approx(X[2_000:, 0].var(), rel=0.03)
    assert model.outlier_mask_[2_000:].mean() < 0.002


@pytest.mark.parametrize("share", [0.45, 0.7])
def test_ties_in_a_column_do_not_make_the_other_rows_outliers(share):
    X = normal(5_000) + 3
    X[: int(share * 5_000), 0] = 3
    model = fit(X)
    assert_allclose(model.covariance_, np.cov(X.T), atol=0.02)
    assert any("tie on one value in x0" in note for note in model.notes_) == (share > 0.5)


@pytest.mark.parametrize("stray", [7.0, 999.0, 1e300])
def test_a_constant_column_is_named_and_one_stray_cell_does_not_move_it(stray):
    X = normal(200)
    X[:, 2], X[5, 2] = 7, stray
    model = fit(X)
    assert model.location_[2] == 7
    assert not model.covariance_[2].any()
    assert model.rank_ == 3
    assert model.outlier_mask_[5] == (stray != 7)
    assert model.notes_ == ["Constant in the fitted rows, with a variance of 0: x2."]


def test_a_majority_of_identical_rows_is_an_exact_fit():
    X = normal(100)
    X[:60] = [1, 2, 3, 4]
    with pytest.warns(qf.QuorumWarning, match="identical.*max_outliers"):
        model = fit(X)
    assert (model.location_ == [1, 2, 3, 4]).all()
    assert not model.covariance_.any()
    assert (model.outlier_mask_ == (np.arange(100) >= 60)).all()
    assert_allclose(fit(X, max_outliers=0.1).location_, X.mean(axis=0), atol=0.05)


def test_a_minority_of_identical_rows_does_not_collapse_the_fit():
    X = normal(4_000, 20)
    X[:1_800] = X[-1]
    assert fit(X).outlier_mask_.mean() < 0.01


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_rows_on_a_hyperplane_are_fitted_and_those_off_it_flagged(dtype):
    X = normal(1_000) + 10
    X[:, 3] = X[:, 0] - 2 * X[:, 1]
    X[:200, 3] += 0.5
    with pytest.warns(qf.QuorumWarning, match="hyperplane.*3 dimensions.*x0, x1, x3"):
        model = fit(X.astype(dtype))
    assert_allclose(model.location_, X[200:].mean(axis=0), atol=0.02)
    assert model.outlier_mask_[:200].all()
    assert model.outlier_mask_[200:].mean() < 0.01
    assert model.rank_ == 3


def test_fewer_rows_than_columns_give_the_plain_singular_estimate():
    X = normal(6, 10)
    assert_allclose(fit(X).covariance_, np.cov(X.T), atol=1e-9)


@given(
    arrays(
        np.float64,
        array_shapes(min_dims=2, max_dims=2, max_side=12),
        elements=st.floats(-1e150, 1e150) | st.integers(-2, 2).map(float),
    ),
    st.integers(1, 4),
)
def test_any_finite_table_gives_a_semidefinite_covariance(X, n_shards):
    try:
        model = fit(X, n_shards=n_shards)
    except TooFewRows:  # Right only if every row has a cell that is absurdly far out.
        gaps = np.abs(X - np.median(X, axis=0))
        assert (gaps > 1e25 * np.median(gaps, axis=0)).any(axis=1).all()
        reject()
    assert np.isfinite(model.location_).all()
    assert np.linalg.eigvalsh(model.covariance_)[0] >= -1e-9 * model.covariance_.max()
    assert not np.isnan(model.outlier_scores(X)).any()


def test_algorithm_1_survives_bad_shards_where_the_average_does_not():
    case = datasets.covariance(20_000, 10, 10, 0.3, "box", "whole")
    median, mean = (
        fit(case.X, shards=case.shard, refine=False, fusion=fusion) for fusion in ("median", "mean")
    )
    assert error_ratio(median, case) < 2.5
    assert error_ratio(mean, case) > 100
    assert median.n_rounds_ == 3  # The survey, the paper's one round, and the audit.


def test_algorithm_1_uses_every_row_of_a_shard():
    case = datasets.covariance(100_000, 10, 2, 0.2)
    assert error_ratio(fit(case.X, shards=case.shard, refine=False, fusion="mean"), case) < 1.1


@pytest.mark.parametrize("command", ["covariance", "pca"])
def test_the_commands_take_the_choice_of_trimming(command, tmp_path, monkeypatch, capsys):
    pd.DataFrame(np.exp(normal(2_000))).add_prefix("x").to_csv(tmp_path / "a.csv", index=False)
    counts = []
    for trim in ("auto", "always"):
        words = ["quorumfit", command, str(tmp_path / "a.csv"), "--trim", trim, "--json"]
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit):
            main()
        counts.append(json.loads(capsys.readouterr().out)["outliers"])
    assert counts[0] < 5 < 200 < counts[1]


ORDINARY = {
    "one skewed column": lambda rng, Z: np.column_stack([rng.lognormal(size=len(Z)), Z[:, 1:]]),
    "t tails": lambda rng, Z: Z[:, :4] / np.sqrt(rng.chisquare(5, (len(Z), 1)) / 5),
    "rare dummies": lambda rng, Z: 1.0 * (Z[:, :1] + Z[:, 1:] > 1.8),
}


@pytest.mark.parametrize("law", ORDINARY)
def test_ordinary_tables_keep_their_variances(law):
    for rng in map(np.random.default_rng, range(8)):
        X = ORDINARY[law](rng, rng.normal(size=(5_000, 15)))
        assert_allclose(qf.RobustCovariance().fit(X).covariance_.diagonal(), X.var(axis=0), 0.25)
