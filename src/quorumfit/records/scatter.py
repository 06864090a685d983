"""The record of a location and scatter, and its conversions to and from `CloudFit`."""

from typing import Self

import numpy as np

from quorumfit.data.schema import Schema
from quorumfit.models.cloud.fit import CloudFit
from quorumfit.models.cloud.gate import FLAG, Calibration, Gate
from quorumfit.models.cloud.metric import ORTHOGONAL, SCORE, SUSPECT, Ruler
from quorumfit.models.cloud.shapes import Cloud
from quorumfit.models.cloud.space import Space
from quorumfit.records.parts import Array, Count, Record, Scaling, require


class Distances(Record, frozen=True):
    """How a row is judged. Each map takes z, which is 1 and then the standardised numbers."""

    scores: Array  # maps z to its scores on the components
    precisions: Array  # the squared score distance is the squared scores times these
    clusters: Array  # maps z to its place along the directions of suspected clusters
    recentering: Array | None  # maps z to what measuring from the location adds to its square
    squared_cutoffs: Array  # of the score, orthogonal and cluster distances

    @classmethod
    def of(cls, gate: Gate, n_components: int) -> Self:
        maps, is_partial = gate.ruler.projection, gate.ruler.partial
        return cls(
            scores=maps[:n_components],
            precisions=gate.ruler.mix[SCORE, :n_components],
            clusters=maps[n_components : len(maps) - is_partial],
            recentering=maps[-1] if is_partial else None,
            squared_cutoffs=gate.limits[FLAG],
        )

    def restored(self) -> Gate:
        k, last = len(self.scores), [] if self.recentering is None else [self.recentering]
        maps = np.ascontiguousarray(np.vstack([self.scores, self.clusters, *last]))
        mix = np.zeros((3, len(maps)))
        mix[SCORE, :k] = self.precisions
        if last:
            mix[ORTHOGONAL, :k], mix[SUSPECT, k:-1] = -1, 1
        # The gate's other levels serve only while fitting.
        return Gate(Ruler(maps, mix, bool(last)), np.tile(self.squared_cutoffs, (3, 1)))

    def check(self, p: int, k: int) -> None:
        self.require_shapes(
            scores=(k, 1 + p),
            precisions=(k,),
            clusters=(len(self.clusters), 1 + p),
            recentering=(1 + p,),
            squared_cutoffs=(3,),
        )


class Pooling(Record, frozen=True):
    """What a stream needs in order to pool the fit with later batches, and set new cutoffs."""

    n_rows: float  # that were kept
    weight: float  # of those rows
    tie_variances: (
        Array  # added to a column of ties, so that its usual other values are no outliers
    )
    rounding_variances: Array  # that the rounding of each column's cells can add
    dispersions: Array  # coefficients of variation of the score and orthogonal distances ** (2/3)
    cutoff_factor: float  # multiplies the squared cutoffs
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
    def of(cls, fit: CloudFit) -> Self:
        space, cloud, calibration = fit.space, fit.cloud, fit.calibration
        pooling = Pooling(
            n_rows=calibration.n_rows,
            weight=fit.weight,
            tie_variances=space.steps,
            rounding_variances=space.rounding,
            dispersions=calibration.dispersions,
            cutoff_factor=calibration.slack,
            max_outliers=space.max_outliers,
            seed=space.seed,
        )
        return cls(
            scaling=Scaling.of(space.frame),
            own_scales=space.own_scales,
            n_components=space.n_components,
            location=cloud.center,
            eigenvectors=cloud.axes,
            eigenvalues=cloud.variances,
            variances=cloud.spreads,
            distances=Distances.of(fit.gate, space.n_components),
            pooling=pooling,
            shard_positions=fit.shard_positions,
            shard_locations=fit.shard_centers,
        )

    def restored(self, schema: Schema) -> CloudFit:
        pooling = self.pooling
        space = Space(
            frame=self.scaling.restored(),
            own_scales=self.own_scales,
            n_components=self.n_components,
            wide=False,  # It only chooses how shards sum their rows.
            steps=pooling.tie_variances,
            rounding=pooling.rounding_variances,
            max_outliers=pooling.max_outliers,
            seed=pooling.seed,
        )
        return CloudFit(
            space=space,
            cloud=Cloud(self.location, self.eigenvectors, self.eigenvalues, self.variances),
            calibration=Calibration(
                pooling.n_rows, dispersions=pooling.dispersions, slack=pooling.cutoff_factor
            ),
            gate=self.distances.restored(),
            weight=pooling.weight,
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
        self.pooling.require_shapes(tie_variances=(p,), rounding_variances=(p,), dispersions=(2,))
