"""Draws a chart with Matplotlib, for the plots and for the report."""

from typing import Any

from quorumfit.plots.figures import NEUTRAL, Chart

#: More points than this become an image within a vector file, whose size is then bounded.
_MOST_SHAPES = 300


def draw(chart: Chart, ax: Any) -> None:
    """Draw the axes, marks and rules."""
    # A dollar sign in a user's name must not start a formula.
    for name, axis in (("x", chart.x), ("y", chart.y)):
        if not axis.is_even:
            getattr(ax, f"set_{name}scale")("function", functions=(axis.forward, axis.inverse))
        ticks = axis.ticks()
        getattr(ax, f"set_{name}ticks")(list(ticks), list(ticks.values()), parse_math=False)
        getattr(ax, f"set_{name}label")(axis.label, parse_math=False)
        getattr(ax, f"set_{name}lim")(*axis.inverse(axis.limits))
    ax.spines[["top", "right"]].set_visible(False)
    for marks in chart.drawn():
        style = {"color": marks.colour, "label": marks.label or None}
        size, opacity = marks.look
        if marks.bars:
            # A lone bar should not fill the plot.
            ax.barh(marks.y, marks.x, height=min(0.7, len(chart.y.names) / 9), **style)
        else:
            dots = {"ms": size, "mew": 0, "alpha": opacity}
            ax.plot(marks.x, marks.y, "o", rasterized=len(marks.x) > _MOST_SHAPES, **dots, **style)
    for draw_rule, values in ((ax.axvline, chart.x_rules), (ax.axhline, chart.y_rules)):
        for value in values:
            draw_rule(value, color=NEUTRAL, linestyle="--", linewidth=1)


def draw_heading(chart: Chart, ax: Any) -> None:
    """Put the title and the key above the plot, where they hide no point."""
    n_lines = (sum(bool(marks.label) for marks in chart.drawn()) + 1) // 2
    ax.set_title(chart.title, loc="left", pad=6 + 18 * n_lines, parse_math=False)
    if n_lines:
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
        key = ax.legend(ncols=2, frameon=False, handletextpad=0.4, handlelength=1, **place)
        for handle in key.legend_handles:
            handle.set_alpha(1)
            if hasattr(handle, "set_markersize"):
                handle.set_markersize(6)
