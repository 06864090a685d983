"""What a fitted classifier says of a block of rows. Workers run this without scikit-learn."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from quorumfit.contracts import Block, Floats, Ints
from quorumfit.models.glm.fit import GlmFit


@dataclass(frozen=True)
class Classifier:
    """The logits of one target's classes, or of several tags."""

    fit: GlmFit
    classes: NDArray[Any]  # (n_targets, n_classes)

    def decisions(self, block: Block) -> Floats:
        """Return the logits, as a vector if there is only one."""
        logits = self.fit.linear(block)
        return logits[:, 0] if len(self.fit.predictors) == 1 else logits

    def chances(self, block: Block) -> Floats:
        """Return the chance of each true class, or of each tag."""
        logits = self.fit.linear(block)
        if len(self.classes) > 1:
            return expit(logits)
        return expit(logits * [-1, 1]) if len(self.fit.predictors) == 1 else softmax(logits, axis=1)

    def labels(self, block: Block) -> NDArray[Any]:
        """Return each row's likeliest class or tags; a missing value for an incomplete row."""
        logits = self.fit.linear(block)
        codes, incomplete = self._best_codes(logits), np.isnan(logits[:, 0])
        if len(self.classes) == 1:
            labels = self.classes[0].take(codes[:, 0])
        else:
            labels = self.classes[np.arange(len(self.classes)), codes]
        if incomplete.any():
            labels = labels.astype(float if labels.dtype.kind in "iuf" else object)
            labels[incomplete] = np.nan
        return labels

    def hits(self, block: Block) -> Floats:
        """Return 1 where all of a row's labels are predicted, and NaN where it is incomplete."""
        logits, codes = self.fit.linear(block), block.targets[block.rows]
        hits = (self._best_codes(logits) == codes).all(axis=1)
        return np.where(np.isnan(logits[:, 0] + codes.sum(axis=1)), np.nan, hits)

    def _best_codes(self, logits: Floats) -> Ints:
        if len(self.fit.predictors) == len(self.classes):
            return (logits > 0).view(np.int8)
        return logits.argmax(axis=1, keepdims=True)
