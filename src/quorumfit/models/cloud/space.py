"""What the coordinator and the shards agree on before they fit a cloud."""

import math
from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.cloud.metric import Metric
from quorumfit.models.cloud.shapes import Cloud
from quorumfit.models.frame import Frame
from quorumfit.numerics.axes import axes_of_matrix
from quorumfit.numerics.quantiles import middle
from quorumfit.numerics.standardize import LARGEST

#: Axes beyond the components speed up subspace iteration, and give the remainder's shape.
_SPARE_AXES = 10
#: With more columns than this, products with a few vectors cost less than a Gram matrix.
_WIDE = 400
#: A variance below this share of the largest is lost in the rounding of sums and eigenvalues.
FLAT = 1e-12
# These keep every square and ratio of squares finite.
_THINNEST, _FARTHEST, _WIDEST = 1e-60, 1e40, 1e300
#: A column in which this share of the rows tie can hold half of a sample on one hyperplane.
_COARSE = 0.3


@dataclass(frozen=True)
class Space:
    """The frame, the number of components, and the least width of each column."""

    frame: Frame
    own_scales: bool
    n_components: int
    wide: bool  # no matrix with a row and a column for each column is ever formed
    steps: Floats  # in a column of ties, the squared distance of an ordinary other value; else 0
    rounding: Floats  # the variance that the rounding of the stored cells can add
    max_outliers: float
    seed: int

    @classmethod
    def agree(
        cls,
        frame: Frame,
        quantiles: Floats,
        *,
        n_components: int,
        n_rows: float,
        own_scales: bool,
        precision: float,
        max_outliers: float,
        seed: int,
    ) -> "Space":
        """Build on the survey's frame and on its pooled quantiles, of shape (count, n_columns)."""
        coarse, scale = _coarse_columns(quantiles, frame)
        scale = np.minimum(scale, _WIDEST)
        steps = coarse.astype(np.float64)
        if not own_scales:
            common = float(middle(np.sort(scale if frame.tied.all() else scale[~frame.tied])))
            common = max(common, scale.max() * FLAT)  # No column's ordinary cells are clipped.
            steps *= (np.minimum(scale, common) / common) ** 2
            scale = np.full_like(scale, common)
        with np.errstate(over="ignore"):
            sizes = np.abs(frame.center) * ~frame.tied / scale
        rounding = (precision * (np.minimum(sizes, _FARTHEST) + 4)) ** 2
        n_columns = len(scale)
        wide = n_columns > max(min(_WIDE, n_rows), 4 * (n_components + _SPARE_AXES))
        frame = replace(frame, scale=scale)
        return cls(frame, own_scales, n_components, wide, steps, rounding, max_outliers, seed)

    @property
    def n_columns(self) -> int:
        return len(self.steps)

    @property
    def n_axes(self) -> int:
        return min(self.n_components + _SPARE_AXES, self.n_columns)

    @property
    def partial(self) -> bool:
        return self.n_components < self.n_columns

    def floor(self, cloud: Cloud) -> float:
        """Return the variance below which a direction of this cloud is flat."""
        return FLAT * float(cloud.variances[0] + cloud.center @ cloud.center) + _THINNEST

    def metric(self, cloud: Cloud) -> Metric:
        """Pad a cloud, so that a dummy's rarer value is as ordinary as one deviation elsewhere."""
        cloud = cloud.settled(self.n_components, self.seed) if self.partial else cloud
        # Most rows on one point are an exact fit.
        steps = self.steps if np.count_nonzero(cloud.spreads) else np.zeros(self.n_columns)
        count, floor = self.n_components, self.floor(cloud)
        axes, variances = cloud.axes[:, :count], cloud.variances[:count]
        if not self.partial and np.count_nonzero(steps):
            scatter = cloud.scatter()
            padded, axes = axes_of_matrix(scatter + np.diag(steps), count)
            variances = _real(np.vecdot(axes.T, axes.T @ scatter), floor)
            padded = _real(padded, floor) + self.rounding @ axes**2 + floor
        else:
            variances = _real(variances, floor)
            padded = variances + (steps + self.rounding) @ axes**2 + floor
        dof = float(variances @ (1 / padded))
        if not self.partial:
            return Metric(cloud.center, axes, padded, floor, dof)
        outside = np.maximum(1 - np.vecdot(axes, axes), 0)
        residual, residual_dof, skew_dof = _remainder(cloud, count, floor)
        blur = float(self.rounding @ outside) + floor
        leeway = 4 * float((steps * outside).max()) + 16 * blur
        noise = (residual + float(steps @ outside) + blur) / (self.n_columns - count)
        return Metric(
            cloud.center, axes, padded, noise, dof, residual, residual_dof, skew_dof, leeway
        )

    def without_lone_values(self, cloud: Cloud, n_rows: float) -> "Space":
        """Stop sparing the columns in which at most one row differs from all the others."""
        lone = self.frame.tied & (cloud.spreads * n_rows < 1.5 * self.steps)
        return replace(self, steps=self.steps * ~lone) if np.count_nonzero(lone) else self


def _coarse_columns(quantiles: Floats, frame: Frame) -> tuple[Flags, Floats]:
    """Find the columns of many ties or of two values, and measure them by their other values."""
    with np.errstate(over="ignore"):
        gaps = np.sort(np.abs(quantiles - frame.center), axis=0)
    count, run = len(gaps), max(math.ceil(_COARSE * len(gaps)), 3)
    has_run = np.count_nonzero(gaps[run - 1 :] * (1 - 3e-9) <= gaps[: 1 - run])
    if not (has_run or np.count_nonzero(frame.tied)):
        return frame.tied, frame.scale
    # Values whose squares overflow are faults, not the other level of a dummy.
    size = np.maximum(np.abs(frame.center), 1)
    scale = np.where(frame.tied & (frame.scale / LARGEST > size), size, frame.scale)
    gaps, n_ties = np.minimum(gaps, np.finfo(np.float64).max), (gaps == 0).sum(axis=0)
    typical = gaps[np.minimum((count + n_ties - 1) // 2, count - 1), np.arange(gaps.shape[1])]
    # An evenly split dummy has its median between its values.
    alike = (np.abs(gaps - typical) <= 1e-9 * typical).sum(axis=0) > max(2 * _COARSE * count, 4)
    many = (n_ties >= run) & (typical / LARGEST < scale)
    scale = np.where(many & ~frame.tied, np.maximum(typical, scale), scale)
    return frame.tied | many | alike, scale


def _real(variances: Floats, floor: float) -> Floats:
    """Zero the variances that are mere rounding, lest they count as part of a dimension."""
    return variances * (variances > floor / 10)


def _remainder(cloud: Cloud, count: int, floor: float) -> tuple[float, float, float]:
    """Return the variance beyond `count` axes, and the chi-squares that match its moments."""
    total, n_even = cloud.remainder(count), cloud.axes.shape[0] - cloud.axes.shape[1]
    if total <= floor / 10:
        return 0.0, 1.0, 1.0
    shares, even = (cloud.variances[count:] / total).tolist(), cloud.noise / total
    second, third = (sum(share**k for share in shares) + n_even * even**k for k in (2, 3))
    return total, 1 / second, second**3 / third**2
