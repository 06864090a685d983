"""BLAS's symmetric product inside a kernel, where `np.dot` would do twice the work."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

# Called by name rather than by address, the routine leaves its callers cacheable.
_SYMBOL = "quorumfit_dsyrk"
binding.add_symbol(_SYMBOL, get_cython_function_address("scipy.linalg.cython_blas", "dsyrk"))


@intrinsic
def add_outer_products(typing_context: Any, panel: Any, n_rows: Any, gram: Any) -> Any:
    """Add panel[:n_rows]ᵀ panel[:n_rows] to the lower triangle of gram's leading block.

    Both arrays are C-ordered float64, which Fortran sees transposed.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, sums = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 2)
        )

        def by_address(value: Any) -> Any:
            return cgutils.alloca_once_value(builder, value)

        def size(value: Any) -> Any:
            return by_address(builder.trunc(value, cgutils.int32_t))

        width, stride = (size(builder.extract_value(array.shape, 1)) for array in (rows, sums))
        upper, plain = (by_address(cgutils.int8_t(ord(letter))) for letter in "UN")
        one = by_address(ir.DoubleType()(1.0))
        call = [
            upper,
            plain,
            width,
            size(arguments[1]),
            one,
            rows.data,
            width,
            one,
            sums.data,
            stride,
        ]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in call])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, _SYMBOL), call)

    return types.void(panel, types.intp, gram), generate
