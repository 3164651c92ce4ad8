"""The ring buffer that pipelined stages live in. Its *slots* are what CUTLASS calls pipeline stages.

A slot holds what one iteration of a *step loop* needs. The steps are numbered right through the kernel, across chained
loops and across tiles, so the producer is already fetching the next tile while the consumers finish this one:

    step = (trip * turns + turn) * steps_per_tile + steps_before_this_loop + counter

There are several *turns* if the stages bind a loop to thread.w. Each warp group then has tiles of its own (ping-pong).
"""

from dataclasses import dataclass, replace

from ingot.index import ONE, ZERO, Expr, Var, as_expr, ceildiv, total
from ingot.ir.dtypes import DType
from ingot.ir.instructions import SWIZZLE_BYTES, WARP_GROUP, Place
from ingot.ir.loops import LoopKind
from ingot.ir.memory import Buffer, Memory
from ingot.lower.nest.grid import Grid
from ingot.lower.nest.storage import Storage
from ingot.lower.nest.tree import ONCE, Level, Nest, Path
from ingot.schedule import THREAD_AXES, Stage

SLOT_ALIGNMENT = 8 * SWIZZLE_BYTES


@dataclass(frozen=True)
class Ring:
    slots: int
    stages: dict[Level, list[Stage]]  # of each step loop, in the order that the loops run
    around: Level  # what holds the step loops: the root, or the one loop over tiles
    turns: int

    def mbarriers(self, name: str) -> Buffer:
        return Buffer(name, DType.U64, as_expr(self.turns if name == "turn" else self.slots), Memory.SHARED, 8)

    @property
    def trip(self) -> Expr:
        return ZERO if self.around.loop is ONCE else self.around.counter * 1

    def step(self, level: Level, trip: Expr, turn: Expr, counter: Expr) -> Expr:
        lengths = {each: each.loop.extent for each in self.stages}
        before = list(lengths)[: list(lengths).index(level)]
        return (trip * self.turns + turn) * total(lengths.values()) + total(lengths[each] for each in before) + counter

    def mbarrier(self, name: str, step: Expr) -> Place:
        return Place(self.mbarriers(name), step % self.slots)


def make_ring(stages: list[Stage], nest: Nest, grid: Grid, storage: dict[Stage, Storage]) -> Ring | None:
    """Finds the ring of a launch, if it has one, and moves the pipelined stages' storage into it."""
    pipelined = [stage for stage in stages if stage.slots]
    if not pipelined:
        return None
    first = pipelined[0]
    paths = {stage: _path(stage, nest, storage) for stage in pipelined}
    turns = {stage: _turn_loop(stage, grid) for stage in pipelined}
    for stage in pipelined:
        alike = (stage.slots, stage.bodies[0].dtype, paths[stage][-2], turns[stage])
        if alike != (first.slots, first.bodies[0].dtype, paths[first][-2], turns[first]):
            reason = f"it shares one ring with `{first.name}`, but not its depth, type or outer loops"
            stage.refuse("be pipelined", reason, "Pipeline both alike")
    around = paths[first][-2]
    turn = turns[first]
    step_loops = {path[-1] for path in paths.values()}
    levels = [item for item in around.items if isinstance(item, Level) and item in step_loops]
    members = {level: [stage for stage in pipelined if paths[stage][-1] is level] for level in levels}
    ring = Ring(first.slots, members, around, 1 if turn is None else int(turn.extent))
    _move_into(ring, turn, storage)
    return ring


def _move_into(ring: Ring, turn: Var | None, storage: dict[Stage, Storage]) -> None:
    """The stages of one step loop lie side by side in a slot, which is as large as the fullest step needs."""
    stages = [stage for held in ring.stages.values() for stage in held]
    dtype = stages[0].bodies[0].dtype
    unit = SLOT_ALIGNMENT // dtype.size
    room = {stage: int(ceildiv(storage[stage].buffers[0].size, unit)) * unit for stage in stages}
    slot = max(sum(room[stage] for stage in held) for held in ring.stages.values())
    buffer = Buffer("ring", dtype, as_expr(slot * ring.slots), Memory.SHARED, SLOT_ALIGNMENT)
    trip = ZERO if ring.around.loop is ONCE else ring.around.loop * 1
    for level, held in ring.stages.items():
        offset = ring.step(level, trip, ZERO if turn is None else turn * 1, level.loop * 1) % ring.slots * slot
        for stage in held:
            storage[stage] = replace(storage[stage], buffers=(buffer,), offset=offset)
            offset += room[stage]


def _path(stage: Stage, nest: Nest, storage: dict[Stage, Storage]) -> Path:
    """From the root to the stage's step loop."""
    if stage not in storage or stage.reads or stage.outputs or stage.combiner or len(stage.bodies) > 1:
        stage.refuse("be pipelined", "only a cached value that is computed from inputs alone can be", "Cache the loads")
    path = nest.path(stage)
    path = path[: path.index(storage[stage].level) + 1] if storage[stage].level in path else ()
    is_plain = all(level.kind is LoopKind.SERIAL and level.loop in stage.loops for level in path[1:])
    if len(path) not in (2, 3) or not is_plain:
        reason = "it must share one or two plain loops of its own with all its readers"
        parent = stage.attach_point
        place = f"at loop {len(parent.loops) - 1} of `{parent.stage.name}`" if parent else "outside all loops"
        stage.refuse(f"be pipelined {place}", reason, "Compute it at the outer reduction loop of its reader")
    return path


def _turn_loop(stage: Stage, grid: Grid) -> Var | None:
    bound = {axis: loop for loop, axis in stage.bindings.items() if axis in THREAD_AXES}
    if set(bound) - {"thread.w"} or (bound and grid.stride("thread.w") != WARP_GROUP):
        reason = "the producer's threads compute it, so of the consumers' axes it can only take turns by warp group"
        axis = min(set(bound) - {"thread.w"}, default="thread.w")
        stage.refuse(f"be pipelined with loop {bound[axis]} on {axis}", reason, 'Bind its threads to "producer"')
    if int(grid.thread.extent) % WARP_GROUP:
        reason = f"its readers have {grid.thread.extent} threads, and not whole warp groups"
        stage.refuse("be pipelined", reason, f"Give them a multiple of {WARP_GROUP}")
    loop = bound.get("thread.w")
    return None if loop is None or loop.extent is ONE else loop
