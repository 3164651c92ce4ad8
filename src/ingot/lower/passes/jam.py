"""Unroll-and-jam: writes out a loop's iterations side by side, so that CSE finds what they have in common.

    for k < 2:                                      for v in vector(4):
        for v in vector(4):                   ->        y[0, v] = x[0, v] + x[1, v]
            y[k, v] = x[k, v] + x[k + 1, v]             y[1, v] = x[1, v] + x[2, v]

A ragged split's guard differs between the iterations, and would keep their loads apart. But what an iteration out of
range computes is never stored. So its loads need only stay inside their buffers, which depends on the address alone.
"""

from collections.abc import Callable, Set
from dataclasses import replace

from ingot.index import Expr, Predicate, Var, as_expr, within
from ingot.ir.loops import Block, For, Let, LoopKind, Store
from ingot.ir.memory import Buffer, Memory
from ingot.ir.rewrite import rewrite
from ingot.ir.values import Apply, Cast, Const, Holds, Load, Value
from ingot.lower.visit import map_block, substituted


def _innermost(body: Block) -> tuple[For | None, Block]:
    match body:
        case (For(kind=LoopKind.VECTOR) as vector,):
            return vector, vector.body
    return None, body


def can_jam(body: Block) -> bool:
    statements = _innermost(body)[1]
    return all(isinstance(s, Let) or (isinstance(s, Store) and s.buffer.memory is Memory.GLOBAL) for s in statements)


def jam(counter: Var, body: Block, guards: Set[Expr], inputs: Set[Buffer], shares_lanes: bool) -> Block:
    """No launch writes the `inputs`. With `shares_lanes`, a later pass writes out the vector's lanes too."""
    vector, statements = _innermost(body)
    counters = {counter, vector.var} if vector and shares_lanes else {counter}
    loosen = _loosening({guard for guard in guards if not counters.isdisjoint(guard.leaves)}, inputs)
    statements = map_block(statements, value=lambda value: rewrite([value], loosen)[0])
    copies = (substituted(statements, {counter: as_expr(step)}) for step in range(int(counter.extent)))
    jammed = tuple(statement for copy in copies for statement in copy)
    return (replace(vector, body=jammed),) if vector else jammed


def _loosening(guards: Set[Expr], inputs: Set[Buffer]) -> Callable[[Value, Value], Value]:
    def loosen(_: Value, value: Value) -> Value:
        if isinstance(value, Load) and value.buffer in inputs and not value.loaded:
            kept = tuple(margin for margin in value.mask.margins if margin not in guards)
            if kept != value.mask.margins:
                return value.with_mask(Predicate(kept) & within(value.index, value.buffer.size))
        return without_zero_padding(value)

    return loosen


def without_zero_padding(value: Value) -> Value:
    """`select(p, x, 0)` is `x`, if that is a load which is masked by `p`."""
    match value:
        case Apply(op="select", arguments=(Holds(predicate=inside), chosen, Const(bits=0))):
            loaded = chosen.source if isinstance(chosen, Cast) else chosen
            if isinstance(loaded, Load) and set(inside.margins) <= set(loaded.mask.margins):
                return chosen
    return value
