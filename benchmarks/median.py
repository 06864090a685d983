"""The geometric median beside pcaPP and geom-median: `python -m benchmarks.median`."""

import numpy as np

from benchmarks.harness import print_table, run_python, run_r

SHAPES = ((100_000, 20), (50, 100_000))
KINDS = ("normal", "a fifth far away", "unequal spreads")
PCAPP = ("l1median_VaZh", "l1median_HoCr", "l1median_CG")
# These keep a d × d matrix, which at d = 100,000 is 80 GB.
PCAPP_NARROW = ("l1median", "l1median_NLM", "l1median_BFGS", "l1median_NM")
TIME_LIMIT_S = 15


def make_points(shape, kind):
    points = np.random.default_rng(0).normal(size=shape)
    if kind == "a fifth far away":
        points[: len(points) // 5] += 20
    elif kind == "unequal spreads":
        points *= np.geomspace(1, 1e-3, shape[1])
    return points


def ours(shape, kind):
    from quorumfit import geometric_median

    points = make_points(shape, kind)
    return lambda: {"value": geometric_median(points)}


def geom_median(shape, kind):
    from geom_median.numpy import compute_geometric_median

    points = make_points(shape, kind)
    return lambda: {"value": compute_geometric_median(points).median}


def objective(points, median):
    """Sum the distances in extended precision, so that the last digits can be compared."""
    offsets = points.astype(np.longdouble) - np.asarray(median)
    return np.sqrt((offsets * offsets).sum(axis=1)).sum()


def compare(shape, kind):
    points = make_points(shape, kind)
    results = {
        "quorumfit": run_python(ours, shape, kind),
        "geom-median": run_python(geom_median, shape, kind, time_limit=TIME_LIMIT_S),
    }
    for name in PCAPP + PCAPP_NARROW * (shape[1] <= 1_000):
        value = "if (is.list(fit)) fit$par else fit"
        results[name] = run_r(["pcaPP"], f"{name}(X)", {"X": points}, value, 3, TIME_LIMIT_S)
    own = results["quorumfit"]
    least = objective(points, own.values["value"])
    for name, result in results.items():
        if result.failure:
            yield name, result.failure, "", ""
            continue
        excess = float(objective(points, result.values["value"]) / least - 1)
        yield (
            name,
            f"{1e3 * result.seconds:,.1f}",
            f"{result.seconds / own.seconds:.1f}",
            f"{excess:.0e}",
        )


def main():
    for shape in SHAPES:
        for kind in KINDS:
            print(f"{shape[0]:,} × {shape[1]:,}, {kind}\n")
            print_table(["", "ms", "÷ ours", "objective ÷ ours − 1"], list(compare(shape, kind)))


if __name__ == "__main__":
    main()
