"""The vote on a start.

Tightness is no evidence, since a tight minority has the most. So each candidate gets its own cut,
past a majority of the rows, and the one that shows the most rows to lie beyond a gap wins.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from quorumfit.contracts import Answers, Floats, Shard
from quorumfit.models.robust.cut import DISTANCES, histogram
from quorumfit.models.robust.vote import Ballot, count
from quorumfit.models.sampling import Sampler, credited
from quorumfit.models.scatter.cutoffs import Tail, binned_sizes, power_for
from quorumfit.models.scatter.estimate import Estimate
from quorumfit.models.scatter.metric import Metric, metric_of
from quorumfit.models.scatter.problem import Problem
from quorumfit.models.scatter.proposals import starting_rows
from quorumfit.models.screens import require

#: The two pools lead the list of candidates. The ballots stand for no more rows than this.
_N_POOLS, _MOST_ROWS = 2, 1_000
#: A candidate that holds less than this share of the rows has shown a gap.
_SHOWS_GAP = 0.9


@dataclass(frozen=True)
class Vote:
    """Asks how far a shard's rows lie from each candidate."""

    sampler: Sampler
    problem: Problem
    metrics: tuple[Metric, ...]
    shares: Floats  # (n_candidates, 1, n_distances): of each distance in a total whose median is 1
    n_shards: int
    is_poll = True

    @classmethod
    def on(
        cls, candidates: list[Estimate], sampler: Sampler, problem: Problem, n_shards: int
    ) -> "Vote":
        metrics, laws = zip(*(metric_of(problem, one) for one in candidates), strict=True)
        shares = np.array([[law.shares / (law.dofs.sum() - 2 / 3)] for law in laws])
        return cls(sampler, problem, metrics, shares, n_shards)

    def __call__(self, shard: Shard) -> Ballot:
        sample, density = self.sampler.draw(shard, self.problem.frame)
        rows = starting_rows(sample, self.problem)[0]
        totals = self.shares @ np.array([metric.distances(rows) for metric in self.metrics])
        return Ballot.of(totals[:, 0], density, self.n_shards)

    def screen(self, answer: Ballot, n_rows: int | None) -> None:
        self.sampler.screen(answer.density)
        answer.screen(len(self.shares), self.n_shards)
        require((answer.residuals[:1] >= 0).all(), "a distance is negative")

    def ranked(
        self, candidates: list[Estimate], ballots: Answers[Ballot], n_sampled: float
    ) -> list[Estimate]:
        """Return the candidates, best first. One that shows a gap is resized to the rows within."""
        if not credited(ballots).any():
            return candidates
        keep, ranked = 1 - self.problem.settings.max_outliers, []
        loss = partial(_share_held, int(min(n_sampled, _MOST_ROWS)), keep)
        for one in count(ballots.values, ballots.n_rows, loss, _N_POOLS, ballots.verified):
            median = one.ordered[np.searchsorted(one.shares.cumsum(), one.loss / 2)]
            factor = min(median, 1e40) if one.loss < _SHOWS_GAP else 1.0
            ranked.append(candidates[one.candidate].times(factor))
        return ranked


def _share_held(n_rows: int, keep: float, ordered: Floats, shares: Floats) -> float:
    """Return the share of the rows within a candidate's cut. A start needs only a narrow gap."""
    ranks = np.searchsorted(shares.cumsum()[:-1], (np.arange(n_rows) + 0.5) / n_rows)
    sizes = ordered[ranks].clip(1e-100, 1e100)
    power = power_for(sizes[int(0.15 * n_rows)], median := sizes[n_rows // 2])
    end = Tail(histogram(binned_sizes(sizes / median, power)), median, power).cut(DISTANCES, keep)
    return float(np.searchsorted(sizes, end, "right") / n_rows)
