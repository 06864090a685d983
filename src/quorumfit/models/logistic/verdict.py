"""Decides which shards and which shells of leverage a classification may learn from."""

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.consensus import Jury
from quorumfit.models.linear.shells import N_INNER, N_RADIAL, Guard
from quorumfit.models.linear.terms import stretch, weighted_sum
from quorumfit.models.logistic.head import Head
from quorumfit.models.logistic.problem import shares_of
from quorumfit.models.logistic.sums import Estimate, Summary

#: A shard is worse than chance when its rows lose this much log-likelihood each, and then some.
_DEFICIT_A_ROW, _DEFICIT_OF_A_SHARD = 0.05, 10.0
#: The same allowances for a shell, against the innermost one.
_SLACK_A_ROW, _DEFICIT_OF_A_SHELL = 0.02, 1.0
#: The other rows may miss a good bunch's log odds by this many of their standard errors.
_EXCUSED_ERRORS = 3.5
#: A shard in which a class is this many times as common, or as rare, is not judged by its pull.
_OTHER_MIX = 2.0


def shell_trust(summaries: list[Summary], guard: Guard, row_weight: float) -> Floats:
    """Trust the shells whose labels the fit foretells about as well as the innermost one's.

    A bunch may lie where the classes mix, so it need only be foretold no worse than by chance.
    """
    gains = np.sum([summary.gains.mean(axis=0) for summary in summaries], axis=0) / row_weight
    n_rows = np.sum([summary.shell_weights for summary in summaries], axis=0) / row_weight
    usual = np.full(len(gains), 0.8 * max(gains[0], 0) / max(n_rows[0], 1) - _SLACK_A_ROW)
    usual[N_RADIAL:] = -_DEFICIT_A_ROW - _excused(summaries, guard, row_weight)
    trusted = gains >= usual * n_rows - _DEFICIT_OF_A_SHELL - 2 * np.sqrt(n_rows)
    trusted[:N_RADIAL] &= _unmixed(gains[:N_RADIAL], n_rows[:N_RADIAL])
    trusted[0] = True
    return trusted.astype(np.float64)


def _excused(summaries: list[Summary], guard: Guard, row_weight: float) -> Floats:
    """Return the loss a row that the error of the fit itself may cause in each bunch."""
    axes, size = guard.bunches, guard.bunches.shape[1]
    if len(axes) == 0:
        return np.zeros(0)
    grams = (np.mean([own[:size, :size] for own in one.informations], axis=0) for one in summaries)
    precisions = np.einsum("bt,bt->b", axes @ sum(grams), axes) / row_weight
    errors = _EXCUSED_ERRORS / np.sqrt(precisions.clip(1e-4))  # in the log odds
    if guard.has_orphans:  # They have had their own effect, so nothing excuses them.
        errors[-1] = 0
    return np.log(np.cosh(errors / 2))


def _unmixed(gains: Floats, n_rows: Floats) -> Flags:
    """Flag the shells that show no sign of wrong cells, which would pass for label noise.

    A shell that does worse than chance proves that there are some. Good rows are easier to
    foretell the farther out they lie, so a shell, and the next, must then match every nearer one.
    """
    errors = np.sqrt(n_rows)
    if (gains >= -_DEFICIT_OF_A_SHELL - 2 * errors)[1:].all():
        return np.ones(len(gains), dtype=bool)
    best = np.maximum.accumulate((gains - 2 * errors) / np.maximum(n_rows, 1))
    matches = gains >= (best - _SLACK_A_ROW) * n_rows - _DEFICIT_OF_A_SHELL - errors
    matches[N_INNER:-1] &= matches[N_INNER + 1 :]
    return matches


def worse_than_chance(summaries: list[Summary], trust: Floats, row_weight: float) -> Flags:
    """Flag the shards whose labels the class shares alone would foretell clearly better."""
    gains = np.array([summary.gains @ trust for summary in summaries])
    weights = np.array([summary.shell_weights @ trust for summary in summaries])
    # One poisoned tag among many is enough, so the losses of tags are not offset by others' gains.
    deficits = np.maximum(-gains - _DEFICIT_A_ROW * weights[:, None], 0).sum(axis=1)
    return deficits > _DEFICIT_OF_A_SHARD * row_weight


class Pulls:
    """How hard each shard pulls on one head's slopes, with intercepts of its own.

    Sites differ in how common each class is, down to holding one class only, and that is no lie.
    """

    def __init__(self, head: Head, estimate: Estimate, summaries: list[Summary]) -> None:
        h, self._head = head.column, head
        self._scores = np.array([summary.scores[h] for summary in summaries])
        self._informations = np.array([summary.informations[h] for summary in summaries])
        self._shrinking = head.whole.ridge * estimate.parameters[h]
        self._factors = [head.factor(information, 1.0) for information in self._informations]
        self._intercepts = len(head.terms) * np.arange(head.n_classes - 1)
        totals = np.array([summary.class_totals[h] for summary in summaries])
        usual = shares_of(totals.sum(axis=0), 1e-300)
        ratios = shares_of(totals + 10 * usual, 0) / usual
        self._is_judged = (np.abs(np.log(ratios)) < np.log(_OTHER_MIX)).all(axis=1)
        self.dof = np.array([factor.rank for factor in self._factors]) * self._is_judged
        self.size = self._informations[:, self._intercepts, self._intercepts].sum(axis=1)

    def statistics(self, kept: Flags | None) -> Floats:
        scores = self._scores
        if kept is not None:
            factor = self._head.factor(weighted_sum(kept.astype(float), self._informations), 1.0)
            step = factor.solve(kept @ scores - self._shrinking)
            scores = scores - stretch(self._informations, np.broadcast_to(step, scores.shape))
        whole = [g @ factor.solve(g) for g, factor in zip(scores, self._factors, strict=True)]
        at = self._intercepts
        blocks = self._informations[:, at[:, None], at] + 1e-9 * np.eye(len(at))
        own = np.linalg.solve(blocks, scores[:, at, None])[:, :, 0]
        # Twice, because another intercept also bends the slopes of a model that is not linear.
        mix = 2 * np.einsum("kd,kd->k", own, scores[:, at])
        return np.maximum(whole - mix, 0) * self._is_judged


def agreeing(pulls: list[Pulls], say: Floats, sound: Flags, row_weight: float) -> Flags:
    """Return the sound shards that do not pull far harder than the rest."""
    dof, size = np.sum([(one.dof, one.size) for one in pulls], axis=0)

    def measure(kept: Flags | None) -> Floats:
        return np.sum([one.statistics(kept) for one in pulls], axis=0) / row_weight

    return sound & Jury(dof, size / row_weight, say, sound).agreeing(measure)
