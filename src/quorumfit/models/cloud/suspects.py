"""Keeps out of a PCA the outliers that the shards found, but that its two distances cannot see.

The orthogonal distance adds up all directions off the components. A tight cluster can be nearer
to the components than many a clean row is, yet far enough along one direction to bend them. So
the gate gets a third distance, along the directions in which such rows lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special.cython_special import chdtri

from quorumfit.contracts import Flags, Floats
from quorumfit.models.cloud.gate import LEAST_TAIL, RIM, Calibration, Gate
from quorumfit.models.cloud.metric import SUSPECT, Metric
from quorumfit.models.cloud.shapes import Cloud
from quorumfit.models.cloud.space import Space
from quorumfit.models.frame import Chunk
from quorumfit.numerics.axes import axes_of_rows

#: A row that is this near to a shard's own cutoffs may pass those of the pooled fit.
_NEAR = 1.1
#: A local fit also leaves out a few clean rows, but seldom this share.
_LEAST_SHARE = 0.025
#: A direction is watched if the hidden rows would add this many times the kept rows' variance.
_LEAST_EXCESS = 1.0


def hidden_axes(sample: Chunk, kept: Flags, cloud: Cloud, space: Space) -> Floats | None:
    """Return a root of what the rows that were not kept, yet would pass, add to the covariance."""
    gate = Calibration(len(kept)).gate(space.metric(cloud), space.max_outliers)
    hidden = ~kept & (gate.scores(sample) <= _NEAR)
    if np.count_nonzero(hidden) <= max(_LEAST_SHARE * len(kept), 1):
        return None
    variances, axes = axes_of_rows(sample.z[hidden, 1:] - cloud.center, space.n_axes, space.seed)
    return axes * np.sqrt(variances / len(kept))


def common_axes(
    roots: Sequence[Floats | None], weights: Floats, most: float, seed: int
) -> Floats | None:
    """Average the shards' `hidden_axes`. None of them may add more variance than `most`."""
    rows = [
        root.T * np.sqrt(share * min(most / (np.vdot(root, root) + 1e-100), 1))
        for root, share in zip(roots, weights / weights.sum(), strict=True)
        if root is not None
    ]
    if not rows:
        return None
    variances, axes = axes_of_rows(np.vstack(rows), len(rows[0]), seed)
    return axes * np.sqrt(variances)


@dataclass(frozen=True)
class Leads:
    """What the proposals found beyond the components, in `n_rows` rows."""

    cloud: Cloud  # of the kept rows, with its spare axes
    suspects: Floats | None = None  # as from `hidden_axes`
    n_rows: int = 1

    def watch(self, gate: Gate, metric: Metric, cloud: Cloud, slack: float) -> Gate:
        """Add the third distance, in the deviations of `cloud`, if any direction needs it."""
        if self.suspects is None:
            return gate
        # Among few rows, chance alone adds this much to some direction.
        least = metric.noise * ((1 + (len(cloud.center) / self.n_rows) ** 0.5) ** 2 - 1)
        factors = (np.maximum(cloud.variances, least) + metric.leeway) ** -0.5

        def whiten(columns: Floats) -> Floats:
            """Take every direction off the cloud's axes for as wide as the last of them."""
            along = (cloud.axes * (factors - factors[-1])) @ (cloud.axes.T @ columns)
            return along + factors[-1] * columns

        white = whiten(self.suspects - metric.axes @ (metric.axes.T @ self.suspects))
        if np.vdot(white, white) <= _LEAST_EXCESS:
            return gate
        directions, lengths, _ = np.linalg.svd(white, full_matrices=False)
        count = np.count_nonzero(lengths**2 > _LEAST_EXCESS)
        if count == 0:
            return gate
        limits = gate.limits.copy()
        limits[:, SUSPECT] = slack * chdtri(float(count), LEAST_TAIL / 10)
        limits[RIM, SUSPECT] *= 2
        return Gate(metric.ruler(whiten(directions[:, :count])), limits)
