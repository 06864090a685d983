"""`RobustGLM`, as it is saved and shown."""

from typing import Any

import numpy as np

from quorumfit.contracts import Block
from quorumfit.estimators.summary import Summary
from quorumfit.kinds.base import ShardGaps
from quorumfit.kinds.linear import keys_by_term
from quorumfit.kinds.regression import Regression
from quorumfit.kinds.words import listed, number


class Glm(Regression):
    name = "glm"
    estimator = "RobustGLM"
    plain_name = "The plain GLM"
    family = "tweedie"

    def shard_gaps(self) -> ShardGaps:
        return self._slope_gaps("Shift of a typical row's log mean", 1.0, [""])

    def headline(self) -> str:
        exposure = self.model.schema_.exposure
        rate = f" per unit of {listed([exposure.name or 'exposure'])}" if exposure else ""
        return (
            f"Fitted {listed(self.target_names)}{rate} on {listed(self.feature_names)}, in the "
            f"{self.model.family.capitalize()} family with a log link."
        )

    def quality(self) -> str:
        return (
            f"The fit explains {self.fit.r_squared:.1%} of the inliers' deviance, and their "
            f"dispersion is {number(self.model.dispersion_)}."
        )

    def compare(self, plain: Any, inliers: Block) -> tuple[bool, str]:
        ours, theirs = self.model.predict(inliers), plain.predict(self._recoded(inliers, plain))
        gap = float(np.nansum(np.abs(theirs - ours)) / np.nansum(ours))
        return gap < 0.02, (
            f"{self._largest_change(plain)} Its predictions for the inliers differ from these by "
            f"about {gap:,.0%}."
        )

    def json_keys(self, summary: Summary) -> dict[str, Any]:
        exposure = self.model.schema_.exposure
        return {
            "target": self.target_names[0],
            "family": self.model.family,
            "power": self._noise.power,
            "exposure": exposure and exposure.name,
            **keys_by_term(self.model.schema_, self.model.intercept_, summary.table),
            **self._shared_keys(summary),
            "dispersion": self.model.dispersion_,
            "deviance_explained": self.fit.r_squared,
            "cutoff": self._noise.cutoff,
        }
