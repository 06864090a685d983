"""The kernels that index without bounds checks, against NumPy on shapes that straddle a tile."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from quorumfit.contracts import Block
from quorumfit.models.frame import Frame
from quorumfit.numerics.by_group import evenly_by_group
from quorumfit.numerics.histograms import BIN, N_BINS, rescaled
from quorumfit.numerics.products import add_gram, mixed_squares

SHAPES = [(1, 1), (7, 9), (8, 8), (65, 17), (139, 7), (400, 33)]


@pytest.mark.parametrize(("n_rows", "width"), SHAPES)
def test_the_gram_matrix_is_that_of_the_rows_of_positive_weight(n_rows, width):
    rng = np.random.default_rng(n_rows)
    z, weights = rng.normal(size=(n_rows, width)), rng.normal(1, 1, n_rows)
    lower, no_codes = np.zeros((width, width)), np.empty((n_rows, 0), np.int32)
    add_gram(z, no_codes, np.empty(0, np.intp), weights, 1.0, lower)
    assert_allclose(lower, np.tril(z.T * weights.clip(0) @ z), atol=1e-11)


@pytest.mark.parametrize(("n_rows", "width"), SHAPES)
@pytest.mark.parametrize("share", [0.3, 0.95, 1])
def test_mixed_squares_are_those_of_the_chosen_rows(n_rows, width, share):
    rng = np.random.default_rng(n_rows)
    z, rows = rng.normal(size=(n_rows, width)), np.flatnonzero(rng.random(n_rows) < share)
    maps, mix = np.tril(rng.normal(size=(width + 1, width))), rng.normal(size=(2, width + 1))
    images = maps @ z[rows].T
    images[:-1] **= 2
    assert_allclose(mixed_squares(z, rows, maps, mix, width), mix @ images, atol=1e-10)


@pytest.mark.parametrize(("n_rows", "width"), SHAPES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
def test_rows_are_standardised_alike_in_any_layout_and_order(n_rows, width, dtype, order):
    rng = np.random.default_rng(n_rows)
    X = rng.normal(size=(n_rows, width)).astype(dtype, order)
    center, scale = rng.uniform(1, 2, (2, width))
    frame = Frame(center, scale, np.zeros(width, bool), np.empty(0), np.empty(0))
    block = Block(
        X, np.empty((n_rows, 0), np.int32), np.empty((n_rows, 0)), None, np.arange(n_rows)
    )
    swapped = np.arange(n_rows)
    swapped[1:-1] = swapped[-2:0:-1]  # Its ends are those of a run.
    for rows in (block.rows, block.rows[n_rows // 3 :], swapped, rng.permutation(n_rows)):
        chunk, z = frame.present(block, rows), (X[rows] - center) / scale
        assert_allclose(chunk.z, np.column_stack([np.ones(len(rows)), z]), atol=1e-12)
        assert_allclose(chunk.leverage, np.square(z).sum(axis=1))


@pytest.mark.skipif(not os.uname().machine.startswith("x86"), reason="it names an x86 processor")
def test_tiles_hold_on_a_processor_with_narrow_vectors(tmp_path):
    script = """
import numpy as np
from quorumfit.numerics.products import lengths
z, maps = np.random.default_rng(0).normal(size=(2, 21, 21))
assert np.allclose(lengths(z, np.arange(21), maps), np.linalg.norm(z @ maps.T, axis=1))
"""
    plain = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | plain, check=True)


@pytest.mark.parametrize("n_bins", [-1_000, -2.25, 0, 3, 1_000])
def test_a_rescaled_histogram_keeps_its_count_and_moves_its_mean(n_bins):
    counts = np.zeros((1, 2, N_BINS))
    counts[0, :, 60] = 2, 5
    moved = rescaled(counts, np.exp([-n_bins * BIN]))
    assert_allclose(moved.sum(axis=2), [[2, 5]])
    assert_allclose(moved[0, 1] @ np.arange(N_BINS) / 5, np.clip(60 + n_bins, 0, N_BINS - 1))


def test_no_group_gives_more_rows_than_are_wanted_of_it():
    groups, wanted = np.repeat([0, 1, 2], [100, 3, 50]), np.array([4, 10, 0])
    assert_array_equal(evenly_by_group(groups, wanted), [24, 49, 74, 99, 100, 101, 102])
    assert_array_equal(wanted, [0, 7, 0])
