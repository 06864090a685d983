"""Fits a term from its own rows when the start got it so wrong that all of them are rejected.

That happens to rare levels and dummies, which a sample can miss. Reweighting cannot bring them
back, because rejected rows do not pull.
"""

from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Answers, Floats, Shard
from quorumfit.models.frame import Chunk
from quorumfit.models.linear.terms import Positions
from quorumfit.models.regression.problem import Problem
from quorumfit.models.screens import require, require_finite

_N_QUANTILES = 9
_MAX_ROWS = 2_000  # that a shard examines for one suspect
_MAX_SHIFT = 1e120


@dataclass(frozen=True)
class Evidence:
    """For each suspect, the shifts along it that would make its rows fit."""

    shifts: Floats  # (n_suspects, _N_QUANTILES)
    gains: Floats  # how much a unit shift moves the residual of the row behind each quantile
    weights: Floats  # (n_suspects,), of the rows concerned


@dataclass(frozen=True)
class Rescue:
    """Asks each shard for `Evidence` on some levels, and on some directions of theta."""

    problem: Problem
    theta: Floats
    levels: Positions
    directions: Floats
    limits: Floats  # of leverage, for the rows that may speak on each direction

    def __call__(self, shard: Shard) -> Evidence:
        n_suspects = len(self.levels) + len(self.directions)
        found: list[list[Floats]] = [[] for _ in range(n_suspects)]
        n_found, weights = np.zeros(n_suspects), np.zeros(n_suspects)
        for chunk in self.problem.frame.chunks(shard):
            residuals = self.problem.residuals(chunk, self.theta)
            for suspect, rows, gains in self._concerned(chunk):
                weights[suspect] += chunk.weights[rows].sum()
                if n_found[suspect] < _MAX_ROWS:
                    n_found[suspect] += len(rows)
                    found[suspect].append(np.array([residuals[rows] / gains, np.abs(gains)]))
        quantiles = np.zeros((2, n_suspects, _N_QUANTILES))
        for suspect in np.flatnonzero(n_found):
            pairs = np.hstack(found[suspect])[:, :_MAX_ROWS]
            ranks = (np.arange(_N_QUANTILES) + 0.5) * pairs.shape[1] / _N_QUANTILES
            quantiles[:, suspect] = pairs[:, np.argsort(pairs[0])[ranks.astype(np.intp)]]
        return Evidence(quantiles[0].clip(-_MAX_SHIFT, _MAX_SHIFT), quantiles[1], weights)

    def _concerned(self, chunk: Chunk) -> list[tuple[int, Positions, Floats]]:
        terms, usable, concerned = self.problem.terms, chunk.weights > 0, []
        suspect_of = np.full(len(terms), -1)
        suspect_of[self.levels] = np.arange(len(self.levels))
        for suspects in suspect_of[chunk.codes + terms.starts].T:
            rows = np.flatnonzero((suspects >= 0) & usable)
            rows = rows[np.argsort(suspects[rows], kind="stable")]
            present, first = np.unique(suspects[rows], return_index=True)
            groups = zip(present, np.split(rows, first[1:]), strict=False)
            concerned += [(suspect, own, np.ones(len(own))) for suspect, own in groups]
        if len(self.directions):
            magnitudes = Chunk(np.abs(chunk.z), *list(vars(chunk).values())[1:])
        for d, (direction, limit) in enumerate(zip(self.directions, self.limits, strict=True)):
            gains = terms.multiply(chunk, direction)
            # Where the terms of a direction cancel, what is left may be rounding.
            felt = np.abs(gains) > 1e-5 * terms.multiply(magnitudes, np.abs(direction)) + 1e-150
            rows = np.flatnonzero(felt & usable & (chunk.leverage <= limit))
            concerned.append((len(self.levels) + d, rows, gains[rows]))
        return concerned

    def screen(self, answer: Evidence, n_rows: int | None) -> None:
        n_suspects = len(self.levels) + len(self.directions)
        require_finite(answer.shifts, (n_suspects, _N_QUANTILES), "shifts")
        require_finite(answer.gains, (n_suspects, _N_QUANTILES), "shifts")
        require(answer.weights.shape == (n_suspects,), "its counts have the wrong shape")
        require((np.diff(answer.shifts) >= 0).all(), "its shifts are out of order")
        require(min(answer.gains.min(), answer.weights.min()) >= 0, "it has a negative count")
        if n_rows:
            self.problem.sampler.screen(answer.weights.max() / n_rows)

    def apply(self, evidence: Answers[Evidence], tolerance: float) -> Floats:
        """Shift each suspect by its rows' median, if more of them then fit within `tolerance`."""
        shifts = np.hstack([answer.shifts for answer in evidence.values])
        gains = np.hstack([answer.gains for answer in evidence.values])
        weights = np.array([answer.weights for answer in evidence.values]).T.repeat(_N_QUANTILES, 1)
        theta = self.theta.copy()
        for suspect, (shift, gain, weight) in enumerate(zip(shifts, gains, weights, strict=True)):
            order = np.argsort(shift)
            reached = weight[order].cumsum()
            # One of the rows' own shifts: midway between two of them, neither might fit.
            median = shift[order[np.searchsorted(reached, reached[-1] / 2)]]
            before, after = (weight @ (abs(shift - at) * gain <= tolerance) for at in (0, median))
            if suspect < len(self.levels):
                theta[self.levels[suspect]] += median * (after > before)
            elif after > before and (before == 0 or 2 * after > reached[-1]):
                theta += median * self.directions[suspect - len(self.levels)]
        return self.problem.terms.without_baselines(theta)
