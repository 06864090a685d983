"""The coordinator's side of the vote: which fits stand, and which one wins."""

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Answers, Floats, Ints
from quorumfit.models.cloud.metric import Metric, champion
from quorumfit.models.cloud.questions import Ballot, Proposal
from quorumfit.models.cloud.shapes import Cloud, fuse, pool
from quorumfit.models.cloud.space import Space
from quorumfit.models.sampling import credited
from quorumfit.numerics.axes import axes_of_rows

#: Candidates only have to be near, so this many proposals stand for any number of them.
_MOST_HEARD = 64
_BY_DISTANCE, _BY_SIZE = 6, 3
#: The frame's own candidate starts far too small, so that the vote alone sets its size.
_SEED_VARIANCE = 1e-12


def representatives(proposals: Answers[Proposal]) -> tuple[list[Proposal], Floats]:
    """Return the proposals that have a fit, thinned out if there are many, and their weights."""
    weights = credited(proposals)
    chosen = np.flatnonzero(weights)
    if len(chosen) <= _MOST_HEARD:
        return [proposals.values[j] for j in chosen], weights[chosen]
    chosen, counts = np.unique(_evenly(weights, _MOST_HEARD), return_counts=True)
    return [proposals.values[j] for j in chosen], counts.astype(np.float64)


def candidates(space: Space, clouds: list[Cloud], weights: Floats, fusion: str) -> list[Metric]:
    """Return fits so diverse that one is sound even when most of the shards are spoiled."""
    ball = Metric.ball(space.n_columns, space.n_components, _SEED_VARIANCE)
    if len(clouds) == 1:
        return [space.metric(clouds[0]), ball]
    outlines = np.array([np.append(cloud.center, np.sqrt(cloud.spreads)) for cloud in clouds])
    distances = np.square(outlines - np.median(outlines, axis=0)).sum(axis=1)
    by_distance = np.argsort(distances, kind="stable")
    by_size = np.argsort([cloud.spreads.sum() for cloud in clouds], kind="stable")
    own = {
        *by_distance[_evenly(weights[by_distance], _BY_DISTANCE)],
        *by_size[_evenly(weights[by_size], _BY_SIZE)],
    }
    near = by_distance[: len(clouds) // 2 + 1]
    standing = [
        pool(clouds, weights, space.seed),  # Right for sorted rows, where each shard is a slice.
        pool([clouds[j] for j in near], weights[near], space.seed),
        fuse(clouds, space.n_components, fusion),
        *(clouds[j] for j in sorted(own)),
    ]
    return [*map(space.metric, standing), ball]


def common_suspects(space: Space, proposals: list[Proposal], weights: Floats) -> Floats | None:
    """Return the directions in which the shards' rows, outliers included, spread most."""
    rows = [
        proposal.suspects.T * np.sqrt(weight / (np.square(proposal.suspects).sum() + 1e-300))
        for proposal, weight in zip(proposals, weights / weights.sum(), strict=True)
        if proposal.suspects is not None
    ]
    if not rows:
        return None
    variances, axes = axes_of_rows(np.vstack(rows), max(map(len, rows)), space.seed)
    return axes * np.sqrt(variances)


def winner(standing: list[Metric], ballots: Answers[Ballot], max_outliers: float) -> Metric:
    """Stretch each candidate until it holds the rows that must be clean, and let them duel."""
    weights = credited(ballots)
    heard = [ballots.values[j].quantiles for j in np.flatnonzero(weights)]
    counts = np.array([len(quantiles) for quantiles in heard])
    logs, shares = np.vstack(heard).T, np.repeat(weights[weights > 0] / counts, counts)
    needed = (1 - max_outliers) * shares.sum() * (1 + 1e-9)
    stretched = []
    for metric, values in zip(standing, logs, strict=True):
        order = np.argsort(values)
        position = min(int(np.searchsorted(np.cumsum(shares[order]), needed)), len(order) - 1)
        radius = np.expm1(min(values[order[position]], 200.0))
        expected = chdtri(max(metric.dof + metric.residual / metric.noise, 1), max_outliers)
        stretched.append(metric.stretched(max(radius / expected, 1.0)))
    with np.errstate(over="ignore", invalid="ignore"):
        reaches = np.array([[judge.reach(one) for judge in stretched] for one in stretched])
    return stretched[champion(np.nan_to_num(reaches, nan=np.inf))]


def _evenly(weights: Floats, count: int) -> Ints:
    """Return the positions at the middles of `count` equal shares of the weight."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends, (np.arange(count) + 0.5 + 1e-6) * (ends[-1] / count))
