"""Turns each division by a run-time size into a multiply and a shift. NVRTC and LLVM do that for constants.

It comes last, since the algebra's rules would rewrite a scaled division back into a plain one.
"""

from dataclasses import replace
from typing import Any

from ingot.index import Expr, Predicate, Reciprocal, scale_divisions
from ingot.ir.loops import Block, If, Let, Move, Statement, Store
from ingot.lower.visit import map_blocks


def avoid_divisions(block: Block) -> Block:
    reciprocals: dict[Expr, Reciprocal] = {}

    def scaled(part: Any) -> Any:
        if isinstance(part, Predicate):
            return Predicate(tuple(map(scaled, part.margins)))
        return scale_divisions(part, reciprocals)

    def visit(statement: Statement) -> Statement:
        match statement:
            case Let(temp, value) if value.indexing:
                return Let(temp, value.rebuild(value.operands, scaled))
            case Store(index=index, mask=mask):
                return replace(statement, index=scaled(index), mask=scaled(mask))
            case Move(to=to, start=start, mask=mask):
                return replace(statement, to=scaled(to), start=scaled(start), mask=scaled(mask))
            case If(condition=condition):
                statement = replace(statement, condition=scaled(condition))
        return map_blocks(statement, lambda inner: tuple(map(visit, inner)))

    return tuple(map(visit, block))
