"""The moments of the rows that pass a gate: one shard's answer in a round of refinement."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Floats, Shard
from quorumfit.models.cloud.gate import CLIPPED, FLAG, KEEP, RIM, Gate
from quorumfit.models.cloud.metric import SUSPECT
from quorumfit.models.frame import Chunk, Frame
from quorumfit.models.sampling import Sampler
from quorumfit.models.screens import require, require_finite, require_gram

_SLACK = 1 + 1e-6


@dataclass(frozen=True)
class Sums:
    """Means over a shard's usable rows, in which a row that is not kept counts as zero."""

    moments: Floats  # of z times z, or for wide data of z times (1, z @ probe)
    squares: Floats  # of each column's square
    roots: Floats  # (2, 2): of the score and orthogonal distances to the powers 2/3 and 4/3
    shares: Floats  # of the rows beyond each of the gate's three levels
    count: int  # rows kept
    density: float  # usable weight per row held

    @property
    def kept(self) -> float:
        return float(self.moments[0, 0])

    @property
    def mean(self) -> Floats:
        return self.moments[1:, 0] / self.kept

    @property
    def spreads(self) -> Floats:
        squares = self.squares / self.kept
        spreads = squares - self.mean**2
        return np.where(spreads > 1e-13 * squares, spreads, 0.0)

    @property
    def scatter(self) -> Floats:
        """The kept rows' covariance matrix, times the probe if there is one."""
        return self.moments[1:, 1:] / self.kept - np.outer(
            self.mean, self.moments[0, 1:] / self.kept
        )

    @property
    def dispersions(self) -> Floats:
        first, second = self.roots / self.kept
        return np.sqrt(np.maximum(second - first**2, 0)) / (first + 1e-100)


def combine(parts: Sequence[Sums], weights: Floats) -> Sums:
    """Return the sums of all their rows together. The density is lost."""
    shares = weights / weights.sum()
    moments, squares, roots, beyond = (
        np.tensordot(shares, np.array([getattr(part, name) for part in parts]), 1)
        for name in ("moments", "squares", "roots", "shares")
    )
    return Sums(moments, squares, roots, beyond, sum(part.count for part in parts), 1.0)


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
            return self.of_chunks(self.frame.chunks(shard))
        sample, density = self.sampler.draw(shard, self.frame)
        return self.of_chunks([sample], density)

    def of_chunks(self, chunks: Iterable[Chunk], density: float | None = None) -> Sums:
        """Sum over chunks. For a sample, whose rows weigh alike, give the shard's density."""
        moments, squares = np.zeros(self._shape), np.zeros(self._shape[0])
        roots, shares = np.zeros((2, 2)), np.zeros(3)
        count, n_rows, total = 0, 0, 0.0
        for chunk in chunks:
            weights = chunk.weights if density is None else np.ones(len(chunk.weights))
            distances = self.gate.ruler.distances(chunk)
            beyond = (distances > self.gate.limits[:, :, None]).any(axis=1)
            beyond |= chunk.leverage >= CLIPPED
            kept = np.flatnonzero(~beyond[KEEP] & (weights > 0))
            shares += beyond @ weights
            count, n_rows, total = count + len(kept), n_rows + len(weights), total + weights.sum()
            z, weights = chunk.z.take(kept, axis=0), weights[kept]
            if (weights != 1).any():
                z *= np.sqrt(weights)[:, None]
            ratios = distances[:SUSPECT].take(kept, axis=1) / self.gate.limits[KEEP, :SUSPECT, None]
            powers = np.cbrt(ratios)
            roots += [powers @ weights, np.square(powers) @ weights]
            if self.probe is None:
                moments += z.T @ z
            else:
                moments += z.T @ np.hstack([z[:, :1], z[:, 1:] @ self.probe])
                squares += np.einsum("ij,ij->j", z, z)
        if self.probe is None:
            squares = moments.diagonal()
        if density is None:
            density = total / max(n_rows, 1)
        total = total or 1.0
        return Sums(
            moments / total, squares[1:] / total, roots / total, shares / total, count, density
        )

    def screen(self, answer: Sums, n_rows: int | None) -> None:
        self.sampler.screen(answer.density)
        require_finite(answer.squares, (self._shape[0] - 1,), "spread")
        require_finite(answer.roots, (2, 2), "dispersion")
        require_finite(answer.shares, (3,), "share of outliers")
        self._screen_moments(answer)
        kept, shares, count = answer.kept, answer.shares, answer.count
        most = 1e15 if n_rows is None else max(n_rows, self.sampler.size)
        require(isinstance(count, int) and 0 <= count <= most, "it counts more rows than it holds")
        require((count > 0) == (kept > 0), "its count and its weight disagree")
        whole = abs(kept + shares[KEEP] - (answer.density > 0)) < 1e-6
        ordered = 0 <= shares[RIM] <= shares[FLAG] * _SLACK <= shares[KEEP] * _SLACK**2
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
