"""Finds a minority of shards that pull one way, each too gently to be caught alone."""

import numpy as np
from scipy.special import expit

from quorumfit.contracts import Flags, Floats

FEWEST_SHARDS = 8
#: A bloc holds at least this share of the shards, and is likelier by this much than mere variety.
_LEAST_SHARE, _LEAST_EVIDENCE = 0.15, 1.0
_LEAST_GAP = 2.5  # between the camps, in standard errors of a typical shard
#: Choosing the direction that spreads the shards most also inflates the noise along it.
_NOISE = 1.2
_TRACY_WIDOM = 3.3  # its 99.9% point


def widest_direction(pulls: Floats) -> Floats | None:
    """Return the direction in which standard normal pulls spread more than chance allows."""
    n_shards, n_terms = pulls.shape
    if n_shards < FEWEST_SHARDS or n_terms == 0:
        return None
    spreads, directions = np.linalg.eigh(pulls.T @ pulls / n_shards)
    # The largest eigenvalue of pure noise follows the Tracy-Widom law (Johnstone, 2001).
    roots = np.sqrt([n_shards, n_terms])
    edge = roots.sum() ** 2 + _TRACY_WIDOM * roots.sum() * (1 / roots).sum() ** (1 / 3)
    return directions[:, -1] if n_shards * spreads[-1] > edge else None


def find_bloc(offsets: Floats, variances: Floats, votes: Floats) -> Flags:
    """Flag the lesser of two camps, if two camps explain the offsets better than one wide one.

    Within each camp only noise may part the shards, so sites that differ in all manner of ways
    are left alone.
    """
    precisions, nobody = 1 / (_NOISE * variances), np.zeros(len(offsets), dtype=bool)
    centred = offsets - np.average(offsets, weights=precisions)
    members = expit(3 * centred * np.sqrt(precisions))
    for _ in range(15):
        camps = np.array([1 - members, members]) + 1e-12
        means = camps @ (precisions * centred) / (camps @ precisions)
        logs = (
            np.log(camps.mean(axis=1))[:, None] - precisions * (centred - means[:, None]) ** 2 / 2
        )
        members = expit(logs[1] - logs[0])
    in_camps = np.logaddexp(*logs)
    widened = variances + max(float(np.mean(centred**2 - variances)), 0)
    in_one = -(centred**2 / widened + np.log(widened * precisions)) / 2
    is_tight = np.mean(precisions * (centred - np.where(members > 0.5, *means[::-1])) ** 2) < 1.5
    is_apart = np.ptp(means) > _LEAST_GAP * np.sqrt(np.median(variances))
    if not (is_tight and is_apart) or (in_camps - in_one).sum() < _LEAST_EVIDENCE:
        return nobody
    bloc = members > 0.5 if votes @ members < votes.sum() / 2 else members < 0.5
    return bloc if bloc.mean() >= _LEAST_SHARE and 2 * votes @ bloc < votes.sum() else nobody
