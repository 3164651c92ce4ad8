"""Matmuls of 8-bit operands: which become kernels of ours, and their Funcs.

tensor or row scales    result = sum over k of (a[m, k] * b[k, n])  * sa[m] * sb[n] + bias[n]
block scales            result = sum over k of (a[m, k] * b[k, n] * (sa[m, k // 128] * sb[k // 128, n])) + bias[n]
"""

from ingot.index import axes_of
from ingot.ir.combiners import folding
from ingot.ir.contractions import Float8Sum, Role, sum_in_runs
from ingot.ir.dtypes import DType
from ingot.ir.eight_bit import BLOCK, EightBitMatmul
from ingot.ir.funcs import Input, Map, Reduce
from ingot.ir.graph import FACTORS, MatmulArg
from ingot.ir.values import apply, cast, read
from ingot.machines import Gpu
from ingot.plan.context import Context, MatmulBackend
from ingot.plan.layout.strides import is_loadable
from ingot.plan.matmul.definition import broadcast_element, result_of
from ingot.plan.matmul.operands import reuse


def why_not_ours(matmul: EightBitMatmul, context: Context) -> str | None:
    """Why it is not even tried as a kernel of ours."""
    gpu = context.machine(matmul.device)
    if not isinstance(gpu, Gpu):
        return "on the CPU, the library multiplies 8-bit operands"
    if matmul.dtype.is_float and not gpu.features.float8_products:
        return "this card's tensor cores take no 8-bit floats"
    if (backend := context.backend(matmul)) is not MatmulBackend.AUTO:
        return None if backend.is_ours else "the option `matmul` chose the library"
    if _kind(matmul) not in gpu.gemm.eight_bit.automatic:
        return 'on this card, Ingot\'s kernels for such 8-bit products run only under `matmul="ingot"`'
    if not all(_is_cheap_to_load(matmul, factor, gpu, context) for factor in FACTORS):
        return "an operand is unaligned or not contiguous along K, and meets too few rows for a copy to pay"
    return None


def _kind(matmul: EightBitMatmul) -> str:
    """As a machine's table names it."""
    if matmul.dtype.is_integer:
        return "int8"
    return "block_scaled" if matmul.has_block_scales else "fast" if matmul.accumulates_fast else "promoted"


def _is_cheap_to_load(matmul: EightBitMatmul, factor: MatmulArg, gpu: Gpu, context: Context) -> bool:
    """What a kernel of ours computes, it can write in any layout."""
    if is_loadable(matmul, factor) or not isinstance(matmul.operands[factor].func, Input):
        return True
    return context.sizes.of(reuse(matmul, factor)) >= gpu.gemm.eight_bit.least_copy_reuse


def define_eight_bit(matmul: EightBitMatmul) -> tuple[Reduce, Map]:
    """As `define` does for other matmuls."""
    wide = DType.F32 if matmul.dtype.is_float else DType.I32
    m, n = axes = axes_of(matmul.result_shape)
    (k,) = axes_of((matmul.extents[Role.K],), "r")
    rows = dict(zip(FACTORS, (m * 1, n * 1), strict=True))
    scales = [scaling.element(matmul.scales(each), rows[each], k * 1) for each, scaling in matmul.scalings.items()]
    term = apply("mul", cast(matmul.lhs.at((m, k)), wide), cast(matmul.rhs.at((k, n)), wide))
    if matmul.has_block_scales:
        term = apply("mul", term, apply("mul", *scales))
        scales = []
    promoted_every = None if matmul.accumulates_fast else BLOCK
    total = Reduce(
        name=matmul.name,
        axes=axes,
        reduced=(k,),
        combiner=sum_in_runs(promoted_every, Float8Sum) if wide.is_float else folding("add", wide),
        elements=(term,),
        is_tiled=True,
        device=matmul.device,
        origin=matmul.origin,
    )
    body = read(total, axes)
    for scale in scales:
        body = apply("mul", body, scale)
    if matmul.bias is not None:
        body = apply("add", body, cast(broadcast_element(matmul.bias, axes), wide))
    return total, result_of(matmul, cast(body, matmul.result_dtype))
