"""Reductions, and the composites that are built on them. 16-bit floats accumulate in float32."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ingot.frontend.rules.arithmetic import power
from ingot.frontend.rules.places import place_type
from ingot.frontend.rules.precision import precision_for
from ingot.frontend.scalars import Number, Scalar, call, clamp, op_for, scalar, where, widened
from ingot.frontend.site import Element, NotLowered, Position, Site, at, axis, lowers, static
from ingot.index import ZERO, Shape, axes_of, flatten, less, product
from ingot.ir.combiners import folding, locating
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.values import Read, bitcast
from ingot.plan.rewrites.matching import is_widened

Dims = int | Sequence[int] | None


class Rows:
    """A shape, seen as rows that run along `dims`. No dims means all of them.

    Every `Element` here takes a position in the whole shape. One that holds a value per row ignores `dims`.
    """

    def __init__(self, site: Site, shape: Shape, dims: Dims) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(len(shape))
        chosen = {axis(dim, len(shape)) for dim in listed}
        self.site = site
        self.rank = len(shape)
        self.dims = [dim for dim in range(len(shape)) if dim in chosen]
        self.kept = [dim for dim in range(len(shape)) if dim not in chosen]
        self.extents = tuple(shape[dim] for dim in self.dims)
        self.shape = tuple(shape[dim] for dim in self.kept)
        self.length = product(self.extents)

    def fold(self, op: str, element: Element) -> Element:
        dtype = element(self._whole(axes_of(self.shape))).dtype
        combiner = folding(op_for(op, dtype), dtype)
        (total,) = self.site.reduce(self.shape, self.extents, combiner, lambda i, r: [element(self._whole(i, r))])
        return self._spread(total)

    def locate(self, op: str, x: View) -> list[Element]:
        """Each row's `max` or `min`, and its place in the row."""
        dtype = DType.U8 if x.dtype is DType.BOOL else widened(x.dtype)
        place = place_type(self.length)

        def elements(row: Position, step: Position) -> list[Scalar]:
            return [at(x, self._whole(row, step)).to(dtype), scalar(flatten(step, self.extents), place)]

        parts = self.site.reduce(self.shape, self.extents, locating(op, dtype, place), elements)
        return [self._spread(part) for part in parts]

    def once(self, element: Element) -> Element:
        """Computes a value per row once, not for each of the row's elements."""
        return self._spread(self.site.stage(self.shape, lambda row: element(self._whole(row))))

    def mean(self, element: Element) -> Element:
        total = self.fold("add", element)
        return lambda position: self.per(total(position), self.length)

    def per(self, total: Scalar, count: Number) -> Scalar:
        """As in eager, the CPU divides and a GPU multiplies by the reciprocal."""
        count = scalar(count, total.dtype)
        return total / count if self.site.on_cpu else total * (1 / count)

    def result(self, element: Element, result: int = 0) -> View:
        """Defines a result with a value per row, with or without the reduced dims."""
        layout = self.site.results[result]
        kept = self.kept if len(layout.shape) == self.rank else range(len(self.kept))
        axes = axes_of(layout.shape)
        row = tuple(axes[dim] for dim in kept)
        value = element(self._whole(row)).value
        if len(self.site.results) == 1 and isinstance(value, Read) and value.func.dtypes == (layout.dtype,):
            value.func.strides = tuple(layout.strides[dim] for dim in kept)  # no copy is needed
            return View(value.func, layout.shape, row, layout.strides)
        return self.site.map(lambda _: Scalar(value), result)

    def _whole(self, row: Position, step: Position | None = None) -> Position:
        indices = dict(zip(self.kept + self.dims, row + (step or (ZERO,) * len(self.dims)), strict=True))
        return tuple(indices[dim] for dim in range(self.rank))

    def _spread(self, per_row: Element) -> Element:
        return lambda position: per_row(tuple(position[dim] for dim in self.kept))


def _elements(x: View, dtype: DType) -> Element:
    return lambda position: at(x, position).to(dtype).widen()


def _fold(op: str, site: Site, x: View, dim: Dims = None, keepdim: bool = False) -> View:
    rows = Rows(site, x.shape, dim)
    return rows.result(rows.fold(op, _elements(x, site.dtype)))


lowers("sum", "prims.sum")(partial(_fold, "add"))
lowers("prod")(partial(_fold, "mul"))
lowers("amax", "max.default")(partial(_fold, "max"))
lowers("amin", "min.default")(partial(_fold, "min"))


def _quantify(op: str, site: Site, x: View, dim: Dims = None, keepdim: bool = False) -> View:
    if dim == []:  # unlike a sum, this then reduces nothing
        return site.map(_elements(x, DType.BOOL))
    rows = Rows(site, x.shape, dim)
    return rows.result(rows.fold(op, _elements(x, DType.BOOL)))


lowers("any")(partial(_quantify, "or"))
lowers("all")(partial(_quantify, "and"))


@lowers("count_nonzero")
def count_nonzero(site: Site, x: View, dim: Dims = None) -> View:
    rows = Rows(site, x.shape, dim)
    return rows.result(rows.fold("add", lambda position: at(x, position).to(DType.BOOL).to(site.dtype)))


@lowers("nansum")
def nansum(site: Site, x: View, dim: Dims = None, keepdim: bool = False) -> View:
    def addend(position: Position) -> Scalar:
        value = at(x, position).widen()
        return where(value.is_nan(), 0, value).to(site.dtype).widen()

    rows = Rows(site, x.shape, dim)
    return rows.result(rows.fold("add", addend))


@lowers("mean")
def mean(site: Site, x: View, dim: Dims = None, keepdim: bool = False) -> View:
    rows = Rows(site, x.shape, dim)
    return rows.result(rows.mean(_elements(x, widened(site.dtype))))


@lowers("dot", "vdot", "mv")
def dot(site: Site, a: View, b: View) -> View:
    rows = Rows(site, a.shape, -1)
    return rows.result(rows.fold("add", lambda position: at(a, position).widen() * at(b, position).widen()))


@lowers("aminmax")
def aminmax(site: Site, x: View, dim: Dims = None, keepdim: bool = False) -> list[View]:
    rows = Rows(site, x.shape, dim)
    return [rows.result(rows.fold(op, _elements(x, x.dtype)), n) for n, op in enumerate(("min", "max"))]


def _place(op: str, site: Site, x: View, dim: Dims = None, keepdim: bool = False) -> View:
    rows = Rows(site, x.shape, dim)
    return rows.result(rows.locate(op, x)[1])


def _extreme_and_place(op: str, site: Site, x: View, dim: int, keepdim: bool = False) -> list[View]:
    rows = Rows(site, x.shape, dim)
    return [rows.result(part, n) for n, part in enumerate(rows.locate(op, x))]


for _op in ("max", "min"):
    lowers(f"arg{_op}")(partial(_place, _op))
    lowers(f"{_op}.dim")(partial(_extreme_and_place, _op))


def _variance(
    site: Site, x: View, dim: Dims = None, correction: Number | None = None, keepdim: bool = False, *, root: bool
) -> View | list[View]:
    """The variance or its root, in two passes: the mean of the squares would lose it beside a large mean."""
    if not x.dtype.is_float:
        raise NotLowered  # eager raises
    # As in eager, the CPU keeps the moments of float32 in float64, except inside a norm.
    is_doubled = site.on_cpu and x.dtype is DType.F32 and not site.decomposed
    wide = DType.F64 if is_doubled else widened(x.dtype)
    rows = Rows(site, x.shape, dim)
    value = _elements(x, wide)
    has_spare_bits = is_widened(value(x.axes).value)
    if has_spare_bits and (site.decomposed or is_doubled):  # no rounding of the mean can show in the result
        center, squares = _moments(rows, value)
    else:
        center, squares = _exact_moments(rows, value, corrects=not has_spare_bits)
    freedom = clamp(scalar(rows.length, wide) - scalar(1 if correction is None else correction, wide), 0)

    def spread(position: Position) -> Scalar:
        variance = rows.per(squares(position), freedom)
        return call("sqrt", variance) if root else variance

    if len(site.results) == 1:
        return rows.result(spread)
    return [rows.result(spread), rows.result(center if site.decomposed else _as_running_mean(rows, value, center), 1)]


def _moments(rows: Rows, value: Element) -> tuple[Element, Element]:
    """Each row's mean, and the sum of the squared distances from it."""
    center = rows.once(rows.mean(value))
    return center, rows.fold("add", lambda position: power(value(position) - center(position), 2))


def _exact_moments(rows: Rows, value: Element, corrects: bool) -> tuple[Element, Element]:
    """The same, exact for a constant row.

    A rounded sum misses a large mean by more than the row's spread. With `corrects`, the distances `d` from that first
    estimate are summed too: the mean lies `sum(d) / n` further on, and the squares are `sum(d)**2 / n` too large.
    """
    average = rows.mean(value)
    is_level, level = _level(rows, value)
    center = rows.once(lambda position: where(is_level(position), level(position), average(position)))
    squares = rows.fold("add", lambda position: power(value(position) - center(position), 2))
    if not corrects:
        return center, lambda position: where(is_level(position), 0, squares(position))
    excess = rows.fold("add", lambda position: value(position) - center(position))

    def correction(position: Position) -> Scalar:
        applies = ~is_level(position) & (squares(position) < math.inf)
        return where(applies, rows.per(excess(position), rows.length), 0)

    def corrected_squares(position: Position) -> Scalar:
        step = correction(position)
        return where(is_level(position), 0, clamp(squares(position) - step * step * rows.length, 0))

    return rows.once(lambda position: center(position) + correction(position)), corrected_squares


def _level(rows: Rows, value: Element) -> tuple[Element, Element]:
    """Whether a row repeats one finite number, and that number, which a rounded sum over the length would miss."""
    dtype = value((ZERO,) * rows.rank).dtype
    whole = DType(f"int{dtype.bits}")
    every, some = (rows.fold(op, lambda i: Scalar(bitcast(value(i).value, whole))) for op in ("and", "or"))

    def level(position: Position) -> Scalar:
        return Scalar(bitcast(every(position).value, dtype))

    return lambda i: every(i).eq(some(i)) & (abs(level(i)) < math.inf), level


def _as_running_mean(rows: Rows, value: Element, mean: Element) -> Element:
    """Eager updates the mean element by element, so whatever follows an infinity turns it into NaN."""

    def is_followed_infinity(position: Position) -> Scalar:
        place = flatten([position[dim] for dim in rows.dims], rows.extents)
        return where(less(place, rows.length - 1), abs(value(position)).eq(math.inf), False)

    is_spoilt = rows.fold("or", is_followed_infinity)
    return lambda position: where(is_spoilt(position), math.nan, mean(position))


lowers("var.correction", "var_mean.correction")(partial(_variance, root=False))
lowers("std.correction", "std_mean.correction")(partial(_variance, root=True))


@lowers("linalg_vector_norm")
def vector_norm(site: Site, x: View, order: Any = 2, dim: Dims = None, keepdim: bool = False) -> View:
    rows = Rows(site, x.shape, dim)
    value = _elements(x, widened(site.dtype))
    if math.isinf(static(order)):
        return rows.result(rows.fold("max" if order > 0 else "min", lambda position: abs(value(position))))
    if order == 0:
        return rows.result(rows.fold("add", lambda position: value(position).ne(0).to(widened(site.dtype))))
    if rows.length.constant == 1:  # a power and its root could overflow on the way
        return rows.result(rows.fold("add", lambda position: abs(value(position))))
    total = rows.fold("add", lambda position: power(value(position) if order == 2 else abs(value(position)), order))
    return rows.result(lambda position: power(total(position), 1 / order))


def _softmax(site: Site, x: View, dim: int, _: Any = None, *, zero_if_masked: bool) -> View:
    rows = Rows(site, x.shape, dim)
    precision = precision_for(site.dtype)
    score = _elements(x, site.dtype)
    top = rows.fold("max", score)
    # The difference comes before any scaling, whose rounding error would otherwise grow with the scores.
    weight = site.stage(x.shape, lambda position: precision.exp(score(position) - top(position)))
    total = rows.fold("add", weight)
    scale = rows.once(lambda position: precision.divide(1, total(position)))

    def body(position: Position) -> Scalar:
        share = weight(position) * scale(position)
        return where(top(position).eq(-math.inf), 0, share) if zero_if_masked else share

    return site.map(body)


lowers("_softmax")(partial(_softmax, zero_if_masked=False))
lowers("_safe_softmax")(partial(_softmax, zero_if_masked=True))


@lowers("_softmax_backward_data")
def softmax_backward(site: Site, grad: View, output: View, dim: int, input_dtype: Any) -> View:
    upstream = _elements(grad, grad.dtype)
    share = _elements(output, output.dtype)
    total = Rows(site, grad.shape, dim).fold("add", lambda position: upstream(position) * share(position))
    return site.map(lambda position: share(position) * (upstream(position) - total(position)))
