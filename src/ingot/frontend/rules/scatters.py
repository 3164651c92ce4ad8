"""The ops that scatter, each as the `Updates` that it makes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ingot.frontend.rules.gathers import Lookup
from ingot.frontend.rules.places import extent_of, indexed_dims, place_type
from ingot.frontend.rules.updates import (
    SET,
    Updates,
    destination_with,
    element_of,
    scattered,
    still_checked,
    total_type,
    update_at,
    write_updates,
)
from ingot.frontend.scalars import Number, Scalar, call, scalar, where, widened
from ingot.frontend.site import NotLowered, Position, Site, at, axis, is_empty, lowers, replaced
from ingot.index import ONE, ZERO, Expr, equal, product, unflatten
from ingot.ir.combiners import folding
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View

_REDUCTIONS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _reduced(site: Site, base: View, updates: Updates, reduce: str, include_self: bool) -> View:
    op = _REDUCTIONS.get(reduce)
    if op is None or (reduce == "mean" and (site.mutates or not site.dtype.is_float)):
        raise NotLowered
    if reduce == "mean":
        return _mean(site, base, updates, include_self)
    dtype = total_type(site, updates)
    result = destination_with(site, base, dtype)
    if not include_self:
        identity = Scalar(folding(op, widened(site.dtype)).identity[0])
        result = write_updates(site, result, replace(updates, value=lambda _: identity), SET)
    result = write_updates(site, result, updates, op)
    return result if dtype is site.dtype else site.map(partial(at, result))


def _mean(site: Site, base: View, updates: Updates, include_self: bool) -> View:
    """The counts tell which elements no update has reached, so nothing need be cleared first."""
    dtype = total_type(site, updates)
    totals = write_updates(site, destination_with(site, base if include_self else 0, dtype), updates, "add")
    counts = destination_with(site, int(include_self), place_type(product(updates.shape) + 2))
    counts = write_updates(site, counts, replace(updates, value=lambda _: 1), "add")

    def mean(position: Position) -> Scalar:
        count = at(counts, position)
        value = at(totals, position) / count.to(dtype)
        return value if include_self else where(count > 0, value, at(base, position).to(dtype))

    return site.map(mean)


def _by_element(x: View, dim: int, index: View, source: View | Number) -> Updates:
    """As `scatter` has them: an index for each element."""
    if len({len(each.shape) for each in (x, index, source) if isinstance(each, View)}) > 1:
        raise NotLowered
    dim = axis(dim, len(x.shape))

    def place(lookup: Lookup, position: Position) -> Position:
        return replaced(position, dim, lookup.index(at(index, position), extent_of(x, dim)))[: len(x.shape)]

    row = dim if x.shape and replaced(index.shape, dim) == replaced(x.shape, dim) else None
    return Updates(index.shape, range(len(index.shape)), place, partial(element_of, source), row=row)


def _by_slice(x: View, dim: int, index: View, source: View | Number, wraps: bool = False) -> Updates:
    """As `index_add` has them: an index for each slice."""
    if not x.shape or (isinstance(source, View) and source.shape and len(source.shape) != len(x.shape)):
        raise NotLowered
    dim = axis(dim, len(x.shape))

    def place(lookup: Lookup, position: Position) -> Position:
        return replaced(position, dim, lookup.index(at(index, position[dim : dim + 1]), x.shape[dim]))

    shape = replaced(x.shape, dim, product(index.shape))
    return Updates(shape, range(len(shape)), place, partial(element_of, source), wraps)


@lowers("scatter")
def scatter(site: Site, x: View, dim: int, index: View, source: View | Number, reduce: str | None = None) -> View:
    updates = _by_element(x, dim, index, source)
    op = SET if reduce is None else _REDUCTIONS.get(reduce)
    dim = axis(dim, len(x.shape))
    if op is None:
        raise NotLowered
    is_one_hot = not is_empty(x.shape) and index.shape == replaced(x.shape, dim, ONE)
    if site.mutates or not is_one_hot:
        return scattered(site, x, updates, op)

    def one_hot(position: Position) -> Scalar:
        """With one update in each row, an element can tell whether it is hit, and so fuses with its readers."""
        lookup = Lookup(site)
        row = replaced(position, dim, ZERO)
        is_hit = equal(updates.place(lookup, row)[dim], position[dim])
        old = at(x, position)
        update = update_at(site, updates, row)
        new = update if op == SET else call(op, old.widen(), update.widen()).to(site.dtype)
        return still_checked(lookup, where(is_hit, new, old), is_hit)

    return site.map(one_hot)


lowers("scatter_add")(partial(scatter, reduce="add"))


@lowers("scatter_reduce")
def scatter_reduce(
    site: Site, x: View, dim: int, index: View, source: View, reduce: str, include_self: bool = True
) -> View:
    return _reduced(site, x, _by_element(x, dim, index, source), reduce, include_self)


@lowers("index_reduce")
def index_reduce(
    site: Site, x: View, dim: int, index: View, source: View, reduce: str, include_self: bool = True
) -> View:
    return _reduced(site, x, _by_slice(x, dim, index, source), reduce, include_self)


@lowers("index_add")
def index_add(site: Site, x: View, dim: int, index: View, source: View, alpha: Number = 1) -> View:
    updates = _by_slice(x, dim, index, source)
    scaled = replace(updates, value=lambda position: at(source, position).widen() * scalar(alpha, x.dtype).widen())
    return scattered(site, x, scaled, "add")


@lowers("index_copy")
def index_copy(site: Site, x: View, dim: int, index: View, source: View) -> View:
    return scattered(site, x, _by_slice(x, dim, index, source), SET)


@lowers("index_fill")
def index_fill(site: Site, x: View, dim: int, index: View, value: View | Number) -> View:
    return scattered(site, x, _by_slice(x, dim, index, value, wraps=True), SET)


@lowers("put")
def put(site: Site, x: View, index: View, source: View, accumulate: bool = False) -> View:
    def place(lookup: Lookup, position: Position) -> Position:
        return unflatten(lookup.index(at(index, unflatten(position[0], index.shape)), product(x.shape)), x.shape)

    shape = (product(index.shape),)
    updates = Updates(shape, [0], place, lambda position: at(source, unflatten(position[0], source.shape)), wraps=True)
    return scattered(site, x, updates, "add" if accumulate else SET)


@lowers("index_put", "_unsafe_index_put")
def index_put(site: Site, x: View, indices: Sequence[View | None], values: View, accumulate: bool = False) -> View:
    """The updates are shaped as `x[indices]` is."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or values.dtype is not x.dtype:
        raise NotLowered
    if not all(index.dtype.is_signed for index in given.values()):
        return _put_under_mask(site, x, given, values, accumulate)
    picked = indexed_dims(given)
    first = picked.start
    rank = picked.stop - picked.start
    aligned = zip(*((ONE,) * (rank - len(index.shape)) + index.shape for index in given.values()), strict=True)
    common = [next((extent for extent in extents if extent is not ONE), ONE) for extents in aligned]
    others = [dim for dim in range(len(x.shape)) if dim not in given]
    shape = (*(x.shape[dim] for dim in others[:first]), *common, *(x.shape[dim] for dim in others[first:]))

    def place(lookup: Lookup, position: Position) -> list[Expr]:
        found = {dim: lookup.index(at(index, position[picked]), x.shape[dim]) for dim, index in given.items()}
        found |= dict(zip(others, position[:first] + position[picked.stop :], strict=True))
        return [found[dim] for dim in range(len(x.shape))]

    def value(position: Position) -> Scalar:
        return at(values, (ZERO,) * len(values.shape) + position)  # it may have further leading dims of size 1

    updates = Updates(shape, [*others[:first], *[max(given)] * rank, *others[first:]], place, value, wraps=True)
    return scattered(site, x, updates, "add" if accumulate else SET)


def _put_under_mask(site: Site, x: View, masks: dict[int, View], values: View, accumulate: bool) -> View:
    """One value for all that a mask picks is a select, for which the host need not count them."""
    (dim, mask), *others = masks.items()
    end = dim + len(mask.shape)
    if site.mutates or others or product(values.shape) is not ONE or x.shape[dim:end] != mask.shape:
        raise NotLowered

    def body(position: Position) -> Scalar:
        old = at(x, position)
        value = at(values, (ZERO,) * len(values.shape))
        new = (old.widen() + value.widen()).to(x.dtype) if accumulate else value
        return where(at(mask, position[dim:end]).to(DType.BOOL), new, old)

    return site.map(body)
