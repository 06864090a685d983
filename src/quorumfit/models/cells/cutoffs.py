"""Where a column's honest cells end, and where its honest residuals do."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.robust.cut import (
    LOG_EDGES,
    RESIDUALS,
    cumulative,
    cut,
    normal_cutoff,
    quantile,
    within,
)
from quorumfit.models.robust.spread import cell_limit
from quorumfit.numerics.quantiles import NORMAL_MAD

_MOST_WRONG = 0.5
#: A gap, and the share of the residuals that must lie below it. Real tables have honest second
#: modes, so it takes a deeper collapse to condemn more than a tenth of a column.
_COLLAPSES = (RESIDUALS, 0.9), (RESIDUALS._replace(drop=0.15), 0.75)
#: Errors may be too few or too scattered to show a collapse. But an honest hazard rate never falls,
#: so a tail is also cut where, past so many typical residuals, it holds so many times what the rate
#: of its body allows. The first pair finds lone cells in smooth columns; the second, slips in long
#: tails. They were chosen on the benchmarks' real tables.
_FAR, _ABSURD = (6.0, 2.0), (20.0, 1.0)
_BODY = 0.75, 0.9  # the quantiles between which that rate is measured
#: Fewer residuals than this have no typical size.
_FEWEST_RESIDUALS = 8
_EDGES = np.exp(LOG_EDGES)


def column_limits(counts: Floats, n_cells: float) -> Floats:
    """Return a column's limits below its centre and above. Its short side has a nearer one."""
    both = cell_limit(counts, n_cells, _MOST_WRONG)
    return np.array([min(cell_limit(side, n_cells, _MOST_WRONG), both) for side in counts])


def limit_before(counts: Floats, limit: float, faulty: Floats) -> float:
    """Bring one side's limit in, if most of a faulty shard's cells lie past all honest ones.

    `faulty` are that shard's standardised quantiles, positive on this side.
    """
    honest = counts * within(limit)
    if not honest.any():
        return limit
    end = quantile(honest, 1.0)
    if np.median(faulty) <= end:
        return limit
    return min(limit, float(np.sqrt(end) * np.sqrt(max(faulty.min(), end))))


def residual_trim(counts: Floats) -> float:
    """Return the residual past which a cell is not used to judge others. That needs no evidence."""
    sizes = counts.sum(axis=0)
    if sizes.sum() < _FEWEST_RESIDUALS:
        return np.inf
    return normal_cutoff(sizes.sum()) * max(quantile(sizes, 0.5) / NORMAL_MAD, 1.0)


def residual_cutoffs(counts: Floats) -> tuple[float, float]:
    """Return the residual past which a cell is wrong, and that past which an atom is.

    A zero or a cap makes a second mode in honest data, so its residual must be absurd.
    """
    sizes = counts.sum(axis=0)
    if sizes.sum() < _FEWEST_RESIDUALS:
        return np.inf, np.inf
    absurd = _start_of_excess(sizes, *_ABSURD)
    collapse = min(cut(counts, gap, keep)[0] for gap, keep in _COLLAPSES)
    return min(collapse, _start_of_excess(sizes, *_FAR), absurd), absurd


def _start_of_excess(sizes: Floats, least: float, factor: float) -> float:
    """Return the first size past which lie more residuals than a Pareto tail would have.

    Where none does, return the size past which a single one would be too many.
    """
    low, high = (quantile(sizes, share) for share in _BODY)
    rate = np.log((1 - _BODY[0]) / (1 - _BODY[1])) / np.log(high / low)
    n_due = (1 - _BODY[1]) * sizes.sum() * np.maximum(_EDGES / high, 1) ** -rate
    n_past = np.maximum(sizes.sum() - cumulative(sizes), 1)
    are_excess = (least * quantile(sizes, 0.5) / NORMAL_MAD <= _EDGES) & (n_past > factor * n_due)
    return float(_EDGES[are_excess.argmax()]) if are_excess.any() else np.inf
