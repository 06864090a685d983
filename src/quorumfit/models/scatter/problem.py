"""What the coordinator and the shards agree on before they estimate a scatter."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Flags, Floats, Layout
from quorumfit.models.frame import Frame
from quorumfit.models.gaps import GappedFrame, GappedSurvey
from quorumfit.models.sampling import credited
from quorumfit.models.scatter.estimate import WIDE, Estimate
from quorumfit.models.survey import Sketch
from quorumfit.numerics.quantiles import middle, weighted_median
from quorumfit.numerics.standardize import LARGEST

#: A variance below this share of the largest is lost in the rounding of sums and eigenvalues.
FLAT = 1e-12
#: Axes beyond the components speed up subspace iteration, and give the remainder's shape.
_SPARE_AXES = 10
# These keep every square and ratio of squares finite.
_THINNEST, _FARTHEST, _WIDEST = 1e-60, 1e40, 1e300
#: A column in which this share of the rows tie can hold half of a sample on one hyperplane,
#: and so can one with so few values.
_COARSE, _FEW_VALUES = 0.3, 12
#: One normal cell in 16,000 lies this many deviations out, and one in four this many.
FAR, _NORMAL_QUARTILE = 4.0, 1.15
#: The samples hold about this many rows in all, and no shard's more rows or cells than these.
_SAMPLED_ROWS, _MOST_ROWS, _MOST_CELLS = 6_000, 4_000, 4_000_000


@dataclass(frozen=True)
class Settings:
    """What the user chose."""

    n_components: int
    own_scales: bool  # each column is divided by its own scale, not all by one
    max_outliers: float
    always_trim: bool = False
    fusion: str = "median"
    refine: bool = True

    def sample_size(self, layout: Layout, n_shards: int) -> int:
        """Return enough rows for the dimensions in which a shard makes its own fit."""
        n_dimensions = min(layout.n_numbers, 2 * self.n_components + 10)
        wanted = max(min(_SAMPLED_ROWS // n_shards, _MOST_ROWS), 15 * n_dimensions)
        return max(min(wanted, _MOST_CELLS // layout.n_numbers), 4 * n_dimensions, 200)


@dataclass(frozen=True)
class Problem:
    """The settings, the frame, and the least variance of each column."""

    settings: Settings
    frame: GappedFrame
    ties: Floats  # in a column of ties, the squared distance of an ordinary other value; else 0
    rounding: Floats  # the variance that the rounding of the stored cells can add
    seed: int
    is_wide: bool = False  # no matrix with a row and a column for each column is formed
    row_weight: float = 1.0
    continuous: Any = False  # the columns in which most shards have no ties
    far_cells: Any = np.inf  # for each column, the least distance at which a cell can be wrong
    is_discrete: bool = False  # no column has more than a few values, and some have two

    @classmethod
    def agree(
        cls, settings: Settings, survey: GappedSurvey, sketches: Answers[Sketch]
    ) -> "Problem":
        frame, sampler = survey.agree(sketches), survey.sampler
        quantiles = np.concatenate([one.quantiles for one in sketches.values])
        coarse, scale = _coarse_columns(quantiles, frame)
        scale = np.minimum(scale, _WIDEST)
        blurs = _blurs(quantiles)
        ties = np.where(coarse, 1.0, np.square(np.minimum(blurs, scale) / scale))
        with np.errstate(over="ignore"):
            # A tight minority shrinks the median distance, but not this one.
            offsets = np.sort(np.abs(quantiles - frame.center), axis=0)[3 * len(quantiles) // 4]
            deviations = np.maximum(offsets / _NORMAL_QUARTILE, scale)
        if not settings.own_scales:
            common = float(middle(np.sort(scale if frame.tied.all() else scale[~frame.tied])))
            common = max(common, scale.max() * FLAT)  # No column's ordinary cells are clipped.
            ties *= (np.minimum(scale, common) / common) ** 2
            scale = np.full_like(scale, common)
        with np.errstate(over="ignore"):
            sizes, deviations = np.abs(frame.center) * ~frame.tied / scale, deviations / scale
        narrow = max(min(WIDE, sketches.n_rows.sum()), 4 * (settings.n_components + _SPARE_AXES))
        row_weights = np.array([one.row_weight for one in sketches.values])
        return cls(
            settings=settings,
            frame=GappedFrame.of(replace(frame, scale=scale)),
            ties=ties,
            rounding=(sampler.layout.precision * (np.minimum(sizes, _FARTHEST) + 4)) ** 2,
            seed=sampler.seed,
            is_wide=len(scale) > narrow,
            row_weight=float(weighted_median(row_weights, credited(sketches))),
            continuous=ties.any() and _continuous_columns(sketches.values),
            is_discrete=bool(blurs.all() and np.isfinite(blurs).any()),
            far_cells=FAR * deviations.clip(1 / _FARTHEST, _FARTHEST),
        )

    @property
    def n_columns(self) -> int:
        return len(self.ties)

    @property
    def n_axes(self) -> int:
        return min(self.settings.n_components + _SPARE_AXES, self.n_columns)

    @property
    def is_partial(self) -> bool:
        """Whether the components leave some directions out."""
        return self.settings.n_components < self.n_columns

    def floor(self, estimate: Estimate) -> float:
        """Return the variance below which a direction of this estimate is flat."""
        return FLAT * float(estimate.eigenvalues[0] + estimate.center @ estimate.center) + _THINNEST

    def without_lone_values(self, estimate: Estimate, n_rows: float) -> "Problem":
        """Stop sparing the columns in which at most one row differs from all the others."""
        lone = self.frame.tied & (estimate.variances * n_rows < 1.5 * self.ties)
        return replace(self, ties=self.ties * ~lone) if lone.any() else self


def _continuous_columns(sketches: list[Sketch]) -> Flags:
    """Flag the columns whose ties, if any, come from a few stuck shards."""
    own = [(one.quantiles[1:] > one.quantiles[:-1]).all(axis=0) for one in sketches]
    return 2 * np.sum(own, axis=0) > len(own)


def _blurs(quantiles: Floats) -> Floats:
    """Return the deviation that rounding to its step gives a column of few values, and else 0."""
    with np.errstate(over="ignore"):
        steps = np.sort(np.diff(np.sort(quantiles, axis=0), axis=0, prepend=-np.inf), axis=0)
    n_values = np.count_nonzero(steps, axis=0)
    typical = steps[len(steps) - 1 - n_values // 2, np.arange(len(n_values))]
    return np.where(n_values <= min(_FEW_VALUES, len(steps) // 4), typical / 12**0.5, 0)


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
