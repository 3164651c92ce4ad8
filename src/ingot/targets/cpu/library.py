"""The math functions that have no vector code of our own: SLEEF's, which PyTorch brings, or else the C library's."""

import ctypes
from functools import cache, reduce

import torch

from ingot.ir.dtypes import DType
from ingot.targets.cpu.builder import Reg, together, type_of
from ingot.targets.cpu.isa import Isa

_PURE = "nounwind willreturn memory(none)"  # nothing reads errno
_ACCURACY = {"erfc": "u15", "fmod": ""}  # as SLEEF's names spell it. The others are within 1 ulp
# The operands beyond which SLEEF gives up, in float32 and in float64. For fmod it is their quotient.
_LIMITS = {
    "sinh": (88.0, 709.0),
    "cosh": (88.0, 709.0),
    "asinh": (1e19, 1e154),
    "acosh": (1e19, 1e154),
    "fmod": (1e37, 1e299),
}


@cache
def address_in_torch(symbol: str) -> int | None:
    """A look-up in PyTorch's extension searches the libraries that it depends on."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__)[symbol], ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def _sleef_symbol(name: str, dtype: DType, isa: Isa) -> str | None:
    """The function for one whole register, if this build of PyTorch shows it."""
    units = {"advsimd": isa.is_arm, "avx512f": isa.has_avx512, "avx2": isa.enabled >= {"avx2", "fma"}}
    unit = next((unit for unit, is_there in units.items() if is_there), "")
    kind = f"{'f' if dtype is DType.F32 else 'd'}{isa.vector_bytes // dtype.size}"
    symbol = f"Sleef_{name}{kind}_{_ACCURACY.get(name, 'u10')}{unit}"
    return symbol if unit and address_in_torch(symbol) else None


def call_library(name: str, *operands: Reg) -> Reg:
    """A scalar takes the same path as a vector, so that a result does not depend on the schedule."""
    builder = operands[0].builder
    dtype = operands[0].dtype
    if (symbol := _sleef_symbol(name, dtype, builder.isa)) is None:
        return _call_c_library(name, *operands)
    whole = together(*operands)
    width = builder.isa.vector_bytes // dtype.size
    lanes = whole[0].lanes

    def one_register(start: int) -> Reg:
        parts = [operand.shuffle([min(at, lanes - 1) for at in range(start, start + width)]) for operand in whole]
        return Reg(builder, builder.call(parts[0].type, symbol, *parts, attributes=_PURE), dtype, width)

    result = reduce(_joined, map(one_register, range(0, lanes, width))).shuffle(range(lanes))
    if name not in _LIMITS:
        return result
    size = abs(whole[0] / whole[1] if name == "fmod" else whole[0])
    return unless_beyond(size > _LIMITS[name][dtype is DType.F64], result, name, *whole)


def unless_beyond(beyond: Reg, result: Reg, name: str, *operands: Reg) -> Reg:
    """`result`, but the C library's in the lanes whose operands are `beyond` what it is good for. Those are rare."""
    beyond = beyond.freeze()
    return result.builder.branch(
        beyond.any(), lambda: beyond.select(_call_c_library(name, *operands), result), lambda: result
    )


def _joined(first: Reg, second: Reg) -> Reg:
    widened = second.shuffle([min(at, second.lanes - 1) for at in range(first.lanes)])
    return first.shuffle(range(first.lanes + second.lanes), widened)


def _call_c_library(name: str, *operands: Reg) -> Reg:
    """For each lane, in a loop so that the code stays small."""
    builder = operands[0].builder
    dtype = operands[0].dtype
    function = f"{name}f" if dtype is DType.F32 else name

    def call(*scalars: Reg) -> Reg:
        return Reg(builder, builder.call(type_of(dtype), function, *scalars, attributes=_PURE), dtype)

    lanes = max(operand.lanes for operand in operands)
    if lanes == 1:
        return call(*operands)
    spilt = [builder.spill(operand) for operand in together(*operands)]
    with builder.repeat(lanes) as lane:
        (spilt[0] + lane).store(call(*((pointer + lane).load() for pointer in spilt)))
    return spilt[0].load(lanes)
