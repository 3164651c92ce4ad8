"""The weights of a softmax inside attention, in the two forms that the compiler knows them by.

The front end uses them only there, so they also mark where docs/numerics.md gives the compiler its freedom.
"""

import math
from collections.abc import Set

from ingot.ir.dtypes import DType
from ingot.ir.values import Apply, Cast, Const, Value, apply, const, select

LOG2_E = math.log2(math.e)


def softmax_weight(score: Value, top: Value, scale: float = 1.0) -> Value:
    """exp(scale * (score - top)), where `top` is the largest score of the row. A row of -inf gets zeros."""
    shift = select(apply("eq", top, const(-math.inf, DType.F32)), const(0, DType.F32), top)
    return apply("fast_exp2", apply("mul", apply("sub", score, shift), const(scale * LOG2_E, DType.F32)))


def weight_parts(value: Value) -> tuple[Value, Value, float] | None:
    """What `softmax_weight` made this value of, if it did."""
    match value:
        case Apply(
            "fast_exp2", (Apply("mul", (Apply("sub", (score, Apply("select", (_, _, top)))), Const() as rate)),)
        ):
            scale = rate.value / LOG2_E
            return (score, top, scale) if scale > 0 and softmax_weight(score, top, scale) is value else None
    return None


def softmax_probability(score: Value, offset: Value, scale: float = 1.0) -> Value:
    """exp(scale * score - lse), where `offset` is the row's log-sum-exp times -log2(e). It is finite."""
    return apply("fast_exp2", apply("fma", score, const(scale * LOG2_E, DType.F32), offset))


def probability_parts(value: Value) -> tuple[Value, Value, float] | None:
    """What `softmax_probability` made this value of, if it did."""
    match value:
        case Apply("fast_exp2", (Apply("fma", (score, Const() as rate, offset)),)) if rate.value > 0:
            return score, offset, rate.value / LOG2_E
    return None


def is_weight(value: Value) -> bool:
    return (weight_parts(value) or probability_parts(value)) is not None


def keeps_proportion(value: Value, proportional: Set[Value], dependent: Set[Value]) -> bool:
    """Whether a value scales with a softmax's maximum as a weight does, given which of its operands do.

    The others must not be `dependent` on that maximum at all.
    """

    def is_zero_or_proportional(part: Value) -> bool:
        return part in proportional or (isinstance(part, Const) and part.value == 0)

    match value:
        case Cast(source=source):  # the inside of attention may round before it normalises
            return source in proportional and value.dtype.is_float
        case Apply("mul", (a, b)):
            return (a in proportional and b not in dependent) or (b in proportional and a not in dependent)
        case Apply("select", (condition, *choices)):
            return condition not in dependent and all(map(is_zero_or_proportional, choices))
    return False
