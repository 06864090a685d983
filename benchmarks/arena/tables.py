"""Reads a folder of tables, and spoils them in the ways that real data gets spoiled."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator

#: A numeric column with no more values than this is a count or a code, not a measurement.
_FEW_VALUES = 12
_FEWEST_SITES = 4
_FEET_A_METRE = 3.28


@dataclass(frozen=True)
class Table:
    name: str
    X: pd.DataFrame
    y: np.ndarray
    sites: np.ndarray | None = None  # who collected each row
    shards: np.ndarray | None = None  # what a method is told of where each row came from

    @property
    def measurements(self) -> list[str]:
        counts = self.X.select_dtypes("number").nunique()
        return list(counts.index[counts > _FEW_VALUES])

    @property
    def design(self) -> np.ndarray:
        """The features as numbers, with a column for each level after a category's first."""
        return pd.get_dummies(self.X, drop_first=True).to_numpy(np.float64)


def read_tables(folder: Path) -> Iterator[Table]:
    """Yield the complete rows of each regression table that the folder's index.json lists."""
    for name, entry in json.loads((folder / "index.json").read_text(encoding="utf-8")).items():
        if entry.get("job", "regression") != "regression":
            continue
        frame = pd.read_parquet(folder / f"{name}.parquet").dropna().reset_index(drop=True)
        y = frame.pop(entry["target"]).to_numpy(np.float64)
        sites = pd.factorize(frame.pop(entry["site"]))[0] if entry.get("site") else None
        has_sites = sites is not None and sites.max() + 1 >= _FEWEST_SITES
        yield Table(name, frame, y, sites if has_sites else None)


# Each way of spoiling returns a changed copy, or None for a table that lacks what it needs.


def _untouched(table: Table, rng: Generator) -> Table:
    return table


def _by_site(table: Table, rng: Generator) -> Table | None:
    return None if table.sites is None else replace(table, shards=table.sites)


def _wrong_units(table: Table, rng: Generator) -> Table:
    return replace(table, y=np.where(rng.random(len(table.y)) < 0.1, 1_000 * table.y, table.y))


def _missing_codes(table: Table, rng: Generator) -> Table | None:
    if not table.measurements:
        return None
    numbers = table.X[table.measurements].astype(float)
    strength = numbers.corrwith(pd.Series(table.y), method="spearman").abs()
    # All nines, and a digit longer than any real value, as people choose such codes.
    nines = 10 ** (np.ceil(np.log10(numbers.abs().max())) + 1).clip(lower=3) - 1
    weakest, strongest = strength.idxmin(), strength.idxmax()
    numbers.loc[rng.random(len(numbers)) < 0.05, weakest] = -nines[weakest]
    numbers.loc[rng.random(len(numbers)) < 0.2, strongest] = nines[strongest]
    return _with_columns(table, numbers)


def _slipped_points(table: Table, rng: Generator) -> Table | None:
    if not table.measurements:
        return None
    numbers = table.X[table.measurements].astype(float)
    return _with_columns(table, numbers.mask(rng.random(numbers.shape) < 0.02, 100 * numbers))


def _bad_join(table: Table, rng: Generator) -> Table:
    y, is_mismatched = table.y.copy(), rng.random(len(table.y)) < 0.2
    y[is_mismatched] = rng.permutation(y[is_mismatched])
    return replace(table, y=y)


def _faulty_sources(table: Table, rng: Generator) -> Table:
    sources = rng.integers(12, size=len(table.y))
    return _in_feet(table, sources, sources < 4)


def _faulty_sites(table: Table, rng: Generator) -> Table | None:
    if table.sites is None:
        return None
    shares = np.bincount(table.sites) / len(table.sites)
    faulty: list[int] = []
    for site in rng.permutation(len(shares)):
        # Sites differ in size, and the honest ones must keep a clear majority of the rows.
        if len(faulty) < len(shares) // 4 and shares[[*faulty, site]].sum() <= 0.35:
            faulty.append(site)
    return _in_feet(table, table.sites, np.isin(table.sites, faulty))


def _in_feet(table: Table, shards: np.ndarray, rows: np.ndarray) -> Table:
    return replace(table, y=np.where(rows, _FEET_A_METRE * table.y, table.y), shards=shards)


def _with_columns(table: Table, columns: pd.DataFrame) -> Table:
    X = table.X.copy()
    X[columns.columns] = columns
    return replace(table, X=X)


SPOILINGS: dict[str, Callable[[Table, Generator], Table | None]] = {
    "unspoiled": _untouched,
    "unspoiled, by site": _by_site,
    "wrong units": _wrong_units,
    "codes for missing": _missing_codes,
    "slipped decimals": _slipped_points,
    "bad join": _bad_join,
    "faulty sources": _faulty_sources,
    "faulty sites": _faulty_sites,
}


def versions(table: Table, seed: int) -> dict[str, Table]:
    """Return the table spoiled in each way that it allows."""
    made = {kind: spoil(table, np.random.default_rng(seed)) for kind, spoil in SPOILINGS.items()}
    return {kind: version for kind, version in made.items() if version is not None}
