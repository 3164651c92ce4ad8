"""Conversions between types, as `dtypes.convert` defines them. None of them calls a library."""

from ingot.ir.dtypes import DType
from ingot.targets.cpu.arithmetic import minimum
from ingot.targets.cpu.builder import Reg, type_of, vector_of

F32 = DType.F32
I32 = DType.I32
U32 = DType.U32


def cast(x: Reg, dtype: DType) -> Reg:
    if x.dtype is dtype:
        return x
    if x.dtype.is_half:
        return cast(_from_float16(x) if x.dtype is DType.F16 else (x.resize(U32) << 16).view(F32), dtype)
    if dtype.is_half:
        return (_to_float16 if dtype is DType.F16 else _to_bfloat16)(cast(x, F32))
    if dtype is DType.BOOL:
        return x.differs(0)
    if not x.dtype.is_float:
        return x.convert("sitofp" if x.dtype.is_signed else "uitofp", dtype) if dtype.is_float else x.resize(dtype)
    if dtype.is_float:
        return x.convert("fpext" if dtype is DType.F64 else "fptrunc", dtype)
    return _to_integer(x, dtype)


def _to_integer(x: Reg, dtype: DType) -> Reg:
    """Truncates, then wraps. What int32 cannot hold becomes its lowest value, as x86 makes it in eager."""
    if (dtype.is_signed and dtype.bits <= 32) or (x.dtype is F32 and dtype.bits == 8):
        # For uint8, which eager takes through int64: a float32 beyond int32 is a multiple of 256.
        return (abs(x) < 2.0**31).select(x.convert("fptosi", I32), -(2**31)).resize(dtype)
    if x.dtype is F32 and dtype.bits <= 32 and x.lanes > 1 and not x.builder.isa.has_avx512:
        # No vector instruction gives int64, so wrap first. Every step is exact, and leaves [-2^31, 2^31].
        wrapped = x - (x * 2.0**-32).intrinsic("rint") * 2.0**32
        return (wrapped < 2.0**31).select(wrapped.convert("fptosi", I32), -(2**31)).resize(dtype)
    signed = x.convert("fptosi", DType.I64).freeze().resize(dtype)
    return (x >= 2.0**63).select(x.convert("fptoui", dtype).freeze(), signed) if dtype is DType.U64 else signed


def _to_bfloat16(x: Reg) -> Reg:
    # The AVX-512 instruction for this flushes subnormals, so round by hand: add just under a half, or a half if odd.
    bits = x.view(U32)
    rounded = x.differs(x).select(0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1))
    return (rounded >> 16).resize(DType.BF16)


def _from_float16(x: Reg) -> Reg:
    builder = x.builder
    halves = vector_of("half", x.lanes)
    if builder.isa.converts_float16:
        if x.lanes == 1 and not builder.isa.is_arm:
            # LLVM would load it into one lane of any register, and so wait for whatever last wrote the other lanes.
            x = builder.opaque(x.resize(I32)).resize(DType.F16)
        half = builder.assign(f"bitcast {x} to {halves}")
        return Reg(builder, builder.assign(f"fpext {halves} {half} to {type_of(F32, x.lanes)}"), F32, x.lanes)
    bits = x.resize(I32)
    size = bits & 0x7FFF
    normal = (size << 13) + (size < 0x7C00).select(size.like(127 - 15 << 23), 255 - 31 << 23)
    subnormal = (size.convert("sitofp", F32) * 2.0**-24).view(I32)
    return ((size < 0x400).select(subnormal, normal) | (bits ^ size) << 16).view(F32)


def _to_float16(x: Reg) -> Reg:
    builder = x.builder
    halves = vector_of("half", x.lanes)
    if builder.isa.converts_float16:
        half = builder.assign(f"fptrunc {x} to {halves}")
        as_bits = builder.assign(f"bitcast {halves} {half} to {type_of(DType.F16, x.lanes)}")
        return Reg(builder, as_bits, DType.F16, x.lanes)
    size = abs(x)
    bits = size.view(I32)
    normal = minimum(bits - (127 - 15 << 23) + 0xFFF + (bits >> 13 & 1) >> 13, 0x7C00)
    subnormal = (size + 0.5).view(I32) & 0x7FF  # floats just above a half are 2^-24 apart, as subnormal halves are
    result = x.differs(x).select(0x7E00, (size < 2.0**-14).select(subnormal, normal))
    return (result | x.view(I32) >> 16 & 0x8000).resize(DType.F16)
