"""Floor division, modulo, and the sums that rejoin them. Each rule states its identity, for a divisor not zero."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from ingot.index.binary import FloorDiv, Mod
from ingot.index.bounds import provably_within
from ingot.index.expr import Expr
from ingot.index.interning import remembered
from ingot.index.polynomials import ONE, ZERO, as_expr, divide, exact_quotient, polynomial, without_factors


@remembered
def floordiv(x: Expr, d: Expr) -> Expr:
    if d.constant == 0:
        return ZERO  # only an empty tensor is indexed this way, so the value is never used
    if d.hi <= 0:  # x // -d == -x // d
        return floordiv(-x, -d)
    if d.lo < 0:
        return FloorDiv(x, d)
    quotient, rest = divide(x, d)  # (q*d + r) // d == q + r // d
    return quotient + _floordiv_rest(rest, d)


def _floordiv_rest(x: Expr, d: Expr) -> Expr:
    if provably_within(x, d):
        return ZERO
    if (plain := FloorDiv(x, d)).constant is not None:
        return as_expr(plain.constant)
    for factor, high, _ in _digits(x, d):  # (g*a + b) // (g*k) == a // k, if 0 <= b < g
        return floordiv(high, divide(d, factor)[0])
    for monomial, coefficient in x.terms:
        inner = monomial[0] if coefficient == 1 and len(monomial) == 1 else None
        if isinstance(inner, FloorDiv) and inner.right.lo >= 0:  # (y//a + k) // d == (y + k*a) // (a*d)
            return floordiv(inner.left + (x - inner) * inner.right, inner.right * d)
    if isinstance(x, Mod) and x.right.lo >= 0 and (count := exact_quotient(x.right, d)) is not None:
        return mod(floordiv(x.left, d), count)  # (y % (k*d)) // d == (y // d) % k
    return plain


@remembered
def mod(x: Expr, d: Expr) -> Expr:
    if d.constant == 0:
        return ZERO
    if d.hi <= 0:  # x % -d == -(-x % d)
        return -mod(-x, -d)
    if d.lo < 0:
        return Mod(x, d)
    x = divide(x, d)[1]  # (q*d + r) % d == r % d
    if provably_within(x, d):
        return x
    if (quotient := FloorDiv(x, d).constant) is not None:  # x % d == x - (x // d) * d
        return x - d * quotient
    for inner, scale in _remainders(x):
        if exact_quotient(scale * inner.right, d) is not None:  # (k * (y % m)) % d == (k * y) % d, if d divides k*m
            return mod(polynomial((*x.terms, *(-scale * inner).terms, *(scale * inner.left).terms)), d)
    for factor, high, low in _digits(x, d):  # (g*a + b) % (g*k) == g * (a % k) + b, if 0 <= b < g
        return polynomial((*(factor * mod(high, divide(d, factor)[0])).terms, *low.terms))
    return Mod(x, d)


def ceildiv(a: Expr | int, b: Expr | int) -> Expr:
    return (as_expr(a) + b - 1) // b


def total(summands: Iterable[Expr | int]) -> Expr:
    return add(*summands)


@remembered
def add(*summands: Expr | int) -> Expr:
    return _rejoined(polynomial(term for summand in summands for term in as_expr(summand).terms))


def _rejoined(e: Expr) -> Expr:
    """Puts a quotient and its remainder back together, wherever a sum holds both."""
    if len(e.terms) < 2:
        return e
    for low, scale in _remainders(e):
        quotient = floordiv(low.left, low.right)
        step = scale * low.right
        if _contains(e, step * quotient):  # (y // m) * m + y % m == y
            return add(e, -scale * low, -step * quotient, scale * low.left)
        for whole in (atom for monomial, _ in e.terms for atom in monomial if isinstance(atom, FloorDiv)):
            # The same, where the remainder has shed a part of `y` that makes no difference to it.
            if whole.right is low.right and mod(whole.left, low.right) is low and _contains(e, step * whole):
                return add(e, -scale * low, -step * whole, scale * whole.left)
        for high, high_scale in _remainders(e):
            if high_scale is step and min(low.right.lo, high.right.lo) >= 0 and mod(quotient, high.right) is high:
                # (y // m % n) * m + y % m == y % (m*n)
                return add(e, -scale * low, -step * high, scale * mod(low.left, low.right * high.right))
    return e


def _contains(e: Expr, part: Expr) -> bool:
    """Whether a sum has every term of another, the constant aside."""
    varying = [term for term in part.terms if term[0]]
    return bool(varying) and all(term in e.terms for term in varying)


def _remainders(e: Expr) -> Iterator[tuple[Mod, Expr]]:
    """Each modulo in a sum, with what multiplies it."""
    for monomial, coefficient in e.terms:
        for at, atom in enumerate(monomial):
            if isinstance(atom, Mod):
                yield atom, polynomial([(monomial[:at] + monomial[at + 1 :], coefficient)])


def _digits(x: Expr, d: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Each way to write `x` as `g*high + low`, where `g` is a proper factor of `d` and `0 <= low < g`."""
    if len(d.terms) != 1:
        return
    ((atoms, size),) = d.terms
    shared = ((without_factors(atoms, without_factors(atoms, m)), math.gcd(c, size)) for m, c in x.terms if m)
    for term in sorted(dict.fromkeys(shared), key=lambda term: (-len(term[0]), -term[1])):
        factor = polynomial([term])
        if factor is not ONE and factor is not d and factor.lo >= 0 and (digits := split_digits(x, factor)):
            yield factor, *digits


def split_digits(x: Expr, base: Expr) -> tuple[Expr, Expr] | None:
    """`(high, low)` with `x == base*high + low` and `0 <= low < base`, if the terms fall apart that way."""
    high, low = divide(x, base)
    if base.constant is not None and not math.isinf(low.lo):
        carry = int(low.lo) // base.constant
        high = high + carry
        low = low - carry * base.constant
    return (high, low) if provably_within(low, base) else None
