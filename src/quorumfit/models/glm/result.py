"""From the shards' closing sums to the fit that the user sees."""

from dataclasses import replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Check, Flags, Floats, Layout
from quorumfit.models.design import Design
from quorumfit.models.frame import Frame
from quorumfit.models.glm.descent import Descent
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.fit import GlmFit, NoiseShape, shown
from quorumfit.models.glm.newton import NormalEquations
from quorumfit.models.glm.predictor import Predictor
from quorumfit.models.glm.summarize import Summarize
from quorumfit.models.glm.sums import Summary
from quorumfit.models.glm.target import Target
from quorumfit.models.glm.weighting import ResidualWeighting
from quorumfit.models.robust.cut import within
from quorumfit.models.robust.residuals import Residuals
from quorumfit.models.robust.trimming import has_normal_core


class Solution:
    """One target's parameters with baselines and aliases at zero, which changes no fitted value."""

    def __init__(
        self, equations: NormalEquations, estimate: Estimate, information: Floats, seen: Flags
    ) -> None:
        design, self.equations, self.seen = equations.design, equations, seen
        matrix = information + equations.penalty
        self.factor = factor = equations.factor(matrix, estimate.extras > 0, natural=True)
        parameters = np.append(
            [design.without_baselines(theta) for theta in estimate.thetas], estimate.extras
        )
        if len(factor.aliases):
            parameters -= equations.in_frame(
                parameters[factor.aliases] @ factor.blind_directions(matrix)
            )
        self.estimate = replace(estimate, parameters=parameters)
        self.free = np.zeros(len(design), dtype=bool)
        self.free[design.natural] = True
        self.estimable = self.free & seen
        self.estimable[factor.aliases[factor.aliases < len(design)]] = False

    def joint(self, *covariances: Floats) -> tuple[Floats, ...]:
        """Restate covariances for the thetas in the frame, if there are several predictors."""
        if self.estimate.family.n_predictors == 1:
            return ()
        return tuple(map(self._of_thetas, covariances))

    def _of_thetas(self, covariance: Floats) -> Floats:
        equations, thetas = self.equations, slice(self.equations.n_slopes)
        if len(covariance) == 0:
            return covariance
        return equations.in_frame(equations.in_frame(covariance).T)[thetas, thetas]

    def predictors(
        self, frame: Frame, by_rows: Floats, by_shards: Floats, dof: float, n_clusters: int
    ) -> list[Predictor]:
        """Return the predictors that the user sees, given covariances in the equations' basis."""
        n_terms, covariances = len(self.free), [self._of_thetas(a) for a in (by_rows, by_shards)]
        mixes = shown(self.estimate.family)

        def mixed(covariance: Floats, mix: Floats) -> Floats:
            if len(covariance) == 0:
                return covariance
            blocks = covariance.reshape((len(mix), n_terms) * 2)
            return np.einsum("a,aibj,b->ij", mix, blocks, mix)

        thetas = in_target_units(frame, mixes @ self.estimate.thetas)
        unit, flags = float(frame.target_scale[0]), (self.free, self.estimable, self.seen)
        return [
            Predictor(
                frame.origin,
                frame.scale,
                theta,
                mixed(covariances[0], mix),
                mixed(covariances[1], mix),
                unit,
                *flags,
                dof,
                n_clusters,
            )
            for theta, mix in zip(thetas, mixes, strict=True)
        ]


def in_target_units(frame: Frame, thetas: Floats) -> Floats:
    thetas = thetas * frame.target_scale[0]
    thetas[..., 0] += frame.target_origin[0]
    return thetas


class _Closing:
    """One target's pooled sums at the final estimate."""

    def __init__(
        self,
        audit: Summarize,
        target: Target,
        shares: Floats,
        kept: Flags,
        n_rows: float,
        seen: Flags,
    ) -> None:
        problem, self._target, self._shares = audit.problem, target, shares
        self._problem, self._counted = problem, shares * kept
        design = Design.of(problem.sampler.layout, problem.frame, seen)
        self.equations = NormalEquations(
            design, target.estimate.family, target.equations.ridge, audit.basis
        )
        self.information = target.quadratics.pooled(shares)[1]
        self.solution = Solution(self.equations, target.estimate, self.information, seen)
        if problem.settings.site_effects:  # A ridge would give a value to what the levels absorb.
            self.solution.estimable &= self.information.diagonal()[: len(design)] > 0
        parts = target.pooled(
            lambda s: np.array([s.loss, s.weight, s.n_counted, s.pearson, s.variances]),
            self._counted,
        )
        self.loss, self.weight, self._n_counted, self._squares, self._variances = parts.tolist()
        totals = target.pooled(lambda sums: sums.totals, self._counted)
        self.null_loss = target.estimate.family.null_loss(totals, problem.frame.centered)
        # Weights stand for copies of a row, unless their mean is below one.
        self._copies = max(problem.row_weight, n_rows) if problem.settings.has_copies else n_rows
        self._n_free = self.solution.factor.freedom(self.equations.penalty)
        n_counted = self._n_counted * self._copies
        n_levels = max(target.pooled(lambda sums: sums.n_levels, self._counted) - 1, 0)
        self.dof = n_counted - self._n_free - n_levels
        if not problem.settings.is_numeric:
            self.dof = max(self.dof, n_counted / 2)
        self._inflation = n_counted / self.dof if self.dof > 1e-6 else np.nan
        # The histogram's residuals have been stretched for the sites' levels already.
        self._table_inflation = self._inflation * (1 - n_levels / max(n_counted, 1))

    def predictors(self, is_exact: bool) -> list[Predictor]:
        """Return the predictors with sandwich covariances, by rows and by shards."""
        target, equations, factor = self._target, self.equations, self.solution.factor
        if next(iter(target.sums.values())).excess is not None:
            bread = self.information - target.pooled(lambda sums: sums.excess, self._counted)
            sharper = equations.factor(bread + equations.penalty, natural=True)
            factor = sharper if np.array_equal(sharper.aliases, factor.aliases) else factor
        inverse, meat = factor.inverse(), target.pooled(lambda sums: sums.meat, self._shares**2)
        # For labels the ridge counts as data, so that a separable term is uncertain and not exact.
        meat = (
            self._steadied(meat) if self._problem.settings.is_numeric else meat + equations.penalty
        )
        n_copies = self._copies if self._problem.settings.has_copies else 1
        by_rows = inverse @ meat @ inverse * (not is_exact) / n_copies
        n_clusters, products = self._clusters()
        by_shards = np.empty((0, 0))
        if n_clusters > 1:
            by_shards = (
                inverse @ products @ inverse * (not is_exact) * n_clusters / (n_clusters - 1)
            )
        self.joint = self.solution.joint(by_rows, by_shards)
        return self.solution.predictors(
            self._problem.frame, by_rows, by_shards, self.dof, n_clusters
        )

    def _clusters(self) -> tuple[int, Floats]:
        """Return the number of shards or sites that count, and the scatter of their scores."""
        own = [s for j, s in self._target.sums.items() if self._counted[j] and s.weight]
        count = sum(one.sites.n_clusters if one.sites else 1 for one in own)
        scores = np.reshape([one.score for one in own], (len(own), self.equations.size))
        lone = scores[[one.sites is None for one in own]]
        products = lone.T @ lone + sum(one.sites.clusters for one in own if one.sites)  # type: ignore[misc]
        return count, products - np.outer(scores.sum(axis=0), scores.sum(axis=0)) / max(count, 1)

    def _steadied(self, meat: Floats) -> Floats:
        """A fit hugs its own rows, so few cannot show their variances. Lend them the mean one."""
        design, settings = self._problem.design, self._problem.settings
        information, indicators = self.information, design.indicators
        middle = np.pad(design.middle, (0, len(design) - design.width))
        mean = meat[0, 0] / max(information[0, 0], 1e-300)
        share = min(2 * self._n_free / max(self._n_counted * self._copies, 1), 1)
        # A level's rows are fitted too closely by one row's worth, so each gets one more.
        indicators = indicators[information.diagonal()[indicators] > 0]
        typical = information[indicators] / information.diagonal()[indicators, None]
        if not settings.family.is_quadratic or settings.has_precisions:
            # There the rows of different levels carry different information.
            totals = self._target.pooled(lambda sums: sums.terms[:2].sum(axis=0), self._counted)
            counts = np.abs(totals[indicators] - totals[0] * middle[indicators]).clip(1)
            typical *= np.sqrt(information.diagonal()[indicators] / counts)[:, None]
        own = meat + mean * typical.T @ typical / self._copies
        return ((1 - share) * own + share * mean * information) * self._inflation

    def noise(self, table: Floats) -> tuple[ResidualWeighting, float, NoiseShape | None]:
        """Return the weighting in units of the residuals' scale, that scale, and their shape."""
        weighting: Any = self._target.estimate.weighting
        resolution, weight = weighting.resolution, max(self.weight, 1e-300)
        scale = expected = np.sqrt(self._variances / weight)
        if weighting.tuning == np.inf:
            scale = np.sqrt(np.nan_to_num(self._squares / weight * self._inflation))
        if scale <= 1.01 * resolution:
            return weighting, 0.0, None
        counted: Residuals = weighting.residuals(table.sum(axis=0)).below(weighting.cutoff)
        variance = weighting.variance.times(scale / expected)
        shape = None
        if not (has_normal_core(counted) and not counted.has_long_tail()):
            quantiles = counted.quantiles_by_stratum() * np.sqrt(self._table_inflation)
            shape = NoiseShape(counted.strata, quantiles / variance(counted.strata)[:, None])
        limits = {
            name: getattr(weighting, name) * expected / scale for name in ("cutoff", "tuning")
        }
        return (
            replace(
                weighting, variance=variance, resolution=resolution * scale / expected, **limits
            ),
            scale,
            shape,
        )

    def slope_information(self) -> Floats:
        """Return the information on the slopes, in the frame and in the user's unit of weight."""
        information, size = self.information, self.equations.n_slopes
        cross, own = information[:size, size:], information[size:, size:]
        loose = self.solution.estimate.extras > 0
        information = information[:size, :size]
        if loose.any():
            information = (
                information
                - cross[:, loose] @ np.linalg.pinv(own[loose][:, loose]) @ cross[:, loose].T
            )
        return self.equations.information_in_frame(information) * self._problem.weight_unit


def conclude(
    audit: Summarize, descent: Descent, answers: Answers[Summary], shard_thetas: Floats
) -> tuple[GlmFit, Check]:
    """Return the fit, and the figures by which the driver checks it."""
    problem, first = audit.problem, descent.targets[0]
    answered = np.zeros(len(descent.kept))
    answered[answers.shards] = 1
    for target in descent.targets:
        target.sums = {
            shard: target.sums[shard] for shard in answers.shards if shard in target.sums
        }
    kept = descent.kept if (descent.kept * answered).any() else answered > 0
    per_row = sum(one.n_rows for one in answers.values) / sum(one.weight for one in answers.values)
    seen = first.pooled(lambda sums: sums.terms.sum(axis=0), answered) > 0
    seen[: problem.design.width] = True
    closings = [
        _Closing(audit, target, target.quadratics.shares(kept, answered), kept, per_row, seen)
        for target in descent.targets
    ]
    estimates, scale, shape = [one.solution.estimate for one in closings], 1.0, None
    if problem.settings.is_numeric:
        weighting, scale, shape = closings[0].noise(first.table(answered * kept))
        root = np.sqrt(problem.frame.precision_unit or 1)  # The fit speaks of a weight of one.
        variance, resolution = weighting.variance.times(root), weighting.resolution * root
        weighting = replace(weighting, variance=variance, resolution=resolution)
        scale = scale * root
        estimates = [replace(estimates[0], weighting=weighting)]
    loss, null_loss = np.sum([(one.loss, one.null_loss) for one in closings], axis=0)
    mixes = np.kron(np.eye(len(closings)), shown(problem.settings.family))
    layout = problem.sampler.layout
    predictors = tuple(p for one in closings for p in one.predictors(is_exact=scale == 0))
    fit = GlmFit(
        layout=Layout(
            layout.n_numbers, layout.n_levels, layout.n_targets, derivation=layout.derivation
        ),
        frame=replace(problem.frame, precision_unit=float(problem.frame.precision_unit > 0)),
        predictors=predictors,
        estimates=tuple(estimates),
        limits=audit.limits,
        informations=np.array([one.slope_information() for one in closings]),
        ridges=np.array([one.equations.ridge * problem.weight_unit for one in closings]),
        scale=float(scale * problem.frame.target_scale[0]),
        r_squared=float(1 - loss / max(null_loss, 1e-300)) if scale else 1.0,
        noise_shape=shape,
        shard_thetas=in_target_units(problem.frame, mixes @ shard_thetas),
        joint_covariances=closings[0].joint,
    )
    is_finite = all(np.isfinite(one.theta).all() for one in fit.predictors)
    flagged = _outlier_share(audit, answers, first.table(answered))
    return fit, Check(is_finite, flagged, problem.settings.max_outliers, fit.r_squared)


def one_step_fits(targets: list[Target], has_log_link: bool) -> Floats:
    """Return each shard's own thetas, by one Newton step from the common ones."""
    fits = []
    for target in targets:
        informations, steps = target.quadratics.informations, target.quadratics.steps
        if has_log_link:  # The step is that of the mean, whose logarithm is wanted.
            with np.errstate(divide="ignore", invalid="ignore"):
                excess = np.einsum("ki,ki->k", informations[:, 0], steps) / informations[:, 0, 0]
                steps = steps * (np.log1p(excess.clip(-0.999)) / excess)[:, None]
        own = target.estimate.parameters + target.equations.in_frame(steps.T).T
        fits.append(own[:, : target.equations.n_slopes].reshape(-1, *target.estimate.thetas.shape))
    return np.concatenate(fits, axis=1)


def _outlier_share(audit: Summarize, answers: Answers[Summary], table: Floats) -> float:
    """Return the share of flagged rows, or if a majority fits only by chance, of those that miss.

    A tight minority, and the rows that happen to cross its fit, can pass for a majority.
    """
    tallies: list[Any] = [one.tally for one in answers.values]
    weights = [one.weight for one in answers.values]
    share = float(np.average([t.n_outliers / max(t.n_rows, 1) for t in tallies], weights=weights))
    weighting = audit.estimates[0].weighting
    if not isinstance(weighting, ResidualWeighting):
        return share
    sizes = table.sum(axis=(0, 1, 2))
    by_chance = sizes @ (within(2 * weighting.cutoff) - within(weighting.cutoff)) / sum(weights)
    return float(share + by_chance) if share + by_chance > 0.5 else share
