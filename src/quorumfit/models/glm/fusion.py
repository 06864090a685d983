"""Ways to make one estimate from the shards' own, each of which comes with its Gram matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.design import Design, weighted_sum
from quorumfit.numerics.median import geometric_median
from quorumfit.numerics.quantiles import weighted_median

_WEISZFELD_STEPS = 12


@dataclass(frozen=True)
class Estimates:
    """The shards' estimates. Distances in a Gram matrix are distances between predictions."""

    design: Design
    thetas: Floats  # (n_shards, n_predictors, n_terms)
    grams: Floats  # (n_shards, n_terms, n_terms), per row
    weights: Floats
    ridge: Floats  # per row

    @cached_property
    def bounded_weights(self) -> Floats:
        """Each shard's weight, less for one whose far-out rows would make it sound sure."""
        traces = np.maximum(np.einsum("kii->k", self.grams), 1e-300)
        return self.weights * np.minimum(4 * weighted_median(traces, self.weights) / traces, 1)

    @cached_property
    def metric(self) -> Floats:
        """The pooled Gram matrix, per row."""
        return weighted_sum(self.bounded_weights / self.bounded_weights.sum(), self.grams)

    def among(self, shards: Flags) -> "Estimates":
        chosen = (self.thetas[shards], self.grams[shards], self.weights[shards])
        return Estimates(self.design, *chosen, self.ridge)

    def mean(self) -> Floats:
        return weighted_sum(self.weights / self.weights.sum(), self.thetas)

    def median(self) -> Floats:
        """Return the geometric median in the pooled metric, which is free of units."""
        factor = self.design.factor(self.metric + np.diag(self.ridge))
        right = np.zeros(self.thetas.shape[1:])
        if factor.rank:
            places = self.thetas[:, :, factor.order] @ factor.root.T
            place = geometric_median(places.reshape(len(places), -1), self.weights)
            right[:, factor.order] = place.reshape(places.shape[1:]) @ factor.root
        return factor.solve_each(right)

    def pooled(self, weights: Floats, start: Floats) -> Floats:
        """Return the fit to all shards' inliers, with `start` wherever they know nothing."""
        weights, offsets = weights / weights.sum(), self.thetas - start
        score = weighted_sum(weights, offsets @ self.grams + self.ridge * offsets)
        factor = self.design.factor(weighted_sum(weights, self.grams) + np.diag(self.ridge))
        return start + factor.solve_each(score)

    def informed_median(self, start: Floats) -> Floats:
        """Minimise the sum of distances, each in that shard's own Gram matrix.

        A shard thus abstains on what it has not seen, such as a level that it lacks.
        """
        theta = start
        for _ in range(_WEISZFELD_STEPS):
            distances = self.distances(theta)
            typical = float(weighted_median(distances, self.weights))
            if typical < 1e-12:
                break
            theta = self.pooled(self.bounded_weights / np.maximum(distances, 0.05 * typical), theta)
        return theta

    def distances(self, theta: Floats) -> Floats:
        offsets = self.thetas - theta
        return np.sqrt(np.maximum(np.einsum("kdi,kdi->k", offsets, offsets @ self.grams), 0))

    def completed(self, shard: int, theta: Floats, default: Floats) -> Floats:
        """Fill in, from `default`, whatever one shard's estimate `theta` has not seen."""
        factor = self.design.factor(self.grams[shard] + 1e-4 * self.metric)
        return theta + factor.solve_each(1e-4 * (default - theta) @ self.metric)
