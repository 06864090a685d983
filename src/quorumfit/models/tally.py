"""Counts a shard's missing and flagged rows, chunk by chunk."""

import numpy as np

from quorumfit.contracts import Flags, Tally
from quorumfit.models.frame import Chunk


class Tallier:
    """Builds a shard's `Tally`."""

    def __init__(self, with_mask: bool) -> None:
        self._n_seen = self._n_missing = self._n_outliers = 0
        self._flags: list[Flags] | None = [np.empty(0, dtype=bool)] if with_mask else None

    def add(self, chunk: Chunk, flags: Flags) -> None:
        """Count a chunk. An incomplete row is never an outlier, whatever `flags` says."""
        missing = np.isnan(chunk.leverage)
        flags = flags & ~missing
        self._n_seen += len(flags)
        self._n_missing += int(np.count_nonzero(missing))
        self._n_outliers += int(np.count_nonzero(flags))
        if self._flags is not None:
            self._flags.append(flags)

    def tally(self) -> Tally:
        mask = None if self._flags is None else np.packbits(np.concatenate(self._flags))
        return Tally(self._n_seen - self._n_missing, self._n_missing, self._n_outliers, mask)
