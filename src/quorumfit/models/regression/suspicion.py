"""Decides when a round of rescue is worth its cost, and what it should ask."""

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.regression.problem import Problem
from quorumfit.models.regression.rescue import Rescue, Suspect
from quorumfit.models.regression.sums import Estimate

_MAX_ROUNDS = 8
#: A far group is admitted if the slope that fits it is within this many errors of the near rows'.
_ADMISSION = 3.5


class Suspicion:
    """Remembers what was examined, so that nothing is asked twice about the same estimate."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._n_rounds = 0
        self._scale = 0.0  # of the estimate at which `_tried` was begun
        self._tried: set[tuple[str, int]] = set()
        #: Of the rows within the guard alone: a far row that fits by luck must not pin a slope.
        self.near_gram = np.zeros((len(problem.terms),) * 2)

    def succeeded(self) -> None:
        """Look at everything again, since a row can belong to several groups."""
        self._tried.clear()

    def rescue(
        self, estimate: Estimate, gram: Floats, missed: Floats, stranded: Floats
    ) -> Rescue | None:
        """Return the question, if any. `missed` and `stranded` are the pooled `Summary.misfits`."""
        if self._n_rounds >= _MAX_ROUNDS:
            return None
        if estimate.scale < self._scale / 2:  # Rows that fitted the rougher estimate may now miss.
            self._tried, self.near_gram = set(), gram
        if not self._tried:
            self._scale = estimate.scale
        terms, tied = self._problem.terms, self._problem.frame.tied
        starved = self._untried("starved", np.abs(missed) > 0.5 * gram.diagonal())
        levels = [term for term in starved if term > len(tied)]
        dummies = [term for term in starved if 0 < term <= len(tied) and tied[term - 1]]
        suspects = [
            Suspect(np.eye(1, len(terms), term)[0], estimate.guard.limit) for term in dummies
        ]
        if not (levels or suspects):
            suspects = self._unforeseen(estimate, gram, stranded)
        if not (levels or suspects):
            return None
        self._n_rounds += 1
        return Rescue(self._problem, estimate.theta, np.array(levels, np.intp), tuple(suspects))

    def _unforeseen(self, estimate: Estimate, gram: Floats, stranded: Floats) -> list[Suspect]:
        """Suspect the directions that no fitting row informs, and the slopes towards far groups."""
        factor, n_terms = self._problem.terms.factor(gram, 1.0), len(gram)
        is_alias = np.zeros(n_terms, dtype=bool)
        is_alias[factor.aliases] = True
        if blind := self._untried("blind", is_alias):
            directions = factor.blind_directions(gram)[np.isin(factor.aliases, blind)]
            return [Suspect(direction) for direction in directions]
        unit = min(self._problem.sampler.layout.max_weight, 1)
        is_far = stranded[0] > 1.5 * unit
        aims = [(term, np.eye(1, n_terms, term)[0]) for term in self._untried("far", is_far)]
        if aims and is_far.sum() > 1:  # Columns that rise together are uncertain only together.
            aims.append((int(stranded[0].argmax()), stranded[1] / np.abs(stranded[1]).max()))
        suspects, near = [], self._problem.terms.factor(self.near_gram, 1.0)
        for term, aim in aims:
            # This moves the fit at the aim with the least cost to the rows that fit.
            direction = near.solve(aim)
            if (variance := aim @ direction) > 0:
                allowance = _ADMISSION * estimate.scale * np.sqrt(variance * unit)
                least_size = np.sqrt(estimate.distant)
                suspects.append(Suspect(direction / variance, np.inf, term, least_size, allowance))
        return suspects

    def _untried(self, reason: str, flags: np.ndarray) -> list[int]:
        terms = [
            term for term in np.flatnonzero(flags).tolist() if (reason, term) not in self._tried
        ]
        self._tried.update((reason, term) for term in terms)
        return terms
