"""PyTorch's symbolic sizes as index expressions. sympy goes no further than this module."""

from functools import reduce
from typing import Any

import torch

from ingot.frontend import private
from ingot.index import ONE, Expr, Symbol, as_expr, ceildiv, maximum, minimum, product, total

UNKNOWN_SIZE_HINT = 1024  # for a size that depends on data. Any value gives right kernels; this one is middling

# By the name of the sympy class, since most of these are private to torch.
_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: total(terms),
    "Mul": lambda *factors: product(factors),
    "Max": lambda *operands: reduce(maximum, operands),
    "Min": lambda *operands: reduce(minimum, operands),
    "Identity": lambda x: x,
    "CeilDiv": ceildiv,
    "ModularIndexing": lambda x, divisor, modulus: x // divisor % modulus,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b),
    **dict.fromkeys(("Pow", "PowByNatural"), lambda x, n: product([x] * n.lo) if 0 <= n.lo == n.hi else None),
}


class SizeSymbols:
    """The integers of one graph that have been given a symbol, and all that can be spelt with them."""

    def __init__(self) -> None:
        self.hints: dict[Symbol, int] = {}
        self._known: dict[Any, Expr] = {}

    def find(self, size: int | torch.SymInt) -> Expr | None:
        if isinstance(size, int):
            return as_expr(size)
        return ONE if private.is_one(size) else self._convert(private.expression(size))

    def declare(self, size: torch.SymInt, nonnegative: bool) -> Symbol:
        """A fresh symbol for a size that `find` cannot spell. The caller must bind it."""
        least, most = private.value_range(size)
        least = max(least, 0) if nonnegative else least
        symbol = self._known[private.expression(size)] = Symbol(f"s{len(self.hints)}", least, most)
        hint = private.hint(size)
        self.hints[symbol] = int(min(max(UNKNOWN_SIZE_HINT, least), most)) if hint is None else hint
        return symbol

    def _convert(self, e: Any) -> Expr | None:
        if e.is_Integer:
            return as_expr(int(e))
        if e not in self._known and (function := _FUNCTIONS.get(type(e).__name__)):
            operands = [self._convert(operand) for operand in e.args]
            if all(operand is not None for operand in operands) and (result := function(*operands)) is not None:
                self._known[e] = result
        return self._known.get(e)


def is_compound(size: Any) -> bool:
    """Whether it is an expression of other sizes, and so may need no symbol once they have theirs."""
    return isinstance(size, torch.SymInt) and not private.expression(size).is_Symbol
