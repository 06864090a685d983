"""The generalised linear model as the driver sees it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Flags, Floats, Layout, Outcome, Question, Tally, TooFewRows
from quorumfit.models.design import Design
from quorumfit.models.glm import findings, result
from quorumfit.models.glm.descent import Descent
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.family import NumericFamily
from quorumfit.models.glm.fit import GlmFit
from quorumfit.models.glm.fusion import Estimates
from quorumfit.models.glm.gaussian import Gaussian
from quorumfit.models.glm.newton import NormalEquations
from quorumfit.models.glm.prior import ridge_of
from quorumfit.models.glm.problem import NO_TIES, Problem, Settings, Ties
from quorumfit.models.glm.refinement import Refinement
from quorumfit.models.glm.sites import findings as site_findings
from quorumfit.models.glm.sites.effects import with_site_effects
from quorumfit.models.glm.start import N_FUSED, Opinion, Proposal, Propose, Vote, candidates
from quorumfit.models.glm.summarize import Summarize
from quorumfit.models.glm.sums import Summary
from quorumfit.models.glm.tuning import STANDARD_TUNING, Tuner
from quorumfit.models.glm.weighting import LabelWeighting, ResidualWeighting
from quorumfit.models.robust import vote
from quorumfit.models.robust.cut import normal_cutoff
from quorumfit.models.robust.leverage import Limits
from quorumfit.models.robust.majority import Majority
from quorumfit.models.robust.residuals import VarianceFunction, strata_of
from quorumfit.models.robust.spread import agreed_limits
from quorumfit.models.sampling import Sampler, credited, sample_size, sample_weights
from quorumfit.models.survey import Sketch, Survey
from quorumfit.numerics.quantiles import pooled_sketches, weighted_median

#: Labels are scored as if at least this share of the rarest class's were given at random.
_LEAST_NOISE = 0.01
#: With half of the rows lost, a right fit's loss is still less than this many times any other's.
_OUTVOTED = 2.0
#: A cluster is the sharper account of the same rows, so it loses only to this many times as many.
_MORE_FAR_ROWS = 1.05
#: About the standard deviation of a B-spline's column.
_SPLINE_SCALE = 0.25


class GlmModel:
    """The coordinator's side of one fit. `names` has one entry a term."""

    def __init__(
        self, settings: Settings, layout: Layout, names: list[str], n_shards: int, seed: int
    ) -> None:
        unit = layout.max_weight * settings.has_precisions
        layout = replace(layout, max_weight=1.0) if unit else layout
        self._settings, self._layout, self._names = settings, layout, names
        self._n_shards = n_shards
        size = sample_size(layout, n_shards, whole=not settings.refine)
        self._survey = Survey(Sampler(layout, size, seed, settings.site_effects, unit), n_shards)
        self._standings: list[vote.Standing] = []

    def survey(self) -> Survey:
        return self._survey

    def propose(self, surveys: Answers[Sketch]) -> Propose:
        settings, layout = self._settings, self._layout
        frame = self._survey.agree(surveys, centered=settings.fit_intercept)
        frame = frame if settings.family.is_quadratic else frame.with_raw_targets()
        # A median deviation near zero would make the shard at a spline's end seem to lie far out.
        splines = list(layout.derivation.splines)
        frame.scale[splines], frame.tied[splines] = _SPLINE_SCALE, False
        weights, ties = credited(surveys), NO_TIES
        row_weight = float(
            weighted_median(np.array([s.row_weight for s in surveys.values]), weights)
        )
        if isinstance(family := settings.family, NumericFamily):
            sketches = [one.quantiles[:, layout.n_numbers] for one in surveys.values]
            targets, shares = pooled_sketches(sketches, weights)
            with np.errstate(over="ignore"):
                targets = (targets - frame.target_origin[0]) * (1 / frame.target_scale[0])
            self._settings = settings = replace(settings, family=family.adapted(targets, shares))
            if settings.screens_leverage:
                ties = Ties.of(targets.clip(-1e30, 1e30), shares, settings.family)
        design, n_rows = Design.of(layout, frame), float(weights.sum()) / row_weight
        self._problem = Problem(
            settings, frame, design, self._survey.sampler, row_weight, n_rows, ties
        )
        self._alpha = None if settings.alpha is None else settings.alpha / self._problem.weight_unit
        self._ridge = ridge_of(design, frame, self._alpha)
        return Propose(
            self._problem, self._ridge, self._n_shards, sample_size(layout, self._n_shards)
        )

    def fuse(self, proposals: Answers[Proposal]) -> None:
        estimates, heard = self._read(proposals)
        able = self._able(heard) if self._able(heard).any() else np.ones(len(heard), dtype=bool)
        estimates, fused = estimates.among(able), []
        for own in np.split(estimates.thetas, self._settings.n_targets, axis=1):
            one = replace(estimates, thetas=own)
            fused.append(one.median() if self._settings.fusion == "median" else one.mean())
        thetas, self._limits = np.concatenate(fused), Limits.none(self._problem.design)
        if self._settings.is_numeric:
            scales = np.array([one.scale for one in heard])[able]
            weighting = self._trimmed(thetas[0], float(weighted_median(scales, estimates.weights)))
            start = [
                Estimate(0, self._settings.family, thetas[0], weighting, self._slope_errors(0))
            ]
        else:
            start = self._label_estimates(thetas)
        self._begin([start], None)

    def nominate(self, proposals: Answers[Proposal]) -> Vote:
        estimates, heard = self._read(proposals)
        problem, settings = self._problem, self._settings
        limits = [Limits.none(problem.design)]
        if settings.screens_leverage:
            n_sampled = np.array([one.n_sampled for one in heard], dtype=np.float64)
            weights = sample_weights(estimates.weights, n_sampled)
            rest = weights, n_sampled, self._metric, settings.max_outliers
            spreads: Any = [one.spread for one in heard]
            unmeasured, derivation = problem.frame.tied.copy(), self._layout.derivation
            unmeasured[[*derivation.hidden, *derivation.bent]] = True
            limits = [agreed_limits(problem.design, unmeasured, spreads, *rest)]
            if settings.is_numeric and self._majority.has_few_rows:
                limits = [limits[0].for_few_rows()]
            elif len(limits[0].axes):
                spreads = [replace(one, axes=one.axes[:0]) for one in spreads]
                limits.append(agreed_limits(problem.design, unmeasured, spreads, *rest))
        if self._layout.derivation.has_curves:  # Extending them could not show far rows to be real.
            limits = [replace(limits[0], distance=np.inf)]
        self._vote = Vote(
            problem, candidates(estimates, heard, settings.fusion), tuple(limits), self._n_shards
        )
        return self._vote

    def elect(self, opinions: Answers[Opinion]) -> Question[Any]:
        settings, near = self._settings, [one.near for one in opinions.values]
        if settings.site_effects and not any(one.density for one in near):
            raise TooFewRows(
                "No site has two complete rows, and slopes within sites need some that do. Pass "
                "coarser shards=, or do without site effects."
            )
        self._limits = (
            self._confirmed(opinions) if settings.screens_leverage else self._vote.limits[0]
        )
        loss = self._majority.loss if settings.is_numeric else _root_mean_square
        rules = opinions.n_rows, loss, N_FUSED if self._n_shards > 1 else 1, opinions.verified
        self._standings = vote.count(near, *rules)
        if settings.is_numeric and any(
            one.everyone.density > one.near.density for one in opinions.values
        ):
            # A tight cluster can make the good rows look far out, and so win among the near ones.
            overall = vote.count([one.everyone for one in opinions.values], *rules)
            self._standings = vote.overruled(self._standings, overall, _OUTVOTED)
        self._fitted = pooled_sketches([one.fitted for one in opinions.values], opinions.n_rows)
        return self._start_from(self._standings[0])

    def _confirmed(self, opinions: Answers[Opinion]) -> Limits:
        """Rows that are scattered far out can pass for clusters, along which no distance is taken.

        So the limits without clusters are taken if they show that more rows lie past a gap.
        """
        by_limits = list(zip(*(one.outskirts for one in opinions.values), strict=True))
        weights = sample_weights(
            opinions.n_rows, np.array([one.n_rows for one in by_limits[0]], float)
        )
        (first, n_first), *others = (
            limits.confirmed(list(seen), weights, self._settings.max_outliers)
            for limits, seen in zip(self._vote.limits, by_limits, strict=True)
        )
        return next((one for one, n_far in others if n_far > _MORE_FAR_ROWS * n_first), first)

    def refine(self, summaries: Answers[Any]) -> Question[Any] | None:
        return self._refinement.question if self._refinement.advance(summaries) else None

    def audit(self, with_mask: bool) -> Summarize:
        self._audit = self._refinement.audit(with_mask)
        return self._audit

    def conclude(self, audits: Answers[Summary]) -> Outcome[GlmFit]:
        refinement = self._refinement
        refinement.absorb(audits)
        descent = refinement.descent
        is_bundled = bool(self._layout.bundles)
        tallies: Any = {j: one.tally for j, one in zip(audits.shards, audits.values, strict=True)}
        own_fits = self._shard_thetas[:0] if is_bundled else self._own_fits(tallies)
        fit, check = result.conclude(self._audit, descent, audits, own_fits)
        if self._settings.site_effects:
            fit = with_site_effects(fit, descent)
        n_rows = sum(tally.n_rows for tally in tallies.values())
        n_off = sum(tally.n_outliers for tally in tallies.values())
        notes = findings.degeneracies(fit, self._names, n_rows, n_off)
        if self._settings.refine and not (self._layout.is_dealt or self._settings.site_effects):
            notes += site_findings.variety(descent, fit)
        if is_bundled:
            sites = site_findings.site_tallies(descent, tallies, fit)
            return Outcome(fit, tallies, {}, notes, check, sites)
        rejected = self._profiles.reasons(tallies, descent.kept, fit, self._names)
        return Outcome(
            fit, tallies, rejected | site_findings.absurd_levels(descent, fit), notes, check
        )

    def _own_fits(self, tallies: Mapping[int, Tally]) -> Floats:
        """Return the shards' proposals, or else one-step fits, or else NaN.

        Under a log link the proposals are fits to the targets' logarithms, and aim at another mean.
        """
        targets, has_log_link = self._refinement.descent.targets, self._settings.has_log_link
        if has_log_link and self._n_shards > 1:
            return result.one_step_fits(targets, has_log_link)
        own = self._shard_thetas.copy()
        unheard = [
            j
            for j, one in tallies.items()
            if j not in self._profiles and 2 * one.n_outliers < one.n_rows
        ]
        if unheard:
            own[unheard] = result.one_step_fits(targets, has_log_link)[unheard]
        return own

    def resume(self) -> Question[Any] | None:
        return self._refinement.question if self._refinement.step() else None

    def start_anew(self) -> Question[Any] | None:
        """Go on from the best candidate whose fitted values are not those of an earlier start."""
        first, *others = self._standings
        offsets = self._vote.candidates - self._vote.candidates[first.candidate]
        distances = np.sqrt(np.einsum("cdi,cdi->c", offsets @ self._metric, offsets).clip(0))
        others = [one for one in others if distances[one.candidate] > first.loss]
        # A far looser fit passes the check only by taking the outliers in.
        others = [one for one in others if one.loss <= _OUTVOTED * first.loss]
        if len(self._limits.axes):
            self._limits = self._limits.without_clusters()  # They may have been the good rows.
        else:
            self._standings = others
        return self._start_from(self._standings[0]) if self._standings else None

    def _read(self, proposals: Answers[Proposal]) -> tuple[Estimates, list[Proposal]]:
        """Learn from the proposals what the later rounds need, and return those with rows."""
        problem, design, weights = self._problem, self._problem.design, credited(proposals)
        heard = [proposals.values[j] for j in np.flatnonzero(weights)]
        shards, weights = np.array(proposals.shards)[weights > 0], weights[weights > 0]
        self._n_sampled = n_sampled = sum(one.n_sampled for one in heard)
        if n_sampled < len(design.natural) and self._settings.is_numeric and not self._alpha:
            raise TooFewRows(
                f"There are {len(design.natural)} coefficients but fewer complete rows "
                f"(n_samples={n_sampled}), so no fit is determined. Use fewer features, or a "
                "ridge penalty: alpha > 0."
            )
        thetas = np.array([one.thetas[0] for one in heard])
        grams = np.array([one.gram for one in heard])
        estimates = Estimates(design, thetas, grams, weights, self._ridge / problem.n_rows)
        self._metric = estimates.metric / max(estimates.metric[0, 0], 1e-300)
        self._ridge = ridge_of(design, problem.frame, self._alpha, self._metric)
        n_free = design.freedom(estimates.metric, estimates.ridge)
        self._majority = Majority(n_sampled, n_free, self._settings.max_outliers)
        self._totals = np.tensordot(weights / weights.sum(), [one.totals for one in heard], 1)
        self._shard_thetas = np.full((self._n_shards, *thetas.shape[1:]), np.nan)
        self._shard_thetas[shards[self._able(heard)]] = thetas[self._able(heard)]
        self._profiles = findings.Profiles(shards, grams, self._metric, self._settings.site_effects)
        return estimates, heard

    def _able(self, proposals: list[Proposal]) -> Flags:
        """Flag the shards with enough rows for a robust fit of their own."""
        least = 1 + min(2 * self._majority.n_free, 9 * (1 + self._layout.n_numbers))
        return np.array([one.n_sampled > least * self._settings.is_numeric for one in proposals])

    def _start_from(self, standing: vote.Standing) -> Question[Any]:
        settings, problem, majority = self._settings, self._problem, self._majority
        thetas = self._vote.candidates[standing.candidate]
        if not settings.is_numeric:
            self._begin([self._label_estimates(thetas)], None)
            return self._refinement.question
        theta, pooled = thetas[0], (standing.ordered, standing.shares)
        s_scale = None
        if self._n_sampled > 0.99 * problem.n_rows and (
            settings.always_trim or majority.has_few_rows
        ):
            s_scale = min(majority.s_scale(one.ordered, one.shares) for one in self._standings)
        tuner = Tuner(
            replace(majority, n_rows=max(problem.n_rows, majority.n_rows)),
            s_scale,
            settings.always_trim,
            has_own_variance=settings.has_log_link,
        )
        trimmed = self._trimmed(theta, majority.scale(*pooled) if s_scale is None else s_scale)
        weightings = [trimmed]
        if not settings.always_trim and majority.lost:
            plain = tuner.first_plain(trimmed, standing.residuals, standing.shares, self._n_sampled)
            weightings = [plain] if len(problem.ties.atoms) else [plain, trimmed]
        fitted, shares = self._fitted[0][:, standing.candidate], self._fitted[1]
        strata = strata_of(fitted, shares, min(problem.n_rows, self._n_sampled))
        # A row's information on its predictor, which under a log link grows with its mean.
        typical = weighted_median(fitted, shares).reshape(1, 1)
        curvature = settings.family.likelihood(typical, typical, np.empty(0)).curvature(0, 0)
        errors = self._slope_errors(trimmed.variance.scales[0] ** 2 / curvature.item())
        weightings = [replace(one, strata=strata) for one in weightings]
        self._begin(
            [[Estimate(0, settings.family, theta, one, errors)] for one in weightings], tuner
        )
        return self._refinement.question

    def _trimmed(self, theta: Floats, scale: float) -> ResidualWeighting:
        problem, resolution = self._problem, self._problem.resolution(theta)
        variance = VarianceFunction.constant(
            max(scale, resolution, problem.ties.least_scale, problem.ties.blur / 4)
        )
        limits = (
            (normal_cutoff(problem.n_rows), STANDARD_TUNING)
            if self._majority.lost
            else (np.inf, np.inf)
        )
        return ResidualWeighting(variance, *limits, resolution, np.zeros(1), problem.ties)

    def _label_estimates(self, thetas: Floats) -> list[Estimate]:
        settings, estimates = self._settings, []
        shares = self._totals.clip(0) + 0.5 / self._n_sampled
        given = (
            1 / shares / shares.shape[1]
            if isinstance(settings.class_weights, str)
            else settings.class_weights
        )
        for at, own in enumerate(np.split(thetas.copy(), settings.n_targets)):
            weights = np.ones(shares.shape[1]) if given is None else given[at]
            # Shards fit without class weights, whose effect is to move the intercepts.
            own[:, 0] += settings.fit_intercept * np.log(
                weights[1:].clip(1e-12) / weights[:1].clip(1e-12)
            )
            weighting = LabelWeighting(weights, _LEAST_NOISE * shares[at].min())
            estimates.append(
                Estimate(
                    at,
                    settings.family,
                    own.ravel(),
                    weighting,
                    self._slope_errors(2 / shares[at].min()),
                )
            )
        return estimates

    def _slope_errors(self, dispersion: float) -> Floats:
        """Return roughly how uncertain the slopes of a start are."""
        problem = self._problem
        if not self._settings.screens_leverage:
            return np.zeros((problem.design.width, 0))
        equations = NormalEquations(problem.design, Gaussian(), self._ridge / problem.n_rows)
        factor = equations.factor(self._metric + equations.penalty)
        errors = equations.slope_errors(factor) * np.sqrt(
            dispersion / min(self._n_sampled, problem.n_rows)
        )
        return np.hstack([errors, equations.unseen(factor, self._metric)])

    def _begin(self, starts: list[list[Estimate]], tuner: Tuner | None) -> None:
        problem, shared = self._problem, (self._ridge, self._metric, tuner, self._n_shards)
        descents = [Descent(problem, estimates, *shared) for estimates in starts]
        self._refinement = Refinement(problem, descents, self._limits, self._n_sampled)


def _root_mean_square(ordered: Floats, shares: Floats) -> float:
    return float(np.sqrt(shares @ ordered**2))
