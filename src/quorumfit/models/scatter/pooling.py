"""Pools and judges finished fits, each in a frame of its own, as a stream needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from quorumfit.contracts import Flags, Floats
from quorumfit.models.scatter.estimate import Estimate, pool
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.problem import Problem
from quorumfit.models.scatter.verdicts import Moments, judge, may_judge
from quorumfit.numerics.axes import axes_of_rows, completed
from quorumfit.numerics.quantiles import weighted_median

#: A fit is never restated as farther or wider than this, so that its squares stay finite.
_FARTHEST = 1e40
#: Groups are made of batches that are alike, so they differ beyond chance without any fault.
_MATERIAL = 0.5, 1.0


class ScatterPooling:
    """The `Pooling` of PCA and covariance fits."""

    def pool(self, fits: Sequence[ScatterFit]) -> ScatterFit:
        weights, counts = np.array([(fit.weight, fit.n_rows) for fit in fits]).T
        problem, estimates = _in_one_frame(fits, weights)
        # The spread between the centres brings back what each fit's correction had added.
        estimates = [e.times(max(n - 1, 0) / n) for e, n in zip(estimates, counts, strict=True)]
        n_rows = float(counts.sum())
        estimate = pool(estimates, weights, problem.seed).times(n_rows / max(n_rows - 1, 1))
        reach = weights @ [fit.reach for fit in fits] / weights.sum()
        problem = problem.without_lone_values(estimate, n_rows)
        return ScatterFit.combined(problem, estimate, n_rows, float(weights.sum()), reach)

    def judge(self, fits: Sequence[ScatterFit], n_rows: Floats) -> tuple[Flags, Floats]:
        problem, estimates = _in_one_frame(fits, n_rows)
        means = np.array([one.center for one in estimates])
        variances = np.array([one.variances for one in estimates])
        points = np.hstack([means, np.sqrt(variances)])
        everyone = np.ones(len(fits), dtype=bool)
        if not may_judge(problem, len(fits)):
            return everyone, points
        squares = np.square(points - weighted_median(points, n_rows)).sum(axis=1)
        axes = estimates[int(squares.argmin())].axes
        covariances = np.array([axes.T @ one.product(axes) for one in estimates])
        counts = np.minimum([fit.n_rows for fit in fits], n_rows)
        kurtoses = np.sqrt([1 + fit.reach.max() for fit in fits])  # Long tails, roughly.
        moments = Moments(axes, means, covariances, variances, counts, kurtoses)
        return judge(problem, moments, n_rows, everyone, False, _MATERIAL), points


def _in_one_frame(fits: Sequence[ScatterFit], weights: Floats) -> tuple[Problem, list[Estimate]]:
    """Restate the fits around their median centre, in their median scales."""
    problems = [fit.problem for fit in fits]

    def typical(values: ArrayLike) -> Floats:
        return weighted_median(np.array(values, dtype=np.float64), weights)

    scales = np.array([problem.frame.scale for problem in problems])
    locations = np.array([fit.location for fit in fits])
    # Between two scales that are far apart, the arithmetic middle is in effect the larger one.
    center, scale = typical(locations), np.exp(typical(np.log(scales)))
    with np.errstate(over="ignore"):
        ratios = np.minimum(scales / scale, _FARTHEST)
        centers = ((locations - center) / scale).clip(-_FARTHEST, _FARTHEST)
    tied = typical([problem.frame.tied for problem in problems]) >= 0.5
    ties = np.array([problem.ties for problem in problems]) * ratios**2
    problem = replace(
        problems[0],
        frame=replace(problems[0].frame, center=center, scale=scale, tied=tied),
        ties=np.minimum(ties.max(axis=0), 1) * (tied | (typical(ties) > 0)),
        rounding=typical(np.array([problem.rounding for problem in problems]) * ratios**2),
    )
    triples = zip(fits, centers, ratios, strict=True)
    return problem, [_restated(problem, fit.estimate, *change) for fit, *change in triples]


def _restated(problem: Problem, estimate: Estimate, center: Floats, ratios: Floats) -> Estimate:
    """Move an estimate, and multiply each column by its ratio."""
    ratios = np.minimum(ratios, _FARTHEST / np.sqrt(estimate.variances.max() + 1))
    if ratios.min() == ratios.max():
        # Algorithm 1 leaves no axes beyond the components.
        axes = completed(estimate.axes, problem.n_axes, problem.seed)
        spare = np.full(problem.n_axes - len(estimate.eigenvalues), estimate.noise)
        eigenvalues = np.append(estimate.eigenvalues, spare)
        return Estimate(center, axes, eigenvalues, estimate.variances).times(ratios[0] ** 2)
    eigenvalues, axes = axes_of_rows(estimate.root * ratios, problem.n_axes, problem.seed)
    noise = estimate.noise * np.mean(ratios**2)
    return Estimate(center, axes, eigenvalues + noise, estimate.variances * ratios**2)
