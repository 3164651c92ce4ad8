"""Polynomial arithmetic, which never looks inside an atom."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

from ingot.index.expr import Atom, Expr, Leaf, Monomial, Polynomial, Term
from ingot.index.interning import remembered


def as_expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else _number(int(value))


@remembered
def _number(value: int) -> Expr:
    return Polynomial((((), value),) if value else ())


ZERO = as_expr(0)
ONE = as_expr(1)


def _atom_order(atom: Atom) -> tuple[str, float]:
    return atom.text, atom.hi


def _term_order(term: Term) -> tuple[Any, ...]:
    monomial, coefficient = term
    return -len(monomial), -abs(coefficient), [_atom_order(atom) for atom in monomial]


def polynomial(terms: Iterable[Term]) -> Expr:
    """The sum of `terms` as it stands: like terms are collected, but no quotient rejoins its remainder."""
    collected: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        for atom in monomial:
            if atom.constant is not None:
                coefficient *= atom.constant
                monomial = tuple(other for other in monomial if other is not atom)
        collected[monomial] = collected.get(monomial, 0) + coefficient
    parts = [term for term in collected.items() if term[1]]
    if len(parts) > 1:
        parts.sort(key=_term_order)
    elif parts and parts[0][1] == 1 and len(parts[0][0]) == 1:
        return parts[0][0][0]
    return Polynomial(tuple(parts))


@remembered
def multiply(a: Expr, b: Expr | int) -> Expr:
    if isinstance(b, int):
        return polynomial((monomial, coefficient * b) for monomial, coefficient in a.terms)
    return polynomial((tuple(sorted(m + n, key=_atom_order)), c * d) for m, c in a.terms for n, d in b.terms)


def product(factors: Iterable[Expr | int]) -> Expr:
    return reduce(multiply, factors, ONE)


def exact_quotient(x: Expr, d: Expr) -> Expr | None:
    """`x / d`, if the polynomials divide without remainder."""
    if d.constant == 0:
        return None
    quotient, rest = divide(x, d)
    return quotient if rest is ZERO else None


@remembered
def divide(x: Expr, d: Expr) -> tuple[Expr, Expr]:
    """A `q` and an `r` with `x == q*d + r`, where `r` has shed the terms that are multiples of `d`."""
    leading = d.terms[0] if d.constant is None else ((), d.constant)
    quotient: list[Term] = []
    rest = polynomial(x.terms)
    while shed := [part for term in rest.terms if (part := _divide_term(term, leading))]:
        smaller = polynomial((*rest.terms, *(-d * polynomial(shed)).terms))
        if len(d.terms) > 1 and len(smaller.terms) >= len(rest.terms):
            break
        quotient += shed
        rest = smaller
    return polynomial(quotient), rest


def _divide_term(term: Term, by: Term) -> Term | None:
    """The quotient, if it is exact. That of two numbers need not be, but is left out if it is zero."""
    atoms, number = term
    by_atoms, by_number = by
    quotient, remainder = divmod(number, by_number)
    if not atoms and not by_atoms:
        return ((), quotient) if quotient else None
    left = without_factors(atoms, by_atoms)
    return (left, quotient) if len(left) + len(by_atoms) == len(atoms) and not remainder else None


def without_factors(monomial: Monomial, factors: Monomial) -> Monomial:
    left = list(monomial)
    for atom in factors:
        if atom in left:
            left.remove(atom)
    return tuple(left)


def separate(e: Expr, leaves: Iterable[Leaf]) -> tuple[Expr, Expr]:
    """Splits a sum into the terms that are free of `leaves`, and those that are not."""
    wanted = frozenset(leaves)
    varying = [term for term in e.terms if any(not wanted.isdisjoint(atom.leaves) for atom in term[0])]
    return polynomial(term for term in e.terms if term not in varying), polynomial(varying)


@remembered
def stride_of(e: Expr, leaf: Leaf) -> Expr | None:
    """The `k` for which `e` is `k*leaf` plus something free of `leaf`, if there is one."""
    stride = exact_quotient(separate(e, (leaf,))[1], leaf) if leaf.constant is None else ZERO
    return None if stride is None or leaf in stride.leaves else stride
