"""How the threads of a cluster wait for each other: barriers, and mbarriers with their phases."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ingot.index import ZERO
from ingot.ir.dtypes import DType
from ingot.ir.instructions import MbarrierArrive, MbarrierInit, MbarrierWait, Place
from ingot.ir.loops import Barrier
from ingot.ir.memory import Buffer, Memory
from ingot.machines import WARP
from ingot.targets.simulator.cluster import NEVER_SEEN, SEEN, Clock, Cluster
from ingot.targets.simulator.scope import Scope
from ingot.targets.simulator.wave import BLOCK, EPOCH, MOST_THREADS, Agent, Integers, MemoryAccess, Misbehaviour, author

Waiting = Iterator[Misbehaviour | None]  # what to report if the wait never ends, or None after some progress
MOST_COUNT = 2**20 - 1  # of arrivals or of bytes, in one phase


class Mbarrier:
    """An mbarrier. `identity` is the stamp of the boxes that it counts, without the phase."""

    def __init__(self, cluster: Cluster, name: str, identity: int, arrivals: int, started: Integers) -> None:
        self.name = name
        self.identity = identity
        self.arrivals = arrivals
        self.started = started
        self.phase = 0
        self.missing = arrivals
        self.bytes = 0
        self.moves = 0
        self._column = cluster.column(identity)
        self._gathering: Clock = np.zeros_like(cluster.clocks[0])
        self.published = self._gathering.copy()

    @property
    def stamp(self) -> int:
        """That of a box which lands now."""
        return self.identity + (self.phase + 1) * EPOCH

    @property
    def unlanded(self) -> int:
        return self.identity + NEVER_SEEN * EPOCH

    def arrive(self, lanes: Integers, clock: Clock, expected: int) -> None:
        if len(lanes) > self.missing:
            raise Misbehaviour(lanes[self.missing], f"arrives at {self.name}, which already has all its arrivals")
        np.maximum(self._gathering, clock, out=self._gathering)
        self.missing -= len(lanes)
        self.count(bytes=expected * len(lanes))

    def count(self, bytes: int = 0, moves: int = 0) -> None:
        self.bytes += bytes
        self.moves += moves
        if not (self.missing or self.bytes or self.moves):
            self.phase = self.phase + 1
            self.missing = self.arrivals
            self._gathering[SEEN, self._column] = self.phase
            self.published = self._gathering.copy()

    def __str__(self) -> str:
        return f"{self.name}, whose phase {self.phase} lacks {self.missing} arrivals and {self.bytes} bytes"


@dataclass
class Meeting:
    """One use of a barrier."""

    present: list[Integers] = field(default_factory=list)
    over: bool = False


class Synchroniser:
    def __init__(self, cluster: Cluster, barriers_fence: bool) -> None:
        self.cluster = cluster
        self.barriers_fence = barriers_fence
        self.mbarriers: dict[tuple[Buffer, int, int], Mbarrier] = {}
        self.meetings: dict[tuple[int, int], Meeting] = defaultdict(Meeting)
        self.visits: dict[int, list[Integers]] = defaultdict(list)  # the stamps of what each block must outlive

    def barrier(self, barrier: Barrier, scope: Scope) -> Waiting:
        cluster = self.cluster
        lanes = scope.lanes.ravel()
        width = cluster.lanes.size if barrier.cluster else barrier.threads or cluster.threads
        if width % WARP:
            raise scope.misbehaviour(f"waits for {width} threads, which are not whole warps")
        if self.barriers_fence and barrier.orders_copies:
            cluster.fence(lanes)
        firsts = lanes - (lanes if barrier.cluster else lanes % cluster.threads) % width
        joined = [self._join(barrier, first, width, lanes[firsts == first]) for first in np.unique(firsts).tolist()]
        yield None
        for meeting in joined:
            while not meeting.over:
                yield scope.misbehaviour(f"waits for {width} threads, of which {sum(map(len, meeting.present))} came")

    def _join(self, barrier: Barrier, first: int, width: int, lanes: Integers) -> Meeting:
        meeting = self.meetings[first, width]
        meeting.present.append(lanes)
        if sum(map(len, meeting.present)) == width:
            everyone = np.concatenate(meeting.present)
            copiers = (Agent.MOVE, Agent.TMA_SOURCE) if barrier.orders_copies else ()
            self.cluster.acquire(everyone, self.cluster.release(everyone, copiers))
            self.cluster.advance(everyone)
            self.meetings.pop((first, width)).over = True
        return meeting

    def start(self, init: MbarrierInit, scope: Scope) -> None:
        buffer = init.mbarriers
        cluster = self.cluster
        if (buffer.dtype, buffer.memory) != (DType.U64, Memory.SHARED) or not 0 < init.arrivals <= MOST_COUNT:
            raise scope.misbehaviour(f"cannot make mbarriers of {init.arrivals} arrivals in `{buffer}`")
        access = scope.access(scope.lanes % cluster.threads == 0, ZERO, int(buffer.size))
        scope.memory(buffer).write(access, np.zeros((), np.uint64))
        for rank, started in zip((access.lanes // cluster.threads).tolist(), access.stamps, strict=True):
            for at in range(int(buffer.size)):
                if (buffer, rank, at) in self.mbarriers:
                    raise scope.misbehaviour(f"starts the mbarriers of `{buffer}` a second time")
                block = int(cluster.blocks[rank])
                number = sum(key[1] == rank for key in self.mbarriers)
                identity = block * BLOCK + Agent.TMA_LOAD * MOST_THREADS + number
                name = f"{buffer}[{at}]"
                self.mbarriers[buffer, rank, at] = Mbarrier(
                    cluster, name, identity, init.arrivals, started.reshape(1, 1)
                )

    def wait(self, wait: MbarrierWait, scope: Scope) -> Waiting:
        everyone = np.True_
        parities = scope.where(everyone, scope.index(wait.parity))
        for mbarrier, _, chosen in self._named(wait.mbarrier, scope, everyone):
            lanes = scope.lanes.ravel()[chosen]
            parity = parities[chosen]
            if (chosen != chosen[::WARP].repeat(WARP)[: len(chosen)]).any() or (parity != parity[0]).any():
                raise Misbehaviour(lanes[0], "waits for another mbarrier or phase than its neighbours")
            if parity[0] not in (0, 1):
                raise Misbehaviour(lanes[0], f"waits for the parity {parity[0]}")
            while mbarrier.phase % 2 == parity[0]:
                yield Misbehaviour(lanes[0], f"waits for {mbarrier}")
            self.cluster.acquire(lanes, mbarrier.published)
        yield None

    def arrive(self, arrive: MbarrierArrive, scope: Scope) -> None:
        cluster = self.cluster
        active = scope.holds(arrive.mask)
        ranks = None if arrive.rank is None else scope.where(active, scope.index(arrive.rank))
        for mbarrier, rank, chosen in self._named(arrive.mbarrier, scope, active, ranks):
            lanes = scope.where(active, scope.lanes)[chosen]
            if arrive.expected * len(lanes) > MOST_COUNT:
                raise Misbehaviour(lanes[0], f"expects more bytes than {mbarrier.name} can count")
            if arrive.after_moves:
                mbarrier.count(moves=1)
                cluster.in_flight.append(partial(mbarrier.count, moves=-1))
            mbarrier.arrive(lanes, cluster.release(lanes, [Agent.MOVE] * arrive.after_moves), arrive.expected)
            self.visit(rank, lanes)
        cluster.advance(scope.lanes)

    def find(self, buffer: Buffer, rank: int, at: int, lanes: Integers) -> Mbarrier:
        """The mbarrier, which `lanes` must know to have been started."""
        if not 0 <= rank < len(self.cluster.blocks):
            raise Misbehaviour(lanes[0], f"reaches for rank {rank} in a cluster of {len(self.cluster.blocks)}")
        if not 0 <= at < int(buffer.size):
            raise Misbehaviour(lanes[0], f"uses {buffer}[{at}], which is out of bounds: the size is {buffer.size}")
        mbarrier = self.mbarriers.get((buffer, rank, at))
        if (
            not mbarrier
            or self.cluster.unordered(mbarrier.started, MemoryAccess(self.cluster, lanes, mbarrier.started)).any()
        ):
            block = self.cluster.blocks[rank]
            raise Misbehaviour(lanes[0], f"uses {buffer}[{at}] of block {block}, which may not have been started")
        return mbarrier

    def _named(self, place: Place, scope: Scope, active: Any, ranks: Any = None) -> Iterator[tuple[Mbarrier, int, Any]]:
        """Each mbarrier that the active lanes name, the rank of its block, and which of those lanes name it."""
        lanes = scope.where(active, scope.lanes)
        indices = scope.where(active, scope.index(place.index))
        ranks = lanes // self.cluster.threads if ranks is None else ranks
        for rank, at in sorted(set(zip(ranks.tolist(), indices.tolist(), strict=True))):
            chosen = (ranks == rank) & (indices == at)
            yield self.find(place.buffer, rank, at, lanes[chosen]), rank, chosen

    def visit(self, rank: int, lanes: Integers) -> None:
        """Notes that `lanes` reach the shared memory of a block."""
        self.visits[rank].append(self.cluster.stamps[lanes[lanes // self.cluster.threads != rank]])

    def early_exit(self) -> str | None:
        """Once all threads have ended: the complaint, if a block did not wait for something that uses its memory."""
        for rank, visits in self.visits.items():
            stamps = np.concatenate(visits)
            if len(unseen := stamps[~self.cluster.has_seen(rank, stamps)]):
                block = self.cluster.blocks[rank]
                return f"block {block} exits while its shared memory may be in use by {author(int(unseen[0]))}"
        return None
