"""Division by a size that is known only at launch, as a multiply and a shift.

The host computes `m = ceil(2**62 / d)`, so `m*d == 2**62 + e` for some `0 <= e < d`. Then `x*m / 2**62` exceeds `x / d`
by `x*e / (d * 2**62)`. While `x*d <= 2**62` that is less than `1 / d`, which is too little to reach the next integer.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ingot.index.binary import Binary, FloorDiv, Mod
from ingot.index.bounds import maximum
from ingot.index.division import ceildiv
from ingot.index.expr import Expr, Leaf, Symbol
from ingot.index.interning import node
from ingot.index.polynomials import polynomial

SHIFT = 62


@node
class Reciprocal(Symbol):
    """A symbol that the host derives from the others."""

    of: Expr

    @property
    def definition(self) -> Expr:
        return ceildiv(2**SHIFT, maximum(self.of, 1))


@node
class Scaled(Binary):
    """A quotient or remainder that is to be computed through `reciprocal`. It has the plain one's value and range."""

    reciprocal: Reciprocal

    @cached_property
    def leaves(self) -> frozenset[Leaf]:
        return self.left.leaves | self.right.leaves | {self.reciprocal}

    @cached_property
    def text(self) -> str:
        quotient = f"({self.left})*{self.reciprocal} >> {SHIFT}"
        return quotient if isinstance(self, FloorDiv) else f"{self.left} - ({quotient})*({self.right})"


class ScaledDiv(Scaled, FloorDiv):
    pass


class ScaledMod(Scaled, Mod):
    pass


def scale_divisions(e: Expr, reciprocals: dict[Expr, Reciprocal], only_these: bool = False) -> Expr:
    """`e`, with every division by a size scaled where that is exact. `reciprocals` gains those that it needs."""

    def scaled(part: Expr) -> Any:
        return scale_divisions(part, reciprocals, only_these)

    if isinstance(e, Leaf | Scaled) or not any(isinstance(leaf, Symbol) for leaf in e.leaves):
        return e
    if not isinstance(e, Binary):
        return polynomial((tuple(map(scaled, monomial)), coefficient) for monomial, coefficient in e.terms)
    x = scaled(e.left)
    d = e.right
    by_size = d in reciprocals if only_these else d.constant is None and all(isinstance(s, Symbol) for s in d.leaves)
    if not (isinstance(e, FloorDiv | Mod) and by_size and min(x.lo, d.lo) >= 0 and x.hi * d.hi <= 2**SHIFT):
        return type(e)(x, scaled(d))
    reciprocal = reciprocals.setdefault(d, Reciprocal(f"per{len(reciprocals)}", 1, 2**SHIFT, d))
    return (ScaledDiv if isinstance(e, FloorDiv) else ScaledMod)(x, d, reciprocal)


def scaled_quotient(x: Any, m: Any, narrow: bool) -> Any:
    """`x*m >> 62` without passing 63 bits, on anything with integer operators. `narrow` means that `x < 2**31`."""
    half = SHIFT // 2
    mask = 2**half - 1
    low = x if narrow else x & mask
    middle = low * (m >> half) + (low * (m & mask) >> half)
    if narrow:
        return middle >> half
    return (x >> half) * (m >> half) + (middle + (x >> half) * (m & mask) >> half)
