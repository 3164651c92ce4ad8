"""Small constructors for statements."""

from collections.abc import Sequence

from ingot.index import ALWAYS, Predicate, Var
from ingot.ir.loops import Block, For, If, Let, LoopKind, Store
from ingot.ir.values import Temp


def loop(counter: Var, kind: LoopKind, body: Block) -> Block:
    return body if counter.extent.constant == 1 else (For(counter, kind, body),)


def when(condition: Predicate, body: Block) -> Block:
    return body if condition is ALWAYS else (If(condition, body),)


def at_once(stores: Sequence[Store]) -> Block:
    """Computes every value before storing any, as the parts of one state need."""
    if len(stores) < 2:
        return tuple(stores)
    lets = [Let(Temp(f"next{at}", store.value.dtype), store.value) for at, store in enumerate(stores)]
    return (*lets, *(Store(s.buffer, s.index, let.temp, s.mask) for s, let in zip(stores, lets, strict=True)))
