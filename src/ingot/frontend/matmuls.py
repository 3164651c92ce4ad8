"""mm, addmm, bmm and baddbmm as Funcs. `linear`, `matmul` and `einsum` reach us as these and views.

They stay library calls in the graph. The planner asks for their definition where it wants a kernel of our own.
"""

from dataclasses import replace
from typing import Any

import torch

from ingot.frontend.scalars import Scalar, widened
from ingot.frontend.site import Layout, Position, Site, at
from ingot.index import row_major
from ingot.ir.combiners import folding
from ingot.ir.contractions import to_tf32
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, Origin, Reduce, View

MATMULS = frozenset(f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm"))


def allows_tf32() -> bool:
    return str(torch.backends.cuda.matmul.fp32_precision) == "tf32"


def define_matmul(
    origin: Origin, result: Layout, tf32: bool, *operands: Any, beta: Any = 1, alpha: Any = 1, on_cpu: bool = False
) -> list[Func]:
    """For tensor cores, or `on_cpu` for vector units, which multiply every type of float as it is."""
    *bias, a, b = operands
    is_plain = all(isinstance(x, View) and x.dtype is result.dtype and x.func.device == result.device for x in operands)
    has_unit = result.dtype.is_float if on_cpu else result.dtype.is_half or (tf32 and result.dtype is DType.F32)
    if not (is_plain and has_unit and isinstance(alpha, int | float) and isinstance(beta, int | float)) or alpha == 0:
        return []

    def factor(x: View, position: Position) -> Scalar:
        return at(x, position).widen() if x.dtype.is_half or on_cpu else Scalar(to_tf32(at(x, position).value))

    def term(position: Position, k: Position) -> list[Scalar]:
        *batch, m, n = position
        return [factor(a, (*batch, m, *k)) * factor(b, (*batch, *k, n))]

    def element(position: Position) -> Scalar:
        scaled = total(position) * alpha
        return scaled + at(bias[0], position).widen() * beta if bias and beta != 0 else scaled  # beta=0 ignores NaN too

    shape = (*a.shape[:-1], b.shape[-1])  # not the traced one, if the operands have been padded
    site = Site(origin, [replace(result, shape=shape, strides=row_major(shape))])
    (total,) = site.reduce(shape, a.shape[-1:], folding("add", widened(result.dtype)), term)
    (product,) = site.funcs
    assert isinstance(product, Reduce)
    product.is_tiled = True
    site.map(element)
    return [func for func in site.funcs if isinstance(func, Func)]
