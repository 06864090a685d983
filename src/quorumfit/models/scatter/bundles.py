"""The coordinator's verdicts on sites that are summed in bundles."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quorumfit.contracts import Answers, Ints, SiteTallies, Tally
from quorumfit.models.runs import FEWEST_ROWS
from quorumfit.models.scatter.findings import differences, mostly_outliers
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.problem import Problem
from quorumfit.models.scatter.sites import Stack
from quorumfit.models.scatter.sums import Summarize, Sums
from quorumfit.models.scatter.verdicts import Verdicts
from quorumfit.models.tally import SUMMED_TOGETHER, site_counts


class BundledSites:
    """Puts the sites to the test of shards. Without bundles it leaves out nothing."""

    def __init__(self, problem: Problem, edges: Sequence[int]) -> None:
        self._verdicts, self._edges = Verdicts(problem), np.array(edges, np.intp)
        self._least_weight, self._is_repeat = FEWEST_ROWS * problem.row_weight, False
        self.tied = np.flatnonzero(problem.ties)

    @property
    def left_out(self) -> Ints:
        return np.array(sorted(self._verdicts.rejected), np.intp)

    @property
    def whole_shards(self) -> Ints:
        """Those that are one site, which is rejected. A bundle leaves out its own."""
        return np.flatnonzero(
            (np.diff(self._edges) == 1) & np.isin(self._edges[:-1], self.left_out)
        )

    def update(self, question: Summarize, answers: Answers[Sums]) -> bool:
        """Judge the sites. Say whether that has changed which of them the sums should hold."""
        if self._is_repeat:  # Under the same gate, the sites say the same.
            self._is_repeat = False
            return False
        sites: list[int] = []
        stacks = []
        for shard, sums in zip(answers.shards, answers.values, strict=True):
            own = range(*self._edges[shard : shard + 2])
            if sums.sites and len(sums.sites.weights) == len(own):
                sites += own
                stacks.append(sums.sites)
        if not stacks:
            return False
        stack, before = Stack.joined(stacks), self.left_out
        weights = stack.weights * (stack.weights >= self._least_weight)
        # A bundle's sketch cannot show whether a column's ties come from a few stuck sites.
        problem, n_ties = self._verdicts.problem, stack.n_ties[weights > 0]
        continuous = np.zeros(problem.n_columns, dtype=bool)
        continuous[self.tied] = 2 * (n_ties == 0).sum(axis=0) > len(n_ties)
        self._verdicts.problem = replace(problem, continuous=continuous)
        self._verdicts.update(question, sites, replace(stack, weights=weights))
        self._is_repeat = not np.array_equal(before, self.left_out)
        return self._is_repeat

    def tallies(
        self,
        fit: ScatterFit,
        names: Sequence[Hashable],
        tallies: Mapping[int, Tally],
        of_bundles: Verdicts,
        fills_far_cells: bool,
    ) -> SiteTallies:
        """Count each site's rows, and give the reason for each one that was rejected."""
        edges = self._edges.tolist()
        counts, found = site_counts(edges, tallies), differences(fit, names, self._verdicts)
        flagged = dict(enumerate((counts[:, 2] / counts[:, 0].clip(1)).tolist()))
        for site, share in (self._verdicts.lost if fills_far_cells else flagged).items():
            if share > 0.5:
                found[site] = mostly_outliers(share, "", site in found)
        for shard in of_bundles.rejected:
            found = dict.fromkeys(range(*edges[shard : shard + 2]), SUMMED_TOGETHER) | found
        return SiteTallies(edges, counts, found)
