"""The sample of complete, equally weighted rows on which a shard surveys, proposes and votes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Answers, Block, Floats, Layout, Shard
from quorumfit.models.frame import Chunk, Frame
from quorumfit.models.runs import Runs
from quorumfit.models.screens import require

_MAX_WIDENING = 256
_MOST_CELLS = 20_000_000
#: With more copies of a typical row than this, a histogram's lumps would pass for gaps.
MOST_COPIES = 4


def sample_size(layout: Layout, n_shards: int, whole: bool = False) -> int:
    """Return the rows that a shard needs for a rough linear fit, or for a `whole` one."""
    a_number = min(max(320 // n_shards, 10), 20)  # Many shards make up for each one's roughness.
    rough = max(
        a_number * (1 + layout.n_numbers) + 5 * sum(layout.n_levels), 300, 3_000 // n_shards
    )
    return max(rough, whole * _MOST_CELLS // (6 + layout.n_numbers))


@dataclass(frozen=True)
class Sampler:
    """Draws the same rows in every round, so that a shard on disk is read once for them."""

    layout: Layout
    size: int
    seed: int
    within_sites: bool = False  # `draw` measures the numbers from their site's medians
    precision_unit: float = 0.0  # as in `Frame`

    @property
    def raw_frame(self) -> Frame:
        frame = Frame.identity(self.layout.n_numbers, self.layout.n_targets)
        return replace(frame, precision_unit=self.precision_unit) if self.precision_unit else frame

    def draw(self, shard: Shard, frame: Frame) -> tuple[Chunk, float]:
        """Return the sample, and its density: the shard's usable weight per row that it holds."""
        _, chunk, picks, density = self._draw(shard, frame)
        chunk = chunk if picks is None else chunk.take(picks)
        if self.within_sites and len(chunk.z):
            Runs(chunk).center(chunk)
        return chunk, density

    def draw_raw(self, shard: Shard) -> tuple[Floats, float, float]:
        """Like `draw`, but return the numbers and targets side by side, in the user's units.

        The last value is the weight of one row.
        """
        block, chunk, picks, density = self._draw(shard, self.raw_frame)
        rows = block.rows if picks is None else block.rows[picks]
        cells: Any = np.concatenate([block.numbers[rows], block.targets[rows]], axis=1)
        return cells, density, 1.0 if picks is None else row_weight(chunk.weights)

    def draw_weighted(self, shard: Shard, frame: Frame) -> Chunk:
        """Return the rows from which `draw` draws, with their own weights."""
        return self._draw(shard, frame)[1]

    def screen(self, density: float) -> None:
        """Check a density that a shard reports."""
        require(0 <= density <= self.layout.max_weight * (1 + 1e-9), "it claims too much weight")
        require(density < np.inf, "it claims infinite weight")

    def _draw(
        self, shard: Shard, frame: Frame
    ) -> tuple[Block, Chunk, NDArray[np.intp] | None, float]:
        size = self.size
        while True:
            block = shard.sample(size, self.seed)
            chunk = frame.present(block, block.rows)
            weights = chunk.weights
            n_usable = int(np.count_nonzero(weights))
            exhausted = len(weights) < size or size >= _MAX_WIDENING * self.size
            if exhausted or 2 * n_usable >= self.size:
                break
            size *= 4
        if n_usable == 0:
            return block, chunk, np.empty(0, np.intp), 0.0
        if n_usable == len(weights) and (block.weights is None or (weights == 1).all()):
            return block, chunk, None, 1.0
        return block, chunk, _resample(weights, n_usable, self.size), float(weights.mean())


def row_weight(weights: Floats) -> float:
    """Return the weight that counts as one row wherever evidence is weighed.

    It follows the weights' unit, so that unit changes no decision. Small multiples of one weight
    are copies of a row. Other weights give the rows their effective number (Kish, 1965).
    """
    positive = weights[weights > 0]
    if len(positive) == 0:
        return 1.0
    least, shares = positive.min(), positive / positive.max()
    if positive.mean() <= MOST_COPIES * least:
        copies = positive / least
        if np.abs(copies - copies.round()).max() < 1e-9:
            return float(least)
    return float(positive.max() * (shares @ shares) / shares.sum())


def _resample(weights: Floats, n_usable: int, limit: int) -> NDArray[np.intp]:
    """Repeat each row in proportion to its weight: exactly so, for small whole weights."""
    ends = np.cumsum(weights) / row_weight(weights)
    size = int(min(max(round(ends[-1]), n_usable), max(limit, n_usable)))
    return np.searchsorted(ends, (np.arange(size) + 0.5) * (ends[-1] / size))


def sample_weights(totals: Floats, n_sampled: Floats) -> Floats:
    """Weigh the shards' samples so that together they are one sample, of its effective size."""
    ratios = totals / np.maximum(n_sampled, 1e-300) * (n_sampled > 0)
    ratios /= ratios.max()
    return ratios * (ratios @ n_sampled) / (ratios**2 @ n_sampled)


def say(answers: Answers[Any]) -> Floats:
    """Return the weight behind each answer, from answers that carry a `density`."""
    return answers.n_rows * np.array([answer.density for answer in answers.values])


def capped(weights: Floats) -> Floats:
    """Limit weights so that shards which overstate them cannot outvote a majority of shards."""
    return np.minimum(weights, np.median(weights[weights > 0]))


def credited(answers: Answers[Any]) -> Floats:
    """Return each answer's weight, capped where the sizes rest on the shards' own word."""
    weights = say(answers)
    return weights if answers.verified or not weights.any() else capped(weights)
