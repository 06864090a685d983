"""Counts a shard's missing and flagged rows, chunk by chunk."""

from collections.abc import Mapping, Sequence

import numpy as np

from quorumfit.contracts import Flags, Ints, Tally
from quorumfit.models.frame import Chunk
from quorumfit.models.runs import Runs

#: Why each site of a rejected bundle is rejected.
SUMMED_TOGETHER = "it is summed together with other sites, and those sums disagree with the rest"


class Tallier:
    """Builds a shard's `Tally`."""

    def __init__(self, with_mask: bool) -> None:
        self._n_seen = self._n_missing = self._n_outliers = 0
        self._flags: list[Flags] | None = [np.empty(0, dtype=bool)] if with_mask else None
        self._by_site: list[Ints] = []

    def add(self, chunk: Chunk, flags: Flags) -> None:
        """Count a chunk. An incomplete row is never an outlier, whatever `flags` says."""
        missing = np.isnan(chunk.leverage)
        flags = flags & ~missing
        self._n_seen += len(flags)
        self._n_missing += int(np.count_nonzero(missing))
        self._n_outliers += int(np.count_nonzero(flags))
        if self._flags is not None:
            self._flags.append(flags)
        if chunk.sites is not None:
            self._by_site.append(Runs(chunk).sum([~missing, missing, flags]).T)

    def tally(self) -> Tally:
        mask = None if self._flags is None else np.packbits(np.concatenate(self._flags))
        counts = self._n_seen - self._n_missing, self._n_missing, self._n_outliers
        return Tally(*counts, mask, np.concatenate(self._by_site) if self._by_site else None)


def site_counts(edges: Sequence[int], tallies: Mapping[int, Tally]) -> Ints:
    """Gather the counts of bundles' sites, which are zeros where they are unheard."""
    counts = np.zeros((edges[-1], 3), np.intp)
    for shard, tally in tallies.items():
        own = counts[edges[shard] : edges[shard + 1]]
        if len(own) == 1:
            own[0] = tally.n_rows, tally.n_missing, tally.n_outliers
        elif tally.by_site is not None and tally.by_site.shape == own.shape:
            own[:] = tally.by_site
    return counts
