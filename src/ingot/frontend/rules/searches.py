"""Looking a value up in a tensor: by bisection in a sorted one, and by comparison with each element in a short one."""

from typing import Any

from ingot.frontend.rules.elementwise import Operand, element, promoted
from ingot.frontend.scalars import Scalar, call, scalar, where
from ingot.frontend.site import NotLowered, Position, Site, lowers
from ingot.index import ZERO, product
from ingot.ir.combiners import folding
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.rewrite import index_from

MOST_BISECTED = 1 << 12  # edges. A limit on code size, since each halving is written out


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def search_sorted(
    site: Site,
    edges: View,
    x: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> View:
    """Eager's very bisection, so that the two agree even on NaN and on edges that are not sorted."""
    extent = edges.shape[-1]
    dtype = promoted([edges, x])
    right = right or side == "right"
    if sorter is not None or not 0 < (extent.constant or 0) <= MOST_BISECTED:
        raise NotLowered

    def body(position: Position) -> Scalar:
        value = element(x, position, dtype).widen()
        start = scalar(0, DType.I32)
        end = scalar(extent, DType.I32)
        for _ in range(int(extent).bit_length()):
            middle = call("shr", start + end, 1)
            place = index_from(call("min", middle, extent - 1).value, extent)
            edge = element(edges, (*position[:-1], place), dtype).widen()
            is_above = ~(edge > value if right else edge >= value) & (start < end)
            start = where(is_above, middle + 1, start)
            end = where(is_above, end, middle)
        return start

    return site.map(body)


@lowers("bucketize.Tensor", "bucketize.Scalar")
def bucketize(site: Site, x: Operand, edges: View, out_int32: bool = False, right: bool = False) -> View:
    return search_sorted(site, edges, x, right=right)


@lowers("isin.Tensor_Tensor")
def is_in(site: Site, x: View, candidates: View, assume_unique: bool = False, invert: bool = False) -> View:
    if product(candidates.shape).hi > site.costs.most_isin_candidates or ZERO in candidates.shape:
        raise NotLowered
    dtype = promoted([x, candidates])

    def matches(position: Position, step: Position) -> list[Scalar]:
        return [element(x, position, dtype).widen().eq(element(candidates, step, dtype).widen())]

    (found,) = site.reduce(site.shape, candidates.shape, folding("or", DType.BOOL), matches)
    return site.map(lambda position: ~found(position) if invert else found(position))
