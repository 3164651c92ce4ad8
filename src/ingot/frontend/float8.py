"""What eager does with 8-bit floats: how its casts overflow, and which ops it has for them.

Both differ between releases and devices, so eager is asked.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ingot.frontend import private
from ingot.ir.dtypes import FLOAT8, DType, convert
from ingot.ir.funcs import Map
from ingot.ir.values import Apply, Cast, Const, Read, Value, apply, bitcast, cast, const, select

TORCH_TYPES = frozenset(getattr(torch, dtype.value) for dtype in FLOAT8)
MOST_LEVELS = 10  # of a value, that the search for its bounds looks into

# Eager has these for every type. Most take sizes, which would not suit a trial on smaller tensors.
_COPIES = """
    _to_copy convert_element_type clone copy
    _unsafe_view view_copy expand_copy slice_copy select_copy slice_scatter select_scatter slice_backward
    select_backward unsafe_split unsafe_split_with_sizes split_with_sizes_copy _chunk_cat constant_pad_nd
    empty empty_strided new_empty new_empty_strided full new_full zeros new_zeros ones new_ones eye
"""


@cache
def eager_saturates() -> bool:
    """Whether a number too large for e4m3 becomes the largest one, as it does from torch 2.12 on, and not NaN."""
    with private.real_tensors():
        return not torch.tensor(math.inf, device="cpu").to(torch.float8_e4m3fn).float().isnan().item()


def cast_like_eager(value: Value, dtype: DType) -> Value:
    """A `Cast` to an 8-bit float saturates, as the instruction does. Where eager may overflow, this adds that."""
    if not dtype.is_float8 or value.dtype is dtype:
        return cast(value, dtype)
    wide = cast(value, DType.F32)
    tie = const(FLOAT8[dtype].halfway_beyond, DType.F32)
    if max(map(abs, _bounds(wide))) < tie.value or (dtype is DType.E4M3 and eager_saturates()):
        return cast(wide, dtype)
    size = apply("abs", wide)
    if dtype is DType.E4M3:  # its largest number is even, and so wins the tie
        return cast(select(apply("lt", tie, size), const(math.nan, DType.F32), wide), dtype)
    # The code of infinity follows that of the largest number.
    return bitcast(apply("add", bitcast(cast(wide, dtype), DType.U8), cast(apply("le", tie, size), DType.U8)), dtype)


def _bounds(value: Value, levels: int = MOST_LEVELS) -> tuple[float, float]:
    """Of a value that is not NaN, as far as clamps and types tell."""
    match value:
        case Const() if not math.isnan(value.value):
            return value.value, value.value
        case Read(func=Map() as func) if levels and not value.dtype.is_float8:
            return _bounds(func.body, levels - 1)
        case Cast(source) if levels and value.dtype.is_float:
            low, high = convert(_bounds(source, levels - 1), value.dtype)
            return float(low), float(high)
        case Apply(op="min" | "max", arguments=operands) if levels:
            pick = min if value.op == "min" else max
            lows, highs = zip(*(_bounds(operand, levels - 1) for operand in operands), strict=True)
            return pick(lows), pick(highs)
    if value.dtype is DType.E4M3:
        return -FLOAT8[value.dtype].largest, FLOAT8[value.dtype].largest
    return value.dtype.lowest, value.dtype.highest


def is_refused(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a traced call involves 8-bit floats, and eager fails at it on tensors of at most 2 zeros along each dim.

    Tracing accepts nearly any op on them. One that is refused is left to ATen, which then raises its own error.
    """
    if not _involves_float8((*args, *kwargs.values())):
        return False
    leaves, rebuild = private.flatten((args, kwargs))
    if private.is_view(op) or op.overloadpacket.__name__ in _COPIES.split():
        return False
    try:
        with private.real_tensors(), private.without_autocast(), torch.no_grad():
            small_args, small_kwargs = rebuild([_small(leaf) for leaf in leaves])
            op(*small_args, **small_kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return True
    return False


def _involves_float8(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return any(map(_involves_float8, given))
    return isinstance(given, Tensor | torch.dtype) and getattr(given, "dtype", given) in TORCH_TYPES


def _small(traced: Any) -> Any:
    if not isinstance(traced, Tensor):
        return private.hinted(traced)
    shape = [min(size, 2) for size in private.hinted(list(traced.shape))]
    return torch.zeros(shape, dtype=traced.dtype, device=traced.device)
