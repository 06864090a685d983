"""A fit as a table that reads well in a terminal and in a notebook."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from quorumfit.contracts import Floats

_MAX_COLUMNS = 21  # The location and 20 columns of a covariance.


@dataclass(frozen=True, repr=False)
class Summary:
    """What was fitted, a DataFrame of the estimates (`table`), and what the user should know."""

    title: str
    facts: Mapping[str, str]
    table: pd.DataFrame
    notes: Sequence[str]
    tests: pd.DataFrame | None = None  # of each term that has several coefficients

    def formatted(self) -> pd.DataFrame:
        """Return the table with its numbers as text."""
        text = self.table.map(format_number)
        if "p_value" in text:
            text["p_value"] = text["p_value"].mask(self.table["p_value"] < 1e-16, "<1e-16")
        if "estimable" in text:
            lost = ~self.table["estimable"]
            text.loc[lost] = ""
            text.loc[lost, "estimate"] = "not estimable"
        return text.drop(columns="estimable", errors="ignore")

    def _narrowed(self) -> "Summary":
        n_columns = self.table.shape[1]
        if n_columns <= _MAX_COLUMNS:
            return self
        note = f"The first {_MAX_COLUMNS} of {n_columns:,} columns. `table` has them all."
        return replace(self, table=self.table.iloc[:, :_MAX_COLUMNS], notes=[note, *self.notes])

    def __repr__(self) -> str:
        shown, names = self._narrowed(), list(map(_for_output, self.facts))
        pairs, width = zip(names, self.facts.values(), strict=True), max(map(len, names))
        facts = [f"{name:<{width}}  {value}" for name, value in pairs]
        table = shown.formatted().to_string(index_names=False)
        lines = [self.title, "", *facts, "", table, *(f"\n{note}" for note in shown.notes)]
        return _for_output("\n".join(lines))

    def _repr_html_(self) -> str:
        shown = self._narrowed()
        facts = " · ".join(escape(f"{name}: {value}") for name, value in self.facts.items())
        notes = "".join(f"<p>{escape(note)}</p>" for note in shown.notes)
        table = shown.formatted().to_html(index_names=False, border=0)
        return f"<div><b>{escape(self.title)}</b><p>{facts}</p>{table}{notes}</div>"


def _for_output(text: str) -> str:
    """Spell out what standard output cannot encode, so that printing never fails."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not "²".encode(encoding, "ignore"):
        text = text.replace("²", "^2")
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_number(value: float) -> str:
    return "" if np.isnan(value) else f"{value + 0.0:.5g}"


def rejected_whole(shards: pd.DataFrame) -> pd.Series:
    """Flag the shards none of whose rows count. Of one that is mostly outliers, the rest do."""
    return (shards["status"] == "rejected") & (shards["outlier_share"] <= 0.5)


def set_aside(shards: pd.DataFrame) -> pd.Series:
    """Count each shard's rows that are set aside: its outliers, or all if it is rejected whole."""
    return shards["outliers"].mask(rejected_whole(shards), shards["rows"])


def set_aside_with_shards(shards: pd.DataFrame) -> int:
    """Count the rows that are not flagged, and yet do not count, since their shard is rejected."""
    return int((set_aside(shards) - shards["outliers"]).sum())


def row_facts(model: Any) -> dict[str, str]:
    """Describe the rows and shards behind any fitted estimator."""
    share, shards = model.n_outliers_ / model.n_rows_, model.shards_
    statuses = shards["status"].value_counts()
    facts = {"Rows": f"{model.n_rows_:,}", "Outliers": f"{model.n_outliers_:,} ({share:.1%})"}
    if n_more := set_aside_with_shards(shards):
        facts["Also set aside"] = f"{n_more:,} ({n_more / model.n_rows_:.1%}) in rejected shards"
    facts["Shards"] = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    return facts


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but it is {level!r}.")


def coefficient_table(
    names: Sequence[str],
    estimates: Floats,
    errors: Floats,
    estimable: Any,
    dof: float,
    level: float,
) -> pd.DataFrame:
    """Return estimates with their t statistics, p-values and confidence limits."""
    with np.errstate(divide="ignore", invalid="ignore"):
        t = np.where(errors > 0, estimates / errors, np.nan)
    check_level(level)
    margin = stdtrit(dof, (1 + level) / 2) * errors
    columns = {
        "estimate": estimates,
        "stderr": errors,
        "t": t,
        "p_value": 2 * stdtr(dof, -np.abs(t)),
        "lower": estimates - margin,
        "upper": estimates + margin,
        "estimable": estimable,
    }
    return pd.DataFrame(columns, index=pd.Index(names, name="term"))
