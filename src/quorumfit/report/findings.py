"""What a fit found, in plain words."""

import re
from typing import Any, NamedTuple

import numpy as np

from quorumfit.estimators.summary import set_aside_with_shards
from quorumfit.kinds import Kind
from quorumfit.kinds.words import counted, listed, named, percent, shortened
from quorumfit.plots.digest import Digest

_MAX_NOTE = 1_000
_SAID_ELSEWHERE = re.compile(r"\d+ of \d+ shards |Left out [\d,]+ of [\d,]+ rows for a missing")


class Finding(NamedTuple):
    """A headline, and the sentences that back it."""

    headline: str
    detail: str = ""
    is_warning: bool = False


def findings(kind: Kind, rows: Digest, plain: Any) -> list[Finding]:
    """Say what was fitted, what was left out and why, and what the plain fit would have said.

    `plain` is that fit, the error that stopped it, or None for a model that has none.
    """
    model = kind.model
    notes = [note for note in model.notes_ if not _SAID_ELSEWHERE.match(note)]
    return [
        _fitted(kind),
        _outliers(kind, rows),
        *_set_aside(model),
        *_incomplete(model, rows),
        *_shards(kind),
        *([] if plain is None else [_plain(kind, rows, plain)]),
        *(Finding("Note.", shortened(note, _MAX_NOTE), True) for note in notes),
    ]


def _fitted(kind: Kind) -> Finding:
    counts, n_shards = kind.record.counts, len(kind.record.shards)
    data = counted(counts.n_rows, "complete row" if counts.n_missing else "row")
    data += f" in {n_shards:,} shards" * (n_shards > 1)
    return Finding(kind.headline(), f"The data has {data}. {kind.quality()}".strip())


def _outliers(kind: Kind, rows: Digest) -> Finding:
    count, total = rows.n_outliers, rows.n_rows
    if not count:
        return Finding("No row is an outlier.")
    verb = "is an outlier" if count == 1 else "are outliers"
    headline = f"{count:,} of {total:,} rows ({percent(count / total)}) {verb}."
    detail = f"{kind.rule(rows.outliers.block)} {_blamed(kind, rows)}"
    return Finding(headline, detail.strip(), True)


def _set_aside(model: Any) -> list[Finding]:
    if not (count := set_aside_with_shards(model.shards_)):
        return []
    verb = "was set aside with its" if count == 1 else "were set aside with their"
    headline = f"{counted(count, 'unflagged row')} ({percent(count / model.n_rows_)}) {verb} shard."
    detail = "Such a row is no outlier by itself, but its shard was rejected, so it does not count."
    return [Finding(headline, detail, True)]


def _blamed(kind: Kind, rows: Digest) -> str:
    """Say in which columns the outliers have their bad cells."""
    counts = rows.bad_cells.sum(axis=0)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if len(order) == 1:
        return f"The cell to blame is in {named(kind.cell_names[order[0]])}."
    shares = [
        f"{named(kind.cell_names[at])} ({percent(counts[at] / counts.sum())})" for at in order
    ]
    return f"The cells to blame are in {listed(shares, 100)}."


def _incomplete(model: Any, rows: Digest) -> list[Finding]:
    if not model.n_missing_:
        return []
    gaps = [f"{named(name)} ({count:,})" for name, count in rows.gaps.most_common()]
    verb = "was" if model.n_missing_ == 1 else "were"
    headline = (
        f"{counted(model.n_missing_, 'row')} {verb} left out for a missing or infinite value."
    )
    return [Finding(headline, f"The gaps are in {listed(gaps, 100)}." if gaps else "", True)]


def _shards(kind: Kind) -> list[Finding]:
    shards, found = kind.model.shards_, []
    for status, verbs in (
        ("rejected", ("was rejected", "were rejected")),
        ("failed", ("failed", "failed")),
        ("late", ("was late", "were late")),
    ):
        reasons = shards.reason[shards.status == status]
        if len(reasons):
            verb = verbs[len(reasons) > 1]
            headline = (
                f"{len(reasons):,} of {len(shards):,} shards {verb}: {listed(reasons.index)}."
            )
            why = [
                f"{named(label) if len(reasons) > 1 else 'The reason'}: "
                f"{shortened(reason, 300).rstrip('.')}."
                for label, reason in reasons.head(3).items()
            ]
            found.append(Finding(headline, " ".join(why), True))
    return found or [Finding("No shard is suspect.")] * (len(shards) > 1 and kind.sets_rows_aside)


def _plain(kind: Kind, rows: Digest, plain: Any) -> Finding:
    name = kind.plain_name
    if isinstance(plain, Exception):
        return Finding(f"{name} cannot fit this data.", shortened(plain, _MAX_NOTE), True)
    with np.errstate(all="ignore"):
        is_near, words = kind.compare(plain, rows.usual)
    verdict = "nearly the same answer" if is_near else "a different answer"
    return Finding(f"{name}, which trusts every row, gives {verdict}.", words, not is_near)
