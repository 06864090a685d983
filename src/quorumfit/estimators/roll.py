"""The table of shards, and what a user must be told about it."""

from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from quorumfit.contracts import Outcome
from quorumfit.rounds.quorum import Fault, Quorum


class Entry(NamedTuple):
    """One row of `shards_`."""

    rows: int
    missing: int
    outliers: int
    outlier_share: float
    status: str
    reason: str


COLUMNS = list(Entry._fields)


def roll_call(quorum: Quorum, outcome: Outcome[Any]) -> list[Entry]:
    """Say what became of each shard, or of each site if they were bundled."""
    roll = [_entry(shard, quorum, outcome) for shard in range(len(quorum.labels))]
    if (sites := outcome.sites) is None:
        return roll
    entries = []
    for shard, (start, stop) in enumerate(pairwise(sites.edges)):
        counts, recovery = sites.counts[start:stop], _recovery(quorum.faults.get(shard))
        if shard not in outcome.tallies:
            entries += [roll[shard]._replace(rows=n) for n in counts[:, 0].tolist()]
            continue
        shares = counts[:, 2] / np.where(counts[:, 0] > 0, counts[:, 0], np.nan)
        entries += map(Entry, *counts.T.tolist(), shares.tolist(), repeat("ok"), repeat(recovery))
    for site, reason in sites.rejected.items():
        if entries[site].status == "ok":
            entries[site] = entries[site]._replace(status="rejected", reason=reason)
    return entries + roll[len(sites.edges) - 1 :]


def _recovery(fault: Fault | None) -> str:
    return f"recovered after: {fault.reason}" if fault else ""


def _entry(shard: int, quorum: Quorum, outcome: Outcome[Any]) -> Entry:
    tally, fault = outcome.tallies.get(shard), quorum.faults.get(shard)
    if tally is None:
        assert fault is not None
        return Entry(quorum.n_rows.get(shard, 0), 0, 0, float("nan"), fault.status, fault.reason)
    share = tally.n_outliers / tally.n_rows if tally.n_rows else float("nan")
    status, reason = "ok", _recovery(fault)
    if shard in outcome.rejected:
        status, reason = "rejected", outcome.rejected[shard]
    return Entry(tally.n_rows, tally.n_missing, tally.n_outliers, share, status, reason)


def roll_notes(labels: list[Any], roll: list[Entry]) -> list[str]:
    """Put the rows and shards that were left out into words."""
    notes = []
    n_missing = sum(entry.missing for entry in roll)
    if n_missing:
        n_rows = n_missing + sum(entry.rows for entry in roll)
        notes.append(f"Left out {n_missing:,} of {n_rows:,} rows for a missing or infinite value.")
    for status in ("rejected", "failed", "late"):
        named = [
            f"{a} ({b.reason})" for a, b in zip(labels, roll, strict=True) if b.status == status
        ]
        if named:
            verb = status if status == "failed" else f"{'were' if named[1:] else 'was'} {status}"
            more = f" and {len(named) - 3} more" if len(named) > 3 else ""
            notes.append(
                f"{len(named)} of {len(roll)} shards {verb}: {', '.join(named[:3])}{more}."
            )
    return notes
