"""Lets a thread compute only its own piece of a concatenation, where a select would have it compute them all.

    for v in vector(8):                                if thread < 48:
        y[..] = f(a[..]) if i < 384 else g(b[..])  ->      for v in vector(8): y[..] = f(a[..])
                                                       else:
                                                           for v in vector(8): y[..] = g(b[..])

The test must be the same for all iterations of the loop, and for all the threads of most warps.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ingot.index import NEVER, Expr, Loaded, Predicate, Symbol, Var, nonnegative, stride_of, tried
from ingot.ir.loops import Block, Declare, For, If, Let, LoopKind, Statement, Store, statements
from ingot.ir.ops import OPS
from ingot.ir.rewrite import rewrite, walk
from ingot.ir.values import Apply, Holds, Load, Masked, Shuffle, Value, truth
from ingot.lower.visit import map_block, map_statement
from ingot.machines import WARP, Gpu

MOST_PIECES = 4  # each repeats the work that all have in common
TRIED_WARPS = 32
TRIAL_SIZE = 4096  # for a symbol


def branch_on_pieces(block: Block, thread: Var, guards: set[Expr], gpu: Gpu) -> Block:
    """The `guards` of ragged splits are left to `partition_loops`."""

    def in_block(body: Block, room: int) -> Block:
        return tuple(new for statement in body for new in branched(statement, room))

    def branched(statement: Statement, room: int) -> Block:
        if isinstance(statement, For) and room > 1 and _is_plain(statement):
            for margin, test in _tests(statement, thread, guards):
                sides = [_given(statement, known) for known in (margin, -margin - 1)]
                saved = _cost((statement,), gpu) - sum(_cost(side, gpu) for side in sides) / 2
                if saved >= gpu.kernels.pointwise.least_branch_ops:
                    then, otherwise = (in_block(side, room - 1) for side in sides)
                    return (If(test, then, otherwise),)
        if isinstance(statement, For) and statement.kind is not LoopKind.SERIAL and statement.var.extent.hi > 1:
            return (statement,)  # a branch in each unrolled iteration would make its loads wait for the last one's
        return (map_statement(statement, block=lambda inner: in_block(inner, room)),)

    return in_block(block, MOST_PIECES)


def _values(block: Block) -> list[Value]:
    return walk(each.value for each in statements(block) if isinstance(each, Let | Store))


def _is_plain(loop: For) -> bool:
    """Whether threads need not run it together."""
    is_simple = all(isinstance(each, For | If | Declare | Let | Store) for each in statements([loop]))
    return is_simple and not any(isinstance(value, Shuffle) for value in _values((loop,)))


def _tests(loop: For, thread: Var, guards: set[Expr]) -> Iterator[tuple[Expr, Predicate]]:
    """The margins that its selects depend on, each with an equal test that needs none of its counters."""
    counters = [each.var for each in statements([loop]) if isinstance(each, For)]
    conditions = (value.operands[0] for value in _values((loop,)) if isinstance(value, Apply) and value.op == "select")
    margins = dict.fromkeys(
        margin for each in conditions if isinstance(each, Holds) for margin in each.predicate.margins
    )
    for margin in (each for each in margins if each not in guards):
        if any(isinstance(leaf, Loaded) for leaf in margin.leaves):
            continue
        strides = {counter: stride_of(margin, counter) for counter in counters}
        runs = [abs(int(step)) * each.extent for each, step in strides.items() if step is not None and step.constant]
        coarse = margin // max(runs, key=lambda run: run.hi) if runs else margin  # which has the same sign
        if coarse.leaves.isdisjoint(counters) and coarse.leaves and _most_warps_agree(coarse, thread):
            yield margin, nonnegative([coarse])


def _most_warps_agree(margin: Expr, thread: Var) -> bool:
    block, place = np.divmod(np.arange(TRIED_WARPS * WARP), int(thread.extent))
    values: dict[Any, Any] = {}
    for leaf in margin.leaves:
        is_size = isinstance(leaf, Symbol)
        values[leaf] = place if leaf is thread else min(max(TRIAL_SIZE, leaf.lo), leaf.hi) if is_size else block
    holds = np.broadcast_to(tried(margin, values) >= 0, block.shape).reshape(-1, WARP)
    return bool((holds.all(1) | ~holds.any(1)).mean() >= 0.5)


def _given(loop: For, known: Expr) -> Block:
    """The loop where that margin is not negative. That also settles others which differ by a constant."""

    def decided(part: Any) -> Any:
        if not isinstance(part, Predicate):
            return part
        if any((margin + known).constant is not None and (margin + known).hi < 0 for margin in part.margins):
            return NEVER
        rest = (margin for margin in part.margins if (margin - known).constant is None or (margin - known).lo < 0)
        return Predicate(tuple(rest))

    def simplified(_: Value, value: Value) -> Value:
        if isinstance(value, Masked):
            return value.with_mask(decided(value.mask))
        return truth(decided(value.predicate)) if isinstance(value, Holds) else value

    return map_block((loop,), decided, lambda value: rewrite([value], simplified)[0])


def _cost(block: Block, gpu: Gpu) -> int:
    loads = gpu.kernels.pointwise.branch_load_ops
    return sum(
        OPS[each.op].cost if isinstance(each, Apply) else loads * isinstance(each, Load) for each in _values(block)
    )
