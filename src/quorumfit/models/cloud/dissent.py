"""Finds the shards whose rows each look ordinary, but whose moments do not."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.cloud.metric import Metric
from quorumfit.models.cloud.sums import Sums, combine
from quorumfit.models.consensus import Jury

#: The moments of fewer rows than this are far from normal, so they are heard less sharply.
_FEW_ROWS = 30
_MOST_WITNESSES = 64


@dataclass(frozen=True)
class Objection:
    """Why a shard was set aside."""

    column: int
    complaint: str  # with {} for the column's name


def dissenters(
    parts: Sequence[Sums], weights: Floats, metric: Metric, wide: bool
) -> dict[int, Objection]:
    """Judge the shards by their means, then by their means and covariances together."""
    if len(parts) < 3:
        return {}
    counts = np.array([part.count for part in parts], dtype=np.float64)
    kept = np.array([part.kept for part in parts])
    size, say = counts**2 / (counts + _FEW_ROWS), weights * kept
    means = _whitened(np.array([part.mean - metric.center for part in parts]), metric)
    shapes = np.array([_shape(part, metric, wide) for part in parts])
    n_axes, off = len(metric.variances), metric.residual_dof * bool(metric.n_left)
    mean_dof = n_axes + off
    shape_dof = n_axes * ((n_axes + 1) / 2 + off) + bool(metric.n_left)
    stays = [
        _agreeing(features, Jury(np.full(len(parts), dof), size, say, kept > 0.5))
        for features, dof in ((means, mean_dof), (np.hstack([means, shapes]), mean_dof + shape_dof))
    ]
    stay = stays[0] & stays[1]
    if stay.all() or not stay.any():
        return {}
    rest = combine([parts[j] for j in np.flatnonzero(stay)], weights[stay])
    return {
        int(j): _objection(parts[j], rest, metric, wide, by_mean=not stays[0][j])
        for j in np.flatnonzero(~stay)
    }


def _agreeing(features: Floats, jury: Jury) -> Flags:
    lengths = np.einsum("ij,ij->i", features, features)

    def measure(kept: Flags | None) -> Floats:
        say = jury.say if kept is None else jury.say * kept
        middle = say @ features / say.sum()
        return jury.size * np.maximum(lengths - 2 * features @ middle + middle @ middle, 0)

    def appeal(kept: Flags, accused: Flags) -> Floats:
        # The last shards of sorted data lie far from the middle, but each is near a neighbour.
        witnesses = np.flatnonzero(kept)
        witnesses = witnesses[np.argsort(-lengths[witnesses], kind="stable")[:_MOST_WITNESSES]]
        gaps = lengths[witnesses] - 2 * features[accused] @ features[witnesses].T
        nearest = gaps.min(axis=1) + lengths[accused]
        return jury.size[accused] * nearest + jury.dof[accused]

    return jury.agreeing(measure, appeal)


def _whitened(vectors: Floats, metric: Metric, along_share: float = 1.0) -> Floats:
    """Scale rows so that one honest row's offset has a squared length that is chi-square."""
    along = vectors @ metric.axes
    white = along * np.sqrt(along_share / metric.variances)
    if not metric.n_left:
        return white
    factor = np.sqrt(metric.residual_dof / (metric.noise * metric.n_left))
    return np.hstack([white, (vectors - along @ metric.axes.T) * factor])


def _product(part: Sums, metric: Metric, wide: bool) -> Floats:
    """Return the covariance of each unit score (row) with each column."""
    product = part.scatter[:, : len(metric.variances)] if wide else part.scatter @ metric.axes
    return (product * (part.count / max(part.count - 1, 1) / np.sqrt(metric.variances))).T


def _shape(part: Sums, metric: Metric, wide: bool) -> Floats:
    product = _product(part, metric, wide)
    white = _whitened(product, metric, along_share=0.5).ravel()  # Each pair is there twice.
    if not metric.n_left:
        return white
    explained = np.einsum("ij,ji->i", product, metric.axes) @ np.sqrt(metric.variances)
    residual = part.spreads.sum() * part.count / max(part.count - 1, 1) - explained
    share = residual / (metric.noise * metric.n_left)
    return np.append(white, share * np.sqrt(metric.residual_dof / 2))


def _objection(part: Sums, rest: Sums, metric: Metric, wide: bool, by_mean: bool) -> Objection:
    usual = rest.spreads + 1e-6 * rest.spreads.max() + 1e-300
    ratios = np.sqrt((part.spreads + usual - rest.spreads) / usual)
    column = int(np.abs(np.log(ratios)).argmax())
    beyond_chance = abs(np.log(ratios[column])) > 0.15 + 4 / np.sqrt(part.count)
    if by_mean:
        offset = part.mean - rest.mean
        shifted = int(metric.blame(offset[None])[0].argmax())
        gap = offset[shifted] / np.sqrt(usual[shifted])
        if not beyond_chance or abs(gap) > abs(np.log(ratios[column])):
            side = "above" if gap > 0 else "below"
            where = f"{abs(gap):.2g} standard deviations {side} the other shards'"
            return Objection(shifted, "its mean of {} is " + where)
    if beyond_chance:
        return Objection(column, f"its spread of {{}} is {ratios[column]:.2g} times the others'")
    change = _product(part, metric, wide) - _product(rest, metric, wide)
    column = int(metric.blame(change).sum(axis=0).argmax())
    return Objection(column, "its {} goes with the other columns differently")
