"""Reads at positions that come from data. Every such index is checked, so none can reach outside its tensor."""

from collections.abc import Sequence
from typing import Any

from ingot.errors import OutOfRange
from ingot.frontend.rules.places import extent_of, indexed_dims
from ingot.frontend.scalars import Scalar, where
from ingot.frontend.site import NotLowered, Position, Site, at, axis, lowers, replaced
from ingot.index import ALWAYS, ZERO, Expr, Var, dot, product, provably_within, unflatten
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Input, View
from ingot.ir.rewrite import index_from
from ingot.ir.values import Fault, IndexValue, Read, checked
from ingot.plan.rewrites.matching import opened, sources


class Lookup:
    """Turns values into indices, for one element of one op."""

    def __init__(self, site: Site, wraps: bool = False) -> None:
        self.fault = Fault(OutOfRange, f"{site.origin.op}: an index is out of range")
        self.wraps = wraps  # a negative index counts from the end
        self.indices: list[tuple[Expr, Scalar]] = []

    def index(self, value: Scalar, extent: Expr) -> Expr:
        if extent is ZERO or not value.dtype.is_signed:
            raise NotLowered  # eager raises on an empty dim, and takes bytes for a mask
        known = opened(value.value)
        if isinstance(known, IndexValue) and isinstance(known.expr, Var) and provably_within(known.expr, extent):
            return known.expr  # an `arange`, as in `x[arange(n), picks]`, only walks along its dim
        if not extent.fits_32_bits:
            value = value.to(DType.I64)
        if self.wraps:
            value = where(value < 0, value + extent, value)
        ok = (value >= 0) & (value < extent)
        index = index_from(checked(value.value, ok.value, self.fault), extent)
        self.indices.append((index, ok))
        return index

    def read(self, x: View, position: Sequence[Expr]) -> Scalar:
        """An index drops out of the read if `x` is the same all along that dim. Its check must not."""
        value = at(x, position).value
        addresses = [dot(access.indices, access.func.layout) for access in sources(value) if _is_stored(access)]
        for index, ok in self.indices:
            if not any(index in address.leaves for address in addresses):
                value = checked(value, ok.value, self.fault)
        return Scalar(value)


def _is_stored(access: Read) -> bool:
    """Whether it is sure to stay a read of memory. Any other Func may be inlined."""
    return isinstance(access.func, Input) and access.mask is ALWAYS


@lowers("embedding")
def embedding(site: Site, table: View, ids: View, *_: Any) -> View:
    def body(position: Position) -> Scalar:
        lookup = Lookup(site)
        return lookup.read(table, (lookup.index(at(ids, position[:-1]), table.shape[0]), position[-1]))

    return site.map(body)


def _along(site: Site, x: View, dim: int, position: Position, index: Scalar) -> Scalar:
    lookup = Lookup(site)
    return lookup.read(x, replaced(position, dim, lookup.index(index, extent_of(x, dim))))


@lowers("gather")
def gather(site: Site, x: View, dim: int, index: View, sparse_grad: bool = False) -> View:
    return site.map(lambda position: _along(site, x, axis(dim, len(x.shape)), position, at(index, position)))


@lowers("index_select")
def index_select(site: Site, x: View, dim: int, index: View) -> View:
    dim = axis(dim, len(x.shape))
    return site.map(lambda position: _along(site, x, dim, position, at(index, position[dim : dim + 1] or (ZERO,))))


@lowers("take")
def take(site: Site, x: View, index: View) -> View:
    def body(position: Position) -> Scalar:
        lookup = Lookup(site, wraps=True)
        return lookup.read(x, unflatten(lookup.index(at(index, position), product(x.shape)), x.shape))

    return site.map(body)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def advanced_index(site: Site, x: View, indices: Sequence[View | None]) -> View:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given:
        raise NotLowered
    picked = indexed_dims(given)

    def body(position: Position) -> Scalar:
        lookup = Lookup(site, wraps=True)
        others = iter(position[: picked.start] + position[picked.stop :])
        found = {dim: lookup.index(at(index, position[picked]), x.shape[dim]) for dim, index in given.items()}
        return lookup.read(x, [found[dim] if dim in found else next(others) for dim in range(len(x.shape))])

    return site.map(body)
