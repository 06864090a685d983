"""Puts into words how a shard differs from the others, and what about a fit is degenerate."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.proposals import Proposals
from quorumfit.models.scatter.verdicts import STUCK, Verdicts
from quorumfit.numerics.quantiles import weighted_median

#: A mean of fewer rows than this could give one of them away.
CROWD = 10


def reasons(
    fit: ScatterFit,
    names: Sequence[Hashable],
    verdicts: Verdicts,
    proposals: Proposals,
    lost: Mapping[int, float],
    flagged: Mapping[int, float],
) -> dict[int, str]:
    """Say of each rejected shard why, and how it differs, in the user's units.

    `lost` is the share of a shard's rows that do not count at all. More may be `flagged`.
    """
    describe, found = partial(_difference, fit, names), differences(fit, names, verdicts)
    usual = weighted_median(proposals.variances, proposals.weights)
    places = {shard: j for j, shard in enumerate(proposals.shards.tolist())}
    for shard, share in lost.items():
        j, how = places.get(shard), ""
        if share > 0.5:
            if j is not None:
                own = proposals.centers[j], proposals.variances[j]
                how = describe(*own, usual, proposals.n_sampled[j] / 2)
            found[shard] = mostly_outliers(share, how, shard in found)
        elif j is not None and flagged.get(shard, 0) > 0.98 and proposals.far[j, :-1].max() > 0.9:
            name = names[int(proposals.far[j, :-1].argmax())]
            found.setdefault(shard, f"its {name} is wrong throughout; only its other cells count")
    return found


def differences(fit: ScatterFit, names: Sequence[Hashable], verdicts: Verdicts) -> dict[int, str]:
    """Say how each shard that the test rejected differs."""
    return {
        shard: _difference(fit, names, *evidence) or "its columns are correlated differently"
        for shard, evidence in verdicts.rejected.items()
    }


def mostly_outliers(share: float, how: str, is_left_out: bool) -> str:
    rest = "" if is_left_out or share == 1 else "only the rest count"
    return "; ".join(filter(None, [f"{share:.0%} of its rows are outliers", how, rest]))


def _difference(
    fit: ScatterFit,
    names: Sequence[Hashable],
    mean: Floats,
    variances: Floats,
    usual: Floats,
    n_rows: float,
) -> str:
    """Give the simplest account of a shard's column that differs most, if any does beyond chance.

    `usual` are the typical shard's variances.
    """
    estimate, frame = fit.estimate, fit.problem.frame
    floor = 1e-16 * estimate.variances + fit.problem.floor(estimate) * 1e-4
    ratios = np.sqrt((variances + floor) / (usual + floor))
    shifts = np.abs(mean - estimate.center) / np.sqrt(estimate.variances + floor)
    stretches = np.abs(np.log(ratios))
    column = int(np.maximum(shifts, stretches).argmax())
    name, ratio, stretch = names[column], ratios[column], stretches[column]
    if n_rows < CROWD or max(shifts[column], stretch) < 3 / n_rows**0.5:
        return ""
    own, others = float(fit.in_user_units(mean)[column]), float(fit.location[column])
    is_stretched = stretch > 0.1 + 3 / n_rows**0.5
    factor = own / others if abs(others) > usual[column] ** 0.5 * frame.scale[column] / 2 else 0
    if is_stretched and factor > 0 and abs(np.log(factor / ratio)) < stretch / 3:
        return f"its {name} is {factor:.3g} times the others'"
    if ratio < STUCK:
        return f"its {name} stays near {own if abs(own) > 1e-9 * frame.scale[column] else 0:.4g}"
    if shifts[column] > 2 * max(ratio - 1, stretch) * is_stretched:
        side = "above" if own > others else "below"
        return f"its mean of {name} is {abs(own - others):.3g} {side} the others'"
    return f"its spread of {name} is {ratio:.3g} times the others'"


def degeneracies(fit: ScatterFit, names: Sequence[Hashable]) -> list[str]:
    """Say in plain words in which directions the fitted rows hardly vary, or not at all."""
    estimate, problem = fit.estimate, fit.problem
    constant = estimate.variances == 0
    if constant.all():
        return [
            "Most rows are identical, so the centre is that row, every variance is zero, and any "
            "other row is an outlier. Lower max_outliers to fit the other rows too."
        ]
    notes, floor = [], problem.floor(estimate)
    if constant.any():
        notes.append(
            f"Constant in the fitted rows, with a variance of 0: {_list(names, constant)}."
        )
    if (tied := problem.frame.tied & ~constant).any():
        notes.append(
            f"Most rows tie on one value in {_list(names, tied)}. The "
            "usual other values there are fitted like a dummy's, and not taken for outliers."
        )
    drowned = ~constant & (estimate.variances <= floor)
    if not problem.settings.own_scales and drowned.any():
        notes.append(
            f"Beside the other columns, {_list(names, drowned)} vary too little for their "
            "outliers to show. Use scale=True if the columns have different units."
        )
        return notes
    rank, n_varying = fit.whitener().shape[1], np.count_nonzero(~constant)
    left = estimate.variances.sum() - estimate.eigenvalues[:rank].sum()
    if rank < n_varying and left <= (problem.rounding.mean() + floor) * (n_varying - rank):
        outside = 1 - np.square(estimate.axes[:, :rank]).sum(axis=1)
        notes.append(
            f"The fitted rows lie on a hyperplane: they span {rank} dimensions in {n_varying} "
            f"varying columns, through exact linear relations among "
            f"{_list(names, (outside > 1e-8) & ~constant)}. Any row off it is an outlier; "
            "lower max_outliers if many are."
        )
    return notes


def _list(names: Sequence[Hashable], chosen: Flags, limit: int = 6) -> str:
    columns = np.flatnonzero(chosen)
    more = f" and {len(columns) - limit:,} more" if len(columns) > limit else ""
    return ", ".join(str(names[column]) for column in columns[:limit]) + more
