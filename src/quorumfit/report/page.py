"""One self-contained page about a fit. It needs no script, no network and no Matplotlib."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

import quorumfit as qf
from quorumfit.contracts import QuorumError
from quorumfit.data.files import Files
from quorumfit.data.schema import Column
from quorumfit.estimators.summary import Summary, format_number
from quorumfit.outputs import Location, check_outputs, replacing
from quorumfit.plots import charts
from quorumfit.plots.digest import Digest, Sample, digest
from quorumfit.plots.figures import Chart, shortened
from quorumfit.plots.rows import kind_of, roles, runs
from quorumfit.report.findings import findings
from quorumfit.report.markup import MAX_COLUMNS, Html, table, tag
from quorumfit.report.plain import NAMES, correlations, deviations, fit_plain, plain_estimates
from quorumfit.report.svg import figure

_MAX_TERMS, _MAX_SHARDS, _MAX_WORST = 2_500, 200, 10
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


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
    kind_of(model)
    data = roles(model.schema_, X, y, sample_weight)
    check_outputs([path], data[0].paths if isinstance(data[0], Files) else ())
    rows = digest(model, runs(model, *data, shards))
    try:
        plain = fit_plain(model, *data)
    except (QuorumError, ValueError) as error:  # Wild values can defeat it, which is a finding.
        plain = error
    summary = summary or model.summary()
    style = Html(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", shortened(summary.title, 120)), tag("style", style))
    body = tag("body", tag("main", *_sections(model, summary, rows, plain)))
    with replacing(path) as stream:
        stream.write(f'<!doctype html><html lang="en">{head}{body}</html>\n'.encode())


def _sections(model: Any, summary: Summary, rows: Digest, plain: Any) -> Iterator[Html]:
    yield tag("h1", shortened(summary.title, 120))
    items = (
        tag("li", tag("b", found.headline), " ", found.detail, css="warning" * found.is_warning)
        for found in findings(model, rows, plain)
    )
    yield tag("ul", *items, css="findings")
    yield tag("div", *(Html(figure(chart)) for chart in _charts(model, rows)), css="charts")
    yield tag("h2", "Estimates")
    facts = " · ".join(f"{name}: {value}" for name, value in summary.facts.items())
    yield tag("p", facts, css="aside")
    yield _estimates(model, summary, plain)
    yield tag("h2", "Shards")
    yield table(_shards(model), _MAX_SHARDS, words=[4, 5])
    if len(rows.worst):
        yield tag("h2", "The worst rows")
        yield table(_worst(model, rows.worst.take(slice(_MAX_WORST))), _MAX_WORST)
    yield tag("footer", f"quorumfit {qf.__version__} · {model.n_rounds_} rounds")


def _charts(model: Any, rows: Digest) -> Iterator[Chart]:
    own: dict[str, list[Callable[[], Chart]]] = {
        "regression": [lambda: charts.residuals(model, rows)],
        "pca": [lambda: charts.scores(model, rows), lambda: charts.scree(model)],
    }
    makers = [*own.get(kind_of(model), []), lambda: charts.outlier_map(model, rows)]
    if len(model.shards_) > 1:
        makers += [lambda: charts.outlier_share(model), lambda: charts.shard_estimates(model)]
    for make in makers:
        with suppress(charts.NothingToPlot):
            yield make()


def _estimates(model: Any, summary: Summary, plain: Any) -> Html:
    if kind_of(model) == "covariance" and summary.table.shape[1] > MAX_COLUMNS:
        return table(_by_column(model, plain), _MAX_TERMS, words=[2])
    if not model.schema_.targets:  # Spelling all of a large matrix would take seconds.
        return table(summary.table, _MAX_TERMS, spell=format_number)
    cells = summary.formatted()
    if not isinstance(plain, Exception):
        theirs = [format_number(value) for value in plain_estimates(model, plain)]
        cells[NAMES[kind_of(model)].lower()] = theirs
    return table(cells, _MAX_TERMS)


def _by_column(model: Any, plain: Any) -> pd.DataFrame:
    """Stand in for a covariance matrix that is too wide to read."""
    names = pd.Index([column.name for column in model.schema_.features], name="column")
    ours = correlations(model)
    np.fill_diagonal(ours, 0)
    partners = np.abs(ours).argmax(axis=1)
    numbers = {"centre": model.location_, "deviation": deviations(model)}
    numbers["correlation"] = ours[np.arange(len(ours)), partners]
    if not isinstance(plain, Exception):
        numbers |= {"plain centre": plain.location_, "plain deviation": deviations(plain)}
    cells = pd.DataFrame(numbers, names).map(format_number)
    cells.insert(2, "most correlated with", names[partners].where(ours.any(axis=1), ""))
    return cells


def _shards(model: Any) -> pd.DataFrame:
    shards = model.shards_.sort_values("status", key=lambda s: s == "ok", kind="stable")
    for name in ("rows", "missing", "outliers"):
        shards[name] = shards[name].map("{:,}".format)
    shares = shards.outlier_share.map("{:.1%}".format).mask(shards.outlier_share.isna(), "")
    return shards.assign(outlier_share=shares).rename(columns={"outlier_share": "share"})


def _worst(model: Any, worst: Sample) -> pd.DataFrame:
    schema, block = model.schema_, worst.block
    columns = [("score", [format_number(score) for score in worst.scores])]
    if kind_of(model) == "regression":
        columns.append(("fitted", list(map(format_number, model.predict(block)))))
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
