"""Turns each division by a run-time size into a multiply and a shift. NVRTC and LLVM do that for constants.

It comes last, since the algebra's rules would rewrite a scaled division back into a plain one.
"""

from typing import Any

from ingot.index import Expr, Predicate, Reciprocal, scale_divisions
from ingot.ir.loops import Block
from ingot.ir.values import Value
from ingot.lower.visit import map_block


def avoid_divisions(block: Block) -> Block:
    reciprocals: dict[Expr, Reciprocal] = {}

    def scaled(part: Any) -> Any:
        if isinstance(part, Predicate):
            return Predicate(tuple(map(scaled, part.margins)))
        return scale_divisions(part, reciprocals)

    def with_scaled_indices(node: Value) -> Value:
        """Values are single nodes by now."""
        return node.rebuild(node.operands, scaled) if node.indexing else node

    return map_block(block, scaled, with_scaled_indices)
