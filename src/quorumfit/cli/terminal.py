"""Tables and progress for a terminal. Names from the user's files are shown, never interpreted."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from quorumfit.cli.wording import in_options

if TYPE_CHECKING:
    import pandas as pd

    from quorumfit.estimators.summary import Summary

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_MAX_SHARDS_SHOWN = 20


def printable(text: object) -> str:
    """Spell out the control characters with which text could command a terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text))


def say(text: str = "", style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)


def print_table(cells: "pd.DataFrame") -> None:
    """Print a table of text whole: a terminal that is too narrow wraps it, and loses no digit."""
    header = [Column(Text(printable(name)), justify="right") for name in cells.columns]
    table = Table(Column(), *header, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in cells.itertuples():
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=1_000_000).print(table)


def print_fit(model: Any, summary: "Summary") -> None:
    """Print a summary, then the shards that were not fine, then the notes."""
    say(summary.title, "bold")
    width = max(map(len, summary.facts))
    for name, value in summary.facts.items():
        say(f"  {name:<{width}}  {value}")
    print_table(summary.formatted())
    print_shards(model.shards_)
    for note in summary.notes:
        if not re.match(r"\d+ of \d+ shards ", note):  # The list above says it in full.
            say(f"Note: {note}", "yellow")


def print_shards(shards: "pd.DataFrame") -> None:
    suspect = shards[shards.status != "ok"]
    for shard in suspect.head(_MAX_SHARDS_SHOWN).itertuples():
        say(f"Shard {shard.Index} {shard.status}: {shard.reason}", "red")
    if len(suspect) > _MAX_SHARDS_SHOWN:
        say(f"and {len(suspect) - _MAX_SHARDS_SHOWN:,} more shards, which --json lists", "red")


@contextmanager
def showing_notes(*, but: type[Warning] | None = None) -> Iterator[None]:
    """Show warnings as plain notes on standard error, without Python's file and line."""

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        print(printable(f"Note: {in_options(str(message))}"), file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        if but:
            warnings.simplefilter("ignore", but)
        yield


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the rounds on a terminal, and hold back the warnings that the summary repeats."""
    from quorumfit.contracts import QuorumWarning
    from quorumfit.rounds.progress import watching

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    bar = Progress(*columns, console=console, transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("reading", total=None)

    def update(stage: str, number: int, done: int, total: int) -> None:
        bar.update(task, description=f"round {number}: {stage}", completed=done, total=total)
        bar.tasks[0].finished_time = None  # The clock runs on into the next round.

    with bar, watching(update), warnings.catch_warnings():
        warnings.simplefilter("ignore", QuorumWarning)
        yield
