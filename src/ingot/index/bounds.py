"""Symbolic bounds, for what numeric ranges cannot show: that `i*n + j` is less than `m*n`, say."""

from __future__ import annotations

import math
from collections.abc import Callable

from ingot.index.binary import Binary, FloorDiv, Max, Min, Mod
from ingot.index.expr import Atom, Counted, Expr, Leaf, Symbol, Term
from ingot.index.interning import remembered
from ingot.index.polynomials import ZERO, as_expr, polynomial, product


def extreme(e: Expr, varies: Callable[[Leaf], bool], upper: bool) -> Expr | None:
    """A bound on `e` over all values of the leaves that vary, in terms of those that do not."""
    if not any(map(varies, e.leaves)):
        return e
    if isinstance(e, Atom):
        return _atom_extreme(e, varies, upper)
    terms: list[Term] = []
    for monomial, coefficient in e.terms:
        if len(monomial) > 1 and any(atom.lo < 0 for atom in monomial):
            return None
        bounds = (extreme(atom, varies, upper == (coefficient > 0)) for atom in monomial)
        factors = [bound for bound in bounds if bound is not None]
        if len(factors) < len(monomial) or sum(factor.lo < 0 for factor in factors) > 1:  # two signs would cancel
            return None
        terms += product([coefficient, *factors]).terms
    return polynomial(terms) + 0  # an addition rejoins quotients and remainders


def _atom_extreme(atom: Atom, varies: Callable[[Leaf], bool], upper: bool) -> Expr | None:
    if isinstance(atom, Counted):
        return atom.extent - 1 if upper else ZERO
    if isinstance(atom, Binary):
        fixed_divisor = atom.right.lo >= 0 and not any(map(varies, atom.right.leaves))
        if isinstance(atom, Mod) and fixed_divisor:
            return atom.right - 1 if upper else ZERO
        if isinstance(atom, FloorDiv) and fixed_divisor:
            dividend = extreme(atom.left, varies, upper)
            return None if dividend is None else dividend // atom.right
        if isinstance(atom, Min | Max):
            left = extreme(atom.left, varies, upper)
            right = extreme(atom.right, varies, upper)
            if left is not None and right is not None:
                return (minimum if isinstance(atom, Min) else maximum)(left, right)
    end = atom.hi if upper else atom.lo
    return None if math.isinf(end) else as_expr(int(end))


@remembered
def provably_nonnegative(e: Expr) -> bool:
    if e.lo >= 0 or e.hi < 0:
        return e.lo >= 0
    if not any(isinstance(leaf, Symbol) for leaf in e.leaves):
        return False
    least = extreme(e, lambda leaf: isinstance(leaf, Counted), upper=False)
    return least is not None and (least.lo >= 0 or _from_least_values(least).lo >= 0)


def _from_least_values(e: Expr) -> Expr:
    """Counts each symbol from its least value, which shows that `m*n - n` is not negative when m >= 1."""
    if any(not isinstance(atom, Symbol) for monomial, _ in e.terms for atom in monomial):
        return e
    symbols = [leaf for leaf in e.leaves if isinstance(leaf, Symbol) and leaf.lo > 0]
    return e.substitute({s: Symbol(f"{s.name}'", 0, s.hi - s.lo) + int(s.lo) for s in symbols})


def provably_at_most(a: Expr | int, b: Expr | int) -> bool:
    return provably_nonnegative(as_expr(b) - a)


@remembered
def provably_within(e: Expr, extent: Expr | int) -> bool:
    """Whether `0 <= e < extent`."""
    return provably_nonnegative(e) and provably_at_most(e + 1, extent)


@remembered
def minimum(a: Expr | int, b: Expr | int) -> Expr:
    a, b = sorted((as_expr(a), as_expr(b)), key=str, reverse=True)
    return a if provably_at_most(a, b) else b if provably_at_most(b, a) else Min(a, b)


@remembered
def maximum(a: Expr | int, b: Expr | int) -> Expr:
    a, b = sorted((as_expr(a), as_expr(b)), key=str, reverse=True)
    return b if provably_at_most(a, b) else a if provably_at_most(b, a) else Max(a, b)
