"""What every round of one classification shares."""

from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.models.frame import Frame
from quorumfit.models.logistic.head import Head
from quorumfit.models.sampling import Sampler

#: It keeps the coefficients of separable classes finite when alpha is 0.
_LEAST_RIDGE = 1e-5
_ROWS_FOR_NOISE = 20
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
    def least_noise(self) -> float:
        """The noise that bounds any one row's loss, and is too little to bend a clean fit."""
        return (self.max_outliers > 0) * 0.01 / max(self.total_weight, self.sampler.size)

    def can_fit_noise(self, head: Head) -> bool:
        """With few rows a coefficient, fitted noise only excuses the rows that do not overfit."""
        n_rows = self.total_weight / min(self.sampler.layout.max_weight, 1)
        return self.max_outliers > 0 and n_rows >= _ROWS_FOR_NOISE * head.size

    def with_prior(self, gram: Floats) -> "Problem":
        """Set the ridge, given any multiple of the Gram matrix of the rows within the guard."""
        terms, numbers = self.heads[0].terms, 1 + np.flatnonzero(~self.frame.tied)
        moments = gram / max(gram[0, 0], 1e-300)
        variances = np.ones(len(terms))
        variances[0] = 0
        variances[numbers] = (moments[numbers, numbers] - moments[0, numbers] ** 2).clip(0.1)
        ridge = np.maximum(terms.ridge, max(self.prior, _LEAST_RIDGE) * variances)
        terms = replace(terms, ridge=ridge)
        return replace(self, heads=tuple(replace(head, terms=terms) for head in self.heads))


def shares_of(totals: Floats, unseen: float) -> Floats:
    """Return the classes' shares, as if each had `unseen` more weight, so that none is zero."""
    return (totals + unseen) / (totals + unseen).sum(axis=-1, keepdims=True)


def wrong_label_chance(truth: Floats, noise: Floats, total_noise: float) -> Floats:
    """Return the chance that a label is wrong, given the model's chance that it is right.

    `noise` is the chance that a row gets that label at random, and `total_noise` any label.
    """
    return noise * (1 - truth) / ((1 - total_noise) * truth + noise)
