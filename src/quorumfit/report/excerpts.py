"""As much of a table as a page can show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from quorumfit.kinds.words import shortened

MAX_COLUMNS = 12
_MAX_CELL, _MAX_UNWRAPPED = 160, 24
_ROWS_IN_VIEW = 21  # The style sheet's height for a table.


@dataclass(frozen=True)
class Excerpt:
    """The top left corner of a table, as text. Each row begins with its label."""

    head: list[str]
    rows: list[list[str]]
    styles: list[str]  # each column's class in the style sheet
    marks: list[list[str]]  # a cell's own class, which takes the place of its column's
    note: str


def excerpt(
    cells: pd.DataFrame,
    max_rows: int,
    words: Sequence[int] = (),
    spell: Callable[[Any], str] = str,
    marks: NDArray[np.str_] | None = None,
) -> Excerpt:
    """Cut a table to size, and say what was cut. `words` are the columns to align left."""
    shown = cells.iloc[:max_rows, :MAX_COLUMNS].map(spell)
    head, *rows = (
        [shortened(text, _MAX_CELL) for text in texts]
        for texts in ((cells.index.name or "", *shown.columns), *shown.itertuples(name=None))
    )
    cuts = zip(shown.shape, cells.shape, ("rows", "columns"), strict=True)
    note = " ".join(f"The first {n:,} of {total:,} {what}." for n, total, what in cuts if n < total)
    if not note and len(shown) > _ROWS_IN_VIEW:
        note = f"Scroll the table for all {len(shown):,} rows."
    styles = [
        "long" if max(map(len, column)) > _MAX_UNWRAPPED else "words" * (at in (-1, *words))
        for at, column in enumerate(zip(head, *rows, strict=True), -1)
    ]
    marks = np.full(shown.shape, "") if marks is None else marks[:max_rows, :MAX_COLUMNS]
    return Excerpt(head, rows, styles, [["", *own] for own in marks.tolist()], note)
