"""Tensors made from nothing, and plain copies."""

from typing import Any

import torch

from ingot.frontend.rules.elementwise import Operand, element
from ingot.frontend.scalars import Number, scalar, where, widened
from ingot.frontend.site import NotLowered, Site, lowers
from ingot.index import Expr, axes_of, equal
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Blank, Input, View
from ingot.ir.graph import Constant


@lowers("zeros", "new_zeros", "zeros_like", "zero", "_efficientzerotensor")
def zeros(site: Site, *_: Any) -> View:
    return site.map(lambda _: 0)


@lowers("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "empty_permuted")
def empty(site: Site, *_: Any) -> View:
    zero = scalar(0, site.dtype).value
    return View.of(site.add(Blank, axes=axes_of(site.shape), body=zero, strides=site.results[0].strides))


@lowers("ones")
def ones(site: Site, *_: Any) -> View:
    return site.map(lambda _: 1)


@lowers("clone", "_to_copy", "prims.convert_element_type", "scalar_tensor", "_conj_physical")
def copy(site: Site, source: Operand, *_: Any) -> View:
    return site.map(lambda position: element(source, position, site.dtype))


@lowers("full", "full_like", "fill", "copy")
def overwrite(site: Site, _: Any, source: Operand, non_blocking: bool = False) -> View:
    return copy(site, source)


@lowers("lift_fresh_copy")
def literal(site: Site, x: View) -> View:
    """A tensor that the program spells out. A single number goes into the code."""
    handle = x.func.handle if isinstance(x.func, Input) else None
    if isinstance(handle, Constant) and type(handle.value) is torch.Tensor and handle.value.numel() == 1:
        return copy(site, handle.value.item())
    return copy(site, x)


@lowers("arange.start_step", "arange.start")
def arange(site: Site, start: Number, end: Any, step: Number = 1) -> View:
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return site.map(lambda position: position[0] * step + start)
    if not site.dtype.is_float:
        raise NotLowered
    wide = DType.F64 if site.on_cpu and site.dtype is DType.F32 else widened(site.dtype)  # as eager accumulates
    return site.map(lambda position: scalar(position[0], wide) * scalar(step, wide) + scalar(start, wide))


@lowers("arange.default")
def arange_from_zero(site: Site, end: Any) -> View:
    return arange(site, 0, end)


@lowers("prims.iota")
def iota(site: Site, length: Any, start: Number, step: Number, requires_grad: bool) -> View:
    return arange(site, start, None, step)


@lowers("eye")
def eye(site: Site, *_: Any) -> View:
    return site.map(lambda position: where(equal(*position), scalar(1, site.dtype), 0))
