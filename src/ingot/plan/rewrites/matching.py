"""Looking through Maps at what a value is made of."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from ingot.index import ALWAYS, Expr, Shape, dot
from ingot.ir.funcs import Func, Map, Reduce, View
from ingot.ir.fusion import domain
from ingot.ir.rewrite import rewrite, substitute, walk
from ingot.ir.values import Apply, Cast, Read, Value
from ingot.plan.fusion.inline import is_intricate

# These bound the time of a search, since a residual stream leads back through every layer.
MOST_OPENED = 32  # Maps that one search looks into
MOST_COMPARED = 6  # levels of two values


def is_openable(value: Value) -> bool:
    return isinstance(value, Read) and isinstance(value.func, Map) and value.mask is ALWAYS and not is_intricate(value)


def opened(value: Value) -> Value:
    """The same value, with an op or a read of something other than a Map at its top."""
    while is_openable(value):
        assert isinstance(value, Read)
        value = substitute(value.func.bodies[0], dict(zip(value.func.axes, value.indices, strict=True)))
    return value


def opened_where(values: Sequence[Value], matters: Callable[[Read], bool]) -> tuple[Value, ...] | None:
    """The same values, in which no read that `matters` is of a Map that can be opened. None if those are too many."""
    budget = MOST_OPENED
    while closed := [value for value in walk(values) if is_openable(value) and matters(value)]:  # type: ignore[arg-type]
        budget -= len(closed)
        if budget < 0:
            return None
        values = rewrite(values, replace={value: opened(value) for value in closed})
    return tuple(values)


def as_view(element: Value, shape: Shape) -> View | None:
    """The view of this shape that has the element, if that is a plain read."""
    if not (
        isinstance(element, Read) and element.mask is ALWAYS and not element.loaded and not element.func.dtypes[1:]
    ):
        return None
    return View(element.func, shape, element.indices)


def is_widened(value: Value) -> bool:
    """Whether it is a float that has come from a narrower one, so that a sum of such has bits to spare."""
    value = opened(value)
    return isinstance(value, Cast) and value.source.dtype.is_float and value.source.dtype.bits < value.dtype.bits


def operands(value: Value, *ops: str) -> tuple[Value, ...]:
    """What `value` applies one of these ops to, or nothing."""
    value = opened(value)
    return value.operands if isinstance(value, Apply) and value.op in ops else ()


def same(a: Value, b: Value, depth: int = MOST_COMPARED) -> bool:
    """Whether two values are provably equal, even if they are read from different Maps."""
    if a is b or (a := opened(a)) is (b := opened(b)):
        return True
    if not (depth and a.operands and type(a) is type(b) and len(a.operands) == len(b.operands)):
        return False
    alike = all(same(x, y, depth - 1) for x, y in zip(a.operands, b.operands, strict=True))
    return alike and a.rebuild(b.operands, lambda part: part) is b


def sources(*values: Value) -> Iterator[Read]:
    """The nearest reads of inputs and reductions under these values."""
    queue = [part for part in walk(values) if isinstance(part, Read)]
    for access in islice(queue, MOST_OPENED):
        if is_openable(access):
            queue += [part for part in walk([opened(access)]) if isinstance(part, Read)]
        else:
            yield access


def whole_sources(func: Reduce) -> Iterator[Read]:
    """The reads of tensors that hold one element for each of a reduction's."""
    axes = {axis for axis in domain(func) if axis.constant is None}
    return (access for access in sources(*func.elements) if access.leaves >= axes)


def main_address(func: Reduce) -> Expr | None:
    """Where a reduction finds its elements."""
    access = next(whole_sources(func), None)
    return None if access is None else dot(access.indices, access.func.layout)


def like(func: Func, **changes: Any) -> dict[str, Any]:
    """The fields of a Func that takes the place of `func`, or with `changes` of one that helps it."""
    return {key: getattr(func, key) for key in ("name", "axes", "device", "strides", "origin")} | changes
