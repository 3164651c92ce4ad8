"""Writes at positions that come from data. Every such index is checked, and one that fails writes nothing.

A scatter is two steps: its base is copied, and then each update goes to its place in the copy. The planner drops a copy
that is not needed. Each rule only says what the updates are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ingot.frontend.rules.gathers import Lookup
from ingot.frontend.scalars import Number, Scalar, scalar, widened
from ingot.frontend.site import Element, NotLowered, Position, Site, at, is_empty
from ingot.index import ONE, ZERO, Expr, Shape, axes_of, dot, product
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Input, Map, View
from ingot.ir.graph import Scatter, Update
from ingot.ir.regions import region_of
from ingot.ir.values import checked, index_value

SET = "set"


@dataclass(frozen=True)
class Updates:
    shape: Shape
    dims: Sequence[int]  # for each of their own dims, the result's dim that it moves along
    place: Callable[[Lookup, Position], Sequence[Expr]]
    value: Callable[[Position], Number]
    wraps: bool = False  # a negative index counts from the end
    counts: Element | None = None  # false for an update that is left out
    row: int | None = None  # the result's dim that the index chooses, if the updates span all the others


def scattered(site: Site, base: View | Number, updates: Updates, op: str) -> View:
    """`base` with the updates combined into it by `op`."""
    dtype = site.dtype if op == SET else total_type(site, updates)
    result = write_updates(site, destination_with(site, base, dtype), updates, op)
    return result if dtype is site.dtype else site.map(partial(at, result))


def total_type(site: Site, updates: Updates) -> DType:
    """The card combines 4 or 8 bytes at once, and a 16-bit total would lose its small terms."""
    if site.dtype.size >= 4:
        return site.dtype
    count = site.typical(product(updates.shape))
    most = max(site.costs.most_widened_elements, site.costs.most_widened_per_update * count)
    is_too_large = site.typical(product(site.shape)) > most and not _widens_on_the_chip(site, updates.row)
    if site.mutates or site.dtype is DType.BOOL or is_too_large:
        raise NotLowered
    return widened(site.dtype) if site.dtype.is_float else DType.I32


def _widens_on_the_chip(site: Site, row: int | None) -> bool:
    if row is None or site.results[0].strides[row] is not ONE:
        return False
    length = site.typical(site.shape[row])
    has_rows = site.typical(product(site.shape)) >= site.costs.least_widened_rows * length
    return has_rows and length <= site.costs.most_widened_row_elements


def destination_with(site: Site, base: View | Number, dtype: DType) -> View:
    """Memory that holds the base, and that may be written to."""
    if site.mutates:
        assert isinstance(base, View)
        return base
    axes = axes_of(site.shape)
    body = scalar(0 if is_empty(site.shape) else element_of(base, axes), dtype)
    return View.of(site.add(Map, axes=axes, body=body.value, strides=site.results[0].strides))


def element_of(x: View | Number, position: Position) -> Number:
    return at(x, position) if isinstance(x, View) else x


def write_updates(site: Site, destination: View, updates: Updates, op: str) -> View:
    """Returns the same memory, as it is afterwards."""
    if is_empty(updates.shape):
        return destination
    if is_empty(site.shape) or (region := region_of(destination)) is None:
        raise NotLowered
    strides = region.strides
    dtype = destination.dtype
    # The updates are taken in the order of the result's memory, so that neighbouring ones land side by side.
    order = sorted(range(len(updates.shape)), key=lambda n: -site.typical((*strides, ZERO)[updates.dims[n]]))
    axes = axes_of([updates.shape[n] for n in order])
    position = tuple(axes[order.index(n)] for n in range(len(order)))
    lookup = Lookup(site, updates.wraps)
    address = dot(updates.place(lookup, position), strides)
    value = update_at(site, updates, position).to(dtype)
    order_shows = bool(value.value.leaves) if op == SET else dtype.is_float and op in ("add", "mul")
    if order_shows and site.is_deterministic:
        raise NotLowered
    counts = scalar(True, DType.BOOL) if updates.counts is None else updates.counts(position)
    for _, ok in lookup.indices:
        counts &= ok
    bodies = still_checked(lookup, value, address).value, index_value(address), counts.value
    operands = [View.of(site.add(Map, axes=axes, body=body)) for body in bodies]
    whole = View.of(destination.func)
    return updated(site, destination, Scatter(args=(whole, *operands), region=region, op=op, origin=site.origin))


def updated(site: Site, destination: View, update: Update) -> View:
    """Adds the update, and returns the same view of the version that it leaves."""
    site.funcs.append(update)
    old = destination.func
    new = site.add(Input, axes=axes_of(old.shape), strides=old.layout, handle=update, dtype=destination.dtype)
    return replace(destination, func=new)


def update_at(site: Site, updates: Updates, position: Position) -> Scalar:
    return scalar(updates.value(position), site.dtype)


def still_checked(lookup: Lookup, value: Scalar, user: Any) -> Scalar:
    """An index along a dim of size 1 drops out of its `user`. Its check must not."""
    for index, ok in lookup.indices:
        if index not in user.leaves:
            value = Scalar(checked(value.value, ok.value, lookup.fault))
    return value
