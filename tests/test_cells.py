"""Which cells `CellCleaner` flags, and what it puts in their place."""

import numpy as np
import pandas as pd
import pytest
from faults import Garble, sabotage
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.pipeline import make_pipeline
from support import rms

import quorumfit as qf


def chain(n_columns, correlation=0.9):
    return correlation ** np.abs(np.subtract.outer(range(n_columns), range(n_columns)))


def normal(rng, n_rows=2_000, n_columns=6, correlation=0.9):
    return rng.multivariate_normal(np.zeros(n_columns), chain(n_columns, correlation), n_rows)


def seeds(count):
    return map(np.random.default_rng, range(count))


def flags(X, **given):
    return np.asarray(qf.CellCleaner().fit(X, **given).flag_cells(X))


HONEST = {
    "normal": normal,
    "log-normal": lambda rng: np.exp(1.5 * normal(rng, correlation=0.7)),
    "Pareto": lambda rng: rng.pareto(1.5, (2_000, 6)),
    "Student": lambda rng: normal(rng) / np.sqrt(rng.chisquare(3, (2_000, 1)) / 3),
    "counts": lambda rng: rng.poisson(np.exp(normal(rng) / 2 + [-4, -2, -1, 0, 1, 3])),
    "mostly zero": lambda rng: (
        np.exp(normal(rng)) * (rng.random((2_000, 6)) < np.arange(1, 7) / 20)
    ),
    "some zeros": lambda rng: (50 + 10 * normal(rng)) * (rng.random((2_000, 6)) < 0.8),
    "capped": lambda rng: normal(rng).clip(max=0.5),
    "dummies": lambda rng: np.eye(5)[rng.choice(5, 2_000, p=[0.5, 0.3, 0.17, 0.025, 0.005])],
    "few rows": lambda rng: normal(rng, 25),
    "more columns than rows": lambda rng: normal(rng, 30, 40),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_cells_are_left_alone(name):
    assert np.mean([flags(HONEST[name](rng)).mean() for rng in seeds(10)]) < 0.002


@pytest.mark.parametrize(("share", "value"), [(0.001, 50), (0.1, 6), (0.3, -999)])
def test_wrong_cells_are_found_though_hardly_a_row_is_whole(share, value):
    for rng in seeds(5):
        X = normal(rng, n_columns=20)
        wrong = rng.random(X.shape) < share
        found = flags(np.where(wrong, value + (share < 0.3) * rng.normal(0, 0.1, X.shape), X))
        assert found[wrong].mean() > 0.99
        assert found[~wrong].mean() < 0.002


@pytest.mark.parametrize(("n_rows", "share"), [(300, 0.01), (3_000, 0.1)])
def test_cells_that_are_ordinary_alone_are_found_by_their_row(n_rows, share):
    hits = []
    for rng in seeds(10):
        X = rng.normal(size=(n_rows, 1)) + rng.normal(0, 0.15, (n_rows, 8))
        wrong = (rng.random(X.shape) < share) & (np.abs(X) > 1)
        found = flags(np.where(wrong, -X, X))  # Each column's law is as it was.
        hits += found[wrong].tolist()
        assert found[~wrong].mean() < 0.002
    assert np.mean(hits) > 0.97


def test_slips_inside_a_long_tail_are_found():
    rng = np.random.default_rng(0)
    X = np.exp(rng.normal(size=(3_000, 1)) + rng.normal(0, 0.2, (3_000, 5)))
    wrong = rng.random(X.shape) < 0.02
    assert (100 * X[wrong] < X.max()).mean() > 0.1
    assert flags(np.where(wrong, 100 * X, X))[wrong].mean() > 0.97


def test_a_fill_is_the_conditional_mean_and_all_else_is_untouched():
    rng = np.random.default_rng(0)
    cleaner, rows = qf.CellCleaner().fit(normal(rng, 20_000)), normal(rng, 50)
    given = rows.copy()
    given[:, 1], given[:, 4] = np.nan, 9999
    cleaned, covariance, known = cleaner.transform(given), chain(6), [0, 2, 3, 5]
    slopes = np.linalg.solve(covariance[np.ix_(known, known)], covariance[np.ix_(known, [1, 4])])
    assert_allclose(cleaned[:, [1, 4]], rows[:, known] @ slopes, atol=0.05)
    assert_array_equal(cleaned[:, known], rows[:, known])
    assert np.isnan(given[:, 1]).all()


@pytest.mark.parametrize(("share_wrong", "limit"), [(0, 1.01), (0.03, 1.1)])
def test_gaps_are_filled_as_well_as_by_iterative_imputation_of_the_clean_table(share_wrong, limit):
    rng = np.random.default_rng(0)
    X = np.exp(normal(rng) / 2)
    gaps, wrong = rng.random(X.shape) < 0.15, rng.random(X.shape) < share_wrong
    theirs = IterativeImputer(tol=0.1).fit_transform(np.where(gaps, np.nan, X))
    ours = qf.CellCleaner().fit_transform(np.where(gaps, np.nan, np.where(wrong, 100 * X, X)))
    assert rms((ours - X)[gaps]) < limit * rms((theirs - X)[gaps])


def test_fills_are_values_that_their_column_could_hold():
    rng = np.random.default_rng(0)
    z = normal(rng, n_columns=3)
    X = np.column_stack([(9 * z[:, 0]).round().clip(0), z[:, 1].round(2), 5 * np.sign(z[:, 2])])
    cleaned = qf.CellCleaner().fit_transform(np.where(rng.random(X.shape) < 0.2, np.nan, X))
    assert_array_equal(cleaned[:, 0], cleaned[:, 0].round().clip(0))
    assert_array_equal(cleaned[:, 1], cleaned[:, 1].round(2))
    assert set(cleaned[:, 2]) == {-5, 5}


def test_scores_flags_and_counts_tell_one_story():
    rng = np.random.default_rng(0)
    X, shards = normal(rng), np.arange(2_000) % 4
    for share, value in ((0.03, 99), (0.03, np.nan), (0.001, np.inf)):
        X[rng.random(X.shape) < share] = value
    cleaner = qf.CellCleaner().fit(X, shards=shards)
    scores, found, missing = cleaner.cell_scores(X), cleaner.flag_cells(X), ~np.isfinite(X)
    assert_array_equal(np.isnan(scores), missing)
    assert_array_equal(found, scores > cleaner.cutoff_)
    assert_array_equal(cleaner.transform(X) != X, found | missing)
    assert_array_equal(cleaner.outlier_mask_, found.any(axis=1))
    assert_array_equal(cleaner.flagged_cells_, pd.DataFrame(found).groupby(shards).sum())
    assert_array_equal(cleaner.missing_cells_, pd.DataFrame(missing).groupby(shards).sum())
    assert (cleaner.n_rows_, cleaner.n_outliers_) == (2_000, found.any(axis=1).sum())
    assert cleaner.summary().table.flagged.tolist() == found.sum(axis=0).tolist()
    assert f"{found.sum():,}" in repr(cleaner.summary())


@pytest.mark.parametrize(("factor", "shift"), [(1e-200, 0), (1e200, 0), (-3, 1e6)])
def test_units_and_origins_change_no_flag(factor, shift):
    rng = np.random.default_rng(0)
    X = normal(rng)
    X[rng.random(X.shape) < 0.05] += 12
    assert_array_equal(flags(X * factor + shift), flags(X))


def test_degenerate_columns_and_absurd_cells_do_no_harm():
    z = normal(np.random.default_rng(0), 500, 2)
    X = np.column_stack([z, z.sum(axis=1), z[:, 0], np.full(500, 7.0), np.full(500, np.nan)])
    given = X.copy()
    given[0, :3] = [1.7e308, -1.7e308, 0]
    given[1, 4] = np.nan
    given[2, 2] = np.nan
    given[3] = np.nan
    with pytest.warns(qf.QuorumWarning, match=r"\['x5'\] have too few values"):
        cleaner = qf.CellCleaner().fit(given)
    cleaned = cleaner.transform(given)
    assert cleaner.flag_cells(given)[0, :2].all()
    assert_allclose(cleaned[[1, 2]], X[[1, 2]], atol=0.01)
    assert np.isfinite(cleaned[:, :5]).all()
    assert np.isnan(cleaned[:, 5]).all()


def sites(rng, n_sites, variety=0.0):
    site = np.arange(200 * n_sites) % n_sites
    X = 100 + 15 * (normal(rng, len(site), 4, 0.5) + variety * rng.normal(size=(n_sites, 4))[site])
    return pd.DataFrame(X, columns=list("abcd")), site


@pytest.mark.parametrize("n_sites", [3, 12])
@pytest.mark.parametrize(
    ("factor", "shift", "words"),
    [(0, 0, "is 0 throughout"), (0, -1, "is -1 throughout"), (3.28, 0, "3.[23]"), (1e-3, 0, "1/")],
)
def test_a_column_that_one_shard_has_wrong_is_named_and_replaced(n_sites, factor, shift, words):
    table, site = sites(np.random.default_rng(0), n_sites, variety=0.2)
    given = table.assign(c=table.c.mask(site == 1, table.c * factor + shift))
    with pytest.warns(qf.QuorumWarning, match=f"Column 'c' of shard 1 .*{words}"):
        cleaner = qf.CellCleaner().fit(given, shards=site)
    assert cleaner.wrong_columns_[["shard", "column"]].values.tolist() == [[1, "c"]]
    assert (cleaner.shards_.status == "ok").all()
    assert cleaner.flagged_cells_.c[1] == cleaner.shards_.outliers[1] == 200
    assert rms((cleaner.transform(given) - table).c[site == 1]) < 15


def test_a_wrong_column_among_honest_values_is_named_and_kept_out_of_the_fit():
    rng = np.random.default_rng(0)
    X, site = normal(rng, 3_000), np.arange(3_000) % 3
    X[site == 0, 2] = 0
    cleaner = qf.CellCleaner().fit(X, shards=site)
    assert cleaner.wrong_columns_[["shard", "column"]].values.tolist() == [[0, "x2"]]
    slope = cleaner.transform([[1, 1, np.nan, 1, 1, 1]])[0, 2]
    assert slope == pytest.approx(2 * 0.9 / (1 + 0.81), abs=0.05)


@pytest.mark.parametrize("variety", [0, 0.3, 1])
def test_sites_that_honestly_differ_are_not_accused(variety):
    for rng in seeds(10):
        table, site = sites(rng, int(rng.integers(3, 12)), variety)
        table = table.assign(height=100.0 * site, men=rng.random(len(site)) < site / site.max())
        assert qf.CellCleaner().fit(table.astype(float), shards=site).wrong_columns_.empty


@pytest.mark.parametrize("n_files", [3, 12, 100])
def test_a_serial_number_or_a_growing_total_is_no_other_unit(n_files):
    rng = np.random.default_rng(0)
    serial = np.arange(1.0, 6_001)
    X = np.column_stack([serial, rng.exponential(size=6_000).cumsum() ** 2, np.exp(serial / 600)])
    cleaner = qf.CellCleaner().fit(X, shards=np.arange(6_000) * n_files // 6_000)
    assert cleaner.wrong_columns_.empty
    assert not cleaner.flagged_cells_.x0.any()


@pytest.mark.parametrize("n_days", [400, 800, 3_000])
@pytest.mark.parametrize("n_files", [2, 3, 12])
def test_the_calendar_and_the_traits_of_a_shard_are_no_faults(n_days, n_files):
    days, shard = pd.date_range("2020-01-01", periods=n_days), np.arange(n_days) * n_files // n_days
    X = np.column_stack([days.year, days.month, days.day, np.where(shard == 1, 500, 100)])
    cleaner = qf.CellCleaner().fit(X, shards=shard)
    assert cleaner.wrong_columns_.empty
    assert cleaner.n_outliers_ == 0


def test_the_four_hospitals_all_count_and_zurich_is_named(shared_data):
    cleaner = qf.CellCleaner().fit(shared_data / "heart")
    assert cleaner.wrong_columns_[["shard", "column"]].values.tolist() == [["zurich.csv", "chol"]]
    assert cleaner.flagged_cells_.chol.tolist() == [0, 0, 49, 123]
    assert cleaner.shards_.rows.tolist() == [294, 303, 200, 123]
    assert set(cleaner.transform(shared_data / "heart").thal) == {3, 6, 7}


def test_the_replies_do_not_grow_with_the_rows():
    rng = np.random.default_rng(0)
    small, large = (qf.CellCleaner(n_shards=4).fit(normal(rng, n)) for n in (20_000, 200_000))
    masks = 180_000 / 8
    assert large.bytes_sent_ - masks <= 1.3 * small.bytes_sent_


def test_garbled_replies_are_screened_out(monkeypatch):
    rng = np.random.default_rng(0)
    X = normal(rng, 6_000)
    wrong = rng.random(X.shape) < 0.05
    sabotage(monkeypatch, Garble("any"))
    cleaner = qf.CellCleaner(n_shards=20).fit(given := np.where(wrong, 10 + X, X))
    assert cleaner.shards_.reason.str.contains("failed screening").any()
    assert (cleaner.flag_cells(given) == wrong).mean() > 0.999
    assert rms((cleaner.transform(given) - X)[wrong]) < 0.45


@pytest.mark.parametrize("is_class", [False, True])
def test_in_a_pipeline_rows_with_gaps_and_codes_get_a_prediction(is_class):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(normal(rng, 4_000), columns=list("abcdef")).assign(kind=["p", "q"] * 2_000)
    signal = table.b + table.e + (table.kind == "q")
    y = signal + rng.normal(0, 0.3, 4_000)
    for name in "abcdef":
        table[name] = table[name].mask(rng.random(4_000) < 0.1).mask(rng.random(4_000) < 0.05, 9999)
    model = qf.RobustLogisticRegression() if is_class else qf.RobustRegression()
    pipeline = make_pipeline(qf.CellCleaner(), model)
    predicted = pipeline.fit(table[:3_000], (y > 0 if is_class else y)[:3_000]).predict(
        table[3_000:]
    )
    assert model.n_missing_ == 0
    if is_class:
        assert np.mean(predicted == (signal[3_000:] > 0)) > 0.97
    else:
        assert rms(predicted - signal[3_000:]) < 0.25
