"""A finished fit, and what it says of rows. Workers run this without scikit-learn."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
from scipy.special import stdtrit

from quorumfit.contracts import UNSEEN, Block, Floats, Ints, Layout
from quorumfit.models.design import Design
from quorumfit.models.frame import Frame, log_exposures
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.multinomial import Multinomial
from quorumfit.models.glm.predictor import Predictor
from quorumfit.models.robust.leverage import Limits
from quorumfit.models.robust.residuals import NORMAL_SCORES, VarianceFunction

_PIECE_CELLS = 200_000


def shown(family: Any) -> Floats:
    """Return the predictors that the user sees, per unit of each of the family's."""
    return family.logits if isinstance(family, Multinomial) else np.ones((1, 1))


@dataclass(frozen=True)
class NoiseShape:
    """Quantiles of the residuals at some fitted values, all in the frame's units."""

    fitted: Floats
    quantiles: Floats  # (len(fitted), len(NORMAL_SCORES)), in scales of the variance function

    def at(self, score: float, fitted: Floats) -> Floats:
        """Return the quantile at a normal score. Past the table it grows as a normal's does."""
        inside = float(np.clip(score, NORMAL_SCORES[0], NORMAL_SCORES[-1]))
        known = [np.interp(inside, NORMAL_SCORES, row) for row in self.quantiles]
        return np.interp(fitted, self.fitted, known) + (score - inside)


@dataclass(frozen=True)
class GlmFit:
    """All that a fitted regression or classifier knows."""

    layout: Layout
    frame: Frame
    predictors: tuple[Predictor, ...]  # one, or for several classes or tags one each
    estimates: tuple[Estimate, ...]  # the same by target, in the frame's units, with the weighting
    limits: Limits
    informations: Floats  # (n_targets, n_slopes, n_slopes), in the user's unit of weight
    ridges: Floats  # (n_targets, n_terms), likewise
    scale: float  # of the residuals, in the target's units. Zero for an exact fit, one for labels.
    r_squared: float  # the share of the deviance that the fit explains
    noise_shape: NoiseShape | None  # None if the noise is normal
    shard_thetas: Floats  # (n_shards, len(predictors), n_terms): each one's own fit, or NaN
    #: With site effects: the variance of each site's level, and then of a new site's, in the frame.
    site_variances: Floats | None = None
    #: For several classes, that of all their thetas: with rows independent, and with shards.
    joint_covariances: tuple[Floats, ...] = ()
    level_rows: tuple[Floats, ...] = ()  # for each category, its levels' rows if they are known

    @cached_property
    def design(self) -> Design:
        return Design.of(self.layout, self.frame)

    @property
    def cutoff(self) -> float:
        return self.estimates[0].weighting.cutoff

    @cached_property
    def level_shares(self) -> Floats:
        """By term, a level's share of its category's rows, or failing those of its information."""
        shares, seen = np.zeros(len(self.design)), self.predictors[0].seen
        for span, rows in zip_longest(self.design.levels, self.level_rows, fillvalue=()):
            own = (rows if np.any(rows) else self.informations[0].diagonal()[span]) * seen[span]
            own = own if own.sum() > 0 else seen[span]
            shares[span] = own / max(own.sum(), 1e-300)
        return shares

    def _predict(self, predictor: Predictor, block: Block) -> Floats:
        return predictor.predict(self.design.levels, self.level_shares, block)

    @cached_property
    def site_effects(self) -> Floats:
        """A row for each predictor and a column for each site, then zeros for any other site."""
        own = [shown(e.family) @ e.site_levels for e in self.estimates if e.site_levels is not None]
        effects = np.vstack(own) if own else np.empty((len(self.predictors), 0))
        return np.pad(effects * self.predictors[0].unit, ((0, 0), (0, 1)))

    def _offsets(self, block: Block) -> Any:
        """Return what each row's site and exposure add to its predictors."""
        offsets: Any = 0.0
        if block.sites is not None and self.site_variances is not None:
            offsets = self.site_effects.T[block.sites[block.rows]]
        if block.exposures is not None:
            offsets = offsets + log_exposures(block.exposures[block.rows])[:, None]
        return offsets

    def linear(self, block: Block) -> Floats:
        """Return a column for each predictor."""
        columns = [self._predict(one, block) for one in self.predictors]
        logits = columns[0][:, None] if len(columns) == 1 else np.array(columns).T
        if np.isnan(logits).any():
            # A finite cell can overflow. The frame clips it, as it did in the fit.
            lost = np.flatnonzero(np.isnan(logits).any(axis=1))
            chunk = self.frame.present(block, block.rows[lost])
            thetas = np.array([np.where(one.seen, one.theta, np.nan) for one in self.predictors])
            is_complete = ~np.isnan(chunk.leverage)
            logits[lost[is_complete]] = self.design.matvec(chunk, thetas).T[is_complete]
        return (
            logits
            if block.sites is None and block.exposures is None
            else logits + self._offsets(block)
        )

    def means(self, block: Block) -> Floats:
        """Return a regression's predictions."""
        predicted = self._predict(self.predictors[0], block)
        if block.sites is not None or block.exposures is not None:
            predicted += np.ravel(self._offsets(block))
        return self.estimates[0].family.mean(predicted)  # type: ignore[attr-defined]

    def covariance(self, terms: Ints, clustered: bool) -> Floats:
        """Return that of some terms' coefficients, predictor by predictor; NaN where unknown."""
        first, count, size = self.predictors[0], len(self.predictors), len(terms)
        whole = np.full((count, size, count, size), np.nan)
        if self.joint_covariances:
            mixes = shown(self.estimates[0].family)
            joint = self.joint_covariances[clustered].reshape(
                (mixes.shape[1], len(first.theta)) * 2
            )
            for a, b in np.ndindex(count, count):
                own = np.einsum("a,aibj,b->ij", mixes[a], joint, mixes[b])
                whole[a, :, b] = first.in_units(own)[np.ix_(terms, terms)]
            if self.site_variances is not None and terms[0] == 0:  # Typical levels are found apart.
                whole[:, 0] = whole[..., 0] = np.nan
        for a, one in enumerate(self.predictors):
            own = one.in_units(one.cluster_covariance if clustered else one.covariance)
            whole[a, :, a] = own[np.ix_(terms, terms)]
        return whole.reshape(count * size, -1)

    def pairs(self, block: Block) -> Floats:
        """Return each row's target and prediction."""
        return np.column_stack([block.targets[block.rows, 0], self.means(block)])

    def outlier_scores(self, block: Block) -> Floats:
        """Return each row's largest score over the targets; NaN for an incomplete row."""
        pieces = [np.empty(0)]
        for chunk in self.frame.split([block]):
            far = self.limits.far_rows(self.design, chunk)
            scores = [
                e.outlier_scores(
                    e.judge(e.rows(self.design, chunk), chunk, far, self.limits.is_normal)
                )
                for e in self.estimates
            ]
            pieces.append(np.where(np.isnan(chunk.leverage), np.nan, np.max(scores, axis=0)))
        return np.concatenate(pieces)

    def intervals(self, level: float, block: Block) -> Floats:
        """Return limits that hold a new clean target with the chance `level`."""
        (predictor,), starts = self.predictors, self.design.starts
        predicted, unit = self.means(block), predictor.unit
        block, between_levels = self._without_unseen(block)
        weighting: Any = self.estimates[0].weighting
        variance: VarianceFunction = weighting.variance.times(self.scale > 0)
        width, variances = float(stdtrit(predictor.dof, (1 + level) / 2)), np.empty(len(predicted))
        size = max(_PIECE_CELLS // (self.design.width * (1 + len(starts))), 1)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            for start in range(0, len(predicted), size):
                rows = block.rows[start : start + size]
                levels = block.codes[rows].clip(0) + starts
                variances[start : start + size] = predictor.variances(block.numbers[rows], levels)
            variances += between_levels
            if self.site_variances is not None:
                variances += self.site_variances[
                    -1 if block.sites is None else block.sites[block.rows]
                ]
            fitted, limits = (predicted - self.frame.target_origin[0]) / unit, []
            scales, shape = variance(fitted), self.noise_shape
            if weighting.log_ratios is not None:
                unlabelled = replace(block, targets=np.zeros((len(block.numbers), 1)))
                scales *= np.concatenate(
                    [weighting.level_ratios(self.design, c) for c in self.frame.split([unlabelled])]
                )
            for side in (-width, width):
                noise = scales * (side if shape is None else shape.at(side, fitted))
                margin = np.sqrt(noise**2 + width**2 * variances.clip(0)) - np.abs(noise)
                limits.append(predicted + unit * (noise + np.sign(side) * margin))
        return np.column_stack(limits)

    def _without_unseen(self, block: Block) -> tuple[Block, Any]:
        """Let the commonest level stand for an unseen one, and add the variance of the effects."""
        if not (is_unseen := block.codes == UNSEEN).any():
            return block, 0.0
        (predictor,), shares, levels = self.predictors, self.level_shares, self.design.levels
        effects = predictor.theta / predictor.unit
        variances = [np.cov(effects[at], aweights=shares[at], ddof=0) for at in levels]
        codes = np.where(is_unseen, [shares[at].argmax() for at in levels], block.codes)
        return replace(block, codes=codes.astype(np.int32)), is_unseen[block.rows] @ variances
