import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal

from quorumfit import geometric_median

seeds = st.integers(0, 2**32 - 1)


def unbalanced_pull(points, weights, median):
    """The length of the smallest subgradient, which is zero exactly at a median."""
    offsets = points - median
    distances = np.linalg.norm(offsets, axis=1)
    away = distances > 0
    pull = (weights[away] / distances[away]) @ offsets[away]
    return max(np.linalg.norm(pull) - weights[~away].sum(), 0) / weights.sum()


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([1, 1, 1, 8, 30], [1]),
        ([4, 1, 30, 2], [3]),
        ([[0.1, 0.7]] * 5, [0.1, 0.7]),
        ([[0.1, 0.7]], [0.1, 0.7]),
        ([[0, 0], [2, 6]], [1, 3]),
        ([[t, 2 * t] for t in (0, 1, 2, 50, 900)], [2, 4]),
        ([[t, 2 * t] for t in (0, 1, 3, 900)], [2, 4]),
        ([[5, 1], [0.1, 0.3], [-5, 1]], [0.1, 0.3]),  # an angle past 120 degrees
        ([[3, 0], [0, 3], [-3, -1], [0.1, 0.2], [0.1, 0.2]], [0.1, 0.2]),
        ([-1.7e308, 1.7e308], [0]),
        ([5e-324, 5e-324, 1], [5e-324]),
    ],
)
def test_known_medians_are_exact(points, expected):
    assert_array_equal(geometric_median(points), expected)


def test_median_of_a_convex_quadrilateral_is_where_its_diagonals_cross():
    corners = [[-1, 0], [0, 1e-3], [70, 0], [0, -5]]
    assert_allclose(geometric_median(corners), [0, 0], atol=1e-12)


@given(seeds, st.integers(3, 60), st.integers(2, 80), st.sampled_from([1, 0.1, 1e-3]))
def test_pulls_balance_at_the_median(seed, k, d, thinness):
    rng = np.random.default_rng(seed)
    points = rng.standard_cauchy((k, d)) * np.r_[1, np.full(d - 1, thinness)]
    weights = rng.exponential(size=k)
    assert unbalanced_pull(points, weights, geometric_median(points, weights)) < 1e-9


@pytest.mark.parametrize("k", [3, 8, 21])
@pytest.mark.parametrize(
    "squeeze",
    [1, [1, 1e-9, 1e-9, 0], np.r_[1e30, np.ones(20)][:, None], 1e300, np.eye(21, 1) + 1e-12],
    ids=["plain", "thin", "far point", "huge", "tight majority"],
)
def test_median_is_the_same_when_embedded_in_many_dimensions(k, squeeze):
    rng = np.random.default_rng(k)
    points = (rng.normal(size=(21, 4)) * squeeze)[:k]
    axes = np.linalg.qr(rng.normal(size=(1500, 4)))[0].T
    tolerance = 1e-11 * np.median(np.abs(points).max(axis=1))
    assert_allclose(
        geometric_median(points @ axes) @ axes.T, geometric_median(points), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("gap", [1e-2, 1e-5, 1e-8])
def test_median_just_beside_a_point_is_found(gap):
    # The two outer points pull with 2·cos(angle), which balances the third at 60 degrees.
    points = [[0, -gap], [3**0.5, 1], [-(3**0.5), 1]]
    assert_allclose(geometric_median(points), [0, 0], atol=1e-13)


@given(seeds)
def test_median_follows_rotation_shift_and_row_order(seed):
    rng = np.random.default_rng(seed)
    points = rng.standard_cauchy((25, 4))
    rotation, shift = np.linalg.qr(rng.normal(size=(4, 4)))[0], rng.normal(size=4)
    moved = geometric_median(rng.permutation(points) @ rotation + shift)
    assert_allclose(moved, geometric_median(points) @ rotation + shift, atol=1e-11)


@pytest.mark.parametrize("factor", [1e-300, 1e-9, 1e9, 1e300])
def test_scaling_the_points_scales_the_median(factor):
    points = np.random.default_rng(0).normal(size=(32, 5))
    assert_allclose(
        geometric_median(points * factor) / factor, geometric_median(points), atol=1e-12
    )


@pytest.mark.parametrize("offset", [1e9, 1e300])
def test_a_large_constant_coordinate_changes_no_other(offset):
    points = np.random.default_rng(0).normal(size=(32, 5))
    median = geometric_median(np.c_[points, np.full(32, offset)])
    assert_allclose(median, np.r_[geometric_median(points), offset], rtol=0, atol=1e-12)


@pytest.mark.parametrize(("unit", "far"), [(1, 1e30), (1, 1.7e308), (1e-300, 1e300)])
def test_a_far_point_pulls_no_harder_than_a_near_one(unit, far):
    points = np.random.default_rng(0).normal(size=(31, 5))
    near = geometric_median(np.r_[points, np.full((1, 5), 1e3)])
    wild = geometric_median(np.r_[points * unit, np.full((1, 5), far)])
    assert_allclose(wild / unit, near, atol=1e-4)


@given(seeds)
def test_whole_weights_count_as_repeats(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(8, rng.integers(1, 4)))
    counts = np.r_[1, rng.integers(0, 4, size=7)]
    expected = geometric_median(np.repeat(points, counts, axis=0))
    assert_allclose(geometric_median(points, counts * 1e300), expected, atol=1e-11)


@settings(max_examples=100)
@given(st.data(), array_shapes(min_dims=2, max_dims=2, max_side=7))
def test_any_finite_points_have_a_median_among_them(data, shape):
    finite = st.floats(allow_nan=False, allow_infinity=False)
    points = data.draw(arrays(float, shape, elements=finite))
    weights = data.draw(st.none() | arrays(float, shape[0], elements=st.floats(5e-324, 1e308)))
    halves, slack = geometric_median(points, weights) / 2, 1e-7 * np.abs(points).max() + 1e-320
    assert (points.min(axis=0) / 2 - slack <= halves).all()
    assert (halves <= points.max(axis=0) / 2 + slack).all()


def test_input_is_neither_changed_nor_shared():
    points = np.array([[5.0, 1], [0, 0], [-5, 1]])
    assert not np.shares_memory(geometric_median(points), points)
    points.flags.writeable = False
    assert_array_equal(geometric_median(points), [0, 0])


@pytest.mark.parametrize(
    ("points", "weights", "message"),
    [
        ([[0, 0], [1, 1], [2, np.nan]], None, "Point 2 has NaN in coordinate 1"),
        ([0, -np.inf], None, "Point 1 has infinity"),
        ([], None, r"shape \(0,\)"),
        (np.ones((2, 2, 2)), None, r"shape \(2, 2, 2\)"),
        ([1, 2], [1], "each of 2 points"),
        ([1, 2], [1, -1], "not negative"),
        ([1, 2], [0, 0], "not all zero"),
        ([1, 2], [1, np.nan], "finite"),
    ],
)
def test_bad_input_is_refused_by_name(points, weights, message):
    with pytest.raises(ValueError, match=message):
        geometric_median(points, weights)
