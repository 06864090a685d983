"""The moments of the rows that pass a gate: one shard's answer in a round of refinement."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from quorumfit.contracts import Floats, Shard
from quorumfit.models.cloud.gate import KEEP, Gate
from quorumfit.models.cloud.metric import SUSPECT
from quorumfit.models.frame import Chunk, Frame
from quorumfit.models.sampling import Sampler
from quorumfit.models.screens import require, require_finite, require_gram
from quorumfit.numerics.sifting import sift
from quorumfit.numerics.standardize import LARGEST

_SLACK = 1 + 1e-6
#: Rows are counted past these blends of the gate's limits: KEEP, FLAG, a quarter of the way from
#: there to RIM, RIM, and twice that.
_LEVELS = np.array([[1, 0, 0], [0, 1, 0], [0, 0.75, 0.25], [0, 0, 1], [0, 0, 2]])


@dataclass(frozen=True)
class Sums:
    """Means over a shard's usable rows, in which a row that is not kept counts as zero."""

    moments: Floats  # of z times z, or for wide data of z times (1, z @ probe)
    squares: Floats  # of each column's square
    roots: Floats  # (2, 2): of the score and orthogonal distances to the powers 2/3 and 4/3
    shares: Floats  # of the rows past each of `_LEVELS`
    fringe: Floats  # of z, for the rows between the first level and the last
    count: int  # rows kept
    density: float  # usable weight per row held

    @property
    def kept(self) -> float:
        return float(self.moments[0, 0])

    @property
    def shells(self) -> list[float]:
        """The weight between each level and the next, as a multiple of the kept weight."""
        return [(inner - outer) / self.kept for inner, outer in pairwise(self.shares.tolist())]

    def centered(self) -> tuple[Floats, Floats, Floats]:
        """Return the kept rows' mean, their covariance (times any probe) and their variances."""
        moments, squares = self.moments / self.kept, self.squares / self.kept
        mean = moments[1:, 0]
        spreads = squares - mean * mean
        spreads *= spreads > 1e-13 * squares
        return mean, moments[1:, 1:] - mean[:, None] * moments[0, 1:], spreads

    @property
    def dispersions(self) -> Floats:
        """The coefficients of variation of the `roots`' first powers."""
        firsts, seconds = self.roots.tolist()
        pairs = zip(firsts, seconds, strict=True)
        return np.array([max(b * self.kept - a * a, 0) ** 0.5 / (a + 1e-100) for a, b in pairs])


def combine(parts: Sequence[Sums], weights: Floats) -> Sums:
    """Return the sums of all their rows together. The density means nothing."""
    if len(parts) == 1:
        return parts[0]
    shares = weights / weights.sum()
    means = (
        np.tensordot(shares, np.array([getattr(part, name) for part in parts]), 1)
        for name in ("moments", "squares", "roots", "shares", "fringe")
    )
    moments, squares, roots, beyond, fringe = means
    return Sums(moments, squares, roots, beyond, fringe, sum(part.count for part in parts), 1.0)


@dataclass(frozen=True)
class Summarize:
    """Asks for the `Sums` of a shard's sample, or of all its rows."""

    sampler: Sampler
    frame: Frame
    gate: Gate
    probe: Floats | None  # (n_columns, n_axes), for wide data
    whole: bool

    def __call__(self, shard: Shard) -> Sums:
        if self.whole:
            return self._sum(self.frame.chunks(shard))
        sample, density = self.sampler.draw(shard, self.frame)
        return self._sum([replace(sample, weights=np.ones(len(sample.z)))], density)

    def _sum(self, chunks: Iterable[Chunk], density: float | None = None) -> Sums:
        """Sum over chunks. For a sample, whose rows weigh alike, give the shard's density."""
        ruler, limits, probe = self.gate.ruler, self.gate.limits, self.probe
        levels, n_kinds = _LEVELS @ limits, 1 + ruler.partial
        moments, roots, shares = np.zeros(self._shape), np.zeros((2, 2)), np.zeros(len(levels))
        squares = np.zeros(len(moments))
        fringe, cutoffs = np.zeros(len(moments)), limits[KEEP, :n_kinds, None]
        count = n_rows = 0
        for chunk in chunks:
            distances = ruler.distances(chunk)
            z, weights = np.empty(chunk.z.shape), np.empty(len(chunk.z))
            n_kept = sift(
                chunk.z,
                chunk.weights,
                chunk.leverage,
                distances,
                levels,
                z,
                weights,
                shares,
                fringe,
            )
            z, count, n_rows = z[:n_kept], count + n_kept, n_rows + len(z)
            powers = np.cbrt(np.minimum(distances[:n_kinds], cutoffs) / cutoffs)
            roots[:, :n_kinds] += powers @ weights, (powers * powers) @ weights
            if probe is None:
                moments += z.T @ z
            else:
                moments += z.T @ np.hstack([z[:, :1], z[:, 1:] @ probe])
                squares += np.einsum("ij,ij->j", z, z)
        total = float(moments[0, 0] + shares[KEEP])
        if density is None:
            density = total / max(n_rows, 1)
        for part in (moments, squares, roots, shares, fringe):
            part /= total or 1.0
        squares = moments.diagonal() if probe is None else squares
        return Sums(moments, squares[1:], roots, shares, fringe, count, density)

    def screen(self, answer: Sums, n_rows: int | None) -> None:
        self.sampler.screen(answer.density)
        require_finite(answer.squares, (self._shape[0] - 1,), "spread")
        require_finite(answer.roots, (2, 2), "dispersion")
        require_finite(answer.shares, (len(_LEVELS),), "share of outliers")
        require_finite(answer.fringe, self._shape[:1], "fringe")
        require(np.abs(answer.fringe).max() <= LARGEST * _SLACK, "its fringe is impossible")
        self._screen_moments(answer)
        kept, shares, count = answer.kept, answer.shares.tolist(), answer.count
        most = 1e15 if n_rows is None else max(n_rows, self.sampler.size)
        require(isinstance(count, int) and 0 <= count <= most, "it counts more rows than it holds")
        require((count > 0) == (kept > 0), "its count and its weight disagree")
        whole = abs(kept + shares[KEEP] - (answer.density > 0)) < 1e-6
        ordered = all(0 <= outer <= inner * _SLACK for inner, outer in pairwise(shares))
        require(whole and ordered, "its shares of rows do not add up")
        require(
            0 <= answer.roots.min() <= answer.roots.max() <= kept * _SLACK,
            "its dispersion is impossible",
        )
        self._screen_distances(answer)

    @property
    def _shape(self) -> tuple[int, int]:
        size = 1 + len(self.frame.center)
        return size, size if self.probe is None else 1 + self.probe.shape[1]

    def _screen_moments(self, answer: Sums) -> None:
        moments = answer.moments
        if self.probe is None:
            require_gram(moments, self._shape[0])
            require((answer.squares == moments.diagonal()[1:]).all(), "its sums disagree")
            return
        require_finite(moments, self._shape, "product")
        inner = np.vstack([moments[:1], self.probe.T @ moments[1:]])
        rounding = 1e-9 * (answer.kept + answer.squares.sum())
        require(np.abs(inner - inner.T).max() <= rounding, "its product is not symmetric")
        require_gram((inner + inner.T) / 2 + rounding * np.eye(len(inner)), len(inner), "product")
        holds = moments[1:, 0] ** 2 <= answer.kept * answer.squares * _SLACK + 1e-300
        require(holds.all() and answer.squares.min() >= 0, "it has a negative variance")

    def _screen_distances(self, answer: Sums) -> None:
        """Rows that each pass the gate pass it on average, which bounds what a lie can do."""
        ruler, moments = self.gate.ruler, answer.moments
        mixed = ruler.projection
        if self.probe is not None:  # The probe spans the components, so it serves in their place.
            mixed = np.hstack([mixed[:, :1], mixed[:, 1:] @ self.probe])
        images = np.einsum("ij,ij->i", ruler.projection @ moments, mixed)
        distances = ruler.mix[:SUSPECT] @ images
        if ruler.partial:
            distances[1] += answer.squares.sum() + ruler.projection[-1] @ moments[:, 0]
        allowed = 2 * answer.kept * self.gate.limits[KEEP, :SUSPECT]
        require((distances <= allowed).all(), "its sums are of rows that the fit rules out")
