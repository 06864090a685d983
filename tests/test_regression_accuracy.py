"""Regression against an oracle on generated data, and against peers on public data."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import error_ratio, least_squares, line, parameters, rms

import quorumfit as qf
from quorumfit import datasets

PLACEMENTS = [("even", 0.2), ("even", 0.4), ("whole", 0.4), ("majority", 0.45)]
SCENARIOS = [
    *((kind, *place, 1.25) for kind in ("vertical", "leverage", "cluster") for place in PLACEMENTS),
    ("mirror", "whole", 0.4, 1.25),
    ("drift", "whole", 0.4, 1.25),
    ("mirror", "even", 0.2, 3),
    ("mirror", "even", 0.4, 10),
    ("mirror", "majority", 0.45, 15),
]
FLIGHT_FEATURES = ["dep_delay", "distance", "air_time", "carrier", "origin"]


def fit(case, **settings):
    return qf.RobustRegression(**settings).fit(case.X, case.y, shards=case.shard)


@pytest.mark.parametrize(("kind", "placement", "fraction", "limit"), SCENARIOS)
@pytest.mark.parametrize("shape", [(40_000, 20, 20), (15_000, 30, 10)], ids=str)
def test_error_is_near_the_oracles(shape, kind, placement, fraction, limit):
    cases = (datasets.regression(*shape, fraction, kind, placement, seed) for seed in range(3))
    assert error_ratio(cases, fit) <= limit


@pytest.mark.parametrize(
    ("shape", "kind", "placement", "fraction"),
    [
        ((30_000, 26, 15), "mirror", "majority", 0.45),
        ((20_000, 5, 10), "cluster", "majority", 0.45),  # The cluster lies at the medians.
        ((6_000, 20, 100), "cluster", "even", 0.4),  # Three rows a coefficient on each shard.
        ((6_000, 20, 100), "vertical", "even", 0.4),
    ],
)
def test_awkward_shapes_do_not_break_it(shape, kind, placement, fraction):
    cases = (datasets.regression(*shape, fraction, kind, placement, seed) for seed in (1, 3))
    assert error_ratio(cases, fit) <= 1.25


def test_clean_data_costs_almost_no_efficiency():
    cases = (datasets.regression(20_000, 20, 10, 0.0, seed=seed) for seed in range(5))
    assert error_ratio(cases, fit) <= 1.05


def test_a_small_wide_table_does_not_fit_its_gross_errors_on_any_seed():
    for seed in range(40):
        X, y = line(130, np.ones(10), seed)
        y[:26] += 20
        assert qf.RobustRegression().fit(X, y).outlier_mask_[:26].all()


def test_far_rows_that_fit_count():
    def log_normal(seed):
        case = datasets.regression(30_000, 10, 15, 0.0, seed=seed)
        return replace(case, X=np.exp(case.X), y=case.y + (np.exp(case.X) - case.X) @ case.truth)

    assert error_ratio(map(log_normal, range(5)), fit) <= 1.3


@pytest.mark.parametrize("kind", ["vertical", "cluster"])
def test_planted_outliers_are_flagged_and_clean_rows_are_not(kind):
    case = datasets.regression(60_000, 10, 20, 0.3, kind)
    mask = fit(case).outlier_mask_
    assert mask[case.outlier].mean() >= 0.99
    assert mask[~case.outlier].mean() <= 0.001


def test_drifting_shards_are_named():
    case = datasets.regression(40_000, 10, 20, 0.4, "drift", "whole")
    shards = fit(case).shards_
    assert set(shards.index[shards.status == "rejected"]) == set(case.shard[case.outlier])


@pytest.mark.parametrize("seed", range(6))
def test_clean_shards_beside_spoiled_ones_are_never_named(seed):
    case = datasets.regression(placement="whole", fraction=0.4, seed=seed)
    shards = fit(case).shards_
    assert set(shards.index[shards.status != "ok"]) == set(case.shard[case.outlier])


def test_the_median_survives_whole_shards_that_break_the_mean():
    cases = [datasets.regression(20_000, 5, 10, 0.3, "mirror", "whole", seed) for seed in range(3)]
    assert error_ratio(cases, lambda case: fit(case, refine=False)) < 4
    assert error_ratio(cases, lambda case: fit(case, refine=False, fusion="mean")) > 30


@pytest.mark.parametrize("slopes", [(0.2, 0.1), (1, 1), (5, 3)])
def test_shards_sorted_by_the_response_give_the_same_fit(slopes):
    X, y = line(30_000, slopes)
    y[::10] += 60
    order = np.argsort(y)
    model = qf.RobustRegression().fit(X[order], y[order], shards=np.arange(len(y)) // 1_000)
    assert_allclose(parameters(model), parameters(qf.RobustRegression().fit(X, y)), atol=2e-3)


def test_shards_may_be_unequal_or_all_too_small_to_fit_alone():
    case = datasets.regression(6_000, 10, 1, 0.25, "vertical")
    expected = parameters(fit(case))
    unequal = np.repeat(np.arange(9), [4_000, 1_500, 400, 80, 10, 5, 3, 1, 1])
    for shards in (unequal, np.arange(6_000) // 8):
        assert_allclose(parameters(fit(replace(case, shard=shards))), expected, atol=2e-3)


def test_one_large_clean_shard_outvotes_many_small_bad_ones():
    X, y = line(11_000)
    shards = np.maximum(np.arange(11_000) // 100 - 99, 0)
    y[shards > 0] *= -1
    model = qf.RobustRegression().fit(X, y, shards=shards)
    assert_allclose(parameters(model), [1, 2, -1], atol=0.04)
    assert (model.shards_.status == "rejected").tolist() == [False] + [True] * 10


@pytest.fixture(scope="module")
def flights(shared_data):
    columns = [*FLIGHT_FEATURES, "arr_delay"]
    table = pd.read_parquet(shared_data / "flights.parquet", columns=columns).dropna()
    reference = json.loads((shared_data / "reference_flights.json").read_text())
    coefficients = pd.Series(reference["coefficients"])
    design = pd.get_dummies(table[FLIGHT_FEATURES], dtype=float).assign(const=1.0)
    return table.assign(expected=design[coefficients.index] @ coefficients), reference["scale"]


def flight_shards(table):
    return np.arange(len(table)) * 32 // len(table)


def fit_flights(table, trim="always"):
    """The reference is lmrob's, which trims the long tail of real delays."""
    model = qf.RobustRegression(trim=trim)
    return model.fit(table[FLIGHT_FEATURES], table.arr_delay, shards=flight_shards(table))


@pytest.mark.parametrize("order", [None, "carrier", "distance", "dep_delay", "arr_delay"])
def test_flights_agree_with_the_central_fit_in_any_order(flights, order):
    table, scale = flights
    model = fit_flights(table.sort_values(order, kind="stable") if order else table)
    assert rms(model.predict(table) - table.expected) / scale <= 0.03
    assert (model.shards_.status == "ok").all()


# With 12 shards spoiled the MM estimate itself ignores the delay: its S-scale is 16, against 27.
@pytest.mark.parametrize(("n_spoiled", "trim"), [(4, "auto"), (12, "auto"), (4, "always")])
def test_flights_with_delays_in_seconds_on_some_shards(flights, n_spoiled, trim):
    table, scale = flights
    spoiled = np.random.default_rng(n_spoiled).permutation(32)[:n_spoiled]
    factor = np.where(np.isin(flight_shards(table), spoiled), 60, 1)
    model = fit_flights(table.assign(dep_delay=table.dep_delay * factor), trim)
    if trim == "auto":
        design = pd.get_dummies(table[FLIGHT_FEATURES], drop_first=True, dtype=float)
        plain = least_squares(design[factor == 1], table.arr_delay[factor == 1])
        table = table.assign(expected=plain[0] + design @ plain[1:])
    assert rms(model.predict(table) - table.expected) / scale <= 0.1
    rejected = model.shards_.query("status == 'rejected'")
    assert set(rejected.index) == set(spoiled)
    assert rejected.reason.str.contains("dep_delay").all()


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("hbk", range(1, 11)),
        ("starsCYG", [11, 20, 30, 34]),
        ("stackloss", [4, 21]),
        ("telef", range(15, 21)),
        ("wood", [4, 6, 8, 19]),
        ("education", [50]),
    ],
)
def test_classic_sets_agree_with_lmrob(shared_data, name, known):
    lmrob = json.loads((shared_data / "reference.json").read_text())["sets"][name]["lmrob"]
    table = pd.read_csv(shared_data / "classic" / f"{name}.csv")
    if name == "education":
        table = table.drop(columns="State").astype({"Region": "category"})
    y = table.pop(lmrob["formula"].split(" ~ ")[0])
    design = pd.get_dummies(table, drop_first=True, dtype=float)
    model = qf.RobustRegression().fit(table, y)

    expected = lmrob["coefficients"][0] + design[model.coef_names_] @ lmrob["coefficients"][1:]
    inliers = ~np.isin(np.arange(1, len(y) + 1), lmrob["flagged_rows"])
    assert rms((model.predict(table) - expected)[inliers]) / lmrob["scale"] <= 0.5
    assert model.outlier_mask_[np.array(known) - 1].all()
    assert model.outlier_mask_[inliers].sum() <= 2
    assert len(model.shards_) == 1


@pytest.mark.parametrize("name", ["Norris", "Pontius", "Longley", "Wampler1"])
def test_nist_certified_values(shared_data, name):
    certified = json.loads((shared_data / "nist" / "certified.json").read_text())[name]
    table = pd.read_csv(shared_data / "nist" / certified["file"])
    y, degree = table.pop("y"), certified["degree"]
    X = table.to_numpy(float) ** np.arange(1, degree + 1) if degree else table
    # Only where the fit is exact does a robust fit have to equal least squares.
    model = qf.RobustRegression(max_outliers=0.5 if name == "Wampler1" else 0).fit(X, y)
    assert_allclose(parameters(model), certified["coefficients"], rtol=1e-6)
    assert_allclose(model.scale_, certified["residual_sd"], rtol=1e-6)
    assert not model.outlier_mask_.any()


AMOUNTS = {
    "log-normal noise": lambda rng, x: x + rng.lognormal(0, 1.5, len(x)),
    "log-normal target": lambda rng, x: np.exp(x / 2 + rng.normal(0, 1.5, len(x))),
    "gamma noise": lambda rng, x: x + rng.gamma(0.3, 3, len(x)),
    "Pareto noise": lambda rng, x: x + rng.pareto(2.5, len(x)),
}


@pytest.mark.parametrize("law", AMOUNTS)
def test_amounts_with_a_very_long_tail_keep_their_total(law):
    n_short = 0
    for rng in map(np.random.default_rng, range(50)):
        X = rng.normal(size=(3_000, 3))
        y = AMOUNTS[law](rng, X[:, 0])
        n_short += qf.RobustRegression().fit(X, y).predict(X).sum() < 0.9 * y.sum()
    assert n_short <= 1


@pytest.mark.parametrize(("shape", "share"), [(2, 0.15), (9, 0.35)])
def test_errors_to_one_side_of_skewed_noise_are_still_trimmed(shape, share):
    for rng in map(np.random.default_rng, range(10)):
        X, noise = rng.normal(size=(5_000, 3)), (rng.gamma(shape, 1, 5_000) - shape) / shape**0.5
        y = 3 * X[:, 0] + noise + (rng.random(5_000) < share) * rng.exponential(30, 5_000)
        assert abs(qf.RobustRegression().fit(X, y).intercept_) < 0.7
