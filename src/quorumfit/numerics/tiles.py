"""What the kernels need of the processor, and Numba does not give: register tiles, and prefetching.

BLAS packs its operands for large, square matrices. Ours have few columns, and want only some of
their rows, so the dense products of a pass are built on a tile of our own (Goto and van de Geijn,
2008). It is written in LLVM's vectors, which compile on any processor. The intrinsics can be
called only from kernels, and check no bounds.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel

#: A tile's side. Eight sums in flight keep two multipliers busy, and fit in any register file.
TILE = 8
_CACHE_LINE = 64
_INDEX = ir.IntType(32)
_intrinsic: Any = extending.intrinsic  # Its stubs count the typing context as an argument.


@kernel()
def padded(size: int) -> int:
    """Round up to whole tiles."""
    return -(-size // TILE) * TILE


@kernel()
def aligned_zeros(n_rows: int, n_columns: int) -> Floats:
    """Return a matrix that starts on a cache line. A vector across two lines loads half as fast."""
    cells = np.zeros(n_rows * n_columns + TILE)
    start = -np.intp(cells.ctypes.data) % _CACHE_LINE // 8
    return cells[start : start + n_rows * n_columns].reshape(n_rows, n_columns)


@_intrinsic
def add_tile(_: Any, left: Any, right: Any, out: Any, row: Any, column: Any, depth: Any) -> Any:
    """Add the tile at (row, column) of left[:, :depth] @ right[:depth] to the same tile of `out`.

    The tile must lie within `out`, whose rows are contiguous, as `right`'s are.
    """
    if right.layout == out.layout == "C" and left.dtype == right.dtype == out.dtype == types.f8:
        return types.void(left, right, out, types.intp, types.intp, types.intp), _emit_tile
    return None


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    lanes = TILE if "+avx512f" in context.codegen().magic_tuple()[2] else TILE // 2
    left, right, out, row, column, depth = arguments
    left, right, out = (
        _Matrix(context, builder, *pair)
        for pair in zip(signature.args, arguments[:3], strict=False)
    )
    rows = _onwards(builder, row)
    for start in _onwards(builder, column)[::lanes]:
        sums = [cgutils.alloca_once_value(builder, out.load(one, start, lanes)) for one in rows]
        with cgutils.for_range(builder, depth) as loop:
            values = right.load(loop.index, start, lanes)
            for one, total in zip(rows, sums, strict=True):
                factor = _shuffled(builder, [left.load(one, loop.index, 1)] * 2, [0] * lanes)
                product = builder.fmul(factor, values, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for one, total in zip(rows, sums, strict=True):
            out.store(one, start, builder.load(total))


@_intrinsic
def copy_tile(_: Any, source: Any, i: Any, j: Any, out: Any, row: Any, column: Any) -> Any:
    """Copy the tile at (i, j) of a matrix whose columns are contiguous, to one whose rows are."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, i, j, right, row, column = arguments
        left, right = _Matrix(context, builder, source, left), _Matrix(context, builder, out, right)
        lines, half = [left.load(i, one, TILE) for one in _onwards(builder, j)], TILE // 2
        for _ in range(TILE.bit_length() - 1):  # Three perfect shuffles transpose eight lines.
            lines = [
                _shuffled(
                    builder,
                    lines[k // 2 :: half],
                    [k % 2 * half + q // 2 + q % 2 * TILE for q in range(TILE)],
                )
                for k in range(TILE)
            ]
        for one, line in zip(_onwards(builder, row), lines, strict=True):
            right.store(one, column, line)

    return types.void(source, types.intp, types.intp, out, types.intp, types.intp), emit


@_intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Ask for a cell to be brought into the cache, without waiting for it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cells, row, column = arguments
        cell = _Matrix(context, builder, matrix, cells).address(row, column, 1)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into the nearest cache, of data.
        builder.call(call, [builder.bitcast(cell, cgutils.voidptr_t), *map(_INDEX, (0, 3, 1))])

    return types.void(matrix, types.intp, types.intp), emit


class _Matrix:
    """Emits the loads and stores of vectors of float64, from cells that are adjacent in memory."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder, self._kind = context, builder, kind
        self._array = context.make_array(kind)(context, builder, value)

    def address(self, row: Any, column: Any, lanes: int) -> Any:
        cell = cgutils.get_item_pointer(
            self._context, self._builder, self._kind, self._array, [row, column]
        )
        vector = ir.VectorType(self._context.get_data_type(self._kind.dtype), lanes)
        return self._builder.bitcast(cell, vector.as_pointer())

    def load(self, row: Any, column: Any, lanes: int) -> Any:
        cells = self._builder.load(self.address(row, column, lanes), align=1)
        return self._builder.fpext(cells, ir.VectorType(ir.DoubleType(), lanes))

    def store(self, row: Any, column: Any, cells: Any) -> None:
        self._builder.store(cells, self.address(row, column, cells.type.count), align=1)


def _onwards(builder: Any, first: Any) -> list[Any]:
    """Return the indices along one side of a tile."""
    return [builder.add(first, first.type(offset)) for offset in range(TILE)]


def _shuffled(builder: Any, pair: list[Any], order: list[int]) -> Any:
    return builder.shuffle_vector(*pair, ir.VectorType(_INDEX, len(order))(order))
