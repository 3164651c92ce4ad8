"""Views. Each rule says where an element of the result lies in the operand, and none makes a Func."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from ingot.frontend.rules.places import Int
from ingot.frontend.scalars import Scalar, call, scalar
from ingot.frontend.site import NotLowered, Position, Site, at, axis, inserted, is_empty, lowers, replaced
from ingot.index import (
    ONE,
    ZERO,
    Expr,
    Shape,
    as_expr,
    as_shape,
    axes_of,
    dot,
    flatten,
    maximum,
    minimum,
    product,
    provably_within,
    row_major,
    unflatten,
)
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Input, View
from ingot.ir.graph import Update
from ingot.ir.values import bitcast


def _twin(op: str) -> str:
    name, separator, overload = op.partition(".")
    return f"{name}_copy{separator}{overload}"


def views(*ops: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a rule for each view op, and for its twin that copies: `permute` and `permute_copy`."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        def copied(site: Site, *args: Any, **kwargs: Any) -> Any:
            viewed = rule(site, *args, **kwargs)
            parts = viewed if isinstance(viewed, list) else [viewed]
            copies = [site.map(partial(at, part), result) for result, part in enumerate(parts)]
            return copies if isinstance(viewed, list) else copies[0]

        lowers(*map(_twin, ops))(copied)
        return lowers(*ops)(rule)

    return register


@lowers("_unsafe_view", "lift_fresh")
@views("_reshape_alias", "alias", "detach", "squeeze", "unsqueeze")
def reshape(site: Site, x: View, *_: Any) -> View:
    return site.view(x, lambda _: _same_position(x.shape, site.shape))


@views("view.default")
def view(site: Site, x: View, size: Sequence[Int]) -> View:
    """A write through a reshape ends by reshaping back, which the algebra misses if it takes `n // k * k == n`."""
    func = x.func
    is_written = isinstance(func, Input) and isinstance(func.handle, Update) and func.layout == row_major(func.shape)
    if is_written and as_shape(size) == func.shape and x.indices == _same_position(func.shape, x.shape):
        return View.of(func)
    return site.view(x, lambda _: _same_position(x.shape, site.shape))


@lru_cache(maxsize=1 << 10)
def _same_position(old: Shape, new: Shape) -> Position:
    """The coordinates in `old` of the element at `axes_of(new)`. Dims are matched in runs of equal size."""
    indices = [ZERO] * len(old)
    dims = [dim for dim, extent in enumerate(old) if extent is not ONE]
    axes = [axis for axis in axes_of(new) if axis.extent is not ONE]
    while dims and not is_empty(new):
        counts = {size: n for n, size in enumerate(accumulate((axis.extent for axis in axes), Expr.__mul__), 1)}
        sizes = enumerate(accumulate((old[dim] for dim in dims), Expr.__mul__), 1)
        m, n = next(((m, counts[size]) for m, size in sizes if size in counts), (len(dims), len(axes)))
        position = flatten(axes[:n], [axis.extent for axis in axes[:n]])
        for dim, index in zip(dims[:m], unflatten(position, [old[dim] for dim in dims[:m]]), strict=True):
            indices[dim] = index
        dims = dims[m:]
        axes = axes[n:]
    return tuple(indices)


def _picked(x: View, indices: Sequence[Expr]) -> list[Expr]:
    return [ZERO if extent is ONE else index for index, extent in zip(indices, x.shape, strict=True)]


@views("expand")
def expand(site: Site, x: View, size: Any, implicit: bool = False) -> View:
    return site.view(x, lambda position: _picked(x, position[len(position) - len(x.shape) :]))


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(site: Site, x: View, shape: Any, dims: Sequence[int]) -> View:
    return site.view(x, lambda position: _picked(x, [position[dim] for dim in dims]))


@views("permute")
def permute(site: Site, x: View, dims: Sequence[int]) -> View:
    order = [axis(dim, len(x.shape)) for dim in dims]
    return site.view(x, lambda position: [position[order.index(dim)] for dim in range(len(x.shape))])


@views("transpose", "t")
def transpose(site: Site, x: View, a: int = 0, b: int = -1) -> Any:
    a = axis(a, len(x.shape))
    b = axis(b, len(x.shape))
    return permute(site, x, [{a: b, b: a}.get(dim, dim) for dim in range(len(x.shape))])


def from_either_end(index: Int, extent: Expr) -> Expr:
    """A negative index counts from the end."""
    index = as_expr(index)
    return index + extent * minimum(maximum(-index, 0), 1)


def slice_start(start: Int | None, extent: Expr) -> Expr:
    """Where a slice begins. One that begins past the end is empty, so that needs no clamp."""
    return ZERO if start is None else maximum(from_either_end(start, extent), 0)


def _run(site: Site, x: View, dim: int, start: Expr, step: Int = 1, result: int = 0) -> View:
    start = ZERO if is_empty(site.results[result].shape) else start
    return site.view(x, lambda position: replaced(position, dim, start + position[dim] * step), result)


@views("slice")
def slice_(site: Site, x: View, dim: int = 0, start: Int | None = None, end: Any = None, step: Int = 1) -> View:
    dim = axis(dim, len(x.shape))
    return _run(site, x, dim, slice_start(start, x.shape[dim]), step)


@lowers("narrow_copy")
def narrow_copy(site: Site, x: View, dim: int, start: Int, length: Any) -> View:
    return site.map(partial(at, slice_(site, x, dim, start)))


@views("select")
def select(site: Site, x: View, dim: int, index: Int) -> View:
    dim = axis(dim, len(x.shape))
    return site.view(x, lambda position: inserted(position, dim, from_either_end(index, x.shape[dim])))


@lowers("unsafe_split", "unsafe_split_with_sizes")
@views("split", "split_with_sizes")
def split(site: Site, x: View, sizes: Any, dim: int = 0) -> list[View]:
    dim = axis(dim, len(x.shape))
    starts = accumulate((layout.shape[dim] for layout in site.results[:-1]), initial=ZERO)
    return [_run(site, x, dim, start, result=result) for result, start in enumerate(starts)]


@views("unbind")
def unbind(site: Site, x: View, dim: int = 0) -> list[View]:
    dim = axis(dim, len(x.shape))
    return [site.view(x, partial(inserted, dim=dim, index=as_expr(n)), n) for n in range(len(site.results))]


@views("diagonal")
def diagonal(site: Site, x: View, offset: Int = 0, dim1: int = 0, dim2: int = 1) -> View:
    rank = len(x.shape)
    starts = {axis(dim1, rank): maximum(-offset, 0), axis(dim2, rank): maximum(offset, 0)}

    def locate(position: Position) -> list[Expr]:
        others = iter(position)
        return [position[-1] + starts[dim] if dim in starts else next(others) for dim in range(rank)]

    return site.view(x, locate)


@views("unfold")
def unfold(site: Site, x: View, dim: int, size: Any, step: Int) -> View:
    dim = axis(dim, len(x.shape))
    return site.view(x, lambda i: replaced(i[:-1], dim, i[dim] * step + i[-1]) if x.shape else ())


@views("as_strided")
def as_strided(site: Site, x: View, size: Any, stride: Sequence[Int], storage_offset: Int | None = None) -> View:
    """Goes through the memory of the Func beneath, which must have no gaps."""
    func = x.func
    if isinstance(func, Input) and storage_offset is not None:
        raise NotLowered  # where an argument starts in its storage is known only at run time
    start = dot(x.indices_at((ZERO,) * len(x.shape)), func.layout) if storage_offset is None else storage_offset
    address = dot(axes_of(site.shape), as_shape(stride)) + start
    if is_empty(site.shape) or not provably_within(address, product(func.shape)):
        raise NotLowered
    order = _storage_order(func.shape, func.layout)
    found = dict(zip(order, unflatten(address, [func.shape[dim] for dim in order]), strict=True))
    return site.view(View.of(func), lambda _: [found.get(dim, ZERO) for dim in range(len(func.shape))])


def _storage_order(shape: Shape, strides: Shape) -> list[int]:
    """The dims that are longer than 1, outermost first."""
    waiting = [dim for dim, extent in enumerate(shape) if extent is not ONE]
    order: list[int] = []
    while waiting:
        stride = product(shape[dim] for dim in order)
        if (found := next((dim for dim in waiting if strides[dim] is stride), None)) is None:
            raise NotLowered
        waiting.remove(found)
        order.insert(0, found)
    return order


@lowers("view.dtype", "view_copy.dtype")
def reinterpret(site: Site, x: View, dtype: Any) -> View:
    """A copy of the bits, little end first. Functional graphs never write through it, so none can tell."""
    if DType.BOOL in (x.dtype, site.dtype):
        raise NotLowered
    old, new = (DType(f"uint{each.bits}") for each in (x.dtype, site.dtype))

    def bits(position: Position) -> Scalar:
        return Scalar(bitcast(at(x, position).value, old))

    def body(position: Position) -> Scalar:
        if old is new:
            return bits(position)
        *row, last = position
        if old.bits > new.bits:
            count = old.bits // new.bits
            return call("shr", bits((*row, last // count)), last % count * new.bits).to(new)
        count = new.bits // old.bits
        result = scalar(0, new)
        for part in range(count):
            result |= call("shl", bits((*row, last * count + part)).to(new), part * old.bits)
        return result

    return site.map(lambda position: Scalar(bitcast(body(position).value, site.dtype)))
