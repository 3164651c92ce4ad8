"""CSE and loop-invariant code motion, which also flatten DAGs of values into `Let`s.

Each value is computed once, outside every loop that it does not depend on.
"""

from collections.abc import Iterator
from functools import partial
from itertools import count

from ingot.index import ALWAYS, Var
from ingot.ir.instructions import Instruction, MbarrierWait
from ingot.ir.loops import Barrier, Block, For, If, Let, Statement, Store, statements
from ingot.ir.memory import Buffer, Memory
from ingot.ir.rewrite import rebuilt, walk
from ingot.ir.values import Const, Load, Shuffle, Temp, Value, load
from ingot.lower.visit import (
    contains,
    declared,
    loaded_buffers,
    map_statement,
    own_values,
    stored_buffers,
)


def eliminate_common_subexpressions(block: Block) -> Block:
    return _name(block, {}, count())


def _name(block: Block, outer: dict[Value, Value], serials: Iterator[int]) -> Block:
    known = dict(outer)  # the name of a node whose children are already named, or what an earlier `Let` stands for
    loads: dict[Buffer, list[Value]] = {}  # among those nodes
    for each in outer:
        if isinstance(each, Load):
            loads.setdefault(each.buffer, []).append(each)
    body: list[Statement] = []

    def name(roots: list[Value]) -> dict[Value, Value]:
        names: dict[Value, Value] = {}
        for value in walk(roots):
            node = rebuilt(value, names, {}) if value.children else value
            if not isinstance(node, Const | Temp) and node not in known:
                learn(node, temp := Temp(f"t{next(serials)}", node.dtype))
                body.append(Let(temp, node))
            names[value] = known.get(node, node)
        return names

    def forget(buffers: set[Buffer]) -> None:
        for buffer in buffers:
            for node in loads.pop(buffer, ()):
                known.pop(node, None)

    def learn(node: Value, named: Value) -> None:
        known[node] = named
        if isinstance(node, Load):
            loads.setdefault(node.buffer, []).append(node)

    for statement in block:
        if contains((statement,), MbarrierWait):  # the producer has refilled a slot, in code outside this block
            forget({buffer for buffer in loads if buffer.memory is Memory.SHARED})
        if isinstance(statement, For | If):
            if isinstance(statement, For):
                name(_invariants(statement))
            names = name(own_values(statement))
            forget(stored_buffers((statement,)))
            body.append(
                map_statement(statement, value=names.__getitem__, block=partial(_name, outer=known, serials=serials))
            )
        elif isinstance(statement, Let):
            known[statement.temp] = name([statement.value])[statement.value]
        else:
            named = map_statement(statement, value=name(own_values(statement)).__getitem__)
            body.append(named)
            forget(stored_buffers((statement,)))
            if isinstance(named, Store) and named.buffer.memory is Memory.REGISTERS and named.mask is ALWAYS:
                learn(load(named.buffer, named.index), named.value)
    return tuple(body)


def _invariants(loop: For) -> list[Value]:
    """The values that every run of a loop computes, and that stay the same throughout."""
    inside = list(statements([loop]))
    counters: set[Var] = {statement.var for statement in inside if isinstance(statement, For)}
    changing = stored_buffers((loop,)).union(declared((loop,)))
    if any(isinstance(statement, Barrier | Instruction) for statement in inside):  # other threads' writes show there
        changing.update(buffer for buffer in loaded_buffers((loop,)) if buffer.memory is Memory.SHARED)
    varying: set[Value] = {statement.temp for statement in inside if isinstance(statement, Let)}
    values = walk(value for statement in _certain([loop]) for value in own_values(statement))
    for value in values:
        unsettled = isinstance(value, Shuffle) or (isinstance(value, Load) and value.buffer in changing)
        if unsettled or not counters.isdisjoint(value.leaves) or not varying.isdisjoint(value.children):
            varying.add(value)
    return [value for value in values if value not in varying]


def _certain(block: list[Statement] | Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, For) and statement.always_runs:
            yield from _certain(statement.body)
