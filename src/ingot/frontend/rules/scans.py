"""Running totals along a dim. As in eager, the CPU keeps a float32 total in float64."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ingot.frontend.rules.arithmetic import log_of_sum
from ingot.frontend.rules.places import extent_of, place_type
from ingot.frontend.scalars import Scalar, scalar, widened
from ingot.frontend.site import NotLowered, Position, Site, at, axis, is_empty, lowers
from ingot.index import ONE, axes_of, product
from ingot.ir.combiners import Combiner, folding, locating, states
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Scan, View
from ingot.ir.values import const, read

State = Callable[[Position], Sequence[Scalar]]


def _scan(site: Site, dim: int, combiner: Combiner, elements: State) -> View | list[View]:
    """Defines one result for each part of the combiner's state."""
    axes = axes_of(site.shape)
    parts = range(len(site.results))
    if is_empty(site.shape) or not axes or axes[dim].extent is ONE:
        return _each_part(site, elements)
    if _library_is_faster(site, dim, combiner):
        raise NotLowered
    scan = site.add(
        Scan,
        axes=axes,
        along=(axes[dim],),
        combiner=combiner,
        elements=tuple(part.value for part in elements(axes)),
        rounded_to=tuple(result.dtype for result in site.results),
        strides=site.results[0].strides,
    )
    if len(parts) == 1:
        return View.of(scan)
    return _each_part(site, lambda position: [Scalar(read(scan, position, part)) for part in parts])


def _each_part(site: Site, state: State) -> View | list[View]:
    def element(part: int, position: Position) -> Scalar:
        return state(position)[part]

    views = [site.map(partial(element, part), part) for part in range(len(site.results))]
    return views if len(views) > 1 else views[0]


def _library_is_faster(site: Site, dim: int, combiner: Combiner) -> bool:
    """Along memory the CPU has no vectors, and ATen's branches beat our selects."""
    is_large = site.typical(product(site.shape)) > site.costs.most_serial_scan_elements
    return site.on_cpu and is_large and combiner.name not in ("add", "mul") and site.results[0].strides[dim] is ONE


def _total_type(site: Site) -> DType:
    return DType.F64 if site.on_cpu and site.dtype is DType.F32 else widened(site.dtype)


def _running(op: str, site: Site, x: View, dim: int) -> View | list[View]:
    if site.dtype is DType.BOOL:
        raise NotLowered
    dtype = _total_type(site)
    return _scan(site, axis(dim, len(x.shape)), folding(op, dtype), lambda i: [at(x, i).to(site.dtype).to(dtype)])


lowers("cumsum")(partial(_running, "add"))
lowers("cumprod")(partial(_running, "mul"))


@lowers("logcumsumexp")
def logcumsumexp(site: Site, x: View, dim: int) -> View | list[View]:
    if not x.dtype.is_float:
        raise NotLowered
    dtype = _total_type(site)
    (a,), (b,) = states([dtype])
    total = log_of_sum("exp", 1.0, Scalar(a), Scalar(b))
    combiner = Combiner("logaddexp", (const(-math.inf, dtype),), (total.value,), None)
    return _scan(site, axis(dim, len(x.shape)), combiner, lambda position: [at(x, position).to(dtype)])


def _running_extreme(op: str, site: Site, x: View, dim: int) -> View | list[View]:
    dim = axis(dim, len(x.shape))
    dtype = DType.U8 if x.dtype is DType.BOOL else widened(x.dtype)
    place = place_type(extent_of(x, dim))

    def elements(position: Position) -> list[Scalar]:
        return [at(x, position).to(dtype), scalar(position[dim] if position else 0, place)]

    return _scan(site, dim, locating(op, dtype, place, last=True), elements)


lowers("cummax")(partial(_running_extreme, "max"))
lowers("cummin")(partial(_running_extreme, "min"))
