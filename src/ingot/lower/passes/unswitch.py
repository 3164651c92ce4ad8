"""Keeps a CPU's guards out of its hot loops. It runs one iteration at a time, so a branch can skip what a mask cannot.

for row:                                     for row:
    for k:                                       if row < n:
        sum += x[row, k] if row < n    ->            for k: sum += x[row, k]
"""

from dataclasses import replace

from ingot.index import Expr, Predicate
from ingot.ir.loops import Block, For, If, LoopKind, Statement
from ingot.lower import build
from ingot.lower.nest.tree import Level, levels_in
from ingot.lower.passes.loop_partition import assume
from ingot.lower.visit import map_statement


def skip_idle(level: Level, body: Block, needs: list[set[Expr]]) -> Block:
    """The body of a serial loop. Each item of work in it has no effect where a margin that it `needs` is negative."""
    inner = {each.counter for each in levels_in(level)}
    decided = [m for m in set.intersection(*needs) if level.counter in m.leaves and inner.isdisjoint(m.leaves)]
    return build.when(Predicate(tuple(sorted(decided, key=str))), assume(body, set(decided))) if decided else body


def unswitch_loops(block: Block) -> Block:
    """Makes a test that a serial loop does not change before that loop, if it is all that the loop holds."""
    return tuple(map(_hoisted, block))


def _hoisted(statement: Statement) -> Statement:
    statement = map_statement(statement, block=unswitch_loops)
    match statement:
        case For(var, LoopKind.SERIAL, (If(condition, then, otherwise),)) if otherwise and var not in condition.leaves:
            return If(condition, (replace(statement, body=then),), (replace(statement, body=otherwise),))
    return statement
