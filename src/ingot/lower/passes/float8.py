"""Casts from and to 8-bit floats as integer code, for a machine that has no instructions for them."""

from ingot.ir.dtypes import FLOAT8, DType
from ingot.ir.float8 import NAN, SIGN
from ingot.ir.loops import Block
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Cast, Value, apply, bitcast, cast, const, select
from ingot.lower.visit import map_block, values

F32 = DType.F32
I32 = DType.I32
EXPONENT = 0x7F800000  # of a float32. Any magnitude with greater bits is a NaN
FRACTION_BITS = 23


def spell_out_float8_casts(block: Block) -> Block:
    if not any(value.dtype.is_float8 for value in values(block)):
        return block
    return map_block(block, value=lambda value: rewrite(rewrite([value], _direct), _spelt_out)[0])


def _direct(_: Value, value: Value) -> Value:
    """A 16-bit float holds every 8-bit one, so there is nothing to round."""
    match value:
        case Cast(Cast(source, half), DType.F32) if source.dtype.is_float8 and half.is_half:
            return cast(source, F32)
    return value


def _spelt_out(_: Value, new: Value) -> Value:
    if not isinstance(new, Cast):
        return new
    if new.source.dtype.is_float8:
        return _spelt_out(new, cast(_widened(new.source), new.dtype))
    return _narrowed(cast(new.source, F32), new.dtype) if new.dtype.is_float8 else new


def _with(op: str, value: Value, number: float) -> Value:
    return apply(op, value, const(number, value.dtype))


def _widened(x: Value) -> Value:
    """By way of float16: an e5m2 is its upper byte, and the bits of an e4m3 make one that is 256 times too small."""
    code = cast(bitcast(x, DType.I8), DType.I16)
    if x.dtype is DType.E5M2:
        return cast(bitcast(_with("shl", code, 8), DType.F16), F32)
    small = _with("and", _with("shl", code, 7), ~0x4000)  # the extended sign fills the two top bits
    small = select(_with("eq", _with("and", code, NAN), NAN), _with("or", small, 0x7E00), small)
    return _with("mul", cast(bitcast(small, DType.F16), F32), 256)


def _narrowed(x: Value, dtype: DType) -> Value:
    """An addition does the rounding: beside a large enough power of two, float32 is as coarse as the result."""
    form = FLOAT8[dtype]
    dropped = FRACTION_BITS - form.mantissa_bits
    least = const(2.0**form.least_exponent, F32).bits
    bits = bitcast(x, I32)
    size = _with("and", bits, 0x7FFFFFFF)
    saturated = _with("min", size, const(form.largest, F32).bits)
    exponent = _with("max", _with("and", saturated, EXPONENT), least)
    power = _with("add", exponent, dropped << FRACTION_BITS)
    total = bitcast(apply("add", bitcast(saturated, F32), bitcast(power, F32)), I32)
    # The low byte of the total is the significand, whose leading one counts as the first step of the exponent.
    code = apply("add", total, _with("shr", _with("sub", exponent, least), dropped))
    code = select(_with("le", size, EXPONENT), code, const(NAN, I32))
    return bitcast(cast(apply("or", code, _with("and", _with("shr", bits, 24), SIGN)), DType.U8), dtype)
