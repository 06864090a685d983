"""Families of class labels. A label is its class's index, and class 0 is the reference."""

from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from quorumfit.contracts import Floats, Ints
from quorumfit.models.glm.family import Likelihood

_FARTHEST = 200.0  # in the log odds, so that no probability is zero


@dataclass(frozen=True)
class Multinomial:
    """Each predictor is the log odds of one class against the reference."""

    n_classes: int
    n_extras = 0
    is_quadratic = False
    prior_score = 0.0
    unit_words = " in the log odds"

    @property
    def n_predictors(self) -> int:
        return self.n_classes - 1

    @property
    def logits(self) -> Floats:
        """The logits that the user sees, per unit of each predictor. The ridge is on these."""
        if self.n_classes == 2:
            return np.ones((1, 1))
        return np.eye(self.n_classes)[:, 1:] - 1 / self.n_classes

    def probabilities(self, eta: Floats) -> Floats:
        odds = np.concatenate([np.zeros_like(eta[:1]), eta])
        odds -= odds.max(axis=0)
        np.exp(np.maximum(odds, -_FARTHEST, out=odds), out=odds)
        return odds / odds.sum(axis=0)

    def chances_of(self, labels: Ints, eta: Floats) -> Floats:
        return self.probabilities(eta).take(labels * len(labels) + np.arange(len(labels)))

    def likelihood(self, y: Floats, eta: Floats, extras: Floats) -> Likelihood:
        p, is_label = self.probabilities(eta), self.statistics(y)
        margins = eta.max(axis=0, initial=0) - np.einsum("ki,ki->i", eta, is_label[1:])
        loss = np.maximum(-np.log(np.einsum("ki,ki->i", p, is_label)), margins)
        return Likelihood(loss, (is_label - p)[1:], lambda a, b: p[a + 1] * ((a == b) - p[b + 1]))

    def statistics(self, y: Floats, offsets: Floats | None = None) -> Floats:
        return (y[:, 0] == np.arange(self.n_classes)[:, None]).astype(np.float64)

    def null_loss(self, totals: Floats, has_intercept: bool) -> float:
        shares = totals / max(totals.sum(), 1e-300) if has_intercept else 1 / self.n_classes
        return -float(xlogy(totals, shares).sum())


@dataclass(frozen=True)
class Binomial(Multinomial):
    """Two classes, whose one predictor needs one exponential a row."""

    n_classes: int = 2

    def chances_of(self, labels: Ints, eta: Floats) -> Floats:
        return 1 / (1 + np.exp(((1 - 2 * labels) * eta[0]).clip(-_FARTHEST, _FARTHEST)))

    def likelihood(self, y: Floats, eta: Floats, extras: Floats) -> Likelihood:
        signs = 1 - 2 * y[:, 0]
        margins = signs * eta[0]
        against = np.exp(np.minimum(np.maximum(margins, -_FARTHEST), _FARTHEST))
        odds = 1 + against
        other = against / odds
        return Likelihood(
            np.maximum(np.log(odds), margins), -(signs * other)[None], lambda a, b: other / odds
        )


@dataclass(frozen=True)
class NoisyLabels(Multinomial):
    """Label k has the chance q = (1 − Σν)·p + ν: with the chance ν it is given to any row at all.

    The noise ν is the extra parameters. It bounds what any one label can cost.
    """

    @property
    def n_extras(self) -> int:  # type: ignore[override]
        return self.n_classes

    def likelihood(self, y: Floats, eta: Floats, extras: Floats) -> Likelihood:
        p, is_label, last = self.probabilities(eta), self.statistics(y), self.n_predictors
        q = (1 - extras.sum()) * p + extras[:, None]
        honest = 1 - extras[:, None] / q  # the chance that each label would come from the softmax
        own_q, own_p, own_honest = (np.einsum("ki,ki->i", a, is_label) for a in (q, p, honest))
        scores = np.concatenate([own_honest * (is_label - p)[1:], (is_label - own_p) / own_q])
        r, t, s = honest**2 * q, honest * p, p / q
        sum_r, sum_t, sum_s = r.sum(axis=0), t.sum(axis=0), (s * p).sum(axis=0)

        def curvature(a: int, b: int) -> Floats:
            j, k = (at + 1 if at < last else at - last for at in (a, b))
            if a < last:
                return (j == k) * r[j] - r[j] * p[k] - r[k] * p[j] + sum_r * p[j] * p[k]
            if b < last:
                return honest[j] * ((j == k) - p[k]) - t[k] + p[k] * sum_t
            return (j == k) / q[j] - s[j] - s[k] + sum_s

        return Likelihood(-np.log(own_q), scores, curvature)


def label_family(n_classes: int, is_noisy: bool = False) -> Multinomial:
    if is_noisy:
        return NoisyLabels(n_classes)
    return Binomial() if n_classes == 2 else Multinomial(n_classes)
