"""Ops that copy elements to new places. Where an element has several possible sources, each read is masked."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from ingot.frontend.rules.elementwise import element
from ingot.frontend.rules.places import Int, if_inside
from ingot.frontend.rules.views import from_either_end, slice_start
from ingot.frontend.scalars import Number, Scalar, scalar, where
from ingot.frontend.site import NotLowered, Position, Site, at, axis, is_empty, lowers, replaced
from ingot.index import (
    ALWAYS,
    ZERO,
    Expr,
    as_expr,
    at_most,
    equal,
    flatten,
    less,
    maximum,
    minimum,
    product,
    unflatten,
    within,
)
from ingot.ir.funcs import View


def _join(site: Site, index: Expr, extents: Sequence[Expr], part: Callable[[int, Expr], Scalar]) -> Scalar:
    """Lays parts end to end along `index`, and finds the right one by bisection."""
    if len(extents) > site.costs.most_concatenated:
        raise NotLowered
    starts = list(accumulate(extents, initial=ZERO))

    def among(first: int, end: int) -> Scalar:
        if end - first == 1:
            offset = index - starts[first]
            return part(first, offset).only_if(within(offset, extents[first]))
        middle = (first + end) // 2
        return where(less(index, starts[middle]), among(first, middle), among(middle, end))

    return among(0, len(extents))


@lowers("cat")
def cat(site: Site, tensors: Sequence[View], dim: int = 0) -> View:
    dim = axis(dim, len(site.shape))
    parts = [x for x in tensors if not is_empty(x.shape)]
    if any(len(x.shape) != len(site.shape) for x in parts):
        raise NotLowered
    extents = [x.shape[dim] for x in parts]

    def body(position: Position) -> Scalar:
        def part(n: int, index: Expr) -> Scalar:
            return element(parts[n], replaced(position, dim, index), site.dtype)

        return _join(site, position[dim], extents, part)

    return site.map(body)


@lowers("stack")
def stack(site: Site, tensors: Sequence[View], dim: int = 0) -> View:
    dim = axis(dim, len(site.shape))
    extents = [as_expr(1)] * len(tensors)

    def body(position: Position) -> Scalar:
        source = replaced(position, dim)
        return _join(site, position[dim], extents, lambda n, _: element(tensors[n], source, site.dtype))

    return site.map(body)


@lowers("block_diag")
def block_diag(site: Site, tensors: Sequence[View]) -> View:
    shapes = [(as_expr(1),) * (2 - len(x.shape)) + x.shape for x in tensors]
    heights = [shape[0] for shape in shapes]
    lefts = list(accumulate((shape[1] for shape in shapes), initial=ZERO))

    def block(column: Expr, n: int, row: Expr) -> Scalar:
        column -= lefts[n]
        return if_inside(within(column, shapes[n][1]), element(tensors[n], (row, column), site.dtype))

    return site.map(lambda position: _join(site, position[0], heights, partial(block, position[1])))


# Padding


def _unpadded(position: Position, padding: Sequence[Int]) -> dict[int, Expr]:
    """For each padded dim, the index measured from the operand's first element."""
    return {len(position) - 1 - n: position[-1 - n] - before for n, before in enumerate(padding[::2])}


@lowers("constant_pad_nd")
def constant_pad(site: Site, x: View, padding: Sequence[Int], value: Number = 0) -> View:
    def body(position: Position) -> Scalar:
        moved = _unpadded(position, padding)
        inside = ALWAYS
        for dim, index in moved.items():
            inside &= within(index, x.shape[dim])
        source = [moved.get(dim, index) for dim, index in enumerate(position)]
        return if_inside(inside, at(x, source), scalar(value, site.dtype))

    return site.map(body)


def _pad_from_inside(fold: Callable[[Expr, Expr], Expr], site: Site, x: View, padding: Sequence[Int]) -> View:
    def body(position: Position) -> Scalar:
        moved = _unpadded(position, padding)
        return at(x, [fold(moved[dim], x.shape[dim] - 1) if dim in moved else i for dim, i in enumerate(position)])

    return site.map(body)


def _reflected(index: Expr, last: Expr) -> Expr:
    distance = maximum(index, -index)
    return minimum(distance, 2 * last - distance)


def _clamped(index: Expr, last: Expr) -> Expr:
    return minimum(maximum(index, 0), last)


lowers(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad_from_inside, _reflected))
lowers(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad_from_inside, _clamped))

# Writes to a view, as functional graphs spell them


@lowers("slice_scatter")
def slice_scatter(
    site: Site, x: View, update: View, dim: int = 0, start: Int | None = None, end: Any = None, step: Int = 1
) -> View:
    dim = axis(dim, len(x.shape))

    def body(position: Position) -> Scalar:
        offset = position[dim] - slice_start(start, x.shape[dim])
        inside = within(offset, update.shape[dim] * step) & at_most(offset % step, 0)
        return if_inside(inside, element(update, replaced(position, dim, offset // step), site.dtype), at(x, position))

    return site.map(body)


@lowers("select_scatter")
def select_scatter(site: Site, x: View, update: View, dim: int, index: Int) -> View:
    dim = axis(dim, len(x.shape))
    chosen = from_either_end(index, x.shape[dim])
    return site.map(lambda i: where(equal(i[dim], chosen), element(update, replaced(i, dim), site.dtype), at(x, i)))


@lowers("diagonal_scatter")
def diagonal_scatter(site: Site, x: View, update: View, offset: Int = 0, dim1: int = 0, dim2: int = 1) -> View:
    dims = axis(dim1, len(x.shape)), axis(dim2, len(x.shape))

    def body(position: Position) -> Scalar:
        row, column = (position[dim] for dim in dims)
        along = row - maximum(-offset, 0)
        source = (*(index for dim, index in enumerate(position) if dim not in dims), along)
        inside = equal(column - row, offset) & within(along, update.shape[-1])
        return if_inside(inside, element(update, source, site.dtype), at(x, position))

    return site.map(body)


# Rearrangements


@lowers("tril")
def tril(site: Site, x: View, diagonal: Int = 0) -> View:
    return site.map(lambda i: where(at_most(i[-1] - i[-2], diagonal), at(x, i), 0))


@lowers("triu")
def triu(site: Site, x: View, diagonal: Int = 0) -> View:
    return site.map(lambda i: where(at_most(diagonal, i[-1] - i[-2]), at(x, i), 0))


@lowers("flip", "prims.rev")
def flip(site: Site, x: View, dims: Sequence[int]) -> View:
    flipped = {axis(dim, len(x.shape)) for dim in dims}
    return site.map(lambda p: at(x, [x.shape[dim] - 1 - i if dim in flipped else i for dim, i in enumerate(p)]))


@lowers("roll")
def roll(site: Site, x: View, shifts: Sequence[Int], dims: Sequence[int] = ()) -> View:
    def body(position: Position) -> Scalar:
        if not dims:
            return at(x, unflatten((flatten(position, x.shape) - shifts[0]) % product(x.shape), x.shape))
        for shift, dim in zip(shifts, dims, strict=True):
            dim = axis(dim, len(x.shape))
            position = replaced(position, dim, (position[dim] - shift) % x.shape[dim]) if x.shape else ()
        return at(x, position)

    return site.map(body)


@lowers("repeat")
def repeat(site: Site, x: View, repeats: Any) -> View:
    added = len(site.shape) - len(x.shape)
    return site.map(lambda position: at(x, [i % n for i, n in zip(position[added:], x.shape, strict=True)]))
