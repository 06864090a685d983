"""Which rows go to which shard, and which rows stand for a shard."""

import math

import numpy as np
from numpy.typing import NDArray

_MAX_AUTO_SHARDS, _CELLS_A_SHARD = 64, 1_000_000
_LONGEST_RUN = 512
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def auto_shard_count(n_rows: int, n_terms: int) -> int:
    """Choose k from the table's shape alone, so that the answer is the same on any machine."""
    root = math.sqrt(n_rows / max(1_000, 20 * n_terms))
    # Each shard has a fixed cost, about that of a pass over 100,000 cells.
    count = min(root / 2, n_rows * (n_terms + 6) / _CELLS_A_SHARD, _MAX_AUTO_SHARDS)
    # Multiples of four keep two or four cores equally busy.
    return 4 * max(round(count / 4), 1) if root >= 3 else 1


def deal(n_rows: int, n_shards: int, seed: int) -> list[NDArray[np.intp]]:
    """Deal the rows out evenly at random, so that sorted data gives shards that are alike.

    Rows go in short runs, which keeps a pass over a shard nearly as fast as one over a slice.
    """
    if n_shards == 1:
        return [np.arange(n_rows)]
    run = min(max(n_rows // (64 * n_shards), 1), _LONGEST_RUN)
    n_turns = -(-n_rows // (run * n_shards))
    turns = np.arange(n_turns * n_shards).reshape(n_turns, n_shards)
    starts = run * np.random.default_rng(seed).permuted(turns, axis=1).T
    hands = (starts[:, :, None] + np.arange(run)).reshape(n_shards, -1)
    return [hand[: np.searchsorted(hand, n_rows)] for hand in hands]


def sample_positions(n_rows: int, size: int, seed: int) -> NDArray[np.intp]:
    """Pick one row from each of `size` equal stretches, at offsets with no period."""
    if size >= n_rows:
        return np.arange(n_rows)
    edges = np.arange(size + 1) * n_rows // size
    steps = np.arange(size) + seed % 1_009
    offsets = (steps * steps * _GOLDEN_RATIO) % 1
    return edges[:-1] + (offsets * np.diff(edges)).astype(np.intp)
