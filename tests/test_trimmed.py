import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import parametrize_with_checks

from quorumfit import TrimmedPCA, TrimmedRegression, datasets
from quorumfit.estimators.trimmed import trimmed_inner_products


@parametrize_with_checks([TrimmedPCA(), TrimmedRegression()])
def test_follows_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_the_terms_largest_in_size_are_dropped():
    a, b = np.array([1, 2, -50, 3, 1e300]), np.array([1, -1, 1, 2, 1e300])
    assert trimmed_inner_products(a, b, 0.4) == 1 - 2 + 6


def test_ties_at_the_cutoff_do_not_depend_on_row_order():
    terms = np.array([[1.0, 5, -5, 5], [-5, 5, 5, 1]])
    assert_allclose(trimmed_inner_products(terms, np.ones(4), 0.5), 1 + 5 / 3)


def test_variance_shrinks_as_the_normal_distribution_says():
    X = np.random.default_rng(0).normal(size=(200_000, 1))
    kept = stats.chi2(3).cdf(stats.chi2(1).ppf(0.9))  # 56%
    assert_allclose(TrimmedPCA(1, 0.1).fit(X).explained_variance_, kept, rtol=0.01)


def test_without_trimming_regression_on_orthogonal_features_is_least_squares():
    rng = np.random.default_rng(0)
    X, y = np.linalg.qr(rng.normal(size=(50, 3)))[0] * [1, 10, 100], rng.normal(size=50)
    model = TrimmedRegression(0, fit_intercept=False).fit(X, y)
    assert_allclose(model.coef_, np.linalg.lstsq(X, y)[0])


def test_a_line_is_recovered_exactly_beside_a_constant_column():
    x = np.arange(21.0)
    y = np.r_[3 * x[:-1] + 1, 1e9]
    model = TrimmedRegression().fit(np.c_[x, np.ones(21)], y)
    assert_allclose([model.intercept_, *model.coef_], [1, 3, 0], atol=1e-12)


def test_pca_survives_outliers_that_turn_plain_pca():
    case = datasets.pca(n=4000, p=20, d=2, fraction=0.15, kind="subspace")

    def error(model):
        axes = model.fit(case.X).components_
        return datasets.relative_error(axes.T @ axes, case.truth)

    assert error(TrimmedPCA(2, 0.2)) < 0.3
    assert error(PCA(2)) > 1.3


def test_all_components_reconstruct_the_rows():
    X = np.random.default_rng(0).normal(5, size=(30, 3))
    model = TrimmedPCA(3).fit(X)
    assert_allclose(model.inverse_transform(model.transform(X)), X)


@pytest.mark.parametrize(
    ("model", "message"),
    [(TrimmedPCA(4), "n_features=3"), (TrimmedRegression(10), "max_outliers must be")],
)
def test_bad_parameters_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.eye(3), np.ones(3))
