"""Substitution, which rebuilds an expression by all the rules, and the operators of `Expr`, which apply them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ingot.index.binary import Binary, FloorDiv, Max, Min, Mod, Xor
from ingot.index.bounds import maximum, minimum
from ingot.index.division import add, floordiv, mod, total
from ingot.index.expr import Expr, Leaf
from ingot.index.interning import remembered
from ingot.index.polynomials import ZERO, as_expr, multiply, product
from ingot.index.reciprocal import Scaled, scale_divisions


def xor(a: Expr | int, b: Expr | int) -> Expr:
    a, b = sorted((as_expr(a), as_expr(b)), key=str, reverse=True)
    if a.constant is not None and b.constant is not None:
        return as_expr(a.constant ^ b.constant)
    return ZERO if a is b else a if b is ZERO else b if a is ZERO else Xor(a, b)


_REBUILD: dict[str, Callable[[Expr, Expr], Expr]] = {
    FloorDiv.spelling: floordiv,
    Mod.spelling: mod,
    Min.spelling: minimum,
    Max.spelling: maximum,
    Xor.spelling: xor,
}


def substitute(e: Expr, values: Mapping[Leaf, Expr]) -> Expr:
    """Replaces leaves, all at once, and restores the normal form."""
    if values.keys().isdisjoint(e.leaves):
        return e
    if isinstance(e, Leaf):
        return values[e]
    return _substituted(e, *map(values.get, e.leaves))


@remembered
def _substituted(e: Expr, *replacements: Expr | None) -> Expr:
    values = {leaf: value for leaf, value in zip(e.leaves, replacements, strict=True) if value is not None}
    if not isinstance(e, Binary):
        return total(product([c, *(substitute(atom, values) for atom in monomial)]) for monomial, c in e.terms)
    plain = _REBUILD[e.spelling](substitute(e.left, values), substitute(e.right, values))
    if isinstance(e, Scaled):
        return scale_divisions(plain, {e.right: e.reciprocal}, only_these=True)
    return plain


Expr.__add__ = add
Expr.__mul__ = multiply
Expr.__floordiv__ = lambda x, d: floordiv(x, as_expr(d))
Expr.__mod__ = lambda x, d: mod(x, as_expr(d))
Expr.substitute = substitute
