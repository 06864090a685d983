"""How far out the shards' samples lie, and the limits of leverage that follow from that."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import null_space

from quorumfit.contracts import Flags, Floats
from quorumfit.models.design import Design
from quorumfit.models.frame import Chunk
from quorumfit.models.robust.clusters import MOST_CLUSTERS, agreed_axes, without_clusters
from quorumfit.models.robust.cut import CELLS, N_BINS, RARE_CELLS, cut
from quorumfit.models.robust.leverage import TAIL, Limits
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.histograms import count_cells
from quorumfit.numerics.quantiles import weighted_median
from quorumfit.numerics.usual import are_usual, normal_limits

#: Added to the correlations, so that a nearly exact relation between columns makes no row far.
_LEAST_VARIANCE = 1e-4
#: Of a column's cells that differ from its centre, at least this share is honest.
_LEAST_HONEST, _RARE = 0.25, 0.1


@dataclass(frozen=True)
class Spread:
    """What one shard's sample shows of how far out rows lie."""

    cells: NDArray[np.float32]  # (n_numbers, 2, N_BINS): each column's histograms
    mean: Floats  # of the terms, clusters included
    axes: Floats

    def screen(self, design: Design, n_sampled: int) -> None:
        require(self.cells.shape == (design.width - 1, 2, N_BINS), "its histograms are misshapen")
        adds_up = self.cells.sum(axis=(1, 2)).max(initial=0) <= 1.001 * n_sampled
        require(adds_up and self.cells.min(initial=0) >= 0, "its histograms do not add up")
        require_finite(self.mean, (len(design),), "mean")
        require_finite(self.axes, (min(len(self.axes), MOST_CLUSTERS), len(design)), "clusters")
        largest = max(np.abs(self.mean).max(), np.abs(self.axes).max(initial=0))
        require(largest < 1e40, "its clusters are absurd")


def central_rows(sample: Chunk, design: Design, tied: Flags) -> tuple[Chunk, Spread]:
    """Return the rows from which a start is safe, and what the sample shows of the others.

    No evidence is needed to leave a row out of the start, so the limits are the normal's.
    """
    counts = np.zeros((len(tied), 2, N_BINS))
    count_cells(np.ascontiguousarray(sample.z[:, 1:]), design.middle[1:].copy(), counts)
    mean = np.zeros(len(design))
    if len(sample.z):
        squares = np.square(np.subtract(sample.z, design.middle, order="F"))
        for_sum, for_peak = normal_limits(max(len(tied), 1))
        sample = sample.take(
            are_usual(sample.leverage, *for_sum) & are_usual(squares.max(1), *for_peak)
        )
        mean = design.rmatvec(sample, np.full(len(sample.z), 1 / max(len(sample.z), 1)))
    # A few wild cells leave an even dummy short of a tie, and its ones are still no cluster.
    measured = ~tied & (3 * (sample.z == design.middle).sum(axis=0)[1:] <= len(sample.z))
    sample, axes = without_clusters(sample, design, measured)
    return sample, Spread(counts.astype(np.float32), mean, axes)


def agreed_limits(
    design: Design,
    tied: Flags,
    spreads: list[Spread],
    weights: Floats,
    n_sampled: Floats,
    gram: Floats,
    max_outliers: float,
) -> Limits:
    """Pool the samples, each times its weight. `gram` is that of the rows that the shards fitted.

    The limit of the distance is the normal's, until `Limits.confirmed` has a histogram to go by.
    """
    counts: Any = sum(
        w * one.cells.astype(np.float64) for w, one in zip(weights, spreads, strict=True)
    )
    weights = weights * n_sampled
    cells = np.array([cell_limit(one, weights.sum(), max_outliers) for one in counts])
    gram = gram / max(gram[0, 0], 1e-300)
    covariance = gram[: design.width] - np.outer(gram[0, : design.width], gram[0])
    axes = np.concatenate([one.axes for one in spreads])
    if len(axes):
        # A shard that is itself far out must not move the mean by more than its rows move a count.
        means = np.array([one.mean for one in spreads])
        typical = weighted_median(means, weights)
        most = np.sqrt(2 * normal_limits(len(tied))[0][0])
        mean = weights @ means.clip(typical - most, typical + most) / weights.sum()
        axes = agreed_axes(axes, np.repeat(weights, [len(one.axes) for one in spreads]), mean, gram)
    directions = axes @ covariance.T
    directions /= np.maximum((directions * axes[:, : design.width]).sum(axis=1), 1e-300)[:, None]
    whitener = _whitener(covariance[:, : design.width], tied)
    if len(axes):  # A cluster is judged as such, and its rows' distances are those within it.
        whitener = whitener @ null_space(directions @ whitener)
    rank = whitener.shape[1]
    distance = np.sqrt(2 * normal_limits(rank)[0][0] / rank) if rank else np.inf
    ellipsoid = gram[0, : design.width].copy(), whitener, float(distance)
    return Limits(cells, TAIL, axes, directions, *ellipsoid, np.zeros(len(design)))


def cell_limit(counts: Floats, n_rows: float, max_outliers: float) -> float:
    """Return where a column's honest cells end, from its two histograms, in typical sizes."""
    if (n_varying := counts.sum()) == 0:
        return np.inf
    # Setting honest rows aside does more harm the more they are, so many need the wider gap.
    rules = (CELLS, max_outliers), (RARE_CELLS, min(max_outliers, _RARE))
    return min(
        cut(counts, gap, max(1 - share * n_rows / n_varying, _LEAST_HONEST))[0]
        for gap, share in rules
    )


def _whitener(covariance: Floats, tied: Flags) -> Floats:
    """Whiten the columns that are not tied, so that a typical row has a length of one."""
    measured = np.flatnonzero(np.append(False, ~tied) & (covariance.diagonal() > 1e-12))
    whitener = np.zeros((len(covariance), len(measured)))
    deviations = np.sqrt(covariance.diagonal()[measured])
    correlations = covariance[np.ix_(measured, measured)] / np.outer(deviations, deviations)
    variances, axes = np.linalg.eigh(correlations)
    lengths = np.sqrt((variances.clip(0) + _LEAST_VARIANCE) * len(measured))
    whitener[measured] = axes / deviations[:, None] / lengths
    return whitener
