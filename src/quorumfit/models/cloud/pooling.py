"""Pools and judges finished fits, each in a frame of its own, as a stream needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from quorumfit.contracts import Flags, Floats
from quorumfit.models.cloud.dissent import Testimony
from quorumfit.models.cloud.fit import CloudFit
from quorumfit.models.cloud.gate import FLAG, Calibration
from quorumfit.models.cloud.metric import SUSPECT, ranking
from quorumfit.models.cloud.shapes import Cloud, pool
from quorumfit.models.cloud.space import Space
from quorumfit.numerics.axes import axes_of_rows, completed
from quorumfit.numerics.quantiles import weighted_median

#: A fit is never restated as farther or wider than this, so that its squares stay finite.
_FARTHEST = 1e40


class CloudPooling:
    """The `Pooling` of PCA and covariance fits."""

    def pool(self, fits: Sequence[CloudFit]) -> CloudFit:
        weights = np.array([fit.weight for fit in fits])
        counts = np.array([fit.calibration.n_rows for fit in fits])
        space, clouds = _in_one_frame(fits, weights)
        # The spread between the centres brings back what each fit's correction had added.
        clouds = [cloud.times(max(n - 1, 0) / n) for cloud, n in zip(clouds, counts, strict=True)]
        n_rows = float(counts.sum())
        cloud = pool(clouds, weights, space.seed).times(n_rows / max(n_rows - 1, 1))
        shares = weights / weights.sum()
        calibration = Calibration(
            n_rows,
            dispersions=shares @ np.array([fit.calibration.dispersions for fit in fits]),
            slack=float(shares @ [fit.calibration.slack for fit in fits]),
        )
        space = space.without_lone_values(cloud, n_rows)
        gate = calibration.gate(space.metric(cloud), space.max_outliers)
        return CloudFit.of(space, cloud, calibration, gate, float(weights.sum()), {})

    def judge(self, fits: Sequence[CloudFit], n_rows: Floats) -> tuple[Flags, Floats]:
        counts = np.array([fit.calibration.n_rows for fit in fits])
        space, clouds = _in_one_frame(fits, n_rows)
        core = _tightest_half(clouds, n_rows)
        metric = space.metric(pool([clouds[j] for j in core], counts[core], space.seed))
        testimony = Testimony(
            metric,
            np.array([cloud.center for cloud in clouds]),
            np.array([cloud.product(metric.axes).T for cloud in clouds]),
            np.array([cloud.spreads for cloud in clouds]),
            np.minimum(counts, n_rows),
            np.ones(len(fits)),
            n_rows,
        )
        means, shapes, sizes = testimony.features()
        # A fit whose typical row would be an outlier has no voice at all.
        limits = Calibration(counts[core].sum()).gate(metric, space.max_outliers).limits
        scores = np.square(means[:, : space.n_components]).sum(axis=1)
        offsets = testimony.means - metric.center
        off = np.square(offsets - offsets @ metric.axes @ metric.axes.T).sum(axis=1)
        kept = (np.array([scores, off]) <= limits[FLAG, :SUSPECT, None]).all(axis=0)
        kept &= sizes <= limits[FLAG, 0]
        kept[core] = True
        if space.max_outliers > 0:
            kept[kept] = testimony.only(kept).verdicts()[1]
        return kept, np.hstack([means, shapes])


def _tightest_half(clouds: Sequence[Cloud], weights: Floats) -> list[int]:
    """Return the fewest clouds around one of them that hold half of the weight."""
    outlines = np.array([cloud.outline for cloud in clouds])
    squares = np.square(outlines[:, None] - outlines).sum(axis=2)
    order = ranking(squares[ranking(weighted_median(squares, weights))[0]])
    return order[: np.searchsorted(np.cumsum(weights[order]), weights.sum() / 2) + 1].tolist()


def _in_one_frame(fits: Sequence[CloudFit], weights: Floats) -> tuple[Space, list[Cloud]]:
    """Restate the fits around their median centre, in their median scales."""
    spaces = [fit.space for fit in fits]

    def typical(values: ArrayLike) -> Floats:
        return weighted_median(np.array(values, dtype=np.float64), weights)

    scales = np.array([space.frame.scale for space in spaces])
    locations = np.array([fit.location for fit in fits])
    # Between two scales that are far apart, the arithmetic middle is in effect the larger one.
    center, scale = typical(locations), np.exp(typical(np.log(scales)))
    with np.errstate(over="ignore"):
        ratios = np.minimum(scales / scale, _FARTHEST)
        centers = ((locations - center) / scale).clip(-_FARTHEST, _FARTHEST)
    tied = typical([space.frame.tied for space in spaces]) >= 0.5
    steps = np.array([space.steps for space in spaces]) * ratios**2
    space = replace(
        spaces[0],
        frame=replace(spaces[0].frame, center=center, scale=scale, tied=tied),
        steps=np.minimum(steps.max(axis=0), 1) * (tied | (typical(steps) > 0)),
        rounding=typical(np.array([space.rounding for space in spaces]) * ratios**2),
    )
    triples = zip(fits, centers, ratios, strict=True)
    return space, [_restated(fit.cloud, center, ratio, space) for fit, center, ratio in triples]


def _restated(cloud: Cloud, center: Floats, ratios: Floats, space: Space) -> Cloud:
    """Move a cloud, and multiply each column by its ratio."""
    ratios = np.minimum(ratios, _FARTHEST / np.sqrt(cloud.spreads.max() + 1))
    # Algorithm 1 leaves no axes beyond the components.
    n_missing = space.n_axes - len(cloud.variances)
    axes = completed(cloud.axes, space.n_axes, space.seed)
    variances = np.append(cloud.variances, np.full(n_missing, cloud.noise))
    if ratios.min() == ratios.max():
        return Cloud(center, axes, variances, cloud.spreads).times(ratios[0] ** 2)
    root = cloud.root * ratios
    variances, axes = axes_of_rows(root, space.n_axes, space.seed)
    noise = cloud.noise * np.mean(ratios**2)
    return Cloud(center, axes, variances + noise, cloud.spreads * ratios**2)
