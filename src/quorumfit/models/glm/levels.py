"""Levels and dummies that have lost most of their rows.

A start from a sample knows nothing of a rare level, so all its rows can look like outliers, or lie
far out. No level may lose its majority that way: it is moved to the median of its rows.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quorumfit.contracts import Floats, Shard
from quorumfit.models.design import Design
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.problem import Problem
from quorumfit.models.glm.sites.levels import leveled_chunks
from quorumfit.models.robust.leverage import Limits
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.quantiles import NORMAL_MAD, pooled_sketches, sketch, weighted_median

#: One round moves at most this many levels, since it evaluates each of them on every row.
MOST_AT_ONCE = 128
_N_QUANTILES, _ROWS_FOR_A_SCALE = 16, 10


def lost_levels(design: Design, terms: Floats) -> Floats:
    """Return an axis for each indicator whose rows mostly miss: 1 in those rows, and 0 in others.

    `terms` is the design summed over the close rows, the others that count, and those that do not.
    """
    at, middle = design.indicators, np.zeros(len(design))
    middle[: design.width] = design.middle
    sums = terms[:3, at] - terms[:3, :1] * middle[at]
    close, loose, out = np.abs(sums)
    is_lost = (out > close + loose + 1e-6) | (
        out + loose > close + 2 * np.sqrt(close + loose + out) + 1e-6
    )
    axes = np.zeros((np.count_nonzero(is_lost), len(design)))
    signs = np.sign(sums[1:, is_lost].sum(axis=0))
    axes[np.arange(len(axes)), at[is_lost]], axes[:, 0] = signs, -signs * middle[at[is_lost]]
    return axes


@dataclass(frozen=True)
class Medians:
    """Quantiles of the moves along each axis that would fit one shard's rows."""

    quantiles: tuple[Floats, ...]
    n_rows: Floats
    scales: Floats  # summed over those rows


@dataclass(frozen=True)
class Recenter:
    """Asks each shard for its `Medians`."""

    problem: Problem
    estimate: Estimate
    limits: Limits
    axes: Floats

    def __call__(self, shard: Shard) -> Medians:
        design, moves = self.problem.design, [[np.empty(0)] for _ in self.axes]
        scales = np.zeros(len(self.axes))
        for chunk, far, _, (rows,), _ in leveled_chunks(
            self.problem, shard, [self.estimate], self.limits
        ):
            usable = chunk.weights > 0
            usable[far.rows] = False
            misses = rows.family.linearized(rows.y) - rows.eta[0]
            own_scales = self.estimate.weighting.scales(rows)
            for at, along in enumerate(design.matvec(chunk, self.axes)):
                members = np.flatnonzero(usable & (np.abs(along) > 0.25) & (np.abs(along) < 4))
                moves[at].append(misses[members] / along[members])
                scales[at] += np.sum(own_scales[members] / np.abs(along[members]))
        ordered = [np.sort(np.concatenate(own)) for own in moves]
        n_rows = np.array([len(own) for own in ordered], dtype=np.float64)
        return Medians(tuple(sketch(own, _N_QUANTILES) for own in ordered), n_rows, scales)

    def screen(self, answer: Medians, n_rows: int | None) -> None:
        require_finite(answer.n_rows, (len(self.axes),), "count of rows")
        require_finite(answer.scales, (len(self.axes),), "scales")
        require(((answer.scales > 0) == (answer.n_rows > 0)).all(), "its scales are impossible")
        require(n_rows is None or answer.n_rows.max() <= n_rows, "it counts too many rows")
        for quantiles, count in zip(answer.quantiles, answer.n_rows, strict=True):
            require_finite(quantiles, (min(int(count), _N_QUANTILES),), "quantiles")

    def restored(self, estimate: Estimate, answers: list[Medians]) -> Estimate:
        """Move each level to its median, and give one that is far noisier a scale of its own."""
        medians, logs = np.zeros((2, len(self.axes)))
        weighting: Any = estimate.weighting
        for at in np.flatnonzero(np.sum([answer.n_rows for answer in answers], axis=0)):
            n_rows = np.array([answer.n_rows[at] for answer in answers])
            moves, weights = pooled_sketches([answer.quantiles[at] for answer in answers], n_rows)
            medians[at] = weighted_median(moves, weights)
            spread = weighted_median(np.abs(moves - medians[at]), weights) / NORMAL_MAD
            ratio = spread * n_rows.sum() / sum(answer.scales[at] for answer in answers)
            if n_rows.sum() >= _ROWS_FOR_A_SCALE and ratio > 2:
                logs[at] = np.log(ratio)
        if logs.any():
            known = 0 if weighting.log_ratios is None else weighting.log_ratios
            weighting = replace(weighting, log_ratios=known + logs @ self.axes)
        # The estimate may have moved since the question was put, and the medians are from there.
        held = np.einsum("at,at->a", self.axes[:, 1:], self.axes[:, 1:])
        medians -= (
            self.axes[:, 1:]
            @ (estimate.parameters - self.estimate.parameters)[1:]
            / held.clip(1e-300)
        )
        return replace(
            estimate, parameters=estimate.parameters + medians @ self.axes, weighting=weighting
        )
