"""What each diagnostic shows. Nothing here draws."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.estimators.scatter_summary import component_names
from quorumfit.estimators.summary import rejected_whole
from quorumfit.kinds import kind_of
from quorumfit.kinds.base import ROW_NUMBER, Measure, NothingToPlot
from quorumfit.plots.digest import Digest
from quorumfit.plots.figures import ASIDE, BAD, GOOD, Axis, Chart, Marks

_MAX_BARS, _MAX_TERMS = 16, 10


def every_chart(model: Any, rows: Digest) -> Iterator[Chart]:
    """Yield the charts that this model has."""
    own: dict[str, Callable[[Any, Digest], Chart]] = {
        "residuals": residuals,
        "scores": scores,
        "scree": lambda model, _: scree(model),
    }
    for name in kind_of(model).own_plots:
        yield own[name](model, rows)
    with suppress(NothingToPlot):
        yield outlier_map(model, rows)
    if len(model.shards_) > 1:
        yield outlier_share(model)
        with suppress(NothingToPlot):
            yield shard_estimates(model)


def outlier_map(model: Any, rows: Digest) -> Chart:
    """Plot how far out each row lies against how badly it fits."""
    return _scatter("Outlier map", rows, *kind_of(model).outlier_map(rows.usual))


def residuals(model: Any, rows: Digest) -> Chart:
    """Plot a regression's residuals against its fitted values."""
    kind: Any = kind_of(model)
    return _scatter("Residuals against fitted values", rows, *kind.residual_plot())


def scores(model: Any, rows: Digest, components: tuple[int, int] = (1, 2)) -> Chart:
    """Plot the rows on two principal components, counted from 1."""

    def score(number: int) -> Measure:
        label = f"PC{number}, {model.explained_variance_ratio_[number - 1]:.0%} of variance"
        return Measure(label, lambda s: np.asarray(model.transform(s.block))[:, number - 1])

    if model.n_components_ == 1 and tuple(components) == (1, 2):
        return _scatter("Scores", rows, ROW_NUMBER, score(1))
    if len(components) != 2 or not all(1 <= n <= model.n_components_ for n in components):
        raise ValueError(
            f"components must be two numbers from 1 to {model.n_components_}, not {components}."
        )
    return _scatter("Scores", rows, score(components[0]), score(components[1]))


def scree(model: Any) -> Chart:
    """Plot the share of the variance that each component explains."""
    shares = 100 * model.explained_variance_ratio_
    count = min(len(shares), _MAX_BARS)
    names, values = component_names(count), shares[:count]
    bars = Marks("", values, np.arange(count, dtype=np.float64)[::-1], GOOD, bars=True)
    label = f"Share of the inliers' variance, % ({shares.sum():.1f} in all)"
    more = f": the first {count} of {len(shares):,} components" if count < len(shares) else ""
    return Chart(f"Scree{more}", _from_zero(label, values), Axis.of_names(names[::-1]), [bars])


def outlier_share(model: Any) -> Chart:
    """Plot each shard's share of outliers, the worst at the top."""
    shards = model.shards_.assign(ok=lambda table: table.status == "ok")
    shown = shards.sort_values(["ok", "outlier_share"], ascending=[True, False], kind="stable")
    shown = shown.head(_MAX_BARS).iloc[::-1]
    shares, ok = 100 * shown.outlier_share.to_numpy(), shown.ok.to_numpy()
    slots, overall = np.arange(len(shown)) * 1.0, 100 * model.n_outliers_ / model.n_rows_
    names = [
        f"{label} ({status})" if status in ("failed", "late") else label
        for label, status in zip(shown.index, shown.status, strict=True)
    ]
    whole = rejected_whole(shown).to_numpy()
    rest = Marks(
        "set aside with their shard", np.full(whole.sum(), 100.0), slots[whole], ASIDE, True
    )
    marks = [
        rest,  # First, so that the bars of those shards' outliers lie on top.
        Marks("accepted", shares[ok], slots[ok], GOOD, bars=True),
        Marks("rejected", shares[~ok], slots[~ok], BAD, bars=True),
    ]
    more = f": the worst {len(shown)} of {len(shards):,}" if len(shown) < len(shards) else ""
    label = "Outliers, % of the shard's rows (dashed: of all rows)"
    across = _from_zero(label, [*shares, *rest.x, overall])
    return Chart(f"Outliers by shard{more}", across, Axis.of_names(names), marks, [overall])


def shard_estimates(model: Any) -> Chart:
    """Plot each shard's own estimate beside the fused one, for the terms that differ most."""
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        label, names, positions, gaps = kind_of(model).shard_gaps()
    known = ~np.isnan(gaps).all(axis=1)
    positions, gaps = positions[known], gaps[known]
    if len(gaps) < 2:
        raise NothingToPlot("Fewer than two shards of this model have an estimate of their own.")
    widest = np.argsort(-np.nan_to_num(np.abs(gaps)).max(axis=0), kind="stable")[:_MAX_TERMS]
    terms = np.sort(widest)[::-1]
    gaps, ok = gaps[:, terms], (model.shards_.status.to_numpy() == "ok")[positions]
    slots = np.arange(len(terms)) + np.linspace(0.22, -0.22, len(gaps))[:, None]
    marks = [
        Marks("accepted shards", gaps[ok].ravel(), slots[ok].ravel(), GOOD),
        Marks("rejected shards", gaps[~ok].ravel(), slots[~ok].ravel(), BAD),
    ]
    more = f": {len(terms)} of {len(names):,} terms" if len(terms) < len(names) else ""
    across, up = Axis.around(label, gaps[ok], gaps, [0]), Axis.of_names([names[t] for t in terms])
    return Chart(f"Shards around the fused estimate{more}", across, up, marks, [0])


def _scatter(title: str, rows: Digest, across: Measure, up: Measure) -> Chart:
    groups = [
        ("unflagged rows" if rows.is_mixed else "inliers", rows.inliers, rows.n_inliers, GOOD),
        ("outliers", rows.shown_outliers, rows.n_outliers, BAD),
        ("set aside with their shard", rows.set_aside, rows.n_set_aside, ASIDE),
    ]
    marks = []
    for name, sample, count, colour in groups:
        x, y = (
            np.asarray(measure.of(sample), np.float64) if len(sample) else np.empty(0)
            for measure in (across, up)
        )
        drawn = f"{len(sample):,} of " if len(sample) < count else ""
        marks.append(Marks(f"{drawn}{count:,} {name}", x, y, colour))
    x_axis, x_rules = _axis(across, *(one.x for one in marks))
    y_axis, y_rules = _axis(up, *(one.y for one in marks))
    return Chart(title, x_axis, y_axis, marks, x_rules, y_rules)


def _axis(measure: Measure, inliers: Floats, *others: Floats) -> tuple[Axis, list[float]]:
    rules = [cutoff for cutoff in measure.cutoffs if abs(cutoff) < 1e70]  # Not a plain fit's.
    even = rules if measure.is_even_to_cutoffs else ()
    return Axis.around(measure.label, inliers, np.concatenate([*others, rules]), even), rules


def _from_zero(label: str, values: Any) -> Axis:
    top = float(np.nanmax([*values, 0])) or 1.0
    return Axis(label, 0, top, (0, top))
