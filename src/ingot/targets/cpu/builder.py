"""Writes the body of one LLVM function as text.

A `Reg` is a scalar or a vector, and a scalar is broadcast when it meets a vector. So the same printer code serves
both, and whatever does not depend on the lane stays scalar. No instruction carries a flag that could make poison or
license a rewrite that changes a result.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from ingot.ir.dtypes import DType
from ingot.targets.cpu.isa import Isa

# Nothing computes on a float of 16 or 8 bits, so it travels as its bits.
_ELEMENTS = {dtype: f"i{dtype.bits}" for dtype in DType} | {DType.BOOL: "i1", DType.F32: "float", DType.F64: "double"}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_of(dtype: DType, lanes: int = 1) -> str:
    return vector_of(_ELEMENTS[dtype], lanes)


def _literal(number: float, dtype: DType) -> str:
    if dtype is DType.F32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    if dtype in (DType.F32, DType.F64):
        return "0x" + struct.pack(">d", number).hex().upper()
    if dtype is DType.BOOL:
        return "true" if number else "false"
    sign = 1 << dtype.bits - 1
    return str((int(number) + sign) % (2 * sign) - sign)


@dataclass(slots=True, eq=False)
class Reg:
    """A value in SSA form. Its operators write instructions, and take Python numbers as constants of its type."""

    builder: Builder
    name: str
    dtype: DType
    lanes: int = 1
    known: float | None = None  # the number in every lane, for a constant

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the name of an intrinsic spells it."""
        element = {DType.F32: "f32", DType.F64: "f64"}.get(self.dtype, _ELEMENTS[self.dtype])
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no truth value at compile time")

    def like(self, other: Operand) -> Reg:
        return other if isinstance(other, Reg) else self.builder.constant(other, self.dtype)

    def spread(self, lanes: int) -> Reg:
        if self.lanes == lanes:
            return self
        if self.known is not None:
            return replace(self, name=f"splat ({self})", lanes=lanes)
        one = f"<1 x {self.type}>"
        packed = self.builder.assign(f"insertelement {one} poison, {self}, i32 0")
        return self._new(f"shufflevector {one} {packed}, {one} poison, <{lanes} x i32> zeroinitializer", lanes=lanes)

    def shuffle(self, picks: Sequence[int], other: Reg | None = None) -> Reg:
        """The lanes `picks` of this vector followed by `other`."""
        if other is None and (self.lanes == 1 or list(picks) == list(range(self.lanes))):
            return self.spread(len(picks))
        if len(picks) == 1:
            return self._new(f"extractelement {self}, i32 {picks[0]}", lanes=1)
        order = self.builder.constants(picks, DType.I32)
        return self._new(f"shufflevector {self}, {self if other is None else other}, {order}", lanes=len(picks))

    def with_lane(self, lane: int, scalar: Reg) -> Reg:
        return scalar if self.lanes == 1 else self._new(f"insertelement {self}, {scalar}, i32 {lane}")

    def convert(self, instruction: str, dtype: DType) -> Reg:
        if _ELEMENTS[dtype] == _ELEMENTS[self.dtype]:
            return Reg(self.builder, self.name, dtype, self.lanes)
        return self._new(f"{instruction} {self} to {type_of(dtype, self.lanes)}", dtype)

    def view(self, dtype: DType) -> Reg:
        """The same bits as another type."""
        return self.convert("bitcast", dtype)

    def resize(self, dtype: DType) -> Reg:
        """An integer or bool, wrapped or extended to another integer type."""
        extend = "sext" if self.dtype.is_signed else "zext"
        return self.convert("trunc" if dtype.bits < self.dtype.bits else extend, dtype)

    def binary(self, instruction: str, other: Operand, dtype: DType | None = None) -> Reg:
        a, b = together(self, self.like(other))
        return a._new(f"{instruction} {a}, {b.name}", dtype)

    def compare(self, test: str, other: Operand) -> Reg:
        if self.dtype.is_float:
            return self.binary(f"fcmp {_FLOAT_TESTS[test]}", other, DType.BOOL)
        sign = "" if test in ("eq", "ne") else "s" if self.dtype.is_signed else "u"
        return self.binary(f"icmp {sign}{test}", other, DType.BOOL)

    def intrinsic(self, name: str, *others: Operand) -> Reg:
        """Calls `llvm.<name>`, whose operands and result share one type."""
        operands = together(self, *map(self.like, others))
        first = operands[0]
        return Reg(self.builder, self.builder.call(first.type, f"llvm.{name}.{first.suffix}", *operands), *first.shape)

    def select(self, chosen: Operand, other: Operand) -> Reg:
        """`chosen` where this holds. One of the two is a register."""
        typed = chosen if isinstance(chosen, Reg) else other
        assert isinstance(typed, Reg)
        condition, a, b = together(self, typed.like(chosen), typed.like(other))
        return a._new(f"select {condition}, {a}, {b}")

    def any(self) -> Reg:
        if self.lanes == 1:
            return self
        return Reg(self.builder, self.builder.call("i1", f"llvm.vector.reduce.or.{self.suffix}", self), DType.BOOL)

    def freeze(self) -> Reg:
        """Fixes a value that may be poison or unwritten stack memory, so that a branch or a division can use it."""
        return self._new(f"freeze {self}")

    @property
    def shape(self) -> tuple[DType, int]:
        return self.dtype, self.lanes

    def _new(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Reg:
        return Reg(self.builder, self.builder.assign(instruction), dtype or self.dtype, lanes or self.lanes)

    def __add__(self, other: Operand) -> Reg:
        return self.binary("fadd" if self.dtype.is_float else "add", other)

    def __sub__(self, other: Operand) -> Reg:
        return self.binary("fsub" if self.dtype.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Reg:
        return self.binary("fmul" if self.dtype.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Reg:
        return self.binary("fdiv", other)

    def __rsub__(self, other: float) -> Reg:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Reg:
        return self.like(other) / self

    def __neg__(self) -> Reg:
        return self._new(f"fneg {self}") if self.dtype.is_float else 0 - self

    def __abs__(self) -> Reg:
        return self.intrinsic("fabs") if self.dtype.is_float else (self < 0).select(-self, self)

    def __and__(self, other: Operand) -> Reg:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Reg:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Reg:
        return self.binary("xor", other)

    def __invert__(self) -> Reg:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Reg:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Reg:
        return self.binary("ashr" if self.dtype.is_signed else "lshr", other)

    def __lt__(self, other: Operand) -> Reg:
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> Reg:
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> Reg:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Reg:
        return self.like(other) <= self

    def equals(self, other: Operand) -> Reg:
        return self.compare("eq", other)

    def differs(self, other: Operand) -> Reg:
        return self.compare("ne", other)


Operand = Reg | float
T = TypeVar("T", Reg, None)


def together(*operands: Reg) -> list[Reg]:
    lanes = max(operand.lanes for operand in operands)
    return [operand.spread(lanes) for operand in operands]


@dataclass(frozen=True)
class Pointer:
    """The address of an element. A bool takes a byte in memory, which is the caller's business."""

    builder: Builder
    name: str
    dtype: DType
    lanes: int = 1

    def __str__(self) -> str:
        return f"{vector_of('ptr', self.lanes)} {self.name}"

    def __add__(self, offset: Reg | int) -> Pointer:
        if isinstance(offset, int):
            offset = self.builder.constant(offset, DType.I64)
        if offset.known == 0 and offset.lanes == 1:
            return self
        name = self.builder.assign(f"getelementptr {type_of(self.dtype)}, {self}, {offset}")
        return Pointer(self.builder, name, self.dtype, offset.lanes)

    def load(self, lanes: int = 1) -> Reg:
        name = self.builder.assign(f"load {type_of(self.dtype, lanes)}, {self}, align {self.dtype.size}")
        return Reg(self.builder, name, self.dtype, lanes)

    def store(self, value: Reg) -> None:
        self.builder.emit(f"store {value}, {self}, align {self.dtype.size}")


class Builder:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.declarations: dict[str, str] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._serials = count()
        self._label = "entry"

    def body(self) -> str:
        return "\n".join(["entry:", *self._allocations, *self._lines])

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._serials)}"
        self._lines.append(f"  {name} = {instruction}")
        return name

    def constant(self, number: float, dtype: DType) -> Reg:
        return Reg(self, _literal(number, dtype), dtype, 1, number)

    def constants(self, numbers: Sequence[float], dtype: DType) -> Reg:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        elements = ", ".join(f"{_ELEMENTS[dtype]} {_literal(number, dtype)}" for number in numbers)
        return Reg(self, f"<{elements}>", dtype, len(numbers))

    def opaque(self, number: Reg) -> Reg:
        """An int32 that LLVM cannot see through, but may still hoist."""
        return Reg(self, self.assign(f'call i32 asm "", "=r,0"({number}) nounwind willreturn memory(none)'), DType.I32)

    def call(self, result: str, function: str, *arguments: Reg | Pointer, attributes: str = "") -> str:
        """Calls a function from outside, and declares it."""
        types = ", ".join(a.type if isinstance(a, Reg) else vector_of("ptr", a.lanes) for a in arguments)
        self.declarations[function] = f"declare {result} @{function}({types}) {attributes}".rstrip()
        instruction = f"call {result} @{function}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.assign(instruction)
        self.emit(instruction)
        return ""

    def allocate(self, dtype: DType, size: int, alignment: int = 1) -> Pointer:
        """Stack memory, reserved at the function's entry so that LLVM can keep it in registers."""
        name = f"%stack{next(self._serials)}"
        natural = min(self.isa.vector_bytes, 1 << (max(size, 1) * dtype.size).bit_length() - 1)
        self._allocations.append(f"  {name} = alloca [{size} x {type_of(dtype)}], align {max(alignment, natural)}")
        return Pointer(self, name, dtype)

    def spill(self, value: Reg) -> Pointer:
        """A vector on the stack, where a loop can index its lanes."""
        pointer = self.allocate(*value.shape)
        pointer.store(value)
        return pointer

    @contextmanager
    def loop(self, start: Reg, stop: Reg) -> Iterator[Reg]:
        serial = next(self._serials)
        before = self._label
        top, latch, done = (f"{part}{serial}" for part in ("loop", "latch", "done"))
        self.emit(f"br {start < stop}, label %{top}, label %{done}")
        self._begin(top)
        counter = Reg(self, self.assign(f"phi i64 [{start.name}, %{before}], [%next{serial}, %{latch}]"), DType.I64)
        yield counter
        self.emit(f"br label %{latch}")
        self._begin(latch)
        following = Reg(self, f"%next{serial}", DType.I64)
        self.emit(f"{following.name} = add nsw {counter}, 1")  # it is below `stop`, so this cannot wrap
        self.emit(f"br {following < stop}, label %{top}, label %{done}")
        self._begin(done)

    def repeat(self, times: int) -> AbstractContextManager[Reg]:
        return self.loop(self.constant(0, DType.I64), self.constant(times, DType.I64))

    def branch(self, condition: Reg, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        """Runs one arm. If the arms give registers, the result is that of the arm that ran."""
        if condition.known is not None:
            return then() if condition.known else otherwise()
        serial = next(self._serials)
        self.emit(f"br {condition}, label %then{serial}, label %else{serial}")
        ends = []
        for label, arm in ((f"then{serial}", then), (f"else{serial}", otherwise)):
            self._begin(label)
            ends.append((arm(), self._label))
            self.emit(f"br label %join{serial}")
        self._begin(f"join{serial}")
        (a, after_a), (b, after_b) = ends
        if isinstance(a, Reg) and isinstance(b, Reg):
            return Reg(self, self.assign(f"phi {a.type} [{a.name}, %{after_a}], [{b.name}, %{after_b}]"), *a.shape)
        return a

    def when(self, condition: Reg, then: Callable[[], None]) -> None:
        self.branch(condition, then, lambda: None)

    def _begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label
