"""Finds matrix products, however they were spelt, and the role of each axis.

A product is a sum of `left * right` in which each side has an axis that the other lacks. An axis of the left side alone
is M, of the right side alone N, a summed one K, and any other Batch.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum

from ingot.index import Var
from ingot.ir.combiners import Combiner
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Reduce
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


def factors(combiner: Combiner, elements: tuple[Value, ...]) -> tuple[Value, Value] | None:
    """The two sides of a sum of products, in a type that tensor cores multiply."""
    term = unrounded(elements[0])
    if combiner.name != "add" or not isinstance(term, Apply) or term.op != "mul" or term.dtype is not DType.F32:
        return None
    left, right = term.operands
    if before_tf32(left) is not None and before_tf32(right) is not None:
        return left, right
    if isinstance(left, Cast) and isinstance(right, Cast) and left.source.dtype is right.source.dtype:
        return (left.source, right.source) if left.source.dtype.is_half else None
    return None


def sides(
    left: Collection[object], right: Collection[object], kept: Iterable[Var]
) -> tuple[frozenset[Var], frozenset[Var]]:
    """The axes that only the left side depends on, and those that only the right does."""
    own = frozenset(axis for axis in kept if (axis in left) != (axis in right))
    return own.intersection(left), own.intersection(right)


@dataclass(frozen=True)
class Product:
    func: Reduce
    left: Value
    right: Value

    @property
    def roles(self) -> dict[Var, Role]:
        m, n = sides(self.left.leaves, self.right.leaves, self.func.axes)
        plain = {axis: Role.M if axis in m else Role.N if axis in n else Role.BATCH for axis in self.func.axes}
        return plain | dict.fromkeys(self.func.reduced, Role.K)

    def swapped(self) -> "Product":
        return Product(self.func, self.right, self.left)


def products(funcs: Iterable[Func]) -> list[Product]:
    """The products among some Funcs, turned so that they agree on which axes are M."""
    found: list[Product] = []
    for func in funcs:
        if not isinstance(func, Reduce) or (pair := factors(func.combiner, func.elements)) is None:
            continue
        product = Product(func, *pair)
        if all(sides(product.left.leaves, product.right.leaves, func.axes)):
            differs = found and any(product.roles.get(axis) is not found[0].roles[axis] for axis in found[0].func.axes)
            found.append(product.swapped() if differs else product)
    return found
