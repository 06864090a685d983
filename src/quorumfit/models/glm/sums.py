"""What a shard sends in a round of refinement, and in the audit."""

import math
from dataclasses import dataclass

import numpy as np

from quorumfit.contracts import Floats, Ints, Tally
from quorumfit.models.glm.admission import Evidence
from quorumfit.models.glm.estimate import Estimate
from quorumfit.models.glm.sites.sums import SiteSums
from quorumfit.models.screens import require, require_finite

N_FITTED = 40


@dataclass(frozen=True)
class Counts:
    """A table without its empty bins, which would be most of the traffic."""

    bins: Ints  # ascending positions in the flattened table
    values: Floats

    @classmethod
    def of(cls, table: Floats) -> "Counts":
        bins = np.flatnonzero(table != 0)
        return cls(bins.astype(np.min_scalar_type(table.size)), table.take(bins))

    def first_layer(self, shape: tuple[int, ...]) -> float:
        return float(self.values[: self.bins.searchsorted(math.prod(shape[1:]))].sum())

    def screen(self, shape: tuple[int, ...], weight: float) -> None:
        require_finite(self.values, (len(self.bins),), "histogram")
        is_placed = self.bins.dtype.kind == "u" and self.bins.max(initial=0) < math.prod(shape)
        require(is_placed and (self.bins[1:] > self.bins[:-1]).all(), "its histogram is misshapen")
        adds_up = self.values.min(initial=0) >= 0 and self.first_layer(shape) <= weight
        require(adds_up, "its histogram does not add up")


@dataclass(frozen=True)
class Sums:
    """One shard's sums at one estimate. A row's weight includes the robust one."""

    score: Floats
    information: Floats | None
    totals: Floats  # of the family's statistics
    loss: float
    weight: float
    slope: float  # what the weight would be with ψ′ in place of ψ(u) / u
    n_counted: float
    squares: float  # of the rows' scores
    pearson: float  # the same, each over its variance at unit dispersion
    variances: float  # what the variance function expects of those squares
    fourth_powers: float  # of the scales
    n_doubted: float  # the rows in long tails that do not count
    doubted_loss: float  # what they would cost on the border of doubt
    n_in_tails: float
    table: Counts  # of the rows that are not far out, or have proved themselves
    fitted: Floats  # quantiles, over the same rows
    #: The design summed over the close rows, the other counted ones, the uncounted and the wild.
    terms: Floats
    calibration: Floats
    evidence: Evidence | None
    meat: Floats | None
    excess: Floats | None  # what the information has beyond that with ψ′
    n_levels: float  # of sites, which were fitted to these rows too
    sites: SiteSums | None

    def screen(self, estimate: Estimate, n_terms: int, weight: float) -> None:
        """Check the parts that every reply has."""
        require_finite(self.score, (len(estimate.parameters),), "score")
        require_finite(self.totals, (len(self.totals),), "totals")
        require_finite(self.terms, (4, n_terms), "totals")
        require_finite(self.fitted, (min(len(self.fitted), N_FITTED),), "fitted values")
        self.table.screen(estimate.weighting.table_shape, weight)
        require(0 <= self.n_counted <= weight, "it counts more rows than it has")
        sizes = self.loss, self.weight, self.squares, self.pearson, self.variances, self.n_levels
        are_sizes = all(0 <= size < math.inf for size in (*sizes, abs(self.slope)))
        require(are_sizes, "its sums are impossible")
        # Cauchy and Schwarz bound the score of the intercept by the rows' squared scores.
        require(self.score[0] ** 2 <= weight * self.squares * (1 + 1e-9), "its score is impossible")


@dataclass(frozen=True)
class Summary:
    """One shard's reply."""

    sums: tuple[Sums, ...]
    n_rows: int  # complete, with a positive weight
    weight: float
    n_seen: int
    tally: Tally | None
