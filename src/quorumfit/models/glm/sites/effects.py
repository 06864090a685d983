"""The sites' effects in the finished fit: their levels, shrunk towards the typical one."""

from dataclasses import replace

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.glm.descent import Descent
from quorumfit.models.glm.fit import GlmFit, shown
from quorumfit.models.glm.predictor import Predictor
from quorumfit.models.robust.leverage import Limits
from quorumfit.models.robust.shrinkage import Population


def with_site_effects(fit: GlmFit, descent: Descent) -> GlmFit:
    """Make the intercept the typical site's, and give each site its offset from that."""
    sites, estimates, predictors = descent.sites, [], []
    others = iter(fit.predictors)
    for target, estimate in zip(descent.targets, fit.estimates, strict=True):
        levels, precisions, means = (
            sites.gathered(target, name) for name in ("levels", "precisions", "means")
        )
        # Moving baselines and aliases to zero has shifted some sites as wholes.
        levels += means @ (target.estimate.thetas - estimate.thetas).T
        counts = (sites.kept & sites.of_shards(descent.kept)) & (precisions > 0).all(axis=1)
        populations = [
            Population.of(a[counts], b[counts]) for a, b in zip(levels.T, precisions.T, strict=True)
        ]
        effects, variances = np.array(
            [
                one.shrunk(a, b)
                for one, a, b in zip(populations, levels.T, precisions.T, strict=True)
            ]
        ).swapaxes(0, 1)
        centers, between, errors = np.array(populations).T
        thetas, mixes = estimate.thetas.copy(), shown(estimate.family)
        thetas[:, 0] += centers
        parameters = np.append(thetas, estimate.extras)
        estimates.append(replace(estimate, parameters=parameters, site_levels=effects))
        mean = means[counts].sum(axis=0) / max(np.count_nonzero(counts), 1)
        for center, error in zip(mixes @ centers, mixes**2 @ errors, strict=True):
            predictors.append(_at_typical_site(next(others), center, error, mean))
    farthest = np.abs(means[counts, 1 : fit.design.width]).max(axis=0, initial=0)
    own_thetas = fit.shard_thetas.copy()
    own_thetas[:, :, 0] = 0 * own_thetas[:, :, 0] + [one.theta[0] for one in predictors]
    return replace(
        fit,
        estimates=tuple(estimates),
        predictors=tuple(predictors),
        shard_thetas=own_thetas,
        # The fit's limits hold within sites, whose numbers the model does not keep.
        limits=replace(Limits.none(fit.design), cells=fit.limits.cells + farthest),
        site_variances=np.append(variances[0], between[0]),
    )


def _at_typical_site(one: Predictor, center: float, variance: float, mean: Floats) -> Predictor:
    """The typical level is known at the sites' mean row, and the slopes carry it to the origin."""

    def carried(covariance: Floats) -> Floats:
        if len(covariance) == 0:
            return covariance
        moved, cross = covariance.copy(), covariance[1:, 1:] @ mean[1:]
        moved[0, 1:] = moved[1:, 0] = -cross
        moved[0, 0] = variance + mean[1:] @ cross
        return moved

    return replace(
        one,
        theta=one.theta + np.eye(1, len(mean))[0] * center * one.unit,
        covariance=carried(one.covariance),
        cluster_covariance=carried(one.cluster_covariance),
    )
