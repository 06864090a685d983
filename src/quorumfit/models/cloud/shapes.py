"""An estimate of where the rows lie and how they spread, and ways to combine several."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.axes import axes_of_matrix, axes_of_rows, completed
from quorumfit.numerics.fusion import fuse_arrays, fuse_subspaces
from quorumfit.numerics.standardize import LARGEST

#: The variance of a flat axis, as a share of its columns' variances and of the first axis's.
_CANCELLED, _NOTHING = 1e-13, 1e-24


@dataclass(frozen=True)
class Cloud:
    """A centre and the leading part of a covariance matrix, in the frame's units."""

    center: Floats
    axes: Floats  # (n_columns, n_axes), orthonormal
    variances: Floats  # along the axes, descending
    spreads: Floats  # each column's variance

    @classmethod
    def of_rows(cls, rows: Floats, stretch: float, n_axes: int, seed: int) -> "Cloud":
        """Return the plain mean and principal axes, with the covariance times `stretch`."""
        center = np.add.reduce(rows) / len(rows)
        offsets = rows - center
        offsets *= (stretch / max(len(rows) - 1, 1)) ** 0.5
        variances, axes = axes_of_rows(offsets, n_axes, seed)
        return cls(center, axes, variances, np.einsum("ij,ij->j", offsets, offsets))

    @property
    def noise(self) -> float:
        """The mean variance in the directions that the axes leave out."""
        n_columns, n_axes = self.axes.shape
        if n_axes == n_columns:
            return 0.0
        left = max(float(self.spreads.sum() - self.variances.sum()), 0.0)
        return left / (n_columns - n_axes)

    def remainder(self, count: int) -> float:
        """Return the variance that lies off the first `count` axes."""
        n_columns, n_axes = self.axes.shape
        return float(self.variances[count:].sum()) + self.noise * (n_columns - n_axes)

    @property
    def root(self) -> Floats:
        """The matrix whose square, rootᵀ root, is the covariance less its even noise."""
        return (self.axes * np.sqrt(np.maximum(self.variances - self.noise, 0))).T

    @property
    def outline(self) -> Floats:
        """Each column's mean and deviation: enough to tell which clouds are alike."""
        return np.append(self.center, np.sqrt(self.spreads))

    @property
    def rank(self) -> int:
        """The number of axes up to the last in which the rows vary. Rounding chose the others."""
        least = _CANCELLED * (self.spreads @ self.axes**2) + _NOTHING * self.variances[0]
        return int(np.flatnonzero(self.variances > least).max(initial=-1)) + 1

    def settled(self, n_components: int, seed: int) -> "Cloud":
        """Let the seed choose the components in which no row varies."""
        if self.variances[n_components - 1] > 2 * _CANCELLED * self.spreads.sum():
            return self
        rank, count = self.rank, len(self.variances)
        if rank >= n_components:
            return self
        if (self.spreads @ self.axes[:, rank:] ** 2).max() <= _NOTHING * self.variances[0]:
            return self  # They are the axes of constant columns, and exact.
        axes = completed(self.axes[:, :rank], count, seed)
        return Cloud(self.center, axes, self.variances * (np.arange(count) < rank), self.spreads)

    def times(self, factor: float) -> "Cloud":
        """Multiply the covariance."""
        return Cloud(self.center, self.axes, self.variances * factor, self.spreads * factor)

    def product(self, directions: Floats) -> Floats:
        """Return the covariance matrix times these columns."""
        noise = self.noise
        along = (self.axes * np.maximum(self.variances - noise, 0)) @ (self.axes.T @ directions)
        return along + noise * directions if noise else along

    def scatter(self) -> Floats:
        """Return the covariance matrix of a cloud that has all its axes."""
        root = self.root
        return root.T @ root

    def screen(self, n_columns: int, n_axes: int) -> None:
        """Refuse what is not the decomposition of any covariance matrix."""
        require_finite(self.center, (n_columns,), "centre")
        require_finite(self.axes, (n_columns, n_axes), "basis")
        require_finite(self.variances, (n_axes,), "spectrum")
        require_finite(self.spreads, (n_columns,), "spread")
        require(min(self.variances.min(), self.spreads.min()) >= 0, "it has a negative variance")
        size = max(np.abs(self.center).max(), np.sqrt(self.spreads.max()))
        require(size <= 4 * LARGEST, "its estimate is larger than any row can be")
        require(np.abs(self.axes).max() < 2, "its axes are not orthonormal")
        skew = np.abs(self.axes.T @ self.axes - np.eye(n_axes)).max()
        require(skew < 1e-6, "its axes are not orthonormal")
        total = self.spreads.sum() * (1 + 1e-6) + 1e-12 * (self.center @ self.center) + 1e-300
        require(self.variances.sum() <= total, "its variances do not add up")


def pool(clouds: Sequence[Cloud], weights: Floats, seed: int) -> Cloud:
    """Return the cloud of all their rows together, the spread between their centres included."""
    if len(clouds) == 1:
        return clouds[0]
    shares = weights / weights.sum()
    centers = np.array([cloud.center for cloud in clouds])
    center = shares @ centers
    noises = np.array([cloud.noise for cloud in clouds])
    roots = [cloud.root * np.sqrt(share) for cloud, share in zip(clouds, shares, strict=True)]
    between = (centers - center) * np.sqrt(shares)[:, None]
    variances, axes = axes_of_rows(np.vstack([*roots, between]), len(roots[0]), seed)
    spreads = shares @ np.array([cloud.spreads for cloud in clouds]) + (between**2).sum(axis=0)
    return Cloud(center, axes, variances + shares @ noises, spreads)


def fuse(clouds: Sequence[Cloud], n_components: int, fusion: str) -> Cloud:
    """Return the geometric median or the mean of the clouds, part by part: Algorithm 1."""
    if len(clouds) == 1:
        return clouds[0]
    center, _ = fuse_arrays([cloud.center for cloud in clouds], fusion)
    if n_components == len(center):
        # In the typical shard's units, since outliers may have widened the frame's.
        units = np.sqrt(np.median([cloud.spreads for cloud in clouds], axis=0))
        units = np.outer(*[np.where(units > 1e-6, np.minimum(units, 1), 1)] * 2)
        scatter = units * fuse_arrays([cloud.scatter() / units for cloud in clouds], fusion)[0]
        variances, axes = axes_of_matrix(scatter, n_components)
        return Cloud(center, axes, variances, np.maximum(scatter.diagonal(), 0))
    # A shard with few rows has no opinion on the components that they do not span.
    bases = [
        cloud.axes[:, :n_components] * (np.arange(n_components) < cloud.rank) for cloud in clouds
    ]
    basis = fuse_subspaces(np.array([basis.T for basis in bases]), fusion)[0].T
    # A projector has no preferred axes: take those of the shards' covariances within it.
    within, _ = fuse_arrays([basis.T @ cloud.product(basis) for cloud in clouds], fusion)
    variances, turn = axes_of_matrix(within, n_components)
    spreads, _ = fuse_arrays([cloud.spreads for cloud in clouds], fusion)
    return Cloud(center, basis @ turn, variances, np.maximum(spreads, 0))


def evenly(weights: Floats, count: int) -> Ints:
    """Return the positions at the middles of `count` equal shares of the weight."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends, (np.arange(count) + 0.5 + 1e-6) * (ends[-1] / count))
