"""The options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from functools import wraps
from typing import Annotated, Any

from typer import Argument, Option

_READING, _RUNNING, _OUTPUT = "Reading files", "Running", "Output"


class Trim(StrEnum):
    auto = "auto"
    always = "always"


def _option(help: str, panel: str | None = None, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, metavar=metavar)


def names(text: str | None) -> list[str]:
    """Split a list of names at its commas."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


@dataclass(frozen=True)
class Reading:
    """How to read the input. Each setting is detected unless it is given."""

    files: Annotated[
        list[str],
        Argument(help="Tables such as CSV or Parquet files, folders or globs.", metavar="FILE..."),
    ]
    missing: Annotated[str | None, _option("More spellings of missing.", _READING, "A,B")] = None
    separator: Annotated[str | None, _option("What parts the cells.", _READING, "CHAR")] = None
    decimal: Annotated[str | None, _option("The decimal mark.", _READING, ".|,")] = None
    date_order: Annotated[str | None, _option("Day or month first.", _READING, "dmy|mdy")] = None
    latest_year: Annotated[
        int | None, _option("The last year that a two-digit year can mean.", _READING, "YEAR")
    ] = None
    encoding: Annotated[str | None, _option("The text's encoding.", _READING, "NAME")] = None
    header: Annotated[
        int | None, _option("The line with the column names; 0 for none.", _READING, "LINE")
    ] = None
    sheet: Annotated[str | None, _option("The sheet of a workbook.", _READING, "NAME")] = None

    def open(self, **roles: Any) -> Any:
        """Return the `Files`."""
        from quorumfit.data.files import Files

        settings: dict[str, Any] = vars(self) | {"missing": names(self.missing)}
        return Files(settings.pop("files"), **settings, **roles)


@dataclass(frozen=True)
class Fitting:
    """What every fitting command takes."""

    features: Annotated[
        str | None, _option("The columns to fit on. By default, all the others.", None, "A,B")
    ] = None
    categorical: Annotated[
        str | None, _option("Columns of categories that look like numbers.", None, "A,B")
    ] = None
    shard_by: Annotated[
        str | None,
        _option("A column that names each row's shard, in place of its file.", None, "COL"),
    ] = None
    weight: Annotated[str | None, _option("A column of row weights.", None, "COL")] = None
    max_outliers: Annotated[
        float, _option("The largest share of rows that may be outliers.", None, "SHARE")
    ] = 0.5
    seed: Annotated[int, _option("Seeds the sampling of rows.", _RUNNING, "N")] = 0
    timeout: Annotated[
        float | None, _option("How long a shard may take in a round.", _RUNNING, "SECONDS")
    ] = None
    workers: Annotated[int | None, _option("Start a local Dask cluster.", _RUNNING, "N")] = None
    scheduler: Annotated[str | None, _option("Use this Dask scheduler.", _RUNNING, "ADDRESS")] = (
        None
    )
    as_json: Annotated[bool, _option("Print one JSON object.", _OUTPUT, None, "--json")] = False
    save: Annotated[str | None, _option("Save the model, for predict.", _OUTPUT, "FILE")] = None
    report: Annotated[str | None, _option("Write the findings as HTML.", _OUTPUT, "FILE")] = None
    flagged: Annotated[
        str | None, _option("Write the outliers, as .csv or .parquet.", _OUTPUT, "FILE")
    ] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of a command's dataclass parameters as parameters of their own."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def gathered(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        command(**values)

    flat = [p for name in own for p in (fields[name].values() if name in groups else [own[name]])]
    gathered.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    gathered.__annotations__ = {p.name: p.annotation for p in flat}
    return gathered
