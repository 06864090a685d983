"""Finds the columns that one shard has wrong throughout: all one code, or in another unit."""

import re
from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.models.cells.survey import FEW_VALUES, Sketch
from quorumfit.models.robust.homogeneity import Homogeneity
from quorumfit.numerics.quantiles import weighted_median

#: Fewer cells than this say nothing of a whole shard.
_FEWEST_CELLS = 10
#: A code fills this share of the shard's column, and at most the rest of a typical shard's.
_THROUGHOUT = 0.9
#: The two nearest units in common use, miles and kilometres, differ by a factor of 1.6.
_LEAST_FACTOR = 1.5
#: A column that varies less within shards than between them describes them, as a town's size does.
#: A few towns say little of how large another can be.
_LEAST_FACTOR_OF_A_TRAIT = 50.0
#: Shards honestly differ if the typical one's statistic is past this, four times what chance gives.
#: One must then lie this many deviations from the nearest other, or real sites pass for faulty,
#: and so does the first stretch of a serial number.
_OVERDISPERSED, _APART = 2.0, 3.0
#: Levels are means without this share at each end. A median would jump between modes.
_TRIMMED = 0.15
_FLAT = 1e-6  # The spread of logarithms that stands for none.


@dataclass(frozen=True)
class ColumnFault:
    """One shard's column."""

    shard: int
    column: int
    cause: Literal["code", "unit"]
    value: float  # the code, or the factor by which its cells exceed those of the other shards


def find_faults(sketches: list[Sketch], shards: list[int], votes: Floats) -> list[ColumnFault]:
    """Compare each column across the shards, whose positions are `shards`."""
    faults = []
    for j in range(len(sketches[0].quantiles)):
        heard = [at for at, one in enumerate(sketches) if one.n_observed[j] >= _FEWEST_CELLS]
        if len(heard) < 2:
            continue
        columns = [sketches[at].quantiles[j] for at in heard]
        n_cells = np.array([sketches[at].n_observed[j] for at in heard])
        codes = _codes(columns)
        factors = _factors(columns, n_cells, votes[heard] * np.isnan(codes))
        for at, code, factor in zip(heard, codes.tolist(), factors.tolist(), strict=True):
            if not np.isnan(code):
                faults.append(ColumnFault(shards[at], j, "code", code))
            elif not np.isnan(factor):
                faults.append(ColumnFault(shards[at], j, "unit", factor))
    return faults


def _codes(columns: list[Floats]) -> Floats:
    """Return the one value of each shard that has no other, if most shards vary and lack it."""
    medians = np.array([column[len(column) // 2] for column in columns])
    codes = np.full(len(columns), np.nan)
    are_flat = _shares(columns, medians) >= _THROUGHOUT
    if 2 * are_flat.sum() > len(columns):  # It describes the shard, as a station's height does.
        return codes
    n_values = np.median([len(np.unique(column)) for column in compress(columns, ~are_flat)])
    for value in np.unique(medians[are_flat]):
        # Among few values, as a year's or a batch's, a new one is no surprise.
        if n_values <= FEW_VALUES and value > 0 and not re.fullmatch("99+", f"{value:.15g}"):
            continue
        shares = _shares(columns, np.full(len(columns), value))
        if np.median(shares[~are_flat]) < 1 - _THROUGHOUT:
            codes[shares >= _THROUGHOUT] = value
    return codes


def _shares(columns: list[Floats], values: Floats) -> Floats:
    pairs = zip(columns, values, strict=True)
    return np.array([np.count_nonzero(column == value) / len(column) for column, value in pairs])


def _factors(columns: list[Floats], n_cells: Floats, votes: Floats) -> Floats:
    """Return the factor by which a shard's cells are too large, or NaN where it agrees.

    A unit shifts the logarithm of every size alike, so shards are compared by its mean.
    """
    factors = np.full(len(columns), np.nan)
    logs = [np.sort(np.log(np.abs(column[column != 0]))) for column in columns]
    n_sizes = n_cells * [len(own) / len(column) for own, column in zip(logs, columns, strict=True)]
    heard = np.flatnonzero((n_sizes >= _FEWEST_CELLS) & (votes > 0))
    if len(heard) < 3:  # Of two that differ, either may be right.
        return factors
    levels, votes = np.array([_trimmed_mean(logs[at]) for at in heard]), votes[heard]
    if np.ptp(levels) < np.log(_LEAST_FACTOR):
        return factors
    if len(np.unique(np.concatenate(columns))) <= FEW_VALUES:  # Grades and months have no unit.
        return factors
    deviations = [np.abs(logs[at] - level).mean() for at, level in zip(heard, levels, strict=True)]
    spreads = np.sqrt(np.pi / 2) * np.array(deviations)
    spread = max(float(np.median(spreads)), _FLAT)
    sizes = n_sizes[heard] / spread**2

    def offsets(kept: Flags | None) -> Floats:
        return levels - weighted_median(levels, votes if kept is None else votes * kept)

    is_varied = weighted_median(sizes * offsets(None) ** 2, votes) > _OVERDISPERSED
    describes_shards = weighted_median(np.abs(offsets(None)), votes) > spread or spread == _FLAT
    least = float(np.log(_LEAST_FACTOR_OF_A_TRAIT if describes_shards else _LEAST_FACTOR))
    everyone = np.ones(len(heard))
    test = Homogeneity(everyone, sizes, votes, everyone > 0, negligible=least)
    agree = test.agreeing(lambda kept: sizes * offsets(kept) ** 2)
    if is_varied:
        gaps = np.abs(levels[~agree, None] - levels[agree]).min(axis=1)
        agree[~agree] = gaps < np.maximum(_APART * spreads[~agree].clip(spread), least)
    with np.errstate(over="ignore"):
        factors[heard[~agree]] = np.exp(offsets(agree)[~agree])
    return factors


def _trimmed_mean(ordered: Floats) -> float:
    n_dropped = int(_TRIMMED * len(ordered))
    return float(ordered[n_dropped : len(ordered) - n_dropped].mean())
