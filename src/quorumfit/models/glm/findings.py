"""Puts into words how a shard disagrees with a fit, and what about the fit is degenerate."""

from collections.abc import Mapping

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints, Tally
from quorumfit.models.glm.fit import GlmFit
from quorumfit.models.glm.tweedie import Tweedie

#: A difference between two fits is worth a mention from this many scales.
_NOTICEABLE = 0.3
#: A simple account of a shard's own fit must leave less than this share of its difference.
_UNEXPLAINED = 0.25
OTHER_COEFFICIENTS = "its rows favour other coefficients"


def mostly_outliers(n_outliers: int, n_rows: int) -> str:
    return f"{n_outliers / n_rows:.0%} of its rows are outliers"


def shift_in_words(fit: GlmFit, offset: float) -> str:
    """Describe a site whose predictor is higher than the others' by this much."""
    if isinstance(fit.estimates[0].family, Tweedie):
        return f"its target is {np.exp(min(offset, 100)):.3g} times the others'"
    subject = "its target is" if fit.estimates[0].is_numeric else "its log odds are"
    return f"{subject} {abs(offset):.3g} {'above' if offset > 0 else 'below'} the others'"


class Profiles:
    """The mean products of the terms on each shard, by which differences of fit are weighed."""

    def __init__(self, shards: Ints, grams: Floats, pooled: Floats, has_levels: bool) -> None:
        self._grams = dict(zip(shards.tolist(), grams, strict=True))
        self._pooled, self._has_levels = pooled, has_levels

    def __contains__(self, shard: int) -> bool:
        return shard in self._grams

    def reasons(
        self, tallies: Mapping[int, Tally], kept: Flags, fit: GlmFit, names: list[str]
    ) -> dict[int, str]:
        """Say of each rejected shard why, and how its own fit differs, in the user's units."""
        reasons = {}
        for shard, tally in tallies.items():
            if 2 * tally.n_outliers > tally.n_rows and len(kept) > 1:
                share = mostly_outliers(tally.n_outliers, tally.n_rows)
                reasons[shard] = "; ".join(filter(None, [share, self._how(shard, fit, names)]))
            elif not kept[shard]:
                reasons[shard] = self._how(shard, fit, names) or OTHER_COEFFICIENTS
        return reasons

    def _how(self, shard: int, fit: GlmFit, names: list[str]) -> str:
        """Return the simplest account of how a shard's own fit differs, if there is one."""
        if len(fit.predictors) > 1 or not np.isfinite(fit.shard_thetas[shard]).all():
            return ""
        (predictor,), (own,) = fit.predictors, fit.shard_thetas[shard]
        gram = self._grams.get(shard, self._pooled)
        gram = gram / max(gram[0, 0], 1e-300)
        theta, constant = predictor.theta, np.eye(1, len(own))[0]
        if self._has_levels:
            own, theta = own * (1 - constant), theta * (1 - constant)

        def size(change: Floats) -> float:
            return float(np.sqrt(max(change @ gram @ change, 0)))

        if not size(own - theta) > _NOTICEABLE * fit.scale:
            return ""
        offset, level = (own - theta) @ gram[0], own @ gram[0]
        ratio = own @ gram @ theta / max(size(theta) ** 2, 1e-300)
        accounts = {shift_in_words(fit, offset): theta + offset * constant}
        if fit.estimates[0].family.is_quadratic:
            stuck = "ignores the features" if self._has_levels else f"stays near {level:.4g}"
            accounts = {
                f"its target {stuck}": level * constant,
                **accounts,
                f"its target is {ratio:.3g} times the others'": ratio * theta,
            }
        best = min(
            accounts, key=lambda text: round(size(own - accounts[text]) / size(own - theta), 6)
        )
        gaps = np.abs(own - theta) * np.sqrt((gram.diagonal() - gram[0] ** 2).clip(0))
        term = int((gaps * predictor.estimable).argmax())
        # A wrong slope shifts the whole shard too, by far more than it tilts it.
        tolerated = max(_NOTICEABLE * fit.scale, 0.03 * abs(offset), _UNEXPLAINED * gaps[term])
        # A feature in far smaller units dwarfs the shard's own signal, which must be explained too.
        signal = size(own - level * constant)
        tolerated = min(tolerated, max(_NOTICEABLE * fit.scale, _UNEXPLAINED * signal))
        if size(own - accounts[best]) < tolerated:
            return best
        theirs, ours = (predictor.coefficients(one)[term] for one in (own, theta))
        return f"its own fit has {names[term]} = {theirs:.4g}, not {ours:.4g}"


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
        within = " within sites" * (fit.site_variances is not None)
        more = f" and {len(lost) - 10} more" if len(lost) > 10 else ""
        notes.append(
            f"Not estimable, and set to 0: {', '.join(lost[:10])}{more}. Among the fitted "
            f"rows each is constant{within}, or a combination of earlier columns."
        )
    return notes
