"""The coordinator's record of what each shard last said during refinement."""

import numpy as np

from quorumfit.contracts import Answers, Flags, Floats
from quorumfit.models.consensus import Jury
from quorumfit.models.linear.pool import Pool
from quorumfit.models.linear.terms import Terms
from quorumfit.models.regression.census import SIZES, weights_of_bins
from quorumfit.models.regression.sums import Estimate, Summary
from quorumfit.models.sampling import capped

#: A shard is sound when most of its rows lie within this many scales, net of chance.
_SOUND_WINDOW = 2.2


class Ledger:
    """Keeps Gram matrices between the rounds that send them, and bridges one missed reply."""

    def __init__(self, terms: Terms, start: Estimate, n_shards: int) -> None:
        self._terms = terms
        n_terms = len(terms)
        self._grams = np.zeros((n_shards, n_terms, n_terms))
        self._optima = np.zeros((n_shards, n_terms))
        self._dof = np.zeros(n_shards)
        self._age = np.full(n_shards, np.inf)  # rounds since the shard's last usable reply
        self._has_gram = np.zeros(n_shards, dtype=bool)
        self._verified = True
        self.census = np.zeros((n_shards, *start.blank_census().shape))
        self._misfits = np.zeros((n_shards, 3, n_terms))
        self.n_rows = np.zeros(n_shards)
        self.lacks_gram = False

    @property
    def heard(self) -> Flags:
        return self._age <= 1

    @property
    def fresh(self) -> Flags:
        return self._age == 0

    @property
    def row_weight(self) -> float:
        return float(self.census.sum() / max(self.n_rows.sum(), 1))

    def forget(self) -> None:
        """Drop what was said about an estimate that has since jumped."""
        self._age[:], self._has_gram[:] = np.inf, False

    def enter(self, summaries: Answers[Summary], estimate: Estimate) -> None:
        self._age += 1
        self._verified, self.lacks_gram = summaries.verified, False
        for shard, summary in zip(summaries.shards, summaries.values, strict=True):
            self.census[shard], self.n_rows[shard] = summary.census, summary.n_rows
            if summary.gram is not None:
                self._grams[shard] = summary.gram
                self._misfits[shard] = summary.misfits
                self._has_gram[shard] = True
            self.lacks_gram |= not self._has_gram[shard]
            self._age[shard] = 0 if self._has_gram[shard] else np.inf
        self._calibrate(estimate)
        for shard, summary in zip(summaries.shards, summaries.values, strict=True):
            if self._has_gram[shard]:
                factor = self._terms.factor(self._grams[shard])
                self._optima[shard] = factor.solve(summary.gradient)
                self._dof[shard] = factor.rank
        self._grams[~self.heard] = 0
        self._has_gram &= self.heard

    def _calibrate(self, estimate: Estimate) -> None:
        """Rescale the Gram matrices to the true mean of ψ′, which makes the steps Newton's."""
        soft, slope = weights_of_bins(estimate.reach)
        counts = estimate.trust @ self.census[self.heard].sum(axis=0)
        wanted = max(counts @ slope, 0.7 * counts @ np.maximum(slope, soft / 2))
        present = self._grams[self.heard, 0, 0].sum()
        if wanted > 0 and present > 0:
            self._grams *= wanted / present

    def pool(self, theta: Floats, penalty: float) -> Pool:
        return Pool(self._terms, theta, self._grams, self._optima, penalty)

    def moved(self, step: Floats) -> None:
        """Restate each shard's wish from the new estimate, in case it misses the next round."""
        self._optima -= step

    def jury(self, estimate: Estimate) -> tuple[Jury, Floats]:
        """Return the jury, and the variance in whose units each shard's pull is measured."""
        soft, slope = weights_of_bins(estimate.reach)
        counts = estimate.trust @ self.census
        weight = self.census.sum(axis=(1, 2)) * self.heard
        row_weight = np.maximum(weight / np.maximum(self.n_rows, 1), 1e-300)
        say = weight if self._verified else capped(weight)
        size = self._grams[:, 0, 0] / row_weight * (say / np.maximum(weight, 1e-300))
        # Rows just outside the window stand for as many that are inside it by chance.
        net = 2.0 * (SIZES <= _SOUND_WINDOW) - (SIZES <= 2 * _SOUND_WINDOW)
        sound = 2 * self.census.sum(axis=1) @ net >= weight
        # A noisy site pulls harder by chance, and is not for that reason wrong.
        own = (
            counts @ (soft * SIZES) ** 2 / np.maximum(counts @ np.maximum(slope, soft / 2), 1e-300)
        )
        variances = np.clip(own, 1, 4) * estimate.scale**2 * row_weight
        return Jury(self._dof, size, say, sound), np.where(weight > 0, variances, 1.0)

    def misfits(self) -> tuple[Floats, Floats]:
        """Return the sums over the rejected rows, and those over the stranded ones."""
        pooled = self._misfits[self.heard].sum(axis=0)
        return pooled[0], pooled[1:]
