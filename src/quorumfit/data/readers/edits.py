"""New values for some cells of a file, and how they are spelt among the old ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quorumfit.contracts import Floats, Ints


class Edit(NamedTuple):
    """New numbers for some rows of one column."""

    position: int
    rows: Ints  # ascending, from 0 within their piece
    values: Floats


@dataclass(frozen=True)
class EditedPiece:
    """Consecutive rows as `Piece.original` has them, and what is to change."""

    original: pa.Table
    edits: Sequence[Edit]


def as_stored(values: Floats, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the nearest values that a type of numbers can hold."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return values.round().clip(limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype)
    return values.astype(dtype) if dtype.kind == "f" else values


def as_typed(values: Floats, beside: pa.Array | pa.ChunkedArray, mark: str) -> pa.Array:
    """Write numbers with this decimal mark, and as percentages if the cells `beside` them are."""
    in_percent = 2 * pc.sum(pc.match_substring_regex(beside, r"%\s*$"), min_count=0).as_py()
    has_digits = pc.sum(pc.match_substring_regex(beside, r"\d"), min_count=0).as_py()
    if in_percent > has_digits:
        text = pa.array([f"{100 * value:.15g}%" for value in values.tolist()], pa.string())
    else:
        text = pa.array(values).cast(pa.string())
    return pc.replace_substring(text, ".", mark)


def replaced(column: pa.ChunkedArray, rows: Ints, new: pa.Array) -> pa.ChunkedArray:
    """Put new cells, of the column's type, in some of its rows."""
    order = np.arange(len(column))
    order[rows] = len(column) + np.arange(len(rows))
    return pa.chunked_array([*column.chunks, new]).take(order)
