"""mm, addmm, bmm and baddbmm as `Matmul` nodes. `linear`, `matmul` and `einsum` reach us as these and views."""

import torch

from ingot.ir.funcs import View
from ingot.ir.graph import Call, GroupedMatmul, Matmul


@torch.library.custom_op("ingot::wide_mm", mutates_args=())
def _wide_mm(lhs: torch.Tensor, rhs: torch.Tensor) -> torch.Tensor:
    """The product of two 16-bit matrices, before it is rounded. Only on a GPU does ATen have that."""
    return torch.mm(lhs, rhs, out_dtype=torch.float32) if lhs.is_cuda else lhs.float() @ rhs.float()


_wide_mm.register_fake(lambda lhs, rhs: lhs.new_empty((lhs.shape[0], rhs.shape[1]), dtype=torch.float32))
wide_mm = torch.ops.ingot.wide_mm.default

MATMULS = frozenset({str(wide_mm), *(f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm"))})
GROUPED_MATMUL = "aten._grouped_mm.default"


def allows_tf32() -> bool:
    return str(torch.backends.cuda.matmul.fp32_precision) == "tf32"


def as_matmul(call: Call) -> Call:
    """A call of one of `MATMULS`. It stays opaque if an operand is sparse, complex or of 8-bit floats."""
    if not all(isinstance(operand, View) and not operand.dtype.is_float8 for operand in call.args):
        return call
    *addend, lhs, rhs = call.args
    return Matmul(
        target=call.target,
        origin=call.origin,
        lhs=lhs,
        rhs=rhs,
        addend=addend[0] if addend else None,
        alpha=call.kwargs.get("alpha", 1),
        beta=call.kwargs.get("beta", 1),
        allows_tf32=allows_tf32(),
        is_rounded=call.target is not wide_mm,
    )


def as_grouped_matmul(call: Call) -> Call:
    """A call of `_grouped_mm`. It stays opaque unless it groups the rows of its left factor, or K."""
    given = dict(zip(("self", "mat2", "offs", "bias", "out_dtype"), call.args, strict=False)) | call.kwargs
    lhs, rhs, ends = operands = tuple(given.pop(name, None) for name in ("self", "mat2", "offs"))
    if not (isinstance(lhs, View) and isinstance(rhs, View) and isinstance(ends, View) and len(lhs.shape) == 2):
        return call
    if given.get("bias") is not None or str(given.get("out_dtype")) not in ("None", f"torch.{lhs.dtype.value}"):
        return call
    return GroupedMatmul(call.target, operands, {}, call.origin, is_library=True)
