"""A finished PCA or covariance fit, and what it says about rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Block, Flags, Floats, Ints
from quorumfit.models.frame import Chunk
from quorumfit.models.scatter.cutoffs import OPEN, classical, flag_tail
from quorumfit.models.scatter.estimate import Estimate
from quorumfit.models.scatter.gate import Gate
from quorumfit.models.scatter.metric import SCORE, metric_of
from quorumfit.models.scatter.problem import Problem


@dataclass(frozen=True)
class ScatterFit:
    """The estimate and its cutoffs, in the frame's units. It holds no training row."""

    problem: Problem
    gate: Gate  # its estimate has a few axes beyond the components, for pooling with later batches
    n_rows: float  # that were kept
    weight: float  # of those rows
    reach: Floats  # the first two cutoffs over their distances' means; 0 for a classical one
    shard_positions: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    shard_centers: Floats = field(default_factory=lambda: np.empty(0))  # in the user's units

    @classmethod
    def of(
        cls, problem: Problem, gate: Gate, n_rows: float, weight: float, reach: Floats
    ) -> "ScatterFit":
        """Make each axis's largest loading positive."""
        estimate = gate.estimate.settled(problem.settings.n_components, problem.seed)
        axes = estimate.axes
        largest = np.rint(np.abs(axes) * 1e9).argmax(axis=0)
        axes = np.ascontiguousarray(axes * np.sign(axes[largest, np.arange(len(largest))]))
        gate = replace(gate, estimate=replace(estimate, axes=axes))
        return cls(problem, gate, n_rows, weight, reach)

    @classmethod
    def combined(
        cls, problem: Problem, estimate: Estimate, n_rows: float, weight: float, reach: Floats
    ) -> "ScatterFit":
        """Set cutoffs without seeing a row, for an estimate that was made from other fits."""
        metric, law = metric_of(problem, estimate)
        cutoffs = classical(law, n_rows, flag_tail(n_rows, problem.settings.max_outliers))
        cutoffs = np.maximum(cutoffs, reach[: len(cutoffs)].clip(max=1e30) * law.means)
        return cls.of(problem, Gate(estimate, metric, cutoffs), n_rows, weight, reach)

    @property
    def estimate(self) -> Estimate:
        return self.gate.estimate

    @property
    def location(self) -> Floats:
        return self.in_user_units(self.estimate.center)

    def in_user_units(self, points: Floats) -> Floats:
        frame = self.problem.frame
        # In halves, since the step from the frame's centre may be longer than the largest float.
        with np.errstate(over="ignore"):
            return 2 * (frame.center / 2 + frame.scale / 2 * points)

    def cutoff(self, distance: int) -> float:
        """Return a distance's cutoff, not squared."""
        return float(self.gate.cutoffs[distance] if self._has(distance) else OPEN) ** 0.5

    def scores(self, block: Block, cutoff: float = 1.0) -> Floats:
        """Return each row's largest distance, in units in which its limit is `cutoff`."""
        return self._each_row(block, self.gate.scores) * cutoff

    def flags(self, block: Block) -> Flags:
        return self.scores(block) > 1

    def distances(self, distance: int, unit: float, block: Block) -> Floats:
        """Return one of the gate's distances, not squared, times `unit`."""

        def measure(chunk: Chunk) -> Floats:
            self.gate.complete(chunk)
            return np.sqrt(
                self.gate.distances(chunk)[distance] if self._has(distance) else 0 * chunk.weights
            )

        return self._each_row(block, measure) * unit

    def mahalanobis(self, block: Block) -> Floats:
        """Return squared distances along the components that are not flat, with no padding."""
        whitener = self.whitener()
        affine = np.vstack([-self.estimate.center @ whitener, whitener])

        def measure(chunk: Chunk) -> Floats:
            self.gate.complete(chunk)
            white = chunk.z @ affine
            return np.vecdot(white, white)

        return self._each_row(block, measure)

    def whitener(self) -> Floats:
        """Return the components that are not flat, each divided by its deviation."""
        problem, count = self.problem, self.problem.settings.n_components
        axes, variances = self.estimate.axes[:, :count], self.estimate.eigenvalues[:count]
        live = variances > problem.rounding @ axes**2 + problem.floor(self.estimate)
        return axes[:, live] / np.sqrt(variances[live])

    def project(self, loadings: Floats, block: Block) -> NDArray[Any]:
        """Return the rows' scores on loadings that are in the user's units."""
        frame, mean, numbers = self.problem.frame, self.location, block.numbers
        if len(block.rows) != len(numbers):
            numbers = numbers[block.rows]
        with np.errstate(over="ignore", invalid="ignore"):
            # Centring after the product saves a copy, unless an offset would swamp the digits.
            if (np.abs(mean) > 100 * np.sqrt(self.estimate.variances.sum()) * frame.scale).any():
                scores = ((numbers - mean) @ loadings).astype(numbers.dtype, copy=False)
            else:
                scores = numbers @ loadings.astype(numbers.dtype, copy=False)
                scores -= mean @ loadings
            rows, done = np.flatnonzero(~np.isfinite(scores[:, 0])), 0
            for chunk in frame.split([replace(block, rows=block.rows[rows])]):
                self.gate.complete(chunk)
                found = (chunk.z[:, 1:] - self.estimate.center) * frame.scale @ loadings
                found[np.isnan(chunk.leverage)] = np.nan
                scores[rows[done : done + len(found)]], done = found, done + len(found)
        return scores

    def _has(self, distance: int) -> bool:
        return distance == SCORE or self.problem.is_partial

    def _each_row(self, block: Block, measure: Callable[[Chunk], Floats]) -> Floats:
        parts = [np.empty(0)]
        with np.errstate(over="ignore"):
            for chunk in self.problem.frame.split([block]):
                values = measure(chunk)  # This fills the gaps, and so comes first.
                parts.append(np.where(np.isnan(chunk.leverage), np.nan, values))
        return np.concatenate(parts)
