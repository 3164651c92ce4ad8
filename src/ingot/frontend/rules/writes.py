"""Writes through views. Each goes to a copy of the whole Func beneath, and its result is the same view of that copy."""

from dataclasses import replace
from typing import Any

from ingot.frontend.rules.elementwise import element
from ingot.frontend.rules.updates import updated
from ingot.frontend.site import NotLowered, Rule, Site, is_empty
from ingot.index import ALWAYS, dot
from ingot.ir.funcs import Blank, Func, Input, Map, View
from ingot.ir.graph import Call, Update, Write, copied_func
from ingot.ir.regions import address_of, region_of
from ingot.ir.values import Read


def in_a_copy(site: Site, x: View) -> View:
    func = x.func
    whole = View.of(func)
    kind = Blank if isinstance(func, Blank) and not site.is_deterministic else Map
    return replace(x, func=site.add(kind, axes=whole.axes, body=whole.at(whole.axes), strides=func.layout))


def scatter_in_place(rule: Rule, site: Site, x: View, *args: Any, **kwargs: Any) -> View:
    result: View = rule(replace(site, mutates=True), in_a_copy(site, x), *args, **kwargs)
    return replace(result, strides=site.results[0].strides)


def write_part(show: Rule, encloses: bool, site: Site, x: View, value: View, *place: Any, **named: Any) -> View:
    """`show` is the rule of the view that picks the part."""
    layout = replace(site.results[0], shape=value.shape, strides=value.strides or value.shape)
    part: View = show(replace(site, results=[layout]), x, *place, **named)
    if encloses and _first_contents(value.func) is x.func and dot(value.indices, x.func.layout) is address_of(part):
        return replace(x, func=value.func, strides=site.results[0].strides)
    if isinstance(x.func, Input) and isinstance(x.func.handle, Update) and _is_copy_of(value, part):
        return replace(x, strides=site.results[0].strides)
    region = region_of(part)
    if region is None or is_empty(part.shape):
        raise NotLowered
    contents = View.of(site.add(Map, axes=part.axes, body=element(value, part.axes, site.dtype).value))
    destination = in_a_copy(site, x)
    write = Write(args=(View.of(destination.func), contents), region=region, origin=site.origin)
    return replace(updated(site, destination, write), strides=site.results[0].strides)


def call_in_place(site: Site, call: Call, target: Any) -> View:
    """For a scatter that its rule declines. `target` is ATen's form that writes to its first argument."""
    x, *operands = call.args
    if not isinstance(x, View) or (region := region_of(x)) is None:
        raise NotLowered
    destination = in_a_copy(site, x)
    update = Update(
        target,
        (View.of(destination.func), *operands),
        call.kwargs,
        replace(site.origin, op=str(target)),
        is_library=True,
        overwrites=True,
        takes_mask=call.takes_mask,
        region=region,
    )
    return replace(updated(site, destination, update), strides=site.results[0].strides)


def _is_copy_of(value: View, part: View) -> bool:
    """`x[i] += y` ends by assigning `x[i]` to itself."""
    body = value.func.body if isinstance(value.func, Map) else None
    if not (isinstance(body, Read) and body.func is part.func and body.mask is ALWAYS):
        return False
    moved = dict(zip(value.func.axes, value.indices, strict=True))
    return dot(body.indices, part.func.layout).substitute(moved) is address_of(part)


def _first_contents(version: Func) -> Func | None:
    """The Func of which it is an updated copy."""
    while isinstance(version, Input) and isinstance(version.handle, Update):
        version = version.handle.destination
    return copied_func(version)
