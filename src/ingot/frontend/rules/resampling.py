"""Antialiased interpolation, and the gradients of `unfold` and padding: linear maps that act on one dim at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from ingot.frontend.rules.places import Int, if_inside
from ingot.frontend.scalars import Scalar, call, scalar, where, widened
from ingot.frontend.site import Element, NotLowered, Position, Site, at, axis, lowers, replaced, static
from ingot.index import ONE, ZERO, Expr, Predicate, Shape, as_expr, ceildiv, equal, maximum, minimum, within
from ingot.ir.combiners import folding
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View


def _sum(site: Site, shape: Shape, count: Expr, addend: Callable[[Position, Expr], Scalar]) -> Element:
    combiner = folding("add", widened(site.dtype))
    return site.reduce(shape, (count,), combiner, lambda position, step: [addend(position, step[0])])[0]


def _widened_at(x: View, position: Position) -> Scalar:
    return at(x, position).widen()


def _dim_by_dim(site: Site, x: View, steps: Sequence[Callable[[Shape, int, Element], Element]]) -> View:
    """Step `n` takes the `n`th dim from the end to the result's size. It gets the shape so far, and that dim."""
    if not site.dtype.is_float:
        raise NotLowered
    shape = x.shape
    element: Element = partial(_widened_at, x)
    for n, step in enumerate(steps):
        dim = len(shape) - 1 - n
        element = step(shape, dim, element)
        shape = replaced(shape, dim, site.shape[dim])
    return site.map(element)


# Antialiasing


def _triangle(distance: Scalar) -> Scalar:
    return where(distance < 1, 1 - distance, 0)


def _cubic(distance: Scalar) -> Scalar:
    """Keys's kernel with a = -0.5, as in Pillow."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return where(distance < 1, near, where(distance < 2, far, 0))


@dataclass(frozen=True)
class Filter:
    """Result `i` is a weighted mean of the operand's elements within `reach` of `(i + 0.5) * scale`."""

    kernel: Callable[[Scalar], Scalar]
    radius: int
    scale: Fraction
    dtype: DType

    @property
    def reach(self) -> Fraction:
        return self.radius * max(self.scale, Fraction(1))

    def covers(self, i: Expr, j: Expr) -> Scalar:
        """In floats, as eager decides it. This is what keeps a NaN out of the results that give it no weight."""
        place = scalar(j, self.dtype)
        first, end = (call("floor", self._center(i) + float(side * self.reach) + 0.5) for side in (-1, 1))
        return (first <= place) & (place < end)

    def weight(self, i: Expr, j: Expr) -> Scalar:
        return self.kernel(abs((scalar(j, self.dtype) - self._center(i) + 0.5) * float(self.radius / self.reach)))

    def sources(self) -> tuple[Callable[[Expr], Expr], Expr]:
        """Where the elements that a result may cover begin, and how many they are."""
        return _near(self.scale, self.reach)

    def results(self) -> tuple[Callable[[Expr], Expr], Expr]:
        """The same for the results that may cover an element."""
        return _near(1 / self.scale, self.reach / self.scale)

    def _center(self, i: Expr) -> Scalar:
        return (scalar(i, self.dtype) + 0.5) * float(self.scale)


def _near(scale: Fraction, reach: Fraction) -> tuple[Callable[[Expr], Expr], Expr]:
    """The `j` for which `j + 0.5` is within `reach` of `(i + 0.5) * scale`, with room for rounding on both sides."""
    offset = math.floor((scale / 2 - reach - Fraction(3, 4)) * scale.denominator)
    count = math.ceil(2 * reach + Fraction(1, scale.denominator) + Fraction(1, 2))
    return lambda i: (i * scale.numerator + offset) // scale.denominator + 1, as_expr(count)


def _filter(site: Site, kernel: Any, radius: int, extent: Expr, count: Expr, corners: bool, factor: Any) -> Filter:
    if not (extent.constant and count.constant) or (corners and ONE in (extent, count)):
        raise NotLowered
    scale = Fraction(int(extent) - corners, int(count) - corners)
    if static(factor) and not corners:
        scale = (1 / Fraction(factor)).limit_denominator(1 << 20)
        if not math.isclose(scale, 1 / factor, rel_tol=1e-15):
            raise NotLowered
    return Filter(kernel, radius, scale, widened(site.dtype))


def _shares(site: Site, filter: Filter, extent: Expr, count: Expr) -> Callable[[Expr, Expr], Scalar]:
    """The weight of element `j` in result `i`, scaled so that those of a result add up to 1."""
    first, taps = filter.sources()

    def counted(position: Position, tap: Expr) -> Scalar:
        i = position[0]
        j = first(position[0]) + tap
        return where(within(j, extent), where(filter.covers(i, j), filter.weight(i, j), 0), 0)

    total = _sum(site, (count,), taps, counted)
    return lambda i, j: where(total((i,)).eq(0), 0, filter.weight(i, j) / total((i,)))


def _filtered(site: Site, filter: Filter, is_gradient: bool, shape: Shape, dim: int, element: Element) -> Element:
    """The gradient is the same sum with results and elements swapped. Either way the weights are a small table."""
    read = shape[dim]
    made = site.shape[dim]
    share = _shares(site, filter, *((made, read) if is_gradient else (read, made)))
    first, taps = filter.results() if is_gradient else filter.sources()

    def pair(own: Expr, tap: Expr) -> tuple[Expr, Expr]:
        return (first(own) + tap, own) if is_gradient else (own, first(own) + tap)

    weights = site.stage((made, taps), lambda p: if_inside(within(first(p[0]) + p[1], read), share(*pair(*p))))

    def addend(position: Position, tap: Expr) -> Scalar:
        own = position[dim]
        other = first(position[dim]) + tap
        weighted = weights((own, tap)) * if_inside(within(other, read), element(replaced(position, dim, other)))
        return where(filter.covers(*pair(own, tap)), weighted, 0)

    return _sum(site, replaced(shape, dim, made), taps, addend)


def antialiased(kernel: Any, radius: int, is_gradient: bool, site: Site, x: View, *parameters: Any) -> View:
    corners, *factors = parameters[1 + is_gradient :]
    operand, result = (site.shape, x.shape) if is_gradient else (x.shape, site.shape)
    factors += [None] * (2 - len(factors))
    filters = [_filter(site, kernel, radius, operand[dim], result[dim], corners, factors[dim]) for dim in (-1, -2)]
    steps: list[Any] = [partial(_filtered, site, each, is_gradient) for each in filters]
    if site.on_cpu and not is_gradient:  # eager then leaves a dim alone if its size stays, whatever the factor says
        steps = [_unchanged if operand[-1 - n] is result[-1 - n] else step for n, step in enumerate(steps)]
    return _dim_by_dim(site, x, steps)


def _unchanged(shape: Shape, dim: int, element: Element) -> Element:
    return element


for _mode, _kernel, _radius in (("bilinear", _triangle, 1), ("bicubic", _cubic, 2)):
    lowers(f"_upsample_{_mode}2d_aa.default")(partial(antialiased, _kernel, _radius, False))
    lowers(f"_upsample_{_mode}2d_aa_backward.default")(partial(antialiased, _kernel, _radius, True))

# Overlapping windows


@lowers("unfold_backward")
def unfold_backward(site: Site, grad: View, shape: Any, dim: int, size: Int, step: Int) -> View:
    """An element collects from each window that holds it."""
    if not (site.shape and site.dtype.is_float):
        raise NotLowered
    dim = axis(dim, len(site.shape))

    def share(position: Position, back: Expr) -> Scalar:
        window = position[dim] // step - back
        offset = position[dim] % step + back * step
        inside = within(window, grad.shape[dim]) & within(offset, grad.shape[-1])
        return if_inside(inside, at(grad, (*replaced(position, dim, window), offset)).widen())

    return site.map(_sum(site, site.shape, ceildiv(size, step), share))


# Padding


def _unreflected(site: Site, before: Int, shape: Shape, dim: int, element: Element) -> Element:
    """An element collects from its own place, and from its mirror images beyond either edge."""
    last = site.shape[dim] - 1

    def collected(position: Position) -> Scalar:
        def part(place: Expr, exists: Predicate) -> Scalar:
            inside = exists & within(place + before, shape[dim])
            return if_inside(inside, element(replaced(position, dim, place + before)))

        i = position[dim]
        return part(-i, within(i - 1, last)) + part(i, within(i, last + 1)) + part(2 * last - i, within(i, last))

    return site.stage(replaced(shape, dim, site.shape[dim]), collected)


def _unreplicated(site: Site, before: Int, shape: Shape, dim: int, element: Element) -> Element:
    """The first and the last element also collect from the whole strip beyond them."""
    extent = site.shape[dim]
    padded = shape[dim]

    def strip(start: Expr, end: Expr) -> Element:
        count = maximum(end - start, 0)
        return _sum(site, replaced(shape, dim, ONE), count, lambda i, step: element(replaced(i, dim, start + step)))

    left = strip(ZERO, minimum(before, padded))
    right = strip(maximum(extent + before, 0), padded)

    def collected(position: Position) -> Scalar:
        i = position[dim]
        own = if_inside(within(i + before, padded), element(replaced(position, dim, i + before)))
        return where(equal(i, 0), left(position), 0) + own + where(equal(i, extent - 1), right(position), 0)

    return site.stage(replaced(shape, dim, extent), collected)


def _unpadded(step: Any, site: Site, grad: View, x: View, padding: Sequence[Int]) -> View:
    return _dim_by_dim(site, grad, [partial(step, site, before) for before in padding[::2]])


for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d_backward.default")(partial(_unpadded, _unreflected))
    lowers(f"replication_pad{_rank}d_backward.default")(partial(_unpadded, _unreplicated))
