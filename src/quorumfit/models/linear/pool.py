"""The shards' quadratic models of a loss, pooled over those that agree with one another."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.consensus import Jury
from quorumfit.models.linear.terms import Factor, Terms, stretch, weighted_sum

#: A shard that is set aside keeps this much weight, which decides only what no other shard sees.
_WHISPER = 1e-8


@dataclass(frozen=True)
class Pool:
    """Each shard's curvature, and the step from `theta` that it would take on its own."""

    terms: Terms
    theta: Floats
    grams: Floats  # (k, n_terms, n_terms)
    wishes: Floats  # (k, n_terms)
    penalty: float  # the ridge's weight against the Gram matrices

    def weights(self, kept: Flags) -> Floats:
        """Return how much each shard's sums count."""
        if kept.all():
            return np.ones(len(kept))
        traces = np.einsum("kii->k", self.grams)
        loudest = max(traces[kept].max(), 1e-300)
        return np.where(kept, 1.0, _WHISPER * loudest / np.maximum(traces, loudest))

    def gram(self, kept: Flags) -> Floats:
        return weighted_sum(self.weights(kept), self.grams)

    def step(self, kept: Flags) -> tuple[Floats, Factor, Floats]:
        """Return the Newton step of the kept shards, its factor and their Gram matrix."""
        weights, gram = self.weights(kept), self.gram(kept)
        # Through its own Gram matrix, a shard cannot pull on terms that it claims not to see.
        gradient = weights @ stretch(self.grams, self.wishes)
        factor = self.terms.factor(gram, self.penalty)
        return factor.solve(gradient - self.penalty * self.terms.ridge * self.theta), factor, gram

    def judge(self, jury: Jury, variances: Floats) -> tuple[Flags, Floats]:
        """Return the shards that agree, and each one's offset from them in noise scales."""
        # The ridge shrinks every shard's fit alike, which is no disagreement between them.
        free = Pool(self.terms, self.theta, self.grams, self.wishes, 0.0)
        latest = {}

        def measure(kept: Flags | None) -> Floats:
            offsets = self.wishes - (0 if kept is None else free.step(kept)[0])
            latest["pulls"] = pulls = stretch(self.grams, offsets)
            latest["statistics"] = np.einsum("ki,ki->k", offsets, pulls) / variances
            return latest["statistics"]

        def appeal(kept: Flags, accused: Flags) -> Floats:
            # Chow's test: the loss that remains when the kept shards give way as far as they can.
            gram, relief = self.gram(kept), []
            for shard in np.flatnonzero(accused):
                pull = latest["pulls"][shard]
                relief.append(pull @ self.terms.factor(gram + self.grams[shard]).solve(pull))
            return latest["statistics"][accused] - np.array(relief) / variances[accused]

        kept = jury.agreeing(measure, appeal)
        return kept, jury.offsets(latest["statistics"])
