"""The coordinator's side of refinement: which fit goes on, on which rows, and what to ask next."""

from dataclasses import replace
from functools import reduce
from itertools import compress
from operator import add
from typing import Any

import numpy as np

from quorumfit.contracts import Answers, Flags, Floats
from quorumfit.models.glm.admission import Evidence, holds_a_class
from quorumfit.models.glm.conditioning import Decompose, doubtful_numbers
from quorumfit.models.glm.descent import Descent
from quorumfit.models.glm.label_noise import noisy_curve, shows_noise
from quorumfit.models.glm.levels import MOST_AT_ONCE, Recenter, lost_levels
from quorumfit.models.glm.multinomial import NoisyLabels
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.summarize import Summarize
from quorumfit.models.glm.target import Sizes, Target
from quorumfit.models.robust.leverage import Limits
from quorumfit.models.robust.trimming import has_normal_core, should_trim
from quorumfit.models.sampling import capped, sample_weights

#: Steps, in standard errors: one that allows decisions, and the last one worth a round.
_ROUGH, _SETTLED = 1.0, 0.01
#: The audit must find a step shorter than this. On large data, half of it is not worth a pass.
_CONFIRMED = 0.1
#: Decisions wait no more rounds than this for a fit to come to rest.
_LONGEST_WAIT = 4
#: Label noise settles slowly, but in fewer rounds than this unless replies are garbled.
_LONGEST_WAIT_FOR_LABELS = 25
#: Data of fewer cells is not worth a saving: it has no rounds on samples, and each has information.
_SMALL = 400_000
_MOST_RECENTERINGS = 4
#: A log mean that starts too high falls by one a round, and no rate is below e⁻¹⁵ of its start.
_LONG_MOVE, _MOST_LONG_MOVES = 0.05, 15


class Refinement:
    """Improves one `Descent`, or a plain and a trimmed one until it can choose between them.

    Large data is first settled on the shards' samples.
    """

    def __init__(
        self, problem: Problem, descents: list[Descent], limits: Limits, n_sampled: int
    ) -> None:
        self._problem, self._descents, self.limits = problem, descents, limits
        n_shards, design = len(descents[0].kept), problem.design
        self._is_small = problem.n_rows * len(design) < _SMALL
        is_worth_sampling = problem.n_rows > 4 * n_sampled and not self._is_small
        self._on_sample = is_worth_sampling and (
            len(descents) > 1 or not problem.settings.family.is_quadratic
        )
        self.basis: Floats | None = None
        self._aliases = np.zeros(design.width, dtype=bool)
        self._doubtful = self._aliases
        self._entering: Flags | None = None
        self._recentered: list[Floats] = []
        self._awaits_noise = problem.settings.label_noise is not False
        self._n_rounds = self._n_settling = self._n_bases = 0
        self._n_rows, self._ratios = np.zeros(n_shards), np.ones(n_shards)
        self.question: Summarize | Decompose | Recenter = self._summarize()

    @property
    def descent(self) -> Descent:
        return self._descents[0]

    def audit(self, with_mask: bool) -> Summarize:
        """Ask for the closing sums. Their estimate is the fit, unless it proves unsettled."""
        self._descents, self._on_sample = self._descents[:1], False
        question = replace(self._summarize(), is_audit=True, with_mask=with_mask)
        has_excess = question.estimates[0].is_trimmed
        self.question = replace(question, with_information=question.with_information or has_excess)
        return self.question

    def _summarize(self) -> Summarize:
        return Summarize(
            self._problem,
            tuple(target.estimate for one in self._descents for target in one.targets),
            self.limits,
            self.basis,
            self._on_sample,
            self._is_small
            or self._on_sample
            or any(one.wants_information for one in self._descents),
            self._entering,
            rejected=tuple(
                np.flatnonzero(~one.sites.kept) for one in self._descents for _ in one.targets
            ),
        )

    def absorb(self, answers: Answers[Any]) -> Sizes:
        """Hand the answers to a `Summarize` to the descents."""
        shards, weights = np.array(answers.shards), np.array([a.weight for a in answers.values])
        # A shard's rows do not change, so of two replies that differ in weight, one is garbled.
        is_whole = 2 * weights >= self._n_rows[shards]
        is_whole |= not is_whole.any()
        void = shards[weights > 2 * self._n_rows[shards]]
        if answers.values[0].tally is not None:  # In an audit, no earlier sums can stand in.
            void = np.union1d(void, np.setdiff1d(range(len(self._n_rows)), shards[is_whole]))
        shards, summaries = shards[is_whole], list(compress(answers.values, is_whole))
        self._n_rows[shards] = weights[is_whole]
        seen = np.array([max(one.n_seen, 1) for one in summaries])
        self._ratios[shards] = answers.n_rows[is_whole] / seen if self._on_sample else 1
        whole = self._n_rows * self._ratios
        credited = whole if answers.verified else capped(whole)
        ratios = (
            credited / np.maximum(self._n_rows, 1e-300) if self._on_sample else self._ratios.copy()
        )
        fraction = (
            sample_weights(credited, self._n_rows).max() / ratios.max() if self._on_sample else 1.0
        )
        self.sizes = Sizes(self._n_rows, ratios, fraction, credited)
        count = len(self.descent.targets)
        for at, descent in enumerate(self._descents):
            own = [one.sums[at * count : (at + 1) * count] for one in summaries]
            descent.absorb(dict(zip(shards.tolist(), own, strict=True)), void)
        return self.sizes

    def advance(self, answers: Answers[Any]) -> bool:
        """Read the answers to `question`. Return whether there is a next one."""
        question = self.question
        if isinstance(question, Summarize):
            self.absorb(answers)
            return self.step()
        if isinstance(question, Decompose):
            self._aliases, self._n_bases = self._aliases | self._doubtful, self._n_bases + 1
            basis = question.basis(answers.values, self._doubtful)
            if basis is not None:
                self.basis = basis
                self._restart()
        else:
            for (target,) in (descent.targets for descent in self._descents):
                target.estimate = question.restored(target.estimate, answers.values)
            self._n_rounds -= 2 * (len(self._descents) > 1)
            self._restart()
        return self._ask()

    def step(self) -> bool:
        """Act on the sums that were absorbed. Return whether there is a next question."""
        asked = self.question
        assert isinstance(asked, Summarize)
        for descent in self._descents:
            descent.advance(self.sizes)
        self._n_rounds += 1
        if self._entering is not None:
            self._n_settling = 0
            self.limits, self._entering = self.limits.admitting(self._entering), None
            return self._ask(with_information=True)
        if asked.with_information and self._is_ill_conditioned():
            self.question = Decompose(self._problem, self.limits, self._on_sample)
            return True
        size = max(one.size for one in self._descents)
        remaining = max(one.remaining for one in self._descents)
        if self._on_sample and size < _ROUGH:  # Both fits are at the start, whatever their tuning.
            remaining = self.descent.remaining
        was_sampled = not self._on_sample and self._n_rounds > _LONGEST_WAIT
        is_still = max(size, remaining) < _ROUGH or self._n_rounds >= _LONGEST_WAIT or was_sampled
        # With few rows the first cutoff is a generous guess, which must not decide.
        tuner = self.descent.tuner
        is_guess = self._n_rounds == 1 and tuner is not None and tuner.majority.has_few_rows
        if len(self._descents) > 1 and is_still and not is_guess:
            if not self._on_sample and self._restore_levels():
                return True
            self._choose()
        if self._on_sample:
            if is_still or (len(self._descents) == 1 and remaining < _ROUGH):
                self._on_sample, self._n_rounds = False, _LONGEST_WAIT
                self._restart()
            return self._ask()
        if len(self._descents) > 1:
            return self._ask()
        descent = self.descent
        if (is_still or descent.remaining < _ROUGH or asked.is_audit) and self._widen():
            return True
        settings = self._problem.settings
        # A log link can need many long steps, which are no flipping.
        is_long = settings.has_log_link and descent.targets[0].drift > _LONG_MOVE
        self._n_settling += not is_long or self._n_rounds > _MOST_LONG_MOVES
        # Rows on a border can flip for ever, so the bar rises once a fit has had its rounds.
        wait = _LONGEST_WAIT if settings.is_numeric else _LONGEST_WAIT_FOR_LABELS
        slack = 2.0 ** max(self._n_settling - wait, 0)
        if asked.is_audit:
            return descent.size > _CONFIRMED * slack and self._ask()
        settled = _SETTLED if self._is_small or not settings.max_outliers else _CONFIRMED / 2
        return descent.remaining > settled * slack and self._ask()

    def _ask(self, with_information: bool = False) -> bool:
        self.descent.wants_information |= with_information
        self.question = self._summarize()
        return True

    def _restart(self) -> None:
        for descent in self._descents:
            descent.restart(self.basis)

    def _is_ill_conditioned(self) -> bool:
        target = self.descent.targets[0]
        information = target.quadratics.pooled(self.descent.kept * self.sizes.to_whole)[1]
        self._doubtful = doubtful_numbers(target.equations.design, information)
        return self._n_bases < 2 and bool((self._doubtful & ~self._aliases).any())

    def _choose(self) -> None:
        """Keep the plain descent or the trimmed one. A sample cannot prove a tail to be error."""
        kept, tuner = self.descent.kept, self.descent.tuner
        assert tuner is not None
        weightings: list[Any] = [one.targets[0].asked for one in self._descents]
        plain, tight = (
            weighting.residuals(descent.table(self.sizes, kept).sum(axis=0))
            for weighting, descent in zip(weightings, self._descents, strict=True)
        )
        counted = plain.below(weightings[0].cutoff)
        # Rows just past the cutoff show that it lies in no gap, and they belong to the tail.
        n_cut = plain.n_rows - plain.below(1.3 * weightings[0].cutoff).n_rows
        if not should_trim(tight, counted, n_cut, tuner.majority):
            del self._descents[1]
        elif not self._on_sample:
            del self._descents[0]

    def _widen(self) -> bool:
        """Take in what the fit so far has left out or simplified. Say whether there was any."""
        return self._admit_groups() or self._restore_levels() or self._fit_noise()

    def _admit_groups(self) -> bool:
        descent, settings = self.descent, self._problem.settings
        admitted = np.zeros(self.limits.n_groups, dtype=bool)
        votes: list[Evidence] = []
        for target in descent.targets:
            found = [s.evidence for j, s in target.sums.items() if descent.kept[j] and s.evidence]
            if not (found := [one for one in found if one.sums.shape[1] == len(admitted)]):
                return False
            votes.append(reduce(add, found))
            if not settings.is_numeric:
                near = target.pooled(lambda sums: sums.totals, descent.kept * 1.0)
                near /= np.maximum(target.estimate.weighting.class_weights, 1e-300)  # type: ignore[union-attr]
                admitted |= holds_a_class(votes[-1].totals, near, settings.max_outliers)
        pooled = reduce(add, votes)
        admitted |= pooled.admits(
            len(self.limits.cells), self.limits.is_normal, self._has_normal_noise()
        )
        if not admitted.any():
            return False
        if settings.is_numeric:
            self._entering = admitted
        else:
            self.limits = replace(self.limits.admitting(admitted), is_normal=False)
        return self._ask(with_information=True)

    def _has_normal_noise(self) -> bool:
        if not self._problem.settings.family.is_quadratic:
            return True  # The noise of labels and counts has no shape that could say otherwise.
        weighting: Any = self.descent.targets[0].asked
        table = self.descent.table(self.sizes, self.descent.kept).sum(axis=0)
        return has_normal_core(weighting.residuals(table))

    def _restore_levels(self) -> bool:
        design, target = self._problem.design, self.descent.targets[0]
        settings = self._problem.settings
        if (
            not len(design.indicators)
            or not settings.max_outliers
            or len(self._recentered) >= _MOST_RECENTERINGS
        ):
            return False
        terms = target.pooled(lambda sums: sums.terms[:3], self.descent.kept * 1.0)
        axes = lost_levels(design, terms)
        is_far = np.abs(axes @ terms[2]) > np.abs(axes @ terms[:2].sum(axis=0))
        exempt = axes[is_far & (np.abs(axes[:, 1:] @ self.limits.exempt[1:]) < 0.5)].sum(axis=0)
        may_be_blind = settings.is_numeric and not settings.site_effects
        if may_be_blind and target.factor and target.factor.rank < len(design.sparse):
            information = target.quadratics.pooled(self.descent.kept * 1.0)[1]
            blind = target.equations.in_frame(target.factor.blind_directions(information).T).T
            is_seen = np.abs(blind @ terms[2]) > 1e-6 * (np.abs(blind) @ np.abs(terms[2])) + 1e-6
            axes = np.concatenate(
                [axes, blind[is_seen & ~(np.abs(blind[:, 1:] @ axes[:, 1:].T) > 0.5).any(axis=1)]]
            )
        for earlier in self._recentered:
            axes = axes[~(axes[:, None] == earlier).all(axis=2).any(axis=1)]
        if len(axes) == 0:
            return False
        self._recentered.append(axes[:MOST_AT_ONCE])
        self.limits = replace(self.limits, exempt=self.limits.exempt + exempt)
        if not settings.is_numeric:
            return self._ask(with_information=True)
        self.question = Recenter(self._problem, target.estimate, self.limits, self._recentered[-1])
        return True

    def _fit_noise(self) -> bool:
        if not self._awaits_noise or self.descent.targets[0].drift > 0.3:
            return False
        self._awaits_noise, descent = False, self.descent
        insists = self._problem.settings.label_noise is True
        tables = [descent.table(self.sizes, descent.kept, at) for at in range(len(descent.targets))]
        noisy = [
            pair
            for pair in zip(descent.targets, tables, strict=True)
            if insists or shows_noise(pair[1], descent.targets[0].has_long_tails)
        ]
        for target, table in noisy:
            _start_noise(target, table)
        if noisy:
            self._restart()
        return bool(noisy) and self._ask()


def _start_noise(target: Target, tables: Floats) -> None:
    """Give an estimate label noise, and the steeper slopes that go with it, from its own tables."""
    estimate: Any = target.estimate
    class_weights, thetas = estimate.weighting.class_weights, estimate.thetas
    if len(tables) == 1:
        shift, stretch, *noise = noisy_curve(tables[0] * class_weights.clip(1e-6)).parameters
        thetas = thetas * stretch
        thetas[0, 0] += shift * (0 in target.equations.design.natural)
    else:
        curves = np.array([noisy_curve(table).parameters for table in tables])
        thetas, noise = thetas * np.median(curves[:, 1]), list(curves[:, 3])
    family = NoisyLabels(len(class_weights))
    target.estimate = replace(estimate, family=family, parameters=np.append(thetas, noise))
