"""Finds matrix products, however they were spelt, and the role of each axis in each of them.

A *contraction* is a sum of `lhs * rhs` in which each side has an axis that the other lacks. An axis of `lhs` alone is
M, one of `rhs` alone is N, a summed one is K, and any other is Batch. Roles belong to a contraction, not to a fusion:

    scores[h, q, k] = sum over d of Q[h, q, d] * K[h, k, d]           Batch h,  M q,  N k,  K d
    result[h, q, e] = sum over k of P[h, q, k] * V[h, k, e]           Batch h,  M q,  N e,  K k
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from ingot.index import Var, node
from ingot.ir.combiners import Combiner, TapSum, folding
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Reduce
from ingot.ir.groups import leaves_within_group
from ingot.ir.values import Apply, Bitcast, Cast, Value, apply, bitcast, const, select


class Role(Enum):
    BATCH = "Batch"
    M = "M"
    N = "N"
    K = "K"


def to_tf32(x: Value) -> Value:
    """Rounds a float32 to the 10 bits of mantissa that tensor cores use. It also marks the user's consent to that."""
    bits = apply("add", bitcast(x, DType.U32), const(0x1000, DType.U32))
    return select(apply("eq", x, x), bitcast(apply("and", bits, const(~0x1FFF, DType.U32)), DType.F32), x)


def before_tf32(value: Value) -> Value | None:
    """What `to_tf32` made this value of, if it did."""
    if not (isinstance(value, Apply) and value.op == "select" and value.dtype is DType.F32):
        return None
    _, rounded, source = value.operands
    return source if isinstance(rounded, Bitcast) and to_tf32(source) is value else None


def unrounded(value: Value) -> Value:
    """A float32 before it went through a 16-bit float and back."""
    while isinstance(value, Cast) and isinstance(narrow := value.source, Cast) and narrow.dtype.is_half:
        if not (value.dtype is narrow.source.dtype is DType.F32):
            break
        value = narrow.source
    return value


@node
class SumInRuns(Combiner):
    """Tensor cores keep fewer bits of a sum than float32 arithmetic does, so they may add only so many terms."""

    promoted_every: int | None  # the most that they may add before float32 takes over. None is no limit

    @property
    def text(self) -> str:
        return "fast add" if self.promoted_every is None else f"add in runs of {self.promoted_every}"


@node
class Float8Sum(SumInRuns):
    """Marks the user's consent to tensor cores for 8-bit floats, whose accumulators keep about 14 bits."""


def sum_in_runs(promoted_every: int | None, kind: type[SumInRuns] = SumInRuns) -> SumInRuns:
    plain = folding("add", DType.F32)
    return kind(plain.name, plain.identity, plain.result, None, promoted_every)


def promotion_period(combiner: Combiner) -> int | None:
    return combiner.promoted_every if isinstance(combiner, SumInRuns) else None


def _widened_operands(term: Value) -> tuple[Value, Value] | None:
    """The sources of a product of two casts."""
    match term:
        case Apply(op="mul", arguments=(Cast(source=left), Cast(source=right))):
            return left, right
    return None


def split_scale(combiner: Combiner, term: Value) -> tuple[Value, Value | None]:
    """A term as its product of 8-bit floats, and the block scale that multiplies that. Any other has no scale."""
    if isinstance(combiner, Float8Sum) and isinstance(term, Apply) and term.op == "mul":
        for product, scale in (term.operands, term.operands[::-1]):
            if (pair := _widened_operands(product)) and all(side.dtype.is_float8 for side in pair):
                return product, scale
    return term, None


def factors(combiner: Combiner, elements: tuple[Value, ...]) -> tuple[Value, Value] | None:
    """The two sides of a sum of products, in types that tensor cores multiply."""
    if isinstance(combiner, TapSum):
        return None
    term, _ = split_scale(combiner, unrounded(elements[0]))
    if combiner.name == "add" and (pair := _widened_operands(term)):
        are_integers = term.dtype is DType.I32 and all(side.dtype is DType.I8 for side in pair)
        if are_integers or (isinstance(combiner, Float8Sum) and all(side.dtype.is_float8 for side in pair)):
            return pair
    if combiner.name != "add" or not isinstance(term, Apply) or term.op != "mul" or term.dtype is not DType.F32:
        return None
    left, right = term.operands
    if before_tf32(left) is not None and before_tf32(right) is not None:
        return left, right
    if isinstance(left, Cast) and isinstance(right, Cast) and left.source.dtype is right.source.dtype:
        return (left.source, right.source) if left.source.dtype.is_half else None
    return None


@dataclass(frozen=True)
class AxisRoles:
    """The axes that have each role, in the order of the sum's own."""

    batch: tuple[Var, ...]
    m: tuple[Var, ...]
    n: tuple[Var, ...]
    k: tuple[Var, ...]

    @staticmethod
    def of(lhs: Collection[object], rhs: Collection[object], kept: Sequence[Var], summed: Sequence[Var]) -> "AxisRoles":
        """`lhs` and `rhs` hold the axes that each side depends on."""
        return AxisRoles(
            batch=tuple(axis for axis in kept if (axis in lhs) == (axis in rhs)),
            m=tuple(axis for axis in kept if axis in lhs and axis not in rhs),
            n=tuple(axis for axis in kept if axis in rhs and axis not in lhs),
            k=tuple(summed),
        )

    @property
    def by_axis(self) -> dict[Var, Role]:
        groups = {Role.BATCH: self.batch, Role.M: self.m, Role.N: self.n, Role.K: self.k}
        return {axis: role for role, axes in groups.items() for axis in axes}

    def swapped(self) -> "AxisRoles":
        return AxisRoles(self.batch, self.n, self.m, self.k)


@dataclass(frozen=True)
class Contraction:
    func: Reduce
    lhs: Value
    rhs: Value
    roles: AxisRoles

    def swapped(self) -> "Contraction":
        return Contraction(self.func, self.rhs, self.lhs, self.roles.swapped())


def as_contraction(
    func: Reduce, elements: tuple[Value, ...], kept: Sequence[Var], summed: Sequence[Var]
) -> Contraction | None:
    """The reduction as tensor cores could compute it. The planner asks with a future kernel's elements and axes."""
    if (pair := factors(func.combiner, elements)) is None:
        return None
    lhs, rhs = pair
    roles = AxisRoles.of(leaves_within_group(lhs), leaves_within_group(rhs), kept, summed)
    return Contraction(func, lhs, rhs, roles) if roles.m and roles.n else None


def contractions(funcs: Iterable[Func]) -> list[Contraction]:
    """Those among a fusion's Funcs. Their sides are swapped as needed, so that no axis is M in one and N in another."""
    sums = (func for func in funcs if isinstance(func, Reduce))
    found = [each for func in sums if (each := as_contraction(func, func.elements, func.axes, func.reduced))]
    summed = {axis for each in found for axis in each.roles.k}
    settled: dict[Var, Role] = {}
    for at, each in enumerate(found):
        if _is_backwards(each.roles, settled, summed):
            found[at] = each.swapped()
        settled = found[at].roles.by_axis | settled
    return found


def _is_backwards(roles: AxisRoles, settled: dict[Var, Role], summed: set[Var]) -> bool:
    """Earlier contractions decide. Failing that, the side that outlasts a chain is M, as attention's queries are."""
    if any(settled.get(axis) is Role.N for axis in roles.m) or any(settled.get(axis) is Role.M for axis in roles.n):
        return True
    is_free = all(settled.get(axis) not in (Role.M, Role.N) for axis in roles.m + roles.n)
    return is_free and not summed.isdisjoint(roles.m) and summed.isdisjoint(roles.n)
