"""IR values with Python's operators, so that a lowering rule reads like its formula."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ingot.frontend.float8 import cast_like_eager
from ingot.index import Expr, Predicate
from ingot.ir.dtypes import DType
from ingot.ir.rewrite import masked
from ingot.ir.values import Value, apply, cast, const, index_value, select, truth

_ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


def op_for(op: str, dtype: DType) -> str:
    """Arithmetic on bools is logic."""
    return _ON_BOOLS.get(op, op) if dtype is DType.BOOL else op


def widened(dtype: DType) -> DType:
    """The type in which eager computes with elements of `dtype`."""
    return DType.F32 if dtype.is_half or dtype.is_float8 else dtype


def _operator(op: str, swapped: bool = False) -> Callable[[Scalar, Number], Scalar]:
    return (lambda a, b: call(op, b, a)) if swapped else (lambda a, b: call(op, a, b))


@dataclass(frozen=True, eq=False)
class Scalar:
    """One element. A plain number beside it takes its type."""

    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def to(self, dtype: DType) -> Scalar:
        return Scalar(cast_like_eager(self.value, dtype))

    def widen(self) -> Scalar:
        return self.to(widened(self.dtype))

    def only_if(self, mask: Predicate) -> Scalar:
        """Reads nothing, and is unspecified, where `mask` fails."""
        return Scalar(masked(self.value, mask))

    def eq(self, other: Number) -> Scalar:
        return call("eq", self, other)

    def ne(self, other: Number) -> Scalar:
        return call("ne", self, other)

    def is_nan(self) -> Scalar:
        return self.widen().ne(self.widen()) if self.dtype.is_float else scalar(False, DType.BOOL)

    def __neg__(self) -> Scalar:
        return call("neg", self)

    def __abs__(self) -> Scalar:
        return call("abs", self) if self.dtype.is_float or self.dtype.is_signed else self

    def __invert__(self) -> Scalar:
        return call("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an element has no truth value while compiling: use `where`")

    __add__ = _operator("add")
    __radd__ = _operator("add", swapped=True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swapped=True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", swapped=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", swapped=True)
    __lt__ = _operator("lt")
    __gt__ = _operator("lt", swapped=True)
    __le__ = _operator("le")
    __ge__ = _operator("le", swapped=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")


Number = Scalar | Expr | float


def scalar(number: Number, dtype: DType) -> Scalar:
    if isinstance(number, Scalar):
        return number.to(dtype)
    if isinstance(number, Expr):
        narrow = number.fits_32_bits and dtype is not DType.I64
        return Scalar(index_value(number, DType.I32 if narrow else DType.I64)).to(dtype)
    return Scalar(const(number, DType.F32 if dtype.is_float8 else dtype)).to(dtype)


def _alike(*numbers: Number) -> list[Value]:
    """All in the type of the first that has one."""
    dtype = next(number.dtype for number in numbers if isinstance(number, Scalar))
    return [(number if isinstance(number, Scalar) else scalar(number, dtype)).value for number in numbers]


def call(op: str, *operands: Number) -> Scalar:
    values = _alike(*operands)
    if op in ("lt", "le") and values[0].dtype is DType.BOOL:
        values = [cast(value, DType.U8) for value in values]
    return Scalar(apply(op_for(op, values[0].dtype), *values))


def where(condition: Scalar | Predicate, chosen: Number, other: Number) -> Scalar:
    test = truth(condition) if isinstance(condition, Predicate) else condition.value
    return Scalar(select(test, *_alike(chosen, other)))


def fma(a: Number, b: Number, c: Number) -> Scalar:
    """`a*b + c`, rounded once."""
    x, y, z = map(Scalar, _alike(a, b, c))
    return call("fma", x, y, z) if x.dtype.is_float else x * y + z


def clamp(x: Scalar, low: Number | None = None, high: Number | None = None) -> Scalar:
    x = x if low is None else call("max", x, low)
    return x if high is None else call("min", x, high)
