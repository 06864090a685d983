"""Finds the shards whose rows each look ordinary, but whose moments do not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.cloud.metric import Metric, ranking
from quorumfit.models.cloud.shapes import evenly
from quorumfit.models.cloud.sums import Sums
from quorumfit.models.robust.bloc import find_bloc, widest_direction
from quorumfit.models.robust.homogeneity import Homogeneity
from quorumfit.numerics.quantiles import weighted_median

#: Of two shards that differ, neither is the one that dissents.
FEWEST_WITNESSES = 3
#: The moments of fewer rows than this are far from normal, so they are heard less sharply.
_FEW_ROWS = 30
_MOST_WITNESSES = 64
_FARTHEST = 1e50


@dataclass(frozen=True)
class Objection:
    """Why a shard was set aside."""

    column: int
    complaint: str  # with {} for the column's name


@dataclass(frozen=True)
class Testimony:
    """The moments of each shard's kept rows, one shard a row, and the metric that judges them."""

    metric: Metric
    means: Floats
    products: Floats  # (k, n_components, n_columns): each score's covariance with each column
    spreads: Floats
    counts: Floats
    kept: Floats  # the share of each shard's rows
    weights: Floats  # of all its rows

    @classmethod
    def of_sums(
        cls, metric: Metric, parts: Sequence[Sums], weights: Floats, wide: bool
    ) -> "Testimony":
        count = len(metric.variances)
        # A probe begins with the components, so a wide shard has multiplied by them already.
        bordered = np.array(
            [
                part.moments[:, 1 : 1 + count].T if wide else metric.axes.T @ part.moments[1:]
                for part in parts
            ]
        )
        firsts = np.array([part.moments[:, 0] for part in parts])
        counts, kept = np.array([float(part.count) for part in parts]), firsts[:, 0]
        means, unbiased = firsts[:, 1:] / kept[:, None], counts / np.maximum(counts - 1, 1)
        products = bordered[:, :, 1:] - bordered[:, :, :1] * means[:, None]
        products *= (unbiased / kept)[:, None, None]
        squares = np.array([part.squares for part in parts]) / kept[:, None]
        spreads = np.maximum(squares - means**2, 0) * unbiased[:, None]
        return cls(metric, means, products, spreads, counts, kept, weights)

    def only(self, shards: Flags) -> "Testimony":
        _, *arrays = vars(self).values()
        return Testimony(self.metric, *(array[shards] for array in arrays))

    def features(self) -> tuple[Floats, Floats, Floats]:
        """Return each shard's mean, its covariances, and its size as a multiple of the metric's.

        The first two are scaled so that an honest shard's error, times its rows, is chi-square.
        """
        metric, k = self.metric, len(self.counts)
        deviations = np.sqrt(metric.variances)
        means = self._whitened(self.means - metric.center, 1.0)
        # Each pair of components is there twice.
        shapes = self._whitened(self.products / deviations[:, None], 0.5).reshape(k, -1)
        explained = np.einsum("kij,ji->ki", self.products, metric.axes)
        sizes, dof = explained @ (1 / metric.variances), metric.dof
        if metric.n_left:
            left = self.spreads.sum(axis=1) - explained.sum(axis=1)
            left *= metric.residual_dof / (metric.noise * metric.n_left)
            shapes = np.column_stack([shapes, left / np.sqrt(2 * metric.residual_dof)])
            sizes, dof = sizes + left, dof + metric.residual_dof
        np.clip(shapes, -_FARTHEST, _FARTHEST, out=shapes)
        return means.clip(-_FARTHEST, _FARTHEST), shapes, sizes / max(dof, 1)

    def verdicts(self, seeks_bloc: bool = False) -> tuple[Flags, Flags]:
        """Return the shards whose means agree, and those whose means and covariances both do."""
        metric, k = self.metric, len(self.counts)
        everyone = np.ones(k, dtype=bool)
        if k < FEWEST_WITNESSES:
            return everyone, everyone
        means, shapes, sizes = self.features()
        say = self.weights * self.kept
        # In a metric that is too small for the typical shard, its noise would pass for variety.
        typical = max(float(weighted_median(sizes, say)), 1.0)
        n_axes, off = len(metric.variances), metric.residual_dof * bool(metric.n_left)
        sharpness = self.counts**2 / (self.counts + _FEW_ROWS)
        test = Homogeneity(np.full(k, n_axes + off), sharpness, say, self.kept > 0.5)
        by_mean, statistics = _agreeing(means / np.sqrt(typical), test, np.zeros(k))
        # Shards whose means honestly differ, as slices of sorted rows do, differ in shape too.
        excuse = test.limits(statistics) - test.limits(np.zeros(k))
        dof = np.full(k, n_axes * ((n_axes + 1) / 2 + off) + bool(metric.n_left))
        shapes /= typical
        stay = by_mean & _agreeing(shapes, replace(test, dof=dof), excuse)[0]
        if not stay.any() or self._is_tight_minority(stay, sizes):
            by_mean = stay = everyone
        if not seeks_bloc:
            return by_mean, stay
        bloc = np.zeros(k, dtype=bool)
        bloc[stay] = _bloc(means[stay], typical / self.counts[stay], say[stay])
        return by_mean & ~bloc, stay & ~bloc

    def _is_tight_minority(self, shards: Flags, sizes: Floats) -> bool:
        """Such shards, like stuck sensors, pass any gate whole and must not take over."""
        if 2 * self.weights[shards].sum() > self.weights.sum():
            return False
        say = self.weights * self.kept
        inner, outer = (np.average(sizes[side], weights=say[side]) for side in (shards, ~shards))
        return bool(2 * inner < outer)

    def objections(self, seeks_bloc: bool) -> dict[int, Objection]:
        """Return the dissenters, each with the column on which it disagrees most."""
        by_mean, stay = self.verdicts(seeks_bloc)
        shares = self.weights * self.kept * stay
        shares /= shares.sum()
        mean, product = shares @ self.means, np.tensordot(shares, self.products, 1)
        spreads = shares @ (self.spreads + (self.means - mean) ** 2)
        return {
            int(j): self._objection(j, None if by_mean[j] else mean, product, spreads)
            for j in np.flatnonzero(~stay)
        }

    def _objection(
        self, j: Any, mean: Floats | None, product: Floats, spreads: Floats
    ) -> Objection:
        floor = 1e-6 * spreads.max() + 1e-100
        ratios = np.sqrt((self.spreads[j] + floor) / (spreads + floor))
        column = int(np.abs(np.log(ratios)).argmax())
        widening = abs(np.log(ratios[column]))
        beyond_chance = widening > 0.03 + 3 / np.sqrt(self.counts[j])
        if mean is not None:
            offset = self.means[j] - mean
            shifted = int(self.metric.blame(offset[None])[0].argmax())
            gap = offset[shifted] / np.sqrt(spreads[shifted] + floor)
            if not beyond_chance or abs(gap) > widening:
                side = "above" if gap > 0 else "below"
                where = f"{abs(gap):.2g} standard deviations {side} the other shards'"
                return Objection(shifted, "its mean of {} is " + where)
        if beyond_chance:
            return Objection(
                column, f"its spread of {{}} is {ratios[column]:.2g} times the others'"
            )
        change = (self.products[j] - product) / np.sqrt(self.metric.variances)[:, None]
        column = int(self.metric.blame(change).sum(axis=0).argmax())
        return Objection(column, "its {} is correlated differently with the other columns")

    def _whitened(self, vectors: Floats, along_share: float) -> Floats:
        metric = self.metric
        along = vectors @ metric.axes
        white = along * np.sqrt(along_share / metric.variances)
        if not metric.n_left:
            return white
        factor = np.sqrt(metric.residual_dof / (metric.noise * metric.n_left))
        return np.concatenate([white, (vectors - along @ metric.axes.T) * factor], axis=-1)


def _bloc(means: Floats, variances: Floats, say: Floats) -> Flags:
    """Return the lesser camp, if the means part in two though none is far enough off alone."""
    offsets = means - np.average(means, axis=0, weights=1 / variances)
    direction = widest_direction(offsets / np.sqrt(variances)[:, None])
    if direction is None:
        return np.zeros(len(means), dtype=bool)
    return find_bloc(offsets @ direction, variances, say)


def _agreeing(features: Floats, test: Homogeneity, excuse: Floats) -> tuple[Flags, Floats]:
    """Return the shards that stay, and every shard's statistic against them."""
    lengths = np.einsum("ij,ij->i", features, features)

    def gaps(rows: Any, columns: Any) -> Floats:
        return lengths[rows, None] + lengths[columns] - 2 * (features[rows] @ features[columns].T)

    @cache
    def against(kept: bytes) -> Floats:
        say = test.weights * np.frombuffer(kept, dtype=bool)
        shares = say / say.sum()
        middle = shares @ features
        # The middle is uncertain too, and leans towards each shard that is part of it.
        variances = (1 - 2 * shares) / test.size + shares**2 @ (1 / test.size)
        squares = np.maximum(lengths - 2 * (features @ middle) + middle @ middle, 0)
        return squares / np.maximum(variances, 0.1 / test.size)

    def measure(kept: Flags | None) -> Floats:
        if kept is not None:
            return against(kept.tobytes())
        # Begin at the shard that is nearest to half of the others: a mean lies between two camps.
        squares = gaps(slice(None), np.unique(evenly(test.weights, _MOST_WITNESSES)))
        return test.dof + test.size * squares[:, ranking(weighted_median(squares, test.weights))[0]]

    def appeal(kept: Flags, accused: Flags) -> Floats:
        # The last shards of sorted data lie far from the middle, but each is near a neighbour.
        statistics, witnesses = measure(kept), np.flatnonzero(kept)
        witnesses = witnesses[np.argsort(-statistics[witnesses], kind="stable")[:_MOST_WITNESSES]]
        nearest = test.size[accused] * gaps(accused, witnesses).min(axis=1) + test.dof[accused]
        return np.minimum(nearest, statistics[accused]) - excuse[accused]

    stay = test.agreeing(measure, appeal)
    return stay, measure(stay if stay.any() else None)
