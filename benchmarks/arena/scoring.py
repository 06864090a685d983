"""Scores fits against the oracle: least squares on the table before it was spoiled."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from benchmarks.arena.methods import METHODS, least_squares
from benchmarks.arena.tables import SPOILINGS, Table, versions

#: A fit is right when its regret is no more than this.
MOST_REGRET = 0.2
#: Real tables hold real typos, so each fit is judged on the share of rows that it predicts best.
_JUDGED = 0.99
#: The oracle is taken to explain at least this share, or a table without signal would fail all.
_LEAST_EXPLAINED = 0.05
ALL = "all"


def regret(table: Table, predicted: np.ndarray) -> float:
    """Return the extra squared error, over the lesser of what the oracle leaves and explains."""
    ours, oracle, constant = (
        _loss(table.y - guess) for guess in (predicted, least_squares(table, table), table.y.mean())
    )
    explained = max(constant - oracle, _LEAST_EXPLAINED * constant)
    return float((ours - oracle) / min(oracle, explained))


def _loss(residuals: np.ndarray) -> np.floating:
    squares = np.where(np.isnan(residuals), np.inf, residuals**2)
    return np.sort(squares)[: round(_JUDGED * len(squares))].mean()


def compete(tables: Iterable[Table], methods: Sequence[str], seed: int) -> pd.DataFrame:
    """Return one row a fit. One that fails has an infinite regret."""
    rows = []
    for table in tables:
        spoiled = versions(table, seed)
        for method in methods:
            predictions = METHODS[method](list(spoiled.values()), table)
            for kind, predicted in zip(spoiled, predictions, strict=True):
                failed = isinstance(predicted, str)
                outcome = (np.inf, predicted) if failed else (regret(table, predicted), "")
                rows.append((table.name, kind, method, *outcome))
    fits = pd.DataFrame(rows, columns=["table", "kind", "method", "regret", "failure"])
    return fits.assign(is_right=fits.regret <= MOST_REGRET)


def count_right(fits: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """Return the right fits by kind and method, and the fits that each method made of each kind."""
    groups = pd.concat([fits, fits.assign(kind=ALL)]).groupby(["kind", "method"]).is_right
    kinds = [kind for kind in SPOILINGS if (fits.kind == kind).any()] + [ALL]
    right = groups.sum().unstack().loc[kinds, fits.method.unique()]
    return right, groups.size().unstack().loc[kinds].iloc[:, 0]
