"""The element types that kernels compute with."""

from enum import Enum
from typing import Any

import numpy as np

from ingot.ir.float8 import Float8


class Kind(Enum):
    BOOL = "bool"
    UNSIGNED = "unsigned"
    SIGNED = "signed"
    FLOAT = "float"


class DType(Enum):
    """Each member's value is the name of its torch dtype."""

    # The name, the kind, the bits in memory, and the NumPy type that holds each of its values exactly.
    BOOL = "bool", Kind.BOOL, 8, np.bool_
    U8 = "uint8", Kind.UNSIGNED, 8, np.uint8
    U16 = "uint16", Kind.UNSIGNED, 16, np.uint16
    U32 = "uint32", Kind.UNSIGNED, 32, np.uint32
    U64 = "uint64", Kind.UNSIGNED, 64, np.uint64
    I8 = "int8", Kind.SIGNED, 8, np.int8
    I16 = "int16", Kind.SIGNED, 16, np.int16
    I32 = "int32", Kind.SIGNED, 32, np.int32
    I64 = "int64", Kind.SIGNED, 64, np.int64
    E4M3 = "float8_e4m3fn", Kind.FLOAT, 8, np.float32
    E5M2 = "float8_e5m2", Kind.FLOAT, 8, np.float32
    F16 = "float16", Kind.FLOAT, 16, np.float16
    BF16 = "bfloat16", Kind.FLOAT, 16, np.float32
    F32 = "float32", Kind.FLOAT, 32, np.float32
    F64 = "float64", Kind.FLOAT, 64, np.float64

    _value_: str

    def __new__(cls, torch_name: str, *_: Any) -> "DType":
        member = object.__new__(cls)
        member._value_ = torch_name
        return member

    def __init__(self, _: str, kind: Kind = Kind.BOOL, bits: int = 8, numpy: Any = None) -> None:
        self.bits = bits
        self.size = bits // 8
        self.numpy: np.dtype[Any] = np.dtype(numpy)
        self.is_float = kind is Kind.FLOAT
        self.is_signed = kind is Kind.SIGNED
        self.is_integer = kind in (Kind.SIGNED, Kind.UNSIGNED)
        self.is_half = self.is_float and bits == 16  # stored as such, and computed on as float32
        self.is_float8 = self.is_float and bits == 8  # likewise

    @property
    def lowest(self) -> float:
        return -np.inf if self.is_float else int(np.iinfo(self.numpy).min) if self.is_integer else False

    @property
    def highest(self) -> float:
        return np.inf if self.is_float else int(np.iinfo(self.numpy).max) if self.is_integer else True

    def __repr__(self) -> str:
        return self.name.lower()

    __str__ = __repr__
    __hash__ = object.__hash__  # every value's key holds a DType, and Enum hashes in Python


FLOAT8 = {
    DType.E4M3: Float8(mantissa_bits=3, least_exponent=-6, largest=448.0),  # it has no infinity
    DType.E5M2: Float8(mantissa_bits=2, least_exponent=-14, largest=57344.0),
}


def convert(values: Any, dtype: DType) -> Any:
    """What a cast means, on NumPy values: integers wrap, floats round to even, and float to integer truncates.

    As in PyTorch, a cast to a narrower float goes through float32, and one from a float to a narrow integer goes
    through int32 if that is signed, and else int64. NaN, or a float beyond that range, gives an unspecified integer.
    A cast to an 8-bit float saturates, even from infinity.
    """
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype.is_float8:
            return FLOAT8[dtype].rounded(values.astype(np.float32))
        if dtype.is_half:
            values = values.astype(np.float32)
        elif dtype.is_integer and dtype is not DType.U64 and values.dtype.kind == "f":
            values = values.astype(np.int32 if dtype.is_signed and dtype.bits <= 32 else np.int64)
        if dtype is DType.BF16:
            bits = values.view(np.uint32)
            rounded = (bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) & np.uint32(0xFFFF0000)
            return np.where(np.isnan(values), np.float32("nan"), np.asarray(rounded).view(np.float32))
        return values.astype(dtype.numpy)


def to_bits(values: Any, dtype: DType) -> Any:
    """The unsigned integers that hold `values` in memory."""
    values = np.asarray(values, dtype.numpy)
    if dtype.is_float8:
        return FLOAT8[dtype].encoded(values)
    if dtype is DType.BF16:
        return (values.view(np.uint32) >> np.uint32(16)).astype(np.uint16)
    return values.view(f"uint{dtype.bits}")


def from_bits(bits: Any, dtype: DType) -> Any:
    bits = np.asarray(bits, f"uint{dtype.bits}")
    if dtype.is_float8:
        return FLOAT8[dtype].decoded(bits)
    if dtype is DType.BF16:
        return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return bits != 0 if dtype is DType.BOOL else bits.view(dtype.numpy)
