"""What the shards are asked when they propose, vote and are audited."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from quorumfit.contracts import Floats, Ints, Shard, Tally
from quorumfit.models.cloud.gate import Gate
from quorumfit.models.cloud.local import majority
from quorumfit.models.cloud.metric import ORTHOGONAL, SCORE, Metric, Ruler
from quorumfit.models.cloud.refinement import Refinement
from quorumfit.models.cloud.shapes import Cloud
from quorumfit.models.cloud.space import Space
from quorumfit.models.cloud.suspects import Leads, hidden_axes
from quorumfit.models.frame import CHUNK_CELLS, Frame
from quorumfit.models.sampling import Sampler
from quorumfit.models.screens import require, require_finite, require_tally
from quorumfit.models.tally import Tallier
from quorumfit.numerics.quantiles import sketch
from quorumfit.numerics.standardize import LARGEST

_BALLOT_SIZE = 100
_MAX_LOCAL_PASSES = 10
_BLAMED_ROWS = 100
_LARGEST_LOG = 700.0


@dataclass(frozen=True)
class Proposal:
    """One shard's own fit. A shard without a usable row has none."""

    cloud: Cloud | None
    suspects: Floats | None  # for PCA, where the outliers lie that its distances could miss
    count: int  # the rows behind it
    density: float


@dataclass(frozen=True)
class Propose:
    """Asks for a high-breakdown fit of a shard's sample, or with `whole` of all its rows."""

    sampler: Sampler
    space: Space
    size: int  # the most sampled rows to use
    whole: bool
    one_of_many: bool

    def __call__(self, shard: Shard) -> Proposal:
        space = self.space
        sample, density = self.sampler.draw(shard, space.frame)
        if density == 0:
            return Proposal(None, None, 0, 0.0)
        if len(sample.z) > self.size:
            sample = sample.take(_random_rows(len(sample.z), self.size, space.seed))
        kept, stretch = majority(sample, space, pooled=self.one_of_many and not self.whole)
        rows = sample.z[kept, 1:]
        cloud, count = Cloud.of_rows(rows, stretch, space.n_axes, space.seed), len(rows)
        suspects = hidden_axes(sample, kept, cloud, space) if space.partial else None
        if self.whole:
            refinement = Refinement.of_leads(space, Leads(cloud, suspects, count))
            for _ in range(_MAX_LOCAL_PASSES):
                sums = refinement.question(self.sampler, whole=True)(shard)
                if sums.count == 0 or refinement.step(sums, sums.count, whole=True):
                    break
            cloud = refinement.cloud or cloud
        return Proposal(cloud, suspects, count, density)

    def screen(self, answer: Proposal, n_rows: int | None) -> None:
        self.sampler.screen(answer.density)
        count, suspects, n_columns = answer.count, answer.suspects, self.space.n_columns
        most = 1e15 if n_rows is None else max(n_rows, self.sampler.size)
        require(isinstance(count, int) and 0 <= count <= most, "it counts more rows than it holds")
        require((answer.cloud is None) == (answer.density == 0) == (count == 0), "it has no fit")
        if answer.cloud is not None:
            answer.cloud.screen(n_columns, self.space.n_axes)
        if suspects is not None:
            require_finite(suspects, (n_columns, self.space.n_axes), "basis")
            require(
                np.abs(suspects).max() <= n_columns * 2 * LARGEST,
                "its estimate is larger than any row can be",
            )


@lru_cache(maxsize=8)
def _random_rows(n_rows: int, size: int, seed: int) -> Ints:
    return np.random.default_rng(seed).permutation(n_rows)[:size]


@dataclass(frozen=True)
class Ballot:
    """How far a shard's rows lie from each candidate."""

    quantiles: Floats  # (count, n_candidates), of log(1 + squared distance), which is bounded
    density: float


@dataclass(frozen=True)
class Vote:
    """Asks for a `Ballot`."""

    sampler: Sampler
    frame: Frame
    rulers: Ruler  # one a candidate
    noises: Floats

    def __call__(self, shard: Shard) -> Ballot:
        sample, density = self.sampler.draw(shard, self.frame)
        n_candidates, n_images, _ = self.rulers.projection.shape
        totals = np.empty((n_candidates, len(sample.z)))
        size = max(CHUNK_CELLS // (n_candidates * n_images), 256)
        with np.errstate(over="ignore"):
            for start in range(0, len(sample.z), size):
                rows = slice(start, start + size)
                parts = self.rulers.distances(sample.take(rows))
                totals[:, rows] = parts[:, SCORE] + parts[:, ORTHOGONAL] / self.noises[:, None]
        totals.sort(axis=1)
        return Ballot(np.fmin(np.log1p(sketch(totals.T, _BALLOT_SIZE)), _LARGEST_LOG), density)

    def screen(self, answer: Ballot, n_rows: int | None) -> None:
        quantiles = answer.quantiles
        self.sampler.screen(answer.density)
        require_finite(quantiles, (min(len(quantiles), _BALLOT_SIZE), len(self.noises)), "ballot")
        require(((quantiles >= 0) & (quantiles <= _LARGEST_LOG)).all(), "its ballot is off scale")
        require((quantiles[1:] >= quantiles[:-1] - 1e-9).all(), "its ballot is out of order")
        require(len(quantiles) or not answer.density, "it claims weight without rows")


@dataclass(frozen=True)
class Finding:
    """A shard's tally and, if most of its rows are outliers, the column most to blame."""

    tally: Tally
    column: int | None


@dataclass(frozen=True)
class Audit:
    """Asks for a `Finding`."""

    frame: Frame
    gate: Gate
    metric: Metric
    with_mask: bool

    def __call__(self, shard: Shard) -> Finding:
        tallier, examples, n_wanted = Tallier(self.with_mask), [], _BLAMED_ROWS
        for chunk in self.frame.chunks(shard):
            flags = self.gate.scores(chunk) > 1
            tallier.add(chunk, flags)
            if n_wanted:
                examples.append(chunk.z[(flags & (chunk.leverage >= 0)).nonzero()[0][:n_wanted]])
                n_wanted -= len(examples[-1])
        tally = tallier.tally()
        if 2 * tally.n_outliers <= tally.n_rows:
            return Finding(tally, None)
        offsets = np.vstack(examples)[:, 1:] - self.metric.center
        offsets /= np.abs(offsets).max(axis=1, keepdims=True)  # Each row has one voice.
        return Finding(tally, int(np.bincount(self.metric.blame(offsets).argmax(axis=1)).argmax()))

    def screen(self, answer: Finding, n_rows: int | None) -> None:
        require_tally(answer.tally, n_rows, self.with_mask)
        column = answer.column
        known = column is None or (isinstance(column, int) and 0 <= column < len(self.frame.center))
        require(known, "it blames a column that does not exist")
