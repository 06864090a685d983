import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import covariance, linear_model
from sklearn.base import clone
from sklearn.decomposition import PCA, IncrementalPCA, TruncatedSVD
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import HuberRegressor, LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from quorumfit import (
    DistributedRobust,
    QuorumError,
    QuorumWarning,
    TrimmedPCA,
    TrimmedRegression,
    datasets,
    geometric_median,
)

seeds = st.integers(0, 2**32 - 1)
few = settings(max_examples=6)


@pytest.fixture(scope="module")
def clean():
    return datasets.regression(n=1400, p=3, k=7, fraction=0)


def fits_by_hand(learner, case, y=None, shards=None):
    masks = [case.shard == j for j in (np.unique(case.shard) if shards is None else shards)]
    return [clone(learner).fit(case.X[m], None if y is None else y[m]) for m in masks]


def vector(model):
    return np.r_[np.ravel(model.coef_), np.ravel(model.intercept_)]


def projector(model):
    return model.components_.T @ model.components_


@parametrize_with_checks(
    [DistributedRobust(learner) for learner in (Ridge(), LogisticRegression(), PCA(1))]
)
def test_follows_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("fusion", ["median", "mean"])
def test_is_the_fusion_of_the_shards_own_fits(fusion):
    case = datasets.regression(n=1400, p=3, k=7, fraction=0.3, placement="whole")
    model = DistributedRobust(HuberRegressor(), fusion=fusion).fit(
        case.X, case.y, shards=case.shard
    )
    estimates = np.array([vector(fit) for fit in fits_by_hand(HuberRegressor(), case, case.y)])
    expected = geometric_median(estimates) if fusion == "median" else estimates.mean(axis=0)
    assert_allclose(vector(model.estimator_), expected, atol=1e-10)
    assert_allclose(model.shards_.distance, np.linalg.norm(estimates - expected, axis=1), atol=1e-9)


@pytest.mark.parametrize(
    ("learner", "target"),
    [
        (linear_model.Lasso(0.1), "number"),
        (linear_model.BayesianRidge(), "number"),
        (linear_model.PoissonRegressor(), "number"),
        (linear_model.SGDRegressor(random_state=0), "number"),
        (linear_model.RANSACRegressor(random_state=0), "number"),
        (LinearRegression(fit_intercept=False), "numbers"),
        (linear_model.MultiTaskLasso(0.1), "numbers"),
        (TrimmedRegression(), "number"),
        (linear_model.RidgeClassifier(class_weight={"a": 5}), "label"),
        (LogisticRegression(), "label"),
        (LinearSVC(), "label"),
        (PCA(2, whiten=True), None),
        (IncrementalPCA(2), None),
        (TruncatedSVD(2, random_state=0), None),
        (covariance.LedoitWolf(store_precision=False), None),
        (covariance.EllipticEnvelope(random_state=0), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_on_one_shard_every_method_matches_the_learner_alone(learner, target):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 3)) * [3, 2, 1]
    number = np.abs(X[:, 0] + rng.normal(size=90) + 9)
    y = {"number": number, "numbers": np.c_[number, X[:, 1]], "label": rng.choice(list("abc"), 90)}
    model = DistributedRobust(learner).fit(X, y.get(target))
    alone = clone(learner).fit(X, y.get(target))
    for method in ("predict", "predict_proba", "decision_function", "transform", "mahalanobis"):
        assert hasattr(model, method) == hasattr(alone, method)
        if hasattr(alone, method):
            ours, theirs = getattr(model, method)(X), getattr(alone, method)(X)
            (assert_allclose if ours.dtype.kind == "f" else assert_array_equal)(ours, theirs)
    if hasattr(alone, "score") and target:
        assert model.score(X, y[target]) == pytest.approx(alone.score(X, y[target]))


class TurnedPCA(PCA):
    def fit(self, X, y=None):
        super().fit(X)
        turn = np.linalg.qr(X[:2, :2])[0]
        self.components_ = turn @ self.components_
        return self


@pytest.mark.parametrize("p", [8, 120])
@pytest.mark.parametrize("fusion", ["median", "mean"])
def test_subspaces_fuse_as_projectors_whatever_their_axes(p, fusion):
    case = datasets.pca(n=1400, p=p, d=2, k=7, fraction=0.3, kind="subspace", placement="whole")
    model = DistributedRobust(TurnedPCA(2), fusion=fusion).fit(case.X, shards=case.shard)
    projectors = np.array(
        [projector(fit).ravel() for fit in fits_by_hand(PCA(2, svd_solver="full"), case)]
    )
    fused = geometric_median(projectors) if fusion == "median" else projectors.mean(axis=0)
    top = np.linalg.eigh(fused.reshape(p, p))[1][:, -2:]
    assert_allclose(projector(model), top @ top.T, atol=1e-8)


@pytest.mark.parametrize("learner", [PCA(2), TrimmedPCA(2, 0)])
def test_components_come_in_order_with_their_variances(learner):
    X = np.random.default_rng(0).normal(size=(20_000, 4)) * [1, 3, 0.5, 6] + 10
    X[:4000] *= [50, 1, 1, 1]
    model = DistributedRobust(learner).fit(X, shards=np.arange(20_000) // 2000)
    assert_allclose(np.abs(model.components_), [[0, 0, 0, 1], [0, 1, 0, 0]], atol=0.03)
    assert_allclose(model.explained_variance_, [36, 9], rtol=0.05)
    assert_allclose(model.mean_, 10, atol=0.2)


def test_covariance_outvotes_bad_shards_and_flags_their_rows():
    case = datasets.covariance(n=20_000, p=4, k=10, fraction=0.3, kind="cluster", placement="whole")
    model = DistributedRobust(covariance.EmpiricalCovariance()).fit(case.X, shards=case.shard)
    assert datasets.relative_error(model.covariance_, case.truth) < 0.05
    assert_allclose(model.precision_ @ model.covariance_, np.eye(4), atol=1e-12)
    assert np.mean(model.outlier_mask_ != case.outlier) < 0.001


def test_bad_shards_are_named_and_their_rows_flagged():
    case = datasets.regression(
        n=20_000, p=3, k=10, fraction=0.3, kind="vertical", placement="whole"
    )
    with pytest.warns(QuorumWarning, match="3 of 10 shards were rejected"):
        model = DistributedRobust(LinearRegression()).fit(case.X, case.y, shards=case.shard)
    assert set(model.shards_.query("status == 'rejected'").index) == set(case.shard[case.outlier])
    assert np.mean(model.outlier_mask_ != case.outlier) < 0.001


@few
@given(seeds)
def test_no_choice_of_units_lets_bad_shards_through(seed):
    rng = np.random.default_rng(seed)
    Z, shards = rng.normal(size=(2000, 3)), np.arange(2000) % 10
    unit, origin, bad = 10.0 ** rng.permutation([-2, 0, 3]), rng.normal(0, 50, 3), shards < 3
    X, column = (Z + origin) * unit, rng.integers(3)
    y = Z.sum(axis=1) + rng.normal(size=2000) + 20 * bad * Z[:, unit.argmax()]
    line = DistributedRobust(LinearRegression()).fit(X, y, shards=shards)
    assert np.std(line.predict(X) - Z.sum(axis=1)) < 0.6  # The lie is 20; a shard's noise, 0.15.
    X[bad, column] += 30 * Z[bad, column] * unit[column]
    cloud = DistributedRobust(covariance.EmpiricalCovariance()).fit(X, shards=shards)
    assert_allclose(cloud.covariance_ / np.outer(unit, unit), np.eye(3), atol=0.6)
    for model in (line, cloud):
        assert model.shards_.query("status == 'rejected'").index.tolist() == [0, 1, 2]


def dirty(seed):
    case = datasets.regression(n=210, p=3, k=7, fraction=0.3, placement="whole", seed=seed)
    return case.X, case.y, case.shard, np.random.default_rng(seed)


@few
@given(seeds)
def test_follows_rotations_and_changes_of_the_response(seed):
    X, y, shards, rng = dirty(seed)
    turn, trend = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.normal(size=3)
    line, moved = (
        DistributedRobust(LinearRegression()).fit(*rows, shards=shards)
        for rows in ((X, y), (X @ turn, -7 * y + X @ trend + 2))
    )
    assert_allclose(moved.predict(X @ turn), -7 * line.predict(X) + X @ trend + 2, atol=1e-7)
    for learner, matrix in (
        (PCA(1), projector),
        (covariance.EmpiricalCovariance(), lambda model: model.covariance_),
    ):
        cloud, moved = (DistributedRobust(learner).fit(x, shards=shards) for x in (X, X @ turn + 5))
        assert_allclose(matrix(moved), turn.T @ matrix(cloud) @ turn, atol=1e-7)


@few
@given(seeds)
def test_row_order_and_the_names_of_shards_do_not_matter(seed):
    X, y, shards, rng = dirty(seed)
    order, names = rng.permutation(len(y)), rng.permutation(7)
    model = DistributedRobust(Ridge()).fit(X, y, shards=shards)
    other = clone(model).fit(X[order], y[order], shards=names[shards[order]])
    assert_allclose(vector(other), vector(model), atol=1e-8)
    assert_array_equal(other.outlier_mask_, model.outlier_mask_[order])


@few
@given(seeds, st.sampled_from([Ridge(), TrimmedRegression()]))
def test_whole_weights_count_as_repeats(seed, learner):
    X, y, shards, rng = dirty(seed)
    counts = rng.integers(0, 5, len(y))
    rows = np.arange(len(y)).repeat(counts)
    weighted = DistributedRobust(learner).fit(X, y, counts, shards)
    repeated = DistributedRobust(learner).fit(X[rows], y[rows], shards=shards[rows])
    assert_allclose(vector(weighted), vector(repeated), atol=1e-8)
    assert_array_equal(weighted.outlier_mask_[rows], repeated.outlier_mask_)


@pytest.mark.filterwarnings("ignore:::sklearn", "ignore:::scipy", "ignore:::numpy")
@settings(max_examples=15)
@given(arrays(float, (12, 3), elements=st.floats(allow_nan=False, allow_infinity=False)))
def test_finite_input_gives_finite_parameters_or_a_refusal(cells):
    for learner in (LinearRegression(), PCA(1), covariance.EmpiricalCovariance()):
        try:
            model = DistributedRobust(learner, n_shards=3).fit(cells[:, 1:], cells[:, 0])
        except (QuorumError, ValueError):
            assert not 1e-100 < np.ptp(cells / 2, axis=0).min() <= np.abs(cells).max() < 1e100
        else:
            for name in ("coef_", "intercept_", "components_", "covariance_", "location_"):
                assert np.isfinite(getattr(model, name, 0)).all()


@pytest.mark.parametrize("learner", [Ridge(), linear_model.PoissonRegressor()], ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_incomplete_rows_lack_a_prediction(learner, dtype):
    X = np.random.default_rng(0).random((150_000, 2)).astype(dtype) * dtype([1, 0])
    model = DistributedRobust(learner).fit(X[:100], X[:100, 0])
    expected, gaps = model.estimator_.predict(X.astype(float)), [0, 7, -1]
    X[gaps, [0, 1, 1]] = np.inf, np.nan, -np.inf  # The second column has a slope of zero.
    expected[gaps] = np.nan
    assert_allclose(model.predict(X), expected)


def test_many_levels_are_predicted_in_bounded_memory():
    levels = np.arange(40_000) % 200
    frame = pd.DataFrame({"shop": pd.Categorical(levels)})
    model = DistributedRobust(LinearRegression(), n_shards=1).fit(frame[:400], levels[:400])
    frame.iloc[-1, 0] = None
    tracemalloc.start()
    predictions = model.predict(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(predictions, np.r_[levels[:-1], np.nan], atol=1e-8)
    assert peak < 8 * 200 * len(frame) / 2


def test_an_exact_fit_flags_nothing(clean):
    model = DistributedRobust(LinearRegression())
    model.fit(clean.X, clean.X @ clean.truth + 5, shards=clean.shard)
    assert not model.outlier_mask_.any()
    assert (model.shards_.status == "ok").all()


class Fragile(LinearRegression):
    def fit(self, X, y):
        if y.max() == 1001:
            raise ArithmeticError("out of order")
        super().fit(X, y)
        if y.max() == 1002:
            self.coef_ *= np.nan
        return self


def test_a_learner_that_raises_or_gives_nan_costs_only_that_shard(clean):
    y = clean.y.copy()
    y[[0, -1]] = 1001, 1002
    with pytest.warns(QuorumWarning, match="2 of 7 shards failed.*out of order.*not finite"):
        model = DistributedRobust(Fragile()).fit(clean.X, y, shards=clean.shard)
    others = fits_by_hand(LinearRegression(), clean, y, shards=range(1, 6))
    assert_allclose(vector(model), geometric_median([vector(fit) for fit in others]))
    assert model.shards_.status.tolist() == ["failed", *["ok"] * 5, "failed"]


def test_a_shard_that_lacks_a_class_costs_only_that_shard(clean):
    y = np.array(["low", "mid", "top"])[np.digitize(clean.y, [-0.5, 0.5])]
    y[(clean.shard == 2) & (y == "mid")] = "top"
    model = DistributedRobust(LogisticRegression()).fit(clean.X, y, shards=clean.shard)
    others = fits_by_hand(LogisticRegression(), clean, y, shards=[0, 1, 3, 4, 5, 6])
    assert_allclose(vector(model), geometric_median([vector(fit) for fit in others]))
    assert "no row of class 'mid'" in model.shards_.reason[2]


def test_without_a_majority_of_estimates_there_is_no_fit(clean):
    y = clean.y.copy()
    y[:800:200] = 1001
    with pytest.raises(QuorumError, match="Only 3 of 7"):
        DistributedRobust(Fragile()).fit(clean.X, y, shards=clean.shard)


def test_an_estimate_of_another_shape_is_set_aside(clean):
    X = clean.X * np.where(clean.shard[:, None] == 4, [100, 1, 1], 1)
    model = DistributedRobust(PCA(0.95)).fit(X, shards=clean.shard)
    assert model.n_components_ == 3
    assert model.shards_.query("status != 'ok'").index.tolist() == [4]


class UntouchedForest(RandomForestRegressor):
    def fit(self, X, y):
        pytest.fail("it was fitted")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (DistributedRobust(UntouchedForest()), "cannot be fused.*to_vector"),
        (DistributedRobust(linear_model.RANSACRegressor(UntouchedForest())), "cannot be fused"),
        (DistributedRobust(make_pipeline(StandardScaler(), Ridge())), "last step"),
        (DistributedRobust(Ridge), "an instance"),
        (DistributedRobust(Ridge(), to_vector=vector), "as a pair"),
        (DistributedRobust(Ridge(alpha=-1), n_shards=3), "'alpha' parameter of Ridge"),
    ],
    ids=["forest", "wrapped forest", "pipeline", "class", "half a pair", "bad parameter"],
)
def test_what_cannot_work_is_refused(model, message, clean):
    with pytest.raises(ValueError, match=message):
        model.fit(clean.X, clean.y)


def test_a_pair_of_functions_admits_any_learner():
    def to_vector(bayes):
        return np.c_[bayes.class_prior_, bayes.theta_, bayes.var_]

    def from_vector(blank, flat):
        table = flat.reshape(len(blank.classes_), -1)
        blank.class_prior_, (blank.theta_, blank.var_) = table[:, 0], np.hsplit(table[:, 1:], 2)
        return blank

    case = datasets.classification(n=5000, p=3, k=10, fraction=0.4, placement="whole")
    model = DistributedRobust(GaussianNB(), to_vector=to_vector, from_vector=from_vector)
    model.fit(case.X, case.y, shards=case.shard)
    X, y = case.X[~case.outlier], case.y[~case.outlier]
    assert model.score(X, y) > GaussianNB().fit(X, y).score(X, y) - 0.01
    assert GaussianNB().fit(case.X, case.y).score(X, y) < 0.7


def test_takes_a_frame_with_categories_gaps_and_weights(clean):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": rng.choice(list("abc"), 1400), "x": clean.X[:, 0]})
    frame["y"] = 2 * frame.x + 5 * (frame.kind == "c") + rng.normal(size=1400)
    frame["w"] = rng.integers(0, 4, 1400)
    frame.loc[0, "x"] = frame.loc[1, "kind"] = None

    model = DistributedRobust(LinearRegression()).fit(frame, "y", sample_weight="w")

    rows = frame.dropna()
    X = np.c_[rows.x, rows.kind == "b", rows.kind == "c"]
    alone = LinearRegression().fit(X, rows.y, rows.w)
    assert model.terms_ == ["x", "kind_b", "kind_c"]
    assert model.n_missing_ == 2
    assert_allclose(model.predict(frame), np.r_[np.nan, np.nan, alone.predict(X)])
    assert model.score(frame, "y") == pytest.approx(alone.score(X, rows.y))


def test_a_level_that_most_shards_lack_is_named(clean):
    kinds = np.where(clean.y > 0, "up", "down")
    kinds[:5] = "rare"
    frame = pd.DataFrame({"kind": kinds, "constant": 1.0})
    with pytest.warns(QuorumWarning, match="only one value of kind_rare, yet"):
        DistributedRobust(Ridge()).fit(frame, clean.y, shards=clean.shard)


def test_weights_that_the_learner_cannot_use_are_refused(clean):
    with pytest.raises(ValueError, match=r"PCA\.fit takes no sample_weight"):
        DistributedRobust(PCA()).fit(clean.X, sample_weight=0.5)


def test_a_random_learner_gives_one_answer_on_every_engine(clean):
    def fit(engine):
        model = DistributedRobust(linear_model.SGDRegressor(), engine=engine)
        return vector(model.fit(clean.X, clean.y, shards=clean.shard))

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_array_equal(fit(pool), fit(3))


def test_files_and_dask_partitions_give_the_answer_of_the_same_shards_in_memory(clean, tmp_path):
    frame = pd.DataFrame(clean.X, columns=list("abc")).assign(y=np.where(clean.y > 0, "up", "down"))
    for j, part in frame.groupby(clean.shard):
        part.to_parquet(tmp_path / f"{j}.parquet")
    model = DistributedRobust(LogisticRegression()).fit(frame, "y", shards=clean.shard)
    for source in (tmp_path, dd.from_pandas(frame, npartitions=7)):
        other = clone(model).fit(source, "y")
        assert_allclose(vector(other), vector(model), atol=1e-10)
        assert_array_equal(np.asarray(other.predict(source)), model.predict(frame))
        assert other.score(source, "y") == model.score(frame, "y")


def test_neither_traffic_nor_the_model_grows_with_the_rows():
    def sizes(n):
        case = datasets.regression(n=n, p=3, k=5)
        model = DistributedRobust(HuberRegressor()).fit(case.X, case.y, shards=case.shard)
        flags = n // 8
        return model.bytes_sent_ - flags, len(pickle.dumps(model.estimator_))

    assert sizes(1000) == sizes(8000)


def test_the_learner_can_be_tuned_in_a_pipeline(clean):
    pipeline = make_pipeline(StandardScaler(), DistributedRobust(Ridge(), n_shards=3))
    search = GridSearchCV(pipeline, {"distributedrobust__estimator__alpha": [1e4, 1]}, cv=2)
    assert list(search.fit(clean.X, clean.y).best_params_.values()) == [1]


def test_sites_that_differ_by_more_than_their_noise_are_not_accused():
    rng = np.random.default_rng(0)
    X, site = rng.normal(size=(6_000, 2)), np.arange(6_000) % 40
    y = X @ [2, -1] + rng.normal(0, 1, 40)[site] + rng.normal(0, 0.1, 6_000)
    y[site == 3] += 30 * X[site == 3, 1]

    model = DistributedRobust(LinearRegression()).fit(X, y, shards=site)

    assert model.shards_.index[model.shards_.status != "ok"].tolist() == [3]
    assert "its own fit has x1 = 2" in model.shards_.reason[3]
