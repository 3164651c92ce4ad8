"""What eager refuses for being out of range: a number that its dtype cannot hold, or a probability beyond 0 to 1."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ingot.frontend import private
from ingot.frontend.float8 import TORCH_TYPES, is_refused
from ingot.frontend.scalars import Scalar
from ingot.frontend.site import Site, at, lowers
from ingot.ir.funcs import View
from ingot.ir.values import Fault, checked

aten = torch.ops.aten

Decomposition = Callable[..., Any]


def may_overflow(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype) -> bool:
    """Whether a call has a parameter, such as a fill value or a bound, that `dtype` may not hold.

    Some of eager's kernels refuse such a number, and others wrap it or make it infinite. So ATen gets the call.
    """
    return not all(_fits(number, dtype) for number in private.scalar_parameters(op, args, kwargs))


def _fits(number: Any, dtype: torch.dtype) -> bool:
    if dtype is torch.bool or dtype.is_complex or not isinstance(number, int | float | torch.SymInt | torch.SymFloat):
        return True
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if isinstance(number, torch.SymInt | torch.SymFloat):  # a size or a hyperparameter, which a wide type holds
        return limits.max >= 2**31 - 1
    if dtype is torch.float8_e4m3fn and math.isinf(number):
        return False
    return limits.min <= number <= limits.max or (dtype.is_floating_point and not math.isfinite(number))


def with_range_checks(decompositions: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    """The same decompositions, which now refuse what their ops do."""
    table = {op: partial(_unless_refused, op, rule) for op, rule in decompositions.items()}
    for op in (aten.masked_fill.Tensor, aten.index_fill.int_Tensor):
        table[op] = partial(_fill_from_tensor, op, table[op])
    table[aten.binary_cross_entropy.default] = partial(_of_probabilities, table[aten.binary_cross_entropy.default])
    return dict(table)


def _unless_refused(op: Any, rule: Decomposition, *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.get("dtype") or next((x.dtype for x in args if isinstance(x, Tensor)), None)
    overflows = dtype is not None and may_overflow(op, args, kwargs, dtype)
    return NotImplemented if overflows or is_refused(op, args, kwargs) else rule(*args, **kwargs)


def _fill_from_tensor(op: Any, rule: Decomposition, x: Tensor, *args: Any) -> Any:
    *places, value = args
    is_real = not (x.is_complex() or value.is_complex())
    is_float8 = not TORCH_TYPES.isdisjoint((x.dtype, value.dtype))  # which have no promotion
    if is_float8 and x.dtype is not value.dtype:
        return NotImplemented
    if x.dtype is torch.bool or not is_real or torch.promote_types(value.dtype, x.dtype) is x.dtype:
        return rule(x, *args)
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    wide = value.double()
    least = -limits.max if limits.min == 0 and not value.is_floating_point() else limits.min  # an integer wraps
    fits = (wide >= float(least)) & (wide <= float(limits.max))
    if x.is_floating_point():
        fits = fits | ~wide.isfinite()
    message = f"value cannot be converted to type {x.dtype} without overflow"
    return op(x, *places, check(value, fits, message).to(x.dtype))


def _of_probabilities(rule: Decomposition, x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    def probability(name: str, each: Tensor) -> Any:
        return check(each, (each >= 0) & (each <= 1), f"all elements of {name} should be between 0 and 1")

    return rule(probability("input", x), probability("target", target), *args, **kwargs)


@torch.library.custom_op("ingot::check", mutates_args=())
def check(x: Tensor, ok: Tensor, message: str) -> Tensor:
    """`x`, or an error unless all of `ok` holds. This definition runs only where a graph is interpreted."""
    if not ok.all():
        raise RuntimeError(message)
    return x.clone()


check.register_fake(lambda x, ok, message: torch.empty_like(x))


@lowers("ingot.check")
def _check(site: Site, x: View, ok: View, message: str) -> View:
    fault = Fault(RuntimeError, message)
    return site.map(lambda position: Scalar(checked(at(x, position).value, at(ok, position).value, fault)))
