"""Arithmetic, comparisons, logic and math functions."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from ingot.frontend.rules.elementwise import Operand, element, floats_only, pointwise
from ingot.frontend.scalars import Number, Scalar, call, clamp, fma, scalar, where, widened
from ingot.frontend.site import NotLowered, Position, Site, at, lowers, static
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.values import Fault, bitcast, checked

ZERO_DIVISION = Fault(RuntimeError, "ZeroDivisionError")

# The four operations. They match eager bit for bit, so they follow its kernels in what is rounded first.


def _is_host_number(x: Operand) -> bool:
    return not isinstance(x, View) or (not x.shape and x.func.device == "cpu")


def _operand(site: Site, x: Operand, position: Position, scales: bool = False) -> Scalar:
    """A GPU takes a number from the host at full width. The CPU does so only for one that `scales` the other."""
    wide = widened(site.dtype)
    unrounded = _is_host_number(x) and (scales or not site.on_cpu)
    return element(x, position, wide if unrounded else site.dtype).to(wide)


def refuse_bools(site: Site, *operands: object) -> None:
    """Eager raises if a subtraction has one, but tracing does not."""
    kinds = (x.dtype if isinstance(x, View) else type(x) for x in operands)
    if not site.decomposed and any(kind is DType.BOOL or kind is bool for kind in kinds):
        raise NotLowered


def _add_scaled(site: Site, a: Operand, b: Operand, alpha: Number, sign: int) -> View:
    if sign < 0:
        refuse_bools(site, a, b)

    def body(position: Position) -> Scalar:
        x = _operand(site, a, position)
        y = _operand(site, b, position)
        if alpha == 1:
            return x + y if sign > 0 else x - y
        scale = scalar(alpha, site.dtype if site.on_cpu else x.dtype).widen()
        return fma(y, scale if sign > 0 else -scale, x)

    return site.map(body)


@lowers("add")
def add(site: Site, a: Operand, b: Operand, alpha: Number = 1) -> View:
    return _add_scaled(site, a, b, alpha, 1)


@lowers("sub")
def sub(site: Site, a: Operand, b: Operand, alpha: Number = 1) -> View:
    return _add_scaled(site, a, b, alpha, -1)


@lowers("rsub")
def rsub(site: Site, a: Operand, b: Operand, alpha: Number = 1) -> View:
    return _add_scaled(site, b, a, alpha, -1)


@lowers("mul")
def mul(site: Site, a: Operand, b: Operand) -> View:
    return site.map(lambda position: _operand(site, a, position) * _operand(site, b, position, scales=True))


@lowers("div", "true_divide")
def div(site: Site, a: Operand, b: Operand, rounding_mode: str | None = None) -> View:
    def body(position: Position) -> Scalar:
        # A dividend is rounded to the result's type wherever it comes from.
        x = element(a, position, site.dtype).widen()
        y = _operand(site, b, position, scales=True)
        if rounding_mode == "floor":
            return _floor_divide(x, _divisor(site, y))
        if not x.dtype.is_float:
            return call("quot", x, _divisor(site, y))
        if not _is_host_number(b):
            quotient = (x / y).to(site.dtype).widen()
        elif site.on_cpu:
            quotient = x / y
        else:  # eager multiplies by the reciprocal, which it takes in double precision
            quotient = x * (1 / element(b, position, DType.F64)).to(x.dtype)
        return call("trunc", quotient) if rounding_mode else quotient

    return site.map(body)


@lowers("floor_divide")
def floor_divide(site: Site, a: Operand, b: Operand) -> View:
    return div(site, a, b, "floor")


def _divisor(site: Site, y: Scalar) -> Scalar:
    """Only the CPU raises on an integer division by zero."""
    if y.dtype is DType.BOOL:
        raise NotLowered
    return Scalar(checked(y.value, y.ne(0).value, ZERO_DIVISION)) if site.on_cpu and y.dtype.is_integer else y


def _has_wrong_sign(remainder: Scalar, divisor: Scalar) -> Scalar:
    if not (remainder.dtype.is_float or remainder.dtype.is_signed):
        return scalar(False, DType.BOOL)
    return remainder.ne(0) & (remainder < 0).ne(divisor < 0)


def _floor_divide(x: Scalar, y: Scalar) -> Scalar:
    remainder = call("rem", x, y)
    quotient = (x - remainder) / y if x.dtype.is_float else call("quot", x, y)
    quotient = where(_has_wrong_sign(remainder, y), quotient - 1, quotient)
    if not x.dtype.is_float:
        return quotient
    # The floor of the exact quotient, as in Python: `quotient` is whole, but for the division's rounding.
    below = call("floor", quotient)
    whole = where(quotient - below > 0.5, below + 1, below)
    return where(y.eq(0), x / y, where(quotient.eq(0), call("copysign", 0, x / y), whole))


def _remainder(site: Site, a: Operand, b: Operand, floors: bool) -> View:
    def body(position: Position) -> Scalar:
        x, y = (element(operand, position, site.dtype).widen() for operand in (a, b))
        remainder = call("rem", x, _divisor(site, y))
        return where(_has_wrong_sign(remainder, y), remainder + y, remainder) if floors else remainder

    return site.map(body)


lowers("remainder")(partial(_remainder, floors=True))
lowers("fmod")(partial(_remainder, floors=False))


@pointwise("addcmul", operands=3)
def addcmul(x: Scalar, a: Scalar, b: Scalar, value: Number = 1) -> Scalar:
    return x + value * a * b


@pointwise("addcdiv", operands=3)
def addcdiv(x: Scalar, a: Scalar, b: Scalar, value: Number = 1) -> Scalar:
    return x + value * floats_only(a) / b


@pointwise("lerp", operands=2)
def lerp(start: Scalar, end: Scalar, weight: Number) -> Scalar:
    """Measures from the nearer end, so that both ends are met exactly."""
    weight = scalar(weight, start.dtype)
    near = abs(weight) < 0.5
    return fma(where(near, weight, weight - 1), end - start, where(near, start, end))


# Powers


@pointwise("pow.Tensor_Scalar")
def power(x: Scalar, exponent: Any) -> Scalar:
    if not x.dtype.is_float:
        return _repeated_product(x, static(exponent))
    if exponent in (0, 1, 2, 3, -1, -2):
        product = _repeated_product(x, abs(int(exponent)))
        return product if exponent >= 0 else 1 / product
    if exponent in (0.5, -0.5):
        return call("sqrt" if exponent > 0 else "rsqrt", x)
    return call("pow", x, exponent)


def _repeated_product(x: Scalar, count: int) -> Scalar:
    if count < 0:
        raise NotLowered
    if count == 0:
        return scalar(1, x.dtype)
    root = _repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


pointwise("pow.Tensor_Tensor", "pow.Scalar", operands=2)(lambda x, y: call("pow", floats_only(x), y))


@lowers("nextafter")
def next_after(site: Site, x: View, toward: View) -> View:
    """Floats of one sign are ordered as their bits are."""

    def body(position: Position) -> Scalar:
        a, b = (element(each, position, site.dtype) for each in (x, toward))
        whole = DType(f"int{site.dtype.bits}")
        start = floats_only(a.widen())
        end = b.widen()
        bits, target = (Scalar(bitcast(each.value, whole)) for each in (a, b))
        stepped = where((start < end).eq(start > 0), bits + 1, bits - 1)
        moved = Scalar(bitcast(where(start.eq(0), target & whole.lowest | 1, stepped).value, site.dtype))
        return where(start.is_nan() | end.is_nan(), math.nan, where(start.eq(end), b, moved))

    return site.map(body)


# Functions that the IR has under the same name

_FUNCTIONS = "sqrt rsqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
for _name in (*_FUNCTIONS.split(), "erf", "erfc", "neg"):
    pointwise(_name)(partial(call, _name))
for _name in ("atan2", "copysign"):
    pointwise(_name, operands=2)(partial(call, _name))


@lowers("exp2")
def exp2(site: Site, x: View) -> View:
    """A decomposition uses base 2 only where its result has 16 bits."""
    op = "fast_exp2" if site.decomposed and site.dtype is DType.F32 else "exp2"
    return site.map(lambda position: call(op, element(x, position, site.dtype).widen()))


def _to_whole(op: str, x: Scalar) -> Scalar:
    return call(op, x) if x.dtype.is_float else x


for _name in ("floor", "ceil", "trunc", "round"):
    pointwise(f"{_name}.default")(partial(_to_whole, _name))


@pointwise("round.decimals")
def round_decimals(x: Scalar, decimals: int) -> Scalar:
    scale = float(f"1e{abs(static(decimals))}")  # which overflows to infinity, where a power would raise
    return call("round", floats_only(x) * scale) / scale if decimals >= 0 else call("round", x / scale) * scale


pointwise("abs")(abs)
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("frac")(lambda x: x - call("trunc", floats_only(x)))
pointwise("sign", "sgn")(lambda x: x if x.dtype is DType.BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
pointwise("deg2rad")(lambda x: x * (math.pi / 180))
pointwise("rad2deg")(lambda x: x * (180 / math.pi))
pointwise("sinc")(lambda x: where(x.eq(0), 1, call("sin", math.pi * x) / (math.pi * x)))
pointwise("angle")(lambda x: where(x.is_nan(), x, (x < 0).to(x.dtype) * math.pi))
pointwise("heaviside", operands=2)(lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)))
pointwise("special_entr")(lambda x: where(x < 0, -math.inf, where(x.eq(0), 0, -x * call("log", x))))


def _times_log(log: str, x: Scalar, y: Scalar) -> Scalar:
    return where(x.eq(0) & ~y.is_nan(), 0, x * call(log, y))


pointwise("xlogy", operands=2)(partial(_times_log, "log"))
pointwise("special_xlog1py", operands=2)(partial(_times_log, "log1p"))


def log_of_sum(exp: str, scale: float, a: Scalar, b: Scalar) -> Scalar:
    total = call("max", a, b) + call("log1p", call(exp, -abs(a - b))) * scale
    return where(a.eq(b) & is_infinite(a), a, total)


pointwise("logaddexp", operands=2)(partial(log_of_sum, "exp", 1.0))
pointwise("logaddexp2", operands=2)(partial(log_of_sum, "exp2", math.log2(math.e)))


@pointwise("hypot", operands=2)
def hypot(a: Scalar, b: Scalar) -> Scalar:
    """Scales by the larger side, so that no square overflows."""
    long = call("max", abs(a), abs(b))
    short = call("min", abs(a), abs(b))
    ratio = where(long.eq(0), 0, short / long)
    return where(is_infinite(a) | is_infinite(b), math.inf, long * call("sqrt", fma(ratio, ratio, 1)))


@pointwise("logit")
def logit(x: Scalar, eps: Any = None) -> Scalar:
    if eps is not None and static(eps) >= 0:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return call("log", x / (1 - x))


# Extremes and choices

pointwise("maximum", "max.other", "clamp_min", operands=2)(partial(call, "max"))
pointwise("minimum", "min.other", "clamp_max", operands=2)(partial(call, "min"))
pointwise("fmax", operands=2)(lambda a, b: where(b.is_nan() | (a > b), a, b))
pointwise("fmin", operands=2)(lambda a, b: where(b.is_nan() | (a < b), a, b))
pointwise("clamp", operands=3)(clamp)


@lowers("where.self")
def choose(site: Site, condition: View, a: Operand, b: Operand) -> View:
    return site.map(lambda i: where(at(condition, i).to(DType.BOOL), *(element(x, i, site.dtype) for x in (a, b))))


_LARGEST = {DType.F16: 65504.0, DType.BF16: (2 - 2**-7) * 2.0**127, DType.F32: (2 - 2**-23) * 2.0**127}


@lowers("nan_to_num")
def nan_to_num(site: Site, x: View, nan: Any = None, posinf: Any = None, neginf: Any = None) -> View:
    largest = _LARGEST.get(site.dtype, math.nextafter(math.inf, 0))

    def body(position: Position) -> Scalar:
        value = result = at(x, position).widen()
        if value.dtype.is_float:
            cases = (
                (value.is_nan(), nan, 0),
                (value.eq(math.inf), posinf, largest),
                (value.eq(-math.inf), neginf, -largest),
            )
            for applies, given, default in cases:
                result = where(applies, scalar(default if given is None else given, value.dtype), result)
        return result

    return site.map(body)


# Comparisons and logic

_COMPARISONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "eq": Scalar.eq,
    "ne": Scalar.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
for _name, _compare in _COMPARISONS.items():
    pointwise(_name, operands=2, compares=True)(_compare)


def _equals_float(x: Scalar, number: float) -> Scalar:
    return x.eq(number) if x.dtype.is_float else scalar(False, DType.BOOL)


@pointwise("isinf", compares=True)
def is_infinite(x: Scalar) -> Scalar:
    return _equals_float(abs(x), math.inf)


pointwise("isnan", compares=True)(Scalar.is_nan)
pointwise("isposinf", compares=True)(partial(_equals_float, number=math.inf))
pointwise("isneginf", compares=True)(partial(_equals_float, number=-math.inf))
pointwise("signbit", compares=True)(lambda x: (call("copysign", 1, x) if x.dtype.is_float else x) < 0)

# A logical op is the bitwise one in its result's type, which is bool.
pointwise("bitwise_not", "logical_not")(operator.invert)
for _name in ("and", "or", "xor"):
    pointwise(f"bitwise_{_name}", f"logical_{_name}", f"__{_name}__", operands=2)(partial(call, _name))


def _shift(op: str, x: Scalar, count: Scalar) -> Scalar:
    """A count that is negative or too large shifts every bit out."""
    if not x.dtype.is_integer:
        raise NotLowered
    beyond = call("shr", x, x.dtype.bits - 1) if op == "shr" and x.dtype.is_signed else 0
    return where((count >= 0) & (count < x.dtype.bits), call(op, x, count), beyond)


pointwise("bitwise_left_shift", "__lshift__", operands=2)(partial(_shift, "shl"))
pointwise("bitwise_right_shift", "__rshift__", operands=2)(partial(_shift, "shr"))
