"""What a fit found, in plain words."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from quorumfit.plots.digest import Digest
from quorumfit.plots.figures import shortened
from quorumfit.plots.rows import kind_of
from quorumfit.report.plain import NAMES, compare, number

#: A cell is extreme when it lies outside the inliers' range by this many of their deviations.
_EXTREME = 1.0
_MAX_NAMED, _MAX_NOTE = 5, 1_000
_SAID_ELSEWHERE = re.compile(r"\d+ of \d+ shards |Left out [\d,]+ of [\d,]+ rows for a missing")


class Finding(NamedTuple):
    """A headline, and the sentences that back it."""

    headline: str
    detail: str = ""
    is_warning: bool = False


def findings(model: Any, rows: Digest, plain: Any) -> list[Finding]:
    """Say what was fitted, what was left out and why, and what the plain fit would have said.

    `plain` is that fit, or the error that stopped it.
    """
    notes = [note for note in model.notes_ if not _SAID_ELSEWHERE.match(note)]
    return [
        _fitted(model),
        _outliers(model, rows),
        *_incomplete(model, rows),
        *_shards(model),
        _plain(model, rows, plain),
        *(Finding("Note.", shortened(note, _MAX_NOTE), True) for note in notes),
    ]


def _fitted(model: Any) -> Finding:
    schema, kind = model.schema_, kind_of(model)
    features, targets = (_list([c.name for c in cs]) for cs in (schema.features, schema.targets))
    n_shards = len(model.shards_)
    data = _count(model.n_rows_, "complete row" if model.n_missing_ else "row")
    data += f" in {n_shards:,} shards" * (n_shards > 1)
    if kind == "regression":
        spread = (
            f"The fit explains {model.r_squared_:.1%} of the inliers' variance, and their "
            f"residuals have a standard deviation (the scale) of {number(model.scale_)}."
        )
        return Finding(f"Fitted {targets} on {features}.", f"The data has {data}. {spread}")
    if kind == "logistic":
        return Finding(f"Classified {targets} by {features}.", f"The data has {data}.")
    if kind == "pca":
        return Finding(
            f"Found {_count(model.n_components_, 'principal component')} of {features}.",
            f"The data has {data}. The share of the inliers' variance that is explained is "
            f"{model.explained_variance_ratio_.sum():.1%}.",
        )
    return Finding(f"Estimated the centre and covariance of {features}.", f"The data has {data}.")


def _outliers(model: Any, rows: Digest) -> Finding:
    count, total = rows.n_outliers, rows.n_inliers + rows.n_outliers
    if not count:
        return Finding("No row is an outlier.")
    verb = "is an outlier" if count == 1 else "are outliers"
    headline = f"{count:,} of {total:,} rows ({_percent(count / total)}) {verb}."
    return Finding(headline, f"{_rule(model, rows)} {_extremes(model, rows)}".strip(), True)


def _rule(model: Any, rows: Digest) -> str:
    kind = kind_of(model)
    if kind == "logistic":
        return "By the fit, each has a label that is more likely wrong than right."
    if kind == "pca":
        return "Each lies too far along the components or too far off them, and was set aside."
    if kind == "covariance":
        return f"Each lies past a robust distance of {number(model.cutoff_)}, and was set aside."
    block = rows.outliers.block
    above = np.mean(block.targets[:, 0] > model.predict(block))
    reach = f"more than {number(model.cutoff_ * model.scale_)} from" if model.scale_ else "off"
    return f"Each lies {reach} the fit, and was set aside; {_percent(above)} lie above it."


def _extremes(model: Any, rows: Digest) -> str:
    """Say in which columns the outliers have values that inliers do not."""
    if len(rows.inliers) < 2:
        return ""
    columns = list(model.schema_.numbers)
    usual, odd = rows.inliers.block.numbers, rows.outliers.block.numbers
    if kind_of(model) == "regression":
        columns += model.schema_.targets
        usual, odd = (
            np.hstack([s.block.numbers, s.block.targets]) for s in (rows.inliers, rows.outliers)
        )
    if not columns:
        return ""
    with np.errstate(all="ignore"):
        low, high = np.quantile(usual, [0.001, 0.999], axis=0)
        excess = np.nan_to_num(
            np.maximum(low - odd, odd - high) / usual.clip(low, high).std(axis=0)
        )
    blamed = Counter(excess.argmax(axis=1)[excess.max(axis=1) > _EXTREME].tolist())
    shares = [
        f"{_name(columns[at].name)} ({count / len(odd):.0%})"
        for at, count in blamed.most_common(3)
        if count >= 0.01 * len(odd)
    ]
    if not shares:
        return "Hardly any has a value that is extreme by itself."
    share = f"{blamed.total() / len(odd):.0%}"
    if len(odd) < rows.n_outliers:
        share = "all or nearly all" if share == "100%" else f"about {share}"
    where = f"most often in {_list(shares, 100)}"
    if len(blamed) == 1:
        where = f"in {_name(columns[next(iter(blamed))].name)}"
    return f"In {share} of them a value lies far outside the inliers' range, {where}."


def _incomplete(model: Any, rows: Digest) -> list[Finding]:
    if not model.n_missing_:
        return []
    gaps = [f"{_name(name)} ({count:,})" for name, count in rows.gaps.most_common()]
    verb = "was" if model.n_missing_ == 1 else "were"
    headline = f"{_count(model.n_missing_, 'row')} {verb} left out for a missing or infinite value."
    return [Finding(headline, f"The gaps are in {_list(gaps, 100)}." if gaps else "", True)]


def _shards(model: Any) -> list[Finding]:
    shards, found = model.shards_, []
    for status, verbs in (
        ("rejected", ("was rejected", "were rejected")),
        ("failed", ("failed", "failed")),
        ("late", ("was late", "were late")),
    ):
        reasons = shards.reason[shards.status == status]
        if len(reasons):
            verb = verbs[len(reasons) > 1]
            headline = f"{len(reasons):,} of {len(shards):,} shards {verb}: {_list(reasons.index)}."
            why = [
                f"{_name(label) if len(reasons) > 1 else 'The reason'}: "
                f"{shortened(reason, 300).rstrip('.')}."
                for label, reason in reasons.head(3).items()
            ]
            found.append(Finding(headline, " ".join(why), True))
    return found or [Finding("No shard is suspect.")] * (len(shards) > 1)


def _plain(model: Any, rows: Digest, plain: Any) -> Finding:
    name = NAMES[kind_of(model)]
    if isinstance(plain, Exception):
        return Finding(f"{name} cannot fit this data.", shortened(plain, _MAX_NOTE), True)
    is_near, words = compare(model, plain, (rows.inliers or rows.outliers).block)
    verdict = "nearly the same answer" if is_near else "a different answer"
    return Finding(f"{name}, which trusts every row, gives {verdict}.", words, not is_near)


def _name(name: Any) -> str:
    return shortened(name, 60)


def _list(names: Sequence[Any], limit: int = 60) -> str:
    n_named = len(names) if len(names) <= _MAX_NAMED + 1 else _MAX_NAMED  # Never "1 more".
    texts = [shortened(name, limit) for name in names[:n_named]]
    if len(names) > n_named:
        texts.append(f"{len(names) - n_named:,} more")
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _percent(share: Any) -> str:
    if 0 < min(share, 1 - share) < 0.001:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}".replace(".0%", "%")
