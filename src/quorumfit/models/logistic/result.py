"""From the shards' closing accounts to the fit that the user sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from quorumfit.contracts import Block, Flags, Floats
from quorumfit.models.frame import Frame
from quorumfit.models.linear.fit import LinearFit
from quorumfit.models.linear.sandwich import cluster_covariance
from quorumfit.models.linear.terms import Factor, Terms
from quorumfit.models.logistic.head import Head
from quorumfit.models.logistic.problem import Problem
from quorumfit.models.logistic.sums import Account, Estimate


@dataclass(frozen=True)
class LogisticFit:
    """All that a fitted classifier knows."""

    logits: tuple[LinearFit, ...]  # one for a target of two classes, and one a class otherwise
    frame: Frame
    estimate: Estimate
    shard_thetas: Floats  # (n_shards, n_logits, n_terms): each one's own fit, or NaN

    def doubts(self, terms: Terms, block: Block, suspect: bool = False) -> Floats:
        """Return, for each row, the highest chance that one of its labels is wrong.

        `suspect` judges the rows as those of a rejected shard.
        """
        heads = [Head(h, len(shares), terms) for h, shares in enumerate(self.estimate.shares)]
        pieces = [np.empty(0)]
        for chunk in self.frame.split([block]):
            shells = self.estimate.guard.shells(terms, chunk)
            doubts = np.zeros(len(shells))
            for head, parameters in zip(heads, self.estimate.parameters, strict=True):
                labels, chances = (
                    head.labels(chunk),
                    head.probabilities(head.predictors(chunk, parameters)),
                )
                truth = chances[labels, np.arange(len(labels))]
                usual, if_suspect = self.estimate.doubts(head, labels, truth, shells)
                doubts = np.maximum(doubts, if_suspect if suspect else usual)
            pieces.append(np.where(np.isnan(chunk.leverage), np.nan, doubts))
        return np.concatenate(pieces)


def conclude(
    problem: Problem,
    estimate: Estimate,
    accounts: list[Account],
    factors: Sequence[Factor | None],
    shard_thetas: Floats,
) -> LogisticFit:
    """Pool the kept shards' accounts. A factor is the information of a head's last step."""
    totals = np.sum([account.totals for account in accounts], axis=0)
    n_rows = max(totals[0], sum(account.tally.n_rows for account in accounts))
    seen = (totals > 0) | (np.arange(len(totals)) <= len(problem.frame.center))
    logits: list[LinearFit] = []
    for head, parameters, factor in zip(problem.heads, estimate.parameters, factors, strict=True):
        meat = reduce(np.add, (account.meats[head.column] for account in accounts))
        factor = factor or head.factor(meat, 1.0)
        inverse = factor.inverse()
        # The ridge counts as data, so that a separable term is uncertain and not exact.
        by_row = inverse @ (meat + np.diag(head.whole.ridge)) @ inverse * (totals[0] / n_rows)
        scores = np.array([a.scores[head.column] for a in accounts if a.totals[0] > 0])
        covariances = (by_row, cluster_covariance(inverse, scores))
        free = np.isin(np.arange(len(totals)), head.terms.natural)
        estimable: Flags = free & seen & (inverse.diagonal()[: len(totals)] > 0)
        for mix in head.shown:
            by_rows, by_shards = (_mixed(head, mix, matrix) for matrix in covariances)
            logit = LinearFit(
                origin=problem.frame.origin,
                scale=problem.frame.scale,
                theta=mix @ head.thetas(parameters),
                covariance=by_rows,
                cluster_covariance=by_shards,
                unit=1.0,
                free=free,
                estimable=estimable,
                seen=seen,
                dof=float(max(n_rows - factor.rank, n_rows / 2)),
                n_clusters=len(scores),
            )
            logits.append(logit)
    return LogisticFit(tuple(logits), problem.frame, estimate, shard_thetas)


def _mixed(head: Head, mix: Floats, covariance: Floats) -> Floats:
    """Return the covariance of one mixture of a head's thetas."""
    shape = (head.n_classes - 1, len(head.terms))
    blocks = covariance[: -head.n_classes, : -head.n_classes].reshape(shape * 2)
    return np.einsum("a,aibj,b->ij", mix, blocks, mix)
