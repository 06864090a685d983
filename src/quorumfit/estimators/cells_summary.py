"""What a fit of cells found, as a table and in words."""

from typing import Any

import numpy as np
import pandas as pd

from quorumfit.estimators.summary import Summary, format_number, row_facts
from quorumfit.models.cells.faults import ColumnFault
from quorumfit.models.cells.fit import CellFit

_MOST_NAMED = 10
_COUNTS = ["flagged", "missing"]


class _CellSummary(Summary):
    def formatted(self) -> pd.DataFrame:
        text = self.table.map(format_number)
        text[_COUNTS] = self.table[_COUNTS].map("{:,}".format)
        return text


def cell_summary(model: Any) -> Summary:
    """Return each column's counts and limits."""
    counts = {"flagged": model.flagged_cells_.sum(), "missing": model.missing_cells_.sum()}
    table, rows = pd.DataFrame(counts).join(model.limits_), row_facts(model)
    n_cells = model.n_rows_ * len(table)
    facts = {"Rows": rows["Rows"], "Rows with a wrong cell": rows["Outliers"]}
    for name, count in zip(("Wrong cells", "Missing cells"), table[_COUNTS].sum(), strict=True):
        facts[name] = f"{count:,} ({count / n_cells:.2%})"
    title = f"Cells of {len(table):,} column{'s' * (len(table) > 1)}"
    return _CellSummary(title, facts | {"Shards": rows["Shards"]}, table, model.notes_)


def fault_reason(fault: ColumnFault) -> str:
    """Say how a shard's column differs from those of the others."""
    if fault.cause == "code":
        return f"it is {fault.value:.15g} throughout, which looks like a code for missing"
    size = f"{fault.value:.3g} times" if fault.value >= 1 else f"1/{1 / fault.value:.3g} of"
    return f"its cells are about {size} those of the other shards, as in another unit"


def cell_notes(fit: CellFit, labels: list[Any], names: list[Any]) -> list[str]:
    """Name the columns that a shard has wrong throughout, and those that cannot be filled."""
    notes = [
        f"Column {names[fault.column]!r} of shard {labels[fault.shard]} was left out of the fit: "
        f"{fault_reason(fault)}. {fit.n_flagged[fault.shard, fault.column]:,} of its cells are "
        "flagged." + " Convert it at the source, if you can." * (fault.cause == "unit")
        for fault in fit.faults[:_MOST_NAMED]
    ]
    if len(fit.faults) > _MOST_NAMED:
        notes.append(f"wrong_columns_ lists {len(fit.faults) - _MOST_NAMED:,} more such columns.")
    if empty := [names[j] for j in np.flatnonzero(np.isnan(fit.filler.bounds[0]))]:
        notes.append(f"The columns {empty[:_MOST_NAMED]} have too few values to be filled.")
    return notes
