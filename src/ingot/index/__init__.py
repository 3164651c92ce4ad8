"""Integer expressions in normal form, with ranges and divisibility.

Each module builds on those before it: `expr`, `polynomials`, `binary`, `bounds`, `division`, `reciprocal`, `algebra`.
"""

from ingot.index.algebra import xor
from ingot.index.binary import Binary, FloorDiv, Max, Min, Mod, Xor
from ingot.index.bounds import extreme, maximum, minimum, provably_at_most, provably_nonnegative, provably_within
from ingot.index.division import ceildiv, total
from ingot.index.evaluate import evaluate, holds, tried
from ingot.index.expr import Atom, Counted, Expr, Leaf, Loaded, Symbol, Var, polynomial_text
from ingot.index.interning import Interned, node, remembered
from ingot.index.polynomials import ONE, ZERO, as_expr, exact_quotient, polynomial, product, separate, stride_of
from ingot.index.predicate import ALWAYS, NEVER, Predicate, at_most, equal, less, nonnegative, within
from ingot.index.reciprocal import Reciprocal, Scaled, scale_divisions, scaled_quotient
from ingot.index.shapes import Shape, as_shape, axes_of, dot, flatten, row_major, span, unflatten

__all__ = [
    "ALWAYS", "NEVER", "ONE", "ZERO", "Atom", "Binary", "Counted", "Expr", "FloorDiv", "Interned", "Leaf", "Loaded",
    "Max", "Min", "Mod", "Predicate", "Reciprocal", "Scaled", "Shape", "Symbol", "Var", "Xor", "as_expr", "as_shape",
    "at_most", "axes_of", "ceildiv", "dot", "equal", "evaluate", "exact_quotient", "extreme", "flatten", "holds",
    "less", "maximum", "minimum", "node", "nonnegative", "polynomial", "polynomial_text", "product", "provably_at_most",
    "provably_nonnegative", "provably_within", "remembered", "row_major", "scale_divisions", "scaled_quotient",
    "separate", "span", "stride_of", "total", "tried", "unflatten", "within", "xor",
]  # fmt: skip
