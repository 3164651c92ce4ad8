"""Puts a barrier between any two uses of a shared buffer that are of different kinds: loads, stores or scatters.

for k:                         for k:
    tile[thread] = ...   ->        barrier;  tile[thread] = ...         the last iteration may still be reading
    ... = tile[other]              barrier;  ... = tile[other]
"""

from dataclasses import dataclass, replace
from itertools import permutations

from ingot.ir.loops import Barrier, Block, For, If, LoopKind, Statement, Store, statements
from ingot.ir.memory import Buffer, Memory
from ingot.lower.visit import loaded_buffers, stored_buffers


@dataclass(frozen=True)
class Uses:
    loaded: frozenset[Buffer] = frozenset()
    stored: frozenset[Buffer] = frozenset()
    scattered: frozenset[Buffer] = frozenset()

    @staticmethod
    def of(block: Block) -> "Uses":
        plain = tuple(each for each in statements(block) if not isinstance(each, For | If) and not _scatters(each))
        found = loaded_buffers(block), stored_buffers(plain), scattered_buffers(block)
        return Uses(*(frozenset(buffer for buffer in buffers if buffer.memory is Memory.SHARED) for buffers in found))

    def __or__(self, other: "Uses") -> "Uses":
        return Uses(self.loaded | other.loaded, self.stored | other.stored, self.scattered | other.scattered)

    def conflicts(self, later: "Uses") -> bool:
        # A buffer has one storing stage, whose iterations write different elements until it has been read.
        kinds = permutations(("loaded", "stored", "scattered"), 2)
        return any(getattr(self, first) & getattr(later, second) for first, second in kinds)


def _scatters(statement: Statement) -> bool:
    return isinstance(statement, Store) and statement.scatter is not None


def scattered_buffers(block: Block) -> set[Buffer]:
    return stored_buffers(tuple(filter(_scatters, statements(block))))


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
