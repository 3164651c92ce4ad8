"""A wave whose threads synchronise in parts. Vector clocks say which accesses are ordered.

A *clock* holds, for each agent of each thread, the latest epoch whose accesses lie in the past. Its second row holds
the same for the past that a proxy fence has passed on to TMA copies and products. Threads wait as whole warps, so a
warp has one clock. They arrive one by one, and a thread vouches for its own accesses but not for its neighbours'.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingot.ir.instructions import WARP_GROUP
from ingot.machines import WARP
from ingot.targets.simulator.wave import BLOCK, EPOCH, MOST_THREADS, Agent, Flags, Integers, MemoryAccess, Wave

Clock = NDArray[np.int32]
SEEN = 0
FENCED = 1
NEVER_SEEN = BLOCK // EPOCH - 1  # an epoch that no clock reaches

_BLOCK_SHIFT = BLOCK.bit_length() - 1
_EPOCH_SHIFT = EPOCH.bit_length() - 1


class Cluster(Wave):
    def __init__(self, blocks: Integers, threads: int, mbarriers: int) -> None:
        super().__init__(blocks, threads)
        width = max(threads, mbarriers)
        low = np.arange(EPOCH)
        self._within_block = low // MOST_THREADS * width + low % MOST_THREADS  # by the low bits of a stamp
        self._per_block = len(Agent) * width
        self.clocks: Clock = np.zeros((self.lanes.size // WARP, 2, len(blocks) * self._per_block), np.int32)
        self.last_fence = np.zeros(self.lanes.size, np.int64)
        self.in_flight: list[Callable[[], None]] = []  # each completes one asynchronous operation

    def column(self, stamps: Any) -> Any:
        """Where a clock keeps the time of the maker of each stamp."""
        rank = (stamps >> _BLOCK_SHIFT) - self.blocks[0]
        return rank * self._per_block + self._within_block[stamps & EPOCH - 1]

    def release(self, lanes: Integers, finished: Iterable[Agent] = ()) -> Clock:
        """The past of `lanes`, with what the `finished` agents have done for them. They must `advance` afterwards."""
        clock: Clock = self.clocks[np.unique(lanes // WARP)].max(0)
        stamps = self.stamps[lanes]
        for agent in (Agent.THREAD, *finished):
            clock[SEEN, self.column(stamps + agent * MOST_THREADS)] = epoch_of(stamps)
        own = self.column(stamps)
        clock[FENCED, own] = np.maximum(clock[FENCED, own], self.last_fence[lanes])
        return clock

    def acquire(self, lanes: Integers, clock: Clock) -> None:
        for warp in lanes[::WARP] // WARP:
            np.maximum(self.clocks[warp], clock, out=self.clocks[warp])

    def fence(self, lanes: Integers) -> None:
        warps = lanes[::WARP] // WARP
        self.clocks[warps, FENCED] = self.clocks[warps, SEEN]
        self.last_fence[lanes] = epoch_of(self.stamps[lanes])
        self.advance(lanes)

    def has_seen(self, rank: int, stamps: Integers) -> Flags:
        """Whether each access lies in the past of some thread of a block."""
        clocks = self.clocks[self.lanes[rank, ::WARP] // WARP, SEEN]
        seen: Flags = clocks[:, self.column(stamps)].max(0) >= epoch_of(stamps)
        return seen

    def unordered(self, earlier: Integers, access: MemoryAccess) -> Flags:
        return self._unknown(earlier, access, SEEN, NEVER_SEEN)

    def unfenced(self, earlier: Integers, access: MemoryAccess) -> Flags:
        if access.agent < Agent.WGMMA or not (ordinary := earlier & EPOCH - 1 < Agent.WGMMA * MOST_THREADS).any():
            return super().unfenced(earlier, access)
        return self._unknown(earlier * ordinary, access, FENCED, self.last_fence[access.lanes])

    def parties(self, access: MemoryAccess) -> Iterable[tuple[int, slice]]:
        warps = access.lanes // WARP
        edges = [0, *(np.flatnonzero(warps[1:] != warps[:-1]) + 1).tolist(), len(warps)]
        return [(int(warps[a]) * len(Agent) + access.agent, slice(a, b)) for a, b in pairwise(edges) if a < b]

    def _unknown(self, earlier: Integers, access: MemoryAccess, row: int, own_until: Any) -> Flags:
        if (earlier == earlier[..., :1, :]).all():  # as after most wide accesses
            earlier = earlier[..., :1, :]
        columns = self.column(earlier)
        epochs = epoch_of(earlier)
        warps = access.lanes // WARP
        inside = columns.view(np.uint64) < self.clocks.shape[2]
        if access.agent is Agent.WGMMA:  # any warp of the group may be the one to start it
            known = self.clocks[warps[0] : warps[0] + WARP_GROUP // WARP, row].min(0)[columns * inside] >= epochs
        else:
            known = self.clocks[warps, row, columns * inside] >= epochs
            known |= (columns == self.column(self.stamps[access.lanes])) & (epochs <= own_until)
        unknown: Flags = (earlier != 0) & ~(inside & known)
        return unknown


def epoch_of(stamps: Any) -> Any:
    return stamps >> _EPOCH_SHIFT & NEVER_SEEN
