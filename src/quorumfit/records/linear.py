"""The record of a generalised linear model, and its conversions to and from `GlmFit`.

The t terms are 1, the p standardised numbers, and every level of every category. The first
w = 1 + p of them are the numeric terms.
"""

from dataclasses import replace
from typing import Literal, Self

import numpy as np

from quorumfit.data.encoding import layout_of
from quorumfit.data.schema import Column, Schema
from quorumfit.models.design import Design
from quorumfit.models.frame import Frame
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.family import Family
from quorumfit.models.glm.fit import GlmFit, NoiseShape
from quorumfit.models.glm.gaussian import Gaussian
from quorumfit.models.glm.multinomial import label_family
from quorumfit.models.glm.predictor import Predictor
from quorumfit.models.glm.problem import Ties
from quorumfit.models.glm.tweedie import Tweedie
from quorumfit.models.glm.weighting import LabelWeighting, ResidualWeighting
from quorumfit.models.robust.leverage import Limits
from quorumfit.models.robust.residuals import NORMAL_SCORES, VarianceFunction
from quorumfit.records.parts import Array, Count, Record, Scaling, require


class Coefficients(Record, frozen=True):
    """One reported linear predictor: of the target, or of one class's or tag's logit."""

    estimate: Array  # on the terms, in the target's own units
    covariance: Array  # of estimate / target_scale, with rows taken as independent
    cluster_covariance: Array | None  # the same, with only shards taken as independent
    free: Array  # neither a baseline nor an absent intercept
    estimable: Array
    seen: Array  # false for a level without a complete row
    dof: float  # of the residuals
    n_clusters: Count

    @classmethod
    def of(cls, one: Predictor) -> Self:
        clustered = one.cluster_covariance if len(one.cluster_covariance) else None
        flags = one.free, one.estimable, one.seen
        return cls(one.theta, one.covariance, clustered, *flags, one.dof, one.n_clusters)

    def restored(self, frame: Frame) -> Predictor:
        clustered = self.cluster_covariance
        return Predictor(
            origin=frame.origin,
            scale=frame.scale,
            theta=self.estimate,
            covariance=self.covariance,
            cluster_covariance=np.empty((0, 0)) if clustered is None else clustered,
            unit=float(frame.target_scale[0]),
            free=self.free,
            estimable=self.estimable,
            seen=self.seen,
            dof=self.dof,
            n_clusters=self.n_clusters,
        )

    def check(self, t: int) -> None:
        self.require_shapes(estimate=(t,), covariance=(t, t), cluster_covariance=(t, t))
        self.require_shapes(np.bool_, free=(t,), estimable=(t,), seen=(t,))
        has_clusters = self.cluster_covariance is not None
        require(has_clusters or self.n_clusters < 2, "its clustered errors are missing")


class Residuals(Record, frozen=True, tag="residuals"):
    """The noise of a numeric target, in standardised units."""

    family: Literal["gaussian", "tweedie"]
    fitted: Array  # the knots of the variance function
    scales: Array  # of the noise at each knot
    cutoff: float  # in those scales
    resolution: float = 0.0  # the residual that rounding explains, in a row at the centre
    tuning: float | None = None  # of Tukey's biweight, if the fit trimmed with it
    atoms: Array | None = None  # values that many targets share, such as 0 or a cap
    log_scale_ratios: Array | None = None  # by term, where some levels are far noisier
    power: float = 0.0  # of the mean, to which the variance of a Tweedie family is proportional
    quantum: float = 0.0  # its least target that is not zero

    @classmethod
    def of(cls, family: Family, weighting: ResidualWeighting) -> Self:
        return cls(
            family="tweedie" if isinstance(family, Tweedie) else "gaussian",
            fitted=weighting.variance.fitted,
            scales=weighting.variance.scales,
            cutoff=weighting.cutoff,
            resolution=weighting.resolution,
            tuning=weighting.tuning if weighting.tuning < np.inf else None,
            atoms=weighting.ties.atoms if len(weighting.ties.atoms) else None,
            log_scale_ratios=weighting.log_ratios,
            **vars(family),
        )

    def restored(self) -> tuple[Family, ResidualWeighting, Array]:
        """Return the family, the weighting, and the parameters that follow the coefficients."""
        weighting = ResidualWeighting(
            variance=VarianceFunction(self.fitted, self.scales),
            cutoff=self.cutoff,
            tuning=np.inf if self.tuning is None else self.tuning,
            resolution=self.resolution,
            ties=Ties(np.empty(0) if self.atoms is None else self.atoms, 0.0, 0.0),
            log_ratios=self.log_scale_ratios,
        )
        family = Tweedie(self.power, self.quantum) if self.family == "tweedie" else Gaussian()
        return family, weighting, np.empty(0)

    def check(self, target: Column, t: int) -> None:
        require(not target.levels, "its target has classes, but its noise is of numbers")
        is_tweedie = 1 <= self.power <= 2 and 0 < self.quantum < np.inf
        require(is_tweedie == (self.family == "tweedie"), "its power does not suit its family")
        knots, n_atoms = (max(self.fitted.size, 1),), 0 if self.atoms is None else self.atoms.size
        self.require_shapes(fitted=knots, scales=knots, atoms=(n_atoms,), log_scale_ratios=(t,))


class Labels(Record, frozen=True, tag="labels"):
    """The noise of a target of classes."""

    class_weights: Array
    label_noise: Array | None  # the chance that a row is given each label at random, if fitted
    least_noise: float  # labels are scored as if each had at least this much noise
    cutoff: float  # of the chance that a label is wrong

    @classmethod
    def of(cls, weighting: LabelWeighting, noise: Array) -> Self:
        fitted = noise if len(noise) else None
        return cls(weighting.class_weights, fitted, weighting.least_noise, weighting.cutoff)

    def restored(self) -> tuple[Family, LabelWeighting, Array]:
        """Return the family, the weighting, and the parameters that follow the coefficients."""
        noise = np.empty(0) if self.label_noise is None else self.label_noise
        family = label_family(len(self.class_weights), is_noisy=len(noise) > 0)
        return family, LabelWeighting(self.class_weights, self.least_noise, self.cutoff), noise

    def check(self, target: Column, t: int) -> None:
        classes = (len(target.levels),)
        require(len(target.levels) > 1, "its target has fewer than two classes")
        self.require_shapes(class_weights=classes, label_noise=classes)


class Response(Record, frozen=True):
    """One target in standardised units: what scores its rows, and what a stream goes on from."""

    coefficients: Array  # one row, or one for each class against the first
    slope_root: Array  # times its transpose, the numeric terms' covariance, summed over those rows
    information: Array  # Fisher's, of the flattened coefficients, without the ridge
    ridge: Array  # on each term
    noise: Residuals | Labels
    site_levels: Array | None = None  # a row for each of `coefficients`, and a column for each site

    @classmethod
    def of(cls, estimate: Estimate, information: Array, ridge: Array) -> Self:
        weighting = estimate.weighting
        noise = (
            Labels.of(weighting, estimate.extras)
            if isinstance(weighting, LabelWeighting)
            else Residuals.of(estimate.family, weighting)
        )
        return cls(
            estimate.thetas, estimate.slope_errors, information, ridge, noise, estimate.site_levels
        )

    def restored(self, column: int) -> Estimate:
        family, weighting, extras = self.noise.restored()
        parameters = np.append(self.coefficients, extras)
        return Estimate(column, family, parameters, weighting, self.slope_root, self.site_levels)

    def check(self, target: Column, w: int, t: int, n_sites: int) -> None:
        self.noise.check(target, t)
        require((self.site_levels is None) == (n_sites == 0), "its sites' levels are out of place")
        k, rank = max(len(target.levels) - 1, 1), self.slope_root.shape[-1]
        self.require_shapes(
            coefficients=(k, t),
            slope_root=(w, rank),
            information=(k * t, k * t),
            ridge=(t,),
            site_levels=(k, n_sites),
        )


class Leverage(Record, frozen=True):
    """Where a row lies so far out that it counts only if its target follows it."""

    cell_cutoffs: Array  # of each standardised number's distance from its centre
    tail_cutoff: float  # a cell beyond this counts until its target contradicts it
    cluster_axes: Array  # on the terms: 0 at the other rows, and 1 at each far cluster
    cluster_offsets: Array  # of the numeric terms, from the other rows to each cluster
    mean: Array  # of the numeric terms
    whitener: Array  # the length of (z − mean) @ whitener is a Mahalanobis distance
    distance_cutoff: float
    exempt_axis: Array  # on the terms: 1 at the levels whose rows all lie far out
    is_normal: bool  # the other rows' numbers have a normal's tails

    @classmethod
    def of(cls, limits: Limits) -> Self:
        return cls(
            cell_cutoffs=limits.cells,
            tail_cutoff=limits.tail,
            cluster_axes=limits.axes,
            cluster_offsets=limits.directions,
            mean=limits.mean,
            whitener=limits.whitener,
            distance_cutoff=limits.distance,
            exempt_axis=limits.exempt,
            is_normal=limits.is_normal,
        )

    @property
    def limits_any_row(self) -> bool:
        cutoffs = [*self.cell_cutoffs, self.tail_cutoff, self.distance_cutoff]
        return min(cutoffs) < np.inf or len(self.cluster_axes) > 0

    def restored(self) -> Limits:
        return Limits(
            cells=self.cell_cutoffs,
            tail=self.tail_cutoff,
            axes=self.cluster_axes,
            directions=self.cluster_offsets,
            mean=self.mean,
            whitener=self.whitener,
            distance=self.distance_cutoff,
            exempt=self.exempt_axis,
            is_normal=self.is_normal,
        )

    def check(self, w: int, t: int) -> None:
        n_clusters, rank = len(self.cluster_axes), self.whitener.shape[-1]
        self.require_shapes(
            cell_cutoffs=(w - 1,),
            cluster_axes=(n_clusters, t),
            cluster_offsets=(n_clusters, w),
            mean=(w,),
            whitener=(w, rank),
            exempt_axis=(t,),
        )


class Quantiles(Record, frozen=True):
    """The residuals' quantiles, in scales of the noise, from which prediction intervals come."""

    fitted: Array  # standardised
    normal_scores: Array
    values: Array  # a row for each fitted value, and a column for each score

    def restored(self) -> NoiseShape:
        values = [np.interp(NORMAL_SCORES, self.normal_scores, row) for row in self.values]
        return NoiseShape(self.fitted, np.array(values))

    def check(self) -> None:
        rows, columns = max(self.fitted.size, 1), max(self.normal_scores.size, 1)
        self.require_shapes(fitted=(rows,), normal_scores=(columns,), values=(rows, columns))


class LinearRecord(Record, frozen=True, tag="linear"):
    """A fitted regression or classifier."""

    scaling: Scaling
    predictors: list[Coefficients]  # one, or else one a class or tag
    responses: list[Response]  # one a target
    scale: float  # of the residuals, in the target's units: 0 for an exact fit, and 1 for labels
    r_squared: float  # the share of the deviance that the fit explains
    shard_estimates: Array  # each shard's own `estimate` of each predictor, or NaN
    leverage: Leverage | None = None  # without it, no row lies far out
    quantiles: Quantiles | None = None  # without them, the noise is normal
    site_variances: Array | None = None  # of each site's standardised level, then of a new site's
    joint_covariances: tuple[Array, ...] = ()  # of all classes' coefficients: by rows, by shards
    has_precisions: bool = False  # a row's weight divides the variance of its noise

    @classmethod
    def of(cls, fit: GlmFit) -> Self:
        shape = fit.noise_shape
        return cls(
            scaling=Scaling.of(fit.frame),
            predictors=[Coefficients.of(one) for one in fit.predictors],
            responses=list(map(Response.of, fit.estimates, fit.informations, fit.ridges)),
            scale=fit.scale,
            r_squared=fit.r_squared,
            shard_estimates=fit.shard_thetas,
            leverage=Leverage.of(fit.limits),
            quantiles=Quantiles(shape.fitted, NORMAL_SCORES, shape.quantiles) if shape else None,
            site_variances=fit.site_variances,
            joint_covariances=fit.joint_covariances,
            has_precisions=bool(fit.frame.precision_unit),
        )

    def restored(self, schema: Schema) -> GlmFit:
        layout, frame, leverage = layout_of(schema), self.scaling.restored(), self.leverage
        frame = replace(frame, precision_unit=float(self.has_precisions))
        return GlmFit(
            layout=layout,
            frame=frame,
            predictors=tuple(one.restored(frame) for one in self.predictors),
            estimates=tuple(one.restored(at) for at, one in enumerate(self.responses)),
            limits=leverage.restored() if leverage else Limits.none(Design.of(layout, frame)),
            informations=np.array([one.information for one in self.responses]),
            ridges=np.array([one.ridge for one in self.responses]),
            scale=self.scale,
            r_squared=self.r_squared,
            noise_shape=self.quantiles.restored() if self.quantiles else None,
            shard_thetas=self.shard_estimates,
            site_variances=self.site_variances,
            joint_covariances=self.joint_covariances,
        )

    def check(self, schema: Schema, n_shards: int) -> None:
        """Refuse arrays that do not suit the columns, or one another."""
        n_sites, schema = len(schema.site.levels) if schema.site else 0, schema.design
        self.scaling.check(schema)
        self._check_targets(schema)
        w = 1 + len(schema.numbers)
        t = w + sum(len(column.levels) for column in schema.categories)
        require((self.site_variances is None) == (n_sites == 0), "its sites are out of place")
        self.require_shapes(site_variances=(n_sites + 1,))
        for predictor in self.predictors:
            predictor.check(t)
        for response, target in zip(self.responses, schema.targets, strict=True):
            response.check(target, w, t, n_sites)
        size = self.responses[0].coefficients.size
        shapes = [(size, size), (size, size) if self.predictors[0].n_clusters > 1 else (0, 0)]
        joint = [one.shape for one in self.joint_covariances if one.dtype == np.float64]
        require(joint == shapes or not self.joint_covariances, "its covariances are out of place")
        n_estimates = min(len(self.shard_estimates), n_shards)
        self.require_shapes(shard_estimates=(n_estimates, len(self.predictors), t))
        if self.leverage:
            self.leverage.check(w, t)
        if self.quantiles:
            self.quantiles.check()

    def _check_targets(self, schema: Schema) -> None:
        counts = [len(target.levels) for target in schema.targets]
        require(len(counts) == 1 or set(counts) == {2}, "its targets are neither one nor tags")
        n_predictors = counts[0] if counts[0] > 2 else len(counts)
        suits = (len(self.predictors), len(self.responses)) == (n_predictors, len(counts))
        require(suits, "its coefficients do not suit its targets")
        is_rescaled = self.scaling.target_center.any() or (self.scaling.target_scale != 1).any()
        require(not (counts[0] and is_rescaled), "it rescales its labels")
