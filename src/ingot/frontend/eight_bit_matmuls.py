"""`_int_mm`, `_scaled_mm` and `_scaled_mm_v2` as `EightBitMatmul` nodes.

A call that CUDA's library refuses stays opaque, so that it fails as in eager. So does one with a result of 8-bit
floats, or with scales that Hopper has no use for.
"""

from typing import Any

import torch
from torch.nn.functional import ScalingType

from ingot.index import ONE, Expr, Shape, ceildiv, row_major
from ingot.ir.dtypes import DType
from ingot.ir.eight_bit import BLOCK, EightBitMatmul, Scaling
from ingot.ir.funcs import View
from ingot.ir.graph import FACTORS, Call, MatmulArg, operands_in

EIGHT_BIT_MATMULS = frozenset(f"aten.{name}.default" for name in ("_int_mm", "_scaled_mm", "_scaled_mm_v2"))

_RESULTS: dict[object, DType] = {torch.bfloat16: DType.BF16, torch.float16: DType.F16, torch.float32: DType.F32}
# The pairs of recipes that the library has, in the order in which the first version tries them on the scales' shapes.
_RECIPES = (
    (ScalingType.TensorWise, ScalingType.TensorWise),
    (ScalingType.RowWise, ScalingType.RowWise),
    (ScalingType.BlockWise128x128, ScalingType.BlockWise1x128),
    (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128),
    (ScalingType.BlockWise1x128, ScalingType.BlockWise1x128),
)
_INTEGER_MULTIPLE = 8  # of N and K
_LEAST_INTEGER_ROWS = 17
_SCALE_VECTOR = 4  # the second version pads the scales of 128x128 blocks to a multiple of this along K


def as_eight_bit_matmul(call: Call) -> Call:
    """A call of one of `EIGHT_BIT_MATMULS`."""
    names = [argument.name for argument in call.target._schema.arguments]  # type: ignore[attr-defined]
    keywords = dict(zip(names, call.args, strict=False)) | call.kwargs
    lhs, rhs = (keywords.pop(name) for name in names[:2])
    operands = list(operands_in([lhs, rhs, keywords]))
    if not all(isinstance(each, View) and each.func.device == operands[0].func.device for each in operands):
        return call
    scalings: dict[MatmulArg, Scaling] | None
    if keywords:
        result = _RESULTS.get(keywords.get("out_dtype"))
        scalings = _scalings(lhs, rhs, keywords) if _takes_floats(lhs, rhs, keywords, result) else None
    else:
        result = DType.I32
        scalings = {} if _takes_integers(lhs, rhs) else None
    if result is None or scalings is None:
        return call
    return EightBitMatmul(
        target=call.target,
        origin=call.origin,
        lhs=lhs,
        rhs=rhs,
        keywords=keywords,
        result_dtype=result,
        scalings=scalings,
    )


def _takes_integers(lhs: View, rhs: View) -> bool:
    is_aligned = all((extent.constant or 0) % _INTEGER_MULTIPLE == 0 for extent in rhs.shape)
    return lhs.dtype is rhs.dtype is DType.I8 and is_aligned and lhs.shape[0].hi >= _LEAST_INTEGER_ROWS


def _takes_floats(lhs: View, rhs: View, keywords: dict[str, Any], result: DType | None) -> bool:
    """Tracing has checked the factors' sizes and strides."""
    bias = keywords.get("bias")
    if bias is not None and not (bias.dtype.is_half and bias.dtype is result and bias.shape == rhs.shape[1:]):
        return False
    are_floats = lhs.dtype.is_float8 and rhs.dtype.is_float8 and DType.E4M3 in (lhs.dtype, rhs.dtype)
    is_swizzled = any(code for name in ("swizzle_a", "swizzle_b") for code in keywords.get(name, ()))
    is_usual = keywords.get("scale_result") is None and not keywords.get("contraction_dim")
    return are_floats and is_usual and not is_swizzled and lhs.shape[1] is rhs.shape[0]


def _scalings(lhs: View, rhs: View, keywords: dict[str, Any]) -> dict[MatmulArg, Scaling] | None:
    scales = keywords["scale_a"], keywords["scale_b"]
    recipes = list(_RECIPES)
    if is_second := "recipe_a" in keywords:
        if [len(each) for each in scales] != [1, 1]:
            return None
        scales = scales[0][0], scales[1][0]
        named = [*keywords["recipe_a"], *keywords["recipe_b"]]
        recipes = [pair for pair in recipes if [recipe.value for recipe in pair] == named]
    for pair in recipes:
        found = {}
        for factor, recipe, own, rows in zip(FACTORS, pair, scales, (lhs.shape[0], rhs.shape[1]), strict=True):
            scaling = _scaling(recipe, factor, is_second)
            if own.dtype is DType.F32 and _fits(own, scaling, rows, lhs.shape[1], is_second):
                found[factor] = scaling
        if len(found) == len(FACTORS):
            return None if found[MatmulArg.LHS].depth and keywords.get("use_fast_accum") else found
    return None


def _scaling(recipe: ScalingType, factor: MatmulArg, is_second: bool) -> Scaling:
    """The first version has scales lie as their factor does. The second has one order for each kind of block."""
    as_factor = factor is MatmulArg.RHS
    if recipe == ScalingType.BlockWise1x128:
        return Scaling(1, BLOCK, as_factor and not is_second)
    if recipe == ScalingType.BlockWise128x128:
        return Scaling(BLOCK, BLOCK, as_factor or is_second)
    return Scaling(1 if recipe == ScalingType.RowWise else None, None, as_factor)


def _fits(scales: View, scaling: Scaling, rows: Expr, k: Expr, is_second: bool) -> bool:
    """Whether the scales have the shape and the strides that the library wants."""
    if scaling.rows is None:
        return all(extent is ONE for extent in scales.shape)
    height = ceildiv(rows, scaling.rows)
    depth = ONE if scaling.depth is None else ceildiv(k, scaling.depth)
    if is_second and scaling.rows == BLOCK:
        depth = ceildiv(depth, _SCALE_VECTOR) * _SCALE_VECTOR
    wanted: list[Shape] = [(height, depth), (depth, ONE) if scaling.rows == BLOCK else (ONE, height)]
    shape, strides = (each[::-1] if scaling.is_depth_first else each for each in wanted)
    if scales.shape != shape:
        return False
    found = scales.strides or row_major(shape)
    return all(extent is ONE or a is b for extent, a, b in zip(shape, strides, found, strict=True))
