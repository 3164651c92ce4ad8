"""Looks a tile up in its table once, at the start of its trip.

CSE hoists nothing out of a branch, so each subtile of an epilogue would divide and load again. These values cannot
fault, whether or not the tile exists, and their latency passes during the K loop.
"""

from dataclasses import replace

from ingot.index import ALWAYS, Var
from ingot.ir.fusion import Fusion
from ingot.ir.groups import row_groups
from ingot.ir.loops import Block, For, Let, LoopKind, statements
from ingot.ir.memory import Buffer
from ingot.ir.rewrite import walk
from ingot.ir.values import Load, Masked, Temp, Value
from ingot.lower.visit import own_values, values


def hoist_lookups(block: Block, fusion: Fusion) -> Block:
    tables = {group.table.buffer for group in row_groups(fusion.values) if isinstance(group.table, Load)}
    if not tables:
        return block
    return tuple(
        replace(each, body=_lookups(each.body, tables) + each.body)
        if isinstance(each, For) and each.kind is LoopKind.SERIAL
        else each
        for each in block
    )


def _lookups(trip: Block, tables: set[Buffer]) -> Block:
    inner: set[Var] = {each.var for each in statements(trip) if isinstance(each, For)}
    sources = [leaf.source for value in values(trip) for leaf in value.loaded]
    sources += [value for each in statements(trip) for value in own_values(each)]

    def is_lookup(value: Value) -> bool:
        accesses = [part for part in walk([value]) if isinstance(part, Masked | Temp)]
        is_safe = all(isinstance(each, Load) and each.buffer in tables and each.mask is ALWAYS for each in accesses)
        return bool(accesses) and is_safe and inner.isdisjoint(value.leaves)

    lookups = [each for each in dict.fromkeys(sources) if isinstance(each, Value) and is_lookup(each)]
    return tuple(Let(Temp(f"lookup{at}", each.dtype), each) for at, each in enumerate(lookups))
