"""Numbers to weigh choices by. No result's correctness rests on them."""

import math
from collections.abc import Iterable, Mapping

from ingot.index import Expr, Shape, Symbol, Var, as_expr, evaluate
from ingot.ir.fusion import Fusion
from ingot.ir.specialise import specialise

UNKNOWN_SIZE = 1024  # stands in for a size that depends on data: a guess about programs, not about a machine


class Sizes:
    def __init__(self, hints: Mapping[Symbol, int]) -> None:
        self.hints = hints

    def of(self, e: Expr) -> int:
        if e.constant is not None:
            return e.constant
        return int(evaluate(e, {leaf: self.hints.get(leaf, min(UNKNOWN_SIZE, leaf.hi)) for leaf in e.leaves}))  # type: ignore[call-overload]

    def count(self, axes: Iterable[object]) -> int:
        """How many points the variables among `axes` span."""
        return math.prod(self.of(axis.extent) for axis in axes if isinstance(axis, Var))

    def elements(self, shape: Shape) -> int:
        return math.prod(map(self.of, shape))

    def traced(self, fusion: Fusion) -> Fusion:
        """With these numbers for its symbols."""
        return specialise(fusion, {symbol: as_expr(self.of(symbol)) for symbol in fusion.symbols}, ())
