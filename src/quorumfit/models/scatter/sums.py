"""What a shard sends in a round of refinement, and in the audit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quorumfit.contracts import Flags, Floats, Ints, Shard, Tally
from quorumfit.models.design import mirror
from quorumfit.models.frame import Chunk, Frame
from quorumfit.models.robust.cut import N_BINS, histogram
from quorumfit.models.sampling import Sampler
from quorumfit.models.scatter.cutoffs import binned_sizes
from quorumfit.models.scatter.gate import CLIPPED, Gate
from quorumfit.models.scatter.metric import NormalLaw
from quorumfit.models.scatter.sites import SiteAdder
from quorumfit.models.screens import require, require_finite, require_gram, require_tally
from quorumfit.models.tally import Tallier
from quorumfit.numerics.histograms import count_cells
from quorumfit.numerics.products import add_gram

_NO_LEVELS = np.empty(0, np.intp)
_SLACK = 1 + 1e-6
#: The variance of a gap can exceed the square of any cell, but not by this much.
_LARGEST_SQUARE = 1e20 * CLIPPED


@dataclass
class Sums:
    """Means over a shard's usable rows. In the first five, a row that is not kept counts as 0."""

    moments: Floats  # of z times z, or for wide data of z times (1, z @ probe)
    squares: Floats  # of each column's square
    filled: Floats  # of whether each cell was filled
    distances: Floats  # (2, n_distances): of each squared distance over its cutoff, and its square
    skew: Floats  # of z times the total squared distance; this and the rest are of samples only
    tails: Floats  # a histogram of each distance, and of the first two where the other lets through
    cells: Floats  # (n_columns, 2, N_BINS), if asked for
    density: Any = 0.0  # usable weight per row held
    sites: Any = None  # a `Stack`, from all of a bundle's rows

    @property
    def kept(self) -> float:
        return float(self.moments[0, 0])

    @classmethod
    def pooled(cls, parts: Sequence["Sums"], weights: Floats) -> "Sums":
        if len(parts) == 1:
            return parts[0]
        shares, names = weights / weights.sum(), vars(parts[0]).keys() - {"sites"}
        return cls(
            **{name: np.tensordot(shares, [vars(one)[name] for one in parts], 1) for name in names}
        )


def centered(moments: Floats, squares: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the mean, the covariance (times any probe) and the variances, of one or more sums."""
    moments, squares = moments / moments[..., :1, :1], squares / moments[..., :1, 0]
    mean = moments[..., 1:, 0]
    variances = squares - mean * mean
    variances *= variances > 1e-13 * squares
    return mean, moments[..., 1:, 1:] - mean[..., None] * moments[..., :1, 1:], variances


@dataclass(frozen=True)
class Summarize:
    """Asks for the `Sums` of all rows or, given the `powers` of the tails, of the sample."""

    sampler: Sampler
    frame: Frame
    gate: Gate
    law: NormalLaw
    probe: Floats | None  # (n_columns, n_axes), for wide data
    cell_trim: float | None  # as in `Gate.complete`
    powers: Floats | None
    cell_units: Floats | None  # in which to count the cells, if they are wanted
    left_out: Any = ()  # the sites that a bundle describes, but does not sum with the rest
    tied: Any = ()  # the columns in which it counts each site's ties

    @property
    def is_poll(self) -> bool:
        return self.powers is not None

    @property
    def is_by_site(self) -> bool:
        return self.powers is None and bool(self.sampler.layout.bundles)

    def __call__(self, shard: Shard) -> Sums:
        arrays = [np.zeros(shape) for shape in self._shapes]
        sums, total, n_rows = Sums(*arrays), 0.0, 0
        if self.powers is None:
            sites = SiteAdder(self.tied) if self.is_by_site else None
            for chunk in self.frame.chunks(shard):
                self._add(chunk, sums, sites)
                total, n_rows = total + float(chunk.weights.sum()), n_rows + len(chunk.z)
            sums.sites = sites and sites.total()
            sums.density = total / max(n_rows, 1)
        else:
            sample, sums.density = self.sampler.draw(shard, self.frame)
            sample.weights[:], total = 1, len(sample.z)
            self._add(sample, sums)
        if self.probe is None:
            sums.moments[:] = mirror(sums.moments)
            sums.squares[:] = sums.moments.diagonal()[1:]
        for array in arrays:
            array /= total or 1.0
        return sums

    def _add(self, chunk: Chunk, sums: Sums, sites: SiteAdder | None = None) -> None:
        gate, law, probe, z = self.gate, self.law, self.probe, chunk.z
        if self.cell_units is not None:
            cells = np.nan_to_num(z[:, 1:]) / self.cell_units
            count_cells(cells, np.zeros(len(self.cell_units)), sums.cells)
        excess, rows, gaps = gate.complete(chunk, self.cell_trim)
        distances, are_judged = gate.distances(chunk), excess <= 1
        ratios = np.minimum(distances, 2 * gate.cutoffs[:, None])
        ratios /= gate.cutoffs[:, None]
        weights = chunk.weights * (are_judged & (ratios.max(axis=0) <= 1))
        if sites:
            sites.add(chunk, weights, ratios, self._lacking(z, rows, gaps))
        if sites and chunk.sites is not None and len(self.left_out):
            are_out = np.isin(chunk.sites, self.left_out)
            weights[are_out] = chunk.weights[are_out] = 0
        sums.distances += ratios @ weights, np.square(ratios) @ weights
        if probe is None:
            add_gram(z, chunk.codes, _NO_LEVELS, weights, 1.0, sums.moments)
        else:
            sums.moments += z.T @ (np.column_stack([z[:, 0], z[:, 1:] @ probe]) * weights[:, None])
            sums.squares += np.einsum("i,ij,ij->j", weights, z, z)[1:]
        if len(rows):
            sums.filled += weights[rows] @ gaps
            self._correct(gate.estimate.fill(z[rows, 1:], gaps, weights[rows]), sums)
        if self.powers is not None:
            sums.skew += (law.shares * gate.cutoffs @ ratios * weights) @ z
            sizes = np.minimum(distances, 1e24 * law.units[:, None]) / law.units[:, None]
            sizes[law.n_parts - 1, rows] += gaps.mean(axis=1)  # as is expected of the gaps
            sizes = binned_sizes(sizes, self.powers[:, None]) * are_judged
            if law.n_parts > 1:
                sizes = np.vstack([sizes, sizes[:2] * (ratios[1::-1] <= 1)])
            sums.tails += [histogram(row) for row in sizes]

    def _lacking(self, z: Floats, rows: Ints, gaps: Flags) -> Floats | None:
        """Return about what each cell's square lacks for having been filled."""
        if len(rows) == 0:
            return None
        sums, lacking = self.gate.estimate.fill(z[rows, 1:], gaps, np.ones(len(rows))), 0 * z[:, 1:]
        lacking[rows] = gaps * (sums.diagonal() / gaps.sum(axis=0).clip(1))
        return lacking

    def _correct(self, correction: Floats, sums: Sums) -> None:
        """Add what the products of the filled cells lack: a matrix, or only its diagonal."""
        is_diagonal, probe = correction.ndim == 1, self.probe
        sums.squares += correction if is_diagonal else correction.diagonal()
        if probe is None:
            sums.moments[1:, 1:] += np.diag(correction) if is_diagonal else np.tril(correction)
        else:
            sums.moments[1:, 1:] += (probe.T * correction).T if is_diagonal else correction @ probe

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        size, count, probe = len(self.frame.center), len(self.gate.cutoffs), self.probe
        moments = 1 + size, 1 + (size if probe is None else probe.shape[1])
        n_tails = 0 if self.powers is None else count + 2 * (self.law.n_parts - 1)
        cells = size * (self.cell_units is not None), 2, N_BINS
        return [moments, (size,), (size,), (2, count), (1 + size,), (n_tails, N_BINS), cells]

    def screen(self, answer: Sums, n_rows: int | None) -> None:
        self.sampler.screen(answer.density)
        for array, shape in zip(vars(answer).values(), self._shapes, strict=False):
            require_finite(array, shape, "sum")
        require((answer.sites is not None) == self.is_by_site, "it is incomplete")
        if answer.sites:
            sizes = len(answer.squares), len(self.gate.cutoffs), len(self.tied)
            answer.sites.screen(*sizes, _LARGEST_SQUARE)
        moments, squares = answer.moments, answer.squares
        shares = np.concatenate([moments[0, :1], answer.filled, *answer.distances])
        require(0 <= shares.min() <= shares.max() <= _SLACK, "its shares do not add up")
        require(0 <= squares.min() <= squares.max() <= _LARGEST_SQUARE, "a variance is impossible")
        for counts in filter(len, (answer.tails, answer.cells)):
            adds_up = counts.min() >= 0 and counts.sum() <= len(counts) * _SLACK
            require(adds_up, "its histograms do not add up")
        if self.probe is None:
            require_gram(moments, len(moments))
            require((squares == moments.diagonal()[1:]).all(), "its sums disagree")
            return
        inner = np.vstack([moments[:1], self.probe.T @ moments[1:]])
        rounding = 1e-9 * (answer.kept + squares.sum())
        require(np.abs(inner - inner.T).max() <= rounding, "its product is not symmetric")
        require_gram((inner + inner.T) / 2 + rounding * np.eye(len(inner)), len(inner), "product")
        most = np.sqrt(np.outer(squares + rounding, inner.diagonal().clip(0) + rounding))
        require((np.abs(moments[1:]) <= most * _SLACK).all(), "its sums disagree")


@dataclass(frozen=True)
class Audit:
    """Asks for a `Tally`."""

    frame: Frame
    gate: Gate
    with_mask: bool

    def __call__(self, shard: Shard) -> Tally:
        tallier = Tallier(self.with_mask)
        for chunk in self.frame.chunks(shard):
            tallier.add(chunk, self.gate.scores(chunk) > 1)
        return tallier.tally()

    def screen(self, answer: Tally, n_rows: int | None) -> None:
        require_tally(answer, n_rows, self.with_mask)
