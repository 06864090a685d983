"""What PCA and covariance share."""

from typing import Any

import numpy as np

from quorumfit.contracts import Block, Floats
from quorumfit.estimators.summary import Summary, format_number
from quorumfit.kinds.base import Estimates, Kind, ShardGaps
from quorumfit.records import ScatterRecord


class Scatter(Kind):
    """A model of where the rows lie, without a target."""

    fit_record = ScatterRecord

    def outlier_scores(self, block: Block) -> Floats:
        return self.model.outlier_scores(block)

    def _or_by_cells(self) -> str:
        """Return the sentence that completes a `rule` where cells have limits too."""
        fit = self.record.fit
        assert isinstance(fit, ScatterRecord)
        has_limits = fit.distances.cell_cutoffs is not None
        return " A cell far from the rest of its column also flags its row." * has_limits

    def shard_gaps(self) -> ShardGaps:
        fit = self.record.fit
        assert isinstance(fit, ScatterRecord)
        standardized = (fit.shard_locations - fit.scaling.center) / fit.scaling.scale
        gaps = (standardized - fit.location) / np.sqrt(fit.variances)
        label = "Centre minus the fused one, in deviations"
        return ShardGaps(label, self.feature_names, fit.shard_positions, gaps)

    def estimates(self, summary: Summary, plain: Any | None, max_columns: int) -> Estimates:
        # Spelling all of a large matrix would take seconds, so the page spells what it shows.
        return Estimates(summary.table, spell=format_number)
