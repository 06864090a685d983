"""What the kernels need of the processor, and Numba does not give: register tiles, and prefetching.

BLAS packs its operands for large, square matrices. Ours have few columns, and want only some of
their rows, so the dense products of a pass are built on a tile of our own (Goto and van de Geijn,
2008). It is written in LLVM's vectors, which compile on any processor.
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

    For kernels only. The tile must lie within `out`, whose rows are contiguous, as `right`'s are.
    """
    if right.layout == out.layout == "C" and left.dtype == right.dtype == out.dtype == types.f8:
        return types.void(left, right, out, types.intp, types.intp, types.intp), _emit_tile
    return None


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    lanes = TILE if "+avx512f" in context.codegen().magic_tuple()[2] else TILE // 2
    vector = ir.VectorType(ir.DoubleType(), lanes)
    left, right, out, row, column, depth = arguments
    left, right, out = zip(signature.args, (left, right, out), strict=False)

    def cell(matrix: Any, *place: Any) -> Any:
        array = context.make_array(matrix[0])(context, builder, matrix[1])
        return cgutils.get_item_pointer(context, builder, matrix[0], array, place)

    def cells(matrix: Any, *place: Any) -> Any:
        return builder.bitcast(cell(matrix, *place), vector.as_pointer())

    def broadcast(value: Any) -> Any:
        first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))

    rows = [builder.add(row, row.type(offset)) for offset in range(TILE)]
    for start in (builder.add(column, column.type(offset)) for offset in range(0, TILE, lanes)):
        targets = [cells(out, one, start) for one in rows]
        sums = [cgutils.alloca_once_value(builder, builder.load(one, align=8)) for one in targets]
        with cgutils.for_range(builder, depth) as loop:
            values = builder.load(cells(right, loop.index, start), align=8)
            for one, total in zip(rows, sums, strict=True):
                factor = broadcast(builder.load(cell(left, one, loop.index)))
                product = builder.fmul(factor, values, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for target, total in zip(targets, sums, strict=True):
            builder.store(builder.load(total), target, align=8)


@_intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Ask for a cell to be brought into the cache, without waiting for it. For kernels only."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, whole = context.make_array(matrix)(context, builder, arguments[0]), ir.IntType(32)
        cell = cgutils.get_item_pointer(context, builder, matrix, array, arguments[1:])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, whole, whole, whole])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into the nearest cache, of data.
        builder.call(call, [builder.bitcast(cell, cgutils.voidptr_t), *map(whole, (0, 3, 1))])

    return types.void(matrix, types.intp, types.intp), emit
