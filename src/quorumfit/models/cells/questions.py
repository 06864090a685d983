"""What the shards are asked after the survey. Each answer's size depends on the columns alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Flags, Floats, Ints, Shard, Tally
from quorumfit.models.cells.fit import Detector, Normal, by_chunk
from quorumfit.models.cells.margins import Margins, side_counts
from quorumfit.models.cells.survey import Survey, cells_of
from quorumfit.models.robust.cut import N_BINS
from quorumfit.models.screens import require, require_finite, require_gram, require_tally
from quorumfit.numerics.incomplete import fill_rows

#: The start moves cells in to this many scales, which leaves 95% of normal ones as they are.
_WINSORIZED = 2.0


@dataclass(frozen=True)
class CellSampler:
    """Draws the same rows in every round, without the columns that their shard has wrong."""

    survey: Survey
    size: int
    #: A shard does not know its position, so it knows a faulty column by the quantiles it sent.
    faulty: tuple[tuple[int, Floats], ...]

    def draw(self, shard: Shard) -> Floats:
        cells = cells_of(shard.sample(self.size, self.survey.seed))
        own = {j: self.survey.quantiles(shard, j) for j in {j for j, _ in self.faulty}}
        for j, quantiles in self.faulty:
            if np.array_equal(own[j], quantiles):
                cells[:, j] = np.nan
        return cells

    def screen(self, n_sampled: int, n_rows: int | None) -> None:
        most = self.size if n_rows is None else min(self.size, n_rows)
        require(isinstance(n_sampled, int) and 0 <= n_sampled <= most, "it counts too many rows")


@dataclass(frozen=True)
class Tails:
    """Histograms of one sample's cells, or of their residuals."""

    counts: NDArray[np.float32]  # (n_columns, 2, N_BINS)
    n_rows: int

    @classmethod
    def of(cls, sizes: Floats, left_out: Flags) -> "Tails":
        return cls(side_counts(sizes, left_out).astype(np.float32), len(sizes))

    def screen(self, sampler: CellSampler, n_rows: int | None) -> None:
        sampler.screen(self.n_rows, n_rows)
        shape = (sampler.survey.n_columns, 2, N_BINS)
        require(self.counts.shape == shape, "its histograms are misshapen")
        adds_up = self.counts.sum(axis=(1, 2)).max() <= 1.001 * self.n_rows
        require(adds_up and self.counts.min() >= 0, "its histograms do not add up")


@dataclass(frozen=True)
class Moments:
    """The sums of products of one sample's rows, each led by a one."""

    gram: Floats

    @classmethod
    def of(cls, z: Floats, correction: Floats | float = 0.0) -> "Moments":
        gram = np.empty((1 + z.shape[1],) * 2)
        gram[0, 0], gram[1:, 1:] = len(z), z.T @ z + correction
        gram[0, 1:] = gram[1:, 0] = np.ones(len(z)) @ z
        return cls((gram + gram.T) / 2)

    @classmethod
    def expected(cls, z: Floats, gaps: Flags, law: Normal) -> "Moments":
        """Take the E step of the EM algorithm."""
        correction = np.zeros_like(law.precision)
        fill_rows(z, gaps, *law, np.ones(len(z)), correction)
        return cls.of(z, correction)

    @property
    def n_rows(self) -> int:
        return int(self.gram[0, 0])

    def screen(self, sampler: CellSampler, n_rows: int | None, largest: float) -> None:
        require_gram(self.gram, 1 + sampler.survey.n_columns)
        sampler.screen(self.n_rows, n_rows)
        most = self.n_rows * max(largest, 1) ** 2 * (1 + 1e-9)
        require(self.gram.diagonal().max() <= most, "its cells lie past the agreed limits")


@dataclass(frozen=True)
class Extent:
    """Asks how far each column's cells lie from its centre."""

    sampler: CellSampler
    margins: Margins
    codes: tuple[tuple[int, float], ...]  # by column, the values that some shard has throughout

    def __call__(self, shard: Shard) -> Tails:
        cells = self.sampler.draw(shard)
        left_out = ~np.isfinite(cells)
        for j, code in self.codes:
            left_out[:, j] |= cells[:, j] == code
        return Tails.of(self.margins.standardized(cells), left_out)

    def screen(self, answer: Tails, n_rows: int | None) -> None:
        answer.screen(self.sampler, n_rows)


@dataclass(frozen=True)
class Start:
    """Asks for moments that no cell can move far: those of the winsorised columns."""

    sampler: CellSampler
    margins: Margins

    def __call__(self, shard: Shard) -> Moments:
        z = self.margins.standardized(self.sampler.draw(shard))
        return Moments.of(np.where(self.margins.unusable(z), 0, z.clip(-_WINSORIZED, _WINSORIZED)))

    def screen(self, answer: Moments, n_rows: int | None) -> None:
        answer.screen(self.sampler, n_rows, _WINSORIZED)


@dataclass(frozen=True)
class CoreStep:
    """Asks for the residuals, and for the moments of the cells within their trims."""

    sampler: CellSampler
    detector: Detector

    def __call__(self, shard: Shard) -> tuple[Moments, Tails]:
        cells, detector = self.sampler.draw(shard), self.detector
        z, unusable, aside, residuals = detector.judge(cells)
        tails = Tails.of(residuals, unusable | detector.margins.are_atoms(cells))
        return Moments.expected(z, aside, detector.core), tails

    def screen(self, answer: tuple[Moments, Tails], n_rows: int | None) -> None:
        moments, tails = answer
        moments.screen(self.sampler, n_rows, _reach(self.detector.margins))
        tails.screen(self.sampler, n_rows)
        require(moments.n_rows == tails.n_rows, "its counts disagree")


@dataclass(frozen=True)
class PlainStep:
    """Asks for the moments and the range of the cells that are not wrong."""

    sampler: CellSampler
    detector: Detector
    law: Normal

    def __call__(self, shard: Shard) -> tuple[Moments, Floats]:
        cells = self.sampler.draw(shard)
        z, gaps = self.detector.wrong_or_missing(cells)
        cells[gaps] = np.nan
        bounds = np.array([end.reduce(cells, initial=np.nan) for end in (np.fmin, np.fmax)])
        return Moments.expected(z, gaps, self.law), bounds

    def screen(self, answer: tuple[Moments, Floats], n_rows: int | None) -> None:
        (moments, bounds), margins = answer, self.detector.margins
        moments.screen(self.sampler, n_rows, _reach(margins))
        require_finite(np.nan_to_num(bounds), margins.limits.shape, "range")
        are_within = np.isnan(bounds) | ~margins.unusable(margins.standardized(bounds))
        require(are_within.all(), "its cells lie past the agreed limits")


def _reach(margins: Margins) -> float:
    """Bound the root mean square of a column. A prediction may lie past the limits, but not far."""
    return 10 * float(margins.limits.max())


@dataclass(frozen=True)
class CellCounts:
    """How one shard's cells fared. A row with a wrong cell is an outlier, and none is left out."""

    tally: Tally
    n_flagged: Ints
    n_missing: Ints


@dataclass(frozen=True)
class Audit:
    """Asks each shard to judge all its cells."""

    detector: Detector
    with_mask: bool

    def __call__(self, shard: Shard) -> CellCounts:
        n_columns, n_rows, n_outliers = len(self.detector.trims), 0, 0
        counts, masks = np.zeros((2, n_columns), np.int64), [np.empty(0, dtype=bool)]

        def count(some: slice, cells: Floats) -> Flags:
            places = np.flatnonzero(self.detector.wrong_or_missing(cells)[1])
            rows, columns = np.divmod(places, n_columns)
            is_wrong = np.isfinite(cells.take(places))
            counts[0] += np.bincount(columns[is_wrong], minlength=n_columns)
            counts[1] += np.bincount(columns[~is_wrong], minlength=n_columns)
            return np.bincount(rows[is_wrong], minlength=len(cells)) > 0

        for mask in (mask for block in shard.blocks() for mask in by_chunk(count, block)):
            n_rows, n_outliers = n_rows + len(mask), n_outliers + int(np.count_nonzero(mask))
            masks += [mask] * self.with_mask
        packed = np.packbits(np.concatenate(masks)) if self.with_mask else None
        return CellCounts(Tally(n_rows, 0, n_outliers, packed), *counts)

    def screen(self, answer: CellCounts, n_rows: int | None) -> None:
        tally, counts = answer.tally, np.array([answer.n_flagged, answer.n_missing])
        require_tally(tally, n_rows, self.with_mask)
        suits = counts.dtype == np.int64 and counts.shape == (2, len(self.detector.trims))
        require(suits and counts.min() >= 0, "its counts are not counts")
        require(counts.sum(axis=0).max() <= tally.n_rows, "it counts more cells than it has")
        require(counts[0].max() <= tally.n_outliers <= counts[0].sum(), "its counts disagree")
