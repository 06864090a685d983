"""The one rule for where honest values end.

In the logarithm of a size an honest tail keeps thinning: its hazard rate rises or stays level, be
it normal, exponential, log-normal or Pareto. Errors lie past a gap or make a second mode, and there
the hazard collapses. The rule reads a histogram, and histograms add across shards.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from quorumfit.contracts import Floats
from quorumfit.numerics.histograms import BIN, LOWEST, N_BINS, count_cells, find_collapse

LOG_EDGES = LOWEST + BIN * np.arange(N_BINS + 1)
#: The size in the middle of each bin.
SIZES = np.exp(LOG_EDGES[:-1] + BIN / 2)


class Gap(NamedTuple):
    """How plain a collapse must be."""

    width: int  # in bins
    drop: float  # the hazard rate must fall to this share


#: Columns are lumpy, so only a factor of 7.4 parts errors from honest cells, or of 3.7 if they are
#: rare. Sums of many effects are smooth. These are the widest gaps that find the errors of the
#: benchmarks' real tables.
CELLS, RARE_CELLS, DISTANCES, RESIDUALS = Gap(20, 0.1), Gap(13, 0.1), Gap(4, 0.3), Gap(3, 0.3)


def cut(counts: Floats, gap: Gap, keep: float) -> tuple[float, bool]:
    """Return the largest honest size, with at least the share `keep` of the rows below it.

    Also say whether the tail collapsed there. If not, the limit lies past every row.
    """
    place, has_collapsed = find_collapse(
        counts.reshape(-1, N_BINS), float(keep), gap.width, gap.drop
    )
    return float(np.exp(LOWEST + BIN * place)), has_collapsed


def histogram(sizes: Floats) -> Floats:
    """Count positive sizes, in units of a typical one."""
    counts = np.zeros((1, 2, N_BINS))
    count_cells(sizes.reshape(-1, 1).copy(), np.zeros(1), counts)
    return counts[0, 1]


def cumulative(counts: Floats) -> Floats:
    """Return the count below each edge of the bins, along the last axis."""
    below = np.zeros((*counts.shape[:-1], counts.shape[-1] + 1))
    np.cumsum(counts, axis=-1, out=below[..., 1:])
    return below


def quantile(counts: Floats, share: float) -> float:
    """Return the size below which this share of the rows lie."""
    below = cumulative(counts)
    return float(np.exp(np.interp(share * below[-1] * (1 - 1e-12), below, LOG_EDGES)))


def within(size: float) -> Floats:
    """Return the share of each bin that lies below a size."""
    return np.minimum(np.maximum((np.log(size) - LOG_EDGES[:-1]) / BIN, 0), 1)


def normal_cutoff(n_rows: float) -> float:
    """Return the size at which half a normal row is expected (Chauvenet), from 2.5 to 3.5."""
    return min(max(-float(ndtri(0.25 / max(n_rows, 1))), 2.5), 3.5)
