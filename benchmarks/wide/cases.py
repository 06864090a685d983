"""Correlated, partly skewed columns in unequal units, with three kinds of outlier at once."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

OUTLIER_SHARE = 0.15
SEED = 20140921


class Shape(NamedTuple):
    rows: int
    features: int
    levels: int = 0  # of one further column, a category

    @classmethod
    def parse(cls, text):
        return cls(*map(int, text.split("x")))

    def within(self, other):
        return all(mine <= theirs for mine, theirs in zip(self, other, strict=True))

    def __str__(self):
        return f"{self.rows:,} × {self.features}" + f" + {self.levels:,} levels" * bool(self.levels)


@dataclass(frozen=True)
class Case:
    """Rows, the parameters behind them, and which of the rows were spoiled."""

    X: np.ndarray
    truth: np.ndarray
    outlier: np.ndarray
    y: np.ndarray | None = None
    codes: np.ndarray | None = None

    def design(self, rows=slice(None)):
        """Return the numbers, then a dummy for each level but the first."""
        if self.codes is None:
            return self.X[rows]
        return np.hstack([self.X[rows], self.codes[rows, None] == self._levels()[1:]])

    def frame(self):
        frame = pd.DataFrame(self.X).add_prefix("x")
        if self.codes is not None:
            names = [f"site {code:04}" for code in self._levels()]
            frame["site"] = pd.Categorical.from_codes(self.codes, names)
        return frame

    def _levels(self):
        return np.arange(self.codes.max() + 1)


def n_components(n_features):
    return min(3, n_features - 1)


def cloud(shape, decades=3):
    """Rows whose truth is their covariance. The columns' units span so many `decades`."""
    rng = np.random.default_rng([SEED, shape.features])
    Z, mixing, origin = _population(shape, rng, decades)
    wide, slipped, bunched = _victims(shape, rng)
    Z[wide] *= 5
    Z[bunched] = _far_point(shape, rng) + 0.3 * Z[bunched]
    X = _in_units(Z, mixing, origin)
    _slip(X, slipped, mixing, rng)
    return Case(X, mixing.T @ mixing, wide | slipped | bunched)


def components(shape):
    """PCA is not free of units, so here they differ only fourfold."""
    return cloud(shape, decades=0.6)


def regression(shape, share=OUTLIER_SHARE):
    """Wild responses, slipped cells, and a far bunch off the plane. The noise has variance 1."""
    case, signal, (wild, _, bunched), rng = _linear(shape, 4.0, share)
    y = signal + rng.standard_normal(shape.rows)
    y[wild] += rng.exponential(30, wild.sum()) + 5
    y[bunched] -= 25
    return replace(case, y=y)


def clean_regression(shape):
    return regression(shape, share=0)


def classification(shape):
    """Flipped labels, slipped cells, and a far bunch that is all labelled wrongly."""
    case, signal, (flipped, _, bunched), rng = _linear(shape, 2.5, OUTLIER_SHARE)
    y = signal + rng.logistic(size=shape.rows) > 0
    y[flipped] ^= True
    y[bunched] = signal[bunched] < 0
    return replace(case, y=y.astype(np.int64))


def _linear(shape, strength, share):
    rng = np.random.default_rng([SEED, shape.features])
    Z, mixing, origin = _population(shape, rng, decades=3)
    direction = rng.standard_normal(shape.features)
    direction *= strength / np.linalg.norm(direction)
    victims = _, slipped, bunched = _victims(shape, rng, share)
    Z[bunched] = _far_point(shape, rng) + 3 * direction / strength + 0.3 * Z[bunched]
    signal, slopes = Z @ direction, np.linalg.solve(mixing, direction)
    truth, codes = np.append(-origin @ slopes, slopes), None
    if shape.levels:
        codes = np.arange(shape.rows) % shape.levels
        rng.shuffle(codes[shape.levels :])  # Sorted or as first seen, the levels have one order.
        effects = np.append(0, rng.normal(scale=0.7, size=shape.levels - 1))
        signal, truth = signal + effects[codes], np.append(truth, effects[1:])
    X = _in_units(Z, mixing, origin)
    _slip(X, slipped, mixing, rng)
    return Case(X, truth, np.any(victims, axis=0), codes=codes), signal, victims, rng


def _population(shape, rng, decades):
    """Return uncorrelated sources of variance 1, the matrix that mixes them, and the means."""
    n, p, _ = shape
    factors = rng.standard_normal((n_components(p), p))
    neighbours = 0.5 ** np.abs(np.subtract.outer(np.arange(p), np.arange(p)))
    units = 10 ** rng.uniform(-decades / 2, decades / 2, p)
    mixing = np.linalg.cholesky(2 * factors.T @ factors + neighbours).T * units
    origin = units * rng.normal(scale=10, size=p)
    Z = rng.standard_normal((n, p))
    Z[:, 1::4] = (rng.standard_gamma(9, Z[:, 1::4].shape) - 9) / 3  # A skewness of 2/3.
    return Z, mixing, origin


def _victims(shape, rng, share=OUTLIER_SHARE):
    place = rng.permutation(shape.rows)
    return [(place < share * shape.rows) & (place % 3 == kind) for kind in range(3)]


def _far_point(shape, rng):
    point = rng.standard_normal(shape.features)
    return point * (6 + np.sqrt(shape.features)) / np.linalg.norm(point)


def _in_units(Z, mixing, origin):
    X = Z @ mixing
    X += origin
    return X


def _slip(X, slipped, mixing, rng):
    """Move one cell of each row by 10 to 100 of its column's deviations."""
    rows = np.flatnonzero(slipped)
    columns = rng.integers(X.shape[1], size=len(rows))
    X[rows, columns] += np.linalg.norm(mixing, axis=0)[columns] * 10 ** rng.uniform(1, 2, len(rows))
