"""Interpolation without antialiasing. Along each dim, a result is a weighted sum of a few neighbouring elements.

Result `i` lies at `(a*i + b) / d` among the operand's elements. Eager computes that place in floats. Wherever its floor
is the same in integers, the index is a floor division, which fusion and vectors can see through. The gradient gathers:
each element goes over the few results whose place is near it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial, reduce
from operator import add, and_, or_
from typing import Any

import numpy as np
import torch

from ingot.frontend import private
from ingot.frontend.rules.places import if_inside
from ingot.frontend.scalars import Scalar, call, clamp, fma, scalar, where, widened
from ingot.frontend.site import Element, NotLowered, Position, Site, at, lowers, replaced
from ingot.index import (
    ALWAYS,
    NEVER,
    ZERO,
    Expr,
    Predicate,
    as_expr,
    at_most,
    ceildiv,
    equal,
    exact_quotient,
    maximum,
    minimum,
    product,
    within,
)
from ingot.ir.combiners import folding
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.rewrite import index_from
from ingot.ir.values import truth

MOST_WRITTEN_OUT = 64  # results that one element of a gradient collects from. The limit is on code size
EXACT_BITS = 19  # of a place that floats are sure to get right, with a factor that is no simple fraction
MOST_EXACT = 64  # of a ratio's two terms, multiplied: its places then take few more bits than an index
# By mode, how far from the floor of a place the elements lie that it reads.
_OFFSETS = {"nearest": (0,), "nearest-exact": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


@dataclass(frozen=True)
class Sampling:
    """How `count` results sample `extent` elements."""

    mode: str
    extent: Expr
    count: Expr
    corners: bool
    factor: float | None
    dtype: DType  # in which eager computes places
    repeats: Predicate  # where eager reads one element twice, instead of its neighbour with no weight

    @cached_property
    def ratio(self) -> tuple[Expr, Expr]:
        """Elements for each result, as a fraction."""
        top = self.extent - int(self.corners)
        bottom = maximum(self.count - int(self.corners), 1)
        if self.factor is not None:
            exact = (1 / Fraction(self.factor)).limit_denominator(2 << EXACT_BITS)
            return as_expr(exact.numerator), as_expr(exact.denominator)
        for unit in (top, bottom, top // max(1, top.divisor)):
            a, d = (exact_quotient(part, unit) if unit.lo > 0 else None for part in (top, bottom))
            if a is not None and d is not None and a.constant and d.constant:
                exact = Fraction(a.constant, d.constant)
                return as_expr(exact.numerator), as_expr(exact.denominator)
        return top, bottom

    @cached_property
    def line(self) -> tuple[Expr, Expr, Expr]:
        """`a`, `b` and `d`."""
        top, bottom = self.ratio
        if self.corners or self.mode == "nearest":
            return top, ZERO, bottom
        return 2 * top, top if self.mode == "nearest-exact" else top - bottom, 2 * bottom

    @cached_property
    def is_exact(self) -> bool:
        """Whether floats hold every place exactly. A symbolic count is taken to be small enough for that."""
        top, bottom = (part.constant or 0 for part in self.ratio)
        is_given = self.factor is None or top * self.factor == bottom
        is_counted = self.dtype is DType.F64 or 2 * top * self.count.lo <= 2**24
        return is_given and is_counted and top > 0 and bottom.bit_count() == 1 and top * bottom <= MOST_EXACT

    @cached_property
    def is_affine(self) -> bool:
        """Whether the floor of every place is the same in integers as in eager's floats."""
        a, b, d = (part.constant for part in self.line)
        if not a or b is None or not d or self.count.constant is None:
            return self.is_exact
        return bool(np.array_equal(self._floors, (a * np.arange(self.count.constant) + b) // d))

    @cached_property
    def _floors(self) -> Any:
        """Of all the places, if the sizes are constant."""
        real = self.dtype.numpy
        top, bottom = (np.asarray(int(part), real) for part in self.ratio)
        scale = np.asarray(1 / self.factor, real) if self.factor else top / bottom
        return np.floor(self._placed(np.arange(int(self.count)).astype(real), scale))

    def is_disputed(self, dtype: torch.dtype) -> bool:
        """Whether one of eager's CPU kernels takes another nearest element, since it rounds a place in its own way."""
        if not self.mode.startswith("nearest") or None in (self.extent.constant, self.count.constant) or self.is_exact:
            return False
        elements = torch.arange(int(self.extent), dtype=dtype, device="cpu")[None, None]
        op = torch.ops.aten.upsample_nearest1d if self.mode == "nearest" else torch.ops.aten._upsample_nearest_exact1d
        with private.eager_kernels():
            taken = op.default(elements, [int(self.count)], self.factor)
        return not np.array_equal(taken.flatten().numpy(), np.minimum(self._floors, int(self.extent) - 1))

    def _placed(self, i: Any, scale: Any) -> Any:
        if self.corners or self.mode == "nearest":
            return i * scale
        return (i + 0.5) * scale if self.mode == "nearest-exact" else (i + 0.5) * scale - 0.5

    def _place(self, i: Expr) -> Scalar:
        top, bottom = (scalar(part, self.dtype) for part in self.ratio)
        scale = scalar(1 / self.factor, self.dtype) if self.factor else top / bottom
        place: Scalar = self._placed(scalar(i, self.dtype), scale)
        return place

    def sources(self, i: Expr) -> list[Expr]:
        """The elements that a result reads. Before the first element, a linear one reads the first two."""
        a, b, d = self.line
        found = []
        for offset in _OFFSETS[self.mode]:
            offset *= self.repeats is not ALWAYS
            least = offset if self.mode == "linear" else 0
            if self.is_affine:
                found.append(minimum(maximum((a * i + b) // d + offset, least), self.extent - 1))
            else:
                floor = call("floor", self._place(i)).to(DType.I32 if self.extent.fits_32_bits else DType.I64)
                source = where(self.repeats, floor, clamp(floor + offset, least))
                found.append(index_from(clamp(source, 0, self.extent - 1).value, self.extent))
        return found

    def weights(self, i: Expr) -> list[Scalar]:
        if self.mode.startswith("nearest"):
            return [scalar(1, self.dtype)]
        a, b, d = self.line
        if self.is_exact:
            t = scalar((a * i + b) % d, self.dtype) * (1 / int(d))
            t = where(at_most(0, a * i + b), t, 0) if self.mode == "linear" else t
        else:
            place = clamp(self._place(i), 0) if self.mode == "linear" else self._place(i)
            t = place - call("floor", place)
        if self.mode == "linear":
            return [1 - t, t]
        return [_far(t + 1), _near(t), _near(1 - t), _far(2 - t)]

    def readers(self) -> tuple[Callable[[Expr], Expr], Expr]:
        """Where the results that may read an element begin, and how many they are."""
        a, b, d = self.line
        a = maximum(a, 1)
        offsets = _OFFSETS[self.mode]
        slack = ZERO if self.is_affine else 1 + self.count // 2**EXACT_BITS
        before = slack + (maximum(ceildiv(-b, a), 0) if self.mode == "linear" else 0)
        count = before + ceildiv(len(offsets) * d, a) + slack
        return lambda j: ceildiv((j - offsets[-1]) * d - b, a) - before, count

    def share(self, i: Expr, j: Expr) -> tuple[Scalar, Scalar]:
        """Whether result `i` reads element `j`, and with what weight."""
        hits = [Scalar(truth(equal(source, j))) for source in self.sources(i)]
        if len(hits) == 1:
            return hits[0], self.weights(i)[0]
        return reduce(or_, hits), reduce(add, (where(*pair, -0.0) for pair in zip(hits, self.weights(i), strict=True)))


def _near(t: Scalar) -> Scalar:
    """With `_far`, Keys's kernel for a = -0.75."""
    return (1.25 * t - 2.25) * t * t + 1


def _far(t: Scalar) -> Scalar:
    return ((-0.75 * t + 3.75) * t - 6) * t + 3


def _samplings(
    site: Site, x: View, is_gradient: bool, mode: str, corners: bool, factors: list[float] | None
) -> list[Sampling]:
    extents, counts = (site.shape[2:], x.shape[2:]) if is_gradient else (x.shape[2:], site.shape[2:])
    is_nearest = mode.startswith("nearest")
    may_copy = not site.on_cpu or (mode == "cubic" and is_gradient)  # as eager does, if no size changes
    copies = reduce(and_, map(equal, extents, counts)) if may_copy else NEVER
    found = []
    for dim, (extent, count) in enumerate(zip(extents, counts, strict=True)):
        factor = factors[dim] if factors and not corners else None
        if factor is not None and any(count is n * extent and factor != n for n in (1, 2)[: 1 + is_nearest]):
            raise NotLowered  # some of eager's kernels then go by the sizes, and some by the factor
        dtype = DType.F32 if is_nearest else widened(site.dtype)
        repeats = equal(count, extent) if site.on_cpu and mode == "linear" else copies
        found.append(Sampling("nearest" if copies is ALWAYS else mode, extent, count, corners, factor, dtype, repeats))
    return found


def _weighted_sum(weights: Sequence[Scalar], values: Sequence[Scalar]) -> Scalar:
    total = values[0] * weights[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        total = fma(value, weight, total)
    return total


@lowers("ingot.interpolate")
def interpolate(site: Site, x: View, size: object, mode: str, corners: bool, factors: list[float] | None) -> View:
    samplings = _samplings(site, x, False, mode, corners, factors)
    real = torch.float64 if site.dtype is DType.F64 else torch.float32
    if site.on_cpu and any(sampling.is_disputed(real) for sampling in samplings):
        raise NotLowered

    def sampled(dim: int, position: Position) -> Scalar:
        if dim == len(position):
            return at(x, position).widen()
        sampling = samplings[dim - 2]
        i = position[dim]
        values = [sampled(dim + 1, replaced(position, dim, source)) for source in sampling.sources(i)]
        return values[0] if len(values) == 1 else _weighted_sum(sampling.weights(i), values)

    return site.map(partial(sampled, 2))


def _shares(site: Site, sampling: Sampling) -> Callable[[Expr, Expr], tuple[Scalar, Scalar]]:
    """`Sampling.share` for an element and the number of one of its readers."""
    first, count = sampling.readers()

    def share(j: Expr, step: Expr) -> tuple[Scalar, Scalar]:
        return sampling.share(first(j) + step, j)

    if sampling.is_exact or (sampling.is_affine and sampling.mode.startswith("nearest")):
        return share
    # Any other weights are dear, so they get a table, in which a NaN marks a result that reads other elements.
    table = site.stage((sampling.extent, count), lambda position: where(*share(*position), math.nan))
    return lambda j, step: (~table((j, step)).is_nan(), table((j, step)))


def _collected(site: Site, sampling: Sampling, dim: int, shape: Position | None, element: Element) -> Element:
    """The gradient along one dim: a reduction of that `shape`, or else written out."""
    first, count = sampling.readers()
    share = _shares(site, sampling)

    def term(position: Position, step: Expr) -> tuple[Scalar, Scalar, Scalar]:
        i = first(position[dim]) + step
        reads, weight = share(position[dim], step)
        value = if_inside(within(i, sampling.count), element(replaced(position, dim, i)))
        return reads, weight.to(value.dtype), value

    def addend(position: Position, step: Position) -> list[Scalar]:
        reads, weight, value = term(position, step[0])
        return [where(reads, value, 0) * where(reads, weight, 0)]

    def written_out(position: Position) -> Scalar:
        total = scalar(0, widened(site.dtype))
        for reads, weight, value in (term(position, as_expr(step)) for step in range(int(count))):
            total = where(
                reads, total + value if len(_OFFSETS[sampling.mode]) == 1 else fma(value, weight, total), total
            )
        return total

    if shape is None:
        return written_out
    return site.reduce(shape, (count,), folding("add", widened(site.dtype)), addend)[0]


@lowers("ingot.interpolate_backward")
def interpolate_backward(
    site: Site, grad: View, size: object, mode: str, corners: bool, factors: list[float] | None
) -> View:
    """A large window is reduced dim by dim, outermost first, so that the first pass reads whole rows."""
    samplings = _samplings(site, grad, True, mode, corners, factors)
    counts = [sampling.readers()[1] for sampling in samplings]

    def element(position: Position) -> Scalar:
        return at(grad, position).widen()

    collected: Element = element
    if (product(counts).constant or math.inf) <= MOST_WRITTEN_OUT:
        for dim, sampling in reversed(list(enumerate(samplings, 2))):
            collected = _collected(site, sampling, dim, None, collected)
        return site.map(collected)
    for dim, sampling in enumerate(samplings, 2):
        collected = _collected(site, sampling, dim, site.shape[: dim + 1] + grad.shape[dim + 1 :], collected)
    return site.map(collected)
