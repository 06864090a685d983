"""Pools and judges whole regressions, for streams. Each is a quadratic model of its rows' loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints, Layout
from quorumfit.models.consensus import Jury
from quorumfit.models.frame import Frame
from quorumfit.models.linear.fit import LinearFit
from quorumfit.models.linear.fusion import Estimates
from quorumfit.models.linear.pool import Pool
from quorumfit.models.linear.terms import Terms, stretch
from quorumfit.models.regression.census import outlier_cutoff
from quorumfit.models.regression.result import RegressionFit
from quorumfit.numerics.quantiles import weighted_median

# A fit this far from the typical one is absurd anyway, and clipping it prevents overflow.
_ABSURD = 1e30
_LOUDEST = 1e4


@dataclass(frozen=True)
class _Aligned:
    """Several fits in the coordinates of the typical one."""

    frame: Frame
    terms: Terms
    seen: Flags
    thetas: Floats
    grams: Floats
    meats: Floats
    scales: Floats
    resolution: float

    def pulls(self, theta: Floats) -> Floats:
        """Return the gradient of each fit's own rows at theta, without the ridge."""
        own = stretch(self.grams, self.thetas - theta)
        return own + self.terms.ridge * self.thetas


@dataclass(frozen=True)
class RegressionPooling:
    """The `Pooling` of regressions."""

    layout: Layout
    fit_intercept: bool
    alpha: float

    def judge(self, fits: Sequence[RegressionFit], n_rows: Floats) -> tuple[Flags, Floats]:
        if len(fits) == 1:
            return np.ones(1, dtype=bool), np.zeros((1, 1))
        aligned = self._align(fits)
        terms, grams = aligned.terms, aligned.grams
        estimates = Estimates(terms, aligned.thetas, grams / n_rows[:, None, None], n_rows)
        # The informed median can follow a far cluster, so the plain one stands against it.
        median = estimates.median()
        theta = min(
            (estimates.informed_median(median), median),
            key=lambda start: float(weighted_median(estimates.distances(start), n_rows)),
        )
        factors = [terms.factor(gram) for gram in grams]
        wishes = np.array([f.solve(g) for f, g in zip(factors, aligned.pulls(theta), strict=True)])
        typical = max(float(weighted_median(aligned.scales, n_rows)), aligned.resolution)
        row_weights = grams[:, 0, 0] / n_rows
        variances = np.clip(aligned.scales, typical, 2 * typical) ** 2 * row_weights
        dof = np.array([factor.rank for factor in factors], dtype=np.float64)
        jury = Jury(dof, n_rows, n_rows, np.ones(len(fits), dtype=bool))
        # Beside a batch of absurdly far rows, rounding would lose all the others.
        grams = grams * np.minimum(_LOUDEST * estimates.voice / n_rows, 1)[:, None, None]
        # Groups are made of batches that are alike, so they fall into camps without any lie.
        kept, _ = Pool(terms, theta, grams, wishes, 0.0).judge(jury, variances, seeks_bloc=False)
        metric = terms.factor(estimates.metric)
        return kept, wishes[:, metric.order] @ metric.root.T

    def pool(self, fits: Sequence[RegressionFit]) -> RegressionFit:
        aligned = self._align(fits)
        frame, terms, gram = aligned.frame, aligned.terms, aligned.grams.sum(axis=0)
        weights, unit = aligned.grams[:, 0, 0], float(frame.target_scale[0])
        theta = terms.without_baselines(aligned.thetas[weights.argmax()])
        gradient = aligned.pulls(theta).sum(axis=0) - terms.ridge * theta
        theta = theta + terms.factor(gram, 1.0).solve(gradient)
        theta, factor, free, estimable = terms.identify(theta, gram)
        inverse, offsets = factor.inverse(), aligned.thetas - theta
        between = np.einsum("ki,kij,kj->", offsets, aligned.grams, offsets, optimize=True)
        spent = sum(fit.linear.estimable.sum() for fit in fits) - factor.rank
        dof = sum(fit.linear.dof for fit in fits) + spent
        # Each scale allows for its own fit's parameters, which pooling gives back.
        within = weights @ aligned.scales**2 * (1 - spent / max(dof, spent + 1))
        scale = float(np.sqrt((within + max(between, 0)) / weights.sum()))
        scale *= scale > aligned.resolution
        centred = theta.copy()
        centred[0] -= frame.centered * gram[0] @ theta / gram[0, 0]
        explained = centred @ gram @ centred
        linear = LinearFit(
            origin=frame.origin,
            scale=frame.scale,
            theta=theta * unit,
            covariance=inverse @ aligned.meats.sum(axis=0) @ inverse,
            cluster_covariance=np.full_like(inverse, np.nan),
            unit=unit,
            free=free,
            estimable=estimable,
            seen=aligned.seen,
            dof=float(dof),
            n_clusters=0,
        )
        return RegressionFit(
            linear=linear,
            scale=scale * unit,
            resolution=aligned.resolution * unit,
            center=frame.center,
            cutoff=max(outlier_cutoff(dof), *(fit.cutoff for fit in fits)),
            r_squared=float(explained / (explained + weights.sum() * scale**2)) if scale else 1.0,
            information=gram,
            shard_thetas=np.empty((0, len(terms))),
        )

    def _align(self, fits: Sequence[RegressionFit]) -> _Aligned:
        weights = np.array([fit.information[0, 0] for fit in fits])

        def typical(values: list[Floats] | list[float]) -> Floats:
            return weighted_median(np.array(values), weights)

        center, scale = typical([f.center for f in fits]), typical([f.linear.scale for f in fits])
        unit = float(typical([fit.linear.unit for fit in fits]))
        tied = np.zeros(len(center), dtype=bool)
        frame = Frame(center, scale, tied, np.zeros(1), np.array([unit]), self.fit_intercept)
        seen = np.any([fit.linear.seen for fit in fits], axis=0)
        terms = Terms.of(self.layout, frame, self.alpha, seen)
        with np.errstate(over="ignore"):
            restated = [_restate(fit, frame, self.alpha) for fit in fits]
            scales = np.array([min(fit.scale / unit, _ABSURD) for fit in fits])
        thetas, grams, meats = map(np.array, zip(*restated, strict=True))
        resolution = float(typical([fit.resolution for fit in fits])) / unit
        return _Aligned(frame, terms, seen, thetas, grams, meats, scales, resolution)


def _restate(fit: RegressionFit, frame: Frame, alpha: float) -> tuple[Floats, Floats, Floats]:
    """Return a fit's theta, Gram matrix and meat in another frame."""
    linear, numbers = fit.linear, np.arange(1, 1 + len(frame.scale))
    ratio = (linear.scale / frame.scale).clip(1 / _ABSURD, _ABSURD)
    shift = ((linear.origin - frame.origin) / frame.scale).clip(-_ABSURD, _ABSURD)
    change = np.eye(len(linear.theta))
    change[numbers, numbers], change[numbers, 0] = ratio, shift
    theta = (linear.theta / frame.target_scale[0]).clip(-_ABSURD, _ABSURD)
    theta[numbers] /= ratio
    theta[0] -= theta[numbers] @ shift
    ridge = np.full(len(theta), alpha)
    ridge[0], ridge[numbers] = 0, alpha / linear.scale.clip(1e-100, 1e100) ** 2
    bread = (
        change
        @ (fit.information + np.diag(ridge))
        * min(linear.unit / frame.target_scale[0], _ABSURD)
    )
    meat = bread @ np.nan_to_num(linear.covariance) @ bread.T
    return theta.clip(-_ABSURD, _ABSURD), change @ fit.information @ change.T, meat


def widen(fit: RegressionFit, positions: Ints, n_terms: int) -> RegressionFit:
    """Move a fit's terms to `positions` among more of them. The new ones are unseen levels."""

    def spread(array: Any) -> Any:
        wide = np.zeros((n_terms,) * array.ndim, array.dtype)
        wide[np.ix_(*[positions] * array.ndim)] = array
        return wide

    arrays = ("theta", "covariance", "cluster_covariance", "free", "estimable", "seen")
    linear = replace(fit.linear, **{name: spread(getattr(fit.linear, name)) for name in arrays})
    shard_thetas = np.empty((0, n_terms))
    return replace(
        fit, linear=linear, information=spread(fit.information), shard_thetas=shard_thetas
    )
