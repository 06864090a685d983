"""Fits a term from its own rows when the start got it so wrong that all of them are rejected.

That happens to rare levels and dummies, which a sample can miss, and to a group of rows so far
out that the others cannot foretell it. Reweighting cannot bring them back, because rejected rows
do not pull.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from quorumfit.contracts import Answers, Floats, Shard
from quorumfit.models.frame import Chunk, joined
from quorumfit.models.linear.terms import Positions
from quorumfit.models.regression.problem import Problem
from quorumfit.models.screens import require, require_finite

_N_QUANTILES = 9
_MAX_ROWS = 2_000  # that a shard examines for one suspect
_MAX_SHIFT = 1e120
#: A cell this many scales out is wild, and joins no group.
_FARTHEST_CELL = 1e9


@dataclass(frozen=True)
class Suspect:
    """A direction in which theta may be wrong, and the rows that have a say on it."""

    direction: Floats
    most_leverage: float = np.inf
    far_term: int = 0  # if not 0, only the rows that lie far out in this term
    least_size: float = 0.0  # of their cell there
    allowance: float = np.inf  # the largest shift that the other rows tolerate

    def rows(self, problem: Problem, chunk: Chunk) -> tuple[Positions, Floats]:
        """Return the rows concerned, and how much a unit shift moves each one's residual."""
        concerned = (chunk.weights > 0) & (chunk.leverage <= self.most_leverage)
        if self.far_term:
            cells = np.abs(chunk.z[:, self.far_term])
            rows = np.flatnonzero(concerned & (cells > self.least_size) & (cells < _FARTHEST_CELL))
            gains = problem.terms.multiply(chunk.take(rows), self.direction)
            return rows[gains != 0], gains[gains != 0]
        gains = problem.terms.multiply(chunk, self.direction)
        # Where the terms of a direction cancel, what is left may be rounding.
        parts = problem.terms.multiply(replace(chunk, z=np.abs(chunk.z)), np.abs(self.direction))
        concerned &= np.abs(gains) > 1e-5 * parts + 1e-150
        return np.flatnonzero(concerned), gains[concerned]


@dataclass(frozen=True)
class Evidence:
    """For each level and suspect, the shifts along it that would make its rows fit."""

    shifts: Floats  # (n_levels + n_suspects, _N_QUANTILES)
    gains: Floats  # of the row behind each quantile
    cells: Floats  # that row's cell in the suspect's far term
    weights: Floats  # of all the rows concerned


@dataclass(frozen=True)
class Rescue:
    """Asks each shard for `Evidence`."""

    problem: Problem
    theta: Floats
    levels: Positions
    suspects: tuple[Suspect, ...]

    @property
    def _count(self) -> int:
        return len(self.levels) + len(self.suspects)

    def __call__(self, shard: Shard) -> Evidence:
        found: list[list[Floats]] = [[] for _ in range(self._count)]
        n_found, weights = np.zeros((2, self._count))
        terms = [0] * len(self.levels) + [suspect.far_term for suspect in self.suspects]
        nearest = 0 if len(self.levels) else min(suspect.least_size for suspect in self.suspects)
        for chunk in self._rows_beyond(nearest, shard):
            residuals = self.problem.residuals(chunk, self.theta)
            for at, rows, gains in self._concerned(chunk):
                weights[at] += chunk.weights[rows].sum()
                if n_found[at] < _MAX_ROWS:
                    n_found[at] += len(rows)
                    cells = chunk.z[rows, terms[at]]
                    found[at].append(np.array([residuals[rows] / gains, np.abs(gains), cells]))
        shifts, gains, cells = quantiles = np.zeros((3, self._count, _N_QUANTILES))
        for at in np.flatnonzero(n_found).tolist():
            seen = np.hstack(found[at])[:, :_MAX_ROWS]
            ranks = (np.arange(_N_QUANTILES) + 0.5) * seen.shape[1] / _N_QUANTILES
            quantiles[:, at] = seen[:, np.argsort(seen[0])[ranks.astype(np.intp)]]
        return Evidence(shifts.clip(-_MAX_SHIFT, _MAX_SHIFT), gains, cells, weights)

    def _rows_beyond(self, size: float, shard: Shard) -> Iterator[Chunk]:
        """Yield the rows that may have a cell of this size. They are few, so they come joined."""
        frame = self.problem.frame
        chunks = frame.chunks(shard)
        if size == 0 or not frame.centered:  # Without centring, a cell's size is no leverage.
            return chunks
        return joined(chunk.take(chunk.leverage > size**2) for chunk in chunks)

    def _concerned(self, chunk: Chunk) -> list[tuple[int, Positions, Floats]]:
        terms, concerned = self.problem.terms, []
        position_of = np.full(len(terms), -1)
        position_of[self.levels] = np.arange(len(self.levels))
        for positions in position_of[chunk.codes + terms.starts].T:
            rows = np.flatnonzero((positions >= 0) & (chunk.weights > 0))
            rows = rows[np.argsort(positions[rows], kind="stable")]
            present, first = np.unique(positions[rows], return_index=True)
            groups = zip(present, np.split(rows, first[1:]), strict=False)
            concerned += [(at, own, np.ones(len(own))) for at, own in groups]
        suspects = enumerate(self.suspects, start=len(self.levels))
        return concerned + [(at, *suspect.rows(self.problem, chunk)) for at, suspect in suspects]

    def screen(self, answer: Evidence, n_rows: int | None) -> None:
        for quantiles in (answer.shifts, answer.gains, answer.cells):
            require_finite(quantiles, (self._count, _N_QUANTILES), "evidence")
        require_finite(answer.weights, (self._count,), "evidence")
        require((np.diff(answer.shifts) >= 0).all(), "its shifts are out of order")
        require(min(answer.gains.min(), answer.weights.min()) >= 0, "it has a negative count")
        if n_rows:
            self.problem.sampler.screen(answer.weights.max() / n_rows)

    def apply(self, evidence: Answers[Evidence], tolerance: float) -> Floats:
        """Shift theta to each suspect's rows, if more of them then fit within `tolerance`."""
        shifts, gains, cells = (
            np.hstack([getattr(answer, name) for answer in evidence.values])
            for name in ("shifts", "gains", "cells")
        )
        weights = np.array([answer.weights for answer in evidence.values]).T.repeat(_N_QUANTILES, 1)
        theta = self.theta.copy()
        for at, level in enumerate(self.levels):
            shift, before, after = _best_shift(shifts[at], gains[at], weights[at], tolerance)
            theta[level] += shift * (after > 1.3 * before)
        groups, refuted = [], 0.0
        for at, suspect in enumerate(self.suspects, start=len(self.levels)):
            tolerated = weights[at] * (np.abs(shifts[at]) <= suspect.allowance)
            if tolerated.any():
                shift, before, after = _best_shift(shifts[at], gains[at], tolerated, tolerance)
                if 4 * after > weights[at].sum() and after > 1.5 * before:
                    groups.append((suspect, shift, cells[at][weights[at] > 0], after))
            else:
                refuted += weights[at].sum()
        # Where most far rows fit no tolerable slope, wild cells are the rule.
        is_dirty = refuted > sum(weight for *_, weight in groups)
        for suspect, shift, own, _ in groups:
            if not suspect.far_term:
                theta += shift * suspect.direction
            elif not self._are_wild(suspect, shift, own, tolerance, is_dirty):
                theta += shift * suspect.direction
                break  # Other suspects may be about the same rows, which must not move twice.
        return self.problem.terms.without_baselines(theta)

    def _are_wild(
        self, suspect: Suspect, shift: float, cells: Floats, tolerance: float, is_dirty: bool
    ) -> bool:
        """Say whether far cells fit by having no effect, as a code like 99999 or in dirty data."""
        frame, term = self.problem.frame, suspect.far_term
        size, zero = np.median(np.abs(cells)), -frame.origin[term - 1] / frame.scale[term - 1]
        is_code = np.ptp(cells) == 0 and abs(cells[0] - zero) >= 1e-9 * size
        slope = self.theta[term] + shift * suspect.direction[term]
        return bool((is_code or is_dirty) and abs(slope) * size < 2 * tolerance + 1)


def _best_shift(
    shifts: Floats, gains: Floats, weights: Floats, tolerance: float
) -> tuple[float, float, float]:
    """Return the median shift, and the weight that fits without it and with it."""
    order = np.argsort(shifts)
    reached = weights[order].cumsum()
    # One of the rows' own shifts: midway between two of them, neither might fit.
    median = shifts[order[np.searchsorted(reached, reached[-1] / 2)]]
    before, after = (weights @ (np.abs(shifts - at) * gains <= tolerance) for at in (0, median))
    return float(median), float(before), float(after)
