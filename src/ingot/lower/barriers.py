"""Puts a barrier between any two uses of a shared buffer of which one is a write."""

from dataclasses import dataclass, replace

from ingot.ir.loops import Barrier, Block, For, LoopKind, Statement
from ingot.ir.memory import Buffer, Memory
from ingot.lower.visit import loaded_buffers, stored_buffers


@dataclass(frozen=True)
class Uses:
    loaded: frozenset[Buffer] = frozenset()
    stored: frozenset[Buffer] = frozenset()

    @staticmethod
    def of(block: Block) -> "Uses":
        loaded, stored = (
            frozenset(buffer for buffer in buffers if buffer.memory is Memory.SHARED)
            for buffers in (loaded_buffers(block), stored_buffers(block))
        )
        return Uses(loaded, stored)

    def __or__(self, other: "Uses") -> "Uses":
        return Uses(self.loaded | other.loaded, self.stored | other.stored)

    def conflicts(self, later: "Uses") -> bool:
        # A buffer has one writing stage, whose iterations write different elements until it has been read.
        return bool(self.stored & later.loaded or self.loaded & later.stored)


def insert_barriers(block: Block) -> Block:
    return _insert(block)[0]


def _insert(block: Block) -> tuple[Block, Uses, Uses]:
    """The block with its barriers, the uses before the first that is sure to run, and those after the last."""
    body: list[Statement] = []
    head: Uses | None = None
    pending = Uses()
    for statement in block:
        first = last = Uses.of((statement,))
        synchronises = False
        if isinstance(statement, For) and first.conflicts(first):
            inner, start, end = _insert(statement.body)
            if statement.var.extent.hi > 1 and end.conflicts(start):
                inner, end = (*inner, Barrier()), Uses()
            kind = LoopKind.UNROLLED if statement.kind is LoopKind.VECTOR else statement.kind
            statement = replace(statement, kind=kind, body=inner)
            first, last, synchronises = start, end, statement.var.extent.lo > 0 and Barrier() in inner
        if pending.conflicts(first):
            body.append(Barrier())
            head, pending = head or pending, Uses()
        body.append(statement)
        if synchronises:
            head, pending = head or pending | first, last
        else:
            pending |= first | last
    return tuple(body), head or pending, pending
