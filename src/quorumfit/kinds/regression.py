"""`RobustRegression`, as it is saved and shown."""

from typing import Any

import numpy as np

from quorumfit.contracts import Block, Floats
from quorumfit.estimators.formula import fitted_targets
from quorumfit.estimators.summary import Summary
from quorumfit.kinds.base import Columns, Measure, ScoredRows, ShardGaps, floats
from quorumfit.kinds.linear import Linear, keys_by_term
from quorumfit.kinds.words import listed, number, percent, shortened
from quorumfit.records.linear import Residuals


class Regression(Linear):
    name = "regression"
    estimator = "RobustRegression"
    plain_name = "Least squares"
    own_plots = ("residuals",)
    family = "gaussian"  # in the record

    @classmethod
    def suits(cls, record: Any) -> bool:
        return getattr(record.fit.responses[0].noise, "family", None) == cls.family

    @property
    def _noise(self) -> Residuals:
        noise = self.fit.responses[0].noise
        assert isinstance(noise, Residuals)
        return noise

    @property
    def _unit(self) -> float:
        return float(self.fit.scaling.target_scale[0])

    def predictions(self, block: Block) -> Columns:
        return [("prediction", floats(self.model.predict(block)))]

    def fitted_values(self, block: Block) -> Columns:
        schema = self.model.schema_
        label = "fitted" + f" {self.target_names[0]}" * (schema.targets != schema.design.targets)
        return [(label, self.model.predict(block))]

    def residual_plot(self) -> tuple[Measure, Measure]:
        """Return the fitted value and the residual."""
        label = f"Fitted {shortened(self.target_names[0])}"
        return Measure(label, lambda rows: self.model.predict(rows.block)), self._misfit()

    def outlier_map(self, usual: Block) -> tuple[Measure, Measure]:
        return self._leverage(usual), self._misfit()

    def _misfit(self) -> Measure:
        if not self.fit.scale:
            return Measure("Residual", lambda rows: self._residuals(rows.block))

        def signed(rows: ScoredRows) -> Floats:
            return np.copysign(rows.scores, self._residuals(rows.block))

        # A cutoff lies in a gap, which can be so far out that the inliers would be a mere line.
        cutoffs = [-self._noise.cutoff, self._noise.cutoff]
        return Measure("Signed outlier score", signed, cutoffs, is_even_to_cutoffs=False)

    def _residuals(self, block: Block) -> Floats:
        with np.errstate(over="ignore"):
            return fitted_targets(self.model.schema_, block)[:, 0] - self.model.predict(block)

    def shard_gaps(self) -> ShardGaps:
        label = "Shift of a typical prediction, in scales"
        return self._slope_gaps(label, self.fit.scale or self._unit, [""])

    def headline(self) -> str:
        return f"Fitted {listed(self.target_names)} on {listed(self.feature_names)}."

    def quality(self) -> str:
        return (
            f"The fit explains {self.fit.r_squared:.1%} of the inliers' variance, and their "
            f"residuals have a standard deviation (the scale) of {number(self.fit.scale)}."
        )

    def rule(self, outliers: Block) -> str:
        noise, miss = self._noise, "lies off the fit"
        if self.fit.scale:
            miss = f"misses the fit by more than {number(noise.cutoff)} times the noise's scale"
            miss += " at its fitted value" * (len(noise.scales) > 1)
            miss += " for its levels" * (noise.log_scale_ratios is not None)
        if self.fit.leverage is not None and self.fit.leverage.limits_any_row:
            miss += ", or has far-out features that its target does not bear out"
        above = percent(np.mean(self._residuals(outliers) > 0))
        return f"Each {miss}. They were set aside, and {above} lie above the fit."

    def compare(self, plain: Any, inliers: Block) -> tuple[bool, str]:
        theirs, scale = plain.predict(self._recoded(inliers, plain)), self.fit.scale
        gap = float(np.sqrt(np.nanmean(np.square(theirs - self.model.predict(inliers)))))
        in_scales = f" ({number(gap / scale)} residual scales)" if scale else ""
        return gap <= max(0.1 * scale, 1e-9 * self._unit), (
            f"{self._largest_change(plain)} Its predictions for the inliers differ from these by "
            f"about {number(gap)}{in_scales}."
        )

    def json_keys(self, summary: Summary) -> dict[str, Any]:
        return {
            "target": self.target_names[0],
            **keys_by_term(self.model.schema_, self.model.intercept_, summary.table),
            **self._shared_keys(summary),
            "scale": self.fit.scale,
            "r_squared": self.fit.r_squared,
            "cutoff": self._noise.cutoff,
            "trim": self.record.parameters["trim"],
            "trimmed": self._noise.tuning is not None,
        }
