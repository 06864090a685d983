"""A chart as SVG to be set within the page."""

import io
import warnings

from matplotlib import style
from matplotlib.figure import Figure

from quorumfit.plots.drawing import draw
from quorumfit.plots.figures import Chart

_WIDTH, _HEIGHT = 480, 320  # in points, which the page shows at about a pixel each
_TOP, _RIGHT, _BOTTOM = 8, 18, 42
_LETTER = 6.6  # the width of an average letter
_SOFT = "#566070"
_STYLE = {
    "svg.fonttype": "none",  # The browser sets the text, in whatever script it is.
    "font.size": 11.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#9aa3af",
    "axes.labelcolor": _SOFT,
    "grid.color": "#eef0f3",
    "xaxis.labellocation": "right",
    **{f"{axis}tick.labelcolor": _SOFT for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.major.pad": 6 for axis in "xy"},
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def as_svg(chart: Chart) -> str:
    """Draw a chart without its title and key, the same whatever the user's own style."""
    longest = max(map(len, chart.y.ticks().values()), default=0)
    left = (12 if chart.y.names else 32) + _LETTER * longest
    width, height = _WIDTH - left - _RIGHT, _HEIGHT - _BOTTOM - _TOP
    # The salt keeps the ids of one page's charts apart, and the same from run to run.
    settings = {**_STYLE, "svg.hashsalt": chart.title}
    with style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((_WIDTH / 72, _HEIGHT / 72))
        # Matplotlib's own layout would draw everything twice.
        box = left / _WIDTH, _BOTTOM / _HEIGHT, width / _WIDTH, height / _HEIGHT
        draw(chart, figure.add_axes(box))
        figure.savefig(text := io.StringIO(), format="svg", dpi=144, metadata=_NO_METADATA)
    return "<svg" + text.getvalue().partition("<svg")[2]
