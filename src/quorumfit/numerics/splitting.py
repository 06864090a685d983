"""Projection pursuit for a minority of points that lie apart from the rest."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH

_SKEW_STEPS, _MOST_STEPS = 3, 16
#: The search ends when no split gains this share of the variance in a step.
_STALLED = 0.015
#: The mean of t·max(t, 0)² at the normal. Taking it off leaves only what is not normal to pull.
_NORMAL_PULL = 0.8


@kernel(fastmath=FAST_MATH)
def split(points: Floats, weights: Floats, n_skewed: int, directions: Floats) -> None:
    """Find directions that part centred, whitened points (the columns) into two groups.

    Each row of `weights` gives a start, and ends as 1 for the points beyond the cut and 0 for the
    others. The first `n_skewed` begin by stretching the upper tail, which finds small groups, and
    then all take the steps of two-means.
    """
    n_points = points.shape[1]
    cuts, explained = np.zeros(len(weights)), np.zeros(len(weights))
    for step in range(_MOST_STEPS):
        np.dot(weights, points.T, directions)
        for start in range(len(weights)):
            length = 1e-300
            for a in range(len(points)):
                length += directions[start, a] ** 2
            for a in range(len(points)):
                directions[start, a] /= np.sqrt(length)
        np.dot(directions, points, weights)
        gain = 0.0
        for start in range(len(weights)):
            along = weights[start]
            if start < n_skewed and step < _SKEW_STEPS:
                third, fourth = 1e-300, 0.0
                for i in range(n_points):
                    beyond = max(along[i], 0.0)
                    third, fourth = third + beyond**3, fourth + beyond**4
                    along[i] = beyond**2 - _NORMAL_PULL * along[i]
                cuts[start], gain = fourth / third / 2, 1.0  # Halfway to the far points.
                continue
            cut, before = cuts[start], explained[start]
            for _ in range(2):
                count = total = 0.0
                for i in range(n_points):
                    count += along[i] > cut
                    total += along[i] if along[i] > cut else 0.0
                above, below = total / max(count, 1.0), -total / max(n_points - count, 1.0)
                cut, explained[start] = (above + below) / 2, -above * below
            cuts[start], gain = cut, max(gain, explained[start] - before)
            for i in range(n_points):
                along[i] = along[i] > cut
        if gain < _STALLED:
            break
