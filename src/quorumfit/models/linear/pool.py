"""The shards' quadratic models of a loss, pooled over those that agree with one another."""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.consensus import Jury
from quorumfit.models.linear.bloc import find_bloc, widest_direction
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
        # Neither far-out rows nor a far-out wish may make a whisper heard.
        volume = np.maximum(traces / loudest, 1) * np.maximum(np.abs(self.wishes).max(axis=1), 1)
        return np.where(kept, 1.0, _WHISPER / volume)

    def gram(self, kept: Flags) -> Floats:
        return weighted_sum(self.weights(kept), self.grams)

    def step(self, kept: Flags) -> tuple[Floats, Factor, Floats]:
        """Return the Newton step of the kept shards, its factor and their Gram matrix."""
        weights, gram = self.weights(kept), self.gram(kept)
        # Through its own Gram matrix, a shard cannot pull on terms that it claims not to see.
        gradient = weights @ stretch(self.grams, self.wishes)
        factor = self.terms.factor(gram, self.penalty)
        return factor.solve(gradient - self.penalty * self.terms.ridge * self.theta), factor, gram

    def judge(self, jury: Jury, variances: Floats, seeks_bloc: bool) -> tuple[Flags, Floats]:
        """Return the shards that agree, and each one's offset from them in noise scales."""
        # The ridge shrinks every shard's fit alike, which is no disagreement between them.
        free = Pool(self.terms, self.theta, self.grams, self.wishes, 0.0)
        latest = {}

        def measure(kept: Flags | None) -> Floats:
            latest["offsets"] = offsets = self.wishes - (0 if kept is None else free.step(kept)[0])
            latest["pulls"] = pulls = stretch(self.grams, offsets)
            return np.einsum("ki,ki->k", offsets, pulls) / variances

        def appeal(kept: Flags, accused: Flags) -> Floats:
            # Chow's test: the loss that remains when the kept shards give way as far as they can.
            gram, losses = self.gram(kept), []
            for shard in np.flatnonzero(accused):
                joint = self.terms.factor(gram + self.grams[shard])
                losses.append(latest["pulls"][shard] @ joint.solve(gram @ latest["offsets"][shard]))
            return np.array(losses) / variances[accused]

        kept = jury.agreeing(measure, appeal)
        if 2 * jury.size[kept].sum() < jury.size.sum():
            # Most fitting rows cannot be in the wrong. Slices of rows sorted by y all pull apart.
            kept = np.ones(len(kept), dtype=bool)
        if seeks_bloc:
            kept &= ~free._bloc(kept & (jury.size > jury.dof), jury.voice, variances)
        return kept, jury.offsets(measure(kept))

    def _bloc(self, kept: Flags, voice: Floats, variances: Floats) -> Flags:
        bloc = np.zeros(len(kept), dtype=bool)
        if not kept.any():
            return bloc
        step, factor, gram = self.step(kept)
        pulls = stretch(self.grams, self.wishes - step)[kept]
        whitener = factor.whitener()
        units = np.sqrt(variances[kept] * self.grams[kept, 0, 0] / gram[0, 0])
        direction = widest_direction(pulls @ whitener / units[:, None])
        if direction is not None:
            along = whitener @ direction
            stiffness = np.maximum((self.grams @ along)[kept] @ along, 1e-12)
            bloc[kept] = find_bloc(
                pulls @ along / stiffness, variances[kept] / stiffness, voice[kept]
            )
        return bloc
