"""Markdown tables of the results, and the gaps between them and our targets."""

from math import isinf, isnan
from typing import NamedTuple

from benchmarks.harness import print_table
from benchmarks.wide.interfaces import ARRAY, INTERFACES
from benchmarks.wide.jobs import JOBS
from benchmarks.wide.runs import ORACLE, PLAIN

LEAD, INTERFACE_COST, APPLY_COST, GROWTH = 2.0, 1.5, 1.0, 11.0


class Gap(NamedTuple):
    factor: float  # above 1, by how much the target is missed
    where: str
    what: str
    seconds: float = float("inf")  # the time to which the factor applies

    @property
    def lost(self):
        return self.seconds * (1 - 1 / self.factor)


def native(shape):
    """Return the interface that stands for us: only a DataFrame can hold a category."""
    return "pandas" if shape.levels else ARRAY


def cells(results):
    return [(job, shape) for job in JOBS for shape in results.shapes(job)]


def best_peer(results, job, shape):
    """Return the name and seconds of the fastest right peer, and whether they are only a bound."""
    found = []
    for peer in JOBS[job].peers:
        result = results.of(job, shape, peer)
        if result.stopped_at:
            found.append((result.stopped_at, True, peer))
        elif results.is_right(job, shape, peer):
            found.append((result.seconds, False, peer))
    seconds, is_bound, peer = min(found, default=(float("nan"), False, ""))
    return peer, seconds, is_bound


def interface_cost(results, job, shape, interface, operation):
    """Return the time left after starting Python and converting once, over the array path's."""
    timed = results[job, shape, interface]
    paid = sum(timed[part].seconds for part in ("start", "convert") if part in timed)
    own = results.of(job, shape, interface, operation).seconds - paid
    return max(own, 0) / results.of(job, shape, ARRAY, operation).seconds


def print_all(results):
    gaps = list(_faults(results))
    for table in (_fits, _peers, _applying, _interfaces, _operations, _growth):
        title, header, rows = table(results, gaps)
        if rows:
            print(f"### {title}\n")
            print_table(header, rows)
    misses = sorted((gap for gap in gaps if gap.factor > 1), key=lambda gap: -gap.lost)
    n_checked = sum(not isnan(gap.factor) for gap in gaps)
    print(f"### Gaps, by the time that they cost: {len(misses)} of {n_checked} checks\n")
    rows = [
        ["fault", "", *gap[1:3]]
        if isinf(gap.lost)
        else [_time(gap.lost), _number(gap.factor), *gap[1:3]]
        for gap in misses
    ]
    print_table(["Over the target by", "Times", "Where", "What"], rows)


def _faults(results):
    for (job, shape, interface), timed in results.items():
        if interface in INTERFACES:
            where, fit = f"{job}, {shape}, {interface}", timed["fit"]
            if failure := fit.failure or results.of(job, shape, interface, "next").failure:
                yield Gap(float("inf"), where, failure)
            elif results.is_right(job, shape, interface):
                yield Gap(0, where, "right")
            else:
                error, oracle = (_number(results.error(job, shape, c)) for c in (interface, ORACLE))
                yield Gap(float("inf"), where, f"the error is {error}; the oracle's, {oracle}")


def _fits(results, gaps):
    rows = []
    for job, shape in cells(results):
        ours = results.of(job, shape, native(shape))
        peer, seconds, is_bound = best_peer(results, job, shape)
        lead = f"{'> ' * is_bound}{_number(seconds / ours.seconds)}"
        if peer:
            gap = f"fit is {lead} times as fast as {peer}; the target is {LEAD:g}"
            gaps.append(Gap(LEAD * ours.seconds / seconds, f"{job}, {shape}", gap, ours.seconds))
        rival = (
            f"{peer}: {_fit(results, job, shape, peer)}" if peer else _no_peer(results, job, shape)
        )
        fits = [_fit(results, job, shape, native(shape)), rival, lead]
        plain = [_fit(results, job, shape, PLAIN), _number(results.error(job, shape, ORACLE))]
        rows.append([job, shape, *fits, *plain])
    header = ["Job", "Data", "quorumfit", "Fastest right peer", "Lead", "Plain fit", "Oracle"]
    return "Fits: time, extra memory, error", header, rows


def _no_peer(results, job, shape):
    return "none" if any((job, shape, peer) in results for peer in JOBS[job].peers) else "not run"


def _peers(results, _):
    rows = [
        [job, shape, peer, _fit(results, job, shape, peer)]
        for job, shape in cells(results)
        for peer in JOBS[job].peers
        if (job, shape, peer) in results
    ]
    return "Every peer", ["Job", "Data", "Peer", "Time, extra memory, error"], rows


def _applying(results, gaps):
    rows = []
    for job, shape in cells(results):
        ours, theirs = (results.of(job, shape, who, "apply") for who in (native(shape), PLAIN))
        method, cost = JOBS[job].apply, ours.seconds / theirs.seconds
        gap = f"{method} takes {_number(cost)} times scikit-learn's time"
        gaps.append(Gap(cost / APPLY_COST, f"{job}, {shape}", gap, ours.seconds))
        rows.append([job, shape, f"`{method}`", _cost(ours), _cost(theirs), _number(cost)])
    return "New rows", ["Job", "Data", "Method", "quorumfit", "scikit-learn", "Ratio"], rows


def _interfaces(results, gaps):
    rows = []
    for job, shape in cells(results):
        used = [name for name in INTERFACES if (job, shape, name) in results]
        for interface in used if len(used) > 1 else ():
            timed = results[job, shape, interface]
            paid = " + ".join(_time(timed[k].seconds) for k in ("start", "convert") if k in timed)
            row = [job, shape, interface, paid]
            for operation, label in (("fit",) * 2, ("apply", JOBS[job].apply), ("flags",) * 2):
                cost = interface_cost(results, job, shape, interface, operation)
                result = results.of(job, shape, interface, operation)
                shown = _fit(results, job, shape, interface) if label == "fit" else _cost(result)
                row += [shown, _number(cost)]
                if interface != ARRAY:
                    gap = (
                        f"{label}, at {_time(result.seconds)}, is {_number(cost)} times the array's"
                    )
                    net = cost * results.of(job, shape, ARRAY, operation).seconds
                    gaps.append(
                        Gap(cost / INTERFACE_COST, f"{job}, {shape}, {interface}", gap, net)
                    )
            rows.append(row)
    header = ["Job", "Data", "Interface", "Starting, converting"]
    header += ["Fit", "÷ array", "New rows", "÷ array", "Flags", "÷ array"]
    return "Interfaces: the ratios are net of starting and converting once", header, rows


def _operations(results, _):
    columns = [(ARRAY, name) for name in ("summary", "save", "load", "report")]
    columns.append(("Parquet", "report"))
    rows = [
        [job, shape, *(_cost(results.of(job, shape, *column)) for column in columns)]
        for job, shape in cells(results)
        if "summary" in results.get((job, shape, ARRAY), ())
    ]
    header = ["Job", "Data", "Summary", "Save", "Load", "Report", "Report from Parquet"]
    return "Other operations", header, rows


def _growth(results, gaps):
    rows = []
    for job, shape in cells(results):
        larger = shape._replace(rows=10 * shape.rows)
        if larger in results.shapes(job):
            before, after = (results.of(job, s, native(s)) for s in (shape, larger))
            growth = {"time": after.seconds / before.seconds}
            growth["memory"] = _footprint(after, larger) / _footprint(before, shape)
            for what, factor in growth.items():
                gap = f"ten times the rows takes {_number(factor)} times the {what}"
                gaps.append(Gap(factor / GROWTH, f"{job}, {shape}", gap, after.seconds))
            rows.append([job, shape, *map(_number, growth.values())])
    return "Ten times the rows", ["Job", "From", "Time", "Memory, X included"], rows


def _footprint(result, shape):
    return result.extra_mb + 8 * shape.rows * shape.features / 1e6


def _fit(results, job, shape, contestant):
    result = results.of(job, shape, contestant)
    if not result.values:
        return result.failure.replace("|", "/")
    verdict = "" if results.is_right(job, shape, contestant) else " (wrong)"
    return f"{_cost(result)}, {_number(result.values['error'])}{verdict}"


def _cost(result):
    return "" if isnan(result.seconds) else f"{_time(result.seconds)}, {result.extra_mb:,.0f} MB"


def _time(seconds):
    return f"{_number(seconds)} s" if seconds >= 1 else f"{_number(1000 * seconds)} ms"


def _number(value):
    if isnan(value):
        return ""
    return f"{value:,.0f}" if 10 <= value < 1e6 else f"{value:.2g}"
