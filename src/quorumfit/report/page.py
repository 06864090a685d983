"""One self-contained page about a fit. It needs no script and no network."""

from typing import Any

import pandas as pd

import quorumfit as qf
from quorumfit.contracts import QuorumError
from quorumfit.data.files import Files
from quorumfit.estimators.summary import Summary, set_aside
from quorumfit.kinds import Kind, kind_of
from quorumfit.kinds.words import shortened
from quorumfit.outputs import Location, check_outputs, replacing
from quorumfit.plots import charts
from quorumfit.plots.digest import digest
from quorumfit.plots.rows import beside, roles, runs
from quorumfit.report.cell_tables import bad_cells, cell_map
from quorumfit.report.excerpts import MAX_COLUMNS, excerpt
from quorumfit.report.findings import findings
from quorumfit.report.plain import fit_plain

_MAX_TERMS, _MAX_SHARDS = 2_500, 200


def write_report(
    model: Any,
    path: Location,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    shards: Any = None,
    *,
    exposure: Any = None,
    summary: Summary | None = None,
) -> None:
    """Write the findings, the plots, the estimates, the shards and the bad cells as HTML.

    It scores every row once, and makes the plain fit (`max_outliers=0`) for comparison.

    Parameters
    ----------
    model : a fitted estimator
    path : str or Path
    X, y, sample_weight, shards, exposure
        What the model was fitted on: arrays, a DataFrame or files. A DataFrame or file that holds
        the target under its name needs no y.
    summary : Summary, optional
        The estimates to show, such as `model.summary(clustered=True)`.
    """
    kind = kind_of(model)
    data = roles(model.schema_, X, y, sample_weight)
    check_outputs([path], data[0].paths if isinstance(data[0], Files) else ())
    rows = digest(model, runs(model, *data, shards, exposure=exposure), with_cells=True)
    try:
        plain = (
            fit_plain(model, *data, *beside(model.schema_, data[0], shards, exposure))
            if kind.plain_name
            else None
        )
    except (QuorumError, ValueError) as error:  # Wild values can defeat it, which is a finding.
        plain = error
    summary = summary or model.summary()
    cells, words, spell = kind.estimates(
        summary, None if isinstance(plain, Exception) else plain, MAX_COLUMNS
    )
    page = _render(
        title=shortened(summary.title, 120),
        findings=findings(kind, rows, plain),
        charts=charts.every_chart(model, rows),
        facts=summary.facts,
        estimates=excerpt(cells, _MAX_TERMS, words, spell),
        shards=excerpt(_shards(kind), _MAX_SHARDS, words=[5, 6]),
        bad_cells=bad_cells(kind, rows) if rows.n_outliers else None,
        cell_map=cell_map(kind, rows.shown_outliers) if rows.n_outliers else None,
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


def _shards(kind: Kind) -> pd.DataFrame:
    shards = kind.model.shards_.sort_values("status", key=lambda s: s == "ok", kind="stable")
    shards.insert(4, "set aside", set_aside(shards) * kind.sets_rows_aside)
    for name in ("rows", "missing", "outliers", "set aside"):
        shards[name] = shards[name].map("{:,}".format)
    shares = shards.outlier_share.map("{:.1%}".format).mask(shards.outlier_share.isna(), "")
    return shards.assign(outlier_share=shares).rename(columns={"outlier_share": "share"})
