"""What a shard is asked: to fit the learner on its rows, and how they fare under the fused one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from quorumfit.contracts import Flags, Floats, Layout, Shard, Tally
from quorumfit.models.frame import Chunk, Frame
from quorumfit.models.learner.design import Design
from quorumfit.models.learner.families import Family, Parts
from quorumfit.models.sampling import Sampler
from quorumfit.models.screens import require, require_finite, require_tally
from quorumfit.models.tally import Tallier
from quorumfit.numerics.quantiles import NORMAL_MAD, weighted_median

# An outlier's distance is this many standard deviations above the median, after the power 2/3
# that makes distances nearly normal (Wilson and Hilferty). For a residual, that is 4 sigmas.
_OUTLIER_SIGMAS = 3.5
_MAX_REPEATS = 100


@dataclass(frozen=True)
class Setting:
    """What both questions need to present a shard's rows to a learner."""

    family: Family
    design: Design
    layout: Layout

    def chunks(self, shard: Shard) -> Iterator[Chunk]:
        return Frame.identity(self.layout.n_numbers, self.layout.n_targets).chunks(shard)

    def arrays(self, chunk: Chunk, rows: Any) -> tuple[Floats, Any]:
        X = self.design.features(chunk.z[rows, 1:], chunk.codes[rows])
        return X, self.design.target(chunk.targets[rows])

    def misfit(self, fitted: Any, X: Floats, y: Any) -> Floats | None:
        with np.errstate(over="ignore", invalid="ignore"):  # wild rows are simply far away
            squares = self.family.misfit(fitted, X, y)
        return None if squares is None else np.nan_to_num(squares, nan=np.finfo(float).max)


@dataclass(frozen=True)
class Estimate:
    """One shard's fit."""

    parts: Parts
    helpers: dict[str, Any]
    cutoff: float  # the squared distance past which this shard would call a row an outlier
    quartile: float  # the lower one, of its rows' squared distances
    varies: Flags  # the features that take more than one value on this shard


@dataclass(frozen=True)
class Learn:
    """Asks each shard to fit the learner on all of its complete rows."""

    setting: Setting
    learner: Any

    def __call__(self, shard: Shard) -> Estimate:
        X, y, weights = self._gather(shard)
        self._require_classes(y)
        fitted, family = self._fit(X, y, weights), self.setting.family
        squares = self.setting.misfit(fitted, X, y)
        quartile = (
            0.0
            if squares is None
            else float(np.quantile(squares, 0.25, weights=weights, method="inverted_cdf"))
        )
        varies = X.min(axis=0) < X.max(axis=0)
        return Estimate(
            family.read(fitted), family.helpers(fitted), _cutoff(squares, weights), quartile, varies
        )

    def screen(self, answer: Estimate, n_rows: int | None) -> None:
        n_features = self.setting.design.n_features(self.setting.layout)
        self.setting.family.screen(answer.parts, n_features)
        require(answer.varies.shape == (n_features,), "it is malformed")
        require(all(name.startswith("_") for name in answer.helpers), "it is malformed")
        require(answer.cutoff >= 0 and answer.quartile >= 0, "its outlier cutoff is not a distance")

    def _gather(self, shard: Shard) -> tuple[Floats, Any, Floats]:
        pieces = [
            (*self.setting.arrays(chunk, usable), chunk.weights[usable])
            for chunk in self.setting.chunks(shard)
            if (usable := chunk.weights > 0).any()
        ]
        if (n_rows := sum(len(piece[0]) for piece in pieces)) < 2:
            raise ValueError(
                f"The shard has {n_rows} sample(s) with no missing value and a weight above zero, "
                "too few to learn from. Use fewer shards."
            )
        X, y, weights = zip(*pieces, strict=True)
        targets = None if y[0] is None else np.concatenate(y)
        return np.concatenate(X), targets, np.concatenate(weights)

    def _require_classes(self, y: Any) -> None:
        classes = self.setting.design.classes
        if classes is not None and (absent := np.setdiff1d(classes, y).tolist()):
            raise ValueError(
                f"The shard has no row of class {', '.join(map(repr, absent[:5]))}, so its fit "
                "cannot be fused with the others. Use fewer shards, or mix the classes among them."
            )

    def _fit(self, X: Floats, y: Any, weights: Floats) -> Any:
        learner, arrays = clone(self.learner), (X,) if y is None else (X, y)
        if (weights == 1).all():
            learner.fit(*arrays)
        elif has_fit_parameter(learner, "sample_weight"):
            learner.fit(*arrays, sample_weight=weights)
        elif (weights % 1 == 0).all() and weights.mean() <= _MAX_REPEATS:
            learner.fit(*(array.repeat(weights.astype(np.intp), axis=0) for array in arrays))
        else:
            raise ValueError(
                f"{type(learner).__name__}.fit takes no sample_weight, so the weights must be "
                f"whole numbers of repeats, at most {_MAX_REPEATS} on average."
            )
        return learner


@dataclass(frozen=True)
class Measure:
    """Asks each shard how far a sample of its rows lie from the fused model."""

    setting: Setting
    sampler: Sampler
    fused: Any

    def __call__(self, shard: Shard) -> Floats:
        chunk = self.sampler.draw(shard, self.sampler.raw_frame)[0]
        if len(chunk.z) == 0:
            return np.empty(0)
        squares = self.setting.misfit(self.fused, *self.setting.arrays(chunk, slice(None)))
        return np.empty(0) if squares is None else squares.astype(np.float64)

    def screen(self, answer: Floats, n_rows: int | None) -> None:
        require_finite(answer, (len(answer),), "distances")
        require(answer.min(initial=0) >= 0, "it has a negative distance")


@dataclass(frozen=True)
class Audit:
    """Asks each shard to count its rows, and to flag those far from the fused model."""

    setting: Setting
    fused: Any
    cutoff: float
    with_mask: bool

    def __call__(self, shard: Shard) -> Tally:
        tallier = Tallier(self.with_mask)
        for chunk in self.setting.chunks(shard):
            flags, complete = np.zeros(len(chunk.z), dtype=bool), ~np.isnan(chunk.leverage)
            if self.cutoff < np.inf and complete.any():
                squares = self.setting.misfit(self.fused, *self.setting.arrays(chunk, complete))
                flags[complete] = squares is not None and squares > self.cutoff
            tallier.add(chunk, flags)
        return tallier.tally()

    def screen(self, answer: Tally, n_rows: int | None) -> None:
        require_tally(answer, n_rows, self.with_mask)


def _cutoff(squares: Floats | None, weights: Floats) -> float:
    if squares is None:
        return np.inf
    roots = np.cbrt(squares)
    center = weighted_median(roots, weights)
    spread = weighted_median(np.abs(roots - center), weights) / NORMAL_MAD
    with np.errstate(over="ignore"):
        return float((center + _OUTLIER_SIGMAS * spread) ** 3)
