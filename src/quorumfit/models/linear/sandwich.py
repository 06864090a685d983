"""Sandwich covariances from pooled sums, which hold whatever the variances of the rows."""

import numpy as np

from quorumfit.contracts import Flags, Floats


def row_covariance(
    inverse: Floats, gram: Floats, meat: Floats, rare: Flags, trust: Floats
) -> Floats:
    """Return bread⁻¹ · meat · bread⁻¹, given the inverse of the bread.

    A term's own rows are fitted too closely by one row's worth, which for a level of a few rows
    is most of its variance. So each `rare` term gets one typical row added to the meat, with the
    mean `trust` of that term's rows.
    """
    rare = rare & (gram.diagonal() > 0)
    typical_rows = gram[rare] * (trust[rare] / gram.diagonal()[rare])[:, None]
    row_variance = meat[0, 0] / max(gram[0, 0], 1e-300)
    return inverse @ (meat + row_variance * typical_rows.T @ typical_rows) @ inverse


def cluster_covariance(inverse: Floats, gradients: Floats) -> Floats:
    """Return the covariance if only whole shards are independent; NaN for a lone shard."""
    n_shards = len(gradients)
    if n_shards < 2:
        return np.full_like(inverse, np.nan)
    steps = (gradients - gradients.mean(axis=0)) @ inverse
    return steps.T @ steps * (n_shards / (n_shards - 1))
