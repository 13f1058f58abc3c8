"""What compiled code does with a word of 64 bits. Each is a few instructions that numba lacks."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# numba turns a mix of signed and unsigned integers into floats, so constants need the type too.
NONE, ONE, LAST, ALL = np.uint64(0), np.uint64(1), np.uint64(63), ~np.uint64(0)


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The place of the lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@intrinsic
def highest_bit(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(ir.IntType(64)(63), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.uint64), emit


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), emit


@intrinsic
def equal_bits(_: Any, values: Any, start: Any, value: Any) -> Any:
    """Bit i says whether `values[start + i] == value`. All 64 integers must exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, first, wanted = args
        vector = ir.VectorType(wanted.type, 64)
        data = context.make_array(values)(context, builder, array).data
        found = builder.load(
            builder.bitcast(builder.gep(data, [first]), vector.as_pointer()), align=1
        )
        single = builder.insert_element(vector(None), wanted, ir.IntType(32)(0))
        repeated = builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), 64)(None))
        return builder.bitcast(builder.icmp_unsigned("==", found, repeated), ir.IntType(64))

    return types.uint64(values, types.int64, values.dtype), emit
