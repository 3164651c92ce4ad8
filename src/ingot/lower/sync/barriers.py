"""Puts a barrier between any two uses of a shared buffer that are of different kinds: loads, stores or scatters.

for k:                         for k:
    tile[thread] = ...   ->        barrier;  tile[thread] = ...         the last iteration may still be reading
    ... = tile[other]              barrier;  ... = tile[other]
"""

from dataclasses import dataclass, replace

from ingot.ir.loops import Barrier, Block, For, If, LoopKind, Statement, statements
from ingot.ir.memory import Buffer, Memory
from ingot.lower.visit import loaded_buffers, stored_buffers


@dataclass(frozen=True)
class Uses:
    kinds: frozenset[tuple[Buffer, str]] = frozenset()  # "load", "store", or the op of a scatter

    @staticmethod
    def of(block: Block) -> "Uses":
        found = {(buffer, "load") for buffer in loaded_buffers(block)}
        for each in statements(block):
            if not isinstance(each, For | If):
                found.update((buffer, getattr(each, "scatter", None) or "store") for buffer in stored_buffers((each,)))
        return Uses(frozenset((buffer, kind) for buffer, kind in found if buffer.memory is Memory.SHARED))

    def __or__(self, other: "Uses") -> "Uses":
        return Uses(self.kinds | other.kinds)

    def conflicts(self, later: "Uses") -> bool:
        # A buffer has one storing stage, whose iterations write different elements until it has been read.
        return any(buffer is other and kind != then for buffer, kind in self.kinds for other, then in later.kinds)


def insert_barriers(block: Block) -> Block:
    return _insert(block, Uses())[0]


def _insert(block: Block, pending: Uses) -> tuple[Block, Uses]:
    """Each barrier comes as late as it can. `pending` holds the uses since the last one, before and after the block."""
    body: list[Statement] = []
    for statement in block:
        uses = Uses.of((statement,))
        if statement in (Barrier(), Barrier(cluster=True)):
            pending = Uses()
        elif isinstance(statement, For) and uses.conflicts(uses):
            inner, end = _insert(statement.body, pending)
            if statement.var.extent.hi > 1:  # each iteration also follows the one before
                inner = _insert(inner, end)[0]
            kind = LoopKind.UNROLLED if statement.kind is LoopKind.VECTOR else statement.kind
            statement = replace(statement, kind=kind, body=inner)
            pending = end if statement.always_runs else end | pending
        elif isinstance(statement, If) and uses.conflicts(uses):
            then, after_then = _insert(statement.then, pending)
            otherwise, after_otherwise = _insert(statement.otherwise, pending)
            statement = If(statement.condition, then, otherwise)
            pending = after_then | after_otherwise
        elif pending.conflicts(uses):
            body.append(Barrier())
            pending = uses
        else:
            pending |= uses
        body.append(statement)
    return tuple(body), pending
