"""The two 8-bit float formats. NumPy has neither, so each value is held as the float32 that equals it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

SIGN = 0x80
NAN = 0x7F  # in both formats


@dataclass(frozen=True)
class Float8:
    mantissa_bits: int
    least_exponent: int  # of a normal number
    largest: float  # finite value

    @property
    def halfway_beyond(self) -> float:
        """The tie between `largest` and the number that would follow it."""
        return float(self.largest + self._spacing(self.largest) / 2)

    def _spacing(self, size: Any) -> Any:
        exponent = np.maximum(np.frexp(size)[1] - 1, self.least_exponent)
        return np.ldexp(np.float32(1), exponent - self.mantissa_bits)

    @cached_property
    def _as_float32(self) -> Any:
        """For each code without a sign, the bits of its float32. They rise with the code, and tell NaNs apart."""
        exponent, mantissa = np.divmod(np.arange(SIGN), 1 << self.mantissa_bits)
        significand = mantissa / 2**self.mantissa_bits + (exponent > 0)
        sizes = np.ldexp(significand, np.maximum(exponent, 1) - 1 + self.least_exponent).astype(np.float32)
        special = 0x7F800000 | mantissa << 23 - self.mantissa_bits
        return np.where(sizes <= self.largest, sizes.view(np.uint32), special).astype(np.uint32)

    def rounded(self, values: Any) -> Any:
        """Of float32 values: to the nearest, with ties to even. Whatever is beyond `largest` saturates."""
        size = np.minimum(np.abs(values), np.float32(self.largest))
        spacing = self._spacing(size)
        size = np.where(np.isnan(size), self.decoded(np.uint8(NAN)), np.rint(size / spacing) * spacing)
        return np.asarray(np.copysign(size, values))

    def encoded(self, values: Any) -> Any:
        bits = values.view(np.uint32)
        code = np.minimum(np.searchsorted(self._as_float32, bits & np.uint32(0x7FFFFFFF)), NAN)
        return np.asarray(code | bits >> np.uint32(24) & np.uint32(SIGN)).astype(np.uint8)

    def decoded(self, codes: Any) -> Any:
        sign = (codes & np.uint8(SIGN)).astype(np.uint32) << np.uint32(24)
        return np.asarray(self._as_float32[codes & np.uint8(NAN)] | sign).view(np.float32)
