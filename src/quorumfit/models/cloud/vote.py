"""The coordinator's side of the vote: which fits stand, and which one wins."""

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Answers, Floats
from quorumfit.models.cloud.metric import Metric, champion, ranking, reaches_between
from quorumfit.models.cloud.questions import Ballot, Proposal
from quorumfit.models.cloud.shapes import Cloud, evenly, fuse, pool
from quorumfit.models.cloud.space import Space
from quorumfit.models.cloud.suspects import Leads, common_axes
from quorumfit.models.sampling import credited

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
    chosen, counts = np.unique(evenly(weights, _MOST_HEARD), return_counts=True)
    return [proposals.values[j] for j in chosen], counts.astype(np.float64)


def candidates(space: Space, heard: list[Proposal], weights: Floats, fusion: str) -> list[Cloud]:
    """Return the pools of all proposals and of the typical half, then fits as diverse as can be."""
    clouds = [proposal.cloud for proposal in heard if proposal.cloud]
    if len(clouds) == 1:
        return clouds
    outlines = np.array([cloud.outline for cloud in clouds])
    distances = np.square(outlines - np.median(outlines, axis=0)).sum(axis=1)
    by_distance = ranking(distances)
    by_size = ranking(np.array([cloud.spreads.sum() for cloud in clouds]))
    own = {
        *by_distance[evenly(weights[by_distance], _BY_DISTANCE)],
        *by_size[evenly(weights[by_size], _BY_SIZE)],
    }
    # All together are right for sorted rows, of which each shard is a slice.
    groups = [by_distance, by_distance[: len(clouds) // 2 + 1]]
    for j in sorted(own):  # A shard with too few rows for a fit borrows from those most like it.
        size = min(-(-4 * space.n_axes // heard[j].count), len(clouds) // 4 + 1)
        gaps = np.square(outlines - outlines[j]).sum(axis=1)
        groups.append(ranking(gaps)[:size])
    standing = [pool([clouds[j] for j in group], weights[group], space.seed) for group in groups]
    return [*standing, fuse(clouds, space.n_components, fusion)]


def frame_candidate(space: Space) -> Metric:
    """Return a ball around the columns' medians, which owes nothing to any proposal."""
    return Metric.ball(space.n_columns, space.n_components, _SEED_VARIANCE)


def leads(space: Space, heard: list[Proposal], weights: Floats, standing: list[Cloud]) -> Leads:
    """Return the pool of the more typical half of the proposals, and the suspects of them all."""
    cloud = standing[min(1, len(standing) - 1)]
    roots = [proposal.suspects for proposal in heard]
    suspects = common_axes(roots, weights, float(cloud.spreads.sum()), space.seed)
    return Leads(cloud, suspects, sum(proposal.count for proposal in heard))


def winner(standing: list[Metric], ballots: Answers[Ballot], max_outliers: float) -> Metric:
    """Stretch each candidate until it holds the rows that must be clean, and let them duel."""
    weights = credited(ballots)
    if max_outliers == 0 or not weights.any():
        return standing[0]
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
        reaches = reaches_between(stretched)
    return stretched[champion(np.nan_to_num(reaches, nan=np.inf))]
