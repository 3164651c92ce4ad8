"""Pooling: each element of the result combines a window of the operand's last dims."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ingot.frontend.rules.places import Int, if_inside, place_type
from ingot.frontend.scalars import Scalar, call, scalar, where, widened
from ingot.frontend.site import Element, NotLowered, Position, Site, at, lowers, static
from ingot.index import (
    ALWAYS,
    Expr,
    Min,
    Predicate,
    Shape,
    as_expr,
    as_shape,
    axes_of,
    ceildiv,
    flatten,
    maximum,
    minimum,
    product,
    within,
)
from ingot.ir.combiners import Combiner, folding, keeping_first, locating, side_by_side, written_out
from ingot.ir.funcs import View

# A window that is written out makes the op elementwise for whatever surrounds it. The limit is on code size.
MOST_UNROLLED = 16


@dataclass(frozen=True)
class Window:
    """Along one dim, result `i` takes the elements `start(i) + k*dilation` for k < size, that lie in [0, end(i))."""

    size: Expr
    start: Callable[[Expr], Expr]
    end: Callable[[Expr], Expr]
    dilation: int = 1


def _tap(windows: Sequence[Window], position: Position, step: Position) -> tuple[Position, Predicate]:
    """Where one element of a position's window lies, and whether it counts."""
    rank = len(windows)
    source = list(position[:-rank])
    inside = ALWAYS
    for window, i, k in zip(windows, position[-rank:], step, strict=True):
        source.append(window.start(i) + k * window.dilation)
        end = window.end(i)
        for limit in (end.left, end.right) if isinstance(end, Min) else (end,):  # apart, one of them often folds away
            inside &= within(source[-1], limit)
    return tuple(source), inside


def _is_small(windows: Sequence[Window]) -> bool:
    return 0 < (product(window.size for window in windows).constant or 0) <= MOST_UNROLLED


def _combine(
    site: Site,
    windows: Sequence[Window],
    combiner: Combiner,
    elements: Callable[[Position, Position], Sequence[Scalar]],
) -> Sequence[Element]:
    """Combines `elements(position, source)` over each position's window."""
    sizes = tuple(window.size for window in windows)

    def state(position: Position, step: Position) -> list[Scalar]:
        source, inside = _tap(windows, position, step)
        parts = zip(elements(position, source), combiner.identity, strict=True)
        return [if_inside(inside, part, Scalar(identity)) for part, identity in parts]

    def unrolled(part: int, position: Position) -> Scalar:
        steps = axes_of(sizes, "r")
        return Scalar(written_out(combiner, [each.value for each in state(position, steps)], steps)[part])

    if _is_small(windows):
        return [partial(unrolled, part) for part in range(len(combiner.identity))]
    return site.reduce(site.shape, sizes, combiner, state)


def _sum(site: Site, windows: Sequence[Window], addend: Callable[[Position, Position], Scalar]) -> Element:
    if not site.dtype.is_float:
        raise NotLowered
    return _combine(site, windows, folding("add", widened(site.dtype)), lambda *places: [addend(*places)])[0]


def _maximum(site: Site, x: View, windows: Sequence[Window]) -> list[View]:
    """The maximum and its place in the plane. As in eager, the first of equals wins, but the last NaN."""
    plane = x.shape[-len(windows) :]
    dtype = widened(x.dtype)
    place = place_type(product(plane))

    def located(_: Position, source: Position) -> list[Scalar]:
        value = at(x, source).widen()
        index = scalar(flatten(source[-len(windows) :], plane), place)
        return [value, where(value.is_nan(), -index, index)]

    def chosen(position: Position) -> Scalar:
        """Eager's own loop. It counts from the window's corner, so that each candidate is a constant."""
        corner = _tap(windows, position, as_shape([0] * len(windows)))[0][-len(windows) :]
        first = [ceildiv(maximum(-i, 0), w.dilation) * w.dilation for i, w in zip(corner, windows, strict=True)]
        offset = scalar(flatten(first, plane), place)
        best = lowest = scalar(dtype.lowest, dtype)
        for step in itertools.product(*(range(int(window.size)) for window in windows)):
            source, inside = _tap(windows, position, as_shape(step))
            value = if_inside(inside, at(x, source).widen(), lowest)
            moved = flatten(source[-len(windows) :], plane) - flatten(corner, plane)
            offset = where(value <= best, offset, moved)
            rank = where(value.is_nan(), dtype.highest, value)  # after a NaN, only another passes that test
            best = rank if best is lowest else call("max", best, rank)
        return offset + flatten(corner, plane)

    if _is_small(windows):
        return [site.map(_maximum_alone(site, x, windows)), site.map(chosen, 1)]
    value, index = _combine(site, windows, locating("max", dtype, place), located)
    if 1 in site.unused:
        value = _maximum_alone(site, x, windows)
    return [site.map(value), site.map(lambda position: abs(index(position)), 1)]


def _maximum_alone(site: Site, x: View, windows: Sequence[Window]) -> Element:
    """A fraction of the work of finding its place. Only zeros can tie and yet differ, and the first of them wins."""
    dtype = widened(x.dtype)
    greatest = folding("max", dtype)
    if not dtype.is_float or _is_small(windows):
        in_order = keeping_first(dtype) if dtype.is_float else greatest
        return _combine(site, windows, in_order, lambda _, source: [at(x, source).widen()])[0]
    # A reduction has no order, so it also looks for the least of the zeros' places, with the sign as their last bit.
    plane = x.shape[-len(windows) :]
    place = place_type(2 * product(plane) + 1)

    def with_zero(_: Position, source: Position) -> list[Scalar]:
        value = at(x, source).widen()
        signed = scalar(2 * flatten(source[-len(windows) :], plane), place) + (call("copysign", 1, value) < 0).to(place)
        return [value, where(value.eq(0), signed, place.highest)]

    top, zero = _combine(site, windows, side_by_side(greatest, folding("min", place)), with_zero)
    return lambda i: where(top(i).eq(0), where((zero(i) & 1).eq(1), scalar(-0.0, dtype), 0.0), top(i))


# Windows that slide


@dataclass(frozen=True)
class Sliding:
    """The parameters of a pooling op along one dim, whose operand has `extent` elements."""

    extent: Expr
    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def window(self) -> Window:
        return Window(
            as_expr(self.size), lambda i: i * self.stride - self.padding, lambda _: self.extent, self.dilation
        )

    def readers(self, count: Expr) -> Window:
        """Which of the `count` results have a window that spans an element."""
        reach = (self.size - 1) * self.dilation + 1
        return Window(
            ceildiv(reach, self.stride),
            lambda i: (i + self.padding - reach) // self.stride + 1,
            lambda i: minimum((i + self.padding) // self.stride + 1, count),
        )

    def count(self, i: Expr, with_padding: bool) -> Expr:
        start = self.window.start(i)
        margin = self.padding * with_padding
        return minimum(start + self.size, self.extent + margin) - maximum(start, -margin)


def _sliding(rank: int, x: View, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1) -> list[Sliding]:
    def per_dim(given: Any) -> list[int]:
        numbers = [static(number) for number in (given if isinstance(given, list | tuple) else [given])]
        return numbers * (rank // len(numbers))

    parameters = map(per_dim, (size, stride or size, padding, dilation))
    return [Sliding(*each) for each in zip(x.shape[-rank:], *parameters, strict=True)]


def max_pool(rank: int, site: Site, x: View, *parameters: Any) -> list[View]:
    return _maximum(site, x, [dim.window for dim in _sliding(rank, x, *parameters[:4])])


def _maximum_backward(site: Site, grad: View, places: View, readers: Sequence[Window]) -> View:
    """Each element collects from the windows that chose it, so nothing is scattered."""
    plane = site.shape[-len(readers) :]
    place = place_type(product(plane))

    def share(position: Position, source: Position) -> Scalar:
        chose = at(places, source).to(place).eq(flatten(position[-len(readers) :], plane))
        return where(chose, at(grad, source).widen(), 0)

    return site.map(_sum(site, readers, share))


def max_pool_backward(rank: int, site: Site, grad: View, x: View, *parameters: Any) -> View:
    return _maximum_backward(site, grad, parameters[-1], _readers(_sliding(rank, x, *parameters[:4]), grad))


def _readers(dims: Sequence[Sliding], result: View) -> list[Window]:
    return [dim.readers(count) for dim, count in zip(dims, result.shape[-len(dims) :], strict=True)]


def _divisor(
    dims: Sequence[Sliding], position: Position, ceil_mode: bool = False, with_padding: bool = True, given: Any = None
) -> Int:
    counts = (dim.count(i, with_padding) for dim, i in zip(dims, position[-len(dims) :], strict=True))
    return product(counts) if given is None else given


def _divided(site: Site, total: Scalar, divisor: Int) -> Scalar:
    """A product with the reciprocal is off by far less than a 16-bit result is rounded."""
    constant = as_expr(divisor).constant
    return total * (1 / constant) if constant and site.dtype.is_half else total / divisor


def average_pool(rank: int, site: Site, x: View, *parameters: Any) -> View:
    dims = _sliding(rank, x, *parameters[:3])
    total = _sum(site, [dim.window for dim in dims], lambda _, source: at(x, source).widen())
    return site.map(lambda position: _divided(site, total(position), _divisor(dims, position, *parameters[3:])))


def average_pool_backward(rank: int, site: Site, grad: View, x: View, *parameters: Any) -> View:
    dims = _sliding(rank, x, *parameters[:3])
    if (divisor := as_expr(_divisor(dims, grad.axes, *parameters[3:]))).constant is not None:
        total = _sum(site, _readers(dims, grad), lambda _, source: at(grad, source).widen())
        return site.map(lambda position: _divided(site, total(position), divisor))
    shares = site.stage(grad.shape, lambda i: at(grad, i).widen() / _divisor(dims, i, *parameters[3:]))
    return site.map(_sum(site, _readers(dims, grad), lambda _, source: shares(source)))


# Windows that share out a dim


def _adaptive(extent: Expr, count: Expr) -> Window:
    """`count` windows that cover `extent` elements. Swapping the two gives the windows that hold an element."""
    size = ceildiv(extent, count) + 1
    if extent.constant and count.constant:
        size = as_expr(
            max(-(-(i + 1) * int(extent) // int(count)) - i * int(extent) // int(count) for i in range(int(count)))
        )
    return Window(size, lambda i: i * extent // count, lambda i: ceildiv((i + 1) * extent, count))


def _adaptive_windows(rank: int, source: Shape, result: Shape) -> list[Window]:
    return [_adaptive(extent, count) for extent, count in zip(source[-rank:], result[-rank:], strict=True)]


def _area(windows: Sequence[Window], position: Position) -> Expr:
    return product(
        window.end(i) - window.start(i) for window, i in zip(windows, position[-len(windows) :], strict=True)
    )


def adaptive_average_pool(rank: int, site: Site, x: View, size: Any) -> View:
    windows = _adaptive_windows(rank, x.shape, site.shape)
    total = _sum(site, windows, lambda _, source: at(x, source).widen())
    return site.map(lambda position: total(position) / _area(windows, position))


def adaptive_average_pool_backward(rank: int, site: Site, grad: View, x: View) -> View:
    windows = _adaptive_windows(rank, x.shape, grad.shape)
    shares = site.stage(grad.shape, lambda position: at(grad, position).widen() / _area(windows, position))
    return site.map(_sum(site, _adaptive_windows(rank, grad.shape, x.shape), lambda _, source: shares(source)))


def adaptive_max_pool(rank: int, site: Site, x: View, size: Any) -> list[View]:
    return _maximum(site, x, _adaptive_windows(rank, x.shape, site.shape))


def adaptive_max_pool_backward(rank: int, site: Site, grad: View, x: View, places: View) -> View:
    return _maximum_backward(site, grad, places, _adaptive_windows(rank, grad.shape, x.shape))


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(partial(max_pool_backward, _rank))
    lowers(f"avg_pool{_rank}d")(partial(average_pool, _rank))
    lowers(f"avg_pool{_rank}d_backward")(partial(average_pool_backward, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d")(partial(adaptive_average_pool, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(partial(adaptive_average_pool_backward, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(adaptive_max_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d_backward")(partial(adaptive_max_pool_backward, _rank))
