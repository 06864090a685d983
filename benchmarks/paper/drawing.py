"""One look for all the plots."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks.paper import problems

# Okabe and Ito's colours, which stay apart for colour-blind readers.
STYLES = {
    problems.CENTRAL: {"color": "#777777", "marker": "s"},
    problems.AVERAGE: {"color": "#D55E00", "marker": "v"},
    problems.PERMUTED: {"color": "#E69F00", "marker": "^"},
    problems.MEDIAN: {"color": "#009E73", "marker": "D"},
    problems.TRIMMED: {"color": "#CC79A7", "marker": "x"},
    problems.ONLINE: {"color": "#56B4E9", "marker": "+"},
    problems.DEFAULT: {"color": "#0047AB", "marker": "o", "linewidth": 2.4, "zorder": 3},
}


def panels(n_rows, n_columns, **sharing):
    size = (max(3.2 * n_columns, 8.5), 2.5 * n_rows + 0.9)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(n_rows, n_columns, squeeze=False, **sharing)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, grid


def line(axes, x, y, method, **style):
    axes.plot(x, y, **{"label": method, "markersize": 4, **STYLES.get(method, {}), **style})


def plain_ticks(axis):
    """Label a logarithmic axis with ordinary numbers."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def save(figure, path):
    entries = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90, pil_kwargs={"optimize": True})
    print(f"Drew {path}\n")
