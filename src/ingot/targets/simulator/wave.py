"""The threads that are simulated at once, and the stamps that say who made an access, and when.

A stamp packs, from high bits to low: the block, the thread's epoch (how often it has synchronised, plus one), the agent
that made the access on the thread's behalf, and the thread. No stamp is zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

MOST_THREADS = 1 << 10
EPOCH = MOST_THREADS << 3
BLOCK = EPOCH << 22
STAMPED_BLOCKS = 2**63 // BLOCK  # as many as a stamp can tell apart


class Agent(IntEnum):
    """What touches memory. All but the first are asynchronous: unordered even with the thread that started them."""

    THREAD = 0
    MOVE = 1
    WGMMA = 2  # the rest reach shared memory through the asynchronous proxy
    TMA_SOURCE = 3
    TMA_DESTINATION = 4  # a write to global memory, for which nothing in the kernel waits
    TMA_LOAD = 5  # its stamp holds an mbarrier and a phase, in place of a thread and an epoch


@dataclass
class MemoryAccess:
    """Each of `lanes` touches the elements in its column of `elements`."""

    wave: "Wave"
    lanes: Integers
    elements: Integers
    agent: Agent = Agent.THREAD
    owners: Any = None  # which blocks of the wave hold the shared memory, if not the lanes' own

    @cached_property
    def stamps(self) -> Integers:
        """What later accesses are held against."""
        stamps = self.wave.stamps[self.lanes]
        return stamps + self.agent * MOST_THREADS if self.agent else stamps


class Wave:
    """Some blocks of a launch, whose threads meet only at barriers of a whole block.

    The threads are numbered in one run, as *lanes*.
    """

    def __init__(self, blocks: Integers, threads: int) -> None:
        self.blocks = blocks
        self.threads = threads
        self.lanes = np.arange(len(blocks) * threads).reshape(-1, threads)
        self.stamps = (blocks[:, None] * BLOCK + EPOCH + np.arange(threads)).ravel()

    def advance(self, lanes: Any) -> None:
        self.stamps[lanes] += EPOCH

    def unordered(self, earlier: Integers, access: MemoryAccess) -> Flags:
        """Whether a card could make the accesses in either order. Zero stands for no access."""
        differing = earlier ^ self.stamps[access.lanes]
        result: Flags = (earlier != 0) & ((differing >= BLOCK) | ((differing != 0) & (differing < EPOCH)))
        return result

    def unfenced(self, earlier: Integers, access: MemoryAccess) -> Flags:
        """Whether the access goes through the asynchronous proxy, to which no fence has shown the earlier one."""
        return np.zeros((), bool)

    def parties(self, access: MemoryAccess) -> Iterable[tuple[int, slice]]:
        """Divides the lanes of an access among parties. Within a party and a block, epochs advance together."""
        return [(0, slice(None))]


class Misbehaviour(Exception):
    """What one lane did wrong. Whoever runs the statement adds the rest."""

    def __init__(self, lane: Any, deed: str) -> None:
        super().__init__(deed)
        self.lane = int(lane)


_UNFINISHED = {
    Agent.THREAD: "",
    Agent.MOVE: ", whose asynchronous move is still in flight",
    Agent.WGMMA: ", whose product may still be running",
    Agent.TMA_SOURCE: ", whose TmaStore may still be reading",
    Agent.TMA_DESTINATION: ", whose TmaStore may still be writing",
}


def author(stamp: int) -> str:
    agent = Agent(stamp % EPOCH // MOST_THREADS)
    if agent is Agent.TMA_LOAD:
        return f"a TmaLoad into block {stamp // BLOCK}, which may not have landed"
    return f"block {stamp // BLOCK}, thread {stamp % MOST_THREADS}{_UNFINISHED[agent]}"
