"""Warp specialisation: writes out a nest for the warp group that fills the ring, and again for all the others.

    producer, for each step:  wait until the slot is empty;  fill it;  arrive at `full`
    consumers, for each step: wait until it is full;         use it;   arrive at `empty`

A wgmma is still reading its slot when the next is issued, so such consumers release each slot one step late.
"""

from collections.abc import Iterator

from ingot.index import ALWAYS, ZERO, Counted, Expr, Predicate, Var, as_expr, at_most, less, nonnegative, stride_of
from ingot.ir import instructions as gpu
from ingot.ir.contractions import before_tf32
from ingot.ir.instructions import WARP_GROUP, Place
from ingot.ir.loops import Barrier, Block, Declare, LoopKind, Move, Specialise, Statement, WarpRole, statements
from ingot.ir.memory import Memory
from ingot.ir.values import Load
from ingot.lower import build
from ingot.lower.nest.emit import Emitter
from ingot.lower.nest.tree import ONCE, Level, Work, works_in
from ingot.lower.pipelining.buffers import Ring
from ingot.lower.pipelining.deferral import Deferral, Trips, cleared
from ingot.lower.pipelining.tma import Boxes, find_boxes, refuse_tma
from ingot.lower.tensor_cores.wgmma import merge_wgmmas
from ingot.lower.visit import contains
from ingot.machines import WARP
from ingot.schedule import Stage

REGISTERS = 504  # for a consumer thread of each of two warp groups and a producer thread, together
FETCHING_REGISTERS = 40  # of a producer that only issues TMA copies: ptxas spills with fewer
COMPUTING_REGISTERS = 88  # of any other


class Roles:
    def __init__(self, plain: Emitter, ring: Ring, deferral: Deferral | None) -> None:
        self.ring = ring
        self.grid = plain.grid
        pipelined = [stage for stages in ring.stages.values() for stage in stages]
        self.boxes = {stage: _boxes(stage, plain) for stage in pipelined if stage.tensorized}
        self.computes = len(self.boxes) < len(pipelined)
        self.multicast = [stage for stage in self.boxes if self._is_same_across_cluster(stage)]
        self.in_range = self._tile_guard(plain)
        self.consumer = _DeferringConsumer(plain, self, deferral) if deferral else _Consumer(plain, self)
        self.producer = _Producer(plain, self)
        self.features = plain.accesses.gpu.features

    def _is_same_across_cluster(self, stage: Stage) -> bool:
        count = self.boxes[stage].count
        return self.grid.cluster > 1 and "cluster" not in stage.bindings.values() and count % self.grid.cluster == 0

    def _tile_guard(self, plain: Emitter) -> Predicate:
        """Where the loop over tiles has any work. What it cuts off comes last, so no step goes missing in between."""
        trip = self.ring.around.counter
        grid = self.grid
        if trip is ONCE:
            return ALWAYS
        stages = {work.stage for work in works_in(self.ring.around) if not work.stage.slots}
        kept = [plain.storage[stage] for stage in stages if stage in plain.storage]
        if any(each.stage.memory is Memory.REGISTERS and each.level is plain.nest.root for each in kept):
            return ALWAYS  # a later loop reads those registers, padding and all
        common = set.intersection(*(plain.margins(stage) for stage in stages))
        cluster = Var("cluster", grid.block.extent)
        group = Var("group", as_expr(self.ring.turns))
        rank = Var("rank", as_expr(grid.cluster))
        member = Var("member", grid.thread.extent // self.ring.turns)
        digits = {grid.block: cluster * grid.cluster + rank, grid.thread: group * member.extent + member}

        def cuts_off_the_end(margin: Expr) -> bool:
            """Whether it is one value for a cluster and a warp group, and only falls from turn to turn."""
            coarse = margin.substitute(digits) // grid.cluster  # of the same sign, and perhaps rid of the rank
            by_trip = stride_of(coarse, trip)
            by_turn = stride_of(coarse, group)
            is_uniform = {leaf for leaf in coarse.leaves if isinstance(leaf, Counted)} <= {trip, cluster, group}
            if not is_uniform or by_trip is None or by_turn is None:
                return False
            return by_turn.hi <= 0 and (by_trip - by_turn * (self.ring.turns - 1)).hi <= 0

        return nonnegative(filter(cuts_off_the_end, common))

    def kernel_body(self, consumer: Block, producer: Block) -> tuple[Block, Var]:
        """The whole body and the index of all its threads, given what each role does."""
        ring = self.ring
        grid = self.grid
        if contains(consumer, gpu.TmaStore):
            consumer += (Barrier(WARP),)  # shared memory must outlive the copies that read it
        warps = int(grid.thread.extent) // WARP // ring.turns
        body: list[Statement] = [
            gpu.MbarrierInit(ring.mbarriers("full"), 1 + (WARP_GROUP if self.computes else 0)),
            gpu.MbarrierInit(ring.mbarriers("empty"), warps * (grid.cluster if self.multicast else 1)),
        ]
        if ring.turns > 1:
            body.append(gpu.MbarrierInit(ring.mbarriers("turn"), warps))
        spared = COMPUTING_REGISTERS if self.computes or contains(producer, Move) else FETCHING_REGISTERS
        trades = self.features.register_reallocation and grid.thread.extent.constant == 2 * WARP_GROUP
        roles = (
            WarpRole(grid.thread, consumer, (REGISTERS - spared) // 2 if trades else None),
            WarpRole(self.producer_thread, producer, spared if trades else None),
        )
        body += [Barrier(cluster=grid.cluster > 1), Specialise(roles)]
        if grid.cluster > 1:
            body.append(Barrier(cluster=True))  # a block must outlive its neighbours' arrivals at its mbarriers
        return tuple(body), Var("all_threads", grid.thread.extent + WARP_GROUP)

    @property
    def producer_thread(self) -> Var:
        return self.grid.producer if self.computes else Var("producer", as_expr(1))


def _boxes(stage: Stage, plain: Emitter) -> Boxes:
    (value,) = stage.bodies
    source = before_tf32(value) or value
    if not isinstance(source, Load) or source.mask is not ALWAYS:
        refuse_tma(stage, "it computes or masks what it loads", 'Bind its threads to "producer" instead')
    assert stage.tensorized is not None
    path = plain.nest.path(stage)
    kept = plain.storage[stage]
    in_slot = [level.loop for level in path[path.index(kept.level) + 1 :]]
    for loop in stage.loops:
        if loop.extent.constant != 1 and (loop in in_slot) != (loop in stage.tensorized.loops):
            reason = f"they must be the loops of one slot, and {loop} is {'one too' if loop in in_slot else 'not'}"
            refuse_tma(stage, reason, "Tensorize from the first loop that it does not share with its readers")
    return find_boxes(stage, plain.nest.counters[stage], source.buffer, source.index, kept, rounds=source is not value)


class _Role(Emitter):
    def __init__(self, plain: Emitter, roles: Roles) -> None:
        super().__init__(plain.nest, plain.accesses)
        self.roles = roles
        self.ring = roles.ring


class _Consumer(_Role):
    def item(self, item: Level | Work) -> Block:
        if all(work.stage.slots for work in works_in(item)):
            return ()
        if isinstance(item, Level) and item in self.ring.stages:
            return self._steps(item)
        if item is self.ring.around and isinstance(item, Level):
            return build.loop(item.counter, item.kind, build.when(self.roles.in_range, self.emit(item)))
        return super().item(item)

    def _steps(self, level: Level) -> Block:
        turn = self.grid.thread // WARP_GROUP if self.ring.turns > 1 else ZERO
        step, closing = self._step(level, turn)
        return self._in_turn(level, turn, build.loop(level.counter, LoopKind.SERIAL, step)) + closing

    def _step(self, level: Level, turn: Expr) -> tuple[Block, Block]:
        """One iteration of a step loop, and what follows the last."""
        ring = self.ring
        counter = level.counter
        step, last = (ring.step(level, ring.trip, turn, at) for at in (counter * 1, counter.extent - 1))
        emitted = merge_wgmmas(self.emit(level), self.grid.thread, self.accesses.gpu)
        hints = [statement for statement in emitted if isinstance(statement, gpu.Prefetch)]
        work = [statement for statement in emitted if not isinstance(statement, gpu.Prefetch)]
        products = [statement for statement in statements(work) if isinstance(statement, gpu.Wgmma)]
        body: list[Statement] = [*hints, gpu.MbarrierWait(ring.mbarrier("full", step), step // ring.slots % 2)]
        # The producer's own fence misses its cp.async, which must precede wgmma, and another loop's TMA into the slot.
        if self.roles.computes and (products or (self.roles.boxes and len(ring.stages) > 1)):
            body.append(gpu.ProxyFence())
        if not products:
            return (*body, *work, Barrier(WARP), self._release(step, ALWAYS)), ()
        if len(products) < len(work):
            action = f"be pipelined along {level.loop}"
            reason = "a loop that issues wgmma can hold no other work"
            ring.stages[level][0].refuse(action, reason, "Compute the other stages outside it")
        body += [gpu.WgmmaFence(), *work, gpu.WgmmaCommit()]
        # This step's wgmma stays in flight. The previous one is done, so its slot is free.
        body += [gpu.WgmmaWait(pending=1), self._release(step - 1, mask=less(0, counter))]
        accumulators = tuple(dict.fromkeys(place.buffer for each in products for place in each.accumulators))
        return tuple(body), (
            gpu.WgmmaWait(pending=0, accumulators=accumulators),
            self._release(last, less(0, counter.extent)),
        )

    def _release(self, step: Expr, mask: Predicate) -> gpu.MbarrierArrive:
        """One lane of each warp arrives. If the cluster fills the slot together, one for each of its blocks."""
        lane = self.grid.thread % WARP
        empty = self.ring.mbarrier("empty", step)
        if self.roles.multicast:
            return gpu.MbarrierArrive(empty, mask & less(lane, self.grid.cluster), lane)
        return gpu.MbarrierArrive(empty, mask & less(lane, 1))

    def _in_turn(self, level: Level, turn: Expr, steps: Block) -> Block:
        """In ping-pong, a warp group waits for its turn before a tile's first step, and passes it on after the last."""
        ring = self.ring
        if ring.turns == 1:
            return steps
        mbarriers = ring.mbarriers("turn")
        levels = list(ring.stages)
        if level is levels[0]:
            # The first group's first wait is for parity 1, which a fresh mbarrier grants at once.
            steps = (
                gpu.MbarrierWait(Place(mbarriers, turn), (ring.trip + (ring.turns - turn) // ring.turns) % 2),
                *steps,
            )
        if level is levels[-1]:
            steps = (
                *steps,
                gpu.MbarrierArrive(Place(mbarriers, (turn + 1) % ring.turns), less(self.grid.thread % WARP, 1)),
            )
        return steps


class _DeferringConsumer(_Consumer):
    def __init__(self, plain: Emitter, roles: Roles, deferral: Deferral) -> None:
        super().__init__(plain, roles)
        self.deferral = deferral
        self.share: Block = ()  # of the next tile's steps, in each subtile

    def emit(self, level: Level | None = None) -> Block:
        if level is not self.deferral.subtiles[-1]:
            return super().emit(level)
        fetches = level.items[: self.deferral.fetches]
        rest = level.items[self.deferral.fetches :]
        return self.opening(level) + self.items(fetches) + self.share + self.items(rest)

    def item(self, item: Level | Work) -> Block:
        if item is not (tiles := self.ring.around):
            return super().item(item)
        (steps,) = self.ring.stages
        trips = Trips(tiles.counter, self.roles.in_range, self.accesses.margins)
        at = tiles.items.index(steps)
        (step, closing) = self._step(steps, ZERO)
        self.share = trips.of_this_tile(self.deferral.share_of(steps.counter, step))
        opening = self.opening(tiles)
        carried = [each for each in opening if isinstance(each, Declare) and each.buffer in self.deferral.carried]
        body = (
            *trips.start(tuple(each for each in opening if each not in carried) + self.items(tiles.items[:at])),
            *trips.of_previous_tile(self.items(tiles.items[-1:]), self.share),
            *closing[:1],  # on every path, or the assembler would have each product wait for the one before
            *trips.of_this_tile(closing[1:] + self.items(tiles.items[at + 1 : -1]), cleared(carried)),
        )
        return (*carried, *build.loop(trips.late, LoopKind.SERIAL, body))


class _Producer(_Role):
    def emit(self, level: Level | None = None) -> Block:
        level = level or self.nest.root
        own = [item for item in level.items if any(work.stage.slots for work in works_in(item))]
        body = self.items(own)
        if level is not self.ring.around:
            return body
        turn = self.grid.turn if self.ring.turns > 1 else Var("turn", as_expr(1))
        has_tile = self.roles.in_range.substitute({self.grid.thread: turn * WARP_GROUP})
        return build.loop(turn, LoopKind.SERIAL, build.when(has_tile, body))

    def item(self, item: Level | Work) -> Block:
        if isinstance(item, Level) and item in self.ring.stages:
            return self._steps(item)
        if all(work.stage in self.roles.boxes for work in works_in(item)):
            return ()  # its step has asked for the boxes
        return super().item(item)

    def _steps(self, level: Level) -> Block:
        ring = self.ring
        roles = self.roles
        step = ring.step(level, ring.trip, self.grid.turn * 1 if ring.turns > 1 else ZERO, level.counter * 1)
        full = ring.mbarrier("full", step)
        first = at_most(roles.producer_thread, 0)
        copied = [stage for stage in ring.stages[level] if stage in roles.boxes]
        expected = sum(roles.boxes[stage].count * roles.boxes[stage].bytes for stage in copied)
        body: list[Statement] = [
            gpu.MbarrierWait(ring.mbarrier("empty", step), (step // ring.slots + 1) % 2),
            gpu.MbarrierArrive(full, first, expected=expected),
            *(copy for stage in copied for copy in self._load_boxes(stage, full, first)),
        ]
        if roles.computes:
            body += self.emit(level)
            if roles.features.tma:
                body.append(gpu.ProxyFence())
            body.append(gpu.MbarrierArrive(full, ALWAYS, after_moves=True))
        return build.loop(level.counter, LoopKind.SERIAL, tuple(body))

    def _load_boxes(self, stage: Stage, full: Place, leader: Predicate) -> Iterator[gpu.TmaLoad]:
        """In a multicast, each block fetches its share of the boxes for all."""
        boxes = self.roles.boxes[stage]
        is_multicast = stage in self.roles.multicast
        share = boxes.count // self.grid.cluster if is_multicast else boxes.count
        first = self.grid.coordinates["cluster"] * share if is_multicast else ZERO
        for number in range(share):
            corner, place = boxes.at(first + number)
            yield gpu.TmaLoad(place, boxes.tensor, corner, full, leader, is_multicast)
