"""What stands for a tensor that no single Func holds: a complex one, or a real one that is only marked as negated."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ingot.frontend.rules.elementwise import Operand, element
from ingot.frontend.scalars import Scalar, scalar, where
from ingot.frontend.site import Layout, NotLowered, Position, Rule, Site, at, lowers
from ingot.index import ALWAYS, ONE, ZERO, Expr, Shape, Var, as_expr, less, product
from ingot.ir.dtypes import DType
from ingot.ir.funcs import Func, View
from ingot.ir.rewrite import masked, rewrite, substitute, walk
from ingot.ir.values import Read, Value
from ingot.plan.fusion.inline import MOST_NODES, is_intricate

PART_TYPES = {torch.complex64: DType.F32, torch.complex128: DType.F64}
RULES: dict[str, Rule] = {}
lowers_encoded = partial(lowers, table=RULES)


class Pair(NamedTuple):
    real: Scalar
    imag: Scalar


@dataclass(frozen=True, eq=False)
class Encoded:
    memory: View  # as eager stores it. The real and the imaginary part of a complex tensor lie along one more dim
    is_complex: bool = True  # or else it is real, and negated
    is_conj: bool = False  # it is marked as conjugated
    is_fresh: bool = False  # it is no view of another tensor
    is_formula: bool = False  # a complex op has defined the memory's Func, and another may repeat its formula

    @property
    def shape(self) -> Shape:
        return self.memory.shape[:-1] if self.is_complex else self.memory.shape

    def pair_at(self, position: Position) -> Pair:
        if not self.is_complex:
            return Pair(-at(self.memory, position), scalar(0, self.memory.dtype))
        real, imag = (at(self.memory, (*position, k)) for k in (ZERO, ONE))
        if self.is_formula:
            readers = 2 * product(index.extent for index in position if isinstance(index, Var))
            real, imag = (spelt_out(part, {self.memory.func}, readers) for part in (real, imag))
        return Pair(real, -imag if self.is_conj else imag)


def spelt_out(element: Scalar, maps: Set[Func], readers: Expr) -> Scalar:
    """Puts the formulas of `maps` in place of reads of them, unless they are long or a broadcast would repeat them.

    Both parts of a product read both parts of a factor. The planner would count two uses, and store the factor.
    """

    def inline(_: Value, value: Value) -> Value:
        if not (isinstance(value, Read) and value.func in maps):
            return value
        body = substitute(value.func.bodies[0], dict(zip(value.func.axes, value.indices, strict=True)))
        values = walk([body])
        is_repeated = value.mask is ALWAYS and product(value.func.shape) is not readers
        if is_repeated or len(values) > MOST_NODES // 2 or any(map(is_intricate, values)):
            return value
        return masked(rewrite([body], inline)[0], value.mask)

    return Scalar(rewrite([element.value], inline)[0])


ComplexOperand = Encoded | Operand | complex


def pair_at(x: ComplexOperand, position: Position, dtype: DType) -> Pair:
    """Eager promotes a real operand too, so its imaginary zero takes part: times an infinity it is NaN."""
    if isinstance(x, Encoded):
        return Pair(*(part.to(dtype) for part in x.pair_at(position)))
    real, imag = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    return Pair(element(real, position, dtype), scalar(imag, dtype))


def map_pairs(site: Site, pair: Callable[[Position], Pair]) -> Encoded:
    """Defines a complex result in fresh memory."""
    paired = replace(site, results=[in_pairs(site.results[0])])
    memory = paired.map(lambda position: where(less(position[-1], 1), *pair(position[:-1])))
    return Encoded(memory, is_fresh=True, is_formula=True)


def innermost_dim(site: Site, x: Encoded | Layout) -> int | None:
    """The dim along which elements lie nearest, counted from the end."""
    strides = x.memory.strides if isinstance(x, Encoded) else x.strides
    dims = enumerate(zip(x.shape, strides or (), strict=False), -len(x.shape))
    steps = {dim: site.typical(stride) for dim, (extent, stride) in dims if extent is not ONE and stride is not ZERO}
    return min(steps, key=steps.__getitem__, default=None)


def map_elements(formula: Callable[..., Pair], site: Site, *operands: ComplexOperand) -> Encoded:
    """An elementwise op. The CPU transposes only single elements in blocks, so ATen is faster at transposing pairs."""
    whole = [
        x for x in operands if isinstance(x, Encoded) and x.shape == site.shape and ZERO not in (x.memory.strides or ())
    ]
    if site.on_cpu and any(innermost_dim(site, x) != innermost_dim(site, site.results[0]) for x in whole):
        raise NotLowered
    return map_pairs(site, lambda position: formula(*(pair_at(x, position, site.dtype) for x in operands)))


def in_pairs(layout: Layout) -> Layout:
    """That of `view_as_real`."""
    return Layout((*layout.shape, as_expr(2)), (*(2 * s for s in layout.strides), ONE), layout.dtype, layout.device)


# The host runs these two.


def as_pairs(z: Tensor, is_conj: bool) -> Tensor:
    """The memory of `z`, if it is marked as it was traced. A hook or an op may have changed the mark."""
    return torch.view_as_real((z.conj() if is_conj else z).resolve_conj().resolve_neg())


def as_complex(pairs: Tensor) -> Tensor:
    """Autograd forbids writing to an output that it knows to be a view, and eager's is none."""
    return torch.view_as_complex(pairs).detach()
