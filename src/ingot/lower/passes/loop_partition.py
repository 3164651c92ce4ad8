"""Tests the bounds of unrolled code once: a guard-free body for the interior, and a guarded one for the edge.

    for k in unrolled(4):                      if block*512 + 511 < n:
        i = block*512 + k*128 + thread    ->       for k in unrolled(4): y[i] = x[i]
        y[i] = x[i] if i < n                   else:
                                                   for k in unrolled(4): y[i] = x[i] if i < n

The test is the same for all threads of a block, so barriers and shuffles may lie under it.
"""

from itertools import groupby
from typing import Any

from ingot.index import NEVER, Counted, Expr, Leaf, Loaded, Predicate, Var, nonnegative
from ingot.ir.instructions import Wgmma, WgmmaCommit, WgmmaFence, WgmmaWait
from ingot.ir.loops import Block, Declare, For, If, Let, LoopKind, Statement, Store, statements
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Holds, Masked, Value, truth
from ingot.lower.visit import extreme_over, map_block, map_statement, margins


def partition_loops(block: Block, guards: set[Expr], thread: Var) -> Block:
    if not guards:
        return block
    body: list[Statement] = []
    for stays_whole, run in groupby(block, _stays_whole):
        if stays_whole:
            body += [
                map_statement(statement, block=lambda inner: partition_loops(inner, guards, thread))
                for statement in run
            ]
        else:
            body += _separate(tuple(run), guards, thread)
    return tuple(body)


def _stays_whole(statement: Statement) -> bool:
    """A wgmma must not be written out twice either: the assembler would make it wait where the two sides meet."""
    return any(
        isinstance(each, Wgmma | WgmmaFence | WgmmaCommit | WgmmaWait)
        or (isinstance(each, For) and each.kind is LoopKind.SERIAL and each.var.extent.hi > 1)
        for each in statements([statement])
    )


def _separate(run: Block, guards: set[Expr], thread: Var) -> Block:
    unrolled: set[Leaf] = {statement.var for statement in statements(run) if isinstance(statement, For)}
    used = [margins((statement,)) & guards for statement in run]
    least: dict[Expr, Expr] = {}
    for margin in set().union(*used):
        bound = extreme_over(margin, {thread, *unrolled}, upper=False)
        # A test of sizes alone would have every block take the same side, and so gain little for twice the code.
        varies = bound is not None and any(isinstance(leaf, Counted) for leaf in bound.leaves)
        if bound is not None and varies and nonnegative([bound]) is not NEVER:
            least[margin] = bound
    if not any(leaf in unrolled or isinstance(leaf, Loaded) for margin in least for leaf in margin.leaves):
        return run
    touched = [at for at, own in enumerate(used) if not own.isdisjoint(least)]
    start = touched[0]
    stop = touched[-1] + 1
    while stop < len(run) and isinstance(run[stop], Let | Store):  # they may use what a Let before them names
        stop += 1
    span = run[start:stop]
    edge = tuple(statement for statement in span if not isinstance(statement, Declare))
    return (
        *run[:start],
        *(statement for statement in span if isinstance(statement, Declare)),
        If(nonnegative(least.values()), assume(edge, set(least)), edge),
        *run[stop:],
    )


def assume(block: Block, known: set[Expr]) -> Block:
    """The block without the tests of these margins."""

    def rest(part: Any) -> Any:
        if not isinstance(part, Predicate):
            return part
        return Predicate(tuple(margin for margin in part.margins if margin not in known))

    def unguard(_: Value, value: Value) -> Value:
        if isinstance(value, Masked):
            return value.with_mask(rest(value.mask))
        return truth(rest(value.predicate)) if isinstance(value, Holds) else value

    return map_block(block, rest, lambda value: rewrite([value], unguard)[0])
