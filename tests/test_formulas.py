"""Formulas: their columns and names, their knots, and what they refuse."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import cross_val_score
from support import curved_table, least_squares, parameters, rms

import quorumfit as qf


@pytest.fixture(scope="module")
def table():
    return curved_table(1_500)


def fit(formula, table, **options):
    return qf.RobustRegression(formula=formula, **options).fit(table)


def b_splines(x, df):
    knots = np.pad(np.quantile(x, np.linspace(0, 1, df - 1)), 3, "edge")
    return BSpline.design_matrix(x, knots, 3).toarray().T[1:]


def orthonormal_powers(x, degree):
    q, r = np.linalg.qr(np.vander(x, degree + 1, increasing=True))
    return (q * np.sign(r.diagonal())).T[1:]


#: The names, in their order, are those that statsmodels 0.15 gives.
DESIGNS = {
    "log(y) ~ bs(x,df=4) + a:b": lambda d: {
        "Intercept": 1,
        **{f"bs(x, df=4)[{at}]": one for at, one in enumerate(b_splines(d.x, 4))},
        "a:b": d.a * d.b,
    },
    "y ~ poly(x, 2) + I(a^2)": lambda d: {
        "Intercept": 1,
        **{f"poly(x, 2)[{at + 1}]": one for at, one in enumerate(orthonormal_powers(d.x, 2))},
        "I(a ** 2)": d.a**2,
    },
    'y ~ a * C(kind, Treatment("q"))': lambda d: {
        "Intercept": 1,
        **{f'C(kind, Treatment("q"))[T.{k}]': d.kind == k for k in "pr"},
        "a": d.a,
        **{f'a:C(kind, Treatment("q"))[T.{k}]': d.a * (d.kind == k) for k in "pr"},
    },
    "y ~ 0 + kind + flag + kind:np.sqrt(x)": lambda d: {
        **{f"kind[{k}]": d.kind == k for k in "pqr"},
        "flag[T.True]": d.flag,
        **{f"kind[{k}]:np.sqrt(x)": (d.kind == k) * d.x**0.5 for k in "pqr"},
    },
    "y ~ kind:flag": lambda d: {
        "Intercept": 1,
        "flag[T.True]": d.flag,
        **{
            f"kind[T.{k}]:flag[{f}]": (d.kind == k) & (d.flag == f)
            for f in (False, True)
            for k in "qr"
        },
    },
    "I(y / hours) ~ C(grade) + grade:center(b) + I(x > 3) - 1": lambda d: {
        **{f"C(grade)[{g}]": d.grade == g for g in (2, 5, 10)},
        "I(x > 3)[T.True]": d.x > 3,
        "grade:center(b)": d.grade * (d.b - d.b.mean()),
    },
    "y ~ `top speed` + exp(`top speed`) + scale(log(x))": lambda d: {
        "Intercept": 1,
        "top speed": d["top speed"],
        "exp(`top speed`)": np.exp(d["top speed"]),
        "scale(log(x))": (np.log(d.x) - np.log(d.x).mean()) / np.log(d.x).std(ddof=0),
    },
}


@pytest.mark.parametrize("formula", DESIGNS)
def test_on_clean_data_it_is_least_squares_on_the_columns_that_it_names(table, formula):
    design = pd.DataFrame(DESIGNS[formula](table)).astype(float)
    y = {"l": np.log(table.y), "y": table.y, "I": table.y / table.hours}[formula[0]]
    expected = np.linalg.lstsq(design, y)[0]
    model = fit(formula, table)
    estimates = model.summary().table.estimate
    assert estimates.index.tolist() == design.columns.tolist()
    assert_allclose(estimates, expected, atol=1e-8)
    assert_allclose(model.predict(table.drop(columns="y")[:7]), design[:7] @ expected)


def test_counts_and_classes_have_their_plain_fits(table):
    design = np.column_stack([*b_splines(table.x, 4), table.a * table.b])
    counts = qf.RobustGLM(formula="count ~ bs(x, df=4) + a:b").fit(table, exposure="hours")
    plain = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-10)
    plain.fit(design, table["count"] / table.hours, table.hours)
    assert_allclose(counts.predict(table), plain.predict(design) * table.hours, rtol=1e-3)

    classes = qf.RobustLogisticRegression(0, formula="I(count > 4) ~ bs(x, df=4) + a:b").fit(table)
    plain = LogisticRegression(C=1e12, solver="newton-cholesky").fit(design, table["count"] > 4)
    assert_allclose(classes.predict_proba(table), plain.predict_proba(design), atol=1e-3)
    assert classes.score(table) == np.mean(classes.predict(table) == (table["count"] > 4))


def test_a_dot_means_the_columns_without_a_role(table):
    some = table[["y", "a", "b", "hours", "kind"]].assign(site=np.arange(len(table)) % 3)
    model = qf.RobustRegression(formula="log(Y) ~ . - B")
    model.fit(some, sample_weight="hours", shards="site")
    assert model.coef_names_.tolist() == ["kind[T.q]", "kind[T.r]", "a"]
    assert model.feature_names_in_.tolist() == ["a", "kind"]


def test_y_may_be_given_and_an_array_has_numbered_columns(table):
    expected = fit("log(y) ~ C(grade) + bs(x, df=4)", table)
    X = table[["x", "a", "grade"]].assign(a=np.nan).to_numpy()
    model = qf.RobustRegression(formula="log(y) ~ C(x2) + bs(x0, df=4)").fit(X, table.y.to_numpy())
    assert_allclose(model.predict(X), expected.predict(table))
    with pytest.raises(ValueError, match="expecting 3 features"):
        model.predict(X[:, [0, 2]])
    scores = cross_val_score(expected, table.drop(columns="y"), table.y, cv=2)
    assert scores == pytest.approx(expected.score(table), abs=0.05)


@pytest.mark.parametrize("term", ["bs(x, df=5)", "poly(x, 3)", "bs(log(x), df=5)", "scale(x)"])
def test_codes_and_gaps_set_no_knot_and_only_their_rows_are_flagged(table, term):
    formula, spoiled = f"log(y) ~ {term} + a:b + kind", table.copy()
    spoiled.loc[::5, "x"], spoiled.loc[1, "x"], spoiled.loc[2, "x"] = 9_999, np.nan, -np.inf
    is_honest = spoiled.x.between(0, 100)
    model = fit(formula, spoiled)
    assert_allclose(parameters(model), parameters(fit(formula, table[is_honest])), atol=1e-8)
    assert (model.outlier_mask_ == (spoiled.x == 9_999)).all()
    assert (model.flag_outliers(spoiled) == model.outlier_mask_).all()


def test_one_wild_cell_among_few_rows_sets_no_centre(table):
    spoiled = table[:40].copy()
    spoiled.loc[0, "b"] = 1e9
    expected = fit("y ~ center(b)", table[1:40])
    assert fit("y ~ center(b)", spoiled).intercept_ == pytest.approx(expected.intercept_)


@pytest.mark.parametrize("formula", ["y ~ bs(x, df=6) + a * x", "y ~ log(x) * a"])
def test_honest_rows_in_a_long_tail_count_and_a_code_there_does_not(formula):
    flagged, errors = [], []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame({"x": rng.lognormal(size=1_000), "a": rng.normal(size=1_000)})
        table["y"] = 2 * np.log(table.x) + table.a + rng.normal(size=1_000)
        spoiled = table.assign(x=table.x.mask(table.index < 100, 99_999))
        model, plain = fit(formula, spoiled), fit(formula, table[100:], max_outliers=0)
        assert model.outlier_mask_[:100].all()
        flagged.append(model.outlier_mask_[100:].mean())
        errors.append(rms(model.predict(table[100:]) - plain.predict(table[100:])))
    assert max(flagged) < 0.01
    assert np.median(errors) < 0.01


def test_what_cannot_be_computed_is_missing_and_counted(table):
    spoiled = table.copy()
    spoiled.loc[:4, "x"], spoiled.loc[5:6, "y"] = -1.0, 0.0
    model = fit("log(y) ~ log(x)", spoiled)
    assert (model.n_missing_, model.n_rows_) == (7, len(table) - 7)
    assert_allclose(parameters(model), least_squares(np.log(table.x[7:]), np.log(table.y[7:])))
    assert np.isnan(model.predict(spoiled)).sum() == 5


def test_a_spline_goes_on_straight_past_its_bounds(table):
    top = table.x.max()
    x = pd.DataFrame({"x": top + np.array([-1e-6, 0, 1, 2])})
    slopes = np.diff(fit("y ~ bs(x, df=5)", table).predict(x)) / np.diff(x.x)
    assert_allclose(slopes, slopes[0], rtol=1e-4)


def test_an_unseen_level_is_averaged_in_interactions_too(table):
    model = fit("y ~ C(kind, Treatment('r')) * (a + flag)", table)
    predicted = model.predict(pd.DataFrame({"kind": [*"pqrz"], "a": 2.0, "flag": True}))
    shares = table.kind.value_counts(normalize=True).sort_index()
    assert predicted[3] == pytest.approx(shares @ predicted[:3])


def test_terms_are_tested_as_wholes_however_they_are_spelt(table):
    model = fit("log(y) ~ bs(x, df=5) + C(kind, Treatment('q')) + a:b + kind:b", table)
    names = model.coef_names_
    for name, start, df in (("bs(x,df=5)", "bs", 5), ("C(kind)", "C(", 2), ("b:a", "a:b", 1)):
        test = model.wald_test(name)
        assert test == model.wald_test([one for one in names if one.startswith(start)])
        assert test.df == df
    assert model.summary().tests.index.tolist() == [
        "C(kind, Treatment('q'))",
        "bs(x, df=5)",
        "kind:b",
    ]


def test_a_main_effect_is_never_made_dummies():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"shop": rng.integers(300, size=3_000), "y": rng.normal(size=3_000)})
    design = fit("y ~ C(shop)", table).schema_.design
    assert (len(design.numbers), len(design.categories[0].levels)) == (0, 300)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ open('made', 'w')", "'open' is not allowed"),
        ("Q(open('made', 'w')) ~ .", "Q takes"),
        ("y ~ log(__import__('os').getpid())", r"__import__\('os'\).getpid\" is not allowed"),
        ("y ~ I(x.__class__)", r"x\.__class__"),
        ("y ~ np.load(x)", "'load' is not allowed"),
        ("y ~ I([a for a in x])", "for a in x"),
        ("y ~ {(lambda: x)()}", "lambda"),
        ("y ~ I(x[0])", r"x\[0\]"),
        ("y ~ bs(x, df=len(x))", "'len' is not allowed"),
        ("y ~ bs(x, df=a)", "a as an option"),
        ("y ~ bs(x, fd=4)", "'fd'"),
        ("y ~ bs(x, df=1000000000)", "df must be from 3 to 200"),
        ("y ~ poly(x, 1000000000)", "degree must be"),
        ("y ~ I(x + 9**9**9)", "no finite number"),
        ("y ~ I('a' * 999999999 + x)", "text can only be compared"),
        ("y ~ I(" + "-" * 500 + "x)", "nested too deeply"),
        ("y ~ (a + b + x + hours)**9", "too many terms"),
        ("y ~ (a + b)**999999999", "999999999 outside a function"),
        ("y ~ bs(x, df=200):bs(a, df=200)", "over 2,000 columns"),
        ("y ~ C(kind, Sum)", "Sum: C takes only Treatment"),
        ("y ~ C(kind, Treatment('z'))", "none of the levels: 'p', 'q', 'r'"),
        ("y ~ C(floor(x))", "Make such a column first"),
        ("y ~ x + offset(log(hours))", "exposure="),
        ("y ~ x + (1 | kind)", "site_effects=True"),
        ("y ~ log(kind)", "'kind', which holds words"),
        ("y ~ poly(grade, 3)", "only 3 different values"),
        ("y ~ huors", "Did you mean 'hours'"),
        ("y ~ . - huors", "Did you mean 'hours'"),
        ("y ~ x b", "cannot be read.*x.*b"),
        ("y ~ x +", "cannot be read"),
        ("y ~ log(x", "cannot be read"),
        ("y ~ 1", "no feature"),
        ("y + a ~ x", "one target"),
        ("~ x", "no target"),
        ("x + a", "lacks a ~"),
    ],
)
def test_it_refuses_by_name_and_runs_nothing(table, formula, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        fit(formula, table)
    assert not list(tmp_path.iterdir())
