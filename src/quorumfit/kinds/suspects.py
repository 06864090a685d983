"""Which cells make a row an outlier, by the model's own lights.

A cell's score is signed, and past ±1 if the cell is to blame.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from quorumfit.contracts import Block, Floats
from quorumfit.estimators.formula import fitted_targets, own_numbers
from quorumfit.models.robust.clusters import HALFWAY
from quorumfit.models.robust.leverage import TAIL
from quorumfit.numerics.cell_residuals import cell_residuals
from quorumfit.numerics.standardize import LARGEST
from quorumfit.records import LinearRecord

#: One normal cell in 2,000 lies this many deviations out.
_UNUSUAL = 3.5
#: A feature this many scales out is blamed, if its row fits far better with an ordinary one.
_OUTER, _ORDINARY = 2.5, (-1.0, 0.0, 1.0)
#: Where a fit set no limit, no cell is wild within this many scales.
_ABSURD = 100.0
#: Added to correlations, so that an exact relation among columns has an inverse.
_RIDGE = 1e-4
#: Setting cells aside one by one costs up to the fourth power of the columns. Among more than
#: these, one wrong cell moves the predictions of the others too little for that to matter.
_MOST_COLUMNS = 60


class LinearSuspects:
    """Blames the features that lie far out and spoil the fit of their row, or else the target."""

    def __init__(self, model: Any, fit: LinearRecord) -> None:
        self._model, self._fit, self._own = model, fit, own_numbers(model.schema_)
        self._center, self._scale = fit.scaling.center[self._own], fit.scaling.scale[self._own]

    def wildness(self, block: Block) -> Floats:
        """Return the numeric features as multiples of their limits, which need no target."""
        return self._standardized(block) / self._limits()

    def scores(self, outliers: Block) -> Floats:
        """Return the scores of the numeric features, and then of the targets."""
        model, z = self._model, self._standardized(outliers)
        sizes, misfit = np.abs(z), model.outlier_scores(outliers, None)
        is_farthest = sizes == sizes.max(axis=1, keepdims=True, initial=_OUTER)
        are_far = is_farthest | (sizes > _UNUSUAL)
        trials = (
            np.where(are_far, self._center + at * self._scale, outliers.numbers) for at in _ORDINARY
        )
        without = np.min(
            [model.outlier_scores(replace(outliers, numbers=x), None) for x in trials], 0
        )
        is_helped = (without <= model.cutoff_) | (without < misfit / 2)
        features = np.where(is_helped[:, None] & is_farthest, z / _OUTER, z / self._limits())
        has_none = ~(np.abs(features) > 1).any(axis=1)
        features[has_none] = self._beside_others(z[has_none], features[has_none])
        has_none = ~(np.abs(features) > 1).any(axis=1)
        with np.errstate(all="ignore"):
            excess = np.where(has_none, (misfit / model.cutoff_).clip(max=LARGEST), 0)
        return np.hstack([features, self._target_signs(outliers) * excess[:, None]])

    def _standardized(self, block: Block) -> Floats:
        return _standardized(block.numbers, self._center, self._scale)

    def _limits(self) -> Floats:
        """Return the fit's limits, in scales. A column whose far cells proved real has none.

        There a cell is wild if its square exceeds those of all fitted rows together.
        """
        fit, n_numbers = self._fit, len(self._fit.scaling.scale)
        squares = fit.responses[0].information.diagonal()[: 1 + n_numbers]
        with np.errstate(all="ignore"):
            reach = np.fmax(np.sqrt(self._model.n_rows_ * squares[1:] / squares[0]), _ABSURD)
        limits = fit.leverage.cell_cutoffs if fit.leverage else np.inf
        return np.where(
            np.isfinite(limits), limits, np.inf if fit.site_variances is not None else reach
        )[self._own]

    def _beside_others(self, z: Floats, scores: Floats) -> Floats:
        """In a row that lies far out in its features together, blame the cell that adds most."""
        leverage, terms = self._fit.leverage, 1 + self._own
        if leverage is None or not z.size:
            return scores
        middle = self._center / self._scale * (not self._fit.scaling.centered)
        offsets, whitener = z + middle - leverage.mean[terms], leverage.whitener[terms]
        white, lengths = offsets @ whitener, np.linalg.norm(whitener, axis=1)
        residuals = white @ whitener.T / np.where(lengths > 0, lengths, 1)
        excess = np.linalg.norm(white, axis=1) / leverage.distance_cutoff
        ways = [(excess, np.abs(residuals), residuals)]
        for axis in leverage.cluster_axes[:, terms]:
            ways.append((offsets @ axis / HALFWAY, offsets * axis, offsets))
        for excess, shares, signs in ways:
            rows = np.flatnonzero(excess > 1)
            columns = shares[rows].argmax(axis=1)
            scores[rows, columns] = np.copysign(excess[rows], signs[rows, columns])
        return scores

    def _target_signs(self, block: Block) -> Floats:
        """Return the sign of the residual or, among tags, mark the most doubtful one."""
        schema = self._model.schema_
        # Of the columns that a formula makes its target from, the first takes the blame.
        targets, first = schema.design.targets, np.eye(1, len(schema.targets))
        if not targets[0].levels:
            is_low = fitted_targets(schema, block) < self._model.predict(block)[:, None]
            return np.where(is_low, -first, first)
        if len(targets) == 1:
            return first.repeat(len(block.rows), axis=0)
        doubts = np.abs(block.targets - self._model.predict_proba(block))
        return np.eye(len(targets))[doubts.argmax(axis=1)]


class CovarianceSuspects:
    """Blames the cells that the rest of their row predicts worst, under a covariance."""

    def __init__(self, location: Floats, covariance: Floats, scale: Floats | float = 1.0) -> None:
        """`covariance` is that of the columns once they are divided by `scale`."""
        deviations = np.sqrt(covariance.diagonal())
        deviations = np.where((deviations > 0) & (deviations < np.inf), deviations, 1.0)
        correlations = np.nan_to_num(
            covariance / deviations / deviations[:, None], posinf=0, neginf=0
        )
        precision = np.linalg.inv(correlations + _RIDGE * np.eye(len(location)))
        self._location, self._scale = location, deviations * scale
        self._precision = (precision + precision.T) / 2

    def scores(self, outliers: Block) -> Floats:
        z, precision = _standardized(outliers.numbers, self._location, self._scale), self._precision
        missing = np.isnan(z)
        if len(precision) > _MOST_COLUMNS:
            residuals = np.nan_to_num(z) @ precision / np.sqrt(precision.diagonal())
        else:
            mean, trims = np.zeros(len(precision)), np.full(len(precision), _UNUSUAL)
            aside, residuals = np.empty_like(missing), np.empty_like(z)
            cell_residuals(z, missing, mean, precision, trims, trims, aside, residuals)
        return np.where(missing, np.nan, residuals / TAIL)


class ComponentSuspects:
    """The same under the covariance of some components and even noise, which is never formed."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def scores(self, outliers: Block) -> Floats:
        model = self._model
        axes, z = model.components_, _standardized(outliers.numbers, model.mean_, model.scale_)
        with np.errstate(all="ignore"):
            noise = max(model.noise_variance_, _RIDGE**2 * model.explained_variance_[0])
            shrinkage = np.nan_to_num(1 - noise / model.explained_variance_).clip(0, 1)
            slopes = np.nan_to_num(z) - (np.nan_to_num(z) @ axes.T * shrinkage) @ axes
            residuals = slopes / np.sqrt(noise * (1 - shrinkage @ axes**2))
        return np.where(np.isnan(z), np.nan, residuals / TAIL)


Suspects = LinearSuspects | CovarianceSuspects | ComponentSuspects


def suspects_of(model: Any, fit: Any) -> Suspects:
    """Return what suits a fitted model and its record."""
    if isinstance(fit, LinearRecord):
        return LinearSuspects(model, fit)
    if not hasattr(model, "components_"):
        return CovarianceSuspects(model.location_, model.covariance_)
    axes, noise = model.components_, model.noise_variance_
    if axes.shape[1] > _MOST_COLUMNS:
        return ComponentSuspects(model)
    with np.errstate(all="ignore"):
        covariance = axes.T * (model.explained_variance_ - noise) @ axes
        covariance += noise * np.eye(len(covariance))
    return CovarianceSuspects(model.mean_, covariance, model.scale_)


def _standardized(cells: Any, center: Floats, scale: Floats) -> Floats:
    """An infinite cell counts as missing."""
    with np.errstate(over="ignore"):
        z = ((cells.astype(np.float64, order="C") - center) / scale).clip(-LARGEST, LARGEST)
    z[np.isinf(cells)] = np.nan
    return z
