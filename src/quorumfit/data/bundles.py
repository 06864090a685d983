"""Many small sites, packed into a few shards.

A shard costs about a millisecond a round, however few its rows. So a model that can tell sites
apart within a shard is given *bundles*: shards that each hold a run of whole sites.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.contracts import Ints
from quorumfit.data.sampling import auto_shard_count, sample_positions

#: When a model wants bundles: never; for many sites of narrow rows; for many sites; or also for
#: sites too small to fit alone.
Bundling: TypeAlias = Literal["never", "narrow", "many", "small"]

#: Up to this many sites are shards of their own.
MANY_SITES = 128
#: A scatter of up to this many columns is summed as a whole matrix, whatever the number of rows.
_NARROW = 128
#: A bundle is held whole in memory, with a row of sums for each site.
_MOST_CELLS, _MOST_SITES = 4_000_000, 4_000
#: A sample takes so many rows of a site together, since rows are compared within their site.
_RUN = 32


def bundling(refines: bool, has_site_effects: bool = False, is_linear: bool = True) -> Bundling:
    """Say when a model wants bundles. The paper's algorithm needs each shard's own fit."""
    if not refines:
        return "never"
    return "narrow" if not is_linear else "small" if has_site_effects else "many"


@dataclass(frozen=True)
class Bundles:
    """Sites are numbered in the order of their labels."""

    keys: Sequence[Any] = field(compare=False, repr=False)  # each site as the input spells it
    n_rows: Ints = field(compare=False, repr=False)
    edges: tuple[int, ...] = field(compare=False)  # each bundle's first site, and then their count
    name: str = field(default_factory=lambda: uuid.uuid4().hex)  # the same in every process

    @classmethod
    def of(
        cls, keys: Sequence[Any], n_rows: Ints, n_terms: int, when: Bundling
    ) -> "Bundles | None":
        """Pack the sites, or return None if each is to be a shard."""
        is_small = when == "small" and np.median(n_rows) < 10 * (n_terms + 1)
        is_wanted = when != "never" and (when != "narrow" or n_terms <= _NARROW)
        if not is_wanted or len(keys) < 2 or not (len(keys) > MANY_SITES or is_small):
            return None
        total = int(n_rows.sum())
        needed = total * (n_terms + 6) // _MOST_CELLS, len(keys) // _MOST_SITES
        size = total / max(auto_shard_count(total, n_terms), *needed)
        turns, is_large = (n_rows.cumsum() - n_rows) // size, n_rows > size
        is_first = (np.diff(turns) > 0) | is_large[1:] | is_large[:-1]
        return cls(keys, n_rows, (0, *(1 + np.flatnonzero(is_first)).tolist(), len(keys)))

    def named(self, labels: Sequence[Any]) -> list[str]:
        """Return what messages call the bundles, given the sites' labels."""
        return [f"{labels[start]} to {labels[stop - 1]}" for start, stop in pairwise(self.edges)]

    def sites_of(self, keys: Sequence[Any]) -> NDArray[np.int32]:
        return self._index.get_indexer(pd.Index(keys, object, tupleize_cols=False)).astype(np.int32)

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.keys, object, tupleize_cols=False)


def order_by_site(sites: Ints) -> NDArray[np.intp]:
    """Return the stable order of codes that are not negative."""
    # NumPy sorts integers of up to 16 bits in linear time.
    order = np.argsort(sites.astype(np.uint16), kind="stable")
    if sites.max(initial=0) >> 16:
        order = order[np.argsort((sites[order] >> 16).astype(np.uint16), kind="stable")]
    return order


def sample_by_site(sites: Ints, size: int, seed: int) -> NDArray[np.intp]:
    """Pick about `size` of some rows that are ordered by site: several a site, or none."""
    starts = np.append(0, 1 + np.flatnonzero(sites[1:] != sites[:-1]))
    counts = np.diff(starts, append=len(sites))
    run = counts @ np.minimum(counts, _RUN) / len(sites)
    hits = np.searchsorted(starts, sample_positions(len(sites), int(size / run) + 1, seed), "right")
    taken = np.minimum(np.bincount(hits - 1, minlength=len(starts)) * _RUN, counts)
    of = np.repeat(np.arange(len(starts)), taken)
    ranks = np.arange(len(of)) - (taken.cumsum() - taken)[of]
    return starts[of] + (2 * ranks + 1) * counts[of] // (2 * taken[of])
