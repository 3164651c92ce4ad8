"""Integer expressions: polynomials over atoms, interned, each with its range and divisibility.

Build them with operators and the package's functions, which keep the normal form. Division rounds down,
and a remainder takes the divisor's sign, as in Python.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, ClassVar

from ingot.index.interning import Interned, node

Monomial = tuple["Atom", ...]
Term = tuple[Monomial, int]
Range = tuple[float, float]  # both ends are included, and are ints unless infinite


class Expr(Interned):
    """An integer expression in normal form. Equal expressions are the same object."""

    # The rules that simplify these are written with them, so `algebra` supplies them once all are defined.
    __add__: ClassVar[Callable[[Expr, Expr | int], Expr]]
    __mul__: ClassVar[Callable[[Expr, Expr | int], Expr]]
    __floordiv__: ClassVar[Callable[[Expr, Expr | int], Expr]]
    __mod__: ClassVar[Callable[[Expr, Expr | int], Expr]]
    substitute: ClassVar[Callable[[Expr, Mapping[Any, Expr]], Expr]]

    @property
    def terms(self) -> tuple[Term, ...]:
        raise NotImplementedError

    @cached_property
    def range(self) -> Range:
        raise NotImplementedError

    @cached_property
    def leaves(self) -> frozenset[Leaf]:
        """The variables, symbols and loaded values that this depends on."""
        raise NotImplementedError

    @cached_property
    def magnitude(self) -> float:
        """A bound on the absolute value of every intermediate result of evaluating this."""
        raise NotImplementedError

    @cached_property
    def text(self) -> str:
        """Python source for this expression."""
        raise NotImplementedError

    @cached_property
    def lo(self) -> float:
        return self.range[0]

    @cached_property
    def hi(self) -> float:
        return self.range[1]

    @cached_property
    def constant(self) -> int | None:
        """The value, if there is only one."""
        return int(self.lo) if self.lo == self.hi else None

    @property
    def constant_term(self) -> int:
        return sum(coefficient for monomial, coefficient in self.terms if not monomial)

    @cached_property
    def divisor(self) -> int:
        """The largest number known to divide this. It is 0 for zero, which every number divides."""
        return math.gcd(*(coefficient for _, coefficient in self.terms))

    @cached_property
    def operations(self) -> int:
        """How many divisions, minima and the like its text has. Composing indices can double that at each step."""
        return 0

    @property
    def operand_text(self) -> str:
        """The text, in brackets unless an operator can stand beside it."""
        return self.text if self.constant is not None and self.constant >= 0 else f"({self.text})"

    @property
    def fits_32_bits(self) -> bool:
        return self.magnitude < 2**31

    def __int__(self) -> int:
        if self.constant is None:
            raise TypeError(f"{self} is not a constant")
        return self.constant

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value: compare it with `is`, or ask `provably_at_most`")

    def __repr__(self) -> str:
        return self.text

    def __radd__(self, other: int) -> Expr:
        return self + other

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __neg__(self) -> Expr:
        return self * -1

    def __rmul__(self, other: int) -> Expr:
        return self * other


def _product_range(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


@node
class Polynomial(Expr):
    """A sum of products of atoms, sorted, with the constant last. Never a lone atom."""

    parts: tuple[Term, ...]

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.parts

    @cached_property
    def range(self) -> Range:
        lo: float = 0
        hi: float = 0
        for monomial, coefficient in self.parts:
            term: Range = (coefficient, coefficient)
            for atom in monomial:
                term = _product_range(term, atom.range)
            lo += term[0]
            hi += term[1]
        return lo, hi

    @cached_property
    def leaves(self) -> frozenset[Leaf]:
        return frozenset().union(*(atom.leaves for monomial, _ in self.parts for atom in monomial))

    @cached_property
    def magnitude(self) -> float:
        own = sum(abs(c) * math.prod(max(1, -atom.lo, atom.hi) for atom in monomial) for monomial, c in self.parts)
        return max([own, *(atom.magnitude for monomial, _ in self.parts for atom in monomial)])

    @cached_property
    def operations(self) -> int:
        return sum(atom.operations for monomial, _ in self.parts for atom in monomial)

    @cached_property
    def text(self) -> str:
        return polynomial_text([([atom.operand_text for atom in monomial], c) for monomial, c in self.parts])


def polynomial_text(terms: list[tuple[list[str], int]], suffix: str = "") -> str:
    """Spells a sum of products, given the spelling of each factor. `suffix` follows each number."""
    text = ""
    for factors, coefficient in terms:
        number = [f"{abs(coefficient)}{suffix}"] if abs(coefficient) != 1 or not factors else []
        sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
        text += sign + "*".join(factors + number)
    return text or "0"


class Atom(Expr):
    """What a polynomial cannot look inside."""

    @property
    def terms(self) -> tuple[Term, ...]:
        return (((self,), 1),)


class Leaf(Atom):
    """An atom whose value comes from outside."""

    @cached_property
    def leaves(self) -> frozenset[Leaf]:
        return frozenset((self,))

    @cached_property
    def magnitude(self) -> float:
        return max(-self.lo, self.hi)

    @property
    def operand_text(self) -> str:
        return self.text


@node
class Symbol(Leaf):
    """A size or other integer that is fixed for a launch, but unknown at compile time."""

    name: str
    least: float
    most: float

    @cached_property
    def range(self) -> Range:
        return self.least, self.most

    @cached_property
    def text(self) -> str:
        return self.name


class Counted(Leaf):
    """A leaf that lies in [0, extent)."""

    extent: Expr

    @cached_property
    def range(self) -> Range:
        return 0, max(0, self.extent.hi - 1)


@node
class Var(Counted):
    """An axis or a loop's counter."""

    name: str
    extent: Expr

    @cached_property
    def text(self) -> str:
        return self.name


@node
class Loaded(Counted):
    """An index that comes from data. `source` is a scalar value of the IR, opaque to the algebra."""

    source: Hashable
    extent: Expr

    @cached_property
    def text(self) -> str:
        return repr(self.source)
