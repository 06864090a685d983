"""The transforms that depend on the data: centring, orthogonal polynomials and B-splines.

Each is fixed by a *state*, a few numbers that it takes from sorted values and their counts.
"""

from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from quorumfit.contracts import Floats

MAX_DEGREE, MAX_DF = 20, 200


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _is_whole(value: Any, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and abs(float(value)) < np.inf


@dataclass(frozen=True)
class Scale:
    """`center`, `scale` and `standardize`. The state is the mean and the deviation."""

    center: bool = True
    rescale: bool = True
    ddof: int = 0
    suffixes = ("",)
    needs_data = True

    def __post_init__(self) -> None:
        switches = type(self.center), type(self.rescale)
        _require(switches == (bool, bool), "center and rescale must be True or False")
        _require(_is_whole(self.ddof, 0, 1), "ddof must be 0 or 1")

    def settle(self, values: Floats, counts: Floats) -> Floats:
        _require(len(values) > self.rescale, "its values do not vary")
        mean = np.average(values, weights=counts)
        variance = counts @ (values - mean) ** 2 / max(counts.sum() - self.ddof, 1)
        return np.array([mean * self.center, np.sqrt(variance) if self.rescale else 1])

    def suits(self, state: Floats) -> bool:
        return len(state) == 2 and state[1] > 0

    def __call__(self, x: Floats, state: Floats) -> Floats:
        return (x[None] - state[0]) / state[1]


@dataclass(frozen=True)
class Poly:
    """R's `poly`. The state is the three-term recurrence of the orthonormal polynomials."""

    degree: int = 1
    raw: bool = False

    def __post_init__(self) -> None:
        _require(_is_whole(self.degree, 1, MAX_DEGREE), f"degree must be from 1 to {MAX_DEGREE}")

    @property
    def suffixes(self) -> tuple[str, ...]:
        first = 0 if self.raw else 1  # As statsmodels numbers them.
        return tuple(f"[{first + at}]" for at in range(self.degree))

    @property
    def needs_data(self) -> bool:
        return not self.raw

    def settle(self, values: Floats, counts: Floats) -> Floats:
        """Follow Stieltjes' procedure."""
        if self.raw:
            return np.empty(0)
        _require(len(values) > self.degree, f"it has only {len(values)} different values")
        shifts, norms = [], [np.sqrt(counts.sum())]
        before, now = np.zeros(len(values)), np.full(len(values), 1 / norms[0])
        for _ in range(self.degree):
            shifts.append((counts * now**2) @ values)
            after = (values - shifts[-1]) * now - norms[-1] * before
            norms.append(np.sqrt(counts @ after**2))
            before, now = now, after / norms[-1]
        return np.array([*shifts, *norms])

    def suits(self, state: Floats) -> bool:
        size = 0 if self.raw else 2 * self.degree + 1
        return len(state) == size and bool((state[self.degree :] > 0).all())

    def __call__(self, x: Floats, state: Floats) -> Floats:
        if self.raw:
            return np.cumprod(np.broadcast_to(x, (self.degree, len(x))), axis=0, dtype=float)
        shifts, norms = np.split(state, [self.degree])
        rows = np.zeros((self.degree + 2, len(x)))
        rows[1] = 1 / norms[0]
        for k, shift in enumerate(shifts):
            rows[k + 2] = ((x - shift) * rows[k + 1] - norms[k] * rows[k]) / norms[k + 1]
        return rows[2:]


@dataclass(frozen=True)
class Spline:
    """R's `bs`, which goes on as a straight line past its bounds. The state is bounds and knots."""

    df: int | None = None
    knots: tuple[float, ...] | None = None
    degree: int = 3
    include_intercept: bool = False
    lower_bound: float | None = None
    upper_bound: float | None = None

    def __post_init__(self) -> None:
        _require(_is_whole(self.degree, 0, MAX_DEGREE), f"degree must be from 0 to {MAX_DEGREE}")
        _require(type(self.include_intercept) is bool, "include_intercept must be True or False")
        _require(self.df is None or self.knots is None, "it takes df or knots, but not both")
        least = max(self.degree + self.include_intercept, 1)
        is_df = self.df is None or _is_whole(self.df, least, MAX_DF)
        _require(is_df, f"df must be from {least} to {MAX_DF}")
        is_list = isinstance(self.knots or (), tuple) and all(map(_is_number, self.knots or ()))
        _require(is_list, "knots must be a list of numbers")
        _require(0 < len(self.suffixes) <= MAX_DF, f"it must have from 1 to {MAX_DF} columns")
        bounds = self.lower_bound, self.upper_bound
        _require(all(one is None or _is_number(one) for one in bounds), "a bound must be a number")

    @property
    def _n_knots(self) -> int:
        if self.df is None:
            return len(self.knots or ())
        return self.df - self.degree - self.include_intercept

    @property
    def suffixes(self) -> tuple[str, ...]:
        count = self._n_knots + self.degree + self.include_intercept
        return tuple(f"[{at}]" for at in range(count))

    @property
    def needs_data(self) -> bool:
        has_knots = bool(self.knots) or not self._n_knots
        return not has_knots or self.lower_bound is None or self.upper_bound is None

    def settle(self, values: Floats, counts: Floats) -> Floats:
        knots: Any = sorted(self.knots or ())
        low = min([*values[:1], *knots]) if self.lower_bound is None else self.lower_bound
        high = max([*values[-1:], *knots]) if self.upper_bound is None else self.upper_bound
        _require(low < high, "its values do not vary, or its bounds are out of order")
        if len(knots) < self._n_knots:
            inside = (low <= values) & (values <= high)
            _require(inside.any(), "no value lies within its bounds")
            shares = np.linspace(0, 1, self._n_knots + 2)[1:-1]
            knots = _quantiles(values[inside], counts[inside], shares)
        state = np.array([low, *knots, high], np.float64)
        _require(self.suits(state), "its knots must lie within its bounds")
        return state

    def suits(self, state: Floats) -> bool:
        is_ordered = (np.diff(state) >= 0).all()
        return len(state) == self._n_knots + 2 and bool(is_ordered and state[0] < state[-1])

    def __call__(self, x: Floats, state: Floats) -> Floats:
        from scipy.interpolate import BSpline

        unit = np.eye(len(state) + self.degree - 1)[:, 0 if self.include_intercept else 1 :]
        spline = BSpline.construct_fast(
            np.pad(state, self.degree, "edge"), unit.copy(), self.degree
        )
        # A knot at the upper bound leaves an empty last interval, in which all columns are zero.
        ends = np.array([state[0], np.nextafter(state[-1], state[0])])
        rows = spline(inside := x.clip(*ends))
        if len(past := np.flatnonzero(x != inside)):
            slopes = spline(ends, nu=1)[(x[past] > ends[1]).astype(np.intp)]
            rows[past] += slopes * (x[past] - inside[past])[:, None]
        return rows.T


def _quantiles(values: Floats, counts: Floats, shares: Floats) -> Floats:
    """Return what `numpy.quantile` would of the values, each repeated by its count."""
    ends = counts.cumsum()
    ranks, parts = np.divmod((ends[-1] - 1) * shares, 1)
    lower, upper = (
        values.take(np.searchsorted(ends, ranks + step), mode="clip") for step in (0.5, 1.5)
    )
    return lower + parts * (upper - lower)


Basis = Scale | Poly | Spline
BASES: dict[str, Any] = {
    "bs": Spline,
    "poly": Poly,
    "center": partial(Scale, True, False),
    "scale": Scale,
    "standardize": Scale,
}
