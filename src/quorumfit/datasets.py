"""Contaminated data sets with known truth, already cut into shards.

Each scenario has `n` rows of `p` features in `k` shards. The share `fraction` of the rows are
outliers of one `kind`, which lie across the shards as `placement` says. It returns a `Case` whose
rows are in shard order, so `case.shard` says which node holds which row.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

#: How the outliers lie across the shards.
PLACEMENTS = ("even", "whole", "majority")
#: What a regression outlier looks like.
REGRESSION_OUTLIERS = ("vertical", "leverage", "mirror", "cluster", "drift")
#: What a PCA or covariance outlier looks like.
CLOUD_OUTLIERS = ("box", "cluster", "subspace")


@dataclass(frozen=True)
class Case:
    """A data set, with the truth that a fit should find."""

    X: np.ndarray
    y: np.ndarray | None
    truth: np.ndarray  # coefficients, a projector, or a covariance matrix
    outlier: np.ndarray  # one flag a row
    shard: np.ndarray  # one shard number a row


def place(
    n: int, k: int, fraction: float, placement: str, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return (outlier flags, shard numbers) for n rows in k equal shards.

    even:     every shard holds the same share of outliers.
    whole:    the outliers fill whole shards; the other shards are clean. The fraction is then
              at most that of the nearest whole number of shards.
    majority: 60% of the shards share all the outliers. From a fraction of 0.3 up those shards
              are past any base learner's breakdown point, and so is their geometric median.
    """
    _require_choice("placement", placement, PLACEMENTS)
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction must be a share from 0 to 1, such as 0.2, not {fraction}.")
    shard = np.arange(n) * k // n
    hit = {"even": 1.0, "whole": fraction, "majority": 0.6}[placement]
    chosen = rng.permutation(k)[: round(hit * k)]
    rows = np.flatnonzero(np.isin(shard, chosen))
    outlier = np.zeros(n, dtype=bool)
    outlier[rng.permutation(rows)[: round(fraction * n)]] = True
    return outlier, shard


def regression(
    n: int = 100_000,
    p: int = 20,
    k: int = 50,
    fraction: float = 0.2,
    kind: str = "leverage",
    placement: str = "even",
    seed: int = 0,
) -> Case:
    """y = X @ truth + N(0, 1), intercept 0."""
    _require_choice("kind", kind, REGRESSION_OUTLIERS)
    rng = np.random.default_rng(seed)
    truth = rng.standard_normal(p)
    X = rng.standard_normal((n, p))
    noise = rng.standard_normal(n)
    y = X @ truth + noise
    bad, shard = place(n, k, fraction, placement, rng)
    count = int(bad.sum())
    if kind == "vertical":  # responses shifted one way
        y[bad] += 20
    elif kind == "leverage":  # far-out rows that follow the opposite model
        X[bad] = rng.uniform(-10, 10, (count, p))
        y[bad] = noise[bad] - X[bad] @ truth
    elif kind == "mirror":  # ordinary-looking rows that follow the opposite model
        y[bad] = noise[bad] - X[bad] @ truth
    elif kind == "cluster":  # one tight, far cluster
        centre = 10 * _unit(rng, p)
        X[bad] = centre + 0.1 * X[bad]
        y[bad] = centre @ truth + 100 + 0.1 * noise[bad]
    else:  # drift: a gain error too small to see in one row; plain in a whole shard
        y[bad] += X[bad] @ _unit(rng, p)
    return Case(X, y, truth, bad, shard)


def classification(
    n: int = 100_000,
    p: int = 20,
    k: int = 50,
    fraction: float = 0.2,
    kind: str = "leverage",
    placement: str = "even",
    seed: int = 0,
) -> Case:
    """P(y = 1) = sigmoid(X @ truth), intercept 0; an outlier's label is flipped."""
    _require_choice("kind", kind, ("flip", "leverage"))
    rng = np.random.default_rng(seed)
    truth = 3 * _unit(rng, p)
    X = rng.standard_normal((n, p))
    bad, shard = place(n, k, fraction, placement, rng)
    if kind == "leverage":  # the flipped rows also lie far out
        X[bad] = rng.uniform(-10, 10, (int(bad.sum()), p))
    y = (X @ truth + rng.logistic(size=n) > 0) ^ bad
    return Case(X, y.astype(int), truth, bad, shard)


def pca(
    n: int = 100_000,
    p: int = 50,
    d: int = 5,
    k: int = 50,
    fraction: float = 0.2,
    kind: str = "box",
    placement: str = "even",
    seed: int = 0,
) -> Case:
    """x = basis @ z + N(0, I), with z ~ N(0, 9 I); truth is the projector on the basis."""
    if not 0 < d < p:
        raise ValueError(f"d, the number of components, must be from 1 to {p - 1}, not {d}.")
    rng = np.random.default_rng(seed)
    frame = np.linalg.qr(rng.standard_normal((p, 2 * d)))[0]
    basis, decoy = frame[:, :d], frame[:, d:]
    X = 3 * rng.standard_normal((n, d)) @ basis.T + rng.standard_normal((n, p))
    bad, shard = place(n, k, fraction, placement, rng)
    X[bad] = _cloud_outliers(int(bad.sum()), decoy, kind, rng)
    return Case(X, None, basis @ basis.T, bad, shard)


def covariance(
    n: int = 100_000,
    p: int = 20,
    k: int = 50,
    fraction: float = 0.2,
    kind: str = "box",
    placement: str = "even",
    seed: int = 0,
) -> Case:
    """x ~ N(0, truth), with variances from 0.25 to 4 along random axes."""
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.standard_normal((p, p)))[0]
    root = axes * np.geomspace(0.5, 2, p)
    X = rng.standard_normal((n, p)) @ root.T
    bad, shard = place(n, k, fraction, placement, rng)
    X[bad] = _cloud_outliers(int(bad.sum()), axes[:, : max(1, p // 4)], kind, rng)
    return Case(X, None, root @ root.T, bad, shard)


@dataclass(frozen=True)
class Fleet:
    """Readings from pump stations, with the truth and the faults."""

    table: pd.DataFrame  # station, flow, pressure, temperature and power
    truth: dict[str, float]  # the intercept, then each feature's effect on power
    faults: dict[str, np.ndarray]  # for each kind of fault, one flag a row
    broken_station: str


def sensor_fleet(n_stations: int = 12, n_rows: int = 20_000, seed: int = 0) -> Fleet:
    """Pump stations with `n_rows` readings each: some spiked, some mistyped, one in other units."""
    rng = np.random.default_rng(seed)
    n = n_stations * n_rows
    names = np.array([f"station-{i + 1:02}" for i in range(n_stations)])
    station, broken = np.arange(n) // n_rows, rng.integers(n_stations)
    flow = rng.normal(rng.uniform(90, 130, n_stations)[station], 15)
    pressure, temperature = rng.normal(4, 0.8, n), rng.normal(15, 8, n)
    truth = {"intercept": 12.0, "flow": 0.8, "pressure": 5.0, "temperature": -0.3}
    power = np.column_stack([np.ones(n), flow, pressure, temperature]) @ [*truth.values()]
    power += rng.normal(0, 2, n)
    faults = {
        "spike": rng.random(n) < 0.15,
        "code": rng.random(n) < 0.05,
        "unit": station == broken,
    }
    power += faults["spike"] * rng.uniform(30, 300, n)
    temperature[faults["code"]] = 9_999
    flow[faults["unit"]] /= 3.785
    columns = {"flow": flow, "pressure": pressure, "temperature": temperature, "power": power}
    return Fleet(pd.DataFrame({"station": names[station], **columns}), truth, faults, names[broken])


def relative_error(estimate: np.ndarray, truth: np.ndarray) -> float:
    """Return ‖estimate − truth‖ / ‖truth‖, in the Frobenius norm for matrices."""
    return float(np.linalg.norm(estimate - truth) / np.linalg.norm(truth))


def _cloud_outliers(
    count: int, decoy: np.ndarray, kind: str, rng: np.random.Generator
) -> np.ndarray:
    _require_choice("kind", kind, CLOUD_OUTLIERS)
    p, d = decoy.shape
    if kind == "box":  # uniform in a large cube
        return rng.uniform(-10, 10, (count, p))
    if kind == "cluster":  # one tight cluster off the true structure
        return 30 * decoy[:, 0] + 0.3 * rng.standard_normal((count, p))
    # subspace: a rival low-rank structure
    return 10 * rng.standard_normal((count, d)) @ decoy.T + rng.standard_normal((count, p))


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def _unit(rng: np.random.Generator, p: int) -> np.ndarray:
    direction = rng.standard_normal(p)
    return direction / np.linalg.norm(direction)
