"""From the shards' closing accounts to the fit that the user sees."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.linear.fit import LinearFit
from quorumfit.models.linear.sandwich import cluster_covariance, row_covariance
from quorumfit.models.linear.terms import Terms
from quorumfit.models.regression.problem import Problem, normal_slope
from quorumfit.models.regression.sums import Account, Estimate


@dataclass(frozen=True)
class RegressionFit:
    """All that a fitted regression knows. Sizes of residuals are in the target's units."""

    linear: LinearFit
    scale: float  # zero for an exact fit
    resolution: float  # the residual that rounding explains in a row at the centre
    center: Floats  # of the numbers, from which leverage is measured
    cutoff: float
    r_squared: float
    information: Floats  # the inliers' Gram matrix, as least squares would have it
    shard_thetas: Floats  # each shard's own fit; NaN where it has none


def conclude(
    problem: Problem,
    estimate: Estimate,
    accounts: list[Account],
    weights: Floats,
    *,
    alpha: float,
    cutoff: float,
    shard_thetas: Floats,
) -> RegressionFit:
    """Pool the accounts with `weights`, and settle which terms are estimable."""
    frame, unit = problem.frame, float(problem.frame.target_scale[0])

    def pooled(name: str, power: int = 1) -> Floats:
        pairs = zip(weights, accounts, strict=True)
        return reduce(np.add, (weight**power * getattr(one, name) for weight, one in pairs))

    gram, totals = pooled("gram"), pooled("totals")
    seen = (totals > 0) | (np.arange(len(totals)) <= len(frame.center))
    terms = Terms.of(problem.sampler.layout, frame, alpha, seen)
    theta, factor, free, estimable = terms.identify(estimate.theta, gram)

    excess = pooled("excess")
    bread = terms.factor(gram - excess, 1.0, natural=True)
    inverse = (bread if np.array_equal(bread.aliases, factor.aliases) else factor).inverse()
    n_rows = max(totals[0], weights @ [account.tally.n_rows for account in accounts])
    dof = n_rows - terms.freedom(gram, 1.0)
    rare = np.concatenate([[False], frame.tied, np.ones(len(terms) - 1 - len(frame.tied), bool)])
    # Only a level's rows are counted in `totals`. A tenth of the usual weight means distrust.
    trust, levels = np.ones(len(terms)), slice(1 + len(frame.tied), None)
    trust[levels] = np.minimum(10 * gram.diagonal()[levels] / np.maximum(totals[levels], 1e-300), 1)
    covariance = row_covariance(inverse, gram, pooled("meat", 2), rare, trust)
    covariance *= totals[0] / dof if dof > 1e-6 else np.nan
    clusters = [
        a.gradient for w, a in zip(weights, accounts, strict=True) if w == 1 and a.totals[0]
    ]

    total, sum_y, sum_yy, sum_rr = pooled("moments")
    variation = sum_yy - frame.centered * sum_y**2 / max(total, 1e-300)
    resolution, scale = problem.resolution(estimate.theta), estimate.scale
    if cutoff == np.inf:  # Least squares, whose own scale is the root mean square.
        scale = np.sqrt(sum_rr / total * n_rows / dof) if dof > 1e-6 else 0.0
    is_exact = problem.is_exact(estimate.theta, scale)

    def in_target_units(thetas: Floats) -> Floats:
        thetas = thetas * unit
        thetas[..., 0] += frame.target_origin[0]
        return thetas

    linear = LinearFit(
        origin=frame.origin,
        scale=frame.scale,
        theta=in_target_units(theta),
        covariance=covariance * (not is_exact),
        cluster_covariance=cluster_covariance(inverse, np.array(clusters)) * (not is_exact),
        unit=unit,
        free=free,
        estimable=estimable,
        seen=seen,
        dof=float(dof),
        n_clusters=len(clusters),
    )
    return RegressionFit(
        linear=linear,
        scale=0.0 if is_exact else float(scale * unit),
        resolution=resolution * unit,
        center=frame.center,
        cutoff=cutoff,
        r_squared=1.0 if is_exact else float(1 - sum_rr / max(variation, 1e-300)),
        information=gram * max(1 - excess[0, 0] / gram[0, 0], 0.5) / normal_slope(estimate.reach),
        shard_thetas=in_target_units(shard_thetas),
    )
