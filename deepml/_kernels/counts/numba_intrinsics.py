"""Two steps of the CPU loops that numba's Python cannot say, written in LLVM's portable code."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from deepml._batch.tally import NAN

WINDOW = 32
_INT32 = ir.IntType(32)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Has the CPU fetch that memory while it works on. Any address is safe."""

    def emit(context: Any, code: Any, signature: Any, arguments: Any) -> None:
        pointer = code.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        fetch = code.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        code.call(fetch, [pointer, _INT32(0), _INT32(2), _INT32(1)])  # To read, into L2, as data.

    return numba.void(numba.intp), emit


@intrinsic
def argmax_in_window(_: Any, address: Any, classes: Any, mask: Any, infinity: Any) -> Any:
    """The first best of the scores at `address`, or NAN. It reads WINDOW scores, as one vector."""
    lane = ir.IntType(mask.bitwidth)
    vector = ir.VectorType(lane, WINDOW)

    def emit(context: Any, code: Any, signature: Any, arguments: Any) -> Any:
        def everywhere(value: Any) -> Any:
            in_first_lane = code.insert_element(vector(None), value, _INT32(0))
            return code.shuffle_vector(
                in_first_lane, vector(None), ir.VectorType(_INT32, WINDOW)(0)
            )

        address, classes, mask, infinity = arguments
        bits = code.load(code.inttoptr(address, vector.as_pointer()), align=1)
        # The keys of the other loops.
        magnitudes = code.and_(bits, everywhere(mask))
        negative = code.icmp_signed("<=", bits, everywhere(code.or_(infinity, code.not_(mask))))
        keys = code.select(negative, code.sub(vector(None), magnitudes), magnitudes)
        in_row = code.icmp_signed("<", vector(list(range(WINDOW))), everywhere(classes))
        keys = code.select(in_row, keys, everywhere(code.neg(mask)))

        name, kind = f"llvm.vector.reduce.smax.v{WINDOW}{lane}", ir.FunctionType(lane, [vector])
        best = code.call(cgutils.get_or_insert_function(code.module, kind, name), [keys])
        winners = code.bitcast(code.icmp_signed("==", keys, everywhere(best)), _INT32)
        first = code.cttz(winners, ir.IntType(1)(0))
        return code.select(code.icmp_signed(">", best, infinity), _INT32(NAN), first)

    return numba.int32(numba.intp, mask, mask, mask), emit
