"""Draws a chart as inline SVG, whose size is bounded by its area and not by its points."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.plots.figures import Axis, Chart, Marks

_WIDTH, _HEIGHT = 480, 320
_TOP, _RIGHT, _BOTTOM = 8, 18, 42
_LETTER = 6.6  # The width of an average letter, in pixels.
_DARKEST = 16  # So many points on one pixel make it solid.


class _Scale:
    """Turns an axis's values into pixels."""

    def __init__(self, axis: Axis, start: float, end: float) -> None:
        self.axis, self.start, self.end = axis, start, end

    def __call__(self, values: Any) -> Floats:
        return np.interp(self.axis.forward(values), self.axis.limits, [self.start, self.end])


def figure(chart: Chart) -> str:
    """Return a chart with its title and key."""
    margin = 12 if chart.y.names else 32
    left = margin + _LETTER * max(map(len, chart.y.ticks().values()), default=0)
    x, y = _Scale(chart.x, left, _WIDTH - _RIGHT), _Scale(chart.y, _HEIGHT - _BOTTOM, _TOP)
    drawn = chart.drawn()
    shapes = [
        *_frame(x, y),
        *(shape for marks in drawn for shape in (_bars if marks.bars else _points)(marks, x, y)),
        *(f'<path class="rule" d="M{x(at):.1f} {y.start}V{y.end}"/>' for at in chart.x_rules),
        *(f'<path class="rule" d="M{x.start} {y(at):.1f}H{x.end}"/>' for at in chart.y_rules),
    ]
    key = "".join(
        f'<span><i style="background:{marks.colour}"></i>{escape(marks.label)}</span>'
        for marks in drawn
        if marks.label
    )
    title = escape(chart.title)
    return (
        f'<figure><figcaption><b>{title}</b><div class="key">{key}</div></figcaption>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
        f"{''.join(shapes)}</svg></figure>"
    )


def _frame(x: _Scale, y: _Scale) -> Iterator[str]:
    for value, text in x.axis.ticks().items():
        yield f'<path class="grid" d="M{x(value):.1f} {y.start}V{y.end}"/>'
        yield _text(text, x(value), y.start + 15, "middle")
    for value, text in y.axis.ticks().items():
        yield f'<path class="grid" d="M{x.start} {y(value):.1f}H{x.end}"/>'
        yield _text(text, x.start - 6, y(value) + 4, "end")
    yield f'<path class="axis" d="M{x.start} {y.end}V{y.start}H{x.end}"/>'
    yield _text(x.axis.label, x.end, _HEIGHT - 7, "end")
    upright = _text(y.axis.label, -(y.start + y.end) / 2, 12, "middle")
    yield f'<g transform="rotate(-90)">{upright}</g>'


def _text(text: str, x: Any, y: Any, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bars(marks: Marks, x: _Scale, y: _Scale) -> Iterator[str]:
    thickness = min(0.7 * abs(y.start - y.end) / len(y.axis.names), 28)
    path = "".join(
        f"M{x(0):.1f} {row:.1f}H{end:.1f}" for end, row in zip(x(marks.x), y(marks.y), strict=True)
    )
    yield f'<path d="{path}" stroke="{marks.colour}" stroke-width="{thickness:.1f}"/>'


def _points(marks: Marks, x: _Scale, y: _Scale) -> Iterator[str]:
    """Draw one dot for all the points on a pixel, darker the more there are."""
    size, opacity = marks.look
    pixels = np.rint(x(marks.x)).astype(int) * _HEIGHT + np.rint(y(marks.y)).astype(int)
    pixels, counts = np.unique(pixels, return_counts=True)
    shades = 2 ** np.log2(np.minimum(counts, _DARKEST)).astype(int)
    for shade in np.unique(shades):
        path = "".join(
            f"M{at // _HEIGHT} {at % _HEIGHT}h0" for at in pixels[shades == shade].tolist()
        )
        yield (
            f'<path d="{path}" stroke="{marks.colour}" stroke-width="{size}" '
            f'stroke-linecap="round" opacity="{1 - (1 - opacity) ** shade:.2f}"/>'
        )
