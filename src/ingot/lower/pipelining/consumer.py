"""The consumers' side of a pipelined kernel: all the work but the filling of slots.

    for each step:  wait until its slot is full;  use it;  arrive at `empty`

A wgmma is still reading its slot when the next is issued. So a loop of nothing but wgmmas keeps them in flight, and
releases each slot one step late. In any other, `waits` has a release wait for the slot's last reader.
"""

from ingot.index import ALWAYS, ZERO, Expr, Predicate, less
from ingot.ir import instructions as gpu
from ingot.ir.instructions import WARP_GROUP, Place
from ingot.ir.loops import Barrier, Block, Declare, For, If, LoopKind, Statement, statements
from ingot.lower import build
from ingot.lower.nest.emit import Emitter
from ingot.lower.nest.tree import Level, Work, works_in
from ingot.lower.pipelining.buffers import Ring
from ingot.lower.pipelining.deferral import Deferral, Trips, cleared
from ingot.lower.pipelining.pipeline import Pipeline
from ingot.lower.pipelining.waits import only_wgmmas, place_waits
from ingot.lower.tensor_cores.wgmma import merge_adjacent_wgmmas, merge_wgmmas
from ingot.lower.visit import contains, loaded_buffers
from ingot.machines import WARP


def _is_ordinary(statement: Statement) -> bool:
    return not isinstance(statement, For | If | gpu.Wgmma)


def _is_bounded(level: Level) -> bool:
    """Whether it leaves out iterations only at its ends."""
    return level.skip is not None and level.skip.test is ALWAYS


class Consumer(Emitter):
    def __init__(self, plain: Emitter, pipeline: Pipeline) -> None:
        super().__init__(plain.nest, plain.accesses)
        self.pipeline = pipeline

    def whole(self) -> Block:
        rings = self.pipeline.rings
        root = self.nest.root
        body = self._released_at_once(root, ZERO, self.emit(root))
        starts = [statement for ring in rings for statement in ring.start()]
        starts += self.pipeline.stagger.start() if self.pipeline.stagger else ()
        return place_waits((*starts, *body), {ring.mbarriers("empty"): self.pipeline.buffers(ring) for ring in rings})

    def item(self, item: Level | Work) -> Block:
        if all(work.stage.slots for work in works_in(item)):
            return ()
        if not isinstance(item, Level) or not (item is self.pipeline.tiles or self.pipeline.rings_at(item)):
            return super().item(item)
        turn = self.grid.thread // WARP_GROUP if self.pipeline.turns > 1 else ZERO
        step, closing = self.step(item, turn)
        has_work = self.pipeline.in_range if item is self.pipeline.tiles else ALWAYS
        if (stagger := self.pipeline.stagger) and stagger.level is item:
            return stagger.loop(step, lambda body: self.repeated(item, build.when(has_work, body)))
        steps = self.repeated(item, build.when(has_work, step))
        if item is not self.pipeline.tiles:
            steps = build.when(self.pipeline.multiplies, steps)
        return self._in_turn(item, turn, steps) + closing

    def step(self, level: Level, turn: Expr) -> tuple[Block, Block]:
        """One iteration of a loop, and what follows the last."""
        emitted = self.emit(level)
        hints = tuple(statement for statement in emitted if isinstance(statement, gpu.Prefetch))
        work = tuple(statement for statement in emitted if not isinstance(statement, gpu.Prefetch))
        rings = self.pipeline.rings_at(level)
        if not rings:
            return emitted, ()
        has_plain_steps = rings[0].has_closed_form or (len(self.pipeline.rings) == 1 and _is_bounded(level))
        if has_plain_steps and rings[0].slots > 1 and all(map(only_wgmmas, work)):
            step, closing = self._released_late(rings[0], level, turn, work)
            return hints + step, closing
        work = merge_adjacent_wgmmas(work, self.grid.thread, self.accesses.gpu)
        return hints + self._released_at_once(level, turn, work), ()

    def _released_at_once(self, level: Level, turn: Expr, work: Block) -> Block:
        body = list(work)
        for ring in self.pipeline.rings_at(level):
            step = ring.step(level, ring.trip, turn, level.counter * 1)
            slots = self.pipeline.buffers(ring)
            uses = [at for at, each in enumerate(body) if slots & loaded_buffers((each,))] or [0]
            body[uses[-1] + 1 : uses[-1] + 1] = [*self._await_loads(ring, work), self._release(ring, step, ALWAYS)]
            first = uses[0] if ring.is_needed_late else 0
            body[first:first] = self._acquire(ring, step, work)
            body += ring.advance()
        return tuple(body)

    def _await_loads(self, ring: Ring, work: Block) -> Block:
        """One lane releases a slot for its warp. An arrival can overtake a load, and TMA would then overwrite it."""
        if not self.pipeline.buffers(ring) & loaded_buffers(tuple(filter(_is_ordinary, statements(work)))):
            return ()
        gather = Barrier(WARP, orders_copies=False)
        return (gpu.ProxyFence(), gather) if self.pipeline.boxes.keys() & ring.held else (gather,)

    def _released_late(self, ring: Ring, level: Level, turn: Expr, work: Block) -> tuple[Block, Block]:
        counter = level.counter
        start, stop = (level.skip.start, level.skip.stop) if level.skip else (ZERO, counter.extent)
        step, end = (ring.step(level, ring.trip, turn, at) for at in (counter * 1, stop))
        work = merge_wgmmas(work, self.grid.thread, self.accesses.gpu)
        body = [*self._acquire(ring, step, work), gpu.WgmmaFence(), *work, gpu.WgmmaCommit()]
        # This step's wgmma stays in flight. The previous one is done, so its slot is free.
        body += [gpu.WgmmaWait(pending=1), self._release(ring, step - 1, mask=less(start, counter)), *ring.advance()]
        wgmmas = [statement for statement in statements(work) if isinstance(statement, gpu.Wgmma)]
        held = (place.buffer for each in wgmmas for place in (*each.accumulators, *each.left_words))
        drain = gpu.WgmmaWait(pending=0, registers=tuple(dict.fromkeys(held)))
        return tuple(body), (drain, self._release(ring, end - 1, mask=less(start, stop) & self.pipeline.multiplies))

    def _acquire(self, ring: Ring, step: Expr, work: Block) -> list[Statement]:
        wait = gpu.MbarrierWait(ring.mbarrier("full", step), step // ring.slots % 2)
        # The producer's own fence misses its cp.async, which must precede wgmma, and another loop's TMA into the slot.
        mixes_proxies = contains(work, gpu.Wgmma) or (self.pipeline.boxes and len(ring.stages) > 1)
        return [wait, gpu.ProxyFence()] if self.pipeline.computes and mixes_proxies else [wait]

    def _release(self, ring: Ring, step: Expr, mask: Predicate) -> gpu.MbarrierArrive:
        """One lane of each warp arrives. If the cluster fills the slot together, one for each of its blocks."""
        lane = self.grid.thread % WARP
        empty = ring.mbarrier("empty", step)
        if self.pipeline.multicast:
            return gpu.MbarrierArrive(empty, mask & less(lane, self.grid.cluster), lane)
        return gpu.MbarrierArrive(empty, mask & less(lane, 1))

    def _in_turn(self, level: Level, turn: Expr, steps: Block) -> Block:
        """In ping-pong, a warp group waits for its turn before a tile's first step, and passes it on after the last."""
        ring = self.pipeline.rings[0]
        if ring.turns == 1:
            return steps
        mbarriers = ring.mbarriers("turn")
        levels = list(ring.stages)
        if level is levels[0]:
            # The first group's first wait is for parity 1, which a fresh mbarrier grants at once.
            parity = (ring.trip + (ring.turns - turn) // ring.turns) % 2
            steps = (gpu.MbarrierWait(Place(mbarriers, turn), parity), *steps)
        if level is levels[-1]:
            following = Place(mbarriers, (turn + 1) % ring.turns)
            steps = (*steps, gpu.MbarrierArrive(following, less(self.grid.thread % WARP, 1)))
        return steps


class DeferringConsumer(Consumer):
    def __init__(self, plain: Emitter, pipeline: Pipeline, deferral: Deferral) -> None:
        super().__init__(plain, pipeline)
        self.deferral = deferral
        self.share: Block = ()  # of the next tile's steps, in each subtile

    def emit(self, level: Level | None = None) -> Block:
        if level is not self.deferral.subtiles[-1]:
            return super().emit(level)
        fetches = level.items[: self.deferral.fetches]
        rest = level.items[self.deferral.fetches :]
        return self.opening(level) + self.items(fetches) + self.share + self.items(rest)

    def item(self, item: Level | Work) -> Block:
        if item is not (tiles := self.pipeline.tiles):
            return super().item(item)
        (steps,) = self.pipeline.rings[0].stages
        trips = Trips(tiles.counter, self.pipeline.in_range, self.accesses.margins)
        at = tiles.items.index(steps)
        step, closing = self.step(steps, ZERO)
        self.share = trips.of_this_tile(
            build.when(self.pipeline.multiplies, self.deferral.share_of(steps.counter, step))
        )
        opening = self.opening(tiles)
        carried = [each for each in opening if isinstance(each, Declare) and each.buffer in self.deferral.carried]
        body = (
            *trips.start(tuple(each for each in opening if each not in carried) + self.items(tiles.items[:at])),
            *trips.of_previous_tile(self.items(tiles.items[-1:]), self.share),
            *closing[:1],  # on every path, or the assembler would have each product wait for the one before
            *trips.of_this_tile(closing[1:] + self.items(tiles.items[at + 1 : -1]), cleared(carried)),
        )
        return (*carried, *build.loop(trips.late, LoopKind.SERIAL, body))
