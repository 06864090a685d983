"""The leverage guard: how far out a row's numbers may lie before it must prove itself."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Flags, Floats, Ints
from quorumfit.models.frame import Chunk
from quorumfit.models.linear.bunches import HALFWAY, MOST_BUNCHES, agreed_bunches, find_bunches
from quorumfit.models.linear.terms import Terms
from quorumfit.models.screens import require, require_finite
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.quantiles import middle, sketch, weighted_median
from quorumfit.numerics.standardize import FAST_MATH

#: The edges of the shells into which rows are sorted by leverage, in units of the guard's limit.
_EDGES = (0.25, 0.5, 1.0, 2.0, 4.0, 16.0, 256.0)
#: The number of shells within the guard, and of all those that go by leverage.
N_INNER, N_RADIAL = _EDGES.index(1) + 1, len(_EDGES) + 1
_N_QUANTILES = 10


@dataclass(frozen=True)
class Guard:
    """Sorts rows into shells: by leverage, and then one shell for each bunch."""

    limit: float  # of leverage
    cell_limit: float  # of one cell's share in it, which many columns would otherwise drown
    bunches: Floats  # (n_bunches, n_terms): their axes
    has_orphans: bool = False  # the last axis marks levels whose rows all lie far out

    @property
    def n_shells(self) -> int:
        return N_RADIAL + len(self.bunches)

    @cached_property
    def inner(self) -> Flags:
        """Which shells lie within the guard."""
        return np.arange(self.n_shells) < N_INNER

    @cached_property
    def tops(self) -> Floats:
        """Roughly the largest leverage in each shell, and so the information in one of its rows."""
        return np.array([*_EDGES, 1e12, *[4.0] * len(self.bunches)])

    def shells(self, terms: Terms, chunk: Chunk) -> Ints:
        shells = np.empty(len(chunk.leverage), np.intp)
        _by_leverage(chunk.z, terms.middle, chunk.leverage, self.limit, self.cell_limit, shells)
        for shell, axis in enumerate(self.bunches, start=N_RADIAL):
            along = terms.multiply(chunk, axis)
            # A wild row belongs by its leverage, or it would hide among a bunch of good ones.
            are_orphans = self.has_orphans and shell == self.n_shells - 1
            straddles = (along < 1 + HALFWAY) & (are_orphans | (shells == N_INNER))
            shells[(along > HALFWAY) & ((shells < N_INNER) | straddles)] = shell
        return shells


@kernel(fastmath=FAST_MATH)
def _by_leverage(
    z: Floats, middle: Floats, leverage: Floats, limit: float, cell_limit: float, shells: Ints
) -> None:
    for i in range(len(leverage)):
        shell = 0
        for edge in _EDGES:
            shell += leverage[i] > edge * limit
        shells[i] = shell
    for i in range(len(leverage) if cell_limit < limit else 0):
        if leverage[i] > cell_limit:
            wild = 0.0  # A sum vectorises, where a maximum would not.
            for j in range(len(middle)):
                square = (z[i, j] - middle[j]) ** 2
                wild += square if square > cell_limit else 0.0
            while shells[i] < len(_EDGES) and wild > _EDGES[shells[i]] * cell_limit:
                shells[i] += 1


@dataclass(frozen=True)
class Outskirts:
    """What one shard's sample shows of how far out rows lie."""

    leverage: Floats  # quantiles
    peak: float  # the largest squared cell of a typical row
    mean: Floats  # of the design, over the rows within the limit, bunches included
    bunches: Floats

    def screen(self, n_terms: int, n_sampled: int, density: float) -> None:
        require_finite(self.leverage, (min(n_sampled, _N_QUANTILES),), "leverage")
        require(self.leverage.min(initial=self.peak) >= 0, "its leverage is negative")
        require(self.peak < np.inf, "its leverage is infinite")
        require(n_sampled > 0 or not density, "it claims weight without rows")
        require(self.mean.shape == (n_terms,), "its mean has the wrong shape")
        require_finite(self.bunches, (min(len(self.bunches), MOST_BUNCHES), n_terms), "bunches")
        require(np.abs(self.mean).max() < 1e40, "its mean is absurd")
        require(not len(self.bunches) or np.abs(self.bunches).max() < 1e40, "its axes are absurd")


def inner_rows(
    sample: Chunk, terms: Terms, tied: Flags, n_rows: float, *, enforce: bool, seek_bunches: bool
) -> tuple[Chunk, Outskirts]:
    """Return a sample's rows within its own guard. `n_rows` is that of the whole fit."""
    leverage, mean, axes = np.sort(sample.leverage), np.zeros(len(terms)), list[Floats]()
    peak = 0.0
    if enforce and len(leverage):
        cells = np.subtract(sample.z, terms.middle, order="F")
        peak = float(middle(np.sort(np.square(cells, out=cells).max(axis=1))))
        limits = _limit(float(middle(leverage)), len(tied)), _cell_limit(peak, len(tied))
        if leverage[-1] > min(limits):
            sample = sample.take(Guard(*limits, mean[:0]).shells(terms, sample) < N_INNER)
    if enforce and seek_bunches and len(leverage):
        terms.add_transposed(sample, np.full(len(sample.z), 1 / len(sample.z)), mean)
        sample, axes = find_bunches(sample, terms, tied, max(n_rows, len(leverage)))
    bunches = np.array(axes).reshape(len(axes), len(terms))
    return sample, Outskirts(sketch(leverage, _N_QUANTILES), peak, mean, bunches)


def agreed_guard(seen: list[Outskirts], say: Floats, gram: Floats, n_numbers: int) -> Guard:
    """Return the guard for all shards. `gram` is any multiple of that of the fitted rows."""
    limit = agreed_limit([own.leverage for own in seen], say, n_numbers)
    peak = weighted_median(np.array([own.peak for own in seen]), say)
    cell_limit = _cell_limit(float(peak), n_numbers)
    axes = np.concatenate([own.bunches for own in seen])
    if len(axes) == 0:
        return Guard(limit, cell_limit, axes)
    means = np.array([own.mean for own in seen])
    # A shard that is itself far out must not move the mean by more than its rows move the count.
    reach = np.sqrt(limit)
    middlemost = weighted_median(means, say)
    mean = say @ means.clip(middlemost - reach, middlemost + reach) / say.sum()
    say_of_axes = np.repeat(say, [len(own.bunches) for own in seen])
    bunches = agreed_bunches(axes, say_of_axes, mean, gram / max(gram[0, 0], 1e-300))
    return Guard(limit, cell_limit, bunches)


def agreed_limit(quantiles: list[Floats], say: Floats, n_numbers: int) -> float:
    """Return the limit for all shards, from each one's quantiles of leverage."""
    counts = [len(own) for own in quantiles]
    typical = weighted_median(np.concatenate(quantiles), np.repeat(say / counts, counts))
    return _limit(float(typical), n_numbers)


def _limit(median_leverage: float, n_numbers: int) -> float:
    """Return the leverage beyond which a row neither proposes nor votes.

    It is twice what one normal row in a thousand exceeds, and wider for features with long tails.
    A dummy adds at most one to a row's leverage, so dummies are spared.
    """
    rare, median = _normal_leverages(max(n_numbers, 1))
    return 2 * rare * max(1, median_leverage / median)


def _cell_limit(median_peak: float, n_numbers: int) -> float:
    """Like `_limit`, for the largest of a row's squared cells."""
    rare, median = _normal_peaks(max(n_numbers, 1))
    return 2 * rare * max(1, median_peak / median)


@cache
def _normal_peaks(n_numbers: int) -> list[float]:
    return chdtri(1, 1 - np.array([1 - 1e-3, 0.5]) ** (1 / n_numbers)).tolist()


@cache
def _normal_leverages(n_numbers: int) -> list[float]:
    return chdtri(n_numbers, [1e-3, 0.5]).tolist()
