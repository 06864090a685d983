"""Puts into words how a shard disagrees with a regression, and what about a fit is degenerate."""

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.models.regression.result import RegressionFit

#: A difference between two fits is worth a mention from this many scales.
_NOTICEABLE = 0.3


class Profiles:
    """The mean and spread of each term on each shard, by which differences of fit are weighed."""

    def __init__(self, n_shards: int, shards: Ints, grams: Floats) -> None:
        self._means, self._spreads = np.zeros((2, n_shards, grams.shape[1]))
        shares = np.maximum(grams[:, :1, 0], 1e-300)
        self._means[shards] = means = grams[:, 0] / shares
        self._spreads[shards] = np.sqrt((np.einsum("kii->ki", grams) / shares - means**2).clip(0))

    def disagreement(self, shard: int, fit: RegressionFit, names: list[str]) -> str:
        """Return a clause on the coefficient in which a shard's own fit differs most, if any."""
        own, agreed = fit.shard_thetas[shard], fit.linear.theta
        gaps = np.abs(own - agreed) * self._spreads[shard] * fit.linear.estimable
        offset, noticeable = (own - agreed) @ self._means[shard], _NOTICEABLE * fit.scale
        # A wrong slope shifts the whole shard too, by far more than it tilts it.
        if gaps.max() > max(noticeable, 0.03 * abs(offset)):
            term = int(gaps.argmax())
            theirs, ours = (fit.linear.coefficients(theta)[term] for theta in (own, agreed))
            return f"; its own fit has {names[term]} = {theirs:.4g}, not {ours:.4g}"
        return f"; its own fit is offset by {offset:+.4g}" if abs(offset) > noticeable else ""


def degeneracies(fit: RegressionFit, names: list[str], n_rows: int, n_off: int) -> list[str]:
    """Say if the fit is exact, with `n_off` outliers, and which terms cannot be estimated."""
    notes = []
    if fit.scale == 0 and n_off >= n_rows / 10:
        notes.append(
            f"This is an exact fit: {n_rows - n_off:,} of {n_rows:,} rows lie exactly on it, "
            f"so the other {n_off:,} count as outliers. If they are real, set max_outliers "
            f"below {n_off / n_rows:.2f}."
        )
    lost = [names[t] for t in np.flatnonzero(fit.linear.free & ~fit.linear.estimable)]
    if lost:
        more = f" and {len(lost) - 10} more" if len(lost) > 10 else ""
        notes.append(
            f"Not estimable, and set to 0: {', '.join(lost[:10])}{more}. Among the fitted "
            "rows each is constant, or a combination of earlier columns."
        )
    return notes
