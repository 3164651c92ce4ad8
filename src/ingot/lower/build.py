"""Small constructors for statements, and for the states of reductions, which have a buffer for each part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ingot.index import ALWAYS, Expr, Predicate, Var
from ingot.ir.loops import Block, For, If, Let, LoopKind, Store
from ingot.ir.memory import Buffer
from ingot.ir.values import Temp, Value, load, select
from ingot.lower.nest.tree import Counters

State = tuple[Value, ...]
NewCounter = Callable[[Expr], Var]  # gives a counter of that extent, with a name of its own


def loop(counter: Var, kind: LoopKind, body: Block) -> Block:
    return body if counter.extent.constant == 1 else (For(counter, kind, body),)


def loops(
    kinds: Mapping[Var, LoopKind], outer: Counters, body: Callable[[Counters], Block], new_counter: NewCounter
) -> Block:
    """Goes over some of a stage's loops once more, with new counters."""
    fresh = {each: new_counter(each.extent) for each in kinds}
    block = body(outer | {each: counter * 1 for each, counter in fresh.items()})
    for each, counter in reversed(fresh.items()):
        block = loop(counter, kinds[each], block)
    return block


def when(condition: Predicate, body: Block) -> Block:
    return body if condition is ALWAYS else (If(condition, body),)


def at_once(stores: Sequence[Store]) -> Block:
    """Computes every value before storing any, as the parts of one state need."""
    if len(stores) < 2:
        return tuple(stores)
    lets = [Let(Temp(f"next{at}", store.value.dtype), store.value) for at, store in enumerate(stores)]
    return (*lets, *(replace(store, value=let.temp) for store, let in zip(stores, lets, strict=True)))


def loads(buffers: Sequence[Buffer], index: Expr) -> State:
    return tuple(load(buffer, index) for buffer in buffers)


def stores(buffers: Sequence[Buffer], index: Expr, state: State, mask: Predicate = ALWAYS) -> tuple[Store, ...]:
    return tuple(Store(buffer, index, value, mask) for buffer, value in zip(buffers, state, strict=True))


def update(buffers: Sequence[Buffer], index: Expr, state: State) -> Block:
    """Stores a state that is computed from the one which it replaces."""
    return at_once(stores(buffers, index, state))


def either(condition: Value, chosen: State, other: State) -> State:
    return tuple(select(condition, a, b) for a, b in zip(chosen, other, strict=True))
