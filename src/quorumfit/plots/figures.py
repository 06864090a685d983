"""A chart as plain data, on axes that leave room for wild values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.kinds.words import shortened

# Blue, vermilion and pale amber stay apart for colour-blind readers.
GOOD, BAD, ASIDE, NEUTRAL = "#2a6fb0", "#d9541e", "#eab839", "#6b7280"
#: A tail takes at most this much room, beside 1 for the even part of the axis.
_TAIL_ROOM = 0.7
_MARGIN, _TICK_GAP, _FARTHEST = 0.04, 0.11, 1e100
#: A bend so gentle that the axis stays even.
_EVEN = 1e18
#: Points on one spot hide their number, so a spot with this share of them gets a large dot.
_HEAP, _MANY = 0.03, 300


@dataclass(frozen=True)
class Axis:
    """Even from `low` to `high`, and logarithmic beyond, so that wild values hide nothing."""

    label: str
    low: float
    high: float
    ends: tuple[float, float]  # the least and greatest values to show
    bends: tuple[float, float] = (_EVEN, _EVEN)  # each tail's room for a factor of e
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
        span = high - low
        low = least if low - least < 1.1 * span else low - span / 8
        high = most if most - high < 1.1 * span else high + span / 8
        bends = _bend(low - least, high - low), _bend(most - high, high - low)
        label += " (far values compressed)" * (bends != (_EVEN, _EVEN))
        return cls(label, low, high, (least, most), bends)

    @classmethod
    def of_names(cls, names: Sequence[Any], label: str = "") -> "Axis":
        """Give each name a slot."""
        low, high = -0.4, len(names) - 0.6
        return cls(label, low, high, (low, high), names=[shortened(name) for name in names])

    @property
    def is_even(self) -> bool:
        return self.bends == (_EVEN, _EVEN)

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
        inside = values.clip(0, 1)
        excess = values - inside
        bend = np.where(excess < 0, *self.bends)
        return inside + np.sign(excess) * bend * curve(np.abs(excess) / bend)

    @property
    def limits(self) -> Floats:
        """The positions of the axis's two ends."""
        first, last = self.forward(np.array(self.ends))
        return np.array([first, last]) + _MARGIN * (last - first) * np.array([-1, 1])

    def ticks(self) -> dict[float, str]:
        """Return round values that stand well apart, each with its text.

        Matplotlib's locators know only even and logarithmic axes, and crowd the ticks of this one.
        """
        if self.names:
            return dict(enumerate(self.names))
        first, last = self.limits
        gap = _TICK_GAP * (last - first)
        step = _round_up(gap * (self.high - self.low))
        low, high = self.inverse(np.where(np.equal(self.bends, _EVEN), self.limits, [0, 1]))
        values = list(step * np.arange(np.ceil(low / step), np.floor(high / step) + 1))
        for value in () if self.is_even else self._round_values(step):
            position = self.forward(value)
            apart = np.abs(self.forward(np.array(values)) - position) >= gap
            if apart.all() and first <= position <= last:
                values.append(value)
        return {float(value): _tick_text(value) for value in sorted(values)}

    def _round_values(self, step: float) -> Floats:
        """Return candidates for the tails' ticks, the roundest first."""
        values = self.inverse(np.linspace(self.limits[0], self.limits[1], 60))
        beyond = np.maximum(np.maximum(self.low - values, values - self.high), step)
        units = 10 ** np.floor(np.log10(beyond)) * np.array([[10], [5], [1]])
        return (np.round(values / units) * units).ravel()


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
        return (
            (7.0, 0.8) if len(self.x) < _MANY else (4.0, 0.5) if len(self.x) < 3000 else (2.6, 0.3)
        )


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
        return drawn + [heaps for heaps in map(self._heaps, drawn) if len(heaps.x)]

    def _heaps(self, marks: Marks) -> Marks:
        """Find the crowded spots that have little around them."""
        spots = 60 * (self.x.forward(marks.x) + 1j * self.y.forward(marks.y))
        _, first, counts = np.unique(spots.round(), return_index=True, return_counts=True)
        crowded = (counts > _HEAP * len(spots)) & (len(spots) >= _MANY)
        pairs = zip(first[crowded], counts[crowded], strict=True)
        chosen = [at for at, count in pairs if (np.abs(spots - spots[at]) < 4).sum() < 3 * count]
        return Marks("", marks.x[chosen], marks.y[chosen], marks.colour)


def _drawable(values: Any) -> Floats:
    values = np.asarray(values, dtype=np.float64).ravel()
    return values[np.isfinite(values)].clip(-_FARTHEST, _FARTHEST)


def _bend(tail: float, span: float) -> float:
    """Return the bend that fits a tail of this length into its room."""
    if not tail:
        return _EVEN
    bend, reach = 1.0, min(float(tail) / float(span), 1e250)
    for _ in range(5):
        bend = _TAIL_ROOM / np.log1p(reach / bend)
    return bend


def _round_up(size: float) -> float:
    unit = 10 ** np.floor(np.log10(size))
    return next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit >= size)


def _tick_text(value: float) -> str:
    plain, powers = f"{value + 0.0:,.12g}", f"{value:.12e}".split("e")
    short = f"{float(powers[0]):.12g}e{int(powers[1])}"
    return (short if len(plain) > max(len(short), 7) else plain).replace("-", "−")
