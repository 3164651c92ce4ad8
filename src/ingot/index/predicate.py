"""Conditions on indices: what guards a ragged tile, and what picks an input of a concatenation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from ingot.index.binary import FloorDiv
from ingot.index.bounds import provably_nonnegative
from ingot.index.division import split_digits
from ingot.index.expr import Counted, Expr, Leaf
from ingot.index.interning import Interned, node, remembered
from ingot.index.polynomials import as_expr


@node
class Predicate(Interned):
    """Holds where every one of `margins` is at least zero."""

    margins: tuple[Expr, ...]

    @cached_property
    def leaves(self) -> frozenset[Leaf]:
        return frozenset().union(*(margin.leaves for margin in self.margins))

    @cached_property
    def operations(self) -> int:
        return sum(1 + margin.operations for margin in self.margins)

    def substitute(self, values: Mapping[Any, Expr]) -> Predicate:
        if values.keys().isdisjoint(self.leaves):
            return self
        return nonnegative(margin.substitute(values) for margin in self.margins)

    def __and__(self, other: Predicate) -> Predicate:
        return other if self is ALWAYS else self if other is ALWAYS else nonnegative(self.margins + other.margins)

    def __repr__(self) -> str:
        return " and ".join(f"{margin} >= 0" for margin in self.margins) or "True"


ALWAYS = Predicate(())
NEVER = Predicate((as_expr(-1),))


def nonnegative(margins: Iterable[Expr]) -> Predicate:
    kept = {margin for margin in map(_simplest, margins) if not provably_nonnegative(margin)}
    if any(provably_nonnegative(-1 - margin) for margin in kept):
        return NEVER
    return Predicate(tuple(sorted(kept, key=str)))


def at_most(a: Expr | int, b: Expr | int) -> Predicate:
    return nonnegative([as_expr(b) - a])


def less(a: Expr | int, b: Expr | int) -> Predicate:
    return at_most(a + 1, b)


def equal(a: Expr | int, b: Expr | int) -> Predicate:
    return at_most(a, b) & at_most(b, a)


def within(e: Expr, extent: Expr | int) -> Predicate:
    return at_most(0, e) & less(e, extent)


@remembered
def _simplest(margin: Expr) -> Expr:
    """An equivalent margin with fewer divisions and variables, so that a vector's lanes share one test."""
    for monomial, sign in margin.terms:
        quotient = monomial[0] if len(monomial) == 1 and abs(sign) == 1 else None
        if isinstance(quotient, FloorDiv) and quotient.right.lo > 0 and _varies(quotient):
            y = quotient.left
            d = quotient.right
            k = margin - quotient * sign
            return _simplest(y + k * d if sign > 0 else k * d + d - 1 - y)  # y//d >= -k iff y >= -k*d
    for base in sorted({abs(c) for monomial, c in margin.terms if monomial} - {1}, reverse=True):
        if digits := split_digits(margin, as_expr(base)):  # g*a + b >= 0 iff a >= 0, if 0 <= b < g
            return _simplest(digits[0])
    return margin


def _varies(e: Expr) -> bool:
    return any(isinstance(leaf, Counted) for leaf in e.leaves)
