"""One target's parameters, and what they make of a chunk of rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quorumfit.contracts import Floats, Ints
from quorumfit.models.design import Design
from quorumfit.models.frame import Chunk
from quorumfit.models.glm.family import Family
from quorumfit.models.glm.rows import Rows
from quorumfit.models.glm.weighting import ResidualWeighting, Weighting
from quorumfit.models.robust.leverage import FarRows
from quorumfit.numerics.products import lengths

#: A prediction is uncertain by this many of its standard errors.
ERRORS = 3.0


class Judged(NamedTuple):
    """A chunk's rows under an estimate."""

    rows: Rows
    scales: Floats  # of the noise
    allowed: Floats  # the same, and wider where a prediction from a far cell is uncertain
    left_out: Ints  # the rows that do not count, since their targets do not follow them out
    excess: Floats  # of each of those over its limit, as a ratio
    n_unproven: int  # they lead the list, and the rest were disproved


@dataclass(frozen=True)
class Estimate:
    """The parameters are a theta for each predictor, in the frame's units, and then the extras."""

    column: int
    family: Family
    parameters: Floats
    weighting: Weighting
    slope_errors: Floats  # (1 + n_numbers, any): a root of the slopes' covariance
    site_levels: Floats | None = None  # (n_predictors, n_sites), once a fit is finished

    @property
    def thetas(self) -> Floats:
        count = len(self.parameters) - self.family.n_extras
        return self.parameters[:count].reshape(self.family.n_predictors, -1)

    @property
    def extras(self) -> Floats:
        return self.parameters[len(self.parameters) - self.family.n_extras :]

    @property
    def is_numeric(self) -> bool:
        return isinstance(self.weighting, ResidualWeighting)

    @property
    def is_trimmed(self) -> bool:
        """Whether rows have the biweight's weights, so that ψ′ differs from them."""
        return isinstance(self.weighting, ResidualWeighting) and self.weighting.tuning < np.inf

    def rows(self, design: Design, chunk: Chunk) -> Rows:
        eta, ratios = design.matvec(chunk, self.thetas), self.weighting.level_ratios(design, chunk)
        if chunk.offsets is not None:
            eta += chunk.offsets
        if self.site_levels is not None and chunk.sites is not None:
            eta += self.site_levels[:, chunk.sites] * (chunk.sites >= 0)
        return Rows(
            self.family,
            chunk.targets[:, self.column :],
            eta,
            self.extras,
            chunk.leverage,
            ratios,
            chunk.precisions,
        )

    def shifts(self, outward: Floats) -> Floats:
        """Return what each far row's predictors owe to the part of it that lies far out."""
        return self.thetas[:, : outward.shape[1]] @ outward.T

    def margins(self, chunk: Chunk, rows: Ints, mean: Floats) -> Floats:
        """Return by how much some rows' predictors are uncertain, beside that at the `mean`."""
        maps = self.slope_errors.T.copy()
        maps[:, 0] -= maps @ mean
        return ERRORS * lengths(chunk.z, rows, maps)

    def judge(self, rows: Rows, chunk: Chunk, far: FarRows, is_normal: bool) -> Judged:
        """Decide which far cells are real: those whose targets follow them out.

        A cell past its limit must prove that. One in a long tail need only not be disproved, and
        has the benefit of any doubt about the slopes, unless the features `is_normal` but for it.
        """
        weighting, left_out, excess = self.weighting, far.rows, far.excess
        allowed = scales = weighting.scales(rows)
        if len(far.rows):
            there = rows.take(far.rows)
            unproven = ~weighting.proves(there, there.moved(-self.shifts(far.outward)))
            left_out, excess = left_out[unproven], excess[unproven]
        n_unproven = len(left_out)
        if len(far.tail_rows) and (is_normal or weighting.judges_long_tails):
            there = rows.take(far.tail_rows)
            margins = self.margins(chunk, far.tail_rows, far.mean)
            doubts = weighting.doubts(
                there, there.moved(-self.shifts(far.tail_outward)), margins * (not is_normal)
            )
            left_out = np.append(left_out, far.tail_rows[doubts > 1])
            excess, allowed = np.append(excess, doubts[doubts > 1]), scales.copy()
            allowed[far.tail_rows] += margins / weighting.cutoff
        return Judged(rows, scales, allowed, left_out, excess, n_unproven)

    def outlier_scores(self, judged: Judged) -> Floats:
        """Return scores that are above the cutoff for every row that does not count."""
        scores, rows = self.weighting.outlyingness(judged.rows, judged.allowed), judged.left_out
        if len(rows):
            least = self.weighting.cutoff * (2 - 1 / np.maximum(judged.excess, 1.001))
            scores[rows] = np.maximum(scores[rows], least)
        return scores
