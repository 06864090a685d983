"""An estimate of location and scatter, and ways to combine several."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.axes import axes_of_matrix, axes_of_rows, completed
from quorumfit.numerics.cell_residuals import cell_residuals
from quorumfit.numerics.fusion import fuse_arrays, fuse_subspaces
from quorumfit.numerics.incomplete import fill_by_factors, fill_rows
from quorumfit.numerics.standardize import LARGEST

#: With more columns than this, products with a few vectors cost less than a square matrix.
WIDE = 400
#: The variance of a flat axis, as a share of its columns' variances and of the first axis's.
_CANCELLED, _NOTHING = 1e-13, 1e-24
#: The others leave at least this share of a column's variance, so fills keep half their digits.
_UNEXPLAINED = 1e-8


@dataclass(frozen=True)
class Estimate:
    """A centre and the leading part of a covariance matrix, in the frame's units."""

    center: Floats
    axes: Floats  # (n_columns, n_axes), orthonormal
    eigenvalues: Floats  # descending
    variances: Floats  # of the columns

    @classmethod
    def of_rows(cls, rows: Floats, n_axes: int, seed: int) -> "Estimate":
        """Return the plain mean and principal axes."""
        center = np.add.reduce(rows) / len(rows)
        offsets = rows - center
        offsets *= max(len(rows) - 1, 1) ** -0.5
        eigenvalues, axes = axes_of_rows(offsets, n_axes, seed)
        return cls(center, axes, eigenvalues, np.einsum("ij,ij->j", offsets, offsets))

    @property
    def noise(self) -> float:
        """The mean variance in the directions that the axes leave out."""
        n_left = self.axes.shape[0] - self.axes.shape[1]
        return n_left and max(float(self.variances.sum() - self.eigenvalues.sum()), 0.0) / n_left

    @property
    def root(self) -> Floats:
        """The matrix whose square, rootᵀ root, is the covariance less its even noise."""
        return (self.axes * np.sqrt(np.maximum(self.eigenvalues - self.noise, 0))).T

    @property
    def rank(self) -> int:
        """The number of axes up to the last in which the rows vary. Rounding chose the others."""
        least = _CANCELLED * (self.variances @ self.axes**2) + _NOTHING * self.eigenvalues[0]
        return int(np.flatnonzero(self.eigenvalues > least).max(initial=-1)) + 1

    def settled(self, n_components: int, seed: int) -> "Estimate":
        """Let the seed choose the components in which no row varies."""
        if self.eigenvalues[n_components - 1] > 2 * _CANCELLED * self.variances.sum():
            return self
        rank, count = self.rank, len(self.eigenvalues)
        if rank >= n_components:
            return self
        if (self.variances @ self.axes[:, rank:] ** 2).max() <= _NOTHING * self.eigenvalues[0]:
            return self  # They are the axes of constant columns, and exact.
        axes = completed(self.axes[:, :rank], count, seed)
        eigenvalues = self.eigenvalues * (np.arange(count) < rank)
        return Estimate(self.center, axes, eigenvalues, self.variances)

    def times(self, factor: float) -> "Estimate":
        """Multiply the covariance."""
        return Estimate(self.center, self.axes, self.eigenvalues * factor, self.variances * factor)

    def product(self, directions: Floats) -> Floats:
        """Return the covariance matrix times these columns."""
        root = self.root
        return root.T @ (root @ directions) + self.noise * directions

    def fill(self, rows: Floats, gaps: Flags, weights: Floats) -> Floats:
        """Give each gap its mean given the rest of its row, which is the E step of EM.

        Return the weighted sum of the gaps' conditional covariances; for wide rows, of variances.
        """
        if len(self.center) > max(WIDE, 4 * len(self.eigenvalues)):
            fill_by_factors(rows, gaps, self.center, self.root.T, self._uniquenesses)
            return weights @ gaps * self._uniquenesses * (self.variances > 0)
        correction = np.zeros((len(self.center),) * 2)
        fill_rows(rows, gaps, self.center.copy(), self._precision, weights, correction)
        return (correction + correction.T) / 2

    def misfits(self, rows: Floats, gaps: Flags, trim: float) -> Flags:
        """Add to the gaps the cells that miss their prediction from the rest of their row."""
        aside, trims = np.empty_like(gaps), np.full(len(self.center), trim)
        law = self.center.copy(), self._precision, trims, trim * np.sqrt(self.variances)
        cell_residuals(rows, gaps, *law, aside, np.empty_like(rows))
        return aside

    @cached_property
    def _uniquenesses(self) -> Floats:
        """Each column's variance beyond what the axes explain, as in factor analysis."""
        explained = np.square(self.root).sum(axis=0)
        least = _UNEXPLAINED * np.maximum(explained, self.variances)
        return np.where(self.variances > 1e-200, np.maximum(self.variances - explained, least), 1)

    @cached_property
    def _precision(self) -> Floats:
        """The inverse of the covariance, with zeros for the constant columns."""
        root, are_varying = self.root, self.variances > 1e-200
        covariance = root.T @ root + np.diag(self._uniquenesses)
        units = np.outer(*[covariance.diagonal() ** -0.5] * 2)
        inverse = np.linalg.inv(covariance * units)
        return (inverse + inverse.T) / 2 * units * np.outer(are_varying, are_varying)

    def screen(self, n_columns: int, n_axes: int) -> None:
        """Refuse what is not the decomposition of any covariance matrix."""
        require_finite(self.center, (n_columns,), "centre")
        require_finite(self.axes, (n_columns, n_axes), "basis")
        require_finite(self.eigenvalues, (n_axes,), "spectrum")
        require_finite(self.variances, (n_columns,), "spread")
        require(min(self.eigenvalues.min(), self.variances.min()) >= 0, "a variance is negative")
        size = max(np.abs(self.center).max(), np.sqrt(self.variances.max()))
        require(size <= 4 * LARGEST, "its estimate is larger than any row can be")
        require(np.abs(self.axes).max() < 2, "its axes are not orthonormal")
        skew = np.abs(self.axes.T @ self.axes - np.eye(n_axes)).max()
        require(skew < 1e-6, "its axes are not orthonormal")
        total = self.variances.sum() * (1 + 1e-6) + 1e-12 * (self.center @ self.center) + 1e-300
        require(self.eigenvalues.sum() <= total, "its variances do not add up")


def pool(estimates: Sequence[Estimate], weights: Floats, seed: int) -> Estimate:
    """Return the estimate from all their rows, the spread between their centres included."""
    if len(estimates) == 1:
        return estimates[0]
    shares = weights / weights.sum()
    centers = np.array([one.center for one in estimates])
    center = shares @ centers
    roots = [one.root * share**0.5 for one, share in zip(estimates, shares, strict=True)]
    between = (centers - center) * np.sqrt(shares)[:, None]
    eigenvalues, axes = axes_of_rows(np.vstack([*roots, between]), len(roots[0]), seed)
    variances = shares @ [one.variances for one in estimates] + (between**2).sum(axis=0)
    noise = shares @ [one.noise for one in estimates]
    return Estimate(center, axes, eigenvalues + noise, variances)


def fuse(estimates: Sequence[Estimate], n_components: int, fusion: str) -> Estimate:
    """Return the geometric median or the mean, part by part: the paper's Algorithm 1."""
    if len(estimates) == 1:
        return estimates[0]
    center, _ = fuse_arrays([one.center for one in estimates], fusion)
    if n_components == len(center):
        # In the typical shard's units, since outliers may have widened the frame's.
        units = np.sqrt(np.median([one.variances for one in estimates], axis=0))
        units = np.outer(*[np.where(units > 1e-6, np.minimum(units, 1), 1)] * 2)
        scatter = units * fuse_arrays([e.root.T @ e.root / units for e in estimates], fusion)[0]
        eigenvalues, axes = axes_of_matrix(scatter, n_components)
        return Estimate(center, axes, eigenvalues, np.maximum(scatter.diagonal(), 0))
    # A shard with few rows has no opinion on the components that they do not span.
    bases = [(e.axes[:, :n_components] * (np.arange(n_components) < e.rank)).T for e in estimates]
    basis = fuse_subspaces(np.array(bases), fusion)[0].T
    # A projector has no preferred axes: take those of the shards' covariances within it.
    within, _ = fuse_arrays([basis.T @ one.product(basis) for one in estimates], fusion)
    eigenvalues, turn = axes_of_matrix(within, n_components)
    variances, _ = fuse_arrays([one.variances for one in estimates], fusion)
    return Estimate(center, basis @ turn, eigenvalues, np.maximum(variances, 0))
