"""The atoms that have two operands, each with its range. Calling one of these classes simplifies nothing."""

from __future__ import annotations

import math
from functools import cached_property
from typing import ClassVar

from ingot.index.expr import Atom, Expr, Leaf, Range
from ingot.index.interning import node
from ingot.index.polynomials import divide, polynomial


@node
class Binary(Atom):
    left: Expr
    right: Expr

    spelling: ClassVar[str]

    @cached_property
    def leaves(self) -> frozenset[Leaf]:
        return self.left.leaves | self.right.leaves

    @cached_property
    def magnitude(self) -> float:
        return max(self.left.magnitude, self.right.magnitude, -self.lo, self.hi)

    @cached_property
    def operations(self) -> int:
        return 1 + self.left.operations + self.right.operations

    @cached_property
    def text(self) -> str:
        if self.spelling.isalpha():
            return f"{self.spelling}({self.left.text}, {self.right.text})"
        return f"{self.left.operand_text} {self.spelling} {self.right.operand_text}"

    @property
    def operand_text(self) -> str:
        return self.text if self.spelling.isalpha() else super().operand_text


class FloorDiv(Binary):
    spelling = "//"

    @cached_property
    def range(self) -> Range:
        lo, hi = _quotient_range(self.left.range, self.right.range)
        if self.right.constant is None and self.right.lo >= 0 and (k := self.right.divisor) > 1:
            # (q*m + r) // (k*m) == (q + r // m) // k, in which `m` is not at its greatest and its least at once.
            m = polynomial((monomial, coefficient // k) for monomial, coefficient in self.right.terms)
            q, r = divide(self.left, m)
            least, most = _quotient_range(r.range, m.range)
            least, most = _quotient_range((q.lo + least, q.hi + most), (k, k))
            return max(lo, least), min(hi, most)
        return lo, hi


def _quotient_range(dividend: Range, divisor: Range) -> Range:
    lo, hi = dividend
    least, most = divisor
    if least < 0:
        return -max(-lo, hi), max(-lo, hi)
    least = max(least, 1)
    most = max(most, 1)
    return _floor(lo, most if lo >= 0 else least), _floor(hi, least if hi >= 0 else most)


def _floor(dividend: float, divisor: float) -> float:
    if math.isinf(dividend):
        return dividend
    return -(dividend < 0) if math.isinf(divisor) else dividend // divisor


class Mod(Binary):
    spelling = "%"

    @cached_property
    def range(self) -> Range:
        lo = min(0, self.right.lo + 1)
        hi = max(0, self.right.hi - 1)
        return lo, (min(hi, self.left.hi) if self.left.lo >= 0 else hi)


class Min(Binary):
    spelling = "min"

    @cached_property
    def range(self) -> Range:
        return min(self.left.lo, self.right.lo), min(self.left.hi, self.right.hi)


class Max(Binary):
    spelling = "max"

    @cached_property
    def range(self) -> Range:
        return max(self.left.lo, self.right.lo), max(self.left.hi, self.right.hi)


class Xor(Binary):
    """Bitwise xor of operands that are bounded and not negative."""

    spelling = "^"

    @cached_property
    def range(self) -> Range:
        return 0, 2 ** int(max(self.left.hi, self.right.hi)).bit_length() - 1
