"""The frame and the survey for rows that count even if some of their cells are missing."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Answers, Block, Floats, Shard, TooFewRows
from quorumfit.models.frame import Chunk, Frame
from quorumfit.models.sampling import Sampler, row_weight
from quorumfit.models.survey import Sketch, Survey
from quorumfit.numerics.standardize import LARGEST


class GappedFrame(Frame):
    """Presents an incomplete row with its weight, and NaN for its gaps and its leverage.

    Only a row without any cell, or without a weight, is left out.
    """

    @classmethod
    def of(cls, frame: Frame) -> "GappedFrame":
        return cls(**frame.__getstate__())

    def present(self, block: Block, rows: NDArray[np.intp], z: Floats | None = None) -> Chunk:
        chunk = super().present(block, rows, z)
        if len(at := np.flatnonzero(np.isnan(chunk.leverage))):
            cells = block.numbers[rows[at]]
            weights = np.ones(len(at)) if block.weights is None else block.weights[rows[at]]
            seen = np.isfinite(cells)
            with np.errstate(over="ignore"):
                cells = ((cells - self.center) * (1 / self.scale)).clip(-LARGEST, LARGEST)
            usable = seen.any(axis=1) & (weights < np.inf)
            at = at[usable]
            chunk.z[at, 0], chunk.z[at, 1:] = 1, np.where(seen, cells, np.nan)[usable]
            chunk.weights[at] = weights[usable]
        return chunk


class GappedSampler(Sampler):
    """Lets the survey see each column's observed cells, repeated evenly to fill its gaps."""

    def draw_raw(self, shard: Shard) -> tuple[Floats, float, float]:
        frame = GappedFrame.identity(self.layout.n_numbers, 0)
        block, chunk, picks, density = self._draw(shard, frame)
        cells = block.numbers[block.rows if picks is None else block.rows[picks]]
        cells = cells.astype(np.float64, copy=False)
        if np.isnan(chunk.leverage).any():
            cells = _stretched(np.where(np.isfinite(cells), cells, np.nan), len(cells))
        return cells, density, 1.0 if picks is None else row_weight(chunk.weights)


class GappedSurvey(Survey):
    """A shard may lack whole columns, whose quantiles are then NaN."""

    def screen(self, answer: Sketch, n_rows: int | None) -> None:
        if np.isnan(answer.quantiles[:1]).any():
            are_empty = np.isnan(answer.quantiles).all(axis=0)
            answer = replace(answer, quantiles=np.where(are_empty, 0, answer.quantiles))
        super().screen(answer, n_rows)

    def completed(self, sketches: Answers[Sketch], names: Sequence[Hashable]) -> Answers[Sketch]:
        """Give each shard the others' quantiles of the columns that it lacks."""
        pooled = np.concatenate([one.quantiles for one in sketches.values])
        if not (gaps := np.isnan(pooled)).any():
            return sketches
        if empty := [names[column] for column in np.flatnonzero(gaps.all(axis=0)).tolist()]:
            raise TooFewRows(
                f"Every sampled cell of {empty} is missing (NaN) or infinite. Leave out the "
                "columns that are empty."
            )
        typical, values = _stretched(pooled, self._count), []
        for one in sketches.values:
            borrowed = _stretched(typical, len(one.quantiles))
            quantiles = np.where(np.isnan(one.quantiles), borrowed, one.quantiles)
            values.append(replace(one, quantiles=quantiles))
        return replace(sketches, values=values)


def _stretched(cells: Floats, count: int) -> Floats:
    """Return `count` even quantiles of each column's cells other than NaN."""
    ranks = np.outer((np.arange(count) + 0.5) / max(count, 1), (~np.isnan(cells)).sum(axis=0))
    return np.take_along_axis(np.sort(cells, axis=0), ranks.astype(np.intp), axis=0)
