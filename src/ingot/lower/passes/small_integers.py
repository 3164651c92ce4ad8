"""Cheaper ways to the same floats, where they are whole numbers made from bytes, as quantised weights are.

A GPU converts an integer at an eighth of the rate at which it adds. But the float whose bits are `MAGIC_BITS + n` is
`MAGIC + n`, so `bf16(code) - 8` is one logical op and one subtraction, and needs no rounding.
"""

import math

from ingot.ir.dtypes import DType
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Apply, Cast, Const, Value, apply, bitcast, cast, const

MAGIC = 1.5 * 2**23
MAGIC_BITS = 0x4B400000
WHOLE_UP_TO = {DType.BF16: 2**8, DType.F16: 2**11}  # each whole number up to this one is a value of the type
MOST_OFFSET = 2**16  # from MAGIC, well within the range where floats are a whole number apart


def convert_cheaply(bodies: tuple[Value, ...]) -> tuple[Value, ...]:
    ranges: dict[Value, tuple[float, float]] = {}  # of the floats that are known to be whole numbers
    offsets: dict[Value, tuple[Value, float]] = {}  # of those that are a biased float less a constant

    def unbiased(biased: Value, offset: float, known: tuple[float, float]) -> Value:
        value = apply("sub", biased, const(offset, DType.F32))
        ranges[value] = known
        offsets[value] = (biased, offset)
        return value

    def range_of(value: Value) -> tuple[float, float]:
        if isinstance(value, Const) and abs(value.value) <= MOST_OFFSET and value.value % 1 == 0:
            return value.value, value.value
        return ranges.get(value, (-math.inf, math.inf))

    def cheaper(_: Value, value: Value) -> Value:
        match value:
            case Cast(source=byte) if byte.dtype in (DType.U8, DType.I8) and value.dtype in (DType.F32, *WHOLE_UP_TO):
                op = "add" if byte.dtype.is_signed else "or"
                bits = apply(op, cast(byte, DType.I32), const(MAGIC_BITS, DType.I32))
                known = (-128, 127) if byte.dtype.is_signed else (0, 255)
                return cast(unbiased(bitcast(bits, DType.F32), MAGIC, known), value.dtype)
            case Cast(source=Cast(source=wide, dtype=half), dtype=DType.F32) if half in WHOLE_UP_TO and wide in ranges:
                return wide if max(map(abs, ranges[wide])) <= WHOLE_UP_TO[half] else value
            case Apply(op="add" | "sub", arguments=(a, b)) if a in ranges:
                (low, high) = ranges[a]
                (least, most) = range_of(b)
                least, most = (least, most) if value.op == "add" else (-most, -least)
                if max(-low - least, high + most) <= MOST_OFFSET:
                    if a in offsets and isinstance(b, Const):
                        return unbiased(offsets[a][0], offsets[a][1] - least, (low + least, high + most))
                    ranges[value] = low + least, high + most
        return value

    return rewrite(bodies, cheaper)
