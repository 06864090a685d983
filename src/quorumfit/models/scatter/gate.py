"""Judges rows: their cells by each column's limit, and their distances by the cutoffs."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.frame import Chunk
from quorumfit.models.scatter.estimate import Estimate
from quorumfit.models.scatter.metric import SCORE, Metric
from quorumfit.numerics.far_cells import find_far_cells
from quorumfit.numerics.standardize import LARGEST

#: The leverage of a row so far out that the frame clipped its cells. No gate lets it through.
CLIPPED = LARGEST * LARGEST


@dataclass(frozen=True)
class Gate:
    """A metric with its cutoffs, and the estimate by which gaps are filled."""

    estimate: Estimate
    metric: Metric
    cutoffs: Floats  # of the squared distances
    cell_cutoffs: Floats | None = None

    def complete(self, chunk: Chunk, trim: float | None = None) -> tuple[Floats, Ints, Flags]:
        """Fill a chunk's gaps in place; with a `trim`, its far cells too, and those that misfit.

        Return each row's farthest cell over its limit, or 1, then the rows filled and their gaps.
        """
        z, leverage, excess = chunk.z, chunk.leverage, np.ones(len(chunk.z))
        rows = np.flatnonzero(np.isnan(leverage))
        rows = rows[np.isnan(z[rows]).any(axis=1)] if len(rows) else rows
        if trim is not None:
            rows = np.flatnonzero(chunk.weights)
        elif self.cell_cutoffs is not None:
            leverage[rows] = np.inf
            limits, columns = np.append(np.inf, self.cell_cutoffs), np.empty(len(z), np.intp)
            find_far_cells(z, leverage, np.zeros(len(limits)), limits, np.inf, columns, excess)
        cells = z[rows, 1:]
        gaps = np.isnan(cells) if trim is None else ~(np.abs(cells) <= self.cell_cutoffs)
        if len(rows):
            gaps = self.estimate.misfits(cells, gaps, trim) if trim and trim < np.inf else gaps
            self.estimate.fill(cells, gaps, np.zeros(len(rows)))
            z[rows, 1:] = cells.clip(-LARGEST, LARGEST, out=cells)
            leverage[rows] = np.vecdot(cells, cells)
        return excess, rows, gaps

    def distances(self, chunk: Chunk) -> Floats:
        """Return a completed chunk's squared distances, with shape (n_distances, n_rows)."""
        distances = self.metric.distances(chunk)
        distances[SCORE, chunk.leverage >= CLIPPED] = 1e300
        return distances

    def scores(self, chunk: Chunk) -> Floats:
        """Return each row's largest distance or cell as a multiple of its cutoff."""
        excess, _, _ = self.complete(chunk)
        ratios = self.distances(chunk) / self.cutoffs[:, None]
        if self.metric.is_partial:
            scores = np.sqrt(ratios.max(axis=0))
        else:
            scores, excess = np.sqrt(ratios[SCORE]), np.maximum(excess, np.sqrt(ratios[-1]))
        return np.where((excess > 1) & (scores <= 1), excess, scores)
