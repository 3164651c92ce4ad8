"""The value of an expression, for Python ints or NumPy arrays."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ingot.index.binary import Binary, FloorDiv, Max, Min, Mod, Xor
from ingot.index.expr import Expr, Leaf
from ingot.index.predicate import Predicate
from ingot.index.reciprocal import Scaled, scaled_quotient

_MEANING: dict[type, Callable[[Any, Any], Any]] = {
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    Min: lambda a, b: b + (a - b) * (a < b),
    Max: lambda a, b: b + (a - b) * (a > b),
    Xor: operator.xor,
}


def evaluate(e: Expr, values: Mapping[Any, Any]) -> Any:
    if isinstance(e, Leaf):
        return values[e]
    if isinstance(e, Scaled):
        x = evaluate(e.left, values)
        quotient = scaled_quotient(x, values[e.reciprocal], e.left.fits_32_bits)
        return quotient if isinstance(e, FloorDiv) else x - quotient * evaluate(e.right, values)
    if isinstance(e, Binary):
        return _MEANING[type(e)](evaluate(e.left, values), evaluate(e.right, values))
    result = 0
    for monomial, term in e.terms:
        for atom in monomial:
            term = term * evaluate(atom, values)
        result = result + term
    return result


def tried(e: Expr, values: Mapping[Any, Any]) -> Any:
    """The same for values that are only a guess, and may make a divisor zero. The quotient is then zero too."""
    with np.errstate(divide="ignore"):
        return evaluate(e, {leaf: np.asarray(values[leaf], np.int64) for leaf in e.leaves})


def holds(predicate: Predicate, values: Mapping[Any, Any]) -> Any:
    result = True
    for margin in predicate.margins:
        result = result & (evaluate(margin, values) >= 0)
    return result
