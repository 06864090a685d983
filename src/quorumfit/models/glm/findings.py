"""Puts into words how a shard disagrees with a fit, and what about the fit is degenerate."""

from collections.abc import Mapping

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints, Tally
from quorumfit.models.glm.fit import GlmFit

#: A difference between two fits is worth a mention from this many scales.
_NOTICEABLE = 0.3


class Profiles:
    """The mean and spread of each term on each shard, by which differences of fit are weighed."""

    def __init__(self, n_shards: int, shards: Ints, grams: Floats) -> None:
        self._means, self._spreads = np.zeros((2, n_shards, grams.shape[1]))
        shares = np.maximum(grams[:, :1, 0], 1e-300)
        self._means[shards] = means = grams[:, 0] / shares
        self._spreads[shards] = np.sqrt((np.einsum("kii->ki", grams) / shares - means**2).clip(0))

    def reasons(
        self, tallies: Mapping[int, Tally], kept: Flags, offsets: Floats, fit: GlmFit, names: list[str]
    ) -> dict[int, str]:
        """Say of each rejected shard why, and on which coefficient it disagrees."""
        reasons = {}
        for shard, tally in tallies.items():
            if 2 * tally.n_outliers > tally.n_rows and len(kept) > 1:
                reasons[shard] = f"{tally.n_outliers / tally.n_rows:.0%} of its rows are outliers"
            elif not kept[shard]:
                reasons[shard] = f"it pulls the fit {offsets[shard]:.2g} scales away"
        return {shard: text + self._disagreement(shard, fit, names) for shard, text in reasons.items()}

    def _disagreement(self, shard: int, fit: GlmFit, names: list[str]) -> str:
        """Return a clause on the coefficient in which a shard's own fit differs most, if any."""
        if len(fit.predictors) > 1:
            return ""
        (predictor,), (own,) = fit.predictors, fit.shard_thetas[shard]
        gaps = np.abs(own - predictor.theta) * self._spreads[shard] * predictor.estimable
        offset, noticeable = (own - predictor.theta) @ self._means[shard], _NOTICEABLE * fit.scale
        # A wrong slope shifts the whole shard too, by far more than it tilts it.
        if gaps.max() > max(noticeable, 0.03 * abs(offset)):
            term = int(gaps.argmax())
            theirs, ours = (predictor.coefficients(theta)[term] for theta in (own, predictor.theta))
            return f"; its own fit has {names[term]} = {theirs:.4g}, not {ours:.4g}"
        return f"; its own fit is offset by {offset:+.4g}" if abs(offset) > noticeable else ""


def degeneracies(fit: GlmFit, names: list[str], n_rows: int, n_off: int) -> list[str]:
    """Say if the fit is exact, with `n_off` outliers, and which terms cannot be estimated."""
    notes, first = [], fit.predictors[0]
    if fit.scale == 0 and n_off >= n_rows / 10:
        notes.append(
            f"This is an exact fit: {n_rows - n_off:,} of {n_rows:,} rows lie exactly on it, "
            f"so the other {n_off:,} count as outliers. If they are real, set max_outliers "
            f"below {n_off / n_rows:.2f}."
        )
    lost = [names[t] for t in np.flatnonzero(first.free & ~first.estimable)]
    if lost:
        more = f" and {len(lost) - 10} more" if len(lost) > 10 else ""
        notes.append(
            f"Not estimable, and set to 0: {', '.join(lost[:10])}{more}. Among the fitted "
            "rows each is constant, or a combination of earlier columns."
        )
    return notes
