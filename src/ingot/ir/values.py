"""Scalar values: the interned DAG that is the body of a Func, and the right-hand side of a statement.

Build values with the lower-case constructors, which check types and fold what is known. No fold changes a result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from ingot.index import ALWAYS, NEVER, Expr, Interned, Leaf, Loaded, Predicate, as_expr, node, provably_within
from ingot.ir.dtypes import DType, convert, from_bits, to_bits
from ingot.ir.memory import Buffer
from ingot.ir.ops import BRANCHING, OPS

if TYPE_CHECKING:
    from ingot.ir.funcs import Func

Reindex = Callable[[Any], Any]  # maps an Expr to an Expr, and a Predicate to a Predicate
_serials = count()
_NO_LEAVES: frozenset[Leaf] = frozenset()


class Value(Interned):
    dtype: DType

    @property
    def operands(self) -> tuple[Value, ...]:
        return ()

    @property
    def indexing(self) -> tuple[Expr | Predicate, ...]:
        """The index expressions and predicates that this node holds itself."""
        return ()

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        """This node with other operands, and with `reindex` applied to its `indexing`."""
        return self

    def __post_init__(self) -> None:
        # Filled at birth from the operands' own, so that a deep DAG needs no recursion.
        leaves = _NO_LEAVES
        children = self.operands
        loaded: tuple[Loaded, ...] = ()
        if indexing := self.indexing:
            leaves = leaves.union(*[part.leaves for part in indexing])
            if Loaded in map(type, leaves):
                loaded = tuple(sorted((leaf for leaf in leaves if isinstance(leaf, Loaded)), key=str))
                leaves = leaves.difference(loaded).union(*(leaf.extent.leaves for leaf in loaded))
                children += tuple(leaf.source for leaf in loaded)  # type: ignore[misc]
        for child in children:
            own = child.leaves
            leaves = own if leaves <= own else leaves if own <= leaves else leaves | own
        self.__dict__.update(loaded=loaded, leaves=leaves, children=children)

    if TYPE_CHECKING:

        @property
        def loaded(self) -> tuple[Loaded, ...]:
            """The data-dependent indices in `indexing`."""

        @property
        def leaves(self) -> frozenset[Leaf]:
            """The variables and symbols that this value depends on, at any depth."""

        @property
        def children(self) -> tuple[Value, ...]:
            """Every value that must be computed first: the operands, and the sources of data-dependent indices."""

    @cached_property
    def _serial(self) -> int:
        return next(_serials)

    def __repr__(self) -> str:
        return f"%{self._serial}"


@node
class Const(Value):
    bits: int
    dtype: DType

    @cached_property
    def value(self) -> Any:
        """The Python bool, int or float."""
        return from_bits(self.bits, self.dtype).item()

    def __repr__(self) -> str:
        """Kernels are cached by their text, so it tells NaNs apart: `copysign` and a bitcast can."""
        is_odd_nan = self.value != self.value and self is not const(math.nan, self.dtype)
        return f"nan_{self.bits:x}" if is_odd_nan else repr(self.value)


@node
class Temp(Value):
    """A name for a value: bound by a `Let`, or a parameter of a combiner."""

    name: str
    dtype: DType

    def __repr__(self) -> str:
        return self.name


@node
class IndexValue(Value):
    """An index expression as an int32 or int64, which holds it without wrapping."""

    expr: Expr
    dtype: DType

    @property
    def indexing(self) -> tuple[Expr]:
        return (self.expr,)

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return index_value(reindex(self.expr), self.dtype)


@node
class Holds(Value):
    predicate: Predicate
    dtype = DType.BOOL

    @property
    def indexing(self) -> tuple[Predicate]:
        return (self.predicate,)

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return truth(reindex(self.predicate))


@node
class Apply(Value):
    """An op of the table in `ops`."""

    op: str
    arguments: tuple[Value, ...]
    dtype: DType

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return apply(self.op, *operands)


@node
class Conversion(Value):
    source: Value
    dtype: DType

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source,)


class Cast(Conversion):
    """The same number in another type, as `dtypes.convert` defines it."""

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return cast(operands[0], self.dtype)


class Bitcast(Conversion):
    """The same bits as another type of the same width. Neither type is bool."""

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return bitcast(operands[0], self.dtype)


class Masked(Value):
    """A value whose evaluation can fault, and so takes place only where `mask` holds. Elsewhere it is unspecified."""

    mask: Predicate

    def with_mask(self, mask: Predicate) -> Value:
        raise NotImplementedError


@node
class Read(Masked):
    """An element of a Func. `part` picks one result of a `Reduce` that has several."""

    func: Func
    indices: tuple[Expr, ...]
    part: int
    mask: Predicate

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["dtype"] = self.func.dtypes[self.part]  # at birth, or a long chain of copies would recurse

    @property
    def indexing(self) -> tuple[Expr | Predicate, ...]:
        return (*self.indices, self.mask)

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return read(self.func, tuple(map(reindex, self.indices)), self.part, reindex(self.mask))

    def with_mask(self, mask: Predicate) -> Value:
        return read(self.func, self.indices, self.part, mask)


@node
class Load(Masked):
    """An element of a buffer. Where the mask fails, memory is not touched and the value is zero."""

    buffer: Buffer
    index: Expr
    mask: Predicate

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype

    @property
    def indexing(self) -> tuple[Expr, Predicate]:
        return self.index, self.mask

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return load(self.buffer, reindex(self.index), reindex(self.mask))

    def with_mask(self, mask: Predicate) -> Value:
        return load(self.buffer, self.index, mask)


@node
class Checked(Masked):
    """`value` where `ok`, and zero elsewhere. Where the mask holds and `ok` does not, the launch fails with `fault`."""

    value: Value
    ok: Value
    fault: Fault
    mask: Predicate

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.value, self.ok

    @property
    def indexing(self) -> tuple[Predicate]:
        return (self.mask,)

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return checked(operands[0], operands[1], self.fault, reindex(self.mask))

    def with_mask(self, mask: Predicate) -> Value:
        return checked(self.value, self.ok, self.fault, mask)


@node
class Fault(Interned):
    """What the CPU raises when a check fails. A GPU asserts with the message."""

    error: type[Exception]
    message: str


@node
class Shuffle(Value):
    """`source` as the lane `own lane ^ distance` of this warp holds it. All 32 lanes take part."""

    source: Value
    distance: int

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.source.dtype

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source,)

    def rebuild(self, operands: tuple[Value, ...], reindex: Reindex) -> Value:
        return Shuffle(operands[0], self.distance)


def const(value: Any, dtype: DType) -> Const:
    if dtype.is_integer and isinstance(value, int):
        return Const(value % 2**dtype.bits, dtype)
    return Const(int(to_bits(convert(float(value) if isinstance(value, int) else value, dtype), dtype)), dtype)


TRUE = const(True, DType.BOOL)
FALSE = const(False, DType.BOOL)


def index_value(expr: Expr, dtype: DType = DType.I64) -> Value:
    return IndexValue(expr, dtype) if expr.constant is None else const(expr.constant, dtype)


def truth(predicate: Predicate) -> Value:
    return TRUE if predicate is ALWAYS else FALSE if predicate is NEVER else Holds(predicate)


def apply(op: str, *operands: Value) -> Value:
    entry = OPS[op]
    dtype = operands[-1].dtype
    expected = [DType.BOOL if op == "select" and at == 0 else dtype for at in range(entry.arity)]
    if dtype not in entry.accepts or [operand.dtype for operand in operands] != expected:
        raise TypeError(f"`{op}` does not take {[operand.dtype for operand in operands]}")
    result = DType.BOOL if entry.compares else dtype
    known = [operand for operand in operands if isinstance(operand, Const)]
    if len(known) == len(operands):
        with np.errstate(all="ignore"):
            return const(entry.meaning(*(from_bits(each.bits, each.dtype) for each in known)), result)
    return next(_identities(op, operands), None) or Apply(op, operands, result)


def _identities(op: str, operands: tuple[Value, ...]) -> Iterator[Value]:
    if op == "select":
        condition, chosen, other = operands
        if condition is TRUE or chosen is other:
            yield chosen
        if condition is FALSE:
            yield other
    elif op in ("add", "mul", "and", "or"):
        for value, known in (operands, operands[::-1]):
            if isinstance(known, Const) and known is _neutral(op, known.dtype):
                yield value
            if (op, known) in (("and", FALSE), ("or", TRUE)):
                yield known


def _neutral(op: str, dtype: DType) -> Const:
    return const({"add": -0.0 if dtype.is_float else 0, "mul": 1, "and": -1, "or": 0}[op], dtype)


def select(condition: Value, chosen: Value, other: Value) -> Value:
    return apply("select", condition, chosen, other)


def cast(value: Value, dtype: DType) -> Value:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const):
        return const(from_bits(value.bits, value.dtype), dtype)
    if isinstance(value, Cast) and is_exact(value.source.dtype, value.dtype):
        # An 8-bit float keeps the type that tensor cores take it in. Casting an e5m2 back would saturate an infinity.
        is_operand = value.source.dtype.is_float8 and value.dtype.is_half and dtype is DType.F32
        is_kept = is_operand or value.source.dtype is dtype is DType.E5M2
        return Cast(value, dtype) if is_kept else cast(value.source, dtype)
    if isinstance(value, Cast) and value.source.dtype is dtype and _survives_rounding(value.source, value.dtype):
        return value.source
    return Cast(value, dtype)


def _survives_rounding(value: Value, half: DType, depth: int = 3) -> bool:
    """Whether a value only picks among numbers of a 16-bit type, as a ReLU or a mask does."""
    if not (half.is_half and value.dtype.is_float):
        return False
    if isinstance(value, Const):
        return cast(cast(value, half), value.dtype) is value
    if isinstance(value, Apply) and value.op in ("select", "min", "max", "neg", "abs") and depth:
        return all(_survives_rounding(operand, half, depth - 1) for operand in value.operands[value.op == "select" :])
    return isinstance(value, Cast) and value.source.dtype is half


def is_exact(source: DType, target: DType) -> bool:
    """Whether casting widens within one kind of number, and so loses nothing."""
    if source.is_float:
        return target.is_float and target.bits > source.bits
    wider = target.is_integer and target.bits > source.bits
    return source is DType.BOOL or (wider and (target.is_signed or not source.is_signed))


def bitcast(value: Value, dtype: DType) -> Value:
    if value.dtype.bits != dtype.bits or DType.BOOL in (value.dtype, dtype):
        raise TypeError(f"cannot reinterpret {value.dtype} as {dtype}")
    if isinstance(value, Const):
        return Const(value.bits, dtype)
    return value if value.dtype is dtype else Bitcast(value, dtype)


def read(func: Func, indices: tuple[Expr, ...], part: int = 0, mask: Predicate = ALWAYS) -> Value:
    if mask is NEVER:
        return const(0, func.dtypes[part])
    indices = tuple([index if index.constant is None else as_expr(index.constant) for index in indices])
    if mask is not ALWAYS and _needs_no_mask(indices, func.shape):
        mask = ALWAYS
    return Read(func, indices, part, mask)


def _needs_no_mask(indices: tuple[Expr, ...], shape: tuple[Expr, ...]) -> bool:
    return all(provably_within(index, extent) for index, extent in zip(indices, shape, strict=True))


def load(buffer: Buffer, index: Expr, mask: Predicate = ALWAYS) -> Value:
    return const(0, buffer.dtype) if mask is NEVER else Load(buffer, index, mask)


def checked(value: Value, ok: Value, fault: Fault, mask: Predicate = ALWAYS) -> Value:
    return value if ok is TRUE else Checked(value, ok, fault, mask)


def branches_on_gpu(value: Value) -> bool:
    return isinstance(value, Apply) and value.op in BRANCHING and value.dtype.is_float
