"""Site effects, against the within estimator, which is least squares on a dummy for each site."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import quorumfit as qf

SLOPES = np.array([1.0, -0.5, 2.0])


def panel(n_sites, n_rows, seed=0, spread=3.0):
    """Rows in no order, whose features rise with their site's level."""
    rng = np.random.default_rng(seed)
    site = rng.permutation(np.repeat(np.arange(n_sites), n_rows))
    levels = rng.normal(0, spread, n_sites)
    X = rng.normal(size=(len(site), 3)) + levels[site, None] * [0.5, 0.2, 0]
    return X, 5 + X @ SLOPES + levels[site] + rng.normal(size=len(site)), site, levels


def as_frame(X, y, site):
    return pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=y, site=site)


def within(X, y, site):
    """Return the slopes, and their errors clustered by site."""
    table = pd.DataFrame(np.column_stack([X, y]))
    table = (table - table.groupby(site).transform("mean")).to_numpy()
    X, y = table[:, :-1], table[:, -1]
    slopes = np.linalg.lstsq(X, y)[0]
    scores = pd.DataFrame(X * (y - X @ slopes)[:, None]).groupby(site).sum().to_numpy()
    steps = scores @ np.linalg.inv(X.T @ X)
    return slopes, np.sqrt((steps**2).sum(axis=0) * len(steps) / (len(steps) - 1))


def fit(X, y, site, **parameters):
    return qf.RobustRegression(site_effects=True, **parameters).fit(X, y, shards=site)


@pytest.mark.parametrize(("n_sites", "n_rows"), [(4, 40_000), (30, 300), (500, 12), (3_000, 2)])
def test_clean_data_gives_the_within_estimator(n_sites, n_rows):
    X, y, site, _ = panel(n_sites, n_rows)
    slopes, errors = within(X, y, site)

    model = fit(X, y, site)

    assert_allclose(model.coef_, slopes, atol=1e-9)
    assert_allclose(model.summary(clustered=True).table.stderr[1:], errors, rtol=1e-6)
    assert model.scale_ == pytest.approx(1, abs=0.05)
    assert (model.shards_.status == "ok").all()
    assert (model.shards_.rows == n_rows).all()


@pytest.mark.parametrize(("n_sites", "n_rows"), [(12, 300), (400, 10)])
@pytest.mark.parametrize("fault", ["shift", "units", "code", "leverage"])
def test_a_fifth_of_bad_rows_costs_little(n_sites, n_rows, fault):
    squares = np.zeros(2)
    for seed in range(8):
        X, y, site, _ = panel(n_sites, n_rows, seed)
        rng = np.random.default_rng(seed)
        bad = rng.random(len(y)) < 0.2
        oracle = within(X[~bad], y[~bad], site[~bad])[0]
        if fault == "shift":
            y[bad] += rng.uniform(8, 30, bad.sum())
        elif fault == "units":
            y[bad] *= 1_000
        elif fault == "code":
            X[bad, 0] = 9_999
        else:
            X[bad] += rng.normal(10, 2, (bad.sum(), 3))
        squares += np.square([fit(X, y, site).coef_, oracle] - SLOPES).sum(axis=1)

    assert np.sqrt(squares[0] / squares[1]) < 1.25


def test_categories_are_fitted_within_sites_and_what_sites_absorb_is_not_estimable():
    X, y, site, _ = panel(200, 15)
    kind = np.random.default_rng(1).choice(list("pqr"), len(y))
    y = y + 40 * (kind == "q") - 7 * (kind == "r")
    table = as_frame(X, y, site).assign(kind=kind, size=site * 1.1, region=site % 3)
    table["region"] = table.region.astype("category")

    model = qf.RobustRegression(site_effects=True).fit(table, "y", shards="site")

    expected = within(np.column_stack([X, kind == "q", kind == "r"]), y, site)[0]
    assert_allclose(model.coef_[:5], expected, atol=1e-8)
    assert model.estimable_.tolist() == [True] * 5 + [False] * 3
    assert "constant within sites" in model.notes_[0]
    assert np.std(model.predict(table) - y) < 1


def test_small_sites_are_shrunk_and_that_brings_them_closer_to_the_truth():
    X, y, site, levels = panel(2_000, 3, spread=0.5)

    model = fit(X, y, site)

    own = pd.Series(y - X @ model.coef_ - model.intercept_).groupby(site).mean()
    share = 0.25 / (0.25 + 1 / 3)
    assert np.polyfit(own, model.site_effects_, 1)[0] == pytest.approx(share, abs=0.04)
    assert np.std(model.site_effects_ - levels) < 0.75 * np.std(own - levels)


@pytest.mark.parametrize(("n_sites", "n_rows"), [(12, 200), (1_000, 8)])
def test_a_site_whose_level_is_absurd_is_named_and_keeps_its_level(n_sites, n_rows):
    X, y, site, levels = panel(n_sites, n_rows)
    y[site == 7] += 500

    model = fit(X, y, site)

    assert model.shards_.index[model.shards_.status != "ok"].tolist() == [7]
    assert "above the others'" in model.shards_.reason[7]
    assert model.site_effects_[7] + model.intercept_ == pytest.approx(505 + levels[7], abs=1.5)


@pytest.mark.parametrize(("n_sites", "n_rows"), [(12, 200), (300, 60)])
def test_sites_whose_slopes_are_wrong_are_rejected(n_sites, n_rows):
    X, y, site, _ = panel(n_sites, n_rows)
    bad = site % 4 == 0
    y[bad] += 0.6 * X[bad] @ SLOPES

    model = fit(X, y, site)

    rejected = model.shards_.status != "ok"
    assert rejected[::4].mean() > 0.97
    assert not rejected[rejected.index % 4 > 0].any()
    assert_allclose(model.coef_, within(X[~bad], y[~bad], site[~bad])[0], atol=0.02)


def test_predictions_use_each_rows_site_and_the_typical_level_for_a_new_one():
    X, y, site, _ = panel(20, 100)
    table = as_frame(X, y, pd.Series(site).map("s{}".format))
    model = qf.RobustRegression(site_effects=True).fit(table, "y", shards="site")
    typical = model.intercept_ + X @ model.coef_

    assert_allclose(model.predict(table), typical + model.site_effects_[table.site].to_numpy())
    assert_allclose(model.predict(table.assign(site="new")), typical)
    assert_allclose(model.predict(table[["a", "b", "c"]], table.site), model.predict(table))
    assert not model.flag_outliers(table, "y").any()
    with pytest.warns(qf.QuorumWarning, match="No sites were given"):
        assert_allclose(model.predict(table[["a", "b", "c"]]), typical)


def test_intervals_cover_rows_of_known_and_of_new_sites():
    X, y, site, _ = panel(1_200, 10)
    seen = (site < 600) & (np.arange(len(y)) % 2 == 0)
    model = fit(X[seen], y[seen], site[seen])

    lower, upper = model.predict_interval(X, shards=site).T

    covered = (lower < y) & (y < upper)
    assert covered[~seen & (site < 600)].mean() == pytest.approx(0.95, abs=0.015)
    assert covered[site >= 600].mean() == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(("n_sites", "n_rows"), [(10, 2_000), (2_000, 10)])
def test_a_classifiers_slopes_are_unbiased_even_in_small_sites(n_sites, n_rows):
    X, _, site, levels = panel(n_sites, n_rows, spread=1.5)
    y = np.random.default_rng(1).random(len(site)) < expit(X @ SLOPES + levels[site])

    model = qf.RobustLogisticRegression(site_effects=True).fit(X, y, shards=site)

    # A dummy for each site of ten rows makes the slopes a fifth too large.
    assert_allclose(model.coef_[0], SLOPES, atol=0.08)
    assert np.corrcoef(model.site_effects_, levels)[0, 1] > 0.75
    logits = model.intercept_ + X @ model.coef_[0] + model.site_effects_[site].to_numpy()
    assert_allclose(model.predict_proba(X, site)[:, 1], expit(logits))


def test_each_class_has_its_own_site_effects():
    X, _, site, levels = panel(40, 300, spread=1)
    logits = np.column_stack([0 * X[:, 0], X[:, 0] + levels[site], X[:, 1] - levels[site]])
    y = np.array(list("pqr"))[
        (logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(1)
    ]

    model = qf.RobustLogisticRegression(site_effects=True).fit(X, y, shards=site)

    assert_allclose(model.coef_[1:] - model.coef_[0], np.eye(2, 3), atol=0.1)
    effects = model.site_effects_
    assert np.std(effects.q - effects.p - levels) < 0.25


@pytest.mark.parametrize("n_sites", [6, 400])
def test_files_and_dask_give_the_fit_in_memory(tmp_path, n_sites):
    dd = pytest.importorskip("dask.dataframe")
    X, y, site, _ = panel(n_sites, 4_800 // n_sites)
    y[::10] += 50
    table = as_frame(X, y, site)
    for at in range(3):
        table[at::3].to_csv(tmp_path / f"{at}.csv", index=False)
    expected = qf.RobustRegression(site_effects=True).fit(table, "y", shards="site")
    lazy = dd.from_pandas(table, npartitions=3)

    for source in (tmp_path, tmp_path / "0.csv", lazy):
        model = qf.RobustRegression(site_effects=True).fit(source, "y", shards="site")
        is_whole = source is lazy or source == tmp_path
        assert_allclose(model.coef_, expected.coef_, atol=1e-6 if is_whole else 0.1)
    assert_allclose(model.site_effects_, expected.site_effects_, atol=1e-6)
    assert_allclose(model.predict(lazy).compute(), expected.predict(table), atol=1e-6)
    assert_allclose(model.predict(tmp_path / "1.csv"), expected.predict(table[1::3]), atol=1e-6)


def test_each_file_is_a_site_unless_a_column_names_them(tmp_path):
    X, y, site, _ = panel(5, 200)
    for label, rows in as_frame(X, y, site).groupby("site"):
        rows.drop(columns="site").to_parquet(tmp_path / f"{label}.parquet")

    model = qf.RobustRegression(site_effects=True).fit(tmp_path, "y")

    assert_allclose(model.coef_, within(X, y, site)[0], atol=1e-9)
    assert np.mean(model.predict(tmp_path / "3.parquet") - y[site == 3]) == pytest.approx(
        0, abs=0.01
    )


def test_it_takes_a_hundred_thousand_sites():
    X, y, site, _ = panel(100_000, 3)

    model = fit(X, y, site)

    assert_allclose(model.coef_, within(X, y, site)[0], atol=1e-9)
    assert len(model.site_effects_) == 100_000


def test_requests_that_make_no_sense_are_refused():
    X, y, site, _ = panel(20, 10)
    with pytest.raises(ValueError, match="Pass shards="):
        fit(X, y, None)
    with pytest.raises(ValueError, match="No site has two complete rows"):
        fit(X, y, np.arange(len(y)))
    with pytest.raises(ValueError, match="refine must be True"):
        fit(X, y, site, refine=False)
    with pytest.raises(ValueError, match="partial_fit cannot"):
        qf.RobustRegression(site_effects=True).partial_fit(X, y)


@pytest.mark.parametrize("n_sites", [20, 400])
def test_a_note_says_by_how_much_honest_sites_differ(n_sites):
    rng = np.random.default_rng(0)
    site, X = rng.integers(n_sites, size=20_000), rng.normal(size=(20_000, 3))
    y, levels = X @ SLOPES + rng.normal(size=20_000), rng.normal(0, 0.5, n_sites)

    note = qf.RobustRegression().fit(X, y + levels[site], shards=site).notes_[-1]

    assert float(note.split("about ")[1].split()[0]) == pytest.approx(levels.std(ddof=1), abs=0.04)
    assert "clustered=True" in note
    assert "site_effects=True" in note
    assert qf.RobustRegression().fit(X, y, shards=site).notes_ == []


@pytest.mark.parametrize("n_sites", [5, 300])
def test_a_saved_model_keeps_its_sites(tmp_path, n_sites):
    table = as_frame(*panel(n_sites, 3_000 // n_sites)[:3])
    model = qf.RobustRegression(site_effects=True).fit(table, "y", shards="site")

    qf.save(model, tmp_path / "model.qf")
    loaded = qf.load(tmp_path / "model.qf")

    pd.testing.assert_series_equal(loaded.site_effects_, model.site_effects_)
    assert_allclose(loaded.predict_interval(table), model.predict_interval(table), rtol=0)
