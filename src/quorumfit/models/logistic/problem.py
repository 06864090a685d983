"""What every round of one classification shares."""

from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.frame import Frame
from quorumfit.models.linear.terms import Terms
from quorumfit.models.logistic.head import Head
from quorumfit.models.sampling import Sampler

#: It keeps the coefficients of separable classes finite when alpha is 0.
_LEAST_RIDGE = 1e-5
_ROWS_FOR_NOISE = 20
#: Slopes are plausible while their mean square is below this many times the prior's variance.
_PLAUSIBLE, _MOST_RELAXATIONS = 1.3, 4
#: One array for each head.
PerHead = tuple[Floats, ...]


@dataclass(frozen=True)
class Problem:
    """The agreed frame, and one head for each target column."""

    frame: Frame
    heads: tuple[Head, ...]
    sampler: Sampler
    max_outliers: float
    total_weight: float  # of all shards' rows, roughly
    prior: float  # the ridge on a feature of unit variance, where the user gave none

    @property
    def terms(self) -> Terms:
        """The terms, which only their ridge tells apart from head to head."""
        return self.heads[0].terms

    @property
    def row_weight(self) -> float:
        """The weight that counts as one row. It is less than one where all weights are."""
        return min(self.sampler.layout.max_weight, 1.0)

    @property
    def n_rows(self) -> float:
        return self.total_weight / self.row_weight

    @property
    def least_noise(self) -> float:
        """The noise that bounds any one row's loss, and is too little to bend a clean fit."""
        return (self.max_outliers > 0) * 0.01 / max(self.total_weight, self.sampler.size)

    def can_fit_noise(self, head: Head) -> bool:
        """With few rows a coefficient, fitted noise only excuses the rows that do not overfit."""
        return self.max_outliers > 0 and self.n_rows >= _ROWS_FOR_NOISE * head.size

    def with_prior(self, gram: Floats) -> "Problem":
        """Set the ridge, given any multiple of the Gram matrix of the rows within the guard."""
        terms, numbers = self.terms, 1 + np.flatnonzero(~self.frame.tied)
        moments = gram / max(gram[0, 0], 1e-300)
        variances = np.ones(len(terms))
        variances[0] = 0
        variances[numbers] = (moments[numbers, numbers] - moments[0, numbers] ** 2).clip(0.1)
        # However many columns there are, a level or a dummy may move the log odds by about one.
        priors = np.full(len(terms), min(self.prior, self.row_weight))
        priors[numbers] = self.prior
        ridge = np.maximum(terms.ridge, priors.clip(_LEAST_RIDGE) * variances)
        terms = replace(terms, ridge=ridge)
        return replace(self, heads=tuple(replace(head, terms=terms) for head in self.heads))

    def relaxed(self, head: Head, parameters: Floats, score: Floats, information: Floats) -> Head:
        """Weaken the default prior until the slopes that the data ask for are plausible under it.

        Correlated columns can need large slopes that nearly cancel.
        """
        numbers = 1 + np.flatnonzero(~self.frame.tied)
        for _ in range(_MOST_RELAXATIONS if self.prior and len(numbers) else 0):
            factor, ridge = head.factor(information, 1.0), head.terms.ridge.copy()
            step = factor.solve(score - head.whole.ridge * parameters)
            slopes = head.thetas(parameters + step)[:, numbers]
            variances = head.thetas(np.square(factor.whitener()).sum(axis=1))[:, numbers]
            # MacKay's (1992) count of the slopes that the data determine, and not the prior.
            n_determined = np.sum(1 - ridge[numbers] * variances)
            surprise = np.sum(ridge[numbers] * slopes**2) / self.row_weight / (n_determined + 2)
            if surprise < _PLAUSIBLE:
                break
            ridge[numbers] = np.maximum(ridge[numbers] / surprise, _LEAST_RIDGE)
            head = replace(head, terms=replace(head.terms, ridge=ridge))
        return head


def shares_of(totals: Floats, unseen: float) -> Floats:
    """Return the classes' shares, as if each had `unseen` more weight, so that none is zero."""
    return (totals + unseen) / (totals + unseen).sum(axis=-1, keepdims=True)


def wrong_label_chance(truth: Floats, noise: Floats, total_noise: float) -> Floats:
    """Return the chance that a label is wrong, given the model's chance that it is right.

    `noise` is the chance that a row gets that label at random, and `total_noise` any label.
    """
    return noise * (1 - truth) / ((1 - total_noise) * truth + noise)
