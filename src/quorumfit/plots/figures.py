"""A chart as plain data, which Matplotlib and the report's SVG both draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quorumfit.contracts import Floats

# Blue and vermilion stay apart for colour-blind readers.
GOOD, BAD, NEUTRAL = "#2a6fb0", "#d9541e", "#6b7280"
#: A tail takes at most this much room, beside 1 for the even part of the axis.
_TAIL_ROOM = 0.7
_MARGIN, _TICK_GAP, _FARTHEST = 0.04, 0.11, 1e100
_MAX_LABEL = 24


@dataclass(frozen=True)
class Axis:
    """Even from `low` to `high`, and logarithmic beyond, so that wild values hide nothing."""

    label: str
    low: float
    high: float
    ends: tuple[float, float]  # the least and greatest values to show
    bend: float = np.inf  # the tails' room for each factor of e; infinite for an even axis
    names: Sequence[str] = ()  # for an axis of categories, at 0, 1, 2...

    @classmethod
    def around(cls, label: str, usual: Any, others: Any = (), marks: Any = ()) -> "Axis":
        """Make room for all values, and keep the bulk of `usual`, and `marks`, undistorted."""
        usual, others, marks = (_drawable(values) for values in (usual, others, marks))
        every = np.concatenate([usual, others, marks])
        if not len(every):
            return cls(label, 0, 1, (0, 1))
        bulk = np.quantile(usual if len(usual) else every, [0.01, 0.99], method="nearest")
        low, high = np.append(bulk, marks).min(), np.append(bulk, marks).max()
        if high - low <= 1e-12 * abs(high):
            low, high = low - max(abs(low) / 10, 1), high + max(abs(high) / 10, 1)
        least, most = min(every.min(), low), max(every.max(), high)
        reach = min(max(low - least, most - high) / (high - low), 1e250)
        if reach < 1.5:
            return cls(label, least, most, (least, most))
        bend = 1.0
        for _ in range(5):
            bend = _TAIL_ROOM / np.log1p(reach / bend)
        return cls(f"{label} (far values compressed)", low, high, (least, most), bend)

    @classmethod
    def of_names(cls, names: Sequence[Any], label: str = "") -> "Axis":
        """Give each name a slot."""
        low, high = -0.4, len(names) - 0.6
        return cls(label, low, high, (low, high), names=[shortened(name) for name in names])

    def forward(self, values: Any) -> Floats:
        """Return positions, which are 0 at `low` and 1 at `high`."""
        with np.errstate(over="ignore"):
            even = (np.clip(values, -_FARTHEST, _FARTHEST) - self.low) / (self.high - self.low)
        return self._bent(even.clip(-1e250, 1e250), np.log1p)

    def inverse(self, positions: Any) -> Floats:
        """Undo `forward`."""
        even = self._bent(np.asarray(positions), lambda excess: np.expm1(np.minimum(excess, 600)))
        return self.low + even * (self.high - self.low)

    def _bent(self, values: Floats, curve: Any) -> Floats:
        if self.bend == np.inf:
            return values
        inside = values.clip(0, 1)
        excess = values - inside
        return inside + np.sign(excess) * self.bend * curve(np.abs(excess) / self.bend)

    @property
    def limits(self) -> Floats:
        """The positions of the axis's two ends."""
        first, last = self.forward(np.array(self.ends))
        return np.array([first, last]) + _MARGIN * (last - first) * np.array([-1, 1])

    def ticks(self) -> dict[float, str]:
        """Return round values that stand well apart, each with its text."""
        if self.names:
            return dict(enumerate(self.names))
        first, last = self.limits
        gap = _TICK_GAP * (last - first)
        step = _round_up(gap * (self.high - self.low))
        values = list(step * np.arange(np.ceil(self.low / step), np.floor(self.high / step) + 1))
        for edge, end in ((1, last), (0, first)) if self.bend < np.inf else ():
            for value in self.inverse(np.linspace(edge, end, 40)):
                unit = 10 ** np.floor(np.log10(max(abs(value - self.inverse(edge)), step)))
                value = np.round(value / unit) * unit
                position = self.forward(value)
                apart = np.abs(self.forward(np.array(values)) - position) >= gap
                if apart.all() and first <= position <= last:
                    values.append(value)
        return {float(value): _tick_text(value) for value in sorted(values)}


@dataclass(frozen=True)
class Marks:
    """Points, or bars from x = 0."""

    label: str
    x: Floats
    y: Floats
    colour: str
    bars: bool = False

    @property
    def look(self) -> tuple[float, float]:
        """The points' diameter and opacity: the more there are, the finer."""
        return (6.0, 0.8) if len(self.x) < 300 else (4.0, 0.5) if len(self.x) < 3000 else (2.6, 0.3)


@dataclass(frozen=True)
class Chart:
    """Marks on two axes, with dashed rules at some values of each."""

    title: str
    x: Axis
    y: Axis
    marks: Sequence[Marks]
    x_rules: Sequence[float] = ()
    y_rules: Sequence[float] = ()

    def drawn(self) -> list[Marks]:
        """Return the marks without their NaNs, and with infinities moved to the axes' ends."""
        drawn = []
        for marks in self.marks:
            known = ~(np.isnan(marks.x) | np.isnan(marks.y))
            x, y = np.clip(marks.x[known], *self.x.ends), np.clip(marks.y[known], *self.y.ends)
            if known.any():
                drawn.append(Marks(marks.label, x, y, marks.colour, marks.bars))
        return drawn


def shortened(name: Any, limit: int = _MAX_LABEL) -> str:
    """Return a name as one printable line, without its middle if it is long."""
    text = "".join(c if c.isprintable() else " " for c in str(name))
    half = (limit - 1) // 2
    return text if len(text) <= limit else f"{text[:half]}…{text[-half:]}"


def _drawable(values: Any) -> Floats:
    values = np.asarray(values, dtype=np.float64).ravel()
    return values[np.isfinite(values)].clip(-_FARTHEST, _FARTHEST)


def _round_up(size: float) -> float:
    unit = 10 ** np.floor(np.log10(size))
    return next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit >= size)


def _tick_text(value: float) -> str:
    plain, powers = f"{value + 0.0:,.12g}", f"{value:.12e}".split("e")
    short = f"{float(powers[0]):.12g}e{int(powers[1])}"
    return (short if len(plain) > max(len(short), 7) else plain).replace("-", "−")
