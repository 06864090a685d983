"""A row's distances from an estimate, and their law if the rows are normal.

The score distance lies along the components. If those leave directions out, the orthogonal
distance adds them all up. A tight cluster can be nearer to the components than many a clean row
is, and yet bend them, so a third distance may watch the directions in which the shards found one.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtr, fdtri

from quorumfit.contracts import Floats
from quorumfit.models.frame import Chunk
from quorumfit.models.scatter.estimate import Estimate
from quorumfit.models.scatter.problem import Problem
from quorumfit.numerics.axes import axes_of_matrix
from quorumfit.numerics.products import mixed_squares

SCORE, ORTHOGONAL = 0, 1


@dataclass(frozen=True)
class Metric:
    """Measures rows with two matrix products."""

    maps: Floats  # (n_images, 1 + n_columns)
    mix: Floats  # (n_distances, n_images): how the squared images add up
    is_partial: bool

    @classmethod
    def of(cls, maps: Floats, precisions: Floats, is_partial: bool) -> "Metric":
        """`maps` give the scores, then any clusters' images, then one that `distances` may need."""
        count, end = len(precisions), len(maps) - is_partial
        mix = np.zeros((1 + is_partial + (end > count), len(maps)))
        mix[SCORE, :count], mix[-1, count:end] = precisions, 1
        if is_partial:
            mix[ORTHOGONAL, :count], mix[ORTHOGONAL, -1] = -1, 1
        return cls(np.array(maps, order="C"), mix, is_partial)

    def distances(self, chunk: Chunk) -> Floats:
        """Return squared distances, with shape (n_distances, n_rows)."""
        rows, n_squared = np.arange(len(chunk.z)), len(self.maps) - self.is_partial
        distances = mixed_squares(chunk.z, rows, self.maps, self.mix, n_squared)
        if self.is_partial:
            # By Pythagoras. The last image has moved the length's origin to the centre.
            np.fmax(distances[ORTHOGONAL] + chunk.leverage, 0, out=distances[ORTHOGONAL])
        return distances

    def lengths(self, offset: Floats) -> Floats:
        """Return the squared distances of the point that lies so far from the centre."""
        squares = np.square(self.maps[:, 1:] @ offset)
        if self.is_partial:
            squares[-1] = offset @ offset
        return self.mix @ squares


@dataclass(frozen=True)
class NormalLaw:
    """Each squared distance of normal rows, as a chi-square with three matched moments."""

    means: Floats
    dofs: Floats  # of a chi-square that is as variable
    skew_dofs: Floats  # and of one that is as skewed (Pearson, 1959)
    leeway: Floats  # a squared distance that rounding or a dummy can explain
    n_parts: int  # of the distances, those that make up a row's whole offset

    @property
    def units(self) -> Floats:
        """A positive size for each distance, about its mean."""
        return self.means + self.leeway / 4

    @property
    def shares(self) -> Floats:
        """The weights with which the squared distances add up to one chi-square."""
        return self.dofs / self.units * (np.arange(len(self.dofs)) < self.n_parts)

    def cutoffs(self, n_rows: float, tails: Floats) -> Floats:
        """Return (n_distances, n_tails) quantiles, for a row that had no part in the estimate."""
        n_rows, count = min(max(n_rows, 2), 1e12), self.dofs[SCORE]
        spare = np.maximum(n_rows - count - np.arange(len(self.dofs)).clip(max=1), 2)
        unseen = ((n_rows - 1 / n_rows) / spare).clip(1)[:, None]
        spare[ORTHOGONAL:] *= self.dofs[ORTHOGONAL:]
        # The third moment shifts the law off zero, which misplaces its lower quantiles.
        shapes = np.where(tails <= 0.5, self.skew_dofs[:, None], self.dofs[:, None])
        ratios = fdtri(shapes, spare.clip(max=1e9)[:, None], 1 - tails)
        ratios = 1 + (ratios - 1) * np.sqrt(shapes / self.dofs[:, None])
        cutoffs = self.means[:, None] * unseen * ratios  # Hotelling's, for the score distance.
        # The components bend towards the rows that made them, and so away from any other row.
        cutoffs[ORTHOGONAL:] *= 1 + cutoffs[SCORE] / (2 * n_rows)
        return cutoffs + self.leeway[:, None]

    def consistency(self, cutoffs: Floats) -> Floats:
        """Return the factors that undo the truncation of normal rows at these cutoffs."""
        limits = (cutoffs / self.units).clip(1, 1e6) * self.dofs
        return chdtr(self.dofs, limits) / chdtr(self.dofs + 2, limits)


def metric_of(
    problem: Problem, estimate: Estimate, clusters: Floats | None = None
) -> tuple[Metric, NormalLaw]:
    """Pad an estimate, so that a dummy's rarer value is as ordinary as one deviation elsewhere.

    `clusters` are the offsets of those to watch, as columns.
    """
    count, floor = problem.settings.n_components, problem.floor(estimate)
    # Most rows on one point are an exact fit, unless every column has only a few values.
    ties = problem.ties * (estimate.variances.any() or problem.is_discrete)
    if problem.is_partial:
        estimate = estimate.settled(count, problem.seed)
    center, axes = estimate.center, estimate.axes[:, :count]
    if ties.any() and not problem.is_partial:
        root = estimate.root
        padded, axes = axes_of_matrix(root.T @ root + np.diag(ties), count)
        real, padded = _real(np.square(root @ axes).sum(axis=0), floor), _real(padded, floor)
    else:
        real = _real(estimate.eigenvalues[:count], floor)
        padded = real + ties @ axes**2
    precisions = 1 / (padded + problem.rounding @ axes**2 + floor)
    dof = max(float(real @ precisions), 1.0)
    laws = [(dof, dof, dof, 0.0)]
    if problem.is_partial:
        outside = np.maximum(1 - np.vecdot(axes, axes), 0)
        leeway = 4 * (ties * outside).max() + 16 * (problem.rounding @ outside + floor)
        laws.append((*_remainder(estimate, count, floor), leeway))
    watched = np.empty((len(center), 0))
    if clusters is not None and clusters.size:
        white = np.linalg.qr(whitened(problem, estimate, clusters))[0]
        watched = whitened(problem, estimate, white)
        laws.append((watched.shape[1], watched.shape[1], watched.shape[1], 0.0))
    directions = np.hstack([axes, watched])
    maps = np.column_stack([-center @ directions, directions.T])
    if problem.is_partial:
        maps = np.vstack([maps, np.append(center @ center, -2 * center)])
    means, dofs, skew_dofs, leeways = np.array(laws).T
    law = NormalLaw(means, dofs, skew_dofs, leeways, 1 + problem.is_partial)
    return Metric.of(maps, precisions, problem.is_partial), law


def whitened(problem: Problem, estimate: Estimate, columns: Floats) -> Floats:
    """Whiten what the components of a PCA leave of some offsets, or for a covariance all of them.

    Every direction off the axes is taken for as wide as the last of those.
    """
    axes, padding = estimate.axes, problem.ties + problem.rounding + problem.floor(estimate)
    padding = padding.max() if problem.is_partial else padding @ axes**2
    factors = (estimate.eigenvalues + padding) ** -0.5
    rest = factors[-1] * problem.is_partial
    factors[: problem.settings.n_components * problem.is_partial] = 0
    return (axes * (factors - rest)) @ (axes.T @ columns) + rest * columns


def _real(variances: Floats, floor: float) -> Floats:
    """Zero the variances that are mere rounding, lest they count as part of a dimension."""
    return variances * (variances > floor / 10)


def _remainder(estimate: Estimate, count: int, floor: float) -> tuple[float, float, float]:
    """Return the variance beyond `count` axes, and the chi-squares that match its moments."""
    spare, noise = estimate.eigenvalues[count:].tolist(), estimate.noise
    n_even = estimate.axes.shape[0] - estimate.axes.shape[1]
    if (total := sum(spare) + n_even * noise) <= floor / 10:
        return 0.0, 1.0, 1.0
    second, third = (
        sum((one / total) ** k for one in spare) + n_even * (noise / total) ** k for k in (2, 3)
    )
    return total, 1 / second, second**3 / third**2
