"""How an elementwise formula becomes a rule: broadcast, promote, widen, compute, round."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeVar

import torch

from ingot.frontend.rules.precision import precision_for
from ingot.frontend.scalars import Number, Scalar, scalar, widened
from ingot.frontend.site import NotLowered, Position, Site, at, lowers
from ingot.index import Expr
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View

Operand = View | Number
F = TypeVar("F", bound=Callable[..., Scalar])


def element(x: Operand, position: Position, dtype: DType) -> Scalar:
    return scalar(at(x, position) if isinstance(x, View) else x, dtype)


def pointwise(
    *ops: str,
    operands: int = 1,
    gpu_operands: int = 0,
    compares: bool = False,
    composite: bool = False,
    integers: bool = True,
) -> Callable[[F], F]:
    """Registers `formula(*operands, *parameters)`.

    The operands are rounded to their common type and then widened. That type is the result's, unless the op
    `compares`. Parameters such as a slope are not rounded, unless eager on a GPU treats the first `gpu_operands`
    arguments as operands. A `composite` formula takes a `Precision` first. Without `integers`, ATen gets those, to
    refuse them.
    """

    def register(formula: F) -> F:
        @lowers(*ops)
        def rule(site: Site, *args: Any, **kwargs: Any) -> View:
            if not (integers or site.dtype.is_float):
                raise NotLowered
            count = operands if site.on_cpu else max(operands, gpu_operands)
            common = promoted(args[:count]) if compares else site.dtype
            wide = widened(common)
            first = [precision_for(site.dtype)] if composite else []

            def body(position: Position) -> Scalar:
                def parameter(x: Any) -> Any:
                    return element(x, position, wide) if isinstance(x, View | Expr | Scalar) else x

                values = [None if x is None else element(x, position, common).to(wide) for x in args[:count]]
                named = {key: parameter(x) for key, x in kwargs.items()}
                return formula(*first, *values, *map(parameter, args[count:]), **named)

            return site.map(body)

        return formula

    return register


def floats_only(x: Scalar) -> Scalar:
    if not x.dtype.is_float:
        raise NotLowered
    return x


def promoted(operands: Iterable[Operand]) -> DType:
    """As `torch.result_type`: a 0-d tensor or a number counts only if it is of a higher kind than the rest."""
    ranked = [_rank_and_dtype(x) for x in operands]
    groups = ([dtype for rank, dtype in ranked if rank == wanted] for wanted in range(3))
    dtypes = [reduce(_promote, group) for group in groups if group]
    return reduce(lambda high, low: _promote(high, low) if _kind(low) > _kind(high) else high, dtypes)


def _rank_and_dtype(x: Operand) -> tuple[int, DType]:
    if isinstance(x, View):
        return (0 if x.shape else 1), x.dtype
    if isinstance(x, float) or (isinstance(x, Scalar) and x.dtype.is_float):
        return 2, _from_torch(torch.get_default_dtype())
    return 2, DType.BOOL if isinstance(x, bool | Scalar) else DType.I64


def _kind(dtype: DType) -> int:
    return 2 * dtype.is_float + dtype.is_integer


def _promote(a: DType, b: DType) -> DType:
    return a if a is b else _from_torch(torch.promote_types(getattr(torch, a.value), getattr(torch, b.value)))


def _from_torch(dtype: torch.dtype) -> DType:
    return DType(str(dtype).removeprefix("torch."))
