"""Writes out a nest twice: for the warp group that fills the ring, and for those that do everything else.

    producer, for each step:  wait until the slot is empty;  fill it;  signal `full`
    consumers, for each step: wait until it is full;         use it;   signal `empty`

A wgmma is still reading its slot when the next is issued, so such consumers release each slot one step late.
"""

from ingot.index import ALWAYS, ZERO, Counted, Expr, Predicate, Var, as_expr, at_most, less, nonnegative, stride_of
from ingot.ir import instructions as gpu
from ingot.ir.instructions import WARP_GROUP, Place
from ingot.ir.loops import Barrier, Block, LoopKind, Move, Role, Specialise, statements
from ingot.ir.machine import WARP, Gpu
from ingot.ir.values import Load
from ingot.lower import build
from ingot.lower.boxes import Boxes, find_boxes, refuse_boxes
from ingot.lower.emit import Emitter
from ingot.lower.nest import Level, Phase, Work, works_in
from ingot.lower.ring import Ring
from ingot.lower.tensor_cores import stack
from ingot.schedule import Stage
from ingot.schedule.roles import before_tf32

REGISTERS = 504  # for a consumer thread of each of two warp groups and a producer thread, together
FETCHING_REGISTERS, COMPUTING_REGISTERS = 40, 88  # of a producer that only issues bulk copies, and of any other


class Roles:
    def __init__(self, plain: Emitter, ring: Ring) -> None:
        self.ring, self.grid = ring, plain.grid
        pipelined = [stage for stages in ring.stages.values() for stage in stages]
        self.boxes = {stage: _boxes(stage, plain) for stage in pipelined if stage.tensorized}
        self.computes = len(self.boxes) < len(pipelined)
        self.multicast = [stage for stage in self.boxes if self._is_same_across_cluster(stage)]
        self.in_range = self._tile_guard(plain)
        self.consumer, self.producer = _Consumer(plain, self), _Producer(plain, self)
        self.is_hopper = isinstance(machine := plain.schedule.machine, Gpu) and machine.is_hopper

    def _is_same_across_cluster(self, stage: Stage) -> bool:
        count = self.boxes[stage].count
        return self.grid.cluster > 1 and "cluster" not in stage.bindings.values() and count % self.grid.cluster == 0

    def _tile_guard(self, plain: Emitter) -> Predicate:
        """Where the loop over tiles has any work. What it cuts off comes last, so no step goes missing in between."""
        trip, grid = self.ring.around.counter, self.grid
        if trip is None:
            return ALWAYS
        stages = {work.stage for work in works_in(self.ring.around) if not work.stage.slots}
        common = set.intersection(*(plain.margins(stage) for stage in stages))
        cluster, group = Var("cluster", grid.block.extent), Var("group", as_expr(self.ring.turns))
        rank, member = Var("rank", as_expr(grid.cluster)), Var("member", grid.thread.extent // self.ring.turns)
        chosen = []
        for margin in common:
            coarse = margin.substitute(
                {grid.block: cluster * grid.cluster + rank, grid.thread: group * member.extent + member}
            )
            by_trip, by_turn = stride_of(coarse, trip), stride_of(coarse, group)
            uniform = {leaf for leaf in coarse.leaves if isinstance(leaf, Counted)} <= {trip, cluster, group}
            if uniform and by_trip is not None and by_turn is not None and by_turn.hi <= 0:
                chosen += [margin] * ((by_trip - by_turn * (self.ring.turns - 1)).hi <= 0)
        return nonnegative(chosen)

    def kernel_body(self, consumer: Block, producer: Block) -> tuple[Block, Var]:
        """The whole body and the index of all its threads, given what each role does."""
        ring, grid = self.ring, self.grid
        if any(isinstance(statement, gpu.BoxStore) for statement in statements(consumer)):
            consumer += (Barrier(WARP),)  # shared memory must outlive the copies that read it
        moves = any(isinstance(statement, Move) for statement in statements(producer))
        warps = int(grid.thread.extent) // WARP // ring.turns
        signals = [
            gpu.InitSignals(ring.signals("full"), 1 + WARP_GROUP * self.computes),
            gpu.InitSignals(ring.signals("empty"), warps * (grid.cluster if self.multicast else 1)),
            *[gpu.InitSignals(ring.signals("turn"), warps)] * (ring.turns > 1),
        ]
        spared = COMPUTING_REGISTERS if self.computes or moves else FETCHING_REGISTERS
        trades = self.is_hopper and grid.thread.extent.constant == 2 * WARP_GROUP
        roles = (
            Role(grid.thread, consumer, (REGISTERS - spared) // 2 if trades else None),
            Role(self.producer_thread, producer, spared if trades else None),
        )
        # A block must outlive the signals that its neighbours send it.
        end = [Barrier(cluster=True)] * (grid.cluster > 1)
        return (*signals, Barrier(cluster=grid.cluster > 1), Specialise(roles), *end), Var(
            "all_threads", grid.thread.extent + WARP_GROUP
        )

    @property
    def producer_thread(self) -> Var:
        return self.grid.producer if self.computes else Var("producer", as_expr(1))


def _boxes(stage: Stage, plain: Emitter) -> Boxes:
    (value,) = stage.bodies
    source = before_tf32(value) or value
    if not isinstance(source, Load) or source.mask is not ALWAYS:
        refuse_boxes(stage, "it computes or masks what it loads", 'Bind its threads to "producer" instead')
    assert stage.tensorized is not None
    path = plain.nest.paths[Work(stage, Phase.COMPUTE)]
    in_slot = [level.loop for level in path[path.index(plain.storage[stage].level) + 1 :]]
    for loop in stage.loops:
        if loop.extent.constant != 1 and (loop in in_slot) != (loop in stage.tensorized[1]):
            reason = f"they must be the loops of one slot, and {loop} is {'one too' if loop in in_slot else 'not'}"
            refuse_boxes(stage, reason, "Tensorize from the first loop that it does not share with its readers")
    return find_boxes(
        stage, plain.nest.counters[stage], source.buffer, source.index, plain.storage[stage], source is not value
    )


class _Role(Emitter):
    def __init__(self, plain: Emitter, roles: Roles) -> None:
        super().__init__(plain.schedule, plain.grid, plain.nest, plain.storage)
        self.guards = plain.guards
        self.roles, self.ring = roles, roles.ring


class _Consumer(_Role):
    def item(self, item: Level | Work) -> Block:
        if all(work.stage.slots for work in works_in(item)):
            return ()
        if isinstance(item, Level) and item in self.ring.stages:
            return self._steps(item)
        if item is self.ring.around and isinstance(item, Level) and item.counter is not None:
            return build.loop(item.counter, item.kind, build.when(self.roles.in_range, self.emit(item)))
        return super().item(item)

    def _steps(self, level: Level) -> Block:
        ring, counter, lane = self.ring, level.counter, self.grid.thread % WARP
        assert counter is not None
        turn = self.grid.thread // WARP_GROUP if ring.turns > 1 else ZERO
        step, last = (ring.step(level, ring.trip, turn, at) for at in (counter * 1, counter.extent - 1))

        def release(used: Expr, mask: Predicate) -> gpu.Arrive:
            if self.roles.multicast:
                return gpu.Arrive(ring.signal("empty", used), mask & less(lane, self.grid.cluster), lane)
            return gpu.Arrive(ring.signal("empty", used), mask & less(lane, 1))

        before: Block = ()
        after: Block = ()
        if ring.turns > 1 and level is next(iter(ring.stages)):
            # The first group's first wait is for parity 1, which a fresh signal grants at once.
            before = (gpu.Wait(Place(ring.signals("turn"), turn), (ring.trip + (ring.turns - turn) // ring.turns) % 2),)
        if ring.turns > 1 and level is next(reversed(ring.stages)):
            after = (gpu.Arrive(Place(ring.signals("turn"), (turn + 1) % ring.turns), less(lane, 1)),)
        wait, work = gpu.Wait(ring.signal("full", step), step // ring.slots % 2), stack(self.emit(level))
        hints = [statement for statement in work if isinstance(statement, gpu.Prefetch)]
        work = tuple(statement for statement in work if statement not in hints)
        products = [statement for statement in statements(work) if isinstance(statement, gpu.GroupProduct)]
        if not products:
            body: Block = (*hints, wait, *work, Barrier(WARP), release(step, ALWAYS))
            return (*before, *build.loop(counter, LoopKind.SERIAL, body), *after)
        if len(products) < len(work):
            reason = "a loop that issues wgmma can hold no other work"
            ring.stages[level][0].refuse(
                f"be pipelined along {level.loop}", reason, "Compute the other stages outside it"
            )
        fence = [gpu.ProxyFence()] * self.roles.computes
        body = (
            *hints,
            wait,
            *fence,
            gpu.BeginProducts(),
            *work,
            gpu.AwaitProducts(True, 1),
            release(step - 1, less(0, counter)),
        )
        accumulators = tuple(dict.fromkeys(place.buffer for each in products for place in each.accumulators))
        finish = gpu.AwaitProducts(False, 0, accumulators), release(last, less(0, counter.extent))
        return (*before, *build.loop(counter, LoopKind.SERIAL, body), *after, *finish)


class _Producer(_Role):
    def emit(self, level: Level | None = None) -> Block:
        level = level or self.nest.root
        body = tuple(s for item in level.items if any(w.stage.slots for w in works_in(item)) for s in self.item(item))
        if level is not self.ring.around:
            return body
        turn = self.grid.turn if self.ring.turns > 1 else Var("turn", as_expr(1))
        return build.loop(
            turn,
            LoopKind.SERIAL,
            build.when(self.roles.in_range.substitute({self.grid.thread: turn * WARP_GROUP}), body),
        )

    def item(self, item: Level | Work) -> Block:
        if not isinstance(item, Level) or item not in self.ring.stages:
            return () if self.tensorized_at(item) else super().item(item)
        ring, roles = self.ring, self.roles
        assert item.counter is not None
        step = ring.step(item, ring.trip, self.grid.turn * 1 if ring.turns > 1 else ZERO, item.counter * 1)
        full, first = ring.signal("full", step), at_most(roles.producer_thread, 0)
        loads, expected = [], 0
        for stage in (stage for stage in ring.stages[item] if stage in roles.boxes):
            boxes, shared = roles.boxes[stage], stage in roles.multicast
            own = boxes.count // self.grid.cluster if shared else boxes.count
            for number in range(own):
                corner, place = boxes.at(self.grid.coordinates["cluster"] * own + number if shared else as_expr(number))
                loads.append(gpu.BoxLoad(place, boxes.tensor, corner, full, first, shared))
            expected += boxes.count * boxes.bytes
        body: Block = (
            gpu.Wait(ring.signal("empty", step), (step // ring.slots + 1) % 2),
            gpu.Arrive(full, first, expected=expected),
            *loads,
        )
        if roles.computes:
            body += (
                *self.emit(item),
                *[gpu.ProxyFence()] * roles.is_hopper,
                gpu.Arrive(full, ALWAYS, after_moves=True),
            )
        return build.loop(item.counter, LoopKind.SERIAL, body)
