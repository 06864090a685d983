"""Ways to make one estimate from the shards' own, each of which comes with its Gram matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.linear.terms import Terms, stretch, weighted_sum
from quorumfit.numerics.median import geometric_median
from quorumfit.numerics.quantiles import weighted_median

_WEISZFELD_STEPS = 12


def voices(grams: Floats, say: Floats) -> Floats:
    """Return each shard's say, less for one whose far-out rows would make it sound sure."""
    traces = np.maximum(np.einsum("kii->k", grams), 1e-300)
    return say * np.minimum(4 * weighted_median(traces, say) / traces, 1)


@dataclass(frozen=True)
class Estimates:
    """The shards' estimates. Distances in a Gram matrix are distances between predictions."""

    terms: Terms
    thetas: Floats  # (k, n_terms)
    grams: Floats  # (k, n_terms, n_terms), per row
    say: Floats
    penalty: float = 0.0  # of the ridge, per row

    @cached_property
    def voice(self) -> Floats:
        return voices(self.grams, self.say)

    @cached_property
    def metric(self) -> Floats:
        """The pooled Gram matrix, per row."""
        return weighted_sum(self.voice / self.voice.sum(), self.grams)

    def among(self, shards: Flags) -> "Estimates":
        chosen = (self.thetas[shards], self.grams[shards], self.say[shards])
        return Estimates(self.terms, *chosen, self.penalty)

    def mean(self) -> Floats:
        return self.say @ self.thetas / self.say.sum()

    def median(self) -> Floats:
        """Return the geometric median in the pooled metric, which is free of units."""
        factor = self.terms.factor(self.metric, self.penalty)
        if factor.rank == 0:
            return np.zeros(len(self.terms))
        places = self.thetas[:, factor.order] @ factor.root.T
        right = np.zeros(len(self.terms))
        right[factor.order] = geometric_median(places, self.say) @ factor.root
        return factor.solve(right)

    def pooled(self, weights: Floats, start: Floats) -> Floats:
        """Return the fit to all shards' inliers, with `start` wherever they know nothing."""
        weights = weights / weights.sum()
        offsets = self.thetas - start
        pull = weights @ (stretch(self.grams, offsets) + self.penalty * self.terms.ridge * offsets)
        gram = weighted_sum(weights, self.grams)
        return start + self.terms.factor(gram, self.penalty).solve(pull)

    def informed_median(self, start: Floats) -> Floats:
        """Minimise the sum of distances, each in that shard's own Gram matrix.

        A shard thus abstains on what it has not seen, such as a level that it lacks.
        """
        theta = start
        for _ in range(_WEISZFELD_STEPS):
            distances = self.distances(theta)
            typical = float(weighted_median(distances, self.say))
            if typical < 1e-12:
                break
            theta = self.pooled(self.voice / np.maximum(distances, 0.05 * typical), theta)
        return theta

    def distances(self, theta: Floats) -> Floats:
        offsets = self.thetas - theta
        return np.sqrt(np.maximum(np.einsum("ki,ki->k", offsets, stretch(self.grams, offsets)), 0))

    def completed(self, shard: int, theta: Floats, default: Floats) -> Floats:
        """Fill in, from `default`, whatever one shard's estimate `theta` has not seen."""
        own = self.grams[shard]
        factor = self.terms.factor(own + 1e-4 * self.metric)
        return theta + factor.solve(1e-4 * self.metric @ (default - theta))
