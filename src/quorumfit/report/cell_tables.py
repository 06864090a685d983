"""The report's tables of bad cells: how many there are, and where they lie in the worst rows."""

from typing import Any

import numpy as np
import pandas as pd

from quorumfit.data.schema import Column
from quorumfit.estimators.summary import format_number
from quorumfit.kinds import Kind
from quorumfit.plots.digest import Digest, Sample
from quorumfit.report.excerpts import MAX_COLUMNS, Excerpt, excerpt

_MAX_SHARDS, _MAX_WORST = 200, 15
_SIGNS = np.array(["", "high", "low"])  # The style sheet's classes for 0, 1 and -1.


def bad_cells(kind: Kind, rows: Digest) -> Excerpt:
    """Count the bad cells, in the columns and shards that have any. The worst come first."""
    shards, counts = kind.model.shards_, rows.bad_cells
    columns, order = (_busiest(counts.sum(axis=axis)) for axis in (0, 1))
    if len(shards) == 1 or order.tolist() == [len(shards)]:  # No row's shard is known.
        order = order[:0]
    labels = ["all rows", *np.array([*map(str, shards.index), "other rows"])[order]]
    sizes = np.array([rows.n_rows, *np.append(shards.rows, np.inf)[order]])
    counts = np.vstack([counts.sum(axis=0), counts[order]])[:, columns]
    table = pd.DataFrame(
        counts, pd.Index(labels, name="shard"), [kind.cell_names[j] for j in columns]
    )
    marks = _SIGNS[(2 * counts > sizes[:, None]).astype(int)]
    return excerpt(table, _MAX_SHARDS, spell="{:,}".format, marks=marks)


def _busiest(counts: Any) -> Any:
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]


def cell_map(kind: Kind, outliers: Sample) -> Excerpt:
    """Show the worst rows with their bad cells marked. If room is short, those come first."""
    worst, schema = _worst(kind, outliers), kind.model.schema_
    block, n_numbers = worst.block, len(schema.numbers)
    numbers = [("score", worst.scores), *kind.fitted_values(block)]
    described = [*schema.targets, *schema.numbers, *schema.categories]
    values = [*block.targets.T, *block.numbers.T, *block.codes.T]
    names = [*(name for name, _ in numbers), *(column.name for column in described)]
    texts = np.array(
        [*([*map(format_number, cells)] for _, cells in numbers), *map(_spelt, described, values)],
        dtype=object,
    ).T
    signs, blamed = np.zeros(texts.shape, int), kind.blame(block, block.rows).signs
    signs[:, len(numbers) :][:, : blamed.shape[1]] = np.roll(blamed, -n_numbers, axis=1)
    order = np.arange(len(names))
    if len(names) > MAX_COLUMNS:
        need = np.where(order < len(numbers) + len(schema.targets), np.inf, abs(signs).sum(axis=0))
        order = np.argsort(-need, kind="stable")
    places = [f"{s}, {n:,}" if s else n for s, n in zip(worst.sources, worst.rows, strict=True)]
    index = pd.Index(places, name="file and row" if worst.sources[0] else "row, from 0")
    marks = np.where(texts == "", "gap", _SIGNS[signs])
    return excerpt(
        pd.DataFrame(texts, index, names).iloc[:, order], _MAX_WORST, marks=marks[:, order]
    )


def _worst(kind: Kind, outliers: Sample) -> Sample:
    """Let the suspect columns take turns, or one code for missing would fill the map."""
    rows = outliers.take(np.lexsort([outliers.positions, -outliers.scores]))
    suspects = pd.Series(kind.blame(rows.block, rows.block.rows).suspects)
    turns = suspects.groupby(suspects).cumcount().to_numpy()
    return rows.take(np.sort(turns.argsort(kind="stable")[:_MAX_WORST]))


def _spelt(column: Column, cells: Any) -> list[str]:
    def spell(value: Any) -> str:
        if column.kind == "category":
            return str(column.levels[int(value)])
        return str(np.datetime64(round(value), "s")) if column.kind == "date" else f"{value:.7g}"

    return [spell(value) if np.isfinite(value) else "" for value in cells.tolist()]
