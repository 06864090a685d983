"""Whether labels show noise, judged on a table of labels by fitted log odds.

Wrong labels flatten both ends of the curve of a label's share against its log odds. So does a
feature whose effect bends, such as income where its logarithm belongs. Noise is fitted only if it
explains the table better than such a bend does.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, xlogy

from quorumfit.contracts import Floats
from quorumfit.models.glm.multinomial import Binomial, Multinomial, NoisyLabels
from quorumfit.models.glm.weighting import LOGITS

#: Twice the log likelihood by which noise must beat a straight line, and every bent one.
_OVER_STRAIGHT, _OVER_BENT = 40.0, 20.0
#: The bend must also leave this share of the noise's gain, and more where features have long
#: tails. These part the benchmarks' real tables from the same ones with flipped labels.
_LEFT_BY_A_BEND, _LEFT_WITH_TAILS = 0.25, 0.6
_MOST_STEPS = 40


class Curve(NamedTuple):
    """A fit to one class's table."""

    loss: float
    parameters: Floats  # the intercept and slopes, then any noise of the other classes and its own


def shows_noise(tables: Floats, has_long_tails: bool) -> bool:
    """Say whether noise is the one good explanation of these tables, one a class."""
    if not tables.any():
        return False
    saturated = sum(map(_saturated, tables))
    straight = 2 * (sum(_fit(table, [LOGITS], Binomial()).loss for table in tables) - saturated)
    if straight < _OVER_STRAIGHT:
        return False
    if (bent := 2 * (sum(map(_best_bend, tables)) - saturated)) < _OVER_BENT:
        return False
    noisy = 2 * (sum(noisy_curve(table).loss for table in tables) - saturated)
    gain, n_bins = straight - noisy, np.count_nonzero(tables.all(axis=2))
    fits = noisy - n_bins - 3 * np.sqrt(2 * n_bins) < gain / 5
    left = gain * (_LEFT_WITH_TAILS if has_long_tails else _LEFT_BY_A_BEND)
    is_best = bent - noisy > max(_OVER_BENT * len(tables), left)
    return bool(fits and gain > _OVER_STRAIGHT * len(tables) and is_best)


def noisy_curve(table: Floats) -> Curve:
    return _fit(table, [LOGITS], NoisyLabels(2))


def slope_signs(tables: Floats) -> Floats:
    """Return the covariance of labels and their log odds, and its variance under chance.

    `tables` is of shape (n_shards, n_classes, n_bins, 2).
    """
    rows, x = tables.sum(axis=3), np.tanh(LOGITS / 4)
    n_rows = np.maximum(rows.sum(axis=2), 1e-300)
    share, offsets = tables[..., 1].sum(axis=2) / n_rows, x - (rows @ x / n_rows)[..., None]
    covariances = (tables[..., 1] * offsets).sum(axis=(1, 2))
    return np.array(
        [covariances, (share * (1 - share) * (rows * offsets**2).sum(axis=2)).sum(axis=1)]
    )


def _best_bend(table: Floats) -> float:
    """Return the least loss of a parabola, in the log odds or in their normal scores."""
    rows = table.sum(axis=1)
    scores = ndtri(((rows.cumsum() - rows / 2) / rows.sum()).clip(1e-9, 1 - 1e-9))
    return min(_fit(table, [x, x**2], Binomial()).loss for x in (LOGITS, scores))


def _saturated(table: Floats) -> float:
    return -float(xlogy(table, table / np.maximum(table.sum(axis=1), 1e-300)[:, None]).sum())


def _fit(table: Floats, columns: list[Floats], family: Multinomial) -> Curve:
    """Fit a table by Fisher scoring, halving any step that raises the loss."""
    bins, labels = np.nonzero(table)
    weights, y = table[bins, labels], labels[:, None].astype(np.float64)
    design = np.array([np.ones(len(bins)), *(column[bins] for column in columns)])
    size, n_extras = len(design), family.n_extras
    parameters, shares = np.zeros(size + n_extras), table.sum(axis=0) / table.sum()
    if n_extras:
        parameters[1], parameters[size:] = 1.5, 0.2 * shares
    terms, of = np.vstack([design, np.ones((n_extras, len(bins)))]), [0] * size + [1, 2][:n_extras]
    best, step = Curve(np.inf, parameters), np.zeros(len(parameters))
    for _ in range(_MOST_STEPS):
        parameters = best.parameters + step
        parameters[size:] = parameters[size:].clip(0, 0.95 * shares[:n_extras])
        likelihood = family.likelihood(y, (parameters[:size] @ design)[None], parameters[size:])
        loss = float(weights @ likelihood.loss)
        if loss > best.loss + 1e-9:
            step /= 2
            continue
        gain, best = best.loss - loss, Curve(loss, parameters)
        if gain < 0.02:
            break
        entries = np.array(
            [
                [likelihood.curvature(max(a, b), min(a, b)) for b in range(of[-1] + 1)]
                for a in range(of[-1] + 1)
            ]
        )
        information = np.einsum("an,bn,abn->ab", terms * weights, terms, entries[np.ix_(of, of)])
        score = (likelihood.scores[of] * terms) @ weights
        loose = np.append(np.ones(size, dtype=bool), (parameters[size:] > 0) | (score[size:] > 0))
        step = np.zeros(len(parameters))
        step[loose] = np.linalg.lstsq(information[np.ix_(loose, loose)], score[loose])[0]
    return best
