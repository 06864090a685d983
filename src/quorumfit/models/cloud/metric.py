"""Distances from a cloud: along its components, off them, and along suspect directions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.models.frame import Chunk

#: The rows of what `Ruler.distances` returns.
SCORE, ORTHOGONAL, SUSPECT = range(3)


@dataclass(frozen=True)
class Ruler:
    """Measures rows with two matrix products. Leading dimensions stack several rulers."""

    projection: Floats  # (..., n_images, 1 + n_columns)
    mix: Floats  # (..., 3, n_images), how the squared images add up to the three distances
    partial: bool  # the components leave some directions out

    @classmethod
    def stack(cls, rulers: Sequence["Ruler"]) -> "Ruler":
        projections, mixes = [r.projection for r in rulers], [r.mix for r in rulers]
        return cls(np.array(projections), np.array(mixes), rulers[0].partial)

    def distances(self, chunk: Chunk) -> Floats:
        """Return three squared distances a row, with shape (..., 3, n_rows)."""
        images = self.projection @ chunk.z.T
        if not self.partial:
            return self.mix @ np.square(images, out=images)
        # By Pythagoras; the last image turns the length from the origin into that from the centre.
        lengths = images[..., -1, :] + chunk.leverage
        images[..., -1, :] = 0
        distances = self.mix @ np.square(images, out=images)
        orthogonal = distances[..., ORTHOGONAL, :]
        np.fmax(orthogonal + lengths, 0, out=orthogonal)
        return distances


@dataclass(frozen=True)
class Metric:
    """A cloud's components and its even remainder, padded so that no direction has zero width."""

    center: Floats
    axes: Floats  # (n_columns, n_components)
    variances: Floats
    noise: float  # the variance in each other direction
    dof: float  # the mean squared score distance: fewer than the components if some are flat
    residual: float = 0.0  # the mean squared orthogonal distance
    residual_dof: float = 1.0  # the degrees of freedom of a chi-square as variable as that one
    skew_dof: float = 1.0  # and of one as skewed
    leeway: float = 0.0  # a squared orthogonal distance that rounding or a dummy can explain

    @classmethod
    def ball(cls, n_columns: int, n_components: int, variance: float) -> "Metric":
        """Return the metric of equal, independent columns around the frame's centre."""
        n_left = n_columns - n_components
        axes, variances = np.eye(n_columns, n_components), np.full(n_components, variance)
        dofs = (max(n_left, 1),) * 2
        return cls(
            np.zeros(n_columns), axes, variances, variance, n_components, n_left * variance, *dofs
        )

    @property
    def n_left(self) -> int:
        return self.axes.shape[0] - self.axes.shape[1]

    def stretched(self, factor: float) -> "Metric":
        """Multiply every variance."""
        return replace(
            self,
            variances=self.variances * factor,
            noise=self.noise * factor,
            residual=self.residual * factor,
            leeway=self.leeway * factor,
        )

    def ruler(self, suspects: Floats | None = None) -> Ruler:
        """`suspects` are further directions, as columns, whose images are squared and summed."""
        n_axes = len(self.variances)
        directions = self.axes if suspects is None else np.hstack([self.axes, suspects])
        projection = np.empty((directions.shape[1] + bool(self.n_left), 1 + len(self.center)))
        projection[: directions.shape[1], 0] = -self.center @ directions
        projection[: directions.shape[1], 1:] = directions.T
        mix = np.zeros((3, len(projection)))
        mix[SCORE, :n_axes] = 1 / self.variances
        if self.n_left:
            projection[-1, 0], projection[-1, 1:] = self.center @ self.center, -2 * self.center
            mix[ORTHOGONAL, :n_axes] = -1
            mix[SUSPECT, n_axes:-1] = 1
        return Ruler(projection, mix, bool(self.n_left))

    def distance(self, point: Floats) -> float:
        """Return a point's squared distance from the centre, in deviations."""
        offset = point - self.center
        along = offset @ self.axes
        off = (offset @ offset - along @ along) / self.noise if self.n_left else 0.0
        return float(along @ (along / self.variances) + off)

    def blame(self, offsets: Floats) -> Floats:
        """Return how much of each row's squared distance a change in one column could remove."""
        evenly = 1 / self.noise if self.n_left else 0.0
        sharpness = 1 / self.variances - evenly
        slopes = (offsets @ self.axes * sharpness) @ self.axes.T + evenly * offsets
        curvatures = np.maximum(self.axes**2 @ sharpness + evenly, 1 / self.variances.max())
        return np.square(slopes / np.sqrt(curvatures))


def reaches_between(metrics: Sequence[Metric]) -> Floats:
    """Return the mean squared distance of rows spread as each says (row), in each (column)."""
    centers, axes = np.array([m.center for m in metrics]), np.array([m.axes for m in metrics])
    noises = np.array([metric.noise * bool(metric.n_left) for metric in metrics])[:, None]
    excess = np.array([metric.variances for metric in metrics]) - noises
    totals = excess.sum(axis=1) + noises[:, 0] * centers.shape[1]
    reaches = np.empty((len(metrics), len(metrics)))
    for column, judge in enumerate(metrics):
        offsets = centers - judge.center
        along = (np.square(judge.axes.T @ axes) @ excess[:, :, None])[:, :, 0]
        along = np.abs(along + noises) + np.square(offsets @ judge.axes)
        reaches[:, column] = along @ (1 / judge.variances)
        if judge.n_left:
            off = totals + np.square(offsets).sum(axis=1) - along.sum(axis=1)
            reaches[:, column] += np.maximum(off, 0) / judge.noise
    return reaches


def ranking(sizes: Floats) -> Ints:
    """Return the positions of sizes from small to large. Rounding does not break a tie."""
    return np.argsort(np.round(np.log(np.maximum(sizes, 1e-24)), 7), kind="stable")


def champion(reaches: Floats) -> int:
    """Return the fit that wins its duels, given each one's (row) reach in each metric (column).

    All fits are first stretched to hold the majority of the rows. Of two, the winner is the one
    that looks smaller to the other. The determinant would reward a fit for swallowing a tight
    cluster, which shrinks it a little in many directions; this charges it in full for the one
    direction in which it grew.
    """
    logs = np.log(np.clip(reaches, 1e-300, 1e300))
    return int(np.round(logs - logs.T, 9).max(axis=1).argmin())
