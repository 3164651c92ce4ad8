"""Places the fences, commits and waits of wgmmas from their dependences. Each wait comes as late as it can.

    s = q @ k             fence;  s = q @ k;  commit
    t = g @ v       ->    fence;  t = g @ v;  commit
    p = exp(s)            wait until 1 is pending;  p = exp(s)          while the tensor cores work on t
    release the slot      wait until 0 are pending;  release the slot

Nothing stays in flight beyond the end of a block of statements.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from ingot.ir.instructions import MbarrierArrive, Wgmma, WgmmaCommit, WgmmaFence, WgmmaWait
from ingot.ir.loops import Block, For, Statement, statements
from ingot.ir.memory import Buffer, Memory
from ingot.lower.visit import loaded_buffers, map_statement, stored_buffers


@dataclass(frozen=True)
class _Group:
    """Wgmmas that are committed together."""

    accumulators: frozenset[Buffer]
    operands: frozenset[Buffer]

    @staticmethod
    def of(wgmmas: Block) -> "_Group":
        accumulators = stored_buffers(wgmmas)
        issued = [each for each in statements(wgmmas) if isinstance(each, Wgmma)]
        operands = (buffer for each in issued for buffer in (each.left_buffer, each.right.start.buffer))
        return _Group(frozenset(accumulators), frozenset(operands))

    @property
    def registers(self) -> tuple[Buffer, ...]:
        held = (buffer for buffer in self.accumulators | self.operands if buffer.memory is Memory.REGISTERS)
        return tuple(sorted(held, key=str))


def only_wgmmas(statement: Statement) -> bool:
    return all(isinstance(each, For | Wgmma) for each in statements([statement])) and bool(stored_buffers((statement,)))


def place_waits(block: Block, rings: Mapping[Buffer, set[Buffer]]) -> Block:
    """`rings` has, for the mbarriers at which slots are released, the buffers of those slots."""
    body: list[Statement] = []
    pending: list[_Group] = []

    def finish(count: int) -> None:
        """Waits for so many of the oldest groups."""
        if count:
            registers = dict.fromkeys(buffer for group in pending[:count] for buffer in group.registers)
            del pending[:count]
            body.append(WgmmaWait(len(pending), tuple(registers)))

    def finish_before(loaded: set[Buffer], stored: set[Buffer]) -> None:
        conflicts = [group.accumulators & (loaded | stored) or group.operands & stored for group in pending]
        finish(max((at + 1 for at, conflict in enumerate(conflicts) if conflict), default=0))

    for accumulators, together in groupby(block, lambda each: only_wgmmas(each) and stored_buffers((each,))):
        run = tuple(together)
        if accumulators and not _follows_fence(body):
            group = _Group.of(run)
            finish_before(set(group.operands), set(group.accumulators))
            body += [WgmmaFence(group.registers), *run, WgmmaCommit()]
            pending.append(group)
        elif accumulators:
            body += run
        else:
            for statement in run:
                if pending:
                    finish_before(loaded_buffers((statement,)), stored_buffers((statement,)) | _freed(statement, rings))
                body.append(map_statement(statement, block=partial(place_waits, rings=rings)))
    finish(len(pending))
    return tuple(body)


def _follows_fence(body: list[Statement]) -> bool:
    """As in a GEMM's main loop, which keeps its wgmmas in flight from one step to the next, and has its own waits."""
    return isinstance(next((each for each in reversed(body) if not only_wgmmas(each)), None), WgmmaFence)


def _freed(statement: Statement, rings: Mapping[Buffer, set[Buffer]]) -> set[Buffer]:
    arrivals = (each.mbarrier.buffer for each in statements([statement]) if isinstance(each, MbarrierArrive))
    return {buffer for mbarriers in arrivals for buffer in rings.get(mbarriers, ())}
