"""Checks that a reply is one that an honest shard could have sent."""

from typing import Any

import numpy as np
from scipy.linalg.lapack import dpotrf

from quorumfit.contracts import BadReply, Floats, Layout, Tally


def require(holds: Any, otherwise: str) -> None:
    """Refuse the reply unless the condition holds."""
    if not holds:
        raise BadReply(otherwise)


def require_finite(array: Floats, shape: tuple[int, ...], name: str) -> None:
    """Refuse anything but a finite array of floats with this shape."""
    if array.shape != shape or array.dtype != np.float64:
        raise BadReply(f"its {name} has the wrong shape")
    if np.count_nonzero(np.isfinite(array)) < array.size:
        raise BadReply(f"its {name} is not finite")


def require_gram(gram: Floats, size: int, name: str = "Gram matrix") -> None:
    """Refuse anything but a symmetric, positive semidefinite matrix."""
    require_finite(gram, (size, size), name)
    require(not np.count_nonzero(gram != gram.T), f"its {name} is not symmetric")
    lifted = gram.copy()
    lifted.ravel()[:: size + 1] = (1 + 1e-8) * gram.diagonal() + 1e-150  # Allows for rounding.
    _, failed = dpotrf(lifted.T, clean=False, overwrite_a=True)
    require(not failed, f"its {name} is not positive semidefinite")


def require_weight(weight: float, n_counted: int, n_rows: int | None, layout: Layout) -> None:
    """Refuse more rows than the shard has, or more weight than they can carry."""
    require(0 <= n_counted <= (np.inf if n_rows is None else n_rows), "it counts too many rows")
    most = max(n_counted, 1) * layout.max_weight * (1 + 1e-9)
    require(0 <= weight <= most and weight < np.inf, "it claims too much weight")


def require_tally(tally: Tally, n_rows: int | None, with_mask: bool) -> None:
    """Refuse counts that do not add up to the shard's size."""
    counts = (tally.n_rows, tally.n_missing, tally.n_outliers)
    require(all(isinstance(n, int) and n >= 0 for n in counts), "its counts are not counts")
    total = tally.n_rows + tally.n_missing
    require(n_rows in (None, total), "its counts do not add up to the shard's size")
    require(tally.n_outliers <= tally.n_rows, "it counts more outliers than rows")
    if (sites := tally.by_site) is not None:
        adds_up = sites.min() >= 0 and tuple(sites.sum(axis=0).tolist()) == counts
        require(adds_up and sites.dtype.kind == "i", "its sites do not add up")
    if with_mask:
        mask = tally.mask
        assert mask is not None
        require(mask.dtype == np.uint8 and mask.shape == (-(-total // 8),), "its flags are damaged")
        require(np.bitwise_count(mask).sum() == tally.n_outliers, "its flags and counts disagree")
