"""HTML in which text is escaped unless it is marked as markup."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import pandas as pd

from quorumfit.plots.figures import shortened

MAX_COLUMNS = 12
_MAX_CELL = 160
_ROWS_IN_VIEW = 21  # The style sheet's height for a table.


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, *children: object, css: str = "") -> Html:
    """Return an element. `name` and `css` are ours; the children may be anyone's."""
    inner = "".join(child if isinstance(child, Html) else escape(str(child)) for child in children)
    opening = f'{name} class="{css}"' if css else name
    return Html(f"<{opening}>{inner}</{name}>")


def table(
    cells: pd.DataFrame, max_rows: int, words: Sequence[int] = (), spell: Callable[[Any], str] = str
) -> Html:
    """Show the top left corner of a table. `words` are the columns to align left."""
    shown = cells.iloc[:max_rows, :MAX_COLUMNS].map(spell)

    def row(name: str, texts: Sequence[object]) -> Html:
        styles = ("words" if at in (-1, *words) else "" for at in range(-1, len(texts) - 1))
        pairs = zip(texts, styles, strict=True)
        return tag("tr", *(tag(name, shortened(text, _MAX_CELL), css=css) for text, css in pairs))

    head = tag("thead", row("th", [cells.index.name or "", *shown.columns]))
    body = tag("tbody", *(row("td", texts) for texts in shown.itertuples(name=None)))
    cuts = zip(shown.shape, cells.shape, ("rows", "columns"), strict=True)
    notes = [f"The first {n:,} of {total:,} {what}. " for n, total, what in cuts if n < total]
    if not notes and len(shown) > _ROWS_IN_VIEW:
        notes = [f"Scroll the table for all {len(shown):,} rows."]
    window = tag("div", tag("table", head, body), css="table")
    return tag("div", window, tag("p", *notes, css="aside"))
