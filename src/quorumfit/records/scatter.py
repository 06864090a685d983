"""The record of a location and scatter, and its conversions to and from `ScatterFit`."""

from typing import Self

import numpy as np

from quorumfit.data.schema import Schema
from quorumfit.models.gaps import GappedFrame
from quorumfit.models.scatter.cutoffs import OPEN
from quorumfit.models.scatter.estimate import Estimate
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.gate import Gate
from quorumfit.models.scatter.metric import SCORE, Metric
from quorumfit.models.scatter.problem import Problem, Settings
from quorumfit.records.parts import Array, Count, Record, Scaling, require


class Distances(Record, frozen=True):
    """How a row is judged. Each map takes z, which is 1 and then the standardised numbers."""

    scores: Array  # maps z to its scores on the components
    precisions: Array  # the squared score distance is the squared scores times these
    clusters: Array  # maps z to its place along the directions of suspected clusters
    recentering: Array | None  # maps z to what measuring from the location adds to its square
    squared_cutoffs: Array  # of the score, orthogonal and cluster distances
    cell_cutoffs: Array | None = None  # a standardised cell beyond its own flags the row

    @classmethod
    def of(cls, gate: Gate, n_components: int) -> Self:
        maps, is_partial = gate.metric.maps, gate.metric.is_partial
        cutoffs = np.full(3, OPEN)
        cutoffs[_used(is_partial, len(maps) - is_partial - n_components)] = gate.cutoffs
        return cls(
            scores=maps[:n_components],
            precisions=gate.metric.mix[SCORE, :n_components],
            clusters=maps[n_components : len(maps) - is_partial],
            recentering=maps[-1] if is_partial else None,
            squared_cutoffs=cutoffs,
            cell_cutoffs=gate.cell_cutoffs,
        )

    def restored(self, estimate: Estimate) -> Gate:
        last = [] if self.recentering is None else [self.recentering]
        metric = Metric.of(
            np.vstack([self.scores, self.clusters, *last]), self.precisions, bool(last)
        )
        cutoffs = self.squared_cutoffs[_used(bool(last), len(self.clusters))]
        return Gate(estimate, metric, cutoffs, self.cell_cutoffs)

    def check(self, p: int, k: int) -> None:
        self.require_shapes(
            scores=(k, 1 + p),
            precisions=(k,),
            clusters=(len(self.clusters), 1 + p),
            recentering=(1 + p,),
            squared_cutoffs=(3,),
            cell_cutoffs=(p,),
        )


def _used(is_partial: bool, n_clusters: int) -> list[bool]:
    """Say which of the three distances a gate has."""
    return [True, is_partial, n_clusters > 0]


class Pooling(Record, frozen=True):
    """What a stream needs in order to pool the fit with later batches, and set new cutoffs."""

    n_rows: float  # that were kept
    weight: float  # of those rows
    tie_variances: Array  # added to a column of ties, so that its usual values are no outliers
    rounding_variances: Array  # that the rounding of each column's cells can add
    cutoff_ratios: Array  # the first two squared cutoffs over their means; 0 for a classical one
    max_outliers: float
    seed: Count  # chooses the components in which no row varies


class ScatterRecord(Record, frozen=True, tag="scatter"):
    """A fitted PCA or covariance, in standardised units."""

    scaling: Scaling
    own_scales: bool  # each column has a scale of its own, and not all one
    n_components: Count
    location: Array
    eigenvectors: Array  # as columns: the components, and a few more
    eigenvalues: Array
    variances: Array  # of the columns
    distances: Distances
    pooling: Pooling
    shard_positions: Array  # the shards that have a location of their own
    shard_locations: Array  # in the columns' own units

    @classmethod
    def of(cls, fit: ScatterFit) -> Self:
        problem, estimate, settings = fit.problem, fit.estimate, fit.problem.settings
        pooling = Pooling(
            n_rows=fit.n_rows,
            weight=fit.weight,
            tie_variances=problem.ties,
            rounding_variances=problem.rounding,
            cutoff_ratios=fit.reach,
            max_outliers=settings.max_outliers,
            seed=problem.seed,
        )
        return cls(
            scaling=Scaling.of(problem.frame),
            own_scales=settings.own_scales,
            n_components=settings.n_components,
            location=estimate.center,
            eigenvectors=estimate.axes,
            eigenvalues=estimate.eigenvalues,
            variances=estimate.variances,
            distances=Distances.of(fit.gate, settings.n_components),
            pooling=pooling,
            shard_positions=fit.shard_positions,
            shard_locations=fit.shard_centers.reshape(-1, problem.n_columns),
        )

    def restored(self, schema: Schema) -> ScatterFit:
        pooling = self.pooling
        problem = Problem(
            settings=Settings(self.n_components, self.own_scales, pooling.max_outliers),
            frame=GappedFrame.of(self.scaling.restored()),
            ties=pooling.tie_variances,
            rounding=pooling.rounding_variances,
            seed=pooling.seed,
        )
        estimate = Estimate(self.location, self.eigenvectors, self.eigenvalues, self.variances)
        return ScatterFit(
            problem=problem,
            gate=self.distances.restored(estimate),
            n_rows=pooling.n_rows,
            weight=pooling.weight,
            reach=pooling.cutoff_ratios,
            shard_positions=self.shard_positions,
            shard_centers=self.shard_locations,
        )

    def check(self, schema: Schema, n_shards: int) -> None:
        """Refuse arrays that do not suit the columns, or one another."""
        require(not schema.targets and not schema.categories, "its columns are not all numbers")
        self.scaling.check(schema)
        p, n_axes, positions = len(schema.numbers), self.eigenvalues.size, self.shard_positions
        require(1 <= self.n_components <= n_axes <= p, "its components do not suit its axes")
        self.require_shapes(
            location=(p,),
            eigenvectors=(p, n_axes),
            eigenvalues=(n_axes,),
            variances=(p,),
            shard_locations=(positions.size, p),
        )
        self.require_shapes(np.int64, shard_positions=(min(positions.size, n_shards),))
        are_listed = ((positions >= 0) & (positions < n_shards)).all()
        require(are_listed, "it has estimates from shards that it does not list")
        self.distances.check(p, self.n_components)
        self.pooling.require_shapes(tie_variances=(p,), rounding_variances=(p,), cutoff_ratios=(2,))
