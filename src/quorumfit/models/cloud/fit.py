"""A finished PCA or covariance fit, and what it says about rows."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Floats, Ints
from quorumfit.models.cloud.gate import FLAG, Calibration, Gate
from quorumfit.models.cloud.metric import ORTHOGONAL, SCORE
from quorumfit.models.cloud.shapes import Cloud
from quorumfit.models.cloud.space import Space
from quorumfit.models.frame import Chunk, Frame


@dataclass(frozen=True)
class CloudFit:
    """The estimate and its cutoffs, in the units of `frame`. It holds no training row."""

    space: Space
    cloud: Cloud  # with a few axes beyond the components, for pooling with later batches
    calibration: Calibration
    gate: Gate
    weight: float  # of the rows that were kept
    shard_positions: Ints  # the shards that kept enough rows to hide each one
    shard_centers: Floats  # (len(shard_positions), n_columns), in the user's units

    @classmethod
    def of(
        cls,
        space: Space,
        cloud: Cloud,
        calibration: Calibration,
        gate: Gate,
        weight: float,
        centers: Mapping[int, Floats],
    ) -> "CloudFit":
        """Make each axis's largest loading positive. `centers` are the shards' own, by position."""
        cloud = cloud.settled(space.n_components, space.seed)
        axes = cloud.axes
        largest = np.rint(np.abs(axes) * 1e9).argmax(axis=0)
        axes = axes * np.sign(axes[largest, np.arange(len(largest))])
        offsets = np.array(list(centers.values())).reshape(-1, space.n_columns)
        positions, own = np.array(list(centers), np.int64), _in_user_units(offsets, space.frame)
        cloud = Cloud(cloud.center, axes, cloud.variances, cloud.spreads)
        return cls(space, cloud, calibration, gate, weight, positions, own)

    @property
    def frame(self) -> Frame:
        return self.space.frame

    @property
    def components(self) -> Cloud:
        """The cloud without its spare axes."""
        cloud, count = self.cloud, self.space.n_components
        return Cloud(cloud.center, cloud.axes[:, :count], cloud.variances[:count], cloud.spreads)

    @property
    def location(self) -> Floats:
        return _in_user_units(self.cloud.center, self.frame)

    @property
    def score_cutoff(self) -> float:
        return self.gate.limits.item(FLAG, SCORE) ** 0.5

    @property
    def orthogonal_cutoff(self) -> float:
        return self.gate.limits.item(FLAG, ORTHOGONAL) ** 0.5

    def scores(self, block: Block, cutoff: float = 1.0) -> Floats:
        """Return each row's largest distance, in units in which its limit is `cutoff`."""
        return self._each_row(block, self.gate.scores) * cutoff

    def flags(self, block: Block) -> Flags:
        return self.scores(block) > 1

    def distances(self, kind: int, unit: float, block: Block) -> Floats:
        """Return one kind of the gate's distances, not squared, times `unit`."""
        ruler = self.gate.ruler
        return self._each_row(block, lambda chunk: np.sqrt(ruler.distances(chunk)[kind]) * unit)

    def mahalanobis(self, block: Block) -> Floats:
        """Return squared distances along the components that are not flat, with no padding."""
        whitener = self.whitener()
        affine = np.vstack([-self.cloud.center @ whitener, whitener])

        def measure(chunk: Chunk) -> Floats:
            white = chunk.z @ affine
            return np.einsum("ij,ij->i", white, white)

        return self._each_row(block, measure)

    def whitener(self) -> Floats:
        """Return the components that are not flat, each divided by its deviation."""
        cloud = self.components
        live = cloud.variances > self.space.rounding @ cloud.axes**2 + self.space.floor(cloud)
        return cloud.axes[:, live] / np.sqrt(cloud.variances[live])

    def _each_row(self, block: Block, measure: Callable[[Chunk], Floats]) -> Floats:
        with np.errstate(over="ignore"):
            parts = [
                np.where(np.isnan(chunk.leverage), np.nan, measure(chunk))
                for chunk in self.frame.split([block])
            ]
        return np.concatenate([np.empty(0), *parts])


def project(mean: Floats, loadings: Floats, swamping: bool, block: Block) -> NDArray[Any]:
    """Return the rows' scores. If the mean is `swamping`, it is taken off before the product."""
    numbers = block.numbers
    if len(block.rows) != len(numbers):
        numbers = numbers[block.rows]
    with np.errstate(over="ignore", invalid="ignore"):
        if swamping:
            return ((numbers - mean) @ loadings).astype(numbers.dtype, copy=False)
        scores = numbers @ loadings.astype(numbers.dtype, copy=False)
        scores -= mean @ loadings
    return scores


def _in_user_units(points: Floats, frame: Frame) -> Floats:
    # In halves, since the step from the frame's centre may be longer than the largest float.
    with np.errstate(over="ignore"):
        return 2 * (frame.center / 2 + frame.scale / 2 * points)


def degeneracies(fit: CloudFit, names: Sequence[Hashable]) -> list[str]:
    """Say in plain words in which directions the fitted rows hardly vary, or not at all."""
    cloud, space = fit.cloud, fit.space
    constant = cloud.spreads == 0
    if not np.count_nonzero(cloud.spreads):
        return [
            "Most rows are identical, so the centre is that row, every variance is zero, and any "
            "other row is an outlier. Lower max_outliers to fit the other rows too."
        ]
    notes, floor, tied = [], space.floor(cloud), space.frame.tied & ~constant
    n_varying = np.count_nonzero(cloud.spreads)
    if n_varying < space.n_columns:
        notes.append(
            f"Constant in the fitted rows, with a variance of 0: {_list(names, constant)}."
        )
    if np.count_nonzero(tied):
        notes.append(
            f"Most rows tie on one value in {_list(names, tied)}. The "
            "usual other values there are fitted like a dummy's, and not taken for outliers."
        )
    drowned = ~constant & (cloud.spreads <= floor)
    if not space.own_scales and np.count_nonzero(drowned):
        notes.append(
            f"Beside the other columns, {_list(names, drowned)} vary too little for their "
            "outliers to show. Use scale=True if the columns have different units."
        )
        return notes
    rank = fit.whitener().shape[1]
    if rank >= n_varying:
        return notes
    left = cloud.spreads.sum() - cloud.variances[:rank].sum()
    if left <= (space.rounding.mean() + floor) * (n_varying - rank):
        outside = 1 - np.square(cloud.axes[:, :rank]).sum(axis=1)
        notes.append(
            f"The fitted rows lie on a hyperplane: they span {rank} dimensions in {n_varying} "
            f"varying columns, through exact linear relations among "
            f"{_list(names, (outside > 1e-8) & ~constant)}. Any row off it is an outlier; "
            "lower max_outliers if many are."
        )
    return notes


def _list(names: Sequence[Hashable], chosen: Flags, limit: int = 6) -> str:
    columns = np.flatnonzero(chosen)
    more = f" and {len(columns) - limit:,} more" if len(columns) > limit else ""
    return ", ".join(str(names[column]) for column in columns[:limit]) + more
