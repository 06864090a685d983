"""The first round: the shards agree on a frame from a few quantiles of each column."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Answers, Floats, Shard, TooFewRows
from quorumfit.models.frame import Frame
from quorumfit.models.sampling import Sampler, credited
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.quantiles import (
    NORMAL_MAD,
    middle,
    pooled_sketches,
    sketch,
    weighted_median,
)

_TINY = float(np.finfo(np.float64).tiny) * 1e8  # Keeps the reciprocal of a scale finite.
_ROUNDING = 4 * float(np.finfo(np.float64).eps)
_HUGE = float(np.finfo(np.float64).max) / 2
_WILD_GAP = 4.0


@dataclass(frozen=True)
class Sketch:
    """Where one shard's numbers and targets lie."""

    quantiles: Floats  # (count, n_columns)
    gaps: Floats  # in a tied column, the typical distance of its other values; else 0
    density: float
    row_weight: float
    origin: Floats  # from which the quantiles are measured


@dataclass(frozen=True)
class Survey:
    """Asks each shard for a `Sketch`."""

    sampler: Sampler
    n_shards: int
    is_poll = True

    @property
    def _count(self) -> int:
        # About 500 quantiles in all. With 4i + 2 of them a shard, two are its quartiles.
        return 4 * min(max(128 // self.n_shards, 1), 31) + 2

    def __call__(self, shard: Shard) -> Sketch:
        cells, density, row_weight = self.sampler.draw_raw(shard)
        origin, numbers = np.zeros(cells.shape[1]), slice(self.sampler.layout.n_numbers)
        if self.sampler.within_sites and len(cells):
            origin[numbers] = np.median(cells[:, numbers], axis=0)
            cells[:, numbers] = self.sampler.draw(shard, self.sampler.raw_frame)[0].z[:, 1:]
        cells.sort(axis=0)
        return Sketch(sketch(cells, self._count), _gaps(cells), density, row_weight, origin)

    def screen(self, answer: Sketch, n_rows: int | None) -> None:
        layout, quantiles = self.sampler.layout, answer.quantiles
        n_columns = layout.n_numbers + layout.n_targets
        self.sampler.screen(answer.density)
        require_finite(quantiles, (min(len(quantiles), self._count), n_columns), "survey")
        require_finite(answer.gaps, (n_columns,), "survey")
        require_finite(answer.origin, (n_columns,), "survey")
        require((quantiles[1:] >= quantiles[:-1]).all(), "its quantiles are out of order")
        require((answer.gaps >= 0).all(), "its survey has a negative spread")
        require(0 < answer.row_weight < np.inf, "its rows have no weight")
        require(len(quantiles) or not answer.density, "it claims weight without rows")

    def agree(self, sketches: Answers[Sketch], centered: bool = True) -> Frame:
        """Pool the sketches into each column's median and median absolute deviation."""
        weights = credited(sketches)
        if not weights.any():
            raise TooFewRows(
                "No row can be fitted: each has a missing (NaN) or infinite value, or a weight "
                "of zero. Look for a column that is empty, and leave it out."
            )
        heard = [sketches.values[j] for j in np.flatnonzero(weights)]
        origin = weighted_median(np.array([one.origin for one in heard]), weights[weights > 0])
        values, weights = pooled_sketches([one.quantiles for one in heard], weights[weights > 0])
        center = weighted_median(values, weights)
        with np.errstate(over="ignore"):
            scale = _deviation(values - center, weights) / NORMAL_MAD
        rounding = _ROUNDING * np.abs(center + origin) + _TINY
        tied = scale <= rounding
        if tied.any():
            # A dummy is as far from the centre when it is 1 as an ordinary row is on any column.
            steps = [one.gaps[tied] for one in heard]
            steps += [np.abs(middle(one.quantiles[:, tied]) - center[tied]) for one in heard]
            found = _quantile_above(np.array(steps), rounding[tied], 0.5)
            scale[tied] = np.where(found > 0, found, np.maximum(np.abs(center + origin)[tied], 1))
        q, center = self.sampler.layout.n_numbers, center + origin
        return Frame(
            center[:q],
            scale[:q],
            tied[:q],
            center[q:],
            scale[q:],
            centered,
            self.sampler.precision_unit,
        )


def _deviation(offsets: Floats, weights: Floats) -> Floats:
    """Return each column's median distance, kept from collapsing where nearly half of it ties."""
    distances = np.abs(offsets)
    median = weighted_median(distances, weights)
    at_center, third = distances == 0, weights.sum() / 3
    for j in np.flatnonzero((weights @ at_center > third) & (median > 0)).tolist():
        others = weights * ~at_center[:, j]
        quartile = np.quantile(distances[:, j], 0.25, weights=others, method="inverted_cdf")
        median[j] = max(median[j], quartile)
    return median


def _gaps(ordered: Floats) -> Floats:
    """Measure tied columns by their distinct values, so that one repeated code counts once."""
    gaps = np.zeros(ordered.shape[1])
    if len(ordered) == 0:
        return gaps
    # A value that fills half of a sorted column spans its middle and one of its quartiles.
    lower, central, upper = (ordered[len(ordered) * quarter // 4] for quarter in (1, 2, 3))
    if not np.count_nonzero((central == lower) | (central == upper)):
        return gaps
    center = middle(ordered)
    tied = 2 * (ordered == center).sum(axis=0) >= len(ordered)
    if tied.any():
        distances = np.abs(ordered[:, tied] / 2 - center[tied] / 2).clip(max=_HUGE) * 2
        small = _quantile_above(distances, 0.0, 0.25)
        distances[1:][ordered[1:, tied] == ordered[:-1, tied]] = 0
        typical = _quantile_above(distances, 0.0, 0.5)
        # A few wild cells can outnumber the values that belong there: in a dummy, there is one.
        gaps[tied] = np.where(small < typical / _WILD_GAP, small, typical)
    return gaps


def _quantile_above(values: Floats, floor: Floats | float, share: float) -> Floats:
    """Return a lower quantile of each column's values above `floor`, or 0 if there are none."""
    n_above = (values > floor).sum(axis=0)
    position = len(values) - 1 - ((1 - share) * n_above).astype(np.intp)
    return np.sort(values, axis=0)[position, np.arange(values.shape[1])] * (n_above > 0)
