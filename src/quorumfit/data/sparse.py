"""SciPy's sparse matrices, which are made dense a piece at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from quorumfit.contracts import Block

#: Every round handles dense samples, and most a dense matrix with a row and a column a feature.
MAX_SPARSE_COLUMNS = 10_000
_PIECE_CELLS, _FEWEST_ROWS = 2**20, 256


def is_sparse(X: Any) -> bool:
    """Say whether X is a sparse array or matrix, without importing SciPy."""
    return hasattr(type(X), "tocsr")


def rows_a_piece(n_columns: int) -> int:
    """Return how many rows to make dense at once."""
    return max(_PIECE_CELLS // max(n_columns, 1), _FEWEST_ROWS)


class SparseRows:
    """A CSR matrix of floats, which can stand for a block's numbers until it is `densified`."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype
        if self.shape[1] > MAX_SPARSE_COLUMNS:
            raise ValueError(
                f"X is sparse with {self.shape[1]:,} columns, and the limit is "
                f"{MAX_SPARSE_COLUMNS:,}. Merge rare levels, as OneHotEncoder's min_frequency "
                "does, or reduce the columns with TruncatedSVD."
            )

    @classmethod
    def stacked(cls, parts: Iterable[Any]) -> "SparseRows":
        """Copy dense or sparse rows end to end."""
        from scipy.sparse import csr_array, vstack

        return cls(vstack([csr_array(getattr(one, "matrix", one)) for one in parts], "csr"))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "SparseRows":
        return SparseRows(self.matrix[rows])

    def dense_pieces(self) -> Iterator[NDArray[Any]]:
        """Yield the rows in order. There is one piece at least."""
        size = rows_a_piece(self.shape[1])
        for start in range(0, max(len(self), 1), size):
            yield self.matrix[start : start + size].toarray()


def densified(block: Block) -> Block:
    """Return a block whose numbers are an array. Its rows should be few."""
    numbers: Any = block.numbers
    is_dense = not isinstance(numbers, SparseRows)
    return block if is_dense else replace(block, numbers=numbers.matrix.toarray())
