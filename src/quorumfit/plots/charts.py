"""What each diagnostic shows. Nothing here draws."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import chdtri

from quorumfit.contracts import Floats
from quorumfit.estimators.cloud_summary import component_names
from quorumfit.estimators.coefficients import term_names
from quorumfit.models.linear.shells import agreed_limit
from quorumfit.plots.digest import Digest, Sample
from quorumfit.plots.figures import BAD, GOOD, Axis, Chart, Marks, shortened
from quorumfit.plots.rows import kind_of

_MAX_BARS, _MAX_TERMS, _ROWS_A_COLUMN = 16, 10, 5
_FARTHEST = 1e60  # in scales, so that squares stay finite

_Measure = tuple[str, Callable[[Sample], Any], Sequence[float]]  # a label, the values, the rules


class NothingToPlot(ValueError):
    """The model lacks what this plot shows."""


def outlier_map(model: Any, rows: Digest) -> Chart:
    """Plot how far out each row lies against how badly it fits."""
    kind = kind_of(model)
    across: _Measure
    up: _Measure
    if kind == "covariance" or (kind == "pca" and model.n_components_ == model.n_features_in_):
        across = ("Row", lambda s: s.positions + 1.0, ())
        label = "Robust distance" if kind == "covariance" else "Outlier score"
        up = (label, lambda s: s.scores, [model.cutoff_])
    elif kind == "pca":
        across = ("Score distance", lambda s: model.score_distances(s.block), [model.score_cutoff_])
        up = (
            "Orthogonal distance",
            lambda s: model.orthogonal_distances(s.block),
            [model.orthogonal_cutoff_],
        )
    elif kind == "regression":
        across, up = _leverage(model, rows), _residual(model)
    else:
        across = _leverage(model, rows)
        up = ("Doubt in the label", lambda s: s.scores, [model.cutoff_])
    return _scatter("Outlier map", rows, across, up)


def residuals(model: Any, rows: Digest) -> Chart:
    """Plot a regression's residuals against its fitted values."""
    label = f"Fitted {shortened(model.schema_.targets[0].name)}"
    across: _Measure = (label, lambda s: model.predict(s.block), ())
    return _scatter("Residuals against fitted values", rows, across, _residual(model))


def scores(model: Any, rows: Digest, components: tuple[int, int] = (1, 2)) -> Chart:
    """Plot the rows on two principal components, counted from 1."""

    def score(number: int) -> _Measure:
        label = f"PC{number}, {model.explained_variance_ratio_[number - 1]:.0%} of variance"
        return label, lambda s: np.asarray(model.transform(s.block))[:, number - 1], ()

    if model.n_components_ == 1 and tuple(components) == (1, 2):
        return _scatter("Scores", rows, ("Row", lambda s: s.positions + 1.0, ()), score(1))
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
    marks = [
        Marks("accepted", shares[ok], slots[ok], GOOD, bars=True),
        Marks("rejected", shares[~ok], slots[~ok], BAD, bars=True),
    ]
    more = f": the worst {len(shown)} of {len(shards):,}" if len(shown) < len(shards) else ""
    across = _from_zero("Outliers, % of the shard's rows (dashed: of all rows)", [*shares, overall])
    return Chart(f"Outliers by shard{more}", across, Axis.of_names(names), marks, [overall])


def shard_estimates(model: Any) -> Chart:
    """Plot each shard's own estimate beside the fused one, for the terms that differ most."""
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        label, names, positions, gaps = _shard_gaps(model)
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


def _shard_gaps(model: Any) -> tuple[str, list[Any], Any, Floats]:
    """Return the unit, the terms, the shards' positions, and each one's offset in each term."""
    fit, schema = model._fit, model.schema_
    if kind_of(model) in ("pca", "covariance"):
        deviations = np.sqrt(fit.cloud.spreads) * fit.frame.scale
        gaps = (fit.shard_centers - fit.location) / deviations
        names = [column.name for column in schema.features]
        return "Centre minus the fused one, in deviations", names, fit.shard_positions, gaps
    # A shard that lacks a level has another baseline, so only slopes can be compared.
    terms = np.arange(int(bool(schema.categories)), 1 + len(schema.numbers))
    linear = fit.linear if kind_of(model) == "regression" else fit.logits[0]
    terms = terms[linear.free[terms] & linear.estimable[terms]]
    names = np.array(term_names(schema), dtype=object)[terms].tolist()
    if kind_of(model) == "regression":
        gaps = (fit.shard_thetas - linear.theta)[:, terms] / (fit.scale or linear.unit)
        return "Shift of a typical prediction, in scales", names, np.arange(len(gaps)), gaps
    gaps = (fit.shard_thetas - [logit.theta for logit in fit.logits])[:, :, terms]
    if len(fit.logits) > 1:
        logits = [t.name for t in schema.targets] if len(schema.targets) > 1 else model.classes_
        names = [f"{logit}: {name}" for logit in logits for name in names]
    gaps = gaps.reshape(len(gaps), len(names))
    return "Shift of a typical row's log odds", names, np.arange(len(gaps)), gaps


def _residual(model: Any) -> _Measure:
    def signed(sample: Sample) -> Floats:
        with np.errstate(over="ignore"):
            residual = sample.block.targets[:, 0] - model.predict(sample.block)
        return np.copysign(sample.scores, residual) if model.scale_ else residual

    if not model.scale_:
        return "Residual", signed, ()
    return "Residual, in scales", signed, [-model.cutoff_, model.cutoff_]


def _leverage(model: Any, rows: Digest) -> _Measure:
    """Measure the numeric features by the covariance of the inliers within the leverage guard."""
    numbers, fit = (rows.inliers or rows.outliers).block.numbers, model._fit
    n_rows, n_numbers = numbers.shape
    if not n_numbers:
        raise NothingToPlot("An outlier map needs a numeric feature. Plot the residuals instead.")
    center = np.quantile(numbers, 0.5, axis=0, method="nearest")
    scale = fit.linear.scale if kind_of(model) == "regression" else fit.frame.scale

    def standardized(cells: Any) -> Floats:
        with np.errstate(over="ignore"):
            return ((cells.astype(np.float64) - center) / scale).clip(-_FARTHEST, _FARTHEST)

    z = standardized(numbers)
    lengths = np.square(z).sum(axis=1)
    near = z[lengths <= agreed_limit([lengths], np.ones(1), n_numbers)]
    # Too few rows for a covariance leave each column to be measured alone.
    whitener, rank = None, n_numbers
    if n_rows >= _ROWS_A_COLUMN * n_numbers:
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(near.T)))
        live = variances > 1e-10 * max(variances[-1], 1)
        whitener, rank = axes[:, live] / np.sqrt(variances[live]), max(int(live.sum()), 1)

    def distances(sample: Sample) -> Floats:
        offsets = standardized(sample.block.numbers) - near.mean(axis=0)
        return np.linalg.norm(offsets if whitener is None else offsets @ whitener, axis=1)

    return "Robust distance of the features", distances, [float(np.sqrt(chdtri(rank, 0.025)))]


def _scatter(title: str, rows: Digest, across: _Measure, up: _Measure) -> Chart:
    groups = [
        ("inliers", rows.inliers, rows.n_inliers, GOOD),
        ("outliers", rows.shown_outliers, rows.n_outliers, BAD),
    ]
    marks = []
    for name, sample, count, colour in groups:
        x, y = (
            np.asarray(measure(sample), np.float64) if len(sample) else np.empty(0)
            for _, measure, _ in (across, up)
        )
        drawn = f"{len(sample):,} of " if len(sample) < count else ""
        marks.append(Marks(f"{drawn}{count:,} {name}", x, y, colour))
    # A plain fit's cutoffs are out of all reach.
    x_rules, y_rules = ([r for r in m[2] if abs(r) < 1e70] for m in (across, up))
    inliers, outliers = marks
    x_axis = Axis.around(across[0], inliers.x, outliers.x, x_rules)
    y_axis = Axis.around(up[0], inliers.y, outliers.y, y_rules)
    return Chart(title, x_axis, y_axis, marks, x_rules, y_rules)


def _from_zero(label: str, values: Any) -> Axis:
    top = float(np.nanmax([*values, 0])) or 1.0
    return Axis(label, 0, top, (0, top))
