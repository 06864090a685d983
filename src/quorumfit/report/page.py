"""One self-contained page about a fit. It needs no script and no network."""

from typing import Any

import numpy as np
import pandas as pd

import quorumfit as qf
from quorumfit.contracts import QuorumError
from quorumfit.data.files import Files
from quorumfit.data.schema import Column
from quorumfit.estimators.summary import Summary, format_number, set_aside
from quorumfit.kinds import Kind, kind_of
from quorumfit.kinds.words import shortened
from quorumfit.outputs import Location, check_outputs, replacing
from quorumfit.plots import charts
from quorumfit.plots.digest import Sample, digest
from quorumfit.plots.rows import roles, runs
from quorumfit.report.excerpts import MAX_COLUMNS, excerpt
from quorumfit.report.findings import findings
from quorumfit.report.plain import fit_plain

_MAX_TERMS, _MAX_SHARDS, _MAX_WORST = 2_500, 200, 10


def write_report(
    model: Any,
    path: Location,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    shards: Any = None,
    *,
    summary: Summary | None = None,
) -> None:
    """Write the findings, the plots, the estimates, the shards and the worst rows as HTML.

    It scores every row once, and makes the plain fit (`max_outliers=0`) for comparison.

    Parameters
    ----------
    model : a fitted estimator
    path : str or Path
    X, y, sample_weight, shards
        What the model was fitted on: arrays, a DataFrame or files. A DataFrame or file that holds
        the target under its name needs no y.
    summary : Summary, optional
        The estimates to show, such as `model.summary(clustered=True)`.
    """
    kind = kind_of(model)
    data = roles(model.schema_, X, y, sample_weight)
    check_outputs([path], data[0].paths if isinstance(data[0], Files) else ())
    rows = digest(model, runs(model, *data, shards))
    try:
        plain = fit_plain(model, *data)
    except (QuorumError, ValueError) as error:  # Wild values can defeat it, which is a finding.
        plain = error
    summary = summary or model.summary()
    worst = rows.worst.take(slice(_MAX_WORST)) if len(rows.worst) else None
    cells, words, spell = kind.estimates(
        summary, None if isinstance(plain, Exception) else plain, MAX_COLUMNS
    )
    page = _render(
        title=shortened(summary.title, 120),
        findings=findings(kind, rows, plain),
        charts=charts.every_chart(model, rows),
        facts=summary.facts,
        estimates=excerpt(cells, _MAX_TERMS, words, spell),
        shards=excerpt(_shards(model), _MAX_SHARDS, words=[5, 6]),
        worst=worst and excerpt(_worst(kind, worst), _MAX_WORST),
        version=qf.__version__,
        n_rounds=model.n_rounds_,
    )
    with replacing(path) as stream:
        stream.write(page.encode())


def _render(**parts: Any) -> str:
    # Late, since they take a third of a second, and writing predictions needs neither.
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from quorumfit.report.svg import as_svg

    loader = PackageLoader(__package__, "")
    templates = Environment(
        loader=loader, autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    return templates.get_template("page.html").render(as_svg=as_svg, **parts)


def _shards(model: Any) -> pd.DataFrame:
    shards = model.shards_.sort_values("status", key=lambda s: s == "ok", kind="stable")
    shards.insert(4, "set aside", set_aside(shards))
    for name in ("rows", "missing", "outliers", "set aside"):
        shards[name] = shards[name].map("{:,}".format)
    shares = shards.outlier_share.map("{:.1%}".format).mask(shards.outlier_share.isna(), "")
    return shards.assign(outlier_share=shares).rename(columns={"outlier_share": "share"})


def _worst(kind: Kind, worst: Sample) -> pd.DataFrame:
    schema, block = kind.model.schema_, worst.block
    numbers = [("score", worst.scores), *kind.fitted_values(block)]
    columns = [(name, list(map(format_number, values))) for name, values in numbers]
    described = [*schema.targets, *schema.numbers, *schema.categories]
    values = [*block.targets.T, *block.numbers.T, *block.codes.T]
    columns += [(c.name, _spelt(c, cells)) for c, cells in zip(described, values, strict=True)]
    places = [
        f"{s}, {row:,}" if s else row for s, row in zip(worst.sources, worst.rows, strict=True)
    ]
    names, texts = zip(*columns, strict=True)
    index = pd.Index(places, name="file and row" if worst.sources[0] else "row, from 0")
    return pd.DataFrame(np.array(texts, dtype=object).T, index, list(names))


def _spelt(column: Column, cells: Any) -> list[str]:
    if column.kind == "category":
        return [str(column.levels[int(code)]) for code in cells]
    if column.kind == "date":
        return [str(np.datetime64(round(seconds), "s")) for seconds in cells.tolist()]
    return [f"{value:.7g}" for value in cells]
