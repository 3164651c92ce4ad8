"""A cheaper division by a scale, where the quotient is only rounded to 8 bits. The result keeps its bits.

A GPU divides with a reciprocal, five multiply-adds and a branch to a slow path, which even a dividend of zero takes.
Here the reciprocal is shared by all that the scale divides. There is no branch either, since a quotient that is far
outside an 8-bit float's range need not be exact.
"""

import math

from ingot.index import Var
from ingot.ir.dtypes import DType
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import Apply, Cast, Const, Value, apply, const, select

F32 = DType.F32
EXACT_RANGE = 2.0**-32, 2.0**32  # of a quotient's size. One outside it stays outside it, and keeps its sign
LEAST_USES = 4  # of a divisor by one thread: preparing it takes 10 instructions, and each use saves 4


def divide_cheaply(bodies: tuple[Value, ...], hardware: set[Var]) -> tuple[Value, ...]:
    """The bodies are in terms of loop counters, and of the `hardware` ones that tell threads apart."""
    values = walk(bodies)
    if not any(isinstance(value, Cast) and value.dtype.is_float8 for value in values):
        return bodies
    shown = set(bodies)  # the values whose every bit may matter
    for value in reversed(values):
        if not _sees_only_the_range(value) and (value in shown or not _keeps_the_range(value)):
            shown.update(value.children)

    def cheaper(old: Value, new: Value) -> Value:
        match new:
            case Apply("div", (a, b), DType.F32) if old not in shown:
                uses = math.prod(loop.extent.hi for loop in a.leaves - b.leaves - hardware if isinstance(loop, Var))
                return quotient_in_range(a, b) if uses >= LEAST_USES else new
        return new

    return rewrite(bodies, cheaper)


def _sees_only_the_range(value: Value) -> bool:
    least, most = EXACT_RANGE
    match value:
        case Apply("lt" | "le", operands):
            return any(isinstance(each, Const) and 2 * least < abs(each.value) < most / 2 for each in operands)
    return isinstance(value, Cast) and value.dtype.is_float8


def _keeps_the_range(value: Value) -> bool:
    if isinstance(value, Apply):
        return value.op in ("min", "max", "abs", "neg", "select") and value.dtype.is_float
    return isinstance(value, Cast) and value.dtype.is_float


def quotient_in_range(a: Value, b: Value) -> Value:
    """The steps of the GPU's own division, after a power of two has brought the divisor well within float32's range."""

    def number(value: float) -> Value:
        return const(value, F32)

    def unless_nan(value: Value, other: Value) -> Value:
        return select(apply("eq", value, value), value, other)

    size = apply("abs", b)
    power = select(apply("lt", size, number(1)), number(2.0**90), number(2.0**-32))
    a = apply("mul", a, apply("copysign", power, b))  # a positive divisor gets the sign of a zero right
    b = apply("mul", size, power)
    rough = apply("fast_reciprocal", b)
    error = apply("fma", apply("neg", b), rough, number(1))
    reciprocal = unless_nan(apply("fma", rough, error, rough), rough)
    first = apply("mul", a, reciprocal)
    excess = apply("fma", b, first, apply("neg", a))
    return unless_nan(apply("fma", apply("neg", excess), reciprocal, first), first)
