"""Simplifies the work between attention's products, with the freedom that docs/numerics.md gives its inside.

Scores stay in float32, constant factors are gathered, and comparisons of positions become predicates, which the index
algebra can reason about.
"""

import math
from collections.abc import Callable, Collection

from ingot.index import Expr, Loaded, Var, as_expr, at_most, equal, less
from ingot.ir.dtypes import DType
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import (
    FALSE,
    TRUE,
    Apply,
    Cast,
    Const,
    Holds,
    IndexValue,
    Value,
    apply,
    cast,
    const,
    index_value,
    select,
    truth,
)

F32 = DType.F32
NO_WEIGHT = const(-math.inf, F32)


class Simplifier:
    def __init__(self, is_product: Callable[[Value], bool], tile: frozenset[Var], dtype: DType) -> None:
        """`dtype` is that of the products' operands."""
        self.is_product = is_product
        self.tile = tile
        self.dtype = dtype
        self._is_score: dict[Value, bool] = {}

    def __call__(self, value: Value) -> Value:
        return rewrite([value], lambda _, new: self._simplest(new))[0]

    def is_score(self, value: Value) -> bool:
        """Whether it is computed from a product."""
        for each in walk([value], lambda inner: inner not in self._is_score):
            if each not in self._is_score:
                self._is_score[each] = self.is_product(each) or any(self._is_score[part] for part in each.children)
        return self._is_score[value]

    def _simplest(self, value: Value) -> Value:
        if not isinstance(value, Apply | Cast):
            return value
        if self.is_score(value):
            return self._of_score(value)
        position = as_index(value)
        return self._of_mask(_through_choice(value)) if position is None else index_value(position, value.dtype)

    def _of_score(self, value: Value) -> Value:
        match value:
            case Cast(Apply("select", (condition, a, b)), DType.F32):
                return select(condition, self._simplest(cast(a, F32)), self._simplest(cast(b, F32)))
            case Cast(Cast(source, half), DType.F32) if half.is_half and source.dtype is F32:
                # In float16, a score survives the addition of the least number unless that is rounded.
                return value if half is DType.F16 and isinstance(source, Apply) and source.op == "add" else source
            case Apply("div", (a, Const() as b)) if 1e-30 < abs(b.value) < 1e30:
                return self._of_score(apply("mul", a, const(1 / b.value, b.dtype)))
            case Apply("mul" | "add", (Const() as a, b)):
                return self._simplest(apply(value.op, b, a))
            case Apply("mul", (Apply("mul", (a, Const() as b)), Const() as c)) if 1e-30 < abs(b.value * c.value) < 1e30:
                return apply("mul", a, apply("mul", b, c))
            case Apply("add", (a, Const(value=0))):
                return a
            case Apply("tanh", (a,), DType.F32) if self.dtype is DType.BF16:
                return apply("fast_tanh", a)
        return value

    def _of_mask(self, value: Value) -> Value:
        match value:
            case Apply("select", (condition, shown, other)) if other is FALSE:  # as `tril` and `triu` are
                return self._of_mask(apply("and", condition, shown))
            case Apply("and", (Holds(a), Holds(b))):
                return truth(a & b)
            case Apply("not", (Holds(predicate),)) if len(predicate.margins) == 1:
                return truth(less(predicate.margins[0], 0))
            case Apply("not", (Apply("not", (a,)),)):
                return a
            case Apply("lt" | "le", (Apply("abs", (a,)), b)) if as_index(a) is not None:
                sides = (self._of_mask(apply(value.op, each, b)) for each in (a, apply("neg", a)))
                return self._of_mask(apply("and", *sides))
            case Apply("lt" | "le" | "eq", (a, b)) if a.dtype.is_signed:
                left = as_index(a)
                right = as_index(b)
                if left is None and right is not None:
                    left = self._as_bound(a, right)
                elif right is None and left is not None:
                    right = self._as_bound(b, left)
                if left is not None and right is not None:
                    return truth({"lt": less, "le": at_most, "eq": equal}[value.op](left, right))
        return value

    def _as_bound(self, value: Value, position: Expr) -> Expr | None:
        """A number from data that is the same for a whole tile, as a cache's length is. It compares like its clamp."""
        if not self.tile.isdisjoint(value.leaves) or not -(2**30) < position.lo <= position.hi < 2**30:
            return None
        least = int(position.lo) - 1
        most = int(position.hi) + 1
        clamped = apply("min", apply("max", cast(value, DType.I64), const(least, DType.I64)), const(most, DType.I64))
        return (
            Loaded(apply("sub", cast(clamped, DType.I32), const(least, DType.I32)), as_expr(most - least + 1)) + least
        )


def _through_choice(value: Value) -> Value:
    """f(select(c, a, b)) is select(c, f(a), f(b)), which folds where `a` and `b` are constants."""
    varying = [operand for operand in value.operands if not isinstance(operand, Const)]
    match varying:
        case [Apply("select", (condition, Const() as a, Const() as b)) as choice]:
            pass
        case [Cast(source=condition) as choice] if condition.dtype is DType.BOOL:
            a = const(1, choice.dtype)
            b = const(0, choice.dtype)
        case _:
            return value
    chosen, other = (rewrite([value], replace={choice: each})[0] for each in (a, b))
    if (chosen, other) == (TRUE, FALSE):
        return condition
    return apply("not", condition) if (chosen, other) == (FALSE, TRUE) else select(condition, chosen, other)


def as_index(value: Value) -> Expr | None:
    """An integer that is made of positions alone, unless it could wrap."""
    found: Expr | None = None
    match value:
        case Const() if value.dtype.is_integer:
            found = as_expr(value.value)
        case IndexValue(expr):
            found = expr
        case Cast(source) if value.dtype.is_signed:
            found = as_index(source)
        case Apply("neg", (a,)) if (inner := as_index(a)) is not None:
            found = -inner
        case Apply("add" | "sub" | "mul", (a, b)):
            left = as_index(a)
            right = as_index(b)
            if left is not None and right is not None:
                found = left + right if value.op == "add" else left - right if value.op == "sub" else left * right
        case Apply("quot" | "rem", (a, Const() as b)) if b.value > 0 and (left := as_index(a)) is not None:
            if left.lo >= 0:
                found = left // int(b.value) if value.op == "quot" else left % int(b.value)
    if found is None or not value.dtype.is_signed:
        return None
    is_size = value.dtype is DType.I64 and math.isinf(found.magnitude)  # which no tensor makes that large
    return found if is_size or found.magnitude <= min(value.dtype.highest, 2**40) else None


def peel_scale(score: Value) -> tuple[Value, float]:
    """A positive factor, which commutes with the maximum and so can join the exponential's own."""
    match score:
        case Apply("mul", (unscaled, Const() as scale)) if 1e-30 < scale.value < 1e30:
            return unscaled, scale.value
        case Apply("select", (condition, chosen, other)) if other is NO_WEIGHT:
            unscaled, factor = peel_scale(chosen)
            return select(condition, unscaled, other), factor
    return score, 1.0


def split_factor(value: Value, scaled: Collection[Value], columns: Var) -> tuple[Value, Value] | None:
    """`value` as a part that does not depend on the `scaled` values, and a factor that is the same in each column.

    That takes a softmax's normaliser out of the sum that follows it.
    """
    one = const(1, F32)
    if value not in scaled:
        return value, one
    if columns not in value.leaves:
        return const(1, value.dtype), cast(value, F32)
    match value:
        case Cast(source) if value.dtype.is_float and (parts := split_factor(source, scaled, columns)):
            return cast(parts[0], value.dtype), parts[1]
        case Apply("mul", (a, b)):
            left = split_factor(a, scaled, columns)
            right = split_factor(b, scaled, columns)
            return left and right and (apply("mul", left[0], right[0]), apply("mul", left[1], right[1]))
        case Apply("div", (a, b)) if columns not in b.leaves and (parts := split_factor(a, scaled, columns)):
            return parts[0], apply("div", parts[1], cast(b, F32))
        case Apply("select", (condition, a, Const(value=0) as zero)) if condition not in scaled:
            parts = split_factor(a, scaled, columns)
            return parts and (select(condition, parts[0], zero), parts[1])
    return None


def vanishes_with(value: Value, weights: Collection[Value]) -> bool:
    """Whether it is zero wherever these weights are. What it multiplies them by need not be looked at."""
    zero = set(weights)
    for each in walk([value]):
        match each:
            case Const(value=0):
                zero.add(each)
            case Cast(a) | Apply("neg", (a,)) | Apply("div", (a, _)) if a in zero:
                zero.add(each)
            case Apply("mul", (a, b)) if a in zero or b in zero:
                zero.add(each)
            case Apply("add" | "sub", (a, b)) | Apply("select", (_, a, b)) if a in zero and b in zero:
                zero.add(each)
            case Apply("fma", (a, b, c)) if (a in zero or b in zero) and c in zero:
                zero.add(each)
    return value in zero
