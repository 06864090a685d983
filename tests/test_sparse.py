"""Sparse input gives the answers of the same table made dense, without ever being so."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import get_tags
from support import rms

import quorumfit as qf


def holey(n_rows, n_columns=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.7)
    y = 1 + X[:, 0] - X[:, 1] + rng.normal(size=n_rows)
    y[::10] += 30
    return X, y


@pytest.mark.parametrize(
    ("model", "method", "as_sparse"),
    [
        (qf.RobustRegression(), "predict_interval", sparse.csr_matrix),
        (qf.RobustRegression(refine=False, n_shards=3), "predict", sparse.csc_array),
        (qf.RobustGLM(), "predict", sparse.coo_matrix),
        (qf.RobustLogisticRegression(), "predict_proba", sparse.csr_array),
        (qf.RobustPCA(), "transform", sparse.csc_matrix),
        (qf.RobustCovariance(), "mahalanobis", sparse.coo_array),
        (qf.CellCleaner(), "cell_scores", sparse.csr_array),
        (qf.DistributedRobust(LinearRegression(), n_shards=3), "predict", sparse.csr_array),
    ],
)
def test_every_estimator_answers_as_for_the_dense_table(model, method, as_sparse):
    X, y = holey(600)
    y, X[3, 1] = (y > 1).astype(int) if method == "predict_proba" else np.abs(y), np.nan
    dense, thin = clone(model).fit(X, y), clone(model).fit(as_sparse(X), y)
    assert get_tags(model).input_tags.sparse
    assert_allclose(getattr(thin, method)(as_sparse(X)), getattr(dense, method)(X), atol=1e-8)
    assert_array_equal(thin.outlier_mask_, dense.outlier_mask_)


def test_a_cleaned_sparse_table_stays_sparse():
    X = holey(600)[0]
    X[5, 2] = 9_999
    cleaned = qf.CellCleaner().fit_transform(sparse.csc_array(X))
    assert isinstance(cleaned, sparse.csc_array)
    assert_allclose(cleaned.toarray(), qf.CellCleaner().fit_transform(X))
    assert cleaned[5, 2] < 5


def test_streams_partitions_and_sites_take_sparse_rows():
    X, y = holey(2_400)
    thin, sites = sparse.csr_array(X), np.arange(2_400) % 300
    streams = qf.RobustRegression(), qf.RobustRegression()
    for start in range(0, 300, 30):
        for stream, table in zip(streams, (X, thin), strict=True):
            stream.partial_fit(table[start : start + 30], y[start : start + 30])
    assert_allclose(streams[1].coef_, streams[0].coef_)

    fits = [qf.RobustRegression(site_effects=True).fit(one, y, shards=sites) for one in (X, thin)]
    assert_allclose(fits[1].site_effects_, fits[0].site_effects_, atol=1e-9)

    parts, targets = da.from_array(X, (800, 4)), da.from_array(y, 800)
    thin_parts = parts.map_blocks(sparse.csr_matrix)
    model = qf.RobustRegression(engine=1).fit(thin_parts, targets)
    assert_allclose(model.coef_, qf.RobustRegression(engine=1).fit(parts, targets).coef_)
    assert_allclose(model.predict(thin_parts).compute(scheduler="sync"), model.predict(X))


def test_the_default_one_hot_encoder_works_as_it_comes_and_is_never_dense_whole():
    rng, n_rows, n_levels = np.random.default_rng(0), 150_000, 100
    table = pd.DataFrame(
        {"x": rng.normal(size=n_rows), "kind": rng.integers(n_levels, size=n_rows)}
    )
    truth = 2 * table.x + rng.normal(size=n_levels)[table.kind]
    y = truth + rng.normal(size=n_rows) + 50 * (rng.random(n_rows) < 0.1)
    encoder = ColumnTransformer([("", OneHotEncoder(), ["kind"])], remainder="passthrough")
    pipeline = make_pipeline(encoder, qf.RobustRegression(engine=1))
    pipeline.fit(table[:2_000], y[:2_000])  # Loading the kernels takes memory too.

    tracemalloc.start()
    predicted = pipeline.fit(table, y).predict(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert sparse.issparse(pipeline[0].transform(table[:9]))
    assert rms(predicted - truth) < 0.04  # Least squares on the clean rows has 0.027.
    assert peak < 0.6 * n_rows * n_levels * 8


def test_too_many_sparse_columns_are_refused_at_once():
    with pytest.raises(ValueError, match=r"1,000,000 columns.*min_frequency"):
        qf.RobustRegression(alpha=1).fit(sparse.eye(9, 10**6), np.arange(9.0))
