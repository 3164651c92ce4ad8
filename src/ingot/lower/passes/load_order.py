"""Orders straight-line work by its loads: each in the order of memory, and after it all that it completes.

In program order, a patch of a stencil would hold all that it loads until its last result. This way it holds partial
results, and the few loads that are issued ahead to hide their latency.
"""

from collections.abc import Mapping, Sequence, Set

from ingot.index import tried
from ingot.ir.loops import Let, Move
from ingot.ir.memory import Buffer, Memory
from ingot.ir.rewrite import rebuilt, walk
from ingot.ir.values import Apply, Load, Masked, Shuffle, Temp, Value
from ingot.machines import REGISTER_BYTES

TRIAL_VALUE = 100  # up to which counters and sizes are tried, to put addresses in order


def order_by_loads(
    roots: Sequence[Value], moves: Mapping[Buffer, Move], written: Set[Buffer], bytes_ahead: int
) -> tuple[list[Let | Move], dict[Value, Value]]:
    """The `moves`, among `Let`s for the values that need only inputs. Also returns the names of those values."""
    values = walk(roots)
    fetches: dict[Value, Move | Load] = {}
    for value in (value for value in values if isinstance(value, Load)):
        if value.buffer in moves:
            fetches[value] = moves[value.buffer]
        elif value.buffer.memory is Memory.GLOBAL and value.buffer not in written and not value.loaded:
            fetches[value] = value
    arrivals = _arrivals(list(dict.fromkeys([*fetches.values(), *moves.values()])))
    turns = _turns(roots, values, {value: arrivals[fetch] for value, fetch in fetches.items()})
    timeline: list[tuple[int, Value | Move]] = [(turn - bytes_ahead, fetch) for fetch, turn in arrivals.items()]
    timeline += [(turn, value) for value, turn in turns.items() if value not in arrivals]
    statements: list[Let | Move] = []
    names: dict[Value, Value] = {}
    for _, item in sorted(timeline, key=lambda entry: entry[0]):
        if isinstance(item, Move):
            statements.append(item)
        else:
            names[item] = temp = Temp(f"early{len(names)}", item.dtype)
            statements.append(Let(temp, rebuilt(item, {child: names.get(child, child) for child in item.children}, {})))
    return statements, names


def _arrivals(fetches: list[Move | Load]) -> dict[Move | Load, int]:
    """How many bytes of registers have been loaded, once each of these has."""
    places = {fetch: fetch.start if isinstance(fetch, Move) else fetch.index for fetch in fetches}
    trial = {leaf: int(min(leaf.hi, TRIAL_VALUE)) // 2 for place in places.values() for leaf in place.leaves}
    arrivals = {}
    loaded = 0
    for fetch in sorted(fetches, key=lambda fetch: tried(places[fetch], trial)):
        arrivals[fetch] = loaded = loaded + max(REGISTER_BYTES, fetch.bytes if isinstance(fetch, Move) else 0)
    return arrivals


def _turns(roots: Sequence[Value], values: list[Value], loads: dict[Value, int]) -> dict[Value, int]:
    """When each value can be computed, operands first. One that needs no load, or a statement's result, has no turn."""
    turns: dict[Value, int] = {}
    waiting: set[Value] = set()
    for value in values:
        if value in loads:
            turns[value] = loads[value]
        elif isinstance(value, Masked | Temp | Shuffle) or not waiting.isdisjoint(value.children):
            waiting.add(value)
        elif after := [turns[child] for child in value.children if child in turns]:
            turns[value] = max(after)
    last = {turns[root] for root in roots if root in turns}
    for value in values:  # a result's division waits too: it branches, and no load is issued ahead of a branch
        is_late = isinstance(value, Apply) and value.op == "div" and turns.get(value) in last
        if is_late or not waiting.isdisjoint(value.children):
            waiting.add(value)
    return {value: turn for value, turn in turns.items() if value not in waiting}
